"""Clocks. All times are in microseconds."""

import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

Call = Callable[[], object]

_REPEATS = 7
_FLUSH_BYTES = 256 << 20
_MARK = "bitwise_not"
_CONVOLUTION = re.compile(
    r"gemm|fprop|dgrad|nvjet|winograd|convolve|conv\dd|cutlass|cudnn_generated", re.IGNORECASE
)


class Kernel(NamedTuple):
    """One kernel or copy on the GPU."""

    name: str
    time: float


def _profiler() -> torch.profiler.profile:
    return torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    )


def _kernels(profile: Any) -> list[Kernel]:
    """A kernel that starts early, to wait for the one before it, is charged from that one's end."""
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels, end = [], 0.0
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, end = max(event.time_range.start, end), max(event.time_range.end, end)
        kernels.append(Kernel(event.name, end - start))
    return kernels


def profile_kernels(call: Call) -> list[Kernel]:
    """Return the kernels of one call, in order, from CUPTI."""
    with _profiler() as profile:
        call()
        torch.cuda.synchronize()
    return _kernels(profile)


def outside_convolutions(call: Call) -> float:
    """Return the time of a call's kernels other than those that multiply for a convolution."""
    kernels = profile_kernels(call)
    return sum(
        k.time for k in kernels if k.name.startswith("triton") or not _CONVOLUTION.search(k.name)
    )


def waited_for(call: Call, device: str) -> Call:
    """Return a call that also waits for the GPU."""
    return (lambda: (call(), torch.cuda.synchronize())[0]) if device == "cuda" else call  # type: ignore[func-returns-value]


def device_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """Median time that the GPU spends in each call's kernels, from CUPTI, with a cold L2 cache."""
    flush = torch.empty(_FLUSH_BYTES // 4, device="cuda")
    mark = torch.empty(1, dtype=torch.int32, device="cuda")
    for call in calls.values():
        call()
    torch.cuda.synchronize()
    with _profiler() as profile:
        for call in calls.values():
            for _ in range(_REPEATS):
                flush.sum()
                mark.bitwise_not_()
                torch.cuda.synchronize()
                call()
                torch.cuda.synchronize()
                mark.bitwise_not_()
        torch.cuda.synchronize()
    stretches: list[list[Kernel]] = [[]]
    for kernel in _kernels(profile):
        stretches.append([]) if _MARK in kernel.name else stretches[-1].append(kernel)
    timed = [sum(kernel.time for kernel in stretch) for stretch in stretches[1::2]]
    if len(timed) != len(calls) * _REPEATS:
        raise RuntimeError("the profiler lost some of the GPU's events")
    return {
        name: statistics.median(timed[i * _REPEATS : (i + 1) * _REPEATS])
        for i, name in enumerate(calls)
    }


def wall_times(calls: Mapping[str, Call], seconds: float = 0.2) -> dict[str, float]:
    """Median wall time of calls that return when their work is done."""
    times = {}
    for name, call in calls.items():
        call()
        call()
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while len(samples) < _REPEATS or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
        times[name] = statistics.median(samples) * 1e6
    return times


def kernel_times(calls: Mapping[str, Call], device: str) -> dict[str, float]:
    return device_times(calls) if device == "cuda" else wall_times(calls)


def copy_rate(device: str) -> float:
    """Bytes read plus written per microsecond, by a copy too large for the caches."""
    source = torch.rand(1 << (28 if device == "cuda" else 26), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / kernel_times({"copy": lambda: target.copy_(source)}, device)["copy"]


def onnx_type(tensor: torch.Tensor) -> ir.DataType:
    return ir.tensor(torch.empty(0, dtype=tensor.dtype)).dtype


def bound(session: Any, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Call:
    """A run of the session on these very tensors, so that nothing is copied or allocated."""
    binding = session.io_binding()
    for bind, ports, tensors in (
        (binding.bind_input, session.get_inputs(), inputs),
        (binding.bind_output, session.get_outputs(), outputs),
    ):
        for port, t in zip(ports, tensors, strict=True):
            bind(port.name, t.device.type, 0, int(onnx_type(t)), tuple(t.shape), t.data_ptr())

    def run() -> object:
        session.run_with_iobinding(binding)
        return inputs, outputs  # which this keeps alive

    return run
