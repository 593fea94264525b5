"""Runs our operators on ordinary tensors, without the cost of PyTorch's dispatcher.

A Python operator takes the dispatcher several times as long as a kernel launch. `library` goes
through it only while something traces or transforms the call.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from unpool.errors import UnpoolError
from unpool.native import arrays, direct
from unpool.pytorch import gradients, layouts, private
from unpool.pytorch.calls import Call
from unpool.pytorch.private import current_gpu, current_stream, has_storage, is_observed

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CONSTANT_TYPES = frozenset({int, bool, float, str, type(None)})
_SEQUENCE_TYPES = frozenset({tuple, list, torch.Size})
_CACHE_SIZE = 4096

Result = Any  # as from PyTorch's own functions: a tensor, or a tuple of it and its indices


class Launcher:
    """Everything about a call that stays the same while its tensors keep their signatures.

    Args:
        call: The call. Its tensors are not kept.
        order: The order in which the kernel is to find and leave the axes in memory.
    """

    def __init__(self, call: Call, order: list[int]) -> None:
        x, library = call.inputs[0], arrays.library_of(call.inputs[0])
        direct.check_same_place(call.op, call.inputs)
        self._gpu = None if library.stream(x) is None else x.get_device()
        self._empty = private.empty_on_cpu if self._gpu is None else private.empty_on_current_gpu
        permuted = order != sorted(order)
        signature = tuple(
            (t.dtype, tuple(t.shape[axis] for axis in order) if permuted else t.shape)
            for t in call.inputs
        )
        self._description = {"inner_axes": 1} if permuted else {}, signature, tuple(call.size)
        self._order, self._call = order, Call(call.op, (), call.attributes)
        self._plain = self._variant(self._call)
        self._copy_strides = [
            None
            if t.permute(order).is_contiguous() and not t.is_neg()
            else layouts.dense_strides(t.shape, order)
            for t in call.inputs
        ]
        self._copies = any(strides is not None for strides in self._copy_strides)
        self._forward, self._adjoints = gradients.Forward.of(call), Cache()
        # Whether the backward pass needs indices that the caller did not ask for.
        self.hides_indices = len(self._plain[1]) == 1 and call.with_indices() is not call

    def _variant(self, call: Call) -> tuple[direct.Plan, list[tuple[Any, ...]]]:
        """Return a plan, and the shape, strides and type of each of its results."""
        layout, signature, size = self._description
        attributes = direct.hashable(call.attributes | layout)
        plan = direct.plan(call.op, attributes, signature, size or None)
        results = []
        for stored, dtype in plan.results:
            shape = tuple(stored[self._order.index(axis)] for axis in range(len(stored)))
            torch_dtype = getattr(torch, arrays.DTYPES[dtype].name)
            results.append((shape, layouts.dense_strides(shape, self._order), torch_dtype))
        return plan, results

    @cached_property
    def _indexed(self) -> tuple[direct.Plan, list[tuple[Any, ...]]]:
        return self._variant(self._call.with_indices())

    def __call__(self, *inputs: Tensor) -> Result:
        """Return the call's output or outputs, recorded for autograd if it needs them."""
        if inputs[0].requires_grad and is_grad_enabled():
            return _apply_recorded(self, *inputs)
        return self.launch(inputs)

    def launch(self, inputs: Sequence[Tensor], with_indices: bool = False) -> Result:
        """Start the kernel and return its result. This records nothing and never waits."""
        gpu, empty, stream, workspace = self._gpu, self._empty, 0, 0
        plan, results = self._indexed if with_indices else self._plain
        if on_gpu := gpu is not None:
            if gpu != current_gpu():
                with torch.cuda.device(gpu):
                    return self.launch(inputs, with_indices)
            stream = current_stream(gpu)
            if plan.workspace:
                scratch = empty((plan.workspace,), (1,), torch.uint8)
                workspace = scratch.data_ptr()
        if self._copies:
            inputs = [
                t if strides is None else empty(tuple(t.shape), strides, t.dtype).copy_(t.detach())
                for t, strides in zip(inputs, self._copy_strides, strict=True)
            ]
        # The cases are written out because a loop would take as long as the allocation.
        x, y = inputs[0].data_ptr(), empty(*results[0])
        if len(results) == 2:
            indices = empty(*results[1])
            plan.run(on_gpu, stream, workspace, x, y.data_ptr(), indices.data_ptr())
            return y, indices
        if len(inputs) == 2:
            plan.run(on_gpu, stream, workspace, x, inputs[1].data_ptr(), y.data_ptr())
        else:
            plan.run(on_gpu, stream, workspace, x, y.data_ptr())
        return y

    def backward(self, dy: Tensor, indices: Tensor | None) -> Tensor:
        """Return the gradient of the first input, given that of the first output."""
        # The gradient may be traced or batched although the forward call was not.
        inputs = (dy,) if indices is None else (dy, indices)
        if not is_plain(inputs):
            from unpool.pytorch.library import run

            return gradients.backward(self._forward, dy, indices, run)
        key = (*map(signature, inputs),)
        if adjoint := self._adjoints.get(key):
            return adjoint(*inputs)

        def remember(call: Call) -> Sequence[Tensor]:
            return [self._adjoints.keep(key, prepare(call))(*inputs)]

        return gradients.backward(self._forward, dy, indices, remember)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launcher: Launcher, *inputs: Tensor) -> Result:
        ctx.launcher = launcher
        result = launcher.launch(inputs, launcher.hides_indices)
        if type(result) is tuple:
            ctx.save_for_backward(result[1])
            if launcher.hides_indices:
                return result[0]
            ctx.set_materialize_grads(False)
        elif len(inputs) == 2:
            ctx.save_for_backward(inputs[1])
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        indices = next(iter(ctx.saved_tensors), None)
        dx = None if dy is None else ctx.launcher.backward(dy, indices)
        return (None, dx, None)[: len(ctx.needs_input_grad)]


