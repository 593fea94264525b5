"""What a server does to the library: threads, streams, CUDA graphs, and running for a long time."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from backends import (
    CUDA,
    DEVICES,
    PROVIDERS,
    model_of,
    open_session,
    run_ops,
    run_session,
    single_node_model,
    to_numpy,
    to_torch,
)
from case import assert_same
from cases import UNFUSED_OPS, small_case
from unpool import ops

THREADS = 8


def _variants(op, count):
    """Cases of one shape with different data, each large enough to be spread over threads."""
    return [replace(small_case(op), shape=(2, 8, 64, 96), seed=seed) for seed in range(count)]


def _open(case, provider, options=None):
    return open_session(single_node_model(case.op, case.attributes, case.inputs), provider, options)


def _hammer(cases, make_run):
    """Each case on a thread of its own, all at once."""
    prepared = [(case, case.inputs, case.expected) for case in cases]

    def work(job):
        case, inputs, expected = job
        run = make_run(case)
        for _ in range(10):
            assert_same(case.op, run(inputs), expected)

    with ThreadPoolExecutor(len(cases)) as threads:
        list(threads.map(work, prepared))


@pytest.mark.parametrize("op", ["IndexedMaxPool", "IndexedUnpool", "IndexedUnpoolGrad"])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_threads_share_a_session(provider, op):
    cases = _variants(op, THREADS)
    session = _open(cases[0], provider)
    _hammer(cases, lambda _: lambda inputs: run_session(session, inputs))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_sessions_open_and_run_side_by_side(provider):
    def make_run(case):
        session = _open(case, provider)
        return lambda inputs: run_session(session, inputs)

    _hammer([_variants(op, 1)[0] for op in UNFUSED_OPS[::2]], make_run)


@pytest.mark.gpu
def test_streams_run_side_by_side():
    def make_run(case):
        stream = torch.cuda.Stream()

        def run(inputs):
            with torch.cuda.stream(stream):
                return run_ops(case.op, case.attributes, inputs, "cuda")

        return run

    _hammer([_variants(op, 1)[0] for op in UNFUSED_OPS], make_run)


@pytest.mark.gpu
@pytest.mark.parametrize("op", UNFUSED_OPS)
def test_onnxruntime_replays_a_cuda_graph(op):
    cases = _variants(op, 4)
    session = _open(cases[0], CUDA, {"enable_cuda_graph": "1"})
    binding = session.io_binding()
    inputs, outputs = (
        [onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros_like(a), "cuda", 0) for a in arrays]
        for arrays in (cases[0].inputs, cases[0].expected)
    )
    for port, value in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_ortvalue_input(port.name, value)
    for port, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(port.name, value)
    for case in cases:
        for value, array in zip(inputs, case.inputs, strict=True):
            value.update_inplace(array)
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        assert_same(op, [value.numpy() for value in outputs], case.expected)


@pytest.mark.gpu
@pytest.mark.parametrize("op", UNFUSED_OPS)
def test_torch_captures_a_cuda_graph(op):
    first, *others = _variants(op, 3)
    inputs = [to_torch(array, "cuda") for array in first.inputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = ops.run(op, first.attributes, *inputs)
    for case in others:
        for tensor, array in zip(inputs, case.inputs, strict=True):
            tensor.copy_(to_torch(array))
        graph.replay()
        assert_same(op, [to_numpy(tensor) for tensor in outputs], case.expected)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _bytes_in_use(on_gpu):
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    counts = mallinfo().counts
    host = counts[4] + counts[7]  # hblkhd and uordblks
    return host, -torch.cuda.mem_get_info()[0] if on_gpu else 0


def _growth(action, times, on_gpu, rounds=5):
    """Host and device bytes. A leak grows in every round; caches and other processes do not."""
    used = [_bytes_in_use(on_gpu)]
    for _ in range(rounds):
        for _ in range(times // rounds):
            action()
        used.append(_bytes_in_use(on_gpu))
    return np.diff(used, axis=0).min(axis=0)


def _assert_no_growth(action, times, on_gpu, allowance=0):
    host, device = _growth(action, times, on_gpu)
    assert host < 8192 + allowance
    assert device <= 0


@pytest.mark.parametrize("op", ["IndexedMaxPool", "IndexedUnpoolGrad"])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_runs_of_a_session_hold_no_memory(provider, op):
    case = small_case(op)
    # Scratch that is not returned to the provider's arena soon meets this limit.
    limit = {"gpu_mem_limit": str(4 << 20)} if provider == CUDA else None
    session, inputs = _open(case, provider, limit), case.inputs
    _assert_no_growth(lambda: run_session(session, inputs), 10_000, provider == CUDA)


@pytest.mark.parametrize("device", DEVICES)
def test_direct_runs_hold_no_memory(device):
    case = small_case("IndexedUnpool")
    attributes, inputs = case.attributes, [to_torch(array, device) for array in case.inputs]
    _assert_no_growth(lambda: ops.run(case.op, attributes, *inputs), 10_000, device == "cuda")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_loads_hold_no_memory(provider):
    case = small_case("IndexedUnpool")
    inputs = case.inputs
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape([1]))
    relu = ir.node("Relu", [x])
    stock = ir.to_proto(model_of([x], relu.outputs, [relu])).SerializeToString()
    feed, on_gpu = {"x": np.ones(1, np.float32)}, provider == CUDA

    def without_unpool():
        onnxruntime.InferenceSession(stock, providers=[provider]).run(None, feed)

    # The CUDA provider itself keeps about 160 kB of host memory from every session.
    own = 1.02 * _growth(without_unpool, 100, on_gpu)[0] * 2 if on_gpu else 0
    _assert_no_growth(lambda: run_session(_open(case, provider), inputs), 200, on_gpu, own)
