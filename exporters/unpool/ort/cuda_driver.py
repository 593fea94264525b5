"""The few calls of the CUDA driver that running CUDA graphs needs.

Handles and device addresses are plain integers. Every call needs a current context, which
`Device` provides.
"""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

from unpool.errors import UnpoolError

# Values from cuda.h.
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2
_POINTER_MEMORY_TYPE, _POINTER_DEVICE_ORDINAL = 2, 9
HOST_MEMORY, DEVICE_MEMORY = 1, 2

# A function's argument types. The first one receives the result where `create` is used.
_OUT = POINTER(c_void_p)
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDevicePrimaryCtxRetain": [_OUT, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_OUT],
    "cuStreamCreate": [_OUT, c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, _OUT],
    "cuEventCreate": [_OUT, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuMemAlloc_v2": [_OUT, c_size_t],
    "cuMemFree_v2": [c_void_p],
    "cuMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuPointerGetAttribute": [POINTER(c_int), c_int, c_void_p],
    "cuFuncGetName": [POINTER(c_char_p), c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphGetNodes": [c_void_p, c_void_p, POINTER(c_size_t)],
    "cuGraphNodeGetType": [c_void_p, POINTER(c_int)],
    "cuGraphKernelNodeGetParams_v2": [c_void_p, c_void_p],
    "cuGraphMemcpyNodeGetParams": [c_void_p, c_void_p],
    "cuGraphMemcpyNodeSetParams": [c_void_p, c_void_p],
    "cuGraphInstantiateWithFlags": [_OUT, c_void_p, c_ulonglong],
    "cuGraphExecDestroy": [c_void_p],
    "cuGraphLaunch": [c_void_p, c_void_p],
}


class CudaError(UnpoolError):
    """A call of the CUDA driver failed."""


class _Driver:
    """Its attributes are the driver's functions. They raise CudaError in place of a status."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        try:
            function = ctypes.CDLL("libcuda.so.1")[name]
        except (OSError, AttributeError) as error:
            raise CudaError(f"the CUDA driver is missing or too old: {error}") from error
        function.argtypes, function.errcheck = _SIGNATURES[name], _check
        setattr(self, name, function)
        return function


def _check(status: Any, function: Any, _arguments: object) -> Any:
    if status:
        message = c_char_p()
        ctypes.CDLL("libcuda.so.1").cuGetErrorString(status, byref(message))
        raise CudaError(f"{function.__name__} failed: {(message.value or b'unknown').decode()}")
    return status


cu = _Driver()
_spare_streams: dict[int, list[int]] = {}  # By device.


def create(function: Callable[..., int], *arguments: object) -> int:
    """Call a function whose first argument receives a handle, and return that handle."""
    handle = c_void_p()
    function(byref(handle), *arguments)
    return handle.value or 0


def _pointer_attribute(attribute: int, address: int) -> int | None:
    value = c_int()
    try:
        cu.cuPointerGetAttribute(byref(value), attribute, address)
    except CudaError:
        return None
    return value.value


def memory_type(address: int) -> int | None:
    """Return DEVICE_MEMORY, HOST_MEMORY for pinned memory, or None for ordinary host memory."""
    return _pointer_attribute(_POINTER_MEMORY_TYPE, address)


def device_of(address: int) -> int | None:
    """Return the number of the GPU that holds an address, or None if none does."""
    return _pointer_attribute(_POINTER_DEVICE_ORDINAL, address)


def copy(destination: int, source: int, size: int, stream: int) -> None:
    """Queue a copy of `size` bytes between any two kinds of memory."""
    if size:
        cu.cuMemcpyAsync(destination, source, size, stream)


@cache
def _primary_context(number: int) -> int:
    cu.cuInit(0)
    return create(cu.cuDevicePrimaryCtxRetain, number)


class Device:
    """A GPU. As a context manager it makes current the context that ONNX Runtime uses."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._context = _primary_context(number)

    def __enter__(self) -> None:
        cu.cuCtxPushCurrent_v2(self._context)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent_v2(None)


class Resource:
    """A handle or address that is released when this object is garbage collected."""

    def __init__(self, device: Device, handle: int, release: Callable[[int], object]) -> None:
        self.handle = handle
        weakref.finalize(self, _release, device, handle, release).atexit = False


def _release(device: Device, handle: int, release: Callable[[int], object]) -> None:
    with device:
        release(handle)


def borrow_stream(device: Device) -> Resource:
    """Return an unused stream that does not synchronize with the default stream.

    Streams are reused and never destroyed, since cuDNN's handles may outlive the borrower.
    """
    spare = _spare_streams.setdefault(device.number, [])
    try:
        stream = spare.pop()
    except IndexError:
        stream = create(cu.cuStreamCreate, _STREAM_NON_BLOCKING)
    return Resource(device, stream, spare.append)


def new_event(device: Device) -> Resource:
    """Create an event that only orders work."""
    return Resource(device, create(cu.cuEventCreate, _EVENT_DISABLE_TIMING), cu.cuEventDestroy_v2)


def allocate(device: Device, size: int) -> Resource:
    """Allocate device memory. The result's handle is its address."""
    return Resource(device, create(cu.cuMemAlloc_v2, max(size, 1)), cu.cuMemFree_v2)
