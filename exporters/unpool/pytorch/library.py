"""Our operators on PyTorch tensors: differentiable, and whole under every kind of tracing.

One `torch.library` operator, `unpool::call`, stands for any `Call`.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import direct
from unpool.pytorch import eager, gradients, layouts, private, sizes
from unpool.pytorch.calls import Call, Declined

torch.library.define(
    "unpool::call",
    "(str op, Tensor[] inputs, str attributes, SymInt[] size) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
OPERATOR = torch.ops.unpool.call.default


def pack(call: Call) -> tuple[Any, ...]:
    """Return the arguments of `OPERATOR` for a call."""
    return call.op, list(call.inputs), json.dumps(call.attributes, default=_number), list(call.size)


def _number(value: Any) -> Any:
    """Fix a symbolic attribute at its present value. A compiled graph then checks for it."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return float(value) if isinstance(value, torch.SymFloat) else int(value)


def unpack(op: str, inputs: Sequence[Any], attributes: str, size: Sequence[Any]) -> Call:
    """Return the call that arguments of `OPERATOR` stand for."""
    return Call(op, inputs, json.loads(attributes), size)


def run(call: Call) -> Sequence[Tensor]:
    """Return the outputs of a call, whether its tensors are real, traced or transformed."""
    if eager.is_plain(call.inputs):
        return eager.outputs(_launcher(call)(*call.inputs))
    return dispatch(call)


def _launcher(call: Call) -> eager.Launcher:
    return eager.launcher(call.op, call.attributes, call.inputs, call.size)


def dispatch(call: Call) -> Sequence[Tensor]:
    """Return the outputs of a call through PyTorch's dispatcher."""
    transformed = private.in_torch_func() or private.in_forward_ad()
    if not transformed and not (call.inputs[0].requires_grad and torch.is_grad_enabled()):
        return OPERATOR(*pack(call))
    op, inputs, attributes, size = pack(call.with_indices())
    if transformed:
        # torch.func must not look for tensors among the sizes, so they go in a closure.
        outputs = _Transformable.apply(lambda *now: unpack(op, now, attributes, size), *inputs)
    else:
        outputs = OPERATOR(op, inputs, attributes, size)
    return outputs if call.attributes.get("return_indices") else outputs[:1]


@torch.compiler.allow_in_graph
def run_operator(
    op: str, attributes: dict[str, Any], inputs: Sequence[Tensor], wait: bool
) -> tuple[Tensor, ...]:
    """Do `unpool.ops.run` for PyTorch tensors. torch.compile traces this as one step."""
    if op not in _DIFFERENTIABLE:
        return direct.run(op, attributes, *inputs, wait=wait)
    inputs, size = direct.split_size(op, inputs)
    if eager.is_plain(inputs):
        launcher = eager.launcher(op, attributes, inputs, size or ())
        if not (wait and len(inputs) > 1 and inputs[0].is_cuda):
            return eager.outputs(launcher(*inputs))
        with direct.checked_indices(private.current_stream(inputs[0].get_device())):
            return eager.outputs(launcher(*inputs))
    direct.check_same_place(op, inputs)
    call = Call(op, inputs, dict(attributes), size or ())
    if not sizes.are_static(wanted := attributes.get("output_size", ())):
        del call.attributes["output_size"]
        call = call.sized([None if isinstance(n, int) and n == -1 else n for n in wanted])
    if op in ("ReflectionPad", "BorderPad"):
        try:
            call = call.with_run_time_pads()
        except Declined as reason:  # a compiled graph is then made anew for other pads
            if torch.compiler.is_exporting():
                raise UnpoolError(f"{op} cannot be exported: {reason}") from reason
    return tuple(dispatch(call))


_DIFFERENTIABLE = frozenset(filter(gradients.is_differentiable, native.table()))


@torch.library.impl("unpool::call", ("cpu", "cuda"))
def _launch(*arguments: Any) -> list[Tensor]:
    call = unpack(*arguments)
    return list(eager.outputs(_launcher(call).launch(call.inputs)))


@torch.library.register_fake("unpool::call")
def _outputs_without_data(*arguments: Any) -> list[Tensor]:
    call = unpack(*arguments)
    node, x = call.node(), call.inputs[0]
    shapes = [*(tensor.shape for tensor in call.inputs), call.size]
    order = layouts.storage_order(call.inputs, call.rank, call.inner_axes)
    outputs = []
    for output in range(len(node.outputs)):
        shape = node.output_shape(output, x.dim(), lambda i, axis: shapes[i][axis])
        dtype = x.dtype if output == 0 else torch.int64  # the indices
        outputs.append(x.new_empty_strided(shape, layouts.dense_strides(shape, order), dtype=dtype))
    return outputs


@torch.library.register_vmap("unpool::call")
def _batched(info: Any, dims: Any, op: str, inputs: list[Tensor], *rest: Any) -> tuple[Any, Any]:
    """Our operators take any number of leading axes, so the mapped axis becomes one more."""
    stacked = [
        t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in zip(inputs, dims[1], strict=True)
    ]
    outputs = OPERATOR(op, stacked, *rest)
    return outputs, [0] * len(outputs)


def _save(ctx: Any, call: Call, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Keep what the derivatives need, and return the tensors among it: the indices, if any."""
    indices = [*call.inputs[1:], *outputs[1:]]
    if not indices and (indexed := call.with_indices()) is not call:
        indices = OPERATOR(*pack(replace(indexed, inputs=[call.inputs[0].detach()])))[1:]
    ctx.call, ctx.input_count = gradients.Forward.of(call), len(call.inputs)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*indices)
    return indices


def _input_gradients(ctx: Any, dy: Tensor | None) -> list[Tensor | None]:
    indices = next(iter(ctx.saved_tensors), None)
    dx = None if dy is None else gradients.backward(ctx.call, dy, indices, run)
    return [dx, None][: ctx.input_count]


def _setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    _save(ctx, unpack(*inputs), output)
    ctx.size_gradient = None if inputs[3] else []


def _backward(ctx: Any, output_gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return None, _input_gradients(ctx, output_gradients[0]), None, ctx.size_gradient


torch.library.register_autograd("unpool::call", _backward, setup_context=_setup_context)


class _Transformable(torch.autograd.Function):
    """The same derivatives for torch.func and forward mode, which torch.library does not serve."""

    generate_vmap_rule = True

    @staticmethod
    def forward(make_call: Callable[..., Call], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(OPERATOR(*pack(make_call(*inputs))))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        ctx.make_call, ctx.selects = inputs[0], len(output) > 1
        ctx.save_for_forward(*_save(ctx, inputs[0](*inputs[1:]), output))

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        return None, *_input_gradients(ctx, dy)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: None) -> tuple[Tensor | None, ...]:
        if ctx.selects:
            return gradients.gather(tangent, ctx.saved_tensors[0], ctx.call), None
        return tuple(run(ctx.make_call(tangent, *ctx.saved_tensors)))  # all others are linear
