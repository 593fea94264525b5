"""Running in float32 those of our float16 nodes whose results are compared, on the CPU provider.

    before:  peaks = Equal(IndexedMaxPool(heat), heat)
    after:   peaks = Equal(Cast<float16>(IndexedMaxPool(Cast<float32>(heat))), heat)

The provider runs most float16 nodes in float32, and leaves out the rounding between them. ONNX
Runtime 1.23 still rounds the input of a node that takes float16, as ours do. The two sides of the
comparison would then never be equal.
"""

import onnx_ir as ir

from unpool.graph.builder import Builder, replace_value
from unpool.graph.nodes import UnpoolNode, is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import readers

_POOLS = ("IndexedMaxPool", "AdaptiveMaxPool")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sub")


class WidenComparedPools(Pass):
    """Put casts around the float16 max pools that a comparison reads. No value changes."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        pools = [
            pool
            for node in model.graph
            if (pool := UnpoolNode.match(node, *_POOLS)) and len(pool.outputs) == 1
            if shapes[pool.x].dtype is ir.DataType.FLOAT16
            if any(is_standard(reader, *_COMPARISONS) for reader in readers(pool.y))
        ]
        for pool in pools:
            build = Builder(model, pool.node)
            x = build.op("Cast", pool.x, to=ir.DataType.FLOAT)
            y = build.ours(pool.op_type, pool.inputs | {"x": x}, pool.attributes).outputs[0]
            replace_value(pool.y, build.op("Cast", y, to=ir.DataType.FLOAT16))
            model.graph.remove(pool.node, safe=True)
        return len(pools)
