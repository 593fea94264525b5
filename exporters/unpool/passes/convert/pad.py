"""A Pad that mirrors becomes one of our pads.

before:  y = Pad<mode="reflect">(x, pads)
after:   y = ReflectionPad<pads=[...]>(x)
"""

from typing import Any

import onnx_ir as ir

from unpool.graph.shapes.rules import pads_of
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, Declined, require, spatial_axes


class ConvertPad(Conversion):
    op_types = ("Pad",)

    def family_of(self, node: ir.Node) -> str | None:
        mode = node.attributes.get("mode")
        return "reflection_pad" if mode and mode.value in ("reflect", None) else None

    def replace(self, context: Context, node: Any) -> ir.Node | None:
        if context.attributes(node).get("mode") != "reflect":
            return None
        shape = context.input_shape(node)
        pads = pads_of(context.node(node), len(shape))
        if pads is None:
            raise Declined("its pads are not constant")
        for n, (begin, end) in zip(shape, pads, strict=True):
            # ONNX crops before it pads, and we after. That matters if the mirror reaches the cut.
            if begin * end < 0 and not (
                isinstance(n, int) and max(begin, end) < n + min(begin, end)
            ):
                require(
                    context.pytorch,
                    "it crops and reflects one axis, and the order of the two may matter",
                )
                context.change_result("ONNX crops an axis before it reflects it, and PyTorch after")
        axes, attributes = spatial_axes([pair != (0, 0) for pair in pads])
        attributes["pads"] = [pads[axis][side] for side in (0, 1) for axis in axes]
        new = context.emit(
            context.builder(node), "ReflectionPad", node.inputs[:1], attributes, node
        )
        context.replace(node.outputs[0], new.outputs[0])
        return new
