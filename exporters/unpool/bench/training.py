"""Training with `unpool.accelerate` beside plain PyTorch. All times are in microseconds."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unpool import ops
from unpool.bench import timing
from unpool.bench.networks import NETWORKS
from unpool.bench.operators import Measurement
from unpool.bench.workloads import Shape
from unpool.pytorch.accelerating import accelerate

Function = Callable[[Tensor], Tensor]

PEERS = ["pytorch"]
HOST_PEERS = ["accelerated", "pytorch"]
STEP_BATCHES = {"SegNet": 8, "CycleGAN generator": 8, "3D U-Net": 2}
_HOST_CALLS, _HOST_TURNS, _STEP_TURNS = 40, 15, 3


def _pool_and_unpool(x: Tensor) -> Tensor:
    y, indices = functional.max_pool2d(x, 3, 2, 1, return_indices=True)
    return functional.max_unpool2d(y, indices, (3, 3), (2, 2), (1, 1), x.shape)


def _pool_and_unpool_in_ops(x: Tensor) -> Tensor:
    y, indices = ops.max_pool(x, 3, 2, 1, return_indices=True)
    return ops.max_unpool(y, indices, 3, 2, 1, x.shape, wait=False)


class Row(NamedTuple):
    """A call in PyTorch and in `unpool.ops`, and the shape of its input on the GPU."""

    name: str
    function: Function
    in_ops: Function
    shape: Shape


def _pad_row(pad: int, mode: str, shape: Shape) -> Row:
    pads = (pad, pad) * (len(shape) - 2)
    name = f"{mode} {len(shape) - 2}D, {pad}"
    return Row(
        name, lambda x: functional.pad(x, pads, mode), lambda x: ops.pad(x, pads, mode), shape
    )


def _pool_row(
    name: str, theirs: Callable[..., Tensor], ours: Callable[..., Any], size: int, shape: Shape
) -> Row:
    return Row(f"{name} {size}", lambda x: theirs(x, size), lambda x: ours(x, size), shape)


_IMAGES, _VOLUMES = (8, 64, 256, 256), (2, 32, 32, 96, 96)
ROWS = [
    _pad_row(3, "reflect", (16, 64, 16384)),
    _pad_row(1, "reflect", _IMAGES),
    _pad_row(1, "reflect", _VOLUMES),
    _pad_row(1, "replicate", _VOLUMES),
    _pool_row("max pool 3D,", functional.max_pool3d, ops.max_pool, 2, _VOLUMES),
    Row("pool k3 s2, then unpool", _pool_and_unpool, _pool_and_unpool_in_ops, _IMAGES),
    _pool_row(
        "adaptive max 2D to", functional.adaptive_max_pool2d, ops.adaptive_max_pool, 7, _IMAGES
    ),
    _pool_row(
        "adaptive max 3D to", functional.adaptive_max_pool3d, ops.adaptive_max_pool, 5, _VOLUMES
    ),
    _pool_row(
        "adaptive average 2D to", functional.adaptive_avg_pool2d, ops.adaptive_avg_pool, 6, _IMAGES
    ),
    Row(
        "nearest 3D, x2",
        lambda x: functional.interpolate(x, scale_factor=2),
        lambda x: ops.nearest_upsample(x, scale_factor=2),
        (2, 32, 16, 48, 48),
    ),
]


def _describe(name: str, x: Tensor, moved: int, times: dict[str, float]) -> Measurement:
    shape, dtype = "x".join(map(str, x.shape)), str(x.dtype).removeprefix("torch.")
    return Measurement(name, shape, dtype, "channels_first", moved, times)


def _input(shape: Shape, device: str) -> Tensor:
    """The GPU takes float16. The CPU takes float32, and only one sample."""
    if device == "cuda":
        return torch.randn(shape, dtype=torch.float16, device=device, requires_grad=True)
    return torch.randn((1, *shape[1:]), requires_grad=True)


def _in_turns(measure: Callable[[], dict[str, float]], turns: int) -> dict[str, float]:
    """The peers take turns, so that a change in the host's speed falls on both."""
    results = [measure() for _ in range(turns)]
    return {peer: statistics.median(each[peer] for each in results) for peer in results[0]}


def measure_call(row: Row, device: str) -> Measurement:
    """Time the kernels of one call's forward and backward pass together."""
    x = _input(row.shape, device)
    dy = torch.randn_like(row.function(x))

    def both_passes(function: Function) -> timing.Call:
        return lambda: torch.autograd.grad(function(x), x, dy)

    calls = {"unpool": both_passes(accelerate(row.function)), "pytorch": both_passes(row.function)}
    return _describe(row.name, x, 2 * (x.nbytes + dy.nbytes), timing.kernel_times(calls, device))


def measure_host_time(row: Row, device: str) -> Measurement:
    """Time how long one forward call keeps the CPU, on an input too small to keep the GPU busy.

    "unpool" is the function of `unpool.ops`, and "accelerated" is PyTorch's under `accelerate`.
    """
    x = _input((2, 4, *[8] * (len(row.shape) - 2)), device)

    def median_time(function: Function) -> float:
        samples = []
        for _ in range(_HOST_CALLS):
            start = time.perf_counter()
            function(x)
            samples.append(time.perf_counter() - start)
        return statistics.median(samples) * 1e6

    def measure() -> dict[str, float]:
        return {
            "unpool": median_time(row.in_ops),
            "accelerated": accelerate(median_time)(row.function),
            "pytorch": median_time(row.function),
        }

    times = _in_turns(measure, _HOST_TURNS)
    return _describe(f"{row.name}, host", x, 0, times)


def training_step(model: nn.Module, x: Tensor) -> timing.Call:
    """Return one step of SGD on `model`, in mixed precision on the GPU. It waits for the GPU."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def measure_step(name: str, device: str) -> Measurement:
    """Time a training step of one of `STEP_BATCHES`, from the host's point of view."""
    make, sample = NETWORKS[name]
    model = make().to(device).train()
    x = torch.randn(STEP_BATCHES[name] if device == "cuda" else 1, *sample, device=device)
    models = {"unpool": accelerate(copy.deepcopy(model)), "pytorch": model}
    steps = {peer: training_step(each, x) for peer, each in models.items()}
    return _describe(name, x, 0, _in_turns(lambda: timing.wall_times(steps), _STEP_TURNS))
