"""Restates calls whose arguments depend on a dynamic size, where ONNX can hold only a constant.

PyTorch would fix such an argument at its value for the example. Each rewrite does the same work
with calls that take their sizes at run time. It returns None for a call that needs no help.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unpool.pytorch import private, sizes
from unpool.pytorch.calls import Refused
from unpool.pytorch.mappings import per_axis, targets
from unpool.pytorch.sizes import Size

Rewrite = Callable[..., Any]

REWRITES: dict[Callable[..., Any], Rewrite] = {}


def _rewrites(*names: str, **bound: Any) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for target, rank in targets(*names).items():
            REWRITES[target] = partial(rewrite, **rank, **bound)
        return rewrite

    return register


def cropped(x: Tensor, size: Sequence[Size]) -> Tensor:
    """Return the start of each of the last axes of `x`, with these sizes."""
    for axis, wanted in enumerate(size, x.dim() - len(size)):
        if not sizes.equal(x.shape[axis], wanted):
            private.assume(wanted <= x.shape[axis])
            x = torch.ops.aten.narrow(x, axis, 0, wanted)
    return x


@_rewrites("F.conv_transpose*")
def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    rank: int,
) -> Tensor | None:
    """`output_size=` makes the output padding dynamic: take the largest possible one, and crop."""
    wanted = per_axis(output_padding, rank)
    if sizes.are_static(wanted):
        return None
    axes = zip(wanted, per_axis(stride, rank), per_axis(dilation, rank), strict=True)
    largest = [n if isinstance(n, int) else max(s, d) - 1 for n, s, d in axes]
    convolve = getattr(functional, f"conv_transpose{rank}d")
    y = convolve(input, weight, bias, stride, padding, largest, groups, dilation)
    lengths = zip(y.shape[-rank:], largest, wanted, strict=True)
    return cropped(y, [n - taken + needed for n, taken, needed in lengths])


@_rewrites("F.max_pool*", "torch.max_pool*", indexed=False)
@_rewrites("F.max_pool*_with_indices", indexed=True)
def _max_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    rank: int,
    indexed: bool,
) -> Any:
    windows = _Windows(input, rank, kernel_size, stride, padding, ceil_mode)
    if windows.are_static:
        return None
    if any(step != 1 for step in per_axis(dilation, rank)):
        raise Refused("a dilated pooling window depends on a dynamic size")
    pool = getattr(functional, f"adaptive_max_pool{rank}d")
    if not indexed or windows.cover_input:
        return pool(windows.side_by_side(), windows.counts, indexed)
    y, indices = pool(windows.side_by_side(), windows.counts, True)
    return y, windows.source_indices()[indices]


@_rewrites("F.avg_pool*")
def _average_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> Tensor | None:
    windows = _Windows(input, rank, kernel_size, stride, padding, ceil_mode)
    if windows.are_static:
        return None
    if divisor_override or (not windows.cover_input and (ceil_mode or windows.are_padded)):
        raise Refused(
            "an average pool's window depends on a dynamic size, which can be exported only "
            "without padding, ceil_mode and divisor_override"
        )
    return getattr(functional, f"adaptive_avg_pool{rank}d")(windows.side_by_side(), windows.counts)


@_rewrites("F.interpolate")
def _interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, **_: Any) -> None:
    if any(isinstance(f, torch.SymInt | torch.SymFloat) for f in per_axis(scale_factor, 1)):
        raise Refused("a scale factor depends on a dynamic size; give interpolate a size instead")


class _Windows:
    """A pool's windows. Laid side by side, they are those of an adaptive pool."""

    def __init__(
        self, x: Tensor, rank: int, kernel: Any, stride: Any, padding: Any, ceil_mode: bool
    ) -> None:
        kernel, padding = per_axis(kernel, rank), per_axis(padding, rank)
        stride = kernel if stride is None or stride == [] else per_axis(stride, rank)
        self._x, self._ceil_mode = x, ceil_mode
        self._axes = list(zip(sizes.spatial(x, rank), kernel, stride, padding, strict=False))
        self.are_static = not any(isinstance(n, torch.SymInt) for n in (*kernel, *stride, *padding))
        self.are_padded = not all(sizes.equal(p, 0) for p in padding)
        self.cover_input = all(map(self._is_whole, self._axes))

    @staticmethod
    def _is_whole(axis: tuple[Size, ...]) -> bool:
        length, kernel, _, pad = axis
        return sizes.equal(length, kernel) and sizes.equal(pad, 0)

    def _count(self, axis: tuple[Size, ...]) -> Size:
        length, kernel, stride, pad = axis
        if self._is_whole(axis):
            return 1
        slack = length + 2 * pad - kernel
        if self._ceil_mode:  # which drops a last window that would start past the input
            slack = torch.sym_min(slack + stride - 1, length + pad - 1)
        return slack // stride + 1

    @property
    def counts(self) -> list[Size]:
        """The number of windows along each axis."""
        return list(map(self._count, self._axes))

    def _taps(self, axis: tuple[Size, ...]) -> Tensor:
        """The positions of each window in turn. A tap outside repeats the nearest one inside."""
        length, kernel, stride, pad = axis
        taps = torch.arange(self._count(axis) * kernel, device=self._x.device)
        window = torch.div(taps, kernel, rounding_mode="trunc")
        return (taps + window * (stride - kernel) - pad).clamp(0, length - 1)

    def side_by_side(self) -> Tensor:
        """Return the input with the contents of each window after those of the one before."""
        x = self._x
        for dim, axis in enumerate(self._axes, x.dim() - len(self._axes)):
            if not self._is_whole(axis):
                x = x.index_select(dim, self._taps(axis))
        return x

    def source_indices(self) -> Tensor:
        """Return the index in the input of each element in a plane of `side_by_side`."""
        indices = self._taps(self._axes[0])
        for axis in self._axes[1:]:
            indices = indices[..., None] * axis[0] + self._taps(axis)
        return indices.flatten()
