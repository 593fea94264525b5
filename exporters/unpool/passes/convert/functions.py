"""Keeping the types of a local function's results known once it holds one of our nodes.

    before:  y = local.Block(x), whose type ONNX infers from the function's body
    after:   y = local.Block(x), declared float[1, 3, ?, ?]

ONNX's inference stops at our nodes, and reads no declarations inside functions. So such a function
is also inlined wherever another function calls it.
"""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from unpool.graph.nodes import is_ours
from unpool.graph.shapes import ShapeAnalysis, annotation
from unpool.passes.base import Pass


class AnnotateFunctionCalls(Pass):
    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        callers: dict[ir.OperatorIdentifier, list[ir.OperatorIdentifier]] = {}
        holding = []
        for key, function in model.functions.items():
            for node in function.all_nodes():
                callers.setdefault(node.op_identifier(), []).append(key)
            if any(map(is_ours, function.all_nodes())):
                holding.append(key)
        affected = set(holding)
        while holding:
            holding += (new := set(callers.get(holding.pop(), ())) - affected)
            affected |= new
        for node in model.graph.all_nodes() if affected else ():
            for value in node.outputs if node.op_identifier() in affected else ():
                if value.type is None and (info := shapes[value]).dtype is not None:
                    value.dtype, value.shape = info.dtype, annotation(info.shape)
        if nested := affected & callers.keys():
            InlinePass(lambda function: function.identifier() in nested)(model)
            for function in model.functions.values():  # the pass gives only the model their imports
                for domain in sorted(
                    {n.domain for n in function.all_nodes()} & model.opset_imports.keys()
                ):
                    function.opset_imports.setdefault(domain, model.opset_imports[domain])
        return len(affected)
