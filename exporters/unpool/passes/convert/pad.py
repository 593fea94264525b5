"""Padding that copies elements becomes a ReflectionPad or a BorderPad.

before:  y = Pad<mode="reflect">(x, pads)
after:   y = ReflectionPad(x)

before:  y = Pad(x, pads) in any of these modes, with pads that are computed from sizes
after:   y = PadToSize(x, Shape(x) + begins + ends)

before:  y = Pad<mode="edge">(x, pads), or "wrap"
     or  y = Concat(x[-before:], x, x[:after]) on each axis      PyTorch's circular pad
     or  y = Compress(Pad<mode="reflect">(Pad(x, 1))) on each axis      tf2onnx's symmetric pad
after:   y = BorderPad<mode=...>(x)
"""

import operator
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.nodes import ONNX_PAD_MODES, is_standard
from unpool.graph.shapes import Size
from unpool.graph.shapes.contents import slices_of
from unpool.graph.shapes.rules import RULE_ERRORS, WHOLE_AXIS, pads_of, symbolic_pads_of
from unpool.native.pad_modes import CIRCULAR, REFLECT, SYMMETRIC, alignment
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import (
    Context,
    Declined,
    inputs_of,
    producer_of,
    require,
    spatial_axes,
)

_MODES = {name: mode for mode, name in ONNX_PAD_MODES.items()}
_Pads = list[tuple[int, int]]  # before and after each axis


def _emit_pad(context: Context, like: ir.Node, x: ir.Value, pads: _Pads, mode: int) -> ir.Node:
    """Replace the output of `like` by a pad of `x`."""
    axes, attributes = spatial_axes([pair != (0, 0) for pair in pads])
    attributes["pads"] = [pads[axis][side] for side in (0, 1) for axis in axes]
    op = "ReflectionPad" if mode == REFLECT else "BorderPad"
    if op == "BorderPad":
        attributes["mode"] = mode
    new = context.emit(context.builder(like), op, [x], attributes, like)
    context.replace(like.outputs[0], new.outputs[0])
    return new


def _emit_pad_to_size(context: Context, node: Any, rank: int, mode: int) -> ir.Node:
    """Replace a Pad whose pads are not constant."""
    pads = symbolic_pads_of(context.node(node), rank)
    if pads is None or any(node.inputs[3:]):
        raise Declined("its pads are not constant, and cannot be traced to the sizes of tensors")
    require("pad_to_size" in context.settings.families, "its pads are not constant")
    try:
        axes, attributes = spatial_axes([pair != (0, 0) for pair in pads])
        attributes |= alignment([pads[axis] for axis in axes], operator.eq)
    except UnpoolError as error:
        raise Declined(f"its pads are not constant, and {error}") from error
    if mode == CIRCULAR:
        context.narrow_inputs("a pad may turn out to be negative")
    builder, (x, vector) = context.builder(node), node.inputs[:2]
    size = builder.shape(x, axes.start, axes.stop)
    for side in 0, rank:
        size = builder.op("Add", size, builder.slice(vector, side + axes.start, side + axes.stop))
    new = context.emit(builder, "PadToSize", [x, size], attributes | {"mode": mode}, node)
    context.replace(node.outputs[0], new.outputs[0])
    return new


class ConvertPad(Conversion):
    op_types = ("Pad",)

    def family_at(self, node: ir.Node) -> str | None:
        mode = node.attributes.get("mode")
        if mode is None or mode.value == "constant":
            return None
        return "border_pad" if mode.value in ("edge", "wrap") else "reflection_pad"

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        if (mode := _MODES.get(context.attributes(node).get("mode", "constant"))) is None:
            return None
        shape = context.input_shape(node)
        pads = pads_of(context.node(node), len(shape))
        if pads is None:
            return _emit_pad_to_size(context, node, len(shape), mode)
        require(mode != CIRCULAR or np.min(pads) >= 0, "it both crops and wraps")
        for n, (begin, end) in zip(shape, pads, strict=True):
            # ONNX crops before it pads, and we after. That matters if the pad reads past the cut.
            clear = isinstance(n, int) and max(begin, end) < n + min(begin, end)
            if begin * end < 0 and mode == REFLECT and not clear:
                reason = "it crops and reflects one axis, and the order of the two may matter"
                require(context.pytorch, reason)
                context.change_result("ONNX crops an axis before it reflects it, and PyTorch after")
        return _emit_pad(context, node, inputs_of(node)[0], pads, mode)


