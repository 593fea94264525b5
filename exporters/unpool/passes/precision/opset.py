"""Raising a model's opset with ONNX's version converter."""

import onnx
import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.io import model_files

_FIRST_IR_VERSION = {13: 7, 22: 10}
_LARGE = 1024  # bytes


def raise_opset(model: ir.Model, opset: int, purpose: str) -> None:
    """Give `model` a graph of at least this opset. The old graph's nodes are not reused."""
    if (now := model.opset_imports.get("", 0)) >= opset:
        return
    # The converter takes one protobuf message, so the weights stand in as inputs meanwhile.
    copy = model_files.load(model)
    graph, weights = copy.graph, {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and (tensor.nbytes > _LARGE or isinstance(tensor, ir.ExternalTensor)):
            weights[name] = tensor, value.is_graph_input()
            del graph.initializers[name]
            value.const_value, value.dtype, value.shape = (
                None,
                tensor.dtype,
                ir.Shape(tensor.shape.numpy()),
            )
            if not value.is_graph_input():
                graph.inputs.append(value)
    copy.ir_version = max(model.ir_version, _FIRST_IR_VERSION[opset])
    try:
        converted = onnx.version_converter.convert_version(ir.to_proto(copy), opset)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise UnpoolError(
            f"{purpose} needs opset {opset}, and ONNX cannot convert this model from opset {now}; "
            f"export it again with opset {opset}: {' '.join(str(error).split())[-300:]}"
        ) from error
    graph = ir.from_proto(converted).graph
    for value in list(graph.inputs):
        if value.name in weights:
            value.const_value, was_input = weights[value.name]
            graph.register_initializer(value)
            if not was_input:
                graph.inputs.remove(value)
    model.graph, model.ir_version = graph, copy.ir_version
