"""Running a session on PyTorch or CuPy tensors that are on the GPU."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime

from unpool.errors import UnpoolError
from unpool.native import arrays
from unpool.ort import cuda_driver as driver
from unpool.ort.cuda_driver import cu
from unpool.ort.options import SKIP_SYNCHRONIZATION, config_entry

Array = Any  # A NumPy, PyTorch or CuPy array.

# cuDNN and the provider's kernels count on aligned tensors, which a slice need not be.
ALIGNMENT = 64
_NUMPY = arrays.NumPy()
_PlainSession = onnxruntime.InferenceSession


@cache
def _gpu_library(kind: type) -> arrays.NumPy | None:
    """Return the library of a type of array that can be on a GPU, or None for another type."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "torch" in packages:
        return arrays.Torch()
    return arrays.CuPy() if "cupy" in packages else None


def has_gpu_tensor(feed: Mapping[str, Array]) -> bool:
    """Return whether any input is a PyTorch or CuPy tensor on a GPU."""
    for value in feed.values():
        kind: type = type(value)
        if (library := _gpu_library(kind)) and library.stream(value) is not None:
            return True
    return False


class Inputs:
    """The inputs of one run, made contiguous.

    Attributes:
        values: The inputs by name.
        addresses: The address of each array, in the same order. Zero for other kinds of input.
        on_gpu: Whether each input is on the GPU, in the same order.
        signature: Equal for runs whose inputs have the same names, shapes, types and places.
        all_arrays: Whether each input is a NumPy array or a tensor on the GPU.
        example: A tensor on the GPU, whose kind the results take, or None if there is none.
        library: The library of `example`, or NumPy.
        stream: That library's current stream, or None.
    """

    __slots__ = (
        "addresses",
        "all_arrays",
        "example",
        "library",
        "on_gpu",
        "signature",
        "stream",
        "values",
    )

    def __init__(self, feed: Mapping[str, Array]) -> None:
        self.values: dict[str, Array] = {}
        self.addresses: list[int] = []
        self.on_gpu: list[bool] = []
        self.all_arrays, self.library = True, _NUMPY
        self.example: Array = None
        self.stream: int | None = None
        signature = []
        for name, value in feed.items():
            kind: type = type(value)
            library = _gpu_library(kind)
            stream = library.stream(value) if library else None
            address = 0
            if library and stream is not None:
                if self.example is None:
                    self.example, self.library, self.stream = value, library, stream
                elif type(library) is not type(self.library):
                    raise UnpoolError("one run cannot take both PyTorch and CuPy tensors")
                value = library.dense(value) if value.ndim else value
                address = library.address(value)
                signature.append((name, value.shape, value.dtype, library.place(value)))
            elif isinstance(value, np.ndarray):
                value = _NUMPY.dense(value)
                address = _NUMPY.address(value)
                signature.append((name, value.shape, value.dtype, None))
            else:
                self.all_arrays = False
            self.values[name] = value
            self.addresses.append(address)
            self.on_gpu.append(stream is not None)
        self.signature = tuple(signature)


def run(
    session: onnxruntime.InferenceSession,
    device: driver.Device,
    output_names: Sequence[str],
    inputs: Inputs,
    run_options: onnxruntime.RunOptions | None = None,
) -> list[Array]:
    """Run without a CUDA graph, and wait. The results are tensors like `inputs.example`."""
    library, example, stream = inputs.library, inputs.example, inputs.stream or 0
    binding = _PlainSession.io_binding(session)
    aligned_copies = []
    cu.cuStreamSynchronize(stream)  # The session works on a stream of its own.
    places = zip(inputs.values.items(), inputs.addresses, inputs.on_gpu, strict=True)
    for (name, value), address, on_gpu in places:
        if isinstance(value, onnxruntime.OrtValue):
            binding.bind_ortvalue_input(name, value)
        elif not on_gpu:
            binding.bind_cpu_input(name, value)
        elif value.nbytes and driver.device_of(address) != device.number:
            raise UnpoolError(f"input {name!r} is not on GPU {device.number}, as the session is")
        else:
            dtype = arrays.dtype_number(value.dtype)
            if address % ALIGNMENT or not address:  # An empty tensor may have no address.
                aligned_copies.append(
                    copy := library.empty(value, [value.nbytes + 1], arrays.BYTES)
                )
                driver.copy(library.address(copy), address, value.nbytes, stream)
                cu.cuStreamSynchronize(stream)
                address = library.address(copy)
            binding.bind_input(name, "cuda", device.number, dtype, list(value.shape), address)
    for name in output_names:
        binding.bind_output(name, "cuda", device.number)
    cu.cuStreamSynchronize(0)  # Binding uploads inputs on the default stream.
    _PlainSession.run_with_iobinding(session, binding, run_options)
    if run_options is not None and config_entry(run_options, SKIP_SYNCHRONIZATION) == "1":
        binding.synchronize_outputs()
    # The binding holds an output only once, even if it is asked for twice.
    outputs = dict(zip(dict.fromkeys(output_names), binding.get_outputs(), strict=True))
    results = []
    for name in output_names:
        if not (output := outputs[name]).is_tensor():
            raise UnpoolError(f"output {name!r} is not a tensor; run the model on NumPy arrays")
        results.append(result := library.empty(example, output.shape(), output.element_type()))
        if result.nbytes:
            driver.copy(library.address(result), output.data_ptr(), result.nbytes, stream)
    cu.cuStreamSynchronize(stream)  # The session reuses its memory once `outputs` is dropped.
    return results
