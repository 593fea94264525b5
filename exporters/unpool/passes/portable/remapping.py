"""Nearest upsampling and padding in standard operators, and their gradients.

    before:  y = NearestUpsample(x), ReflectionPad(x), BorderPad(x) or PadToSize(x)
    after:   y = Resize(x) or Pad(x) where that is exact, and otherwise a gather along each axis

A gradient adds its terms one by one, in the kernels' row-major order, so the bits are the same.
"""

import itertools
import operator
from functools import reduce
from typing import NamedTuple

import numpy as np

from unpool.graph import sizes as graph_sizes
from unpool.native.pad_modes import CIRCULAR, REFLECT, REPLICATE, SYMMETRIC
from unpool.passes.portable.guards import refuse_short, refuse_size
from unpool.passes.portable.operands import Operands, coordinates, position, volume
from unpool.passes.portable.tensor import (
    FLOAT,
    INT32,
    INT64,
    STANDARD_TYPES,
    Size,
    Tensor,
    maximum,
    minimum,
)

_LARGEST_POSITION = 2e9  # no plane is larger
# ONNX's names. Its mode "wrap" is left out: ONNX Runtime 1.23 reads uninitialised memory for it.
_PAD_MODES = {REFLECT: "reflect", REPLICATE: "edge"}
_MOST_CHECKED = 1 << 20  # outputs on an axis whose sources are compared with those of Resize


class _Run(NamedTuple):
    """Where the copies of each element of an axis lie: `length` of them, from `first` on."""

    first: Tensor
    length: Tensor
    step: Size = 1
    gap: Tensor | None = None  # if set, they come in pairs this far apart, and `step` is per pair

    def at(self, k: Tensor) -> Tensor:
        if self.gap is None:
            return self.first + k * self.step
        return self.first + k // 2 * self.step + k % 2 * self.gap


def _mode(node: Operands) -> int:
    return node.view.attributes.get("mode", REFLECT)


def _pads(node: Operands, axis: int) -> tuple[Size, Size]:
    """Return the pads before and after an axis."""
    if not node.view.op_type.startswith("PadToSize"):
        return node.view.pads[axis]
    total = node.output_sizes[axis] - node.sizes[axis]
    total = 0 - total if node.view.op_type.endswith("Grad") else total
    align, margin = (node.view.per_axis(name, 0)[axis] for name in ("align", "margins"))
    if align in (0, 3):
        fixed = margin
    else:  # ONNX rounds a negative quotient up, so this divides a positive number
        both = node.output_sizes[axis] + node.sizes[axis]
        fixed = (total + 2 * both) // 2 - both
    return (fixed, total - fixed) if align < 2 else (total - fixed, fixed)


def _is_padded(node: Operands, axis: int) -> bool:
    return any(isinstance(pad, Tensor) or pad for pad in _pads(node, axis))


def _checked(node: Operands, axis: int, size: Size, tensor: Tensor) -> Tensor:
    """Return `tensor`, provided that an axis of this size is not cropped past its length."""
    least = max(-sum(node.view.pads[axis]), 1)
    return refuse_size(size < least, "an axis is too short for its pads", tensor)


def _mirror_period(node: Operands, size: Size) -> tuple[int, Size]:
    """Return whether the end elements are mirrored too, and the length after which all repeats."""
    edge = int(_mode(node) == SYMMETRIC)
    return edge, maximum(2 * (size - 1 + edge), 1)


def _pad_sources(node: Operands, axis: int, size: Size) -> Tensor:
    """Return the source of each position of the padded axis."""
    before, mode = _pads(node, axis)[0], _mode(node)
    at = _checked(node, axis, size, node.emit.range(node.output_sizes[axis])) - before
    if not _is_padded(node, axis):
        return at
    if mode == REPLICATE:
        return at.clamp(0, size - 1)
    if mode == CIRCULAR:
        return (at + size * before) % size
    edge, period = _mirror_period(node, size)
    at = maximum(at, -edge - at) % period
    return minimum(at, period - edge - at)


