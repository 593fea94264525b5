"""Max pooling: find each window's index, one axis at a time, and then gather its value.

Going from the last axis to the first keeps the row-major rules: the first maximum wins, and the
last NaN. Both rules also hold when a tap is met twice, or when parts of a window overlap.
"""

from functools import reduce
from typing import NamedTuple

import onnx_ir as ir

from unpool.passes.portable.call import Call, Pooled, Window, position
from unpool.passes.portable.guards import refuse_data, refuse_size
from unpool.passes.portable.tensor import END, FLOAT, INT32, INT64, Size, Tensor, maximum, minimum

_MOST_SLICES = 5  # per axis: TensorRT takes minutes to fuse thousands of taps
_MOST_COPIES = 8  # of the input, that the gathered windows of one reduction may add up to


class _Best(NamedTuple):
    """The winner so far, at each position."""

    key: Tensor
    place: Tensor  # in the plane; at first one grid for all planes

    def then(self, later: "_Best") -> "_Best":
        wins = later.key > self.key
        if self.key.dtype.is_floating_point():
            wins |= later.key.is_nan()
        return _Best(wins.where(later.key, self.key), wins.where(later.place, self.place))

    def reduced(self, axis: int, taps: Tensor, count: Size, length: Size) -> "_Best":
        """The winners of `count` windows, whose `length` positions are the rows of `taps`."""
        rows = (taps.emit.range(count) * length).unsqueeze(*range(1, -axis))
        tap = _best_tap(self.key.gather(axis, taps), axis, length)
        at = taps.reshape([-1]).cast(INT32).gather(0, rows + tap.cast(INT64))
        return _Best(self.key.pick(axis, at), self.places().pick(axis, at))

    def places(self) -> Tensor:
        return self.place.apply("Expand", self.key.shape())


def _best_tap(windows: Tensor, axis: int, length: Size) -> Tensor:
    """Which of the `length` taps along `axis` wins. No reduction's rule for ties or NaN counts."""
    emit = windows.emit
    taps = emit.range(length).unsqueeze(*range(1, -axis)).cast(INT32)
    count = emit.tensor(length).cast(INT32)
    # A maximum scores from 1 to `count`, the first highest. A NaN scores more, the last highest.
    if windows.dtype.is_floating_point():
        is_top = windows.equals(windows.largest(axis).unsqueeze(axis))
        score = windows.is_nan().where(count + 1 + taps, is_top.where(count - taps, 0))
    else:  # ONNX Runtime's CUDA `ReduceMax` rounds integers to float32
        top = windows.pick(axis, emit.op("ArgMax", INT64, windows, axis=axis))
        score = windows.equals(top).where(count - taps, 0)
    score = score.largest(axis)
    return (score > count).where(score - count - 1, (count - score) % count)


def _start(call: Call, ranges: list[Tensor]) -> _Best:
    key = call.x.cast(FLOAT) if call.x.dtype == ir.DataType.BFLOAT16 else call.x
    if key.dtype == ir.DataType.FLOAT16:
        # ONNX Runtime's CPU provider computes float16 in float32. Only for operators that stay in
        # float16, as these two do, does it round the input to what the kernels would see.
        key = call.flat(key, call.sizes).reshape(key.shape())
    return _Best(key, position(call.grid(ranges), call.sizes).cast(INT32))


def _finish(call: Call, flat_indices: Tensor) -> list[Tensor]:
    # `unpool.parity` knows a pool of a portable file by this gather.
    outputs = [call.shaped(call.flat(call.x, call.sizes).pick(-1, flat_indices))]
    if call.attributes.get("return_indices"):
        outputs.append(call.shaped(flat_indices).cast(INT64))
    return outputs


def _padded(call: Call, window: Window, size: Size, count: Size) -> Tensor:
    """The source of each position that the windows cover.

    A tap outside the input repeats its window's nearest tap inside, which changes no winner.
    """
    step = window.dilation

    def not_before_start(at: Tensor) -> Tensor:
        return at + maximum(step - 1 - at, 0) // step * step

    at = not_before_start(call.emit.range(window.span(count)) - window.before)
    at = (at - maximum(at - size + step, 0) // step * step).clamp(0, size - 1)
    if isinstance(size, Tensor) and (step > 1 or max(window.before, window.after) >= window.reach):
        origin = call.emit.range(count) * window.stride - window.before
        first = not_before_start(origin)
        misses = (first > size - 1) | (first > origin + (window.reach - 1))
        at += refuse_data(misses.any(), "a window misses the input")
    return at


def _slide(best: _Best, axis: int, window: Window, count: Size) -> _Best:
    emit, kernel, step = best.key.emit, window.kernel, window.dilation
    if kernel <= _MOST_SLICES:
        ends = [(t + 1 - kernel) * step or END for t in range(kernel)]
        taps = (
            _Best(*(tensor.slice(axis, t * step, end, window.stride) for tensor in best))
            for t, end in enumerate(ends)
        )
        return reduce(_Best.then, taps)
    width = 1  # each position holds the best of the `width` taps from it on
    while kernel > _MOST_COPIES * window.stride * width:
        offsets = emit.range(_MOST_COPIES) * (width * step)
        width *= _MOST_COPIES
        length = window.span(count) - (width - 1) * step
        best = best.reduced(axis, emit.range(length).unsqueeze(1) + offsets, length, _MOST_COPIES)
    parts = -(-kernel // width)
    offsets = minimum(emit.range(parts) * width, kernel - width) * step
    origins = emit.range(count) * window.stride
    return best.reduced(axis, origins.unsqueeze(1) + offsets, count, parts)


def max_pool(call: Call) -> list[Tensor]:
    ranges = [
        refuse_size(count < 1, "the window does not fit the input", call.emit.range(size))
        for size, count in zip(call.sizes, call.output_sizes, strict=True)
    ]
    best = _start(call, ranges)
    for axis in reversed(call.axes):
        window, count = call.windows[axis], call.output_sizes[axis]
        if window.before or window.after or call.attributes.get("ceil_mode"):
            at = _padded(call, window, call.sizes[axis], count)
            best = _Best(*(tensor.gather(axis, at) for tensor in best))
        best = _slide(best, axis, window, count)
    compared = any(window.kernel > 1 for window in call.windows)
    indices = call.flat(best.place if compared else best.places(), call.output_sizes)
    call.pooled = Pooled(indices, call.windows, call.sizes, call.output_sizes)
    return _finish(call, indices)


def adaptive_max_pool(call: Call) -> list[Tensor]:
    emit = call.emit
    best = _start(call, [emit.range(size) for size in call.sizes])
    for axis in reversed(call.axes):
        size, count = call.sizes[axis], call.output_sizes[axis]
        j = refuse_size(count < 0, "the output size is negative", emit.range(count))
        parts = maximum(count, 1)
        first, last = j * size // parts, ((j + 1) * size - 1) // parts
        # No window is longer. ONNX Runtime would turn the 1 // n * n of a plain 1 % n into n // n.
        length = size // parts + minimum((size + parts) % parts, 2)
        # A shorter window repeats its last tap.
        taps = minimum(first.unsqueeze(1) + emit.range(length), last.unsqueeze(1))
        best = best.reduced(axis, taps, count, length)
    return _finish(call, call.flat(best.place, call.output_sizes))
