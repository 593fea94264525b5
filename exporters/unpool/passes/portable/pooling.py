"""Max pooling in standard operators.

    before:  y, indices = IndexedMaxPool(x)
    after:   indices from slices and comparisons, axis by axis;  y = GatherElements(x, indices)

    before:  y = IndexedMaxPool(x)
    after:   y = If(x is finite and has no -0) MaxPool(x) else the form above

A tap is one element of a window. Going from the last axis to the first keeps PyTorch's row-major
rules: the first maximum wins, and the last NaN. Both rules also hold when a tap is met twice, or
when parts of a window overlap.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import onnx_ir as ir

from unpool.graph.builder import END
from unpool.graph.nodes import Window
from unpool.passes.portable.guards import refuse_size
from unpool.passes.portable.operands import Operands, Pooled, position, span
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

_MOST_SLICES = 5  # per axis: TensorRT takes minutes to fuse thousands of taps
_MOST_TAPS = 99_999  # in a window of TensorRT's own pooling layer
_MOST_COPIES = 8  # of the input, that the gathered windows of one reduction may add up to


class _Best(NamedTuple):
    """The winner so far, at each position."""

    key: Tensor
    place: Tensor  # in the plane; at first one grid for all planes
    is_nan: Tensor | None = None  # if set, `key` may have lost its NaN and is not to be read there

    def map(self, function: Callable[[Tensor], Tensor]) -> "_Best":
        is_nan = None if self.is_nan is None else function(self.is_nan)
        return _Best(function(self.key), function(self.place), is_nan)

    def then(self, later: "_Best", keep_nan: bool) -> "_Best":
        """Return the better of two taps. `Max` is quicker than `Where`, but may drop a NaN."""
        wins = later.key > self.key
        if not self.key.dtype.is_floating_point():
            return _Best(wins.where(later.key, self.key), wins.select(later.place, self.place))
        if keep_nan:
            wins |= later.key.is_nan()
            return _Best(wins.where(later.key, self.key), wins.select(later.place, self.place))
        was, now = (b.key.is_nan() if b.is_nan is None else b.is_nan for b in (self, later))
        wins = (wins & was.apply("Not")) | now
        key = self.key.apply("Max", later.key)
        return _Best(key, wins.select(later.place, self.place), was | now)

    def reduced(self, axis: int, taps: Tensor, count: Size, length: Size) -> "_Best":
        """Return the winners of `count` windows, each a row of `length` positions in `taps`."""
        rows = (taps.emit.range(count) * length).unsqueeze(*range(1, -axis))
        tap = _best_tap(self.key.gather(axis, taps), axis, length)
        at = taps.reshape([-1]).cast(INT32).gather(0, rows + tap.cast(INT64))
        return _Best(self.key.pick(axis, at), self.places().pick(axis, at))

    def places(self) -> Tensor:
        return self.place.apply("Expand", self.key.shape())


def _best_tap(windows: Tensor, axis: int, length: Size) -> Tensor:
    """Return which tap along `axis` wins, whatever reductions do with ties or NaN."""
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


def _start(node: Operands, ranges: list[Tensor]) -> _Best:
    key = node.x.cast(FLOAT) if node.x.dtype == ir.DataType.BFLOAT16 else node.x
    if key.dtype == ir.DataType.FLOAT16:
        # ONNX Runtime's CPU provider computes float16 in float32. Only for operators that stay in
        # float16, as these two do, does it round the input to what the kernels would see.
        key = node.flat(key, node.sizes).reshape(key.shape())
    return _Best(key, position(node.grid(ranges), node.sizes).cast(INT32))


def _finish(node: Operands, flat_indices: Tensor) -> list[Tensor]:
    # `unpool.parity` knows a pool of a portable file by this gather.
    outputs = [node.shaped(node.flat(node.x, node.sizes).pick(-1, flat_indices))]
    if node.view.attributes.get("return_indices"):
        outputs.append(node.shaped(flat_indices).cast(INT64))
    return outputs


def _padded(node: Operands, window: Window, size: Size, count: Size) -> Tensor:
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
        origin = node.emit.range(count) * window.stride - window.pad_begin
        first = not_before_start(origin)
        misses = (first > size - 1) | (first > origin + (window.extent - 1))
        at = refuse_size(misses.any(), "a window misses the input", at)
    return at


def _slide(best: _Best, axis: int, window: Window, count: Size, keep_nan: bool) -> _Best:
    emit, kernel, step = best.key.emit, window.kernel, window.dilation
    if kernel <= _MOST_SLICES:
        ends = [(t + 1 - kernel) * step or END for t in range(kernel)]
        taps = (
            best.map(partial(Tensor.slice, axis=axis, start=t * step, end=end, step=window.stride))
            for t, end in enumerate(ends)
        )
        return reduce(partial(_Best.then, keep_nan=keep_nan), taps)
    width = 1  # each position holds the best of the `width` taps from it on
    while kernel > _MOST_COPIES * window.stride * width:
        offsets = emit.range(_MOST_COPIES) * (width * step)
        width *= _MOST_COPIES
        length = span(window, count) - (width - 1) * step
        best = best.reduced(axis, emit.range(length).unsqueeze(1) + offsets, length, _MOST_COPIES)
    parts = -(-kernel // width)
    offsets = minimum(emit.range(parts) * width, kernel - width) * step
    origins = emit.range(count) * window.stride
    return best.reduced(axis, origins.unsqueeze(1) + offsets, count, parts)


def _exact_max_pool(node: Operands) -> list[Tensor]:
    ranges = [
        refuse_size(count < 1, "the window does not fit the input", node.emit.range(size))
        for size, count in zip(node.sizes, node.output_sizes, strict=True)
    ]
    best = _start(node, ranges)
    keep_nan = any(window.kernel > _MOST_SLICES for window in node.view.windows)
    for axis in reversed(node.axes):
        window, count = node.view.windows[axis], node.output_sizes[axis]
        if window.pad_begin or window.pad_end or _has_partial_windows(node):
            at = _padded(node, window, node.sizes[axis], count)
            best = best.map(partial(Tensor.take, axis=axis, positions=at))
        best = _slide(best, axis, window, count, keep_nan)
    compared = any(window.kernel > 1 for window in node.view.windows)
    indices = node.flat(best.place if compared else best.places(), node.output_sizes)
    node.pooled = Pooled(indices, node.view.windows, node.sizes, node.output_sizes)
    return _finish(node, indices)


def _exact_adaptive_max_pool(node: Operands) -> list[Tensor]:
    emit = node.emit
    best = _start(node, [emit.range(size) for size in node.sizes])
    for axis in reversed(node.axes):
        size, count = node.sizes[axis], node.output_sizes[axis]
        j = refuse_size(count < 0, "the output size is negative", emit.range(count))
        parts = maximum(count, 1)
        first, last = j * size // parts, ((j + 1) * size - 1) // parts
        # No window is longer. ONNX Runtime would turn the 1 // n * n of a plain 1 % n into n // n.
        length = size // parts + minimum((size + parts) % parts, 2)
        # A shorter window repeats its last tap.
        taps = minimum(first.unsqueeze(1) + emit.range(length), last.unsqueeze(1))
        best = best.reduced(axis, taps, count, length)
    return _finish(node, node.flat(best.place, node.output_sizes))


def _has_partial_windows(node: Operands) -> bool:
    return any(node.view.attributes.get(name) for name in ("ceil_mode", "partial_window"))


def _standard_where_exact(
    node: Operands,
    standard: Callable[[], Tensor] | None,
    exact: Callable[[Operands], list[Tensor]],
    least_sizes: list[int],
) -> list[Tensor]:
    """Use ONNX's own pool wherever it gives PyTorch's bits, since it is 30 times quicker.

    It sets no rule for a NaN, or for which of -0 and +0 wins, and runtimes turn -inf into the
    lowest number. So a float input is first checked for those, in three quick passes.
    """
    plain = node.is_image and not node.view.attributes.get("return_indices")
    if standard is None or not plain or node.x.dtype not in STANDARD_TYPES:
        return exact(node)
    pairs = zip(node.sizes, least_sizes, strict=True)
    fits = [size > least - 1 for size, least in pairs if least > 1]
    if any(fit is False for fit in fits):
        return exact(node)
    checks = [fit for fit in fits if isinstance(fit, Tensor)]
    if node.dtype.is_floating_point():
        x = node.x.cast(FLOAT)
        is_finite = x.apply("ReduceSum").apply("Abs") < math.inf
        has_no_negative_zero = x.apply("Reciprocal").apply("ReduceMin") > -math.inf
        checks.append((is_finite & has_no_negative_zero).apply("Not").any().apply("Not"))
    if not checks:
        return [standard()]
    return [node.emit.choose(reduce(Tensor.__and__, checks), standard, lambda: exact(node)[0])]


def _standard_pool(node: Operands, windows: list[Window], ceil_mode: int = 0) -> Tensor:
    kernels, strides, _, begins, ends = map(list, zip(*windows, strict=True))
    attributes = {"kernel_shape": kernels, "strides": strides, "pads": begins + ends}
    return node.x.apply("MaxPool", ceil_mode=ceil_mode, **attributes)


def max_pool(node: Operands) -> list[Tensor]:
    windows, ceil_mode = node.view.windows, node.view.attributes.get("ceil_mode", 0)
    # In ceil mode, runtimes differ on a last window that would start in the padding.
    is_standard = math.prod(window.kernel for window in windows) <= _MOST_TAPS and all(
        window.dilation == 1
        and max(window.pad_begin, window.pad_end) < window.kernel
        and not (ceil_mode and window.pad_end + window.stride > window.kernel)
        for window in windows
    )
    standard = partial(_standard_pool, node, windows, ceil_mode) if is_standard else None
    least_sizes = [max(w.kernel - w.pad_begin - w.pad_end, 1) for w in windows]
    return _standard_where_exact(node, standard, _exact_max_pool, least_sizes)


def adaptive_max_pool(node: Operands) -> list[Tensor]:
    standard = None
    pairs = list(zip(node.sizes, node.output_sizes, strict=True))
    if all(isinstance(count, int) and count == 1 for count in node.output_sizes):
        standard = partial(node.x.apply, "GlobalMaxPool")
    elif all(isinstance(n, int) and isinstance(m, int) and m and n % m == 0 for n, m in pairs):
        windows = [Window(n // m, n // m, 1, 0, 0) for n, m in pairs]  # type: ignore[arg-type]
        if math.prod(window.kernel for window in windows) <= _MOST_TAPS:
            standard = partial(_standard_pool, node, windows)
    return _standard_where_exact(node, standard, _exact_adaptive_max_pool, [1] * len(pairs))