def _nearest(node: Operands, axis: int, at: Tensor, size: Size, upsampled: Size) -> Tensor:
    """Return the source of the positions `at`, in the float32 arithmetic of PyTorch's kernel."""
    emit, ratio = node.emit, node.view.per_axis("ratios", 0.0)[axis]
    real = at.cast(FLOAT) + 0.5 if node.view.attributes.get("exact") else at.cast(FLOAT)
    if ratio:  # which could lead past int32
        real = minimum(real * ratio, _LARGEST_POSITION)
    elif isinstance(size, int) and isinstance(upsampled, int):
        real *= float(np.float32(size) / np.float32(upsampled))
    else:
        real *= emit.tensor(size).cast(FLOAT) / emit.tensor(upsampled).cast(FLOAT)
    return real.cast(INT32).at_most(size - 1)


def _standard_pad(node: Operands) -> Tensor | None:
    """Return a Pad, if that is exact."""
    x, sizes = node.x, node.sizes
    name = _PAD_MODES.get(_mode(node))
    begins, ends = zip(*(_pads(node, axis) for axis in node.axes), strict=True)
    if not name or x.dtype not in STANDARD_TYPES:
        return None
    if node.rank is None or any(isinstance(pad, int) and pad < 0 for pad in (*begins, *ends)):
        return None  # ONNX would crop first
    # Pad mirrors only once, and only what is left after cropping. Not every runtime checks.
    least_sizes = []
    for begin, end in zip(begins, ends, strict=True):
        longest = maximum(begin, end) if _mode(node) == REFLECT else 0
        least_sizes.append(longest + 1 - minimum(begin, 0) - minimum(end, 0))
    if any((size < least) is True for size, least in zip(sizes, least_sizes, strict=True)):
        return None
    if _mode(node) == REFLECT:
        x = refuse_short(node, least_sizes, "an axis is too short for its pads", x)
    outer = [0] * (node.rank - len(sizes))
    return x.apply("Pad", node.emit.vector(*outer, *begins, *outer, *ends), mode=name)


def pad(node: Operands) -> list[Tensor]:
    padded = [axis for axis in node.axes if _is_padded(node, axis)]
    if not padded:
        return [node.x.apply("Identity")]
    if (y := _standard_pad(node)) is not None:
        return [y]
    y = node.x
    for axis in reversed(padded):
        y = y.take(axis, _pad_sources(node, axis, node.sizes[axis]))
    return [y]


def _only_repeats(node: Operands, axis: int) -> bool:
    """Return whether PyTorch's float32 formula repeats each element a whole number of times."""
    size, factor = node.sizes[axis], node.factors[axis]
    ratio, exact = node.view.per_axis("ratios", 0.0)[axis], node.view.attributes.get("exact", 0)
    if not isinstance(size, int):  # only a power of two is exact at every size
        return factor.bit_count() == 1 and ratio * factor in (0, 1)
    if not 0 < size * factor <= _MOST_CHECKED:
        return False
    sources = graph_sizes.nearest_sources(size, size * factor, ratio, bool(exact))
    return np.array_equal(sources, np.arange(size).repeat(factor))


def _standard_resize(node: Operands) -> Tensor | None:
    if not node.is_image or node.x.dtype not in STANDARD_TYPES:
        return None
    if not all(_only_repeats(node, axis) for axis in node.axes):
        return None
    # ONNX Runtime is quickest with the first. With the second, no rounding can pick another pixel.
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if any(factor.bit_count() > 1 for factor in node.factors):
        modes = {"coordinate_transformation_mode": "half_pixel"}
    roi, scales = (node.emit.tensor(numbers, FLOAT) for numbers in ([], [1, 1, *node.factors]))
    return node.x.apply("Resize", roi, scales, **modes)


def nearest_upsample(node: Operands) -> list[Tensor]:
    if (y := _standard_resize(node)) is not None:
        return [y]
    y = node.x
    for axis in reversed(node.axes):
        upsampled = node.output_sizes[axis] - sum(node.view.pads[axis])
        at = _pad_sources(node, axis, upsampled)
        y = y.take(axis, _nearest(node, axis, at, node.sizes[axis], upsampled))
    return [y]


def _term(node: Operands, dy: Tensor, sources: list[Tensor]) -> Tensor:
    """Return for each place the element of `dy` at `sources`, or zero if one of them is negative.

    `dy` is flat and ends in that zero. Each source is a vector along its axis of the output.
    """
    grid = node.grid(sources)
    absent = reduce(operator.or_, (source < 0 for source in grid))
    return node.shaped(dy.gather(-1, absent.where(volume(node.sizes), position(grid, node.sizes))))


