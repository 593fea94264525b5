"""Giving upsamples back to the CPU provider's own kernel.

    before:  Conv -> NearestUpsample<scales=[2, 2]> -> Conv
    after:   Conv -> Resize -> Conv

The provider runs float32 convolutions in a blocked layout, which its Resize takes too, and it
reorders the tensors on both sides of any node of ours.
"""

import onnx_ir as ir

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import near_convolutions
from unpool.passes.optimize.phases import exact_factors


class KeepBlockedLayout(Pass):
    """Replace float32 2D upsamples by 2, 4 or 8 among convolutions with `Resize`."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        views = (UnpoolNode.match(node, "NearestUpsample") for node in model.graph)
        upsamples = [view for view in views if view and view.layout == (2, 0)]
        near, count = near_convolutions(model.graph) if upsamples else set(), 0
        for view in upsamples:
            build = Builder(model, view.node)
            is_float = shapes[view.x].dtype is ir.DataType.FLOAT
            factors = is_float and view.node in near and exact_factors(shapes, view)
            if factors and build.opset >= 11:
                roi, scales = (build.constant(v, ir.DataType.FLOAT) for v in ([], [1, 1, *factors]))
                mode = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                replace_value(view.y, build.op("Resize", view.x, roi, scales, **mode))
                remove_dead([view.node])
                count += 1
        return count
