"""A bad index on the GPU belongs to the run that met it."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from case import Case
from cases import pool, size
from unpool import UnpoolError, native
from unpool.native import arrays, faults, libraries

pytestmark = pytest.mark.gpu
# One for each way through the kernels that read indices.
CASES = [
    Case("IndexedUnpool", (1, 2, 8, 8), pool(2, 2)),
    Case("IndexedUnpool", (2, 16, 128, 160), pool(2, 2), "f16"),
    Case("IndexedUnpool", (2, 3, 121, 163), pool(2, 3, 2, 1), "i32"),
    Case("IndexedUnpool", (1, 3, 128, 160), pool(2, 2), "f64", window_attributes=False),
    Case("IndexedUnpoolGrad", (2, 3, 9, 11), pool(2, 2)),
    Case("IndexedMaxPoolGrad", (2, 16, 32, 64), pool(2, 3, 2, 1), "f16"),
    Case("AdaptiveMaxPoolGrad", (2, 3, 9, 11), size(4, 5)),
    Case("CompactUnpool", (2, 8, 32, 64), pool(2, 2)),
]


class Run:
    """A case on the GPU at fixed addresses, as a CUDA graph needs. `launch` does not wait."""

    def __init__(self, case):
        self.node, (self.expected,) = native.Node(case.op, case.attributes), case.expected
        self.tensors = [torch.tensor(a, device="cuda") for a in (*case.inputs, self.expected)]
        self.good = self.tensors[1].clone()
        self.described = [
            native.Tensor.of(t.data_ptr(), arrays.dtype_number(t.dtype), t.shape)
            for t in self.tensors
        ]
        scratch = self.node.workspace_size(self.described[:2], self.described[2:])
        self.workspace = torch.empty(scratch + 1, dtype=torch.uint8, device="cuda")

    def use_indices(self, good):
        self.tensors[1].copy_(self.good)
        if not good:
            self.tensors[1].view(-1)[self.good.numel() // 2] = -1

    def launch(self):
        stream = torch.cuda.current_stream().cuda_stream
        context = native.Context(cuda=1, stream=stream, workspace=self.workspace.data_ptr())
        self.node.run(self.described[:2], self.described[2:], context)

    def captured(self):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.launch()
        return graph

    def is_right(self):
        return np.array_equal(self.tensors[2].cpu().numpy(), self.expected)

    def is_invalid(self):
        y = self.tensors[2]
        return bool((y.isnan() if y.is_floating_point() else y == 0).all())


@pytest.fixture(autouse=True)
def _no_fault_is_left():
    yield
    torch.cuda.synchronize()
    libraries.load("kernels").unpool_take_fault(True)


def watch(**options):
    return faults.Watch([libraries.load("kernels")], **options)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_a_host_that_does_not_ask_gets_an_invalid_output_and_no_later_failure(case, graph):
    run = Run(case)
    launch = run.captured().replay if graph else run.launch
    for good in True, False, False, True:
        run.use_indices(good)
        launch()
        assert run.is_right() if good else run.is_invalid()
    with pytest.raises(UnpoolError, match=f"{case.op}: .*out of range"):
        libraries.raise_fault("kernels")


def test_bad_runs_do_not_spoil_good_ones_on_other_streams():
    def client(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            run, verdicts = Run(CASES[1]), []
            for turn in range(50):
                run.use_indices(good := (turn + number) % 2)
                run.launch()
                verdicts.append(run.is_right() if good else run.is_invalid())
            return all(verdicts)

    with ThreadPoolExecutor(8) as clients:
        assert all(clients.map(client, range(8)))


def test_a_watch_sees_its_own_runs_and_no_others():
    run, other = Run(CASES[0]), Run(CASES[0])
    other.use_indices(good=False)
    other.launch()
    with watch():
        run.launch()
        assert run.is_right()
    with pytest.raises(UnpoolError):
        libraries.raise_fault("kernels")

    with pytest.raises(UnpoolError, match="out of range"), watch():
        other.launch()
        torch.cuda.synchronize()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(libraries.raise_fault, "kernels", any_thread=True).exception()
    libraries.raise_fault("kernels")


def test_a_graph_reports_to_its_watch_from_any_thread():
    run, own = Run(CASES[1]), watch(replays_graphs=True)
    with own:
        graph = run.captured()

    def replay(good):
        run.use_indices(good)
        with own:
            graph.replay()
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(UnpoolError, match="out of range"):
            thread.submit(replay, False).result()
        thread.submit(replay, True).result()
    assert run.is_right()


def test_a_graph_that_is_replayed_outside_the_watch_gives_an_invalid_output():
    run = Run(CASES[1])
    with watch():
        graph = run.captured()
    run.use_indices(good=False)
    graph.replay()
    assert run.is_invalid()


CONTEXTS = """
import numpy as np, pycuda.driver as driver, pycuda.gpuarray as gpuarray, pytest
from unpool import UnpoolError, ops
from unpool.native import libraries

