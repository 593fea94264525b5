"""Nearest upsampling and reflection padding, which gather along each axis, and their gradients.

A gradient adds its terms one by one, in the kernels' row-major order, so the bits are the same.
"""

import itertools
import operator
from functools import reduce

import numpy as np

from unpool.passes.portable.call import Call, coordinates, position, volume
from unpool.passes.portable.guards import refuse_size
from unpool.passes.portable.tensor import FLOAT, INT64, Size, Tensor, maximum, minimum

_LARGEST_POSITION = 2.0**31


def _reflection(call: Call, axis: int, size: Size, vector: Tensor) -> Tensor:
    """`vector`, provided that an axis of this size can take its pads."""
    pads = call.pads[axis]
    least = max(max(pads) + 1, -sum(pads), 1)
    return refuse_size(size < least, "an axis is too short for its pads", vector)


def _reflected(call: Call, axis: int, size: Size) -> Tensor:
    """The source of each position of the padded axis."""
    at = _reflection(call, axis, size, call.emit.range(call.output_sizes[axis]))
    at = (at - call.pads[axis][0]).apply("Abs")
    return minimum(at, 2 * (size - 1) - at)


def _nearest(call: Call, axis: int, at: Tensor, size: Size, upsampled: Size) -> Tensor:
    """The source of the positions `at`, in the float32 arithmetic of PyTorch's CUDA kernel."""
    emit, ratio = call.emit, call.per_axis("ratios", 0.0)[axis]
    if not ratio and isinstance(size, int) and isinstance(upsampled, int):
        ratio = float(np.float32(size) / np.float32(upsampled))
    elif not ratio:
        ratio = emit.tensor(size).cast(FLOAT) / emit.tensor(upsampled).cast(FLOAT)
    real = at.cast(FLOAT) + 0.5 if call.attributes.get("exact") else at.cast(FLOAT)
    return minimum(minimum(real * ratio, _LARGEST_POSITION).cast(INT64), size - 1)


def reflection_pad(call: Call) -> list[Tensor]:
    y = call.x.apply("Identity")
    for axis in reversed(call.axes):
        if any(call.pads[axis]):
            y = y.gather(axis, _reflected(call, axis, call.sizes[axis]))
    return [y]


def nearest_upsample(call: Call) -> list[Tensor]:
    y = call.x
    for axis in reversed(call.axes):
        upsampled = call.output_sizes[axis] - sum(call.pads[axis])
        at = _reflected(call, axis, upsampled)
        y = y.gather(axis, _nearest(call, axis, at, call.sizes[axis], upsampled))
    return [y]


def _term(call: Call, dy: Tensor, sources: list[Tensor]) -> Tensor:
    """For each place, the element of `dy` at `sources`, or zero if one of them is negative.

    `dy` is flat and ends in that zero. Each source is a vector along its axis of the output.
    """
    grid = call.grid(sources)
    absent = reduce(operator.or_, (source < 0 for source in grid))
    return dy.gather(-1, absent.where(volume(call.sizes), position(grid, call.sizes)))


def reflection_pad_grad(call: Call) -> list[Tensor]:
    choices = []
    for size, padded, axis in zip(call.output_sizes, call.sizes, call.axes, strict=True):
        before, after = call.pads[axis]
        i = _reflection(call, axis, size, call.emit.range(size))
        copies = [i + before]
        if before > 0:
            copies.insert(0, (i > 0).where(before - i, -1))
        if after > 0:
            copies.append((i < size - 1).where(before + 2 * (size - 1) - i, -1))
        choices.append([(copy < padded).where(copy, -1) for copy in copies])
    dy = call.terms().append(0.0)
    terms = [_term(call, dy, list(sources)) for sources in itertools.product(*choices)]
    return [sum(terms, call.zeros(dy.dtype)).cast(call.x.dtype)]


def _runs(call: Call, axis: int) -> tuple[Tensor, Tensor]:
    """Where each element's copies begin in the upsampled axis, and how many there are."""
    emit, size, upsampled = call.emit, call.output_sizes[axis], call.sizes[axis]
    at = refuse_size(size < 1, "the output size is not positive", emit.range(upsampled))
    source = _nearest(call, axis, at, size, upsampled)
    edges = []
    for side in (-1, 1):
        neighbour = (at + side).clamp(0, upsampled - 1)
        is_edge = neighbour.equals(at) | ((source.gather(0, neighbour) - source) * side > 0)
        # No two edges of one side share a source. The other positions write past the end.
        blank = at.full(maximum(size + 1, upsampled), 0, INT64)
        edges.append(blank.put(is_edge.where(source, size), at + max(side, 0)).slice(0, 0, size))
    return edges[0], edges[1] - edges[0]


def nearest_upsample_grad(call: Call) -> list[Tensor]:
    runs = [_runs(call, axis) for axis in call.axes]
    longest: list[Size] = [lengths.largest(0) for _, lengths in runs]
    dy = call.terms().append(0.0)
    rounds = volume(longest)

    def add(number: Tensor, total: Tensor) -> list[Tensor]:
        steps = zip(coordinates(number, longest), runs, strict=True)
        sources = [(step < lengths).where(first + step, -1) for step, (first, lengths) in steps]
        return [number + 1 < rounds, number + 1, total + _term(call, dy, sources)]

    go = call.emit.tensor(rounds) > 0
    _, total = call.emit.loop(go, [call.emit.tensor(0), call.zeros(dy.dtype)], add)
    return [total.cast(call.x.dtype)]
