"""Writing a NearestUpsample, with its output size given in the plainest way that is right."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph import sizes as size_nodes
from unpool.graph.builder import Builder
from unpool.graph.shapes import Shape
from unpool.graph.shapes.symbols import Size, factor_of
from unpool.native import sampling
from unpool.passes.convert import pixels
from unpool.passes.convert.context import Context, producer_of, require

_MAX_DENOMINATOR = 1000
_MAX_SCALE = 2.0**20
_MAX_EXACT = 2**22  # outputs on an axis


class Length(NamedTuple):
    """The length of an output axis: a constant, a factor of the input's, or a vector's element.

    If it is `limited`, the node only picks the right pixels while float32 holds each position.
    """

    size: int | None = None
    factor: float | None = None
    source: tuple[ir.Value, int] | None = None
    limited: bool = False


def written_factor(scale: float) -> float:
    """Return the double that a user most likely wrote, where the file holds it as a float32."""
    require(1 / _MAX_SCALE <= scale <= _MAX_SCALE, f"it has a scale of {scale}")
    simple = float(Fraction(scale).limit_denominator(_MAX_DENOMINATOR))
    return simple if np.float32(simple) == scale else float(str(np.float32(scale)))


def length_of(n: Size, out: Size, source: tuple[ir.Value, int], any_factor: bool) -> Length:
    """Return the length of an axis whose size goes from `n` to `out`, which `source` holds."""
    if isinstance(out, int):
        return Length(out)
    factor = factor_of(out, n)
    if factor is not None and (any_factor or factor.is_integer()):
        return Length(factor=written_factor(factor))
    return Length(source=source)


def emit_upsample(
    context: Context,
    like: ir.Node,
    old: ir.Value,
    x: ir.Value,
    axes: range,
    lengths: Sequence[Length],
    attributes: dict[str, Any],
    shape: Shape,
) -> ir.Node:
    """Replace `old` by a NearestUpsample of `x`, which has this shape."""
    builder, inputs = context.builder(producer_of(old)), [x]
    limited = any(length.limited for length in lengths)
    if limited:
        context.narrow_inputs(f"an axis may have {_MAX_EXACT} outputs or more")
    fixed: list[int | None] = []
    fractions: list[Any] = []
    for axis, (size, factor, *_) in zip(axes, lengths, strict=True):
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
    elif all(fractions) and not limited:
        attributes = attributes | {
            "scales": [f.numerator for f in fractions],
            "scale_divisors": [f.denominator for f in fractions],
        }
    else:
        parts: list[Any] = []
        for axis, size, (_, factor, source, _) in zip(axes, fixed, lengths, strict=True):
            if source is not None:
                vector = builder.op("Reshape", source[0], [-1])
                parts.append(builder.slice(vector, source[1], source[1] + 1))
            elif factor is None or size not in (None, -1):
                parts.append([size])
            else:
                parts.append(
                    size_nodes.scaled(builder.op, builder.shape(x, axis, axis + 1), factor)
                )
        sizes = builder.op("Concat", *parts, axis=0)
        inputs.append(_within_limit(builder, sizes, lengths) if limited else sizes)
    new = context.emit(builder, "NearestUpsample", inputs, attributes, like)
    context.replace(old, new.outputs[0])
    return new


def as_onnx(length: Length, n: Size) -> Length:
    """Mark an axis on which the node must pick ONNX's pixels at whatever size it is given."""
    exact = isinstance(n, int) or pixels.is_power_of_two(length.factor or 1)
    return length._replace(limited=not exact)


def _within_limit(builder: Builder, sizes: ir.Value, lengths: Sequence[Length]) -> ir.Value:
    """Return `sizes`, through a Gather that fails past the limit. Its name is the message."""
    limits = [_MAX_EXACT if length.limited else 2**62 for length in lengths]
    guard = builder.node("Gather", [0], builder.op("Div", sizes, limits))
    guard.name = f"{guard.name}: an upsampled axis must be shorter than {_MAX_EXACT}"
    return builder.op("Add", sizes, guard.outputs[0])
