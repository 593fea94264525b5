"""Times the fused passes through ONNX Runtime, beside the memory floor and PyTorch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from unpool.bench.operators import Measurement, graph_call, pytorch_calls
from unpool.bench.timing import kernel_times
from unpool.graph.nodes import make_node


class FusedWorkload(NamedTuple):
    """The work between two convolutions, as `FusedRemap` and in PyTorch."""

    name: str
    shape: tuple[int, ...]  # of x, channels first
    attributes: dict[str, Any]
    pytorch: Callable[..., Tensor]
    groups: int = 0  # of the norm, if there is one
    others: Mapping[str, tuple[int, ...]] = {}  # the shapes of more inputs, by name


def _reflected(x: Tensor) -> Tensor:
    return functional.pad(x, [1] * 2 * (x.ndim - 2), "reflect")


_MAPS = (8, 64, 256, 256)
_PAD = {"pads": [1, 1, 1, 1]}
WORKLOADS = [
    FusedWorkload("bias, ReLU", _MAPS, {"activation": 1}, lambda x: (x + 1).relu()),
    FusedWorkload(
        "bias, residual, PReLU",
        _MAPS,
        {"activation": 2},
        lambda x, residual: functional.leaky_relu(x + 1 + residual),
        others={"residual": _MAPS},
    ),
    FusedWorkload(
        "instance norm, ReLU, reflect pad",
        _MAPS,
        {"post_activation": 1, **_PAD},
        lambda x: _reflected(functional.instance_norm(x).relu()),
        groups=64,
    ),
    FusedWorkload(
        "instance norm, residual, reflect pad",
        (8, 256, 64, 64),
        _PAD,
        lambda x, residual: _reflected(functional.instance_norm(x) + residual),
        groups=256,
        others={"post_residual": (8, 256, 64, 64)},
    ),
    FusedWorkload(
        "one-group norm, LeakyReLU, reflect pad",
        (1, 128, 512, 512),
        {"post_activation": 2, **_PAD},
        lambda x: _reflected(functional.leaky_relu(functional.group_norm(x, 1))),
        groups=1,
    ),
    FusedWorkload(
        "group norm, SiLU, causal replicate pad",
        (2, 128, 9, 128, 128),
        {"post_activation": 4, "pads": [2, 1, 1, 0, 1, 1], "mode": 1},
        lambda x: functional.pad(
            functional.silu(functional.group_norm(x, 32)), (1, 1, 1, 1, 2, 0), "replicate"
        ),
        groups=32,
    ),
    FusedWorkload(
        "bias, ELU, nearest, concat, reflect pad",
        (8, 32, 96, 320),
        {"activation": 3, "resample": 1, "scales": [2, 2], "skip_channels": 64, **_PAD},
        lambda x, skip: _reflected(
            torch.cat([functional.interpolate(functional.elu(x + 1), scale_factor=2), skip], 1)
        ),
        others={"skip": (8, 64, 192, 640)},
    ),
    FusedWorkload(
        "bias, LeakyReLU, reflect pad, 1D",
        (8, 32, 102_400),
        {"activation": 2, "pads": [1, 1]},
        lambda x: _reflected(functional.leaky_relu(x + 1)),
    ),
    FusedWorkload(
        "bias, ReLU, bilinear, concat",
        (8, 64, 128, 128),
        {"activation": 1, "resample": 3, "scales": [2, 2], "skip_channels": 64},
        lambda x, skip: torch.cat(
            [functional.interpolate((x + 1).relu(), scale_factor=2, mode="bilinear"), skip], 1
        ),
        others={"skip": _MAPS},
    ),
    FusedWorkload(
        "bias, LeakyReLU, concat of five",
        (8, 64, 128, 128),
        {"activation": 2, "skip_channels": 32, "extra_channels": [32] * 3},
        lambda x, *others: torch.cat([functional.leaky_relu(x + 1), *others], 1),
        others=dict.fromkeys(["skip", "extra1", "extra2", "extra3"], (8, 32, 128, 128)),
    ),
]


def measure(
    workload: FusedWorkload, dtype: str, layout: str, device: str, peers: Collection[str]
) -> Measurement:
    """The floor counts x twice where there is a norm: in general it must be read twice."""
    last = layout == "channels_last"
    shapes = {"x": workload.shape, **workload.others}
    logical = [torch.randn(s, dtype=getattr(torch, dtype), device=device) for s in shapes.values()]

    def stored(tensor: Tensor) -> Tensor:
        return (tensor.movedim(1, -1) if last else tensor).contiguous()

    inputs, y = list(map(stored, logical)), stored(workload.pytorch(*logical))
    channels = workload.shape[1]
    common = {"spatial_rank": y.ndim - 2, "inner_axes": int(last), "channels": channels}
    norm: dict[str, Any] = {"groups": workload.groups, "epsilon": [1e-5]} if workload.groups else {}

    def build(_: object, given: ir.Value, *values: ir.Value) -> Sequence[ir.Value]:
        operands = dict(zip(shapes, values, strict=True))
        operands["post_coefficients" if workload.groups else "coefficients"] = given
        return make_node("FusedRemap", operands, common | workload.attributes | norm).outputs

    calls = pytorch_calls(
        workload.pytorch, [t.movedim(-1, 1) if last else t for t in inputs], peers
    )
    calls["unpool"] = graph_call(build, [torch.rand(1, 3, channels, device=device), *inputs], [y])
    moved = sum(t.nbytes for t in (*inputs, y)) + inputs[0].nbytes * bool(workload.groups)
    shape = "x".join(map(str, workload.shape))
    return Measurement(workload.name, shape, dtype, layout, moved, kernel_times(calls, device))
