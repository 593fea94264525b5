"""Times whole models: PyTorch's own export against `export` and `session`."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unpool import models
from unpool.bench.operators import Measurement, pytorch_calls
from unpool.bench.timing import Call, kernel_times, wall_times
from unpool.errors import import_optional
from unpool.ort import session as runtime
from unpool.pytorch.exporting import export


class _RoundTrip(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        y, indices = nn.functional.max_pool2d(x, 2, return_indices=True)
        return nn.functional.max_unpool2d(y, indices, (2, 2))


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

    def input(self) -> Tensor:
        shape = (self.batch, *NETWORKS[self.name][1])
        return torch.randn(shape, dtype=getattr(torch, self.dtype))


def export_both(model: nn.Module, x: Tensor, folder: Path) -> tuple[Path, Path]:
    """The stock file, and ours."""
    folder.mkdir()
    stock, ours = folder / "stock.onnx", folder / "unpool.onnx"
    export(model, (x,), stock, ops=[])
    export(model, (x,), ours)
    return stock, ours


def _resident_call(session: Any, x: Tensor, device: str) -> Call:
    """A run whose input and output stay on the device."""
    value = import_optional("onnxruntime", "cpu").OrtValue.ortvalue_from_numpy(x.numpy(), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input(session.get_inputs()[0].name, value)
    binding.bind_output(session.get_outputs()[0].name, device)
    return lambda: (session.run_with_iobinding(binding), value)


def session_calls(stock: Path, ours: Path, x: Tensor, device: str) -> dict[str, Call]:
    """Runs of both files; on CUDA the stock one in both layouts."""
    import_optional("onnxruntime", "cpu").set_default_logger_severity(
        3
    )  # each stock unpool logs a warning
    provider = runtime.PROVIDERS[device]
    sessions = {"unpool": runtime.session(ours, [provider])}
    layouts = {"onnxruntime": {}, "onnxruntime nhwc": {"prefer_nhwc": 1}}
    for name in list(layouts)[: 2 if device == "cuda" else 1]:
        sessions[name] = runtime.session(stock, [(provider, layouts[name])], optimize=False)
    return {name: _resident_call(session, x, device) for name, session in sessions.items()}


def _write(run: Run, folder: Path) -> tuple[Path, Path]:
    torch.manual_seed(0)
    x = run.input()
    return export_both(NETWORKS[run.name][0]().eval().to(x.dtype), x, folder / str(run))


def measure(runs: Sequence[Run], device: str, peers: Collection[str]) -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        workers = min(len(runs), len(os.sched_getaffinity(0)))
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            paths = list(pool.map(_write, runs, [Path(folder)] * len(runs)))
        for run, (stock, ours) in zip(runs, paths, strict=True):
            x = run.input()
            calls = session_calls(stock, ours, x, device)
            if NETWORKS[run.name][0] is _RoundTrip:  # two operators: timed as operators are
                calls |= pytorch_calls(_RoundTrip(), [x.to(device)], peers)
                times = kernel_times(calls, device)
            else:
                times = wall_times(calls)
            yield Measurement(run.name, "x".join(map(str, x.shape)), run.dtype, "", 0, times)
