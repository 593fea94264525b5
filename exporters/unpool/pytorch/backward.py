"""Tracing a model that takes gradients in its `forward`."""

from collections.abc import Callable
from typing import Any

import torch

from unpool.pytorch import private, rewrites

aten = torch.ops.aten


def with_backward_pass(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run `forward` so that torch.export also records the operators of its backward pass."""
    return private.run_below_autograd(forward, args, kwargs, _DECOMPOSITIONS)


def _convolution_backward(dy: Any, x: Any, weight: Any, *options: Any) -> Any:
    """PyTorch cannot export this operator. Its gradient for `x` is another convolution."""
    _, stride, padding, dilation, transposed, _, groups, wanted = options
    if not wanted[0]:
        return NotImplemented
    # A stride skips up to s - 1 last elements, and how many can vary with the size.
    extra = [0 if transposed else s - 1 for s in stride]
    dx = aten.convolution(
        dy, weight, None, stride, padding, dilation, not transposed, extra, groups
    )
    dx = rewrites.cropped(dx, x.shape[2:])
    if not any(wanted[1:]):
        return dx, None, None
    # These are dropped unless the model returns them.
    return dx, *aten.convolution_backward(dy, x, weight, *options[:-1], [False, *wanted[1:]])[1:]


_DECOMPOSITIONS: dict[Any, Any] = {
    aten.convolution_backward.default: _convolution_backward,
    # Filling `.grad` copies the strides of its tensor, and ONNX has none.
    aten.new_empty_strided.default: lambda x, size, _, **options: x.new_empty(size, **options),
    # Left only by a pad that was declined.
    **private.get_decompositions(
        [getattr(aten, f"reflection_pad{rank}d_backward") for rank in (1, 2, 3)]
    ),
}
