"""Times the fused passes through ONNX Runtime, beside the memory floor and PyTorch."""

from collections.abc import Callable, Collection, Sequence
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
    second: tuple[str, tuple[int, ...]] | None = None  # another input's name and shape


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
        second=("residual", _MAPS),
    ),
    FusedWorkload(
        "instance norm, ReLU, reflect pad",
        _MAPS,
        {"activation": 1, **_PAD},
        lambda x: _reflected(functional.instance_norm(x).relu()),
        groups=64,
    ),
    FusedWorkload(
        "instance norm, residual, reflect pad",
        (8, 256, 64, 64),
        _PAD,
        lambda x, residual: _reflected(functional.instance_norm(x) + residual),
        groups=256,
        second=("residual", (8, 256, 64, 64)),
    ),
    FusedWorkload(
        "one-group norm, LeakyReLU, reflect pad",
        (1, 128, 512, 512),
        {"activation": 2, **_PAD},
        lambda x: _reflected(functional.leaky_relu(functional.group_norm(x, 1))),
        groups=1,
    ),
    FusedWorkload(
        "group norm, SiLU, causal replicate pad",
        (2, 128, 9, 128, 128),
        {"activation": 4, "pads": [2, 1, 1, 0, 1, 1], "mode": 1},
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
        second=("skip", (8, 64, 192, 640)),
    ),
    FusedWorkload(
        "bias, LeakyReLU, reflect pad, 1D",
        (8, 32, 102_400),
        {"activation": 2, "pads": [1, 1]},
        lambda x: _reflected(functional.leaky_relu(x + 1)),
    ),
]


def measure(
    workload: FusedWorkload, dtype: str, layout: str, device: str, peers: Collection[str]
) -> Measurement:
    """The floor counts x twice where there is a norm: its statistics must be read first."""
    last = layout == "channels_last"
    shapes = dict(filter(None, [("x", workload.shape), workload.second]))
    logical = [torch.randn(s, dtype=getattr(torch, dtype), device=device) for s in shapes.values()]

    def stored(tensor: Tensor) -> Tensor:
        return (tensor.movedim(1, -1) if last else tensor).contiguous()

    inputs, y = list(map(stored, logical)), stored(workload.pytorch(*logical))
    channels = workload.shape[1]
    common = {"spatial_rank": y.ndim - 2, "inner_axes": int(last), "channels": channels}

    def build(_: object, given: ir.Value, *values: ir.Value) -> Sequence[ir.Value]:
        operands = dict(zip(shapes, values, strict=True))
        if workload.groups:
            norm: dict[str, Any] = {"groups": workload.groups, "epsilon": [1e-5]}
            statistics = make_node(
                "NormCoefficients", {"x": values[0], "affine": given}, common | norm
            )
            given = statistics.outputs[0]
        operands["coefficients"] = given
        return make_node("FusedRemap", operands, common | workload.attributes).outputs

    calls = pytorch_calls(
        workload.pytorch, [t.movedim(-1, 1) if last else t for t in inputs], peers
    )
    calls["unpool"] = graph_call(build, [torch.rand(1, 3, channels, device=device), *inputs], [y])
    moved = sum(t.nbytes for t in (*inputs, y)) + inputs[0].nbytes * bool(workload.groups)
    shape = "x".join(map(str, workload.shape))
    return Measurement(workload.name, shape, dtype, layout, moved, kernel_times(calls, device))
