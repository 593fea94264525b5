"""Which memory format a call on PyTorch tensors works in."""

from collections.abc import Sequence

from torch import Tensor

from unpool.pytorch import private


def is_channels_last(x: Tensor, rank: int) -> bool:
    """Return whether a batch of images or volumes has its channels next to each other in memory.

    As in PyTorch, a batch of 1D signals never counts as channels last.
    """
    return (
        rank > 1
        and x.dim() == rank + 2
        and private.statically_known_true(x.stride(1) == 1)
        and x.shape[1] > 1
        and any(n > 1 for n in x.shape[2:])
    )


def storage_order(inputs: Sequence[Tensor], rank: int, inner_axes: int) -> list[int]:
    """Return the axes of a call's tensors as they are stored, from the outermost.

    Indices decide where a call has them, since they would cost the most to rearrange.
    """
    axes = list(range(inputs[0].dim()))
    same_rank = inputs[-1].dim() == len(axes)
    if not inner_axes and same_rank and is_channels_last(inputs[-1], rank):
        axes.append(axes.pop(1))
    return axes


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a dense tensor whose axes are stored in this order."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)
