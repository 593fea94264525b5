"""Adaptive average pooling in standard operators, and its gradient.

before:  y = AdaptiveAvgPool(x)
after:   y = AveragePool(x) where the windows are all alike, and otherwise a gather and a sum
         along each axis
"""

import operator
from functools import reduce

from unpool.passes.portable.operands import Operands
from unpool.passes.portable.tensor import FLOAT, STANDARD_TYPES, Emitter, Size, Tensor, maximum


def _spans(emit: Emitter, size: Size, count: Size) -> tuple[Tensor, Tensor]:
    """Return where each of `count` adaptive windows over `size` elements begins and ends.

    With the two sizes exchanged, these are the windows that hold each element.
    """
    j, parts = emit.range(count), maximum(count, 1)
    return j * size // parts, ((j + 1) * size + parts - 1) // parts


def _sum_spans(node: Operands, x: Tensor) -> Tensor:
    """Return the sum of `x` over the span that belongs to each position of the output."""
    for axis in node.axes:
        size, count = node.sizes[axis], node.output_sizes[axis]
        first, end = _spans(node.emit, size, count)
        taps = first.unsqueeze(1) + node.emit.range(size // maximum(count, 1) + 2)
        # A tap past its span reads a zero, which is put at the end of the axis.
        slab = x.shape().slice(0, 0, axis).apply("Concat", [1], axis=0)
        if axis < -1:
            slab = slab.apply("Concat", x.shape().slice(0, axis + 1), axis=0)
        x = x.apply("Concat", node.emit.tensor(0.0, x.dtype).apply("Expand", slab), axis=axis)
        terms = x.gather(axis, (taps < end.unsqueeze(1)).where(taps, size))
        x = node.emit.wrap(node.emit.builder.reduce("ReduceSum", terms.value, [axis]), x.dtype)
    return x


def _window_volumes(node: Operands, sizes: list[Size], counts: list[Size]) -> Tensor:
    spans = (_spans(node.emit, *axis) for axis in zip(sizes, counts, strict=True))
    return reduce(operator.mul, node.grid([end - first for first, end in spans]))


def _widened(x: Tensor) -> Tensor:
    return x.cast(FLOAT) if x.dtype.bitwidth < 32 else x


def _is_empty(sizes: list[Size]) -> bool:
    return any(isinstance(n, int) and n == 0 for n in sizes)


def adaptive_avg_pool(node: Operands) -> list[Tensor]:
    x = _widened(node.x)
    if _is_empty(node.output_sizes):
        return [node.zeros(x.dtype)]
    if (kernel := node.equal_windows()) and node.is_image and node.x.dtype in STANDARD_TYPES:
        return [node.x.apply("AveragePool", kernel_shape=kernel, strides=kernel)]
    volumes = _window_volumes(node, node.sizes, node.output_sizes)
    return [_sum_spans(node, x) / volumes.cast(x.dtype)]


def adaptive_avg_pool_grad(node: Operands) -> list[Tensor]:
    dy = _widened(node.x)
    if _is_empty(node.sizes):
        return [node.zeros(dy.dtype)]
    volumes = _window_volumes(node, node.output_sizes, node.sizes)
    return [_sum_spans(node, dy / volumes.cast(dy.dtype))]
