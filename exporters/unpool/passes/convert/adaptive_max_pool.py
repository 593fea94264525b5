"""GlobalMaxPool. Exporters write other adaptive pools as a MaxPool for one input size."""

from typing import Any

import onnx_ir as ir

from unpool.passes.convert.context import Context, Rewrite, require


def _apply(context: Context, node: Any) -> ir.Node:
    x = node.inputs[0]
    rank = len(context.shape(x)) - 2
    require(1 <= rank <= 3, f"it has {rank} spatial axes")
    attributes: Any = {"spatial_rank": rank, "output_size": [1] * rank}
    new = context.ours(context.builder(node), "AdaptiveMaxPool", [x], attributes, node)
    context.replace(node.outputs[0], new.outputs[0])
    return new


REWRITE = Rewrite("adaptive_max_pool", ("GlobalMaxPool",), _apply)
