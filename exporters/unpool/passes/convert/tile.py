"""Keras's upsampling, which repeats each pixel with Tile, becomes a NearestUpsample.

before:  y = Reshape(Tile(Unsqueeze(x, [axis + 1])))    once for each spatial axis
after:   y = NearestUpsample(x)
"""

from contextlib import suppress

import onnx_ir as ir

from unpool.graph.dataflow import element_readers
from unpool.graph.nodes import is_standard
from unpool.passes.convert import pixels
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, Declined, inputs_of, spatial_axes
from unpool.passes.convert.upsample_node import Length, as_onnx, emit_upsample

_Step = tuple[ir.Value, ir.Value, list[int]]  # the input, the result, and each axis's factor


class ConvertTile(Conversion):
    family, op_types = "nearest_upsample", ("Tile",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        if (step := _step(context, node)) is None:
            return None
        x, y, factors = step
        if factors[0] > 1 or not (context.shapes[x].dtype or ir.DataType.BOOL).is_floating_point():
            return None  # Such a Tile makes a batch or a mask, and upsamples no image.
        merged, last = (y, factors), node
        while (found := _next_step(context, merged[0])) is not None:
            last, (_, later, more) = found
            merged = later, [a * b for a, b in zip(merged[1], more, strict=True)]
        if last is node:
            return self._upsample(context, node, x, y, factors)
        new = self._upsample(context, last, x, *merged)
        if any(is_standard(reader, "Shape") for reader in y.consumers()):
            # The first step stays if anything still needs the shape of its result.
            with suppress(Declined):
                self._upsample(context, node, x, y, factors)
        return new

    def _upsample(
        self, context: Context, like: ir.Node, x: ir.Value, y: ir.Value, factors: list[int]
    ) -> ir.Node:
        shape = context.shape(x)
        axes, attributes = spatial_axes([factor > 1 for factor in factors])
        probes = [pixels.probe("asymmetric", "floor", float(factors[axis])) for axis in axes]
        attributes |= pixels.sampling(probes, [True] * len(axes))
        lengths = [as_onnx(Length(factor=float(factors[axis])), shape[axis]) for axis in axes]
        return emit_upsample(context, like, y, x, axes, lengths, attributes, shape)


def _step(context: Context, tile: ir.Node) -> _Step | None:
    """Match a Tile that repeats new axes of size 1, which are then merged into the ones before."""
    shape, repeats = (
        context.shapes[inputs_of(tile)[0]].shape,
        context.shapes[inputs_of(tile)[-1]].numbers,
    )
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
    before, after = context.views_before(inputs_of(tile)[0]), context.views_after(tile.outputs[0])
    x = next((v for v in before if context.shapes.has_shape(v, sizes)), None)
    y = next((v for v in after if context.shapes.has_shape(v, grown)), None)
    return (x, y, factors) if x and y and 3 <= len(sizes) <= 5 and max(factors) > 1 else None


def _next_step(context: Context, value: ir.Value) -> tuple[ir.Node, _Step] | None:
    """Return the Tile that follows and its step, if nothing else reads the elements of `value`."""
    reader, *others = element_readers(value) or [None]
    if reader is None or others or not context.only_reshapes(reader):
        return None
    for tile in context.views_after(reader.outputs[0])[-1].consumers():
        if is_standard(tile, "Tile") and (step := _step(context, tile)) and step[0] is value:
            return tile, step
    return None
