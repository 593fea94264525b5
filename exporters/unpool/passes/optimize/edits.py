"""The few graph operations that the rewrites share."""

from collections.abc import Sequence

import onnx_ir as ir

from unpool import native
from unpool.errors import UnpoolError
from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import attributes_of, is_ours, is_standard


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def is_valid_node(node: ir.Node | None, *op_types: str) -> bool:
    """One of our nodes, and well formed. The runtime reports what is wrong with others."""
    if node is None or not is_ours(node, *op_types):
        return False
    try:
        checked = native.Node(node.op_type, attributes_of(node))
    except UnpoolError:
        return False
    ports = checked.op.inputs
    least = sum(not port.optional for port in ports)
    given = all(node.inputs[:least]) and least <= len(node.inputs) <= len(ports)
    return given and len(node.outputs) == checked.output_count


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the elements, as its first input and in the same graph."""
    uses = [use for use in value.uses() if not is_standard(use.node, "Shape")]
    if value.is_graph_output() or len(uses) != 1:
        return None
    node, index = uses[0]
    return node if index == 0 and node.graph is value.graph else None


def replace(
    model: ir.Model,
    old: ir.Node,
    op: str,
    inputs: Sequence[ir.Value],
    attributes: native.Attributes,
) -> ir.Node:
    """Put one of our nodes in place of `old`. An output that becomes codes keeps its new type."""
    new = Builder(model, old).ours(op, inputs, attributes, old.name)
    for before, after in zip(old.outputs, new.outputs, strict=True):
        if before.dtype and after.dtype and before.dtype != after.dtype:
            before.shape = None
        replace_value(before, after)
    remove_dead([old])
    return new
