"""The portable target as a back end: plain ONNX Runtime, with nothing of ours registered."""

import onnx
import onnx_ir as ir
import onnxruntime

import backends
import reference
from unpool.graph.nodes import make_node
from unpool.passes.portable import lower
from unpool.passes.portable.lowering import LOWERINGS
from unpool.passes.report import Report


def lowered(model):
    """The model in standard operators, as bytes."""
    lower(model, Report())
    proto = ir.to_proto(model)
    assert "ai.unpool" not in {opset.domain for opset in proto.opset_import}
    onnx.checker.check_model(proto, full_check=True)
    return proto.SerializeToString()


def plain_session(data, provider=backends.CPU):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(data, options, [provider])
    assert session.get_providers()[0] == provider
    return session


def pooled_pair(source, reader, dynamic):
    """The pool of one case, whose indices the operator of another reads."""
    (x,) = backends.graph_inputs(source.op, source.inputs, dynamic)
    (values,) = backends.graph_inputs("IndexedUnpoolGrad", reader.inputs[:1], dynamic)
    first = make_node(source.op, [x], source.attributes, "pool")
    second = make_node(reader.op, [values, first.outputs[1]], reader.attributes, "reader")
    return backends.model_of([x, values], second.outputs, [first, second])


def needs_static_sizes(case):
    """Whether a reflect pad reads past its first mirror image, which ONNX's Pad does not."""
    attributes = case.attributes
    if "Pad" not in case.op or case.op.endswith("Grad") or attributes.get("mode"):
        return False
    size = case.shape[-attributes["spatial_rank"] :]
    if case.op == "PadToSize":
        padded = reference.given_size(case.settings, size)
        attributes = reference.as_border_pad(attributes, size, padded)
    axes = zip(size, reference.pads_of(attributes), strict=True)
    crops = case.op == "PadToSize"  # a constant negative pad never becomes a Pad
    return any(max(pads) >= n + crops * sum(min(pad, 0) for pad in pads) for n, pads in axes)


def is_misreduced(op, attributes, inputs):
    sizes = [*inputs[0].shape, *attributes.get("output_size", ())]
    sizes += list(inputs[-1]) if inputs[-1].ndim == 1 else []
    return backends.IS_OLD_RUNTIME and ("Pool" in op or "Unpool" in op) and 0 in sizes


def run(op, attributes, inputs, dynamic=False, opset=18, provider=backends.CPU):
    if op not in LOWERINGS:
        raise backends.Unsupported("this operator has no portable form")
    if is_misreduced(op, attributes, inputs):
        raise backends.Unsupported("this ONNX Runtime reduces empty tensors wrongly")
    model = backends.single_node_model(op, attributes, inputs, dynamic)
    model.opset_imports[""] = opset
    return backends.run_session(plain_session(lowered(model), provider), inputs)
