"""What an ONNX graph says about its own values: their precision, and where its pools are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from unpool.graph import dataflow
from unpool.graph.nodes import UnpoolNode
from unpool.io import model_files
from unpool.io.feeds import FLOAT_TYPES
from unpool.io.model_files import ModelSource

# Operators that do no arithmetic on values, and the inputs that those values come from.
_SELECTING = {
    **dict.fromkeys(("Concat", "Constant", "ConstantOfShape", "Max", "Min"), slice(None)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), slice(0, None, 2)),
    "Where": slice(1, None),
    **dict.fromkeys(
        (
            *("Cast", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
            *("GlobalMaxPool", "Identity", "MaxPool", "MaxUnpool", "Reshape", "Resize", "Slice"),
            *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Upsample"),
            *("CastLike", "ReduceMax", "ReduceMin", "TopK"),
            *("AdaptiveMaxPool", "IndexedMaxPool", "IndexedUnpool", "IndexedUnpoolGrad"),
            "PadToSize",
            *("BorderPad", "CompactMaxPool", "CompactUnpool", "NearestUpsample", "ReflectionPad"),
        ),
        slice(1),
    ),
}
_FLATTENING = ("Flatten", "Reshape")
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# A smaller constant may be a scale or a size, whose type says nothing about the model's precision.
_LEAST_WEIGHTS = 16


class PoolSite(NamedTuple):
    """A max pool that gives indices, by the names of its values."""

    name: str
    x: str | None  # None if the pool's input is computed inside a fused node
    indices: str
    plane_rank: int | None  # None for all axes after the channels
    channels_last: bool = False


def load(source: ModelSource) -> ir.Model:
    """Return a copy of the model with local functions inlined, so that their values can be read."""
    model = model_files.load(source)
    dataflow.flatten(model)
    return model


def name_of(value: ir.Value | None) -> str:
    return (value and value.name) or ""


def computes_in(model: ir.Model) -> set[str]:
    """Return the floating-point types of the data and weights, and "int8" if it is quantized."""
    data = dataflow.data_values(model.graph)
    names = {
        dtype.numpy().name
        for value, dtype in dataflow.element_types(model).items()
        if value in data or (value.const_value and value.const_value.size > _LEAST_WEIGHTS)
    }
    quantized = any(node.op_type in _QUANTIZING for node in model.graph.all_nodes())
    return names.intersection(FLOAT_TYPES) | ({"int8"} if quantized else set())


def data_results(graph: ir.Graph) -> list[ir.Value]:
    """Return the results in the main graph that depend on an input's elements, in order."""
    data = dataflow.data_values(graph)
    return [value for node in graph for value in node.outputs if value.name and value in data]


def copied_inputs(node: ir.Node) -> Sequence[ir.Value | None] | None:
    """Return the inputs from which a node only selects and copies; None if it does arithmetic."""
    interpolates = node.op_type in ("Resize", "Upsample") and (
        node.attributes.get_string("mode", "nearest") != "nearest"
    )
    sums = node.attributes.get_string("reduction", "none") != "none"
    if interpolates or sums or node.op_type not in _SELECTING:
        return None
    return node.inputs[_SELECTING[node.op_type]]


def computed_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that have been through arithmetic, and so may hold rounding errors."""
    computed: set[ir.Value] = set()

    def visit(nodes: ir.Graph) -> None:
        for node in nodes:
            sources = copied_inputs(node)
            for subgraph in (subgraphs := dataflow.subgraphs(node)):
                visit(subgraph)
            for i, output in enumerate(node.outputs):
                if node.op_type == "If":
                    sources = [subgraph.outputs[i] for subgraph in subgraphs]
                if sources is None or not computed.isdisjoint(sources):
                    computed.add(output)

    visit(graph)
    return computed


def pool_sites(graph: ir.Graph) -> Iterator[PoolSite]:
    """Find pools in any of the three forms: ours, ONNX's own and the portable target's."""
    for node in graph:
        name = node.name or node.op_type
        x = name_of(node.inputs[0]) if node.inputs else ""
        indices = name_of(node.outputs[1]) if len(node.outputs) == 2 else ""
        if indices and node.op_type.endswith("MaxPool") and (pool := UnpoolNode.match(node)):
            gives_codes = "Compact" in node.op_type or pool.attributes.get("compact")
            if not gives_codes:
                plain_input = x if node.op_type in _SELECTING else None
                yield PoolSite(name, plain_input, indices, pool.spatial_rank, bool(pool.inner_axes))
        elif node.op_type == "MaxPool" and indices:
            # PyTorch's exporters add a pool with a window of one element, which decides nothing.
            decides = max(node.attributes.get_ints("kernel_shape", ()), default=1) > 1
            if decides and not node.attributes.get_int("storage_order"):
                yield PoolSite(name, x, indices, None)
        elif node.op_type in _FLATTENING and (flat := _portable_indices(node)):
            yield PoolSite(name.rpartition("/")[0] or name, x, flat, 1)


def _portable_indices(flatten: ir.Node) -> str | None:
    """A portable pool ends by gathering from its flattened input with its flattened indices."""
    if "/unpool_" not in (flatten.name or ""):
        return None
    for reader, position in flatten.outputs[0].uses():
        if (reader.op_type, position) == ("GatherElements", 0) and (indices := reader.inputs[1]):
            source = indices.producer()
            return indices.name if source and source.op_type in _FLATTENING else None
    return None
