"""Writing a convolution as one that computes a block of output pixels as channels.

Output position `o` is *phase* `(o + crop) % block` of block `(o + crop) // block`. Each phase reads
its own inputs with its own taps of the kernel, so the phases can be the output channels of a single
convolution with a wider kernel. A depth-to-space afterwards puts the pixels in their places.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unpool.graph.nodes import UnpoolNode, Window
from unpool.graph.shapes import ShapeAnalysis

_EXACT_FACTORS = (1, 2, 4, 8)  # at which no formula for nearest sampling rounds


class PhaseAxis(NamedTuple):
    """One axis of the new convolution, and of the depth-to-space after it."""

    taps: np.ndarray  # [phase, new tap, old tap]: 1 where the new tap holds the old one
    window: Window
    crop_begin: int = 0
    crop_end: int | None = 0  # None where it depends on a size that is not known

    @property
    def block(self) -> int:
        return len(self.taps)


def exact_factors(shapes: ShapeAnalysis, upsample: UnpoolNode) -> list[int] | None:
    """Return f for each axis if it is proven that output `o` copies input `o // f`."""
    x, y = shapes[upsample.x].shape, shapes[upsample.y].shape
    if x is None or y is None or len(x) != upsample.spatial_rank + 2:
        return None
    if upsample.inner_axes or "pads" in upsample.attributes:
        return None
    factors = []
    for n, m, ratio in zip(x[2:], y[2:], upsample.per_axis("ratios", 0), strict=True):
        factor = next((f for f in _EXACT_FACTORS if shapes.equal([n * f], [m])), None)
        if factor is None or ratio not in (0, 1 / factor):
            return None
        factors.append(factor)
    return factors


def _taps(sources: list[list[int | None]]) -> tuple[np.ndarray, int]:
    """From the input that each phase reads with each old tap: the new taps, and the first input."""
    read = [i for row in sources for i in row if i is not None]
    first = min(read)
    taps = np.zeros((len(sources), max(read) - first + 1, len(sources[0])), np.float32)
    for phase, row in enumerate(sources):
        for tap, i in enumerate(row):
            if i is not None:
                taps[phase, i - first, tap] = 1
    return taps, first


def _enlarging(
    factor: int, kernel: int, growth: int, source: Callable[[int, int], int | None]
) -> PhaseAxis:
    """An axis of n inputs and `n * factor + growth` outputs; output o reads `source(o, tap)`."""
    choices = []
    for crop in range(factor):
        outputs = range(-crop, factor - crop)
        taps, first = _taps([[source(o, tap) for tap in range(kernel)] for o in outputs])
        extra_blocks, length = -(-(growth + crop) // factor), taps.shape[1]
        window = Window(length, 1, 1, -first, extra_blocks - 1 + length + first)
        choices.append(PhaseAxis(taps, window, crop, -(growth + crop) % factor))
    return min(choices, key=lambda axis: axis.window.kernel)


def after_upsample(window: Window, factor: int) -> PhaseAxis:
    """A convolution with stride 1 after a nearest upsample, moved to the low resolution."""
    growth = window.pad_begin + window.pad_end - window.extent + 1
    return _enlarging(
        factor,
        window.kernel,
        growth,
        lambda o, tap: (o - window.pad_begin + tap * window.dilation) // factor,
    )


def transposed(window: Window, output_padding: int) -> PhaseAxis:
    """A transposed convolution without dilation."""

    def source(o: int, tap: int) -> int | None:
        i, rest = divmod(o + window.pad_begin - tap, window.stride)
        return None if rest else i

    growth = window.kernel - window.stride - window.pad_begin - window.pad_end + output_padding
    return _enlarging(window.stride, window.kernel, growth, source)


def widened(window: Window, block: int, output_size: int | None) -> PhaseAxis:
    """A convolution that makes `block` neighbouring outputs at a time."""
    if block == 1:
        return PhaseAxis(np.eye(window.kernel, dtype=np.float32)[None], window)
    rows = [[o * window.stride + tap for tap in range(window.kernel)] for o in range(block)]
    taps, _ = _taps([list(row) for row in rows])
    extra = None if output_size is None else -output_size % block
    pad_end = window.pad_end + (block - 1 if extra is None else extra) * window.stride
    wide = Window(taps.shape[1], window.stride * block, 1, window.pad_begin, pad_end)
    return PhaseAxis(taps, wide, 0, extra)


def trimmed(axis: PhaseAxis, phase: int) -> tuple[slice, Window]:
    """Return the taps and window that one phase needs, as far as the pads can shrink."""
    window, used = axis.window, np.flatnonzero(axis.taps[phase].any(1)).tolist() or [0]
    front, back = min(used[0], window.pad_begin), min(window.kernel - 1 - used[-1], window.pad_end)
    kernel = window.kernel - front - back
    shorter = Window(kernel, 1, 1, window.pad_begin - front, window.pad_end - back)
    return slice(front, front + kernel), shorter


def phase_weights(weights: np.ndarray, axes: Sequence[PhaseAxis]) -> np.ndarray:
    """Turn [M, C, old taps...] into [phases * M, C, new taps...], summing in float32."""
    rank, result = len(axes), weights.astype(np.float32)
    for axis in axes:  # Each step replaces the first old axis by a phase and a new one, at the end.
        result = np.tensordot(result, axis.taps, (2, 2))
    phases, taps = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    result = result.transpose(*phases, 0, 1, *taps)
    count = math.prod(axis.block for axis in axes) * len(weights)
    with np.errstate(over="ignore"):
        return result.reshape(count, *result.shape[rank + 1 :]).astype(weights.dtype)
