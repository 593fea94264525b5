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
from unpool.native import arrays, faults
from unpool.trt import loader, messages, packages
from unpool.trt.device import Device
from unpool.trt.profiles import fits, within

_ALIGNMENT = 256  # what TensorRT asks of every address
_EMBEDDED_LIBRARY = b"unpool_trt_take_error"
_DTYPES = {"FLOAT": np.float32, "HALF": np.float16, "BF16": ml_dtypes.bfloat16}


class Binding(NamedTuple):
    """An input or output of an engine. A dynamic axis is -1."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_host: bool  # true for a tensor that holds sizes, which TensorRT reads from host memory


class Engine:
    """An engine on one GPU. Threads may share it; their runs take turns.

    Args:
        path: The engine file.
        device: The number of the GPU.
        allow_host_code: Needed for an engine that embeds a library, since that library's code runs.

    Attributes:
        inputs, outputs: The shape and type of each, by name.

    Raises:
        UnpoolError: The file cannot be loaded, or TensorRT, PyCUDA or the GPU is missing.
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
        self._watch = faults.Watch(messages.fault_libraries())
        self.inputs, self.outputs = self._bindings("INPUT"), self._bindings("OUTPUT")
        self._profile = 0
        self._ranges = [
            {name: self._read_range(name, profile) for name in self.inputs}
            for profile in range(self._engine.num_optimization_profiles)
        ]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the engine, and wait for its outputs.

        An engine with several optimization profiles uses the first one that fits the inputs.

        Args:
            inputs: A NumPy, PyTorch, CuPy or PyCUDA array for each input, by name.

        Returns:
            A new array for each output, by name. They are of the same library as the first input
            that is on the GPU, or else NumPy's.

        Raises:
            UnpoolError: An input does not suit the engine, or an index was out of range.
        """
        if set(inputs) != set(self.inputs):
            raise UnpoolError(f"the engine takes {list(self.inputs)}, not {list(inputs)}")
        with self._lock:
            if self._context is None:
                raise UnpoolError("the engine is closed")
            if any(isinstance(arrays.library_of(x), arrays.PyCuda) for x in inputs.values()):
                self._device.wait_for_callers_context()
            with self._device.current(), self._watch:
                messages.take(self._plugins)
                return self._run({name: self._checked(name, x) for name, x in inputs.items()})

    def shape_range(self, name: str, profile: int = 0) -> list[tuple[int, ...]]:
        """Return an input's min, opt and max shapes; for an input that holds sizes, its values.

        Raises:
            UnpoolError: The engine has no such input or optimization profile.
        """
        if not 0 <= profile < len(self._ranges) or name not in self.inputs:
            raise UnpoolError(f"the engine has no range for {name!r} in profile {profile}")
        return list(self._ranges[profile][name])

    def close(self) -> None:
        """Free the GPU memory now."""
        with self._lock:
            if self._context is not None:
                with self._device.current():
                    self._context = self._engine = self._runtime = None
                    self._device.release()

    def __del__(self) -> None:
        self.close()

    def _bindings(self, mode: str) -> dict[str, Binding]:
        engine, bindings = self._engine, {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if engine.get_tensor_mode(name).name == mode:
                kind = engine.get_tensor_dtype(name).name
                if kind not in (*_DTYPES, "BOOL", "UINT8", "INT8", "INT32", "INT64"):
                    raise UnpoolError(f"Engine cannot pass {name!r}, which has the type {kind}")
                if not _is_linear(engine, name):
                    raise UnpoolError(f"Engine cannot pass {name!r}, whose format is not linear")
                bindings[name] = Binding(
                    tuple(engine.get_tensor_shape(name)),
                    np.dtype(_DTYPES.get(kind, kind.lower())),
                    engine.get_tensor_location(name).name == "HOST",
                )
        return bindings

    def _read_range(self, name: str, profile: int) -> list[tuple[int, ...]]:
        if self.inputs[name].on_host:
            # The bindings take the profile first here, whatever their argument names say.
            bounds = self._engine.get_tensor_profile_values(profile, name)
        else:
            bounds = self._engine.get_tensor_profile_shape(name, profile)
        return [tuple(bound) for bound in bounds]

    def _checked(self, name: str, x: Any) -> Any:
        """Check an input, and return it in contiguous memory."""
        binding, library = self.inputs[name], arrays.library_of(x)
        if (dtype := str(x.dtype).removeprefix("torch.")) != binding.dtype.name:
            raise UnpoolError(f"input {name!r} must be {binding.dtype}, not {dtype}")
        if not fits(x.shape, binding.shape):
            raise UnpoolError(
                f"input {name!r} must have shape {binding.shape}, not {tuple(x.shape)}"
            )
        if _stream(x) is not None:
            if binding.on_host:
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
        if not started:
            raise messages.failure("the engine failed")
        return outputs

    def _choose_profile(self, inputs: dict[str, Any]) -> int:
        given = {
            name: tuple(x.reshape(-1).tolist() if self.inputs[name].on_host else x.shape)
            for name, x in inputs.items()
        }
        misfits = []
        for profile, ranges in enumerate(self._ranges):
            name = next((name for name in given if not within(given[name], ranges[name])), None)
            if name is None:
                return profile
            least, _, most = ranges[name]
            what = "holds" if self.inputs[name].on_host else "has shape"
            misfits.append(
                f"input {name!r} {what} {given[name]}, outside the engine's range of "
                f"{least} to {most}" + f" in profile {profile}" * (len(self._ranges) > 1)
            )
        raise UnpoolError("; ".join(misfits))

    def _set_shapes(self, inputs: dict[str, Any]) -> None:
        if (profile := self._choose_profile(inputs)) != self._profile:
            if not self._context.set_optimization_profile_async(
                profile, self._device.stream.handle
            ):
                raise messages.failure(f"TensorRT cannot switch to profile {profile}")
            self._profile = profile
        for name, x in inputs.items():
            if self.inputs[name].on_host:
                self._bind(name, x, self.inputs[name])
            elif not self._context.set_input_shape(name, tuple(x.shape)):
                raise messages.failure(f"TensorRT refuses the shape of {name!r}")
        try:
            self._context.infer_shapes()
        except RuntimeError as error:
            raise messages.failure("the inputs do not suit the engine") from error

    def _new_output(self, name: str, like: Any) -> Any:
        binding, shape = self.outputs[name], tuple(self._context.get_tensor_shape(name))
        if min(shape, default=0) < 0:
            raise UnpoolError(f"Engine cannot return {name!r}, whose shape depends on the data")
        if like is None or binding.on_host:
            return np.empty(shape, binding.dtype)
        library = arrays.library_of(like)
        with library.on_device_of(like):
            if binding.dtype == bool:
                return library.empty(like, shape, arrays.BYTES).view(bool)
            return library.empty(like, shape, arrays.dtype_number(binding.dtype))

    def _bind(self, name: str, array: Any, binding: Binding) -> bool:
        """Give TensorRT the array's own memory, or else a staging buffer, and then return True."""
        address = _address(array)
        direct = binding.on_host or (
            _stream(array) is not None and address and address % _ALIGNMENT == 0
        )
        if not direct:
            address = self._device.buffer(name, _size(array))
        if not self._context.set_tensor_address(name, address):
            raise messages.failure(f"TensorRT refuses the memory of {name!r}")
        return not direct

    def _copy(self, name: str, array: Any, inward: bool) -> None:
        """Copy an array to its staging buffer, or back, on the engine's stream."""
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
    """This reads the format's description, since tensorrt_lean has no TensorFormat."""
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
