"""Pad with mode "reflect"."""

from typing import Any

import onnx_ir as ir

from unpool.graph.shapes.rules import pads_of
from unpool.passes.convert.context import Context, Declined, Rewrite, require, spatial_axes


def _apply(context: Context, node: Any) -> ir.Node | None:
    if "mode" not in node.attributes or context.attributes(node).get("mode") != "reflect":
        return None
    x = node.inputs[0]
    shape = context.typed_shape(x)
    pads = pads_of(context.call(node), len(shape))
    if pads is None:
        raise Declined("its pads are not constant")
    for n, (begin, end) in zip(shape, pads, strict=True):
        # ONNX crops before it reflects, and PyTorch after. They differ if a mirror reaches the cut.
        if begin * end < 0 and not context.pytorch:
            require(
                isinstance(n, int) and max(begin, end) < n + min(begin, end),
                "it crops and reflects one axis, and the order of the two may matter",
            )
    axes, attributes = spatial_axes([pair != (0, 0) for pair in pads])
    attributes["pads"] = [pads[axis][side] for side in (0, 1) for axis in axes]
    new = context.ours(context.builder(node), "ReflectionPad", [x], attributes, node)
    context.replace(node.outputs[0], new.outputs[0])
    return new


REWRITE = Rewrite("reflection_pad", ("Pad",), _apply)
