"""Visiting every graph of a model."""

from collections.abc import Iterator
from itertools import chain

import onnx_ir as ir

from unpool.native import DOMAIN

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """Yield the main graph, the bodies of local functions, and every subgraph of those."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield from with_subgraphs(root)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the nodes of `all_graphs`."""
    return chain.from_iterable(all_graphs(model))


def with_subgraphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield a graph, and every graph within it."""
    # Every pass calls this, and onnx-ir's `Graph.subgraphs` takes several times as long.
    yield graph
    # Our own nodes have many attributes, and never a graph among them.
    attributes = [a for n in graph if n.domain != DOMAIN for a in n.attributes.data.values()]
    for attribute in attributes:
        if attribute.type in (_GRAPH, _GRAPHS) and attribute.value is not None:
            for subgraph in [attribute.value] if attribute.type is _GRAPH else attribute.value:
                yield from with_subgraphs(subgraph)
