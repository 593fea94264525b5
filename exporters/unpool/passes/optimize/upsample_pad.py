"""Upsampling and padding in one pass, for back ends that have no `FusedRemap`.

before:  y = ReflectionPad<pads>(NearestUpsample(x))
after:   y = NearestUpsample<pads>(x)
"""

import onnx_ir as ir

from unpool.graph.nodes import UnpoolNode
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import only_reader, replace_node


class FuseUpsampleAndPad(Pass):
    """Move a reflection pad into the upsample before it."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        count = 0
        for node in list(model.graph):
            upsample = node.graph and UnpoolNode.match(node, "NearestUpsample")
            if not upsample or "pads" in upsample.attributes or len(upsample.y.uses()) > 1:
                continue
            pad = UnpoolNode.match(only_reader(upsample.y), "ReflectionPad")
            if (
                pad is not None
                and pad.layout == upsample.layout
                and _pads_fit(shapes, upsample, pad)
            ):
                attributes = upsample.attributes | pad.attributes
                replace_node(model, pad.node, "NearestUpsample", upsample.inputs, attributes)
                count += 1
        return count


def _pads_fit(shapes: ShapeAnalysis, upsample: UnpoolNode, pad: UnpoolNode) -> bool:
    """Return whether each pad is proven to be shorter than its axis, as the upsample requires."""
    least = upsample.per_axis("output_size", 1)
    if "scales" in upsample.attributes and not {"size", "output_size"} & {
        *upsample.inputs,
        *upsample.attributes,
    }:
        pairs = zip(
            upsample.per_axis("scales"), upsample.per_axis("scale_divisors", 1), strict=True
        )
        least = [scale // divisor for scale, divisor in pairs]
    sizes = upsample.spatial(shapes[upsample.y].shape) or least
    axes = zip(sizes, least, pad.pads, strict=True)
    return all(max(pads) < (n if isinstance(n, int) else max(m, 1)) for n, m, pads in axes)
