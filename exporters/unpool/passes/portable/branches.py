"""Moving work into the branches of the new `If` nodes, so that a run does less of it.

    before:  n = Shape(x);  y = If(c) f(x) else g(x, n);  z = If(c) f(y) else h(y)
    after:   z = If(c) f(f(x)) else h(g(x, Shape(x)))

A runtime copies or reorders what enters and leaves a branch, so one `If` is quicker than two.
"""

import onnx_ir as ir

from unpool.graph.dataflow import subgraphs


def tighten_branches(nodes: list[ir.Node]) -> None:
    """Rearrange `nodes`, which are in the order of their graphs and have no side effects."""
    owners = {branch: node for node in nodes if node.op_type == "If" for branch in subgraphs(node)}
    for node in reversed(nodes):
        graph, y = node.graph, node.outputs[0]
        if graph is None or len(node.outputs) > 1 or y.is_graph_output():
            continue
        places = {reader.graph for reader in y.consumers()}
        readers = {owners.get(place) for place in places if place is not None}
        reader = readers.pop() if len(readers) == 1 else None
        if reader is None or reader.graph is not graph:
            continue
        if node.op_type == "If" and node.inputs == reader.inputs:
            for first, second in zip(subgraphs(node), subgraphs(reader), strict=True):
                result = first.outputs.pop()
                for user, position in y.uses():
                    if user.graph is second:
                        user.replace_input_with(position, result)
                _move(list(first), first, second)
            graph.remove(node, safe=True)
        elif len(places) == 1 and (branch := places.pop()) is not None:
            _move([node], graph, branch)


def _move(nodes: list[ir.Node], source: ir.Graph, target: ir.Graph) -> None:
    source.remove(nodes)
    target.insert_before(target[0], nodes)
