"""ONNX's own inference, for the operators that have no rule in rules.py."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from unpool.graph.shapes.info import NodeInfo, TensorInfo
from unpool.graph.shapes.symbols import Size, unknown

_FAILURES = (
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
)


def infer(node: NodeInfo, attributes: Sequence[ir.Attr], output_count: int) -> list[TensorInfo]:
    """Return what ONNX infers of a node's outputs.

    Each symbolic size goes in under a name, so that it is recognised if it comes out again.
    """
    names: dict[Size, str] = {}
    inputs: list[Any] = []
    for info in node.inputs:
        if info is None:
            inputs.append(None)
            continue
        if info.dtype is None:
            return []
        shape = info.shape or ()
        named = (n if isinstance(n, int) else names.setdefault(n, f"n{len(names)}") for n in shape)
        dims = None if info.shape is None else tuple(named)
        inputs.append((info.dtype, dims, None if info.numbers is None else tuple(info.numbers)))
    serialized = tuple(ir.serde.serialize_attribute(a).SerializeToString() for a in attributes)
    sizes = {name: size for size, name in names.items()}
    results = []
    for tensor in _inferred(node.op_type, node.opset, serialized, tuple(inputs), output_count):
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param) or unknown()
            for dim in tensor.shape.dim
        )
        dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
        results.append(TensorInfo(dtype, shape if tensor.HasField("shape") else None))
    return results


@lru_cache(maxsize=4096)
def _inferred(
    op_type: str, opset: int, attributes: tuple[bytes, ...], inputs: tuple[Any, ...], count: int
) -> list[Any]:
    node = onnx.NodeProto(op_type=op_type, output=[f"y{i}" for i in range(count)])
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    types, data = {}, {}
    for i, described in enumerate(inputs):
        node.input.append(name := "" if described is None else f"x{i}")
        if described is not None:
            dtype, dims, numbers = described
            types[name] = onnx.helper.make_tensor_type_proto(dtype, dims)
            if numbers is not None:
                array = np.array(numbers, dtype.numpy()).reshape(dims)
                data[name] = onnx.numpy_helper.from_array(array)
    imports = [onnx.helper.make_opsetid("", opset)]
    try:
        schema = onnx.defs.get_schema(op_type, opset)
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=imports
        )
    except _FAILURES:
        return []
    return [inferred.get(name, onnx.TypeProto()).tensor_type for name in node.output]
