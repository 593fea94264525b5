"""One GPU through PyCUDA: its primary context, a stream, and reusable staging buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unpool.errors import UnpoolError, import_optional

# Releasing a primary context for the last time would reset it under the kernels.
_retained: dict[int, Any] = {}


def open_gpu(number: int) -> tuple[Any, Any]:
    """Return PyCUDA's driver module and that GPU, or raise UnpoolError if either is missing."""
    cuda = import_optional("pycuda.driver", "engine")
    try:
        cuda.init()
        return cuda, cuda.Device(number)
    except cuda.Error as error:
        raise UnpoolError(f"there is no usable GPU {number}: {error}") from error


class Device:
    """A GPU in its primary context, which TensorRT, the kernels, PyTorch and CuPy all use."""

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
        """Make the primary context current, and turn PyCUDA's errors into UnpoolError."""
        self._context.push()
        try:
            yield
        except self.cuda.Error as error:
            raise UnpoolError(f"CUDA failed: {error}") from error
        finally:
            self.cuda.Context.pop()

    def wait_for_callers_context(self) -> None:
        """Wait for the work in the thread's current context. Call this outside `current`.

        `pycuda.autoinit` makes a context of its own, whose streams the primary one does not see.
        """
        if self.cuda.Context.get_current() is not None:
            self.cuda.Context.synchronize()

    def buffer(self, name: str, size: int) -> int:
        """Return the address of the buffer `name`, which has at least `size` bytes.

        A smaller buffer is freed and replaced, so the stream must have finished with it.
        """
        if name not in self._buffers or self._buffers[name][1] < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self.cuda.mem_alloc(max(size, 1)), size
        return int(self._buffers[name][0])

    def release(self) -> None:
        """Free the buffers and the stream. Call this while the context is current."""
        self._buffers.clear()
        self.stream = None
