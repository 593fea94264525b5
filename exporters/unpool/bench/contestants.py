"""The ways to run a whole model that are timed against each other.

Each call returns when its work is done, and leaves its input and output on the device.
"""

import itertools
import logging
import timeit
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unpool.bench.timing import Call, waited_for
from unpool.errors import import_optional
from unpool.ort.providers import PROVIDERS
from unpool.ort.session import session

_WARM_UP_RUNS = _TRIAL_RUNS = 8
_ANY_TIME = nullcontext()

_logger = logging.getLogger(__name__)


def unpool_call(path: Path, x: Tensor, device: str) -> Call:
    """`unpool.session` with its default settings. The call returns the first output."""
    opened = session(path, [PROVIDERS[device]])
    # A PyTorch without CUDA leaves the input on the host, and the copies then count too.
    on_gpu = device == "cuda" and torch.cuda.is_available()
    feed = {opened.get_inputs()[0].name: x.cuda() if on_gpu else x.numpy()}
    call = waited_for(lambda: opened.run(None, feed)[0], "cuda" if on_gpu else "cpu")
    for _ in range(_WARM_UP_RUNS if device == "cuda" else 0):
        call()
    return call


def _bound_call(path: Path, x: Tensor, device: str, options: dict[str, Any]) -> Call:
    ort = import_optional("onnxruntime", "cpu")
    quiet = ort.SessionOptions()
    quiet.log_severity_level = 4  # Each stock unpool logs a warning.
    opened = ort.InferenceSession(path, quiet, [(PROVIDERS[device], options)], enable_fallback=0)
    value = ort.OrtValue.ortvalue_from_numpy(x.cpu().numpy(), device)
    binding = opened.io_binding()
    binding.bind_ortvalue_input(opened.get_inputs()[0].name, value)
    binding.bind_output(opened.get_outputs()[0].name, device)
    for _ in range(3 if device == "cuda" else 0):
        opened.run_with_iobinding(binding)
    return lambda: (opened.run_with_iobinding(binding), value)


def _stock_calls(path: Path, x: Tensor) -> Iterator[Call]:
    for nhwc, search in itertools.product((0, 1), ("EXHAUSTIVE", "HEURISTIC")):
        options = {
            "prefer_nhwc": nhwc,
            "cudnn_conv_algo_search": search,
            "cudnn_conv1d_pad_to_nc1d": 1,
            "arena_extend_strategy": "kSameAsRequested",  # Many sessions share the GPU.
        }
        # A model with nodes on the CPU can have no CUDA graph, and the heuristic search finds no
        # algorithm for some convolutions.
        for graph in 1, 0:
            with suppress(Exception):
                yield _bound_call(path, x, "cuda", options | {"enable_cuda_graph": graph})
                break
        else:
            _logger.warning("the stock file does not run with %s", options)


def stock_call(
    path: Path, x: Tensor, device: str, turn: AbstractContextManager[object] = _ANY_TIME
) -> Call | None:
    """Plain ONNX Runtime with I/O binding and its fastest settings, or None if it cannot run.

    Each setting is timed inside `turn`. Only the best so far is kept, to save the GPU's memory.
    """
    if device == "cpu":
        return _bound_call(path, x, device, {})

    def least_time(call: Call) -> float:
        with turn:
            return min(timeit.repeat(call, number=1, repeat=_TRIAL_RUNS))

    return min(_stock_calls(path, x), key=least_time, default=None)


def compiled_call(model: nn.Module, x: Tensor) -> Call:
    """torch.compile with frozen weights, channels last, cuDNN's benchmark and a CUDA graph."""
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim):
        model, x = model.to(memory_format=layout), x.contiguous(memory_format=layout)
    compiled = torch.compile(model, dynamic=False, options={"freezing": True})
    if not x.is_cuda:
        compiled(x)
        return lambda: compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
    return waited_for(lambda: (graph.replay(), x, y, compiled), "cuda")  # type: ignore[func-returns-value]