def pad_grad(node: Operands) -> list[Tensor]:
    mode = _mode(node)
    pads = [_pads(node, axis) for axis in node.axes]
    mirrors_once = mode in (REFLECT, SYMMETRIC) and all(
        (maximum(*pair) < size) is True for pair, size in zip(pads, node.output_sizes, strict=True)
    )
    choices, runs = [], []
    for size, padded, axis in zip(node.output_sizes, node.sizes, node.axes, strict=True):
        before, after = pads[axis]
        i = _checked(node, axis, size, node.emit.range(size))
        if mode == REPLICATE:
            first = (i > 0).where(i + before, 0).clamp(0, padded)
            end = (i < size - 1).where(i + before + 1, padded).clamp(0, padded)
            runs.append(_Run(first, end - first))
        elif mode == CIRCULAR:
            first = (i + before) % size
            runs.append(_Run(first, (size - 1 + padded - first) // size, size))
        elif not mirrors_once:
            runs.append(_mirrored_run(node, i, before, size, padded))
        else:
            edge = int(mode == SYMMETRIC)  # whether the end elements are mirrored too
            copies = [i + before]
            if before > 0:
                copies.insert(0, (i > -edge).where(before - edge - i, -1))
            if after > 0:
                copies.append((i < size - 1 + edge).where(before + 2 * (size - 1) + edge - i, -1))
            choices.append([(copy < padded).where(copy, -1) for copy in copies])
    if runs:
        return _sum_runs(node, runs)
    dy = node.terms().append(0.0)
    terms = [_term(node, dy, list(sources)) for sources in itertools.product(*choices)]
    return [sum(terms, node.zeros(dy.dtype)).cast(node.x.dtype)]


def _mirrored_run(node: Operands, i: Tensor, before: Size, size: Size, padded: Size) -> _Run:
    """Each period of the padded axis holds element `i` and, unless that is an end, its image."""
    edge, period = _mirror_period(node, size)
    same, image = ((at % period + period) % period for at in (i + before, before - edge - i))
    first, second = minimum(same, image), maximum(same, image)
    counts = [(padded + period - 1 - at) // period for at in (first, second)]
    alone = first.equals(second)
    return _Run(
        first,
        counts[0] + alone.where(0, counts[1]),
        alone.where(2 * period, period),
        alone.where(period, second - first),
    )


def _upsampled_run(node: Operands, axis: int) -> _Run:
    emit, size, upsampled = node.emit, node.output_sizes[axis], node.sizes[axis]
    at = refuse_size(size < 1, "the output size is not positive", emit.range(upsampled))
    source = _nearest(node, axis, at, size, upsampled).cast(INT64)
    edges = []
    for side in (-1, 1):
        neighbour = (at + side).clamp(0, upsampled - 1)
        is_edge = neighbour.equals(at) | ((source.gather(0, neighbour) - source) * side > 0)
        # No two edges of one side share a source. The other positions write past the end.
        blank = at.full(maximum(size + 1, upsampled), 0, INT64)
        edges.append(blank.put(is_edge.where(source, size), at + max(side, 0)).slice(0, 0, size))
    return _Run(edges[0], edges[1] - edges[0])


def nearest_upsample_grad(node: Operands) -> list[Tensor]:
    return _sum_runs(node, [_upsampled_run(node, axis) for axis in node.axes])


def _sum_runs(node: Operands, runs: list[_Run]) -> list[Tensor]:
    """Add up each element's copies, one in each round of a Loop."""
    longest: list[Size] = [run.length.largest(0) for run in runs]
    dy = node.terms().append(0.0)
    rounds = volume(longest)

    def add(number: Tensor, total: Tensor) -> list[Tensor]:
        copies = zip(coordinates(number, longest), runs, strict=True)
        sources = [(k < run.length).where(run.at(k), -1) for k, run in copies]
        return [number + 1 < rounds, number + 1, total + _term(node, dy, sources)]

    go = node.emit.tensor(rounds) > 0
    _, total = node.emit.loop(go, [node.emit.tensor(0), node.zeros(dy.dtype)], add)
    return [total.cast(node.x.dtype)]
