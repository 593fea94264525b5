"""Putting the nodes in an order in which each follows its inputs.

    before:  b = Relu(a)    a = Conv(x)
    after:   a = Conv(x)    b = Relu(a)

ONNX Runtime takes nodes in any order, but the other passes walk the graph from its start.
"""

import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass


class SortNodes(Pass):
    """Sort the graph if it is out of order. That alone does not count as a change."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        later = set(model.graph)
        for node in model.graph:
            if any(value is not None and value.producer() in later for value in node.inputs):
                try:
                    model.graph.sort()
                except ValueError as error:
                    raise UnpoolError("the model is not valid ONNX: it has a cycle") from error
                break
            later.remove(node)
        return 0
