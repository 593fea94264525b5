"""Plane offsets: what turns indices within a plane into indices across the tensor."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder
from unpool.graph.shapes import Shape, is_static, product
from unpool.graph.shapes.symbols import Size
from unpool.passes.convert.context import Context

_MAX_FACTORS = 4


class Offsets(NamedTuple):
    """The first `outer_axes` of the indices number the planes; plane p starts at p * `step`."""

    outer_axes: int
    step: Size | None  # None where there is only one plane


def _step(array: np.ndarray) -> int | None:
    flat = array.reshape(-1)
    if flat.size < 2 or flat[0] != 0:
        return None
    return int(flat[1]) if (np.diff(flat) == flat[1]).all() else None


def ramp_step(context: Context, value: ir.Value, depth: int = 0) -> Size | None:
    """Return the s for which the elements are 0, s, 2s, ..., if there is one."""
    source = context.views_before(value)[-1]
    if (step := context.inspect(source, _step)) is not None:
        return step
    match [context.shapes[v].elements for v in context.operands(source, "Range")]:
        case [[0], _, [step]]:
            return step
    factors = context.operands(source, "Mul") if depth < _MAX_FACTORS else ()
    for ramp, scalar in zip(factors, reversed(factors), strict=True):
        match context.shapes[scalar].elements:
            case [factor] if (step := ramp_step(context, ramp, depth + 1)) is not None:
                return step * factor
    return None


def match(context: Context, offsets: ir.Value, indices: ir.Value) -> Offsets | None:
    """Return how `offsets`, broadcast against `indices`, numbers their planes, if it does."""
    info, shape = context.shapes[offsets], context.shapes[indices].shape
    if info.shape is None or shape is None or len(info.shape) > len(shape):
        return None
    step = ramp_step(context, offsets)
    if step is None and info.elements != [0]:
        return None
    aligned = (1,) * (len(shape) - len(info.shape)) + info.shape
    for outer_axes in (2, 1, 0):
        planes = shape[:outer_axes] + (1,) * (len(shape) - outer_axes)
        if outer_axes < len(shape) and context.shapes.equal(aligned, planes):
            return Offsets(outer_axes, step)
    return None


def split(context: Context, value: ir.Value) -> tuple[ir.Value, Offsets] | None:
    """Return `value` as the sum of indices and plane offsets, if it is one."""
    terms = context.operands(context.views_before(value)[-1], "Add")
    for indices, offsets in zip(terms, reversed(terms), strict=True):
        if (found := match(context, offsets, indices)) is not None:
            return indices, found
    return None


def emit(builder: Builder, x: ir.Value, shape: Shape, spatial_rank: int) -> ir.Value:
    """Return the offset of each plane of `x`, which has this shape."""
    outer_axes = len(shape) - spatial_rank
    sizes = [size(builder, x, shape, axis) for axis in range(len(shape))]
    count, step = times(builder, sizes[:outer_axes]), times(builder, sizes[outer_axes:])
    planes: Any = shape[:outer_axes]
    ones = [1] * spatial_rank
    target: Any = (
        [*planes, *ones]
        if is_static(planes)
        else builder.op("Concat", builder.shape(x, 0, outer_axes), ones, axis=0)
    )
    if builder.opset < 11:  # which brought Range
        return builder.constant(np.arange(count).reshape(target) * step)
    return builder.op("Mul", builder.op("Reshape", builder.op("Range", 0, count, 1), target), step)


def size(builder: Builder, x: ir.Value, shape: Shape, axis: int) -> Any:
    """Return one size of `x`: an int if it is known, or else a scalar in the graph."""
    n = shape[axis]
    return n if isinstance(n, int) else builder.op("Gather", builder.shape(x), axis)


def times(builder: Builder, factors: list[Any]) -> Any:
    result: Any = product([n for n in factors if isinstance(n, int)])
    for factor in factors:
        if not isinstance(factor, int):
            result = factor if result == 1 else builder.op("Mul", result, factor)
    return result