driver.init()
for _ in range(3):
    context = driver.Device(0).make_context()
    x = gpuarray.to_gpu(np.ones((1, 1, 2), "f"))
    good, bad = (gpuarray.to_gpu(np.array([[[0, last]]])) for last in (3, 4))
    assert ops.max_unpool(x, good, 2).get().tolist() == [[[1, 0, 0, 1]]]
    with pytest.raises(UnpoolError, match="out of range"):
        ops.max_unpool(x, bad, 2)
    assert np.isnan(ops.max_unpool(x, bad, 2, wait=False).get()).all()
    assert libraries.load("kernels").unpool_take_fault(False)
    del x, good, bad
    context.pop()
    context.detach()
"""


def test_faults_are_still_reported_after_a_context_is_destroyed():
    if not importlib.util.find_spec("pycuda"):
        pytest.skip("PyCUDA is not installed")
    subprocess.run([sys.executable, "-c", CONTEXTS], check=True)


# It uses the driver directly, because PyTorch and CuPy keep to the primary context.
REPLAY_AFTER_ANOTHER_CONTEXT_ENDS = """
import ctypes, sys
from contextlib import nullcontext
from ctypes import byref, c_size_t, c_void_p
import numpy as np
from unpool import UnpoolError, native
from unpool.native import arrays, faults, libraries

driver, library = ctypes.CDLL("libcuda.so.1"), libraries.load("kernels")
node = native.Node("IndexedUnpool", {"spatial_rank": 1, "kernel_shape": [2], "strides": [2]})
is_watched = sys.argv[1] == "watch"
watch = faults.Watch([library], replays_graphs=True) if is_watched else nullcontext()

def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    assert status == 0, (name, status)

def create(name, *arguments):
    call(name, byref(handle := c_void_p()), *arguments)
    return handle

def on_gpu(array):
    data = create("cuMemAlloc_v2", c_size_t(array.nbytes))
    call("cuMemcpyHtoD_v2", data, array.tobytes(), c_size_t(array.nbytes))
    return native.Tensor.of(data.value, arrays.dtype_number(array.dtype), array.shape)

def capture_bad_run_in_new_context():
    context, stream = create("cuCtxCreate_v2", 0, 0), create("cuStreamCreate", 0)
    x, y = (on_gpu(np.ones((1, 1, size), "f")) for size in (2, 4))
    inputs = [x, on_gpu(np.array([[[0, 4]]]))]
    workspace = create("cuMemAlloc_v2", c_size_t(node.workspace_size(inputs, [y]) + 1))
    call("cuStreamBeginCapture_v2", stream, 0)
    with watch:
        node.run(inputs, [y], native.Context(cuda=1, stream=stream, workspace=workspace))
    call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
    return context, stream, create("cuGraphInstantiateWithFlags", graph, c_size_t(0))

call("cuInit", 0)
older, _, _ = capture_bad_run_in_new_context()
for _ in range(3):
    newer, stream, graph = capture_bad_run_in_new_context()
    call("cuCtxDestroy_v2", older)
    try:
        with watch:
            call("cuGraphLaunch", graph, stream)
            call("cuStreamSynchronize", stream)
            libraries.raise_fault("kernels")
    except UnpoolError as error:
        print(error)
    older = newer
"""


@pytest.mark.parametrize("reports_to", ["thread", "watch"])
def test_a_graph_still_reports_after_another_context_is_destroyed(reports_to):
    command = [sys.executable, "-c", REPLAY_AFTER_ANOTHER_CONTEXT_ENDS, reports_to]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.count("out of range") == 3, process.stderr
