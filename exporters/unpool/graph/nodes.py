"""Making and reading `ai.unpool` nodes."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import onnx_ir as ir

from unpool import native
from unpool.native import DOMAIN, Kind, Role

_ATTRIBUTE_TYPES = {
    Kind.INT: ir.AttributeType.INT,
    Kind.INTS: ir.AttributeType.INTS,
    Kind.FLOATS: ir.AttributeType.FLOATS,
}
# These tell TensorRT's parser which plugin to take, and which input holds sizes.
_NAMESPACE = "plugin_namespace"
_VERSION = "plugin_version"
_SHAPE_INPUTS = "tensorrt_plugin_shape_input_indices"


def is_ours(node: ir.Node | None, *op_types: str) -> bool:
    """Whether this is an `ai.unpool` node, and one of `op_types` if any are given."""
    return node is not None and node.domain == DOMAIN and (not op_types or node.op_type in op_types)


def is_standard(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The operator's own attributes, as numbers and lists."""
    return {
        name: list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
        for name, attribute in node.attributes.items()
        if name not in (_NAMESPACE, _VERSION, _SHAPE_INPUTS)
    }


def onnx_attributes(op: str, input_count: int, attributes: native.Attributes) -> list[ir.Attr]:
    """What a node needs so that ONNX Runtime and TensorRT both take it."""
    info = native.table()[op]
    result = [ir.AttrString(_NAMESPACE, DOMAIN), ir.AttrString(_VERSION, str(native.OPSET))]
    if info.inputs[input_count - 1].role is Role.SIZE:
        result.append(ir.AttrInt64s(_SHAPE_INPUTS, [input_count - 1]))
    for name, given in attributes.items():
        kind = info.attributes[name].kind
        values: Any = [given] if isinstance(given, Real) else given
        numbers = [float(v) if kind is Kind.FLOATS else int(v) for v in values]
        result.append(
            ir.Attr(name, _ATTRIBUTE_TYPES[kind], numbers[0] if kind is Kind.INT else numbers)
        )
    return result


def _dimension(rule: native.AxisRule, source: ir.Value, role: Role) -> int | ir.SymbolicDim:
    known = role is not Role.SIZE and source.shape is not None and rule.axis < len(source.shape)
    n = source.shape[rule.axis] if known and source.shape is not None else ir.SymbolicDim(None)
    if rule.a == 0:
        n = 0
    if isinstance(n, int):
        return (rule.a * n + rule.b) // rule.c
    return n if (rule.a, rule.b) == (rule.c, 0) else ir.SymbolicDim(None)


def make_node(
    op: str, inputs: Sequence[ir.Value], attributes: native.Attributes, name: str | None = None
) -> ir.Node:
    """A node outside any graph, its outputs typed and shaped as far as its inputs are.

    Raises UnpoolError, having changed nothing, if the attributes or static shapes are refused.
    """
    checked = native.Node(op, attributes)
    ports, x = checked.op.inputs, inputs[0]
    shapes: list[ir.Shape | None] = [None] * checked.output_count
    if x.shape is not None:
        for output in range(checked.output_count):
            rules = checked.shape_rules(output, len(x.shape), len(inputs))
            shapes[output] = ir.Shape(
                [_dimension(rule, inputs[rule.input], ports[rule.input].role) for rule in rules]
            )
    static = [
        native.Tensor.of(None, value.dtype, value.shape.numpy())
        for value, port in zip(inputs, ports, strict=False)
        if port.role is not Role.SIZE and value.dtype and value.shape and value.shape.is_static()
    ]
    if len(static) == len(inputs):
        checked.infer(static)
    outputs = []
    for port, shape in zip(checked.op.outputs, shapes, strict=False):
        dtype = ir.DataType(port.dtype) if port.dtype else x.dtype
        outputs.append(ir.Value(shape=shape, type=ir.TensorType(dtype) if dtype else None))
    return ir.Node(
        DOMAIN,
        op,
        inputs,
        onnx_attributes(op, len(inputs), attributes),
        outputs=outputs,
        name=name,
    )
