"""Finding where along one axis each window of a max pool has its maximum.

A tap is one element of a window. PyTorch's rules are that the first maximum wins, and the last NaN.
Both also hold when a tap is met twice, or when parts of a window overlap.
"""

import math

from unpool.graph.builder import END
from unpool.graph.nodes import Window
from unpool.passes.portable.guards import refuse_size
from unpool.passes.portable.operands import Operands, span
from unpool.passes.portable.tensor import (
    INT32,
    INT64,
    STANDARD_TYPES,
    Size,
    Tensor,
    maximum,
    minimum,
)

_MOST_SLICES = 5  # per axis: TensorRT takes minutes to fuse thousands of taps
_MOST_COPIES = 8  # of the input, that the gathered windows of one reduction may add up to


def _best_tap(windows: Tensor, axis: int, length: Size) -> Tensor:
    """Return which tap along `axis` wins, whatever reductions do with ties or NaN."""
    emit = windows.emit
    taps = emit.range(length, dtype=INT32).along(axis)
    count = emit.int32(length)
    # A maximum scores from 1 to `count`, the first highest. A NaN scores more, the last highest.
    if windows.dtype.is_floating_point():
        is_top = windows.equals(windows.largest(axis).unsqueeze(axis))
        score = windows.is_nan().where(count + 1 + taps, is_top.where(count - taps, 0))
    else:  # ONNX Runtime's CUDA `ReduceMax` rounds integers to float32
        top = windows.pick(axis, emit.op("ArgMax", INT64, windows, axis=axis))
        score = windows.equals(top).where(count - taps, 0)
    score = score.largest(axis)
    return (score > count).where(score - count - 1, (count - score) % count)


def _by_reduction(key: Tensor, axis: int, taps: Tensor, count: Size, length: Size) -> Tensor:
    """Return the winners of `count` windows, each a row of `length` positions in `taps`."""
    rows = key.emit.range(count, length, INT32).along(axis)
    tap = _best_tap(key.gather(axis, taps), axis, length)
    return taps.reshape([-1]).cast(INT32).gather(0, rows + tap)


def _in_long_windows(key: Tensor, axis: int, window: Window, count: Size) -> Tensor:
    emit, kernel, step = key.emit, window.kernel, window.dilation
    width = 1  # each position of `key` holds the best of the `width` taps from it on
    levels = []
    while kernel > _MOST_COPIES * window.stride * width:
        offsets = emit.range(_MOST_COPIES, width * step)
        width *= _MOST_COPIES
        length = span(window, count) - (width - 1) * step
        taps = emit.range(length).unsqueeze(1) + offsets
        levels.append(_by_reduction(key, axis, taps, length, _MOST_COPIES))
        key = key.pick(axis, levels[-1])
    parts = -(-kernel // width)
    offsets = minimum(emit.range(parts, width), kernel - width) * step
    taps = emit.range(count, window.stride).unsqueeze(1) + offsets
    winners = _by_reduction(key, axis, taps, count, parts)
    for level in reversed(levels):
        winners = level.pick(axis, winners)
    return winners


def _in_short_windows(key: Tensor, axis: int, window: Window, count: Size) -> Tensor:
    """Compare one slice for each tap.

    `Where` chooses only between constants. Between two tensors a CPU takes ten times as long.
    """
    emit, offsets = key.emit, range(0, window.extent, window.dilation)
    best, *taps = (key.slice(axis, at, at - offsets[-1] or END, window.stride) for at in offsets)
    origins = emit.range(count, window.stride, INT32).along(axis)
    winners, chosen = origins.apply("Expand", best.shape()), None
    for offset, tap in zip(offsets[1:], taps, strict=True):
        wins = (tap > best) | tap.is_nan() if key.dtype.is_floating_point() else tap > best
        won = wins.where(emit.int32(offset), 0)
        chosen = won if chosen is None else chosen.at_least(won)
        winners = chosen + origins
        best = key.pick(axis, winners)
    return winners


def _sources(node: Operands, window: Window, size: Size, count: Size) -> Tensor:
    """Return the source of each position that the windows cover.

    A tap outside the input repeats its window's nearest tap inside, which changes no winner.
    """
    step = window.dilation

    def not_before_start(at: Tensor) -> Tensor:
        return at + maximum(step - 1 - at, 0) // step * step

    at = not_before_start(node.emit.range(span(window, count)) - window.pad_begin)
    at = (at - maximum(at - size + step, 0) // step * step).clamp(0, size - 1)
    if isinstance(size, Tensor) and (
        step > 1 or max(window.pad_begin, window.pad_end) >= window.extent
    ):
        origin = node.emit.range(count, window.stride) - window.pad_begin
        first = not_before_start(origin)
        misses = (first > size - 1) | (first > origin + (window.extent - 1))
        at = refuse_size(misses.any(), "a window misses the input", at)
    return at.cast(INT32)


def is_standard(window: Window, ceil_mode: int) -> bool:
    """Return whether every runtime's own pool has this window.

    In ceil mode they differ on a last window that would start in the padding.
    """
    return (
        window.dilation == 1
        and max(window.pad_begin, window.pad_end) < window.kernel
        and not (ceil_mode and window.pad_end + window.stride > window.kernel)
    )


def sliding(node: Operands, key: Tensor, axis: int) -> Tensor:
    """Return the winning position along `axis` of each window of an `IndexedMaxPool`."""
    window, size, count = node.view.windows[axis], node.sizes[axis], node.output_sizes[axis]
    ceil_mode, partial = (node.view.attributes.get(n, 0) for n in ("ceil_mode", "partial_window"))
    find = _in_short_windows if window.kernel <= _MOST_SLICES else _in_long_windows
    begin, end = window.pad_begin, window.pad_end + ceil_mode * (window.stride - 1)
    if not (begin or end or partial):
        return find(key, axis, window, count)
    if node.rank and key.dtype in STANDARD_TYPES and is_standard(window, ceil_mode) and not partial:
        pads = [0] * (2 * node.rank)
        pads[axis - node.rank], pads[axis] = begin, end
        padded = key.apply("Pad", pads, node.emit.tensor(-math.inf, key.dtype))
        winners = find(padded, axis, window, count)
        # A pad wins only a window that holds nothing but -inf, and then only as its first tap.
        return (winners - begin).at_least(0) if begin else winners
    sources = _sources(node, window, size, count)
    return sources.gather(0, find(key.take(axis, sources), axis, window, count))


def adaptive(node: Operands, key: Tensor, axis: int) -> Tensor:
    """Return the winning position along `axis` of each window of an `AdaptiveMaxPool`."""
    emit, size, count = node.emit, node.sizes[axis], node.output_sizes[axis]
    j = refuse_size(count < 0, "the output size is negative", emit.range(count))
    parts = maximum(count, 1)
    first, last = j * size // parts, ((j + 1) * size - 1) // parts
    # No window is longer. ONNX Runtime would turn the 1 // n * n of a plain 1 % n into n // n.
    length = size // parts + minimum((size + parts) % parts, 2)
    # A shorter window repeats its last tap.
    taps = minimum(first.unsqueeze(1) + emit.range(length), last.unsqueeze(1))
    return _by_reduction(key, axis, taps, count, length)
