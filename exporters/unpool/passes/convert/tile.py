"""Keras's upsampling, which repeats each pixel with Tile, becomes a NearestUpsample.

before:  y = Reshape(Tile(Unsqueeze(x, [axis + 1])))    once for each spatial axis
after:   y = NearestUpsample(x)
"""

from typing import Any

import onnx_ir as ir

from unpool.graph.nodes import is_standard
from unpool.passes.convert import pixels
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, spatial_axes
from unpool.passes.convert.upsample_node import Length, as_onnx, emit_upsample

_Step = tuple[ir.Value, ir.Value, list[int]]  # the input, the result, and each axis's factor


class ConvertTile(Conversion):
    family, op_types = "nearest_upsample", ("Tile",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        if (step := _step(context, node)) is None:
            return None
        x, y, factors = step
        while (later := _next_step(context, y)) is not None:
            y, factors = later[1], [a * b for a, b in zip(factors, later[2], strict=True)]
        shape = context.shape(x)
        if factors[0] > 1 or not (context.shapes[x].dtype or ir.DataType.BOOL).is_floating_point():
            return None  # Such a Tile makes a batch or a mask, and upsamples no image.
        axes, attributes = spatial_axes([factor > 1 for factor in factors])
        probes = [pixels.probe("asymmetric", "floor", float(factors[axis])) for axis in axes]
        attributes |= pixels.sampling(probes, [True] * len(axes))
        lengths = [as_onnx(Length(factor=float(factors[axis])), shape[axis]) for axis in axes]
        return emit_upsample(context, node, y, x, axes, lengths, attributes, shape)


def _step(context: Context, tile: Any) -> _Step | None:
    """Match a Tile that repeats new axes of size 1, which are then merged into the ones before."""
    shape, repeats = context.shapes[tile.inputs[0]].shape, context.shapes[tile.inputs[-1]].numbers
    if not shape or not repeats or len(repeats) != len(shape) or repeats[0] != 1:
        return None
    sizes, factors = [], []
    for n, times in zip(shape, repeats, strict=True):
        if times == 1:
            sizes.append(n)
            factors.append(1)
        elif n == 1 and times > 1:
            factors[-1] *= times
        else:
            return None
    grown = [n * factor for n, factor in zip(sizes, factors, strict=True)]
    before, after = context.views_before(tile.inputs[0]), _reshapings(context, tile.outputs[0])
    x = next((v for v in before if context.shapes.equal(context.shapes[v].shape, sizes)), None)
    y = next((v for v in after if context.shapes.equal(context.shapes[v].shape, grown)), None)
    return (x, y, factors) if x and y and 3 <= len(sizes) <= 5 and max(factors) > 1 else None


def _reshapings(context: Context, value: ir.Value) -> list[ir.Value]:
    """Like `views_after`, but other nodes may read a shape, as dynamic files do."""
    readers = [reader for reader in value.consumers() if reader.graph is value.graph]
    views = [r.outputs[0] for r in readers if r.inputs[0] is value and context.only_reshapes(r)]
    return context.views_after(views[0]) if views else []


def _next_step(context: Context, value: ir.Value) -> _Step | None:
    """Return the step that follows, if nothing else reads `value`."""
    for reader in context.views_after(value)[-1].consumers():
        if is_standard(reader, "Tile") and (step := _step(context, reader)) and step[0] is value:
            return step
    return None
