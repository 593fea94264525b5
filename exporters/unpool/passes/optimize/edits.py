"""The graph queries and edits that the optimisation passes share."""

from collections.abc import Iterator

import onnx_ir as ir

from unpool import native
from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import Inputs, UnpoolNode, is_ours, is_standard
from unpool.graph.shapes import ShapeAnalysis

CONVOLUTIONS = ("Conv", "ConvTranspose")
# The element types of the fused operators, which are also those of cuDNN's channels-last kernels.
FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# These work in any layout, so ONNX Runtime moves a transpose through them.
LAYOUT_FREE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Concat", "Cast", "Clip", "Identity", "Pad", "Split", "Slice"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Erf"}
    | {"Softplus", "Selu", "Abs", "Neg", "Exp", "Sqrt", "Pow", "Sin", "Cos", "Min", "Max"}
)
# The CUDA provider has channels-last kernels for these.
CHANNELS_LAST_KERNELS = frozenset(
    {*CONVOLUTIONS, "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool"}
)
# These are light work too, once they are part of a fused pass.
_FUSED_ONLY = ("Resize", "Upsample", "DepthToSpace", "Gelu", "Swish", "ReduceMean")
NORMS = ("InstanceNormalization", "GroupNormalization")
# A fused node that has these attributes does a norm between its two stages.
NORM_ATTRIBUTES = {"groups", "epsilon"}
# In the `meta` of a transpose or reshape that one of these passes made, and that costs nothing.
IS_FREE = "unpool.is_free"


def to_channels_last(rank: int) -> list[int]:
    """Return the `perm` of the Transpose from [N, C, spatial...] to [N, spatial..., C]."""
    return [0, *range(2, rank), 1]


def to_channels_first(rank: int) -> list[int]:
    """Return the `perm` of the Transpose that undoes `to_channels_last`."""
    return [0, rank - 1, *range(1, rank - 1)]


def readers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read the elements of a value, once for each input that it is."""
    return [node for node, _ in value.uses() if not is_standard(node, "Shape")]


def only_reader(value: ir.Value) -> ir.Node | None:
    """Return the one node that reads a value's elements, if it is in the same graph."""
    found = readers(value)
    if value.is_graph_output() or len(found) != 1 or found[0].graph is not value.graph:
        return None
    return found[0]


def image_channels(shapes: ShapeAnalysis, value: ir.Value | None) -> int | None:
    """Return C if a value is proven to be a float [N, C, spatial...] that can be fused."""
    if value is None or (info := shapes[value]).dtype not in FLOAT_TYPES or info.shape is None:
        return None
    if not 3 <= len(info.shape) <= 5 or not isinstance(channels := info.shape[1], int):
        return None
    return channels if all(n != 0 for n in info.shape[1:]) else None


def is_fusable_concat(shapes: ShapeAnalysis, node: ir.Node) -> bool:
    """Return whether a node is a `Concat` along the channels that our kernels are fast on."""
    y = node.outputs[0]
    if not is_standard(node, "Concat") or not (channels := image_channels(shapes, y)):
        return False
    if node.attributes.get_int("axis", 0) % (shapes[y].rank or 1) != 1:
        return False
    # Three or more parts that are not whole vectors go element by element.
    lanes = 16 // shapes[y].dtype.itemsize  # type: ignore[union-attr]
    parts = [image_channels(shapes, value) or 1 for value in node.inputs]
    return len(parts) <= 2 or channels <= 8 or all(count % lanes == 0 for count in parts)


def _neighbours(node: ir.Node) -> Iterator[ir.Node]:
    for value in node.inputs:
        if value is not None and (producer := value.producer()):
            yield producer
    for value in node.outputs:
        yield from (reader for reader, _ in value.uses() if reader.graph is node.graph)


def _is_light(node: ir.Node) -> bool:
    if node.op_type == "Reshape" and any(n.op_type in NORMS for n in _neighbours(node)):
        return True  # Exporters write a group norm between two of these.
    is_known = node.op_type in LAYOUT_FREE or node.op_type in CHANNELS_LAST_KERNELS
    return is_known or is_ours(node) or node.op_type in _FUSED_ONLY or IS_FREE in node.meta


def near_convolutions(graph: ir.Graph) -> set[ir.Node]:
    """Return the convolutions and norms, and the nodes that only light work separates from them."""
    pending = [node for node in graph if is_standard(node, *CONVOLUTIONS, *NORMS)]
    found = set(pending)
    while pending:
        for node in _neighbours(pending.pop()):
            if node not in found and _is_light(node):
                found.add(node)
                pending.append(node)
    return found


def replace_node(
    model: ir.Model, old: ir.Node, op: str, inputs: Inputs, attributes: native.Attributes
) -> UnpoolNode:
    """Put one of our nodes in place of `old`. Their outputs pair up in order."""
    new = Builder(model, old).ours(op, inputs, attributes, old.name)
    for before, after in zip(old.outputs, new.outputs, strict=True):
        replace_value(before, after)
    remove_dead([old])
    return UnpoolNode(new)
