"""Times whole models: PyTorch's own export against `export` and `session`."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unpool import models, runtime
from unpool.bench.operators import Measurement, pytorch_calls
from unpool.bench.timing import Call, bound, kernel_times, wall_times
from unpool.pytorch import export


class _RoundTrip(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        y, indices = nn.functional.max_pool2d(x, 2, return_indices=True)
        return nn.functional.max_unpool2d(y, indices, 2)


NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "SegNet": (models.SegNet, (3, 360, 480)),
    "ENet": (models.ENet, (3, 512, 1024)),
    "AdaIN decoder": (models.StyleDecoder, (512, 64, 64)),
    "3D decoder": (models.VideoDecoder, (16, 4, 32, 32)),
    "pool then unpool": (_RoundTrip, (64, 360, 480)),
}


class Run(NamedTuple):
    name: str
    batch: int
    dtype: str

    def input(self, device: str) -> Tensor:
        shape = (self.batch, *NETWORKS[self.name][1])
        return torch.randn(shape, dtype=getattr(torch, self.dtype), device=device)


def export_both(model: nn.Module, x: Tensor, folder: Path) -> tuple[Path, Path]:
    """The stock file, and ours."""
    folder.mkdir()
    stock, ours = folder / "stock.onnx", folder / "unpool.onnx"
    export(model, (x,), stock, ops=[])
    export(model, (x,), ours)
    return stock, ours


def session_calls(stock: Path, ours: Path, x: Tensor) -> dict[str, Call]:
    """Runs of both files; on CUDA the stock one in both layouts."""
    provider = runtime.PROVIDERS[x.device.type]
    sessions = {"unpool": runtime.session(ours, [provider])}
    layouts = {"onnxruntime": {}, "onnxruntime nhwc": {"prefer_nhwc": 1}}
    for name in list(layouts)[: 1 + x.is_cuda]:
        sessions[name] = runtime.session(stock, [(provider, layouts[name])], optimize=False)
    y = x.new_empty(sessions["unpool"].get_outputs()[0].shape)
    return {name: bound(session, [x], [y]) for name, session in sessions.items()}


def _write(run: Run, folder: Path) -> tuple[Path, Path]:
    torch.manual_seed(0)
    x = run.input("cpu")
    return export_both(NETWORKS[run.name][0]().eval().to(x.dtype), x, folder / str(run))


def measure(runs: Sequence[Run], device: str, peers: Collection[str]) -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        workers = min(len(runs), len(os.sched_getaffinity(0)))
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            paths = list(pool.map(_write, runs, [Path(folder)] * len(runs)))
        for run, (stock, ours) in zip(runs, paths, strict=True):
            x = run.input(device)
            calls = session_calls(stock, ours, x)
            if NETWORKS[run.name][0] is _RoundTrip:  # two operators: timed as operators are
                times = kernel_times(calls | pytorch_calls(_RoundTrip(), [x], peers), device)
            else:
                times = wall_times(calls)
            yield Measurement(run.name, "x".join(map(str, x.shape)), run.dtype, "", 0, times)
