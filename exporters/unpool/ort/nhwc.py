"""Choosing the CUDA provider's channels-last kernels without its option `prefer_nhwc`.

    before:  y = Conv(x, w)
    after:   y = Transpose(com.ms.internal.nhwc.Conv(Transpose(x), w))

The option makes the same change, but only after nodes have been assigned to providers. The second
assignment that follows puts all arithmetic on shapes on the GPU. Each size must then be copied
back while the CPU waits, which is slow and rules out a CUDA graph. ONNX Runtime cancels the
transposes that meet in either case.
"""

import onnx_ir as ir

from unpool.graph.builder import Builder, replace_value
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import FLOAT_TYPES, to_channels_first, to_channels_last

_DOMAIN = "com.ms.internal.nhwc"
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_OPERATORS = ("Conv", "ConvTranspose", "BatchNormalization", *_POOLS)


class UseNhwcKernels(Pass):
    """Replace the nodes that `prefer_nhwc` would replace. Only CUDA can run the result."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        ranks = {
            node: rank
            for node in model.graph
            if is_standard(node, *_OPERATORS) and len(node.outputs) == 1
            if (x := node.inputs[0]) is not None and shapes[x].dtype in FLOAT_TYPES
            if (rank := shapes[x].rank) is not None and rank > 2
        }
        for node, rank in ranks.items():
            build, (x, *others) = Builder(model, node), node.inputs
            x = build.op("Transpose", x, perm=to_channels_last(rank))
            y = build.op(node.op_type, x, *others)
            last = y.producer()
            assert last is not None
            last.domain, last.name = _DOMAIN, node.name
            last.attributes.update(node.attributes)
            replace_value(node.outputs[0], build.op("Transpose", y, perm=to_channels_first(rank)))
            model.graph.remove(node, safe=True)
        if ranks:
            model.opset_imports[_DOMAIN] = model.opset_imports[""]
        return len(ranks)
