"""Tracing a model that takes gradients in its `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import (
    _temp_remove_pre_dispatch_torch_function_mode,
    disable_proxy_modes_tracing,
    make_fx,
)
from torch.utils._pytree import tree_flatten, tree_unflatten

from unpool.pytorch import sizes

aten = torch.ops.aten


def in_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def flattened(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run `forward` as the plain operators that it comes to, backward ones included.

    torch.export records above autograd, and so cannot see the tensors that autograd saves. This
    records below it, on the export's own symbolic tensors, and plays the record back.
    """
    leaves, structure = tree_flatten((args, kwargs))

    def run(*inputs: Any) -> Any:
        args, kwargs = tree_unflatten(inputs, structure)
        return forward(*args, **kwargs)

    with disable_proxy_modes_tracing(), _temp_remove_pre_dispatch_torch_function_mode():
        record = make_fx(run, _DECOMPOSITIONS)(*leaves)
    record.graph.eliminate_dead_code()
    record.recompile()
    return record(*leaves)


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
    for axis in range(2, x.dim()):
        if not sizes.equal(dx.shape[axis], x.shape[axis]):
            torch._check(x.shape[axis] <= dx.shape[axis])
            dx = aten.narrow(dx, axis, 0, x.shape[axis])
    if not any(wanted[1:]):
        return dx, None, None
    # These are dropped unless the model returns them.
    return dx, *aten.convolution_backward(dy, x, weight, *options[:-1], [False, *wanted[1:]])[1:]


_DECOMPOSITIONS: dict[Any, Any] = {
    aten.convolution_backward.default: _convolution_backward,
    # Filling `.grad` copies the strides of its tensor, and ONNX has none.
    aten.new_empty_strided.default: lambda x, size, _, **options: x.new_empty(size, **options),
    # Left only by a pad that was declined.
    **get_decompositions([getattr(aten, f"reflection_pad{rank}d_backward") for rank in (1, 2, 3)]),
}
