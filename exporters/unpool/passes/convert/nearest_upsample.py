"""Resize and Upsample with mode "nearest"."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph import sizes as size_nodes
from unpool.graph.shapes import NodeInfo, Shape, is_static
from unpool.graph.shapes.rules import resize_request
from unpool.graph.shapes.symbols import Size, factor_of
from unpool.native import sampling
from unpool.passes.convert import pixels
from unpool.passes.convert.context import Context, Declined, Rewrite, require, spatial_axes

_MAX_DENOMINATOR = 1000
_MAX_SCALE = 2.0**20


class Length(NamedTuple):
    """An output axis: a constant, else a factor of the input's, else an element of a value."""

    size: int | None = None
    factor: float | None = None
    source: tuple[ir.Value, int] | None = None


def written_factor(scale: float) -> float:
    """The double that a user most likely wrote, where the file holds it as a float32."""
    require(1 / _MAX_SCALE <= scale <= _MAX_SCALE, f"it has a scale of {scale}")
    simple = float(Fraction(scale).limit_denominator(_MAX_DENOMINATOR))
    return simple if np.float32(simple) == scale else float(str(np.float32(scale)))


def length_of(n: Size, out: Size, source: tuple[ir.Value, int], as_pytorch: bool) -> Length:
    """An axis whose size goes from `n` to `out`, which `source` holds."""
    if isinstance(out, int):
        return Length(out)
    factor = factor_of(out, n)
    if factor is not None and (as_pytorch or factor.is_integer()):
        return Length(factor=written_factor(factor))
    return Length(source=source)


def emit(
    context: Context,
    like: ir.Node,
    old: ir.Value,
    x: ir.Value,
    axes: range,
    lengths: Sequence[Length],
    attributes: dict[str, Any],
) -> ir.Node:
    """Replace `old` by a NearestUpsample of `x`, sized in the plainest way that is right."""
    builder, shape, inputs = context.builder(old.producer()), context.shape(x), [x]
    fixed: list[int | None] = []
    fractions: list[Any] = []
    for axis, (size, factor, _) in zip(axes, lengths, strict=True):
        n = shape[axis]
        if isinstance(n, int) and factor is not None:
            size = sampling.output_size(n, factor)
        fixed.append(-1 if size is None and factor == 1 else size)
        if isinstance(n, int) and size and n:
            fractions.append(Fraction(size, n))
        else:
            fractions.append(factor and sampling.exact_fraction(factor))
    if None not in fixed:
        attributes = attributes | {"output_size": fixed}
    elif all(fractions):
        attributes = attributes | {
            "scales": [f.numerator for f in fractions],
            "scale_divisors": [f.denominator for f in fractions],
        }
    else:
        parts: list[Any] = []
        for axis, size, (_, factor, source) in zip(axes, fixed, lengths, strict=True):
            if source is not None:
                vector = builder.op("Reshape", source[0], [-1])
                parts.append(builder.slice(vector, source[1], source[1] + 1))
            elif factor is None or size not in (None, -1):
                parts.append([size])
            else:
                parts.append(
                    size_nodes.scaled(builder.op, builder.shape(x, axis, axis + 1), factor)
                )
        inputs.append(builder.op("Concat", *parts, axis=0))
    new = context.ours(builder, "NearestUpsample", inputs, attributes, like)
    context.replace(old, new.outputs[0])
    return new


def _modes(call: NodeInfo) -> tuple[str, str]:
    if call.op_type == "Upsample" or call.opset < 11:
        return "asymmetric", "floor"
    get = call.attributes.get
    return get("coordinate_transformation_mode", "half_pixel"), get(
        "nearest_mode", "round_prefer_floor"
    )


def _keeping_aspect(
    policy: str, shape: Shape, sizes: dict[int, Any]
) -> dict[int, tuple[int, float]]:
    given: Any = [shape[axis] for axis in sizes]
    require(is_static([*given, *sizes.values()]) and all(given), f"{policy} needs static sizes")
    scale = (min if policy == "not_larger" else max)(
        a / b for a, b in zip(sizes.values(), given, strict=True)
    )
    return {
        axis: (math.floor(n * scale + 0.5), scale) for axis, n in zip(sizes, given, strict=True)
    }


def _onnx_axis(call: NodeInfo, n: Size, length: Length, scale: float | None) -> pixels.Axis:
    modes = _modes(call)
    size, factor = length.size, scale or length.factor
    if call.opset < 11:
        require((factor or 1) >= 1, "before opset 11, runtimes disagree on how to downsample")
    if not isinstance(n, int):
        if factor is None:
            raise Declined("the pixels that it picks cannot be shown to be the same at every size")
        return pixels.probe(*modes, factor)
    if size is None:
        if factor is None:
            raise Declined("its sizes are given at run time, so the pixels cannot be compared")
        size = math.floor(n * factor)
        require(
            size == math.floor(np.float32(n) * np.float32(factor)),
            "its output size depends on the runtime",
        )
    require(n > 0, "its input is empty")
    return pixels.Axis(*modes, n, size, factor or size / n)


def _apply(context: Context, node: Any) -> ir.Node | None:
    if context.attributes(node).get("mode", "nearest") != "nearest":
        return None
    x, call = node.inputs[0], context.call(node)
    shape = context.typed_shape(x)
    request = resize_request(call, len(shape))
    if request is None:
        raise Declined("its scales are given at run time")
    kind, given = request
    as_pytorch = context.pytorch and _modes(call) == ("asymmetric", "floor")
    lengths = [Length(factor=1.0)] * len(shape)
    scales: dict[int, float] = {}
    policy = call.attributes.get("keep_aspect_ratio_policy", "stretch")
    if kind == "scales":
        for axis, scale in given.items():
            written = written_factor(scale)
            lengths[axis] = Length(factor=written if as_pytorch else scale)
    elif policy != "stretch":
        as_pytorch = False
        for axis, (size, scales[axis]) in _keeping_aspect(policy, shape, given).items():
            lengths[axis] = Length(size)
    else:
        for i, (axis, size) in enumerate(given.items()):
            n = shape[axis]
            if size != n and not (as_pytorch and axis < 2 and context.facts.equal([size], [n])):
                lengths[axis] = length_of(n, size, (node.inputs[3], i), as_pytorch)

    axes, attributes = spatial_axes([length.factor != 1 for length in lengths])
    if not as_pytorch:
        described = [_onnx_axis(call, shape[a], lengths[a], scales.get(a)) for a in axes]
        attributes |= pixels.sampling(described, [not isinstance(shape[a], int) for a in axes])
    elif kind == "scales":
        attributes |= sampling.scale_attributes([lengths[a].factor or 1 for a in axes])
    return emit(context, node, node.outputs[0], x, axes, [lengths[a] for a in axes], attributes)


REWRITE = Rewrite("nearest_upsample", ("Resize", "Upsample"), _apply)
