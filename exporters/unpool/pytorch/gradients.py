"""The derivatives of our operators. Each is differentiable in its turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unpool import native
from unpool.errors import UnpoolError
from unpool.pytorch.calls import Call, adjoint
from unpool.pytorch.layouts import is_channels_last
from unpool.pytorch.sizes import Size

Runner = Callable[[Call], Sequence[Tensor]]

# These put each element at its index. Autograd gives every repeat of an index the gradient, whereas
# `IndexedUnpoolGrad` gives it only to the last.
_SCATTERS = ("IndexedUnpool", "IndexedMaxPoolGrad", "AdaptiveMaxPoolGrad")

# An export keeps this operator whole, so that translation can choose its ONNX form.
torch.library.define("unpool::gather", "(Tensor x, Tensor indices, int rank, int inner) -> Tensor")
GATHER = torch.ops.unpool.gather.default


@dataclass
class Forward:
    """What the backward pass must know of a call, besides its indices."""

    op: str
    attributes: dict[str, Any]
    input_size: Sequence[Size]
    adjoint: Call | None = None  # without its inputs; kept from the first backward pass

    @classmethod
    def of(cls, call: Call) -> "Forward":
        """Describe a call without keeping its tensors alive."""
        return cls(call.op, call.attributes, call.input_size())


def is_differentiable(op: str) -> bool:
    """Return whether `op` is an operator that has a `Grad` form, or is one."""
    table = native.table()
    return op.removesuffix("Grad") + "Grad" in table and not native.is_optimized_form(op)


def backward(forward: Forward, dy: Tensor, indices: Tensor | None, run: Runner) -> Tensor:
    """Return the gradient of a call's first input, given that of its first output."""
    if forward.op == "NearestUpsample" and any(forward.attributes.get("pads", ())):
        raise UnpoolError("NearestUpsample has no gradient with 'pads'; pad in a call of its own")
    if forward.op in _SCATTERS:
        return gather(dy, indices, forward)
    if (call := forward.adjoint) is None:
        call = adjoint(forward.op, forward.attributes, dy, indices, forward.input_size)
        forward.adjoint = replace(call, inputs=())
    inputs = (dy,) if indices is None else (dy, indices)
    return run(Call(call.op, inputs, call.attributes, call.size))[0]


def gather(x: Tensor, indices: Any, forward: Forward) -> Tensor:
    """Return the element of `x` at each index, in the layout of the call `forward`."""
    function = GATHER if torch.compiler.is_exporting() else _gather
    attributes = forward.attributes
    return function(x, indices, attributes["spatial_rank"], attributes.get("inner_axes", 0))


def _gather(x: Tensor, indices: Tensor, rank: int, inner: int) -> Tensor:
    if not inner and is_channels_last(indices, rank):
        return _gather(x.movedim(1, -1), indices.movedim(1, -1), rank, 1).movedim(-1, 1)
    first, last = x.dim() - inner - rank, x.dim() - inner - 1
    gathered = x.flatten(first, last).gather(first, indices.flatten(first, last))
    return gathered.reshape(indices.shape)


torch.library.impl("unpool::gather", "default", _gather)
torch.library.register_fake("unpool::gather", lambda x, indices, *_: x.new_empty(indices.shape))
