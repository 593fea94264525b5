"""Times whole models: `export` and `session` against PyTorch's own export and torch.compile."""

import copy
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unpool import models
from unpool.bench import engines, timing
from unpool.bench.contestants import compiled_call, stock_call, unpool_call
from unpool.bench.timing import Call
from unpool.pytorch.accelerating import accelerate
from unpool.pytorch.exporting import export

_PREPARATION_SECONDS = 1800

_logger = logging.getLogger(__name__)

NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "CycleGAN generator": (models.CycleGANGenerator, (3, 256, 256)),
    "ENet, original": (models.OriginalENet, (3, 512, 1024)),
    "MelGAN generator": (models.MelGANGenerator, (80, 400)),
    "3D U-Net": (models.UNet3D, (1, 48, 96, 96)),
    "video VAE decoder": (models.VideoVAEDecoder, (16, 2, 24, 24)),
    "Monodepth2": (models.DepthNet, (3, 192, 640)),
    "SegNet": (models.SegNet, (3, 360, 480)),
    "ENet, 3x3 pools": (models.ENet, (3, 512, 1024)),
    "AdaIN decoder": (models.StyleDecoder, (512, 64, 64)),
    "3D decoder": (models.VideoDecoder, (16, 4, 32, 32)),
}


class Setting(NamedTuple):
    """How a model is exported and run. With `dynamic`, its spatial sizes are left open."""

    batch: int
    dtype: str
    dynamic: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}, batch {self.batch}" + ", dynamic sizes" * self.dynamic


class Run(NamedTuple):
    """One model in one setting. `make` must be picklable."""

    name: str
    make: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    setting: Setting


@dataclass
class ModelTimes:
    """What was measured of a `Run`. Times are in microseconds, by contestant."""

    name: str
    shape: str
    setting: str
    times: dict[str, float]
    # The GPU's time in kernels other than convolutions.
    outside_convolutions: dict[str, float] = field(default_factory=dict)
    # The root mean square of unpool's error over that of PyTorch's, both against float32.
    error_ratio: float | None = None
    start_up: float = 0  # The seconds that unpool takes to open the file and make its first runs.


def export_both(
    model: nn.Module, x: Tensor, folder: Path, dynamic: bool = False
) -> tuple[Path, Path]:
    """Write PyTorch's own export and ours into a folder, and return their paths."""
    stock, ours = folder / "stock.onnx", folder / "unpool.onnx"
    shapes = [dict.fromkeys(range(2, x.ndim), torch.export.Dim.DYNAMIC)] if dynamic else None
    export(model, (x,), stock, ops=[], dynamic_shapes=shapes)
    export(model, (x,), ours, dynamic_shapes=shapes)
    return stock, ours


def _error_ratio(model: nn.Module, x: Tensor, ours: Tensor) -> float:
    # Where overlapping pools send two values to one place, PyTorch on a GPU keeps either of them.
    # `accelerate` keeps the last, as PyTorch on the CPU does, and changes no rounding.
    reference = accelerate(copy.deepcopy(model))
    theirs = reference(x)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = reference.float()(x.float())
    return float((ours - exact).norm() / (theirs - exact).norm())


@torch.no_grad()
def _measure(run: Run, device: str, peers: Collection[str], ready: Any, turn: Any) -> ModelTimes:
    """Prepare beside the other workers, wait for them, and then time alone."""
    dtype, calls = getattr(torch, run.setting.dtype), dict[str, Call]()
    result = ModelTimes(run.name, "x".join(map(str, run.sample_shape)), str(run.setting), {})
    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNPOOL_CACHE_DIR"] = folder  # The start-up is that of a model's first use.
        try:
            torch.manual_seed(0)
            model = run.make().eval().to(dtype)
            x = torch.randn(run.setting.batch, *run.sample_shape, dtype=dtype)
            stock, ours = export_both(model, x, Path(folder), run.setting.dynamic)
            model, x = model.to(device), x.to(device)
            start = time.perf_counter()
            calls["unpool"] = unpool_call(ours, x, device)
            result.start_up = time.perf_counter() - start
            if dtype != torch.float32:
                result.error_ratio = _error_ratio(model, x, torch.as_tensor(calls["unpool"]()))
            torch.cuda.empty_cache()
            if device == "cuda":  # Else cuDNN's benchmark can take the other workers' memory.
                torch.cuda.set_per_process_memory_fraction(1 / ready.parties)
            if "onnxruntime" in peers and (call := stock_call(stock, x, device, turn)):
                calls["onnxruntime"] = call
            if "torch.compile" in peers and not run.setting.dynamic:
                calls["torch.compile"] = compiled_call(model, x)
            if "pytorch" in peers:
                calls["pytorch"] = timing.waited_for(lambda: model(x), device)
            torch.cuda.empty_cache()
        finally:
            ready.wait(_PREPARATION_SECONDS)
        with turn:
            result.times = timing.wall_times(calls)
            if device == "cuda":
                profiled = [name for name in ("unpool", "torch.compile") if name in calls]
                result.outside_convolutions = {
                    n: timing.outside_convolutions(calls[n]) for n in profiled
                }
            if device == "cuda" and not run.setting.dynamic and not engines.unavailable_reason():
                result.times |= engines.engine_times(ours, x)
    return result


def measure(
    runs: Sequence[Run], device: str, peers: Collection[str], jobs: int
) -> Iterator[ModelTimes]:
    """Prepare up to `jobs` runs at once, each in a process of its own, and time them one by one."""
    context, jobs = multiprocessing.get_context("spawn"), min(jobs, len(os.sched_getaffinity(0)))
    for first in range(0, len(runs), jobs):
        batch = runs[first : first + jobs]
        with context.Manager() as manager, ProcessPoolExecutor(len(batch), context) as pool:
            shared = manager.Barrier(len(batch)), manager.Lock()
            futures = [pool.submit(_measure, run, device, peers, *shared) for run in batch]
            for run, future in zip(batch, futures, strict=True):
                if error := future.exception():  # One model must not cost the others' results.
                    _logger.warning("%s (%s) is not timed: %s", run.name, run.setting, error)
                else:
                    yield future.result()
