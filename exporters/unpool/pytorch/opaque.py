"""One PyTorch operator that stands for any `Call`, so that tracing keeps it whole."""

import json
from typing import Any

import torch
from onnx_ir import DataType
from onnx_ir.tensor_adapters import to_torch_dtype

from unpool import native
from unpool.pytorch import sizes
from unpool.pytorch.calls import Call, gradient

torch.library.define(
    "unpool::call", "(str op, Tensor[] inputs, str attributes, SymInt[] size) -> Tensor[]"
)
OPERATOR = torch.ops.unpool.call.default


def unpack(op: str, inputs: Any, attributes: str, size: Any) -> Call:
    return Call(op, inputs, json.loads(attributes), size)


@torch.library.register_fake("unpool::call")
def _outputs(*arguments: Any) -> list[torch.Tensor]:
    call = unpack(*arguments)
    node, x = native.Node(call.op, call.attributes), call.inputs[0]
    sources = [tensor.shape for tensor in call.inputs] + ([call.size] if call.size else [])
    return [
        x.new_empty(
            [
                (rule.a * sources[rule.input][rule.axis] + rule.b) // rule.c
                for rule in node.shape_rules(output, x.dim(), len(sources))
            ],
            dtype=to_torch_dtype(DataType(port.dtype)) if port.dtype else x.dtype,
        )
        for output, port in enumerate(node.op.outputs[: node.output_count])
    ]


def trace(call: Call) -> tuple[torch.Tensor, ...]:
    return tuple(OPERATOR(call.op, call.inputs, json.dumps(call.attributes), call.size))


def trace_with_gradient(call: Call) -> tuple[torch.Tensor, ...]:
    count = native.Node(call.op, call.attributes).output_count
    attributes = dict(call.attributes)
    if "return_indices" in attributes:
        attributes["return_indices"] = True
    # PyTorch must not look inside for tensors and sizes, so the call goes in a closure.
    outputs = _Differentiable.apply(
        lambda *inputs: Call(call.op, inputs, attributes, call.size), *call.inputs
    )
    return outputs[:count]


class _Differentiable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(make_call: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return trace(make_call(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call = inputs[0](*inputs[1:])
        ctx.op, ctx.attributes = call.op, call.attributes
        ctx.size = sizes.spatial(call.inputs[0], call.rank)
        ctx.save_for_backward(*call.inputs[1:], *output[1:])  # the indices, if there are any

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor, *unused: Any) -> tuple[torch.Tensor | None, ...]:
        indices = next(iter(ctx.saved_tensors), None)
        (dx,) = trace(gradient(ctx.op, ctx.attributes, dy, indices, ctx.size))
        return (None, dx, None)[: len(ctx.needs_input_grad)]
