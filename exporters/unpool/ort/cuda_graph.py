"""Capturing one run of ONNX Runtime as a CUDA graph that is safe to replay.

ONNX Runtime's own `enable_cuda_graph` is not used. It refuses to open a model that it cannot
capture, ties a graph to one thread, and waits for the GPU on a stream of its own.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import onnxruntime

from unpool.errors import UnpoolError
from unpool.ort import cuda_driver as driver
from unpool.ort.cuda_driver import cu

# Values from cuda.h.
_CAPTURE_MODE_RELAXED = 2
_KERNEL, _MEMCPY, _MEMSET, _EMPTY, _ALLOCATE, _FREE = 0, 1, 2, 5, 10, 11

_capture_lock = threading.Lock()
_sessions_opening = 0


class NotReplayableError(UnpoolError):
    """The run does work that a replay would not repeat."""


class _CopySide(ctypes.Structure):
    _fields_ = (
        ("start", c_size_t * 4),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("device", c_void_p),
        ("array", c_void_p * 2),
        ("pitch", c_size_t * 2),
    )

    @property
    def address(self) -> int:
        return self.host if self.memory_type == driver.HOST_MEMORY else self.device


class _Copy(ctypes.Structure):
    """CUDA_MEMCPY3D."""

    _fields_ = (("source", _CopySide), ("destination", _CopySide), ("extent", c_size_t * 3))


@contextmanager
def captures_paused() -> Iterator[None]:
    """Keep other threads from capturing while the block synchronizes the whole GPU.

    CUDA forbids that during a capture, and creating a session does it.
    """
    global _sessions_opening
    with _capture_lock:
        _sessions_opening += 1
    try:
        yield
    finally:
        with _capture_lock:
            _sessions_opening -= 1


class CudaGraph:
    """A captured run. It refers to the device addresses that the run used.

    Attributes:
        needs_current_plans: Whether it launches a kernel that cuDNN compiled at run time. Such a
            kernel is unloaded when its convolution is planned for another shape.
    """

    def __init__(self, device: driver.Device, graph: int, stream: int) -> None:
        self.needs_current_plans = False
        self._device, self._constants = device, list[driver.Resource]()
        for node in _nodes(graph):
            cu.cuGraphNodeGetType(node, byref(kind := c_int()))
            if kind.value == _KERNEL:
                self.needs_current_plans |= _kernel_name(node).startswith(b"cudnn_generated")
            elif kind.value == _MEMCPY:
                self._keep_on_device(node, stream)
            elif kind.value not in (_MEMSET, _EMPTY, _ALLOCATE, _FREE):
                raise NotReplayableError(f"the graph has a node of type {kind.value}")
        cu.cuStreamSynchronize(stream)
        executable = driver.create(cu.cuGraphInstantiateWithFlags, graph, 0)
        self._executable = driver.Resource(device, executable, cu.cuGraphExecDestroy)

    def launch(self, stream: int) -> None:
        """Queue the run on a stream."""
        cu.cuGraphLaunch(self._executable.handle, stream)

    def _keep_on_device(self, node: int, stream: int) -> None:
        """Make a copy from pinned host memory read a snapshot of that memory on the device.

        Operators such as Concat upload tables of sizes and addresses in this way. The host
        memory belongs to ONNX Runtime, which may reuse it after the run.
        """
        cu.cuGraphMemcpyNodeGetParams(node, byref(copy := _Copy()))
        source, (size, *rows) = copy.source, copy.extent
        if driver.memory_type(copy.destination.address) != driver.DEVICE_MEMORY:
            raise NotReplayableError("the run copies a tensor to the CPU")
        source_type = driver.memory_type(source.address)
        if source_type == driver.DEVICE_MEMORY:
            return
        if source_type != driver.HOST_MEMORY or rows != [1, 1] or any(source.start):
            raise NotReplayableError("the run copies a tensor from the CPU")
        self._constants.append(snapshot := driver.allocate(self._device, size))
        driver.copy(snapshot.handle, source.address, size, stream)
        source.memory_type, source.host, source.device = driver.DEVICE_MEMORY, None, snapshot.handle
        cu.cuGraphMemcpyNodeSetParams(node, byref(copy))


def capture(device: driver.Device, stream: int, run: Callable[[], None]) -> CudaGraph | None:
    """Record the work that `run` queues on `stream`, without executing it.

    Returns:
        The graph, or None if captures are paused.

    Raises:
        UnpoolError: The run cannot be captured, or cannot be replayed.
    """
    graph = c_void_p()
    try:
        with _capture_lock:
            if _sessions_opening:
                return None
            # The relaxed mode lets this thread and others allocate memory meanwhile.
            cu.cuStreamBeginCapture_v2(stream, _CAPTURE_MODE_RELAXED)
            try:
                run()
            finally:
                _clear_last_error()
                cu.cuStreamEndCapture(stream, byref(graph))
        return CudaGraph(device, graph.value or 0, stream)
    finally:
        if graph:
            cu.cuGraphDestroy(graph)


def _nodes(graph: int) -> list[int]:
    cu.cuGraphGetNodes(graph, None, byref(count := c_size_t()))
    nodes = (c_void_p * count.value)()
    if count.value:
        cu.cuGraphGetNodes(graph, nodes, byref(count))
    return list(nodes)


def _kernel_name(node: int) -> bytes:
    parameters = (c_void_p * 16)()  # Room for CUDA_KERNEL_NODE_PARAMS; the function comes first.
    cu.cuGraphKernelNodeGetParams_v2(node, parameters)
    cu.cuFuncGetName(byref(name := c_char_p()), parameters[0])
    return name.value or b""


def _clear_last_error() -> None:
    """Reset the CUDA runtime's error, which would fail the next launch of any library using it."""
    provider = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
    with suppress(OSError, AttributeError):  # A provider with a static runtime does not share it.
        ctypes.CDLL(str(provider), os.RTLD_NOLOAD).cudaGetLastError()
