"""The calls that are timed, each as an `ai.unpool` node, in PyTorch and in standard ONNX."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from unpool import ops
from unpool.native import sampling

Shape = tuple[int, ...]
aten = torch.ops.aten


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape  # of the unpooled, unpadded or not yet upsampled tensor, channels first
    op: str
    attributes: dict[str, Any]
    pytorch: Callable[..., Any]
    # The node's inputs, from a random tensor of `shape`.
    inputs: Callable[[Tensor], Sequence[Tensor]] = field(default=lambda x: [x])
    # Adds the leanest standard nodes that do the job, and gives their outputs.
    stock: Callable[..., Sequence[ir.Value]] | None = None


def _integers(tape: ir.tape.Tape, values: Sequence[int]) -> ir.Value:
    return tape.op("Constant", [], {"value_ints": list(values)})


def _window(rank: int, kernel: int, stride: int, pad: int) -> dict[str, Any]:
    return {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}


def pool(shape: Shape, k: int, s: int, p: int = 0, d: int = 1, indices: bool = True) -> Workload:
    rank = len(shape) - 2
    window = _window(rank, k, s, p) | {"dilations": [d] * rank}
    function = getattr(functional, f"max_pool{rank}d")
    return Workload(
        f"pool{rank}d k{k}s{s}" + f"p{p}" * (p > 0) + f"d{d}" * (d > 1) + " values" * (not indices),
        shape,
        "IndexedMaxPool",
        window | {"return_indices": int(indices)},
        lambda x: function(x, k, s, p, d, return_indices=indices),
        stock=lambda tape, x: tape.op_multi_out("MaxPool", [x], window, num_outputs=1 + indices),
    )


def unpool(shape: Shape, k: int, s: int, p: int = 0) -> Workload:
    rank = len(shape) - 2
    function = getattr(functional, f"max_unpool{rank}d")

    def stock(tape: ir.tape.Tape, x: ir.Value, indices: ir.Value) -> list[ir.Value]:
        zero = tape.op("Constant", [], {"value": ir.tensor([0], dtype=x.dtype)})
        zeros = tape.op("Expand", [zero, _integers(tape, [*shape[:2], math.prod(shape[2:])])])
        flat = [tape.op("Reshape", [v, _integers(tape, [0, 0, -1])]) for v in (indices, x)]
        # The result stays flat: a last Reshape would be a copy into the bound output.
        return [tape.op("ScatterElements", [zeros, *flat], {"axis": 2})]

    return Workload(
        f"unpool{rank}d k{k}s{s}" + f"p{p}" * (p > 0),
        shape,
        "IndexedUnpool",
        _window(rank, k, s, p) | {"output_size": list(shape[2:])},
        lambda x, indices: function(x, indices, k, s, p, shape[2:]),
        lambda x: ops.max_pool(x, k, s, p, return_indices=True),
        stock,
    )


def adaptive(shape: Shape, size: Shape, indices: bool = True) -> Workload:
    function = getattr(functional, f"adaptive_max_pool{len(size)}d")
    is_global = math.prod(size) == 1 and not indices
    return Workload(
        f"adaptive{len(size)}d ({', '.join(map(str, size))})" + " values" * (not indices),
        shape,
        "AdaptiveMaxPool",
        {"output_size": list(size), "return_indices": int(indices)},
        lambda x: function(x, size, indices),
        stock=(lambda tape, x: [tape.op("GlobalMaxPool", [x])]) if is_global else None,
    )


def average(shape: Shape, size: Shape) -> Workload:
    function = getattr(functional, f"adaptive_avg_pool{len(size)}d")
    return Workload(
        f"average{len(size)}d ({', '.join(map(str, size))})",
        shape,
        "AdaptiveAvgPool",
        {"output_size": list(size)},
        lambda x: function(x, size),
    )


def nearest(shape: Shape, factors: tuple[float, ...]) -> Workload:
    size = list(map(sampling.output_size, shape[2:], factors))
    mode = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return Workload(
        f"nearest{len(factors)}d ({', '.join(map(str, factors))})",
        shape,
        "NearestUpsample",
        {"output_size": size, **sampling.scale_attributes(factors)},
        lambda x: functional.interpolate(x, scale_factor=factors),
        stock=lambda tape, x: [
            tape.op("Resize", [x, None, None, _integers(tape, [*shape[:2], *size])], mode)
        ],
    )


def reflect(shape: Shape, p: int) -> Workload:
    rank = len(shape) - 2
    pads = [0, 0, *[p] * rank] * 2
    return Workload(
        f"reflect{rank}d p{p}",
        shape,
        "ReflectionPad",
        {"pads": [p] * 2 * rank},
        lambda x: functional.pad(x, [p] * 2 * rank, "reflect"),
        stock=lambda tape, x: [tape.op("Pad", [x, _integers(tape, pads)], {"mode": "reflect"})],
    )


def reflect_to_multiple(shape: Shape, multiple: int) -> Workload:
    ends = [-n % multiple for n in shape[2:]]
    pads = [*[0] * len(shape), 0, 0, *ends]
    return Workload(
        f"reflect{len(ends)}d to a multiple of {multiple}",
        shape,
        "PadToSize",
        {"output_size": [n + end for n, end in zip(shape[2:], ends, strict=True)]},
        lambda x: functional.pad(x, [pad for end in ends[::-1] for pad in (0, end)], "reflect"),
        stock=lambda tape, x: [tape.op("Pad", [x, _integers(tape, pads)], {"mode": "reflect"})],
    )


def gradient(forward: Workload) -> Workload:
    rank, given = len(forward.shape) - 2, forward.attributes
    attributes = {k: v for k, v in given.items() if k != "return_indices"}
    if forward.op != "ReflectionPad":
        attributes["output_size"] = list(forward.shape[2:])

    def pytorch(dy: Tensor, indices: Tensor | None = None) -> Tensor:
        # Only this tensor's shape and layout are used.
        last = dy.stride(1) == 1 and rank > 1
        layout = [torch.channels_last, torch.channels_last_3d][rank - 2] if last else None
        x = torch.empty(forward.shape, dtype=dy.dtype, device=dy.device, memory_format=layout)
        if forward.op == "IndexedMaxPool":
            window = given["kernel_shape"], given["strides"], given["pads"][:rank]
            function = getattr(aten, f"max_pool{rank}d_with_indices_backward")
            return function(dy, x, *window, given["dilations"], False, indices)
        if forward.op == "AdaptiveMaxPool":
            return getattr(aten, f"adaptive_max_pool{rank}d_backward")(dy, x, indices)
        if forward.op == "AdaptiveAvgPool":
            return getattr(aten, f"_adaptive_avg_pool{rank}d_backward")(dy, x)
        if forward.op == "NearestUpsample":
            return getattr(aten, f"upsample_nearest{rank}d_backward")(dy, dy.shape[2:], x.shape)
        return getattr(aten, f"reflection_pad{rank}d_backward")(dy, x, given["pads"])

    return Workload(
        f"{forward.name} grad",
        forward.shape,
        f"{forward.op}Grad",
        attributes,
        pytorch,
        lambda x: ops.run(forward.op, {"spatial_rank": rank, **given}, x),
    )
