"""What an ONNX graph says about its own values."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from unpool.graph.nodes import attributes_of, is_ours
from unpool.io import model_files
from unpool.parity.comparison import carried_tolerance
from unpool.parity.sessions import Source

# Operators that do no arithmetic on values, and the inputs that those values come from.
_SELECTING = {
    **dict.fromkeys(("Concat", "Constant", "ConstantOfShape"), slice(None)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), slice(0, None, 2)),
    "Where": slice(1, None),
    **dict.fromkeys(
        (
            *("Cast", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
            *("GlobalMaxPool", "Identity", "MaxPool", "MaxUnpool", "Reshape", "Resize", "Slice"),
            *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Upsample"),
            *("AdaptiveMaxPool", "IndexedMaxPool", "IndexedUnpool", "IndexedUnpoolGrad"),
            *("CompactMaxPool", "CompactUnpool", "NearestUpsample", "ReflectionPad"),
        ),
        slice(1),
    ),
}


class PoolSite(NamedTuple):
    """A max pool whose indices may be read, by the names of its values."""

    name: str
    x: str
    indices: str | None  # None where they are codes, or not in row-major order
    plane_rank: int | None  # None where they count across the whole tensor
    channels_last: bool = False
    bias: str | None = None
    relu: bool = False


def load(source: Source) -> ir.Model:
    """With local functions inlined, so that their values can be seen."""
    model = model_files.load(source)
    if model.functions:
        InlinePass()(model)
    return model


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def name_of(value: ir.Value | None) -> str:
    return (value and value.name) or ""


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH]


def data_read(node: ir.Node) -> list[ir.Value]:
    """The values whose elements a node reads, in its subgraphs too."""
    if node.op_type in ("Shape", "Size"):
        return []
    inner = [v for graph in _subgraphs(node) for n in graph for v in data_read(n)]
    return [value for value in node.inputs if value is not None] + inner


def dependent_values(graph: ir.Graph) -> list[ir.Value]:
    """The results that depend on the elements of an input, in the order of their nodes."""
    reached, results = set(fed_inputs(graph)), []
    for node in graph:
        if not reached.isdisjoint(data_read(node)):
            reached.update(node.outputs)
            results += [value for value in node.outputs if value.name]
    return results


def tolerances(graph: ir.Graph) -> dict[str, float]:
    """How much rounding each value may hold; see `carried_tolerance`."""
    found: dict[str, float] = {}

    def visit(nodes: ir.Graph) -> None:
        for node in nodes:
            interpolates = node.op_type in ("Resize", "Upsample") and (
                node.attributes.get_string("mode", "nearest") != "nearest"
            )
            sums = node.attributes.get_string("reduction", "none") != "none"
            sources = None if interpolates or sums else _SELECTING.get(node.op_type)
            for subgraph in (subgraphs := _subgraphs(node)):
                visit(subgraph)
            for i, output in enumerate(node.outputs):
                operands = node.inputs[sources or slice(None)]
                if node.op_type == "If":
                    operands = [subgraph.outputs[i] for subgraph in subgraphs]
                typed = [v for v in (output, *operands) if v and v.dtype]
                found[name_of(output)] = carried_tolerance(
                    (found.get(name_of(value), 0.0) for value in operands),
                    sources is None and node.op_type != "If",
                    typed[0].dtype.numpy().name if typed and typed[0].dtype else None,
                )

    visit(graph)
    return found


def pool_sites(graph: ir.Graph) -> Iterator[PoolSite]:
    """In any of the three forms: ours, ONNX's own and the portable target's."""
    for node in graph:
        name = node.name or node.op_type
        x = name_of(node.inputs[0]) if node.inputs else ""
        indices = name_of(node.outputs[1]) if len(node.outputs) == 2 else ""
        if is_ours(node) and node.op_type.endswith("MaxPool") and indices:
            attributes = attributes_of(node)
            yield PoolSite(
                name,
                x,
                None if "Compact" in node.op_type else indices,
                attributes.get("spatial_rank"),
                bool(attributes.get("inner_axes")),
                name_of(node.inputs[1]) if node.op_type.startswith("Bias") else None,
                bool(attributes.get("relu")),
            )
        elif node.op_type == "MaxPool" and indices:
            yield PoolSite(
                name, x, None if node.attributes.get_int("storage_order") else indices, None
            )
        elif node.op_type == "Reshape" and (flat := _portable_indices(node)):
            yield PoolSite(name.rpartition("/")[0] or name, x, flat, 1)


def _portable_indices(flatten: ir.Node) -> str | None:
    """A portable pool ends by gathering from its flattened input with its flattened indices."""
    if "/unpool_" not in (flatten.name or ""):
        return None
    for reader, position in flatten.outputs[0].uses():
        if (reader.op_type, position) == ("GatherElements", 0) and (indices := reader.inputs[1]):
            source = indices.producer()
            return indices.name if source and source.op_type == "Reshape" else None
    return None
