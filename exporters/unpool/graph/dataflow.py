"""Which values carry a model's data, and which only serve to compute sizes."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, TopologicalSortPass

from unpool.errors import UnpoolError
from unpool.graph.builder import Builder, replace_value
from unpool.graph.nodes import UnpoolNode
from unpool.graph.shapes import ShapeAnalysis

# The inputs of standard operators that give sizes, scales or positions.
_SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Slice", "Split", "Tile"), slice(1, None)),
    **dict.fromkeys(("GridSample", "Pad", "TopK", "Upsample"), slice(1, 2)),
    "MaxUnpool": slice(2, None),
}
# Operators that multiply by weights, and take most of a network's time.
MATRIX_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def flatten(model: ir.Model) -> None:
    """Inline local functions and sort the nodes, as the functions of this module expect."""
    try:
        TopologicalSortPass()(model)  # ONNX Runtime takes any order, and its tools write any
    except (ValueError, ir.passes.PassError) as error:
        raise UnpoolError("the model is not valid ONNX: its nodes form a cycle") from error
    if model.functions:
        InlinePass()(model)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH]


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs that have no default value."""
    return [value for value in graph.inputs if not value.is_initializer()]


def element_types(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Return the element type of each tensor for which it is known."""
    shapes, graphs = ShapeAnalysis(model), (model.graph, *model.graph.subgraphs())
    values = [v for graph in graphs for v in (*graph.inputs, *graph.initializers.values())]
    values += [value for node in model.graph.all_nodes() for value in node.outputs]
    return {value: dtype for value in values if (dtype := shapes[value].dtype) is not None}


def values_read(node: ir.Node) -> list[ir.Value]:
    """Return the values whose elements a node reads, in its subgraphs too."""
    if node.op_type in ("Shape", "Size"):
        return []
    read = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        read += [value for inner in graph for value in values_read(inner)]
    return read


def element_readers(value: ir.Value) -> list[ir.Node | None]:
    """Return the nodes that read more of a value than its shape, and None if it is an output."""
    readers = [node for node in value.consumers() if node.op_type not in ("Shape", "Size")]
    return [*readers, None] if value.is_graph_output() else [*readers]


def data_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that depend on the elements of an input, and not just on its shape.

    What a Loop or Scan passes to its body counts as an input.
    """
    data = {value for each in (graph, *graph.subgraphs()) for value in fed_inputs(each)}

    def visit(nodes: ir.Graph) -> None:
        for node in nodes:
            for subgraph in subgraphs(node):
                visit(subgraph)
            if not data.isdisjoint(values_read(node)):
                data.update(node.outputs)

    visit(graph)
    return data


def upstream_nodes(
    values: Iterable[ir.Value | None], stop: Callable[[ir.Node], bool] = lambda _: False
) -> set[ir.Node]:
    """Return the nodes whose results the elements of `values` are computed from."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in found and not stop(node):
            found.add(node)
            pending += values_read(node)
    return found


def size_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs from which a node takes sizes, scales or sampling positions."""
    if ours := UnpoolNode.match(node):
        return [ours.inputs.get("size")]
    return node.inputs[_SIZE_INPUTS.get(node.op_type, slice(0))]


def size_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes that compute sizes and scales, which a rounding error could change."""
    sizes = [value for node in graph.all_nodes() for value in size_inputs(node)]
    # A size can depend on data, as a count of detections does. The network is no part of it.
    return upstream_nodes(sizes, lambda n: n.op_type in MATRIX_OPERATORS or bool(subgraphs(n)))


def insert_after(model: ir.Model, value: ir.Value, op_type: str, **attributes: int) -> ir.Node:
    """Pass a node's result through a new node, whose output takes over its name and readers."""
    producer = value.producer()
    assert producer is not None
    node = Builder(model, producer).node(op_type, None, **attributes)
    producer.append(node)
    replace_value(value, node.outputs[0])
    node.replace_input_with(0, value)
    return node