class ConvertCircularConcat(Conversion):
    family, op_types = "border_pad", ("Concat",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        if (step := _wrapped(context, node)) is None:
            return None
        x, pads = step[0], {step[1]: step[2]}
        while not node.outputs[0].is_graph_output():  # take in the axes that follow
            y = node.outputs[0]
            later: Any = next((n for n in y.consumers() if is_standard(n, "Concat")), None)
            step = later and _wrapped(context, later)
            if (
                not step
                or step[0] is not y
                or step[1] in pads
                or len(y.uses()) > len(inputs_of(later))
            ):
                break
            node, pads[step[1]] = later, step[2]
        shape = context.shape(x)
        for axis, pair in pads.items():
            n = shape[axis]
            longest = n if isinstance(n, int) else 1
            require(max(pair) <= longest, "an axis may be shorter than the slice that wraps it")
        every = [pads.get(axis, (0, 0)) for axis in range(len(shape))]
        return _emit_pad(context, node, x, every, CIRCULAR)


def _wrapped(context: Context, concat: ir.Node) -> tuple[ir.Value, int, tuple[int, int]] | None:
    """Return the tensor, axis and pads, if a Concat puts a tensor's two ends around it."""
    parts = list(inputs_of(concat))
    sources = [next(iter(context.operands(part, "Slice")), None) for part in parts]
    middle = next((i for i, part in enumerate(parts) if part in sources), None)
    if middle is None or middle > 1 or len(parts) - middle > 2:
        return None
    x, pads = parts[middle], [0, 0]
    dtype, shape, _ = context.shapes[x]
    if not shape or len(shape) < 3 or dtype is None or not dtype.is_floating_point():
        return None
    axis = context.attributes(concat).get("axis", 0) % len(shape)
    for i in {*range(len(parts))} - {middle}:
        if sources[i] is not x:
            return None
        try:
            slices = list(slices_of(context.node(producer_of(parts[i])), len(shape)))
        except RULE_ERRORS:
            return None
        taken, n = slices.pop(axis), shape[axis]
        if taken.step != 1 or any(s != slice(None) for s in slices):
            return None
        known = isinstance(n, int)
        if i > middle and taken.start == 0 and 0 < taken.stop < WHOLE_AXIS:
            pads[1] = taken.stop
        elif (
            i < middle and taken.stop >= (n if known else WHOLE_AXIS) and (known or taken.start < 0)
        ):
            pads[0] = -taken.start if taken.start < 0 else n - taken.start
        else:
            return None
    return (x, axis, (pads[0], pads[1])) if axis and min(pads) >= 0 else None


class ConvertSymmetricPad(Conversion):
    """tf2onnx puts a border of 1 around the tensor, reflects it, and then drops that border."""

    family, op_types = "border_pad", ("Compress",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        if any(is_standard(reader, "Compress") for reader in node.outputs[0].consumers()):
            return None  # the last one of the chain stands for all
        chain = [node]
        while len(chain) <= 8 and is_standard(inputs_of(chain[-1])[0].producer(), "Compress"):
            chain.append(producer_of(inputs_of(chain[-1])[0]))
        mirror = inputs_of(chain[-1])[0].producer()
        if not is_standard(mirror, "Pad") or context.attributes(mirror).get("mode") != "reflect":
            return None
        if not is_standard(border := inputs_of(mirror)[0].producer(), "Pad"):
            return None
        shape, padded = context.input_shape(border), context.shape(mirror.outputs[0])
        pads = pads_of(context.node(mirror), len(shape))
        if pads is None:
            raise Declined("its pads are not constant")
        dropped = {}
        for each in chain:
            axis: Any = context.attributes(each).get("axis")
            require(axis is not None, "it does not drop the border of a symmetric pad")
            dropped[axis % len(shape)] = _dropped(context, inputs_of(each)[1], padded[axis])
        wanted = {a: {p[0], padded[a] - 1 - p[1]} for a, p in enumerate(pads) if p != (0, 0)}
        borders = [(1, 1) if axis in wanted else (0, 0) for axis in range(len(shape))]
        require(
            (len(chain), dropped) == (len(wanted), wanted)
            and pads_of(context.node(border), len(shape)) == borders
            and np.min(pads) >= 0,
            "it does not drop the border of a symmetric pad",
        )
        if any(max(pads[a]) > 1 and not isinstance(shape[a], int) for a in wanted):
            context.narrow_inputs("an axis may be shorter than its pad")
        return _emit_pad(context, node, inputs_of(border)[0], pads, SYMMETRIC)


def _dropped(context: Context, mask: ir.Value, length: Size) -> set[Size] | None:
    """Return the positions at which a mask of this length is false, if they are proven."""
    shapes = context.shapes
    if shapes[mask].shape != (length,):
        return None
    if (array := shapes.constant(mask)) is not None:
        return set(np.flatnonzero(~array).tolist())
    scattered = context.operands(mask, "ScatterElements", "Scatter")
    if not scattered or not context.operands(scattered[0], "ConstantOfShape"):
        return None
    ones, positions, values = scattered
    fill, places = context.attributes(producer_of(ones)).get("value"), shapes[positions].numbers
    if not (fill and fill.numpy().all() and places and shapes[values].numbers == [0] * len(places)):
        return None
    return {length + place if place < 0 else place for place in places}
