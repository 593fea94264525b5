"""Max pooling: find each window's index, one axis at a time, and then gather its value.

Going from the last axis to the first keeps the row-major rules: the first maximum wins, and the
last NaN.
"""

from functools import reduce
from typing import NamedTuple

import onnx_ir as ir

from unpool.portable.call import Call, Pooled, Window, position
from unpool.portable.guards import refuse_data, refuse_size
from unpool.portable.tensor import END, FLOAT, INT32, INT64, Size, Tensor, maximum, minimum

_MOST_TAPS = 4  # compared one by one; a longer window is built up by doubling


class _Best(NamedTuple):
    """The winner so far, at each position."""

    key: Tensor
    index: Tensor

    def slice(self, axis: int, start: int, cut: int, step: int = 1) -> "_Best":
        return _Best(*(t.slice(axis, start, -cut or END, step) for t in self))

    def then(self, later: "_Best") -> "_Best":
        wins = later.key > self.key
        if self.key.dtype.is_floating_point():
            wins |= later.key.is_nan()
        return _Best(wins.where(later.key, self.key), wins.where(later.index, self.index))


def _start(call: Call, ranges: list[Tensor]) -> _Best:
    grid = [r.unsqueeze(*range(1, -axis)) for r, axis in zip(ranges, call.axes, strict=True)]
    key = call.x.cast(FLOAT) if call.x.dtype == ir.DataType.BFLOAT16 else call.x
    return _Best(key, position(grid, call.sizes).cast(INT32))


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
    at = call.emit.range((count - 1) * window.stride + window.reach) - window.before
    at += maximum(step - 1 - at, 0) // step * step
    at -= maximum(at - size + step, 0) // step * step
    at = at.clamp(0, size - 1)
    if isinstance(size, Tensor) and (step > 1 or max(window.before, window.after) >= window.reach):
        origin = call.emit.range(count) * window.stride - window.before
        first = origin + maximum(step - 1 - origin, 0) // step * step
        misses = (first > size - 1) | (first > origin + (window.reach - 1))
        at += refuse_data(misses.any(), "a window misses the input")
    return at


def _slide(best: _Best, axis: int, window: Window) -> _Best:
    width, step = 1, window.dilation  # each position holds the best of `width` taps
    while window.kernel > _MOST_TAPS * width:
        best = best.slice(axis, 0, width * step).then(best.slice(axis, width * step, 0))
        width *= 2
    last = window.kernel - width
    taps = [*range(0, last, width), last]
    return reduce(
        _Best.then, (best.slice(axis, t * step, (last - t) * step, window.stride) for t in taps)
    )


def max_pool(call: Call) -> list[Tensor]:
    ranges = [
        refuse_size(count < 1, "the window does not fit the input", call.emit.range(size))
        for size, count in zip(call.sizes, call.output_sizes, strict=True)
    ]
    best = _start(call, ranges)
    for axis in reversed(call.axes):
        window = call.windows[axis]
        if window.before or window.after or call.attributes.get("ceil_mode"):
            at = _padded(call, window, call.sizes[axis], call.output_sizes[axis])
            best = _Best(*(tensor.gather(axis, at) for tensor in best))
        best = _slide(best, axis, window)
    if all(window.kernel == 1 for window in call.windows):
        best = best._replace(index=best.index.apply("Expand", best.key.shape()))
    indices = call.flat(best.index, call.output_sizes)
    call.pooled = Pooled(indices, call.windows, call.sizes, call.output_sizes)
    return _finish(call, indices)


def _best_tap(windows: Tensor, axis: int, length: Size) -> Tensor:
    """Which of the `length` taps along `axis` wins. No reduction's rule for ties or NaN counts."""
    emit = windows.emit
    taps = emit.range(length).unsqueeze(*range(1, -axis)).cast(INT32)
    loses = emit.tensor(0 - length).cast(INT32)
    if windows.dtype.is_floating_point():
        is_top = windows.equals(windows.largest(axis).unsqueeze(axis))
        score = windows.is_nan().where(taps + 1, is_top.where(0 - taps, loses))
    else:  # ONNX Runtime's CUDA `ReduceMax` rounds integers to float32
        top = windows.pick(axis, emit.op("ArgMax", INT64, windows, axis=axis))
        score = windows.equals(top).where(0 - taps, loses)
    score = score.largest(axis)
    return (score > 0).where(score - 1, 0 - score)


def adaptive_max_pool(call: Call) -> list[Tensor]:
    emit = call.emit
    best = _start(call, [emit.range(size) for size in call.sizes])
    for axis in reversed(call.axes):
        size, count = call.sizes[axis], call.output_sizes[axis]
        j = refuse_size(count < 0, "the output size is negative", emit.range(count))
        count = maximum(count, 1)
        first, last = j * size // count, ((j + 1) * size - 1) // count
        length = size // count + minimum(size % count, 2)  # no window is longer
        # A shorter window repeats its last tap.
        taps = minimum(first.unsqueeze(1) + emit.range(length), last.unsqueeze(1))
        tap = _best_tap(best.key.gather(axis, taps), axis, length)
        first, last = (v.cast(INT32).unsqueeze(*range(1, -axis)) for v in (first, last))
        at = minimum(first + tap, last)
        # At first the index is one grid for all planes, and rises by one along the last axis.
        index = best.index.slice(-1, 0, 1) + at if axis == -1 else best.index.pick(axis, at)
        best = _Best(best.key.pick(axis, at), index)
    return _finish(call, call.flat(best.index, call.output_sizes))