_apply_recorded = private.bare_apply(_Recorded)


def outputs(result: Result) -> tuple[Tensor, ...]:
    """Return a launcher's result as a tuple, even if it is one tensor."""
    return result if isinstance(result, tuple) else (result,)


def is_plain(inputs: Sequence[Any]) -> bool:
    """Return whether these are ordinary tensors, and nothing must see the operators on them."""
    for tensor in inputs:
        if type(tensor) not in PLAIN_TYPES or not has_storage(tensor):
            return False
    return not is_observed()


def prepare(call: Call) -> Launcher:
    """Return a launcher in the memory format of the call's tensors, or raise UnpoolError."""
    order = layouts.storage_order(call.inputs, call.rank, call.inner_axes)
    try:
        return Launcher(call, order)
    except UnpoolError:  # the size limit is on a whole sample if its channels come last
        return Launcher(call, sorted(order))


def signature(x: Any) -> tuple[Any, ...]:
    """Return what a `Launcher` depends on in one of its tensors."""
    return x.shape, x.stride(), x.dtype, x.device, x.is_neg()


class Cache(dict[Any, Any]):
    """A dictionary that starts again when it is full, so that look-ups need no bookkeeping."""

    def keep(self, key: Any, value: Any) -> Any:
        """Store the value and return it."""
        if len(self) >= _CACHE_SIZE:
            self.clear()
        self[key] = value
        return value


_launchers = Cache()


def launcher(
    op: str, attributes: dict[str, Any], inputs: Sequence[Tensor], size: Sequence[int] = ()
) -> Launcher:
    """Return the launcher for a call, made on first use."""
    key = op, direct.hashable(attributes), *size, *map(signature, inputs)
    if found := _launchers.get(key):
        return found
    if "spatial_rank" not in attributes:
        raise UnpoolError(f"{op}: attribute 'spatial_rank' is required")
    return _launchers.keep(key, prepare(Call(op, inputs, dict(attributes), size)))


def argument_keys(arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return what stands for each argument in the key of a cache, or None if nothing can."""
    keys = []
    for each in arguments:
        kind = type(each)
        if kind in _CONSTANT_TYPES:
            keys.append(each)
        elif kind in PLAIN_TYPES and each.layout is torch.strided:
            keys.append(signature(each))
        elif kind in _SEQUENCE_TYPES and _CONSTANT_TYPES.issuperset(map(type, each)):
            keys.append(tuple(each))
        else:
            return None
    return tuple(keys)


def remembered(
    describe: Callable[..., tuple[str, dict[str, Any]]],
    x: Any,
    others: tuple[Any, ...],
    arguments: tuple[Any, ...],
) -> Launcher | None:
    """Return the launcher for the operator and attributes `describe(x, *arguments)`.

    The result is None unless the inputs, `x` and any `others`, are ordinary tensors, and the
    arguments are constants.
    """
    if is_dynamo_compiling() or type(x) not in PLAIN_TYPES or not has_storage(x) or is_observed():
        return None
    known: tuple[Any, ...] = describe, signature(x)
    if others:
        if not is_plain(others):
            return None
        known += (*map(signature, others),)
    try:  # most calls have only numbers and tuples, which are their own keys
        return _launchers[known, arguments]
    except (KeyError, TypeError):
        keys = argument_keys(arguments)
    if keys is None or any(type(each) in PLAIN_TYPES for each in arguments):
        return None
    found = _launchers.get((known, keys))
    return found or _launchers.keep((known, keys), launcher(*describe(x, *arguments), [x, *others]))
