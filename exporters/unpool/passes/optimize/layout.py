"""Our nodes take channels-last tensors where they sit among convolutions.

With `prefer_nhwc` the CUDA provider wraps each convolution in transposes, and then cancels the
transposes that meet. So ours are wrapped in the opposite ones.
"""

from collections.abc import Iterator

import onnx_ir as ir

from unpool import native
from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import attributes_of, is_ours, is_standard
from unpool.native import Role
from unpool.passes.optimize.edits import inputs_of, is_valid_node
from unpool.passes.optimize.fusion import CONVOLUTIONS

# ONNX Runtime moves a transpose through these.
_TRANSPARENT = (
    *("Add", "Sub", "Mul", "Div", "Concat", "Cast", "Clip", "Identity", "BatchNormalization"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh"),
)
_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _neighbours(node: ir.Node) -> Iterator[ir.Node]:
    for value in inputs_of(node):
        if producer := value.producer():
            yield producer
    for value in node.outputs:
        yield from (reader for reader in value.consumers() if reader.graph is node.graph)


def near_convolutions(graph: ir.Graph) -> set[ir.Node]:
    pending = [node for node in graph if is_standard(node, *CONVOLUTIONS)]
    found: set[ir.Node] = set()
    while pending:
        for node in _neighbours(pending.pop()):
            if node not in found and (is_ours(node) or is_standard(node, *_TRANSPARENT)):
                found.add(node)
                pending.append(node)
    return found


def _supports_nhwc(node: ir.Node) -> bool:
    if not is_valid_node(node):
        return False
    x, given = inputs_of(node)[0], attributes_of(node)
    is_image = x.shape is not None and len(x.shape) == given["spatial_rank"] + 2
    return is_image and x.dtype in _TYPES and not given.get("inner_axes")


def _code_sharers(node: ir.Node) -> list[ir.Node]:
    """A compact pool and its readers: codes cannot be transposed, so these turn together."""
    op = native.table()[node.op_type]
    for port, value in zip((*op.inputs, *op.outputs), _ports(node, op), strict=False):
        if port.role is Role.CODES and value is not None:
            producer = value.producer()
            return (
                []
                if producer is None or value.is_graph_output()
                else [producer, *value.consumers()]
            )
    return [node]


def _ports(node: ir.Node, op: native.Op) -> list[ir.Value | None]:
    return [*node.inputs, *[None] * (len(op.inputs) - len(node.inputs)), *node.outputs]


def _normalises_volumes(graph: ir.Graph) -> bool:
    """The provider transposes around each instance norm, which in 3D costs more than is saved."""
    norms = [node for node in graph if is_standard(node, "InstanceNormalization")]
    return any(len(inputs_of(norm)[0].shape or ()) == 5 for norm in norms)


def go_channels_last(model: ir.Model) -> int:
    if _normalises_volumes(model.graph):
        return 0
    able = set(filter(_supports_nhwc, near_convolutions(model.graph)))
    nodes = [
        node
        for node in model.graph
        if node in able and (sharers := _code_sharers(node)) and able.issuperset(sharers)
    ]
    turned: dict[ir.Value, ir.Value] = {}  # a channels-first value, and its channels-last form
    for node in nodes:
        op, build = native.table()[node.op_type], Builder(model, node)
        rank = attributes_of(node)["spatial_rank"]
        to_last, to_first = [0, *range(2, rank + 2), 1], [0, rank + 1, *range(1, rank + 1)]
        inputs = []
        for port, value in zip(op.inputs, inputs_of(node), strict=False):
            if port.role in (Role.VALUES, Role.INDICES) and value not in turned:
                turned[value] = _transposed(build, value, to_last)
            inputs.append(turned.get(value, value))
        new = build.ours(op.name, inputs, attributes_of(node) | {"inner_axes": 1}, node.name)
        for port, old, value in zip(op.outputs, node.outputs, new.outputs, strict=False):
            if port.role is Role.CODES:
                old.replace_all_uses_with(value)
            else:
                replace_value(old, back := _transposed(build, value, to_first))
                turned[back] = value
        model.graph.remove(node, safe=True)
    remove_dead(producer for value in turned if (producer := value.producer()))
    return len(nodes)


def _transposed(build: Builder, value: ir.Value, order: list[int]) -> ir.Value:
    result = build.op("Transpose", value, perm=order)
    result.type = value.type
    if value.shape is not None:
        result.shape = ir.Shape([value.shape[axis] for axis in order])
    return result
