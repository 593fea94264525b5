"""A global max pool becomes an adaptive one.

    before:  y = GlobalMaxPool(x)
    after:   y = AdaptiveMaxPool<output_size=[1, 1]>(x)

Exporters write other adaptive pools as a MaxPool for one input size, which cannot be told apart.
"""

from typing import Any

import onnx_ir as ir

from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, inputs_of, require


class ConvertGlobalMaxPool(Conversion):
    family, op_types = "adaptive_max_pool", ("GlobalMaxPool",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node:
        x = inputs_of(node)[0]
        rank = len(context.shape(x)) - 2
        require(1 <= rank <= 3, f"it has {rank} spatial axes")
        attributes: dict[str, Any] = {"spatial_rank": rank, "output_size": [1] * rank}
        new = context.emit(context.builder(node), "AdaptiveMaxPool", [x], attributes, node)
        context.replace(node.outputs[0], new.outputs[0])
        return new
