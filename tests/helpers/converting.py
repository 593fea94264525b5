"""Making, converting and running small models, for the tests of `convert`."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import unpool
from unpool.io import model_files
from unpool.passes.convert import convert_model

# The portable target leaves most stock nodes alone, so it is also tried after the default one.
TARGETS = ("default", "default, then portable")


def parse(text, opset=18, producer=""):
    header = f'ir_version: 10, producer_name: "{producer}", opset_import: ["": {opset}, "local": 1]'
    return onnx.parser.parse_model(f"<{header}> {text}")


def converted(model, **options):
    """The converted model and the report. It is valid, and a second run changes nothing."""
    if options.get("target") == TARGETS[1]:
        model, report = converted(model, **options | {"target": "default"})
        return converted(model, target="portable")[0], report
    results = []
    for _ in range(2):
        loaded = model_files.load(model.SerializeToString())
        report = convert_model(loaded, **options)
        model = ir.to_proto(loaded)
        results.append((model, report))
    (model, report), (again, second_report) = results
    onnx.checker.check_model(model, full_check=True)
    assert again == model
    assert not second_report.replaced
    return model, report


def run(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if any(opset.domain == "ai.unpool" for opset in model.opset_import):
        unpool.register(options)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_same(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, np.asarray(e), strict=True)


def keeps_result(model, *inputs, **options):
    """Convert a model, and compare the two in ONNX Runtime."""
    result, report = converted(model, **options)
    assert_same(run(result, *inputs), run(model, *inputs))
    return result, report


def op_types(graph):
    return [node.op_type for node in graph.node if node.op_type != "Constant"]


def only(graph, op_type):
    (node,) = (node for node in graph.node if node.op_type == op_type)
    return node


def attributes(node):
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def reasons(report):
    return "; ".join(entry.reason for entry in report.left)
