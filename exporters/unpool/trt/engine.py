"""Running an engine."""

import ctypes
import math
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from unpool import native
from unpool.errors import UnpoolError, quoted
from unpool.io.atomic import PathLike
from unpool.native import arrays
from unpool.trt import loader, messages, packages
from unpool.trt.device import Device
from unpool.trt.profiles import fits

_ALIGNMENT = 256  # what TensorRT asks of every address
_EMBEDDED_LIBRARY = b"unpool_trt_take_error"
_DTYPES = {"FLOAT": np.float32, "HALF": np.float16, "BF16": ml_dtypes.bfloat16}


class Port(NamedTuple):
    """An input or output of an engine. A dynamic axis is -1."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_host: bool  # as TensorRT wants tensors that hold sizes


class Engine:
    """An engine on one GPU. Threads may share it; their runs take turns.

    An engine that embeds a library runs that library's code, so it needs `allow_host_code`.
    """

    def __init__(self, path: PathLike, *, device: int = 0, allow_host_code: bool = False) -> None:
        self._lock = threading.Lock()
        self._context: Any = None
        plan = _read(path)
        trt = packages.preferred()
        if _EMBEDDED_LIBRARY not in plan:
            loader.register(trt)
        elif not allow_host_code:
            raise UnpoolError(
                f"{quoted(path)} embeds a library; if you trust it, pass allow_host_code=True"
            )
        self._device = Device(device)
        with self._device.current():
            messages.forget()
            if hasattr(trt, "init_libnvinfer_plugins"):  # NVIDIA's own, which the parser may use
                trt.init_libnvinfer_plugins(messages.logger(trt), "")
            self._runtime = trt.Runtime(messages.logger(trt))
            self._runtime.engine_host_code_allowed = allow_host_code
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is not None:
                self._context = self._engine.create_execution_context()
        if self._context is None:
            raise messages.failure(f"{trt.__name__} could not load {quoted(path)}")
        self._plugins = messages.plugin_libraries()
        self.inputs, self.outputs = self._ports("INPUT"), self._ports("OUTPUT")

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run on NumPy, PyTorch, CuPy or PyCUDA arrays, and wait for the outputs.

        They are new arrays: of the first input that is on the GPU, or else NumPy's.
        """
        if set(inputs) != set(self.inputs):
            raise UnpoolError(f"the engine takes {list(self.inputs)}, not {list(inputs)}")
        with self._lock:
            if self._context is None:
                raise UnpoolError("the engine is closed")
            with self._device.current():
                messages.take(self._plugins)
                return self._run({name: self._checked(name, x) for name, x in inputs.items()})

    def shape_range(self, name: str) -> list[tuple[int, ...]]:
        """The min, opt and max shapes of an input."""
        return [tuple(shape) for shape in self._engine.get_tensor_profile_shape(name, 0)]

    def close(self) -> None:
        """Free the GPU memory now."""
        with self._lock:
            if self._context is not None:
                with self._device.current():
                    self._context = self._engine = self._runtime = None
                    self._device.release()

    def __del__(self) -> None:
        self.close()

    def _ports(self, mode: str) -> dict[str, Port]:
        engine, ports = self._engine, {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if engine.get_tensor_mode(name).name == mode:
                kind = engine.get_tensor_dtype(name).name
                if kind not in (*_DTYPES, "BOOL", "UINT8", "INT8", "INT32", "INT64"):
                    raise UnpoolError(f"Engine cannot pass {name!r}, which has the type {kind}")
                if not _is_linear(engine, name):
                    raise UnpoolError(f"Engine cannot pass {name!r}, whose format is not linear")
                ports[name] = Port(
                    tuple(engine.get_tensor_shape(name)),
                    np.dtype(_DTYPES.get(kind, kind.lower())),
                    engine.get_tensor_location(name).name == "HOST",
                )
        return ports

    def _checked(self, name: str, x: Any) -> Any:
        """The input, dense."""
        port, library = self.inputs[name], arrays.library_of(x)
        if (dtype := str(x.dtype).removeprefix("torch.")) != port.dtype.name:
            raise UnpoolError(f"input {name!r} must be {port.dtype}, not {dtype}")
        if not fits(x.shape, port.shape):
            raise UnpoolError(f"input {name!r} must have shape {port.shape}, not {tuple(x.shape)}")
        if _stream(x) is not None:
            if port.on_host:
                raise UnpoolError(f"input {name!r} holds sizes, so it must be in host memory")
            if _gpu_number(x, self._device.number) != self._device.number:
                raise UnpoolError(f"input {name!r} is not on GPU {self._device.number}")
        return library.dense(x)

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        device = self._device
        self._set_shapes(inputs)
        like = next((x for x in inputs.values() if _stream(x) is not None), None)
        outputs = {name: self._new_output(name, like) for name in self.outputs}
        for stream in {_stream(x) for x in inputs.values()} - {None}:
            native.synchronize(stream)  # the arrays' own libraries may still be using them
        try:
            for name, x in inputs.items():
                if self._bind(name, x, self.inputs[name]):
                    self._copy(name, x, inward=True)
            staged = [n for n, y in outputs.items() if self._bind(n, y, self.outputs[n])]
            started = self._context.execute_async_v3(device.stream.handle)
            for name in staged if started else ():
                self._copy(name, outputs[name], inward=False)
        finally:
            device.stream.synchronize()
        messages.raise_fault(self._plugins)
        if not started:
            raise messages.failure("the engine failed")
        return outputs

    def _set_shapes(self, inputs: dict[str, Any]) -> None:
        for name, x in inputs.items():
            shape = tuple(x.shape)
            if self.inputs[name].on_host:
                self._bind(name, x, self.inputs[name])
            elif not self._context.set_input_shape(name, shape):
                least, _, most = self.shape_range(name)
                raise UnpoolError(
                    f"input {name!r} has shape {shape}, outside the engine's range of "
                    f"{least} to {most}"
                )
        try:
            self._context.infer_shapes()
        except RuntimeError as error:
            raise messages.failure("the inputs do not suit the engine") from error

    def _new_output(self, name: str, like: Any) -> Any:
        port, shape = self.outputs[name], tuple(self._context.get_tensor_shape(name))
        if min(shape, default=0) < 0:
            raise UnpoolError(f"Engine cannot return {name!r}, whose shape depends on the data")
        if like is None or port.on_host:
            return np.empty(shape, port.dtype)
        library = arrays.library_of(like)
        with library.on_device_of(like):
            if port.dtype == bool:
                return library.empty(like, shape, arrays.BYTES).view(bool)
            return library.empty(like, shape, arrays.dtype_number(port.dtype))

    def _bind(self, name: str, array: Any, port: Port) -> bool:
        """Give TensorRT the array itself, or else a buffer. True for a buffer."""
        address = _address(array)
        direct = port.on_host or (
            _stream(array) is not None and address and address % _ALIGNMENT == 0
        )
        if not direct:
            address = self._device.buffer(name, _size(array))
        if not self._context.set_tensor_address(name, address):
            raise messages.failure(f"TensorRT refuses the memory of {name!r}")
        return not direct

    def _copy(self, name: str, array: Any, inward: bool) -> None:
        """Between an array and its buffer, on the engine's stream."""
        cuda, stream, size = self._device.cuda, self._device.stream, _size(array)
        if size == 0:
            return
        buffer, address = self._device.buffer(name, size), _address(array)
        if _stream(array) is not None:
            cuda.memcpy_dtod_async(
                *((buffer, address) if inward else (address, buffer)), size, stream
            )
            return
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        if inward:
            cuda.memcpy_htod_async(buffer, memory, stream)
        else:
            cuda.memcpy_dtoh_async(memory, buffer, stream)


def _read(path: PathLike) -> bytes:
    try:
        plan = Path(path).read_bytes()
    except OSError as error:
        raise UnpoolError(f"cannot read {quoted(path)}: {error.strerror}") from error
    if not plan:
        raise UnpoolError(f"{quoted(path)} is empty")
    return plan


def _is_linear(engine: Any, name: str) -> bool:
    """By its description, since tensorrt_lean has no TensorFormat."""
    return "linear" in engine.get_tensor_format_desc(name).lower()


def _stream(array: Any) -> Any:
    """None for an array in host memory."""
    return arrays.library_of(array).stream(array)


def _address(array: Any) -> int:
    return arrays.library_of(array).address(array)


def _size(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _gpu_number(array: Any, default: int) -> int:
    """PyTorch calls it `index` and CuPy `id`; a PyCUDA array does not say."""
    device = getattr(array, "device", None)
    return getattr(device, "index", getattr(device, "id", default))
