"""One GPU through PyCUDA: its primary context, a stream, and buffers that are used again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unpool.errors import UnpoolError, import_optional

# Releasing a primary context for the last time would reset it under the kernels.
_retained: dict[int, Any] = {}


def open_gpu(number: int) -> tuple[Any, Any]:
    """PyCUDA's driver module, and that GPU."""
    cuda = import_optional("pycuda.driver", "engine")
    try:
        cuda.init()
        return cuda, cuda.Device(number)
    except cuda.Error as error:
        raise UnpoolError(f"there is no usable GPU {number}: {error}") from error


class Device:
    """The primary context is the one that TensorRT, the kernels, PyTorch and CuPy all use."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.cuda, gpu = open_gpu(number)
        self._context = gpu.retain_primary_context()
        _retained.setdefault(number, self._context)
        self._buffers: dict[str, tuple[Any, int]] = {}
        with self.current():
            self.stream = self.cuda.Stream()

    @contextmanager
    def current(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        except self.cuda.Error as error:
            raise UnpoolError(f"CUDA failed: {error}") from error
        finally:
            self.cuda.Context.pop()

    def buffer(self, name: str, size: int) -> int:
        """The address of at least `size` bytes, never null. The stream must be done with `name`."""
        if name not in self._buffers or self._buffers[name][1] < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self.cuda.mem_alloc(max(size, 1)), size
        return int(self._buffers[name][0])

    def release(self) -> None:
        """Call this while the context is current."""
        self._buffers.clear()
        self.stream = None
