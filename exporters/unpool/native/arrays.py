"""The array libraries that `unpool.ops` takes. A result belongs to the library of its input."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from unpool.errors import UnpoolError

# By ONNX's numbers, as in unpool.h.
DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype("float32"),
    2: np.dtype("uint8"),
    3: np.dtype("int8"),
    5: np.dtype("int16"),
    6: np.dtype("int32"),
    7: np.dtype("int64"),
    9: np.dtype("bool"),  # No operator takes it, but a model on the GPU may.
    10: np.dtype("float16"),
    11: np.dtype("float64"),
    16: np.dtype(ml_dtypes.bfloat16),
}
BYTES = 2


@cache
def dtype_number(dtype: Any) -> int:
    """Return ONNX's number for a NumPy or PyTorch type, or raise UnpoolError."""
    name = str(dtype).removeprefix("torch.")
    for number, known in DTYPES.items():
        if known.name == name:
            return number
    raise UnpoolError(f"no operator takes the type {name}")


class NumPy:
    """How to work with NumPy arrays. The subclasses do the same for the other libraries."""

    def place(self, x: Any) -> Any:
        """Return a value that is equal for arrays of one library on one device."""
        return "cpu"

    def stream(self, x: Any) -> int | None:
        """Return the CUDA stream to work on, or None for host memory."""
        return None

    def on_device_of(self, x: Any) -> AbstractContextManager[Any]:
        """Return a context in which the array's GPU is the current one."""
        return nullcontext()

    def dense(self, x: Any) -> Any:
        """Return the array, or a copy of it, as dense and row-major memory."""
        return x if x.flags.c_contiguous and x.flags.aligned else x.copy()

    def address(self, x: Any) -> int:
        """Return the address of the array's first element."""
        return x.ctypes.data

    def empty(self, like: Any, shape: Sequence[int], dtype: int) -> Any:
        """Return a new array on the device of `like`. `dtype` is ONNX's number for its type."""
        return np.empty(shape, DTYPES[dtype])


class Torch(NumPy):
    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self.dtypes = {number: getattr(self.torch, d.name) for number, d in DTYPES.items()}

    def place(self, x: Any) -> Any:
        return x.device

    def stream(self, x: Any) -> int | None:
        if x.is_cuda:
            return self.torch.cuda.current_stream(x.get_device()).cuda_stream
        if not x.is_cpu:
            raise UnpoolError(f"there are no kernels for the device {x.device}")
        return None

    def on_device_of(self, x: Any) -> AbstractContextManager[Any]:
        elsewhere = x.is_cuda and x.get_device() != self.torch.cuda.current_device()
        return self.torch.cuda.device(x.get_device()) if elsewhere else nullcontext()

    def dense(self, x: Any) -> Any:
        if x.requires_grad and self.torch.is_grad_enabled():
            raise UnpoolError("this call records no gradient: detach() the tensor first")
        return x.resolve_neg().contiguous()

    def address(self, x: Any) -> int:
        return x.data_ptr()

    def empty(self, like: Any, shape: Sequence[int], dtype: int) -> Any:
        return like.new_empty(shape, dtype=self.dtypes[dtype])


class CuPy(NumPy):
    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def place(self, x: Any) -> Any:
        return ("cupy", x.device.id)

    def stream(self, x: Any) -> int | None:
        return self.cupy.cuda.get_current_stream(x.device.id).ptr

    def on_device_of(self, x: Any) -> AbstractContextManager[Any]:
        return self.cupy.cuda.Device(x.device.id)

    def dense(self, x: Any) -> Any:
        return self.cupy.ascontiguousarray(x)

    def address(self, x: Any) -> int:
        return x.data.ptr

    def empty(self, like: Any, shape: Sequence[int], dtype: int) -> Any:
        return self.cupy.empty(shape, DTYPES[dtype])


class PyCuda(NumPy):
    def place(self, x: Any) -> Any:
        return "pycuda"

    def stream(self, x: Any) -> int | None:
        return 0

    def dense(self, x: Any) -> Any:
        if not x.flags.c_contiguous:
            raise UnpoolError("a PyCUDA array must be C-contiguous")
        return x

    def address(self, x: Any) -> int:
        return x.ptr if x.size else 0

    def empty(self, like: Any, shape: Sequence[int], dtype: int) -> Any:
        return type(like)(shape, DTYPES[dtype], like.allocator)


_LIBRARIES = {"numpy": NumPy, "torch": Torch, "cupy": CuPy, "pycuda": PyCuda}


def library_of(array: Any) -> NumPy:
    """Return the helper for an array's library, or raise UnpoolError."""
    array_type: Any = type(array)
    return _library(array_type)


@cache
def _library(array_type: Any) -> NumPy:
    for base in array_type.__mro__:
        if library := _LIBRARIES.get(base.__module__.partition(".")[0]):
            return library()
    raise UnpoolError(f"expected a NumPy, PyTorch, CuPy or PyCUDA array, not {array_type.__name__}")
