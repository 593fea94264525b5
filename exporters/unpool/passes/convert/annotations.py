"""Keeping a converted model's types and shapes where ONNX's inference can no longer find them."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from unpool.graph.nodes import is_ours
from unpool.graph.shapes import annotation
from unpool.io.traversal import all_graphs
from unpool.passes.convert.context import Context, contradicts


def correct(context: Context) -> None:
    """ONNX's inference gives some lengths that neither PyTorch nor the runtimes do."""
    for graph in all_graphs(context.model):
        for value in (output for node in graph for output in node.outputs):
            shape = context.facts[value].shape
            if contradicts(value.shape, shape):
                value.shape = annotation(shape)


def type_calls(context: Context) -> None:
    """Inference stops at our nodes, so the results of a function that holds one need annotating.

    It reads no annotations within functions. Such a function is inlined if another one calls it.
    """
    model = context.model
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
            if value.type is None and (fact := context.facts[value]).dtype is not None:
                value.dtype, value.shape = fact.dtype, annotation(fact.shape)
    if nested := affected & callers.keys():
        InlinePass(lambda function: function.identifier() in nested)(model)
        for function in model.functions.values():  # the pass gives only the model their imports
            for domain in sorted(
                {n.domain for n in function.all_nodes()} & model.opset_imports.keys()
            ):
                function.opset_imports.setdefault(domain, model.opset_imports[domain])
