"""Running a CUDA session through CUDA graphs, one for each recent input shape.

A replay costs one launch for the whole model. It also needs no cuDNN plans, of which the provider
keeps only those for the last shape.

A graph holds fixed addresses. Each shape's first graph therefore works on a staging buffer, to and
from which a run copies its tensors. When the same addresses come twice, as they do with PyTorch's
and CuPy's caching allocators, a further graph is captured that works on them directly.

Intermediate tensors stay in the provider's memory arena, which regards them as free between runs.
That is safe while runs follow one another and nothing else keeps memory from the arena. The session
calls `stop` before it allows anything else.
"""

import logging
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnxruntime

from unpool.errors import UnpoolError
from unpool.native import arrays
from unpool.ort import cuda_driver as driver
from unpool.ort import cuda_graph, gpu_tensors, other_threads
from unpool.ort.cuda_driver import cu
from unpool.ort.errors import TranslatedErrors
from unpool.ort.gpu_tensors import ALIGNMENT, Array, Inputs
from unpool.ort.options import SKIP_SYNCHRONIZATION
from unpool.ort.traits import Traits

SHAPES_KEPT = 8
_DIRECT_GRAPHS_PER_SHAPE = 4
_FAILURES_ALLOWED = 3  # Another thread can spoil a capture, so one failure is not final.
_STAGING_ALIGNMENT = 256

_logger = logging.getLogger(__name__)
_PlainSession = onnxruntime.InferenceSession


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: int  # ONNX's number
    nbytes: int


@dataclass
class _Shape:
    """The graphs for one set of input shapes. Lists of addresses hold the inputs' first."""

    inputs: list[_Tensor]
    outputs: list[_Tensor]
    staging: driver.Resource
    staging_addresses: list[int]
    staged_graph: cuda_graph.CudaGraph | None = None
    direct_graphs: dict[tuple[int, ...], cuda_graph.CudaGraph] = field(default_factory=dict)
    recent_addresses: deque[tuple[int, ...]] = field(default_factory=lambda: deque(maxlen=8))


class Replayer:
    """The CUDA graphs of one session. Its caller must not use it from two threads at once.

    Args:
        spares_threads: Whether to put off captures while other threads are at work.

    Attributes:
        stream: The stream that the session must be given as its `user_compute_stream`.
        active: False once graphs are no longer used.
    """

    def __init__(self, device: driver.Device, traits: Traits, spares_threads: bool) -> None:
        self.active = True
        self._spares_threads = spares_threads
        self._device, self._traits = device, traits
        with device:
            self.stream = driver.borrow_stream(device)
            self._last_run = driver.new_event(device)
        self._shapes: OrderedDict[Hashable, _Shape] = OrderedDict()  # The least recent is first.
        self._planned: _Shape | None = None  # The shape that the provider last saw.
        self._staging: driver.Resource | None = None
        self._staging_size = self._failures = 0
        other_threads.are_at_rest()  # The answer of a later call depends on this first look.

    def stop(self) -> None:
        """Wait for the last replay, and release all graphs for good."""
        with self._device:
            cu.cuEventSynchronize(self._last_run.handle)
        self.active = False
        self._shapes.clear()
        self._planned = self._staging = None

    def run(
        self, session: onnxruntime.InferenceSession, output_names: tuple[str, ...], inputs: Inputs
    ) -> list[Array]:
        """Run the model. The results are new arrays, which no later run overwrites.

        If all inputs are on the GPU and no node can fault, this returns once the work is queued on
        the caller's current stream.
        """
        key = (output_names, inputs.signature)
        shape = self._shapes.get(key)
        with self._device:
            if shape is None or shape.staged_graph is None:
                return self._run_and_capture(session, key, output_names, inputs)
            self._shapes.move_to_end(key)
            library, example = inputs.library, inputs.example
            results = [library.empty(example, out.shape, out.dtype) for out in shape.outputs]
            addresses = (*inputs.addresses, *map(library.address, results))
            all_on_gpu = all(inputs.on_gpu)
            direct = shape.direct_graphs.get(addresses)
            if direct is None and all_on_gpu:
                direct = self._capture_direct(session, shape, addresses)
            stream = self.stream.handle if inputs.stream is None else inputs.stream
            cu.cuStreamWaitEvent(stream, self._last_run.handle, 0)
            try:
                if direct is not None:
                    direct.launch(stream)
                else:
                    _launch_staged(shape, shape.staged_graph, addresses, stream)
            finally:
                cu.cuEventRecord(self._last_run.handle, stream)
            if self._traits.may_fault or not all_on_gpu:
                cu.cuStreamSynchronize(stream)
            if self._failures >= _FAILURES_ALLOWED:
                self.stop()
            return results

    def _run_and_capture(
        self,
        session: onnxruntime.InferenceSession,
        key: Hashable,
        output_names: tuple[str, ...],
        inputs: Inputs,
    ) -> list[Array]:
        """Run without a graph, which plans the convolutions and tells the outputs' shapes."""
        cu.cuEventSynchronize(self._last_run.handle)
        self._drop_invalidated_graphs(inputs, shape_is_new=key not in self._shapes)
        self._planned = None
        self._may_capture()  # Planning often takes long enough to see that threads are at rest.
        if inputs.example is None:
            results = _PlainSession.run(session, output_names, inputs.values)
        else:
            results = gpu_tensors.run(session, self._device, output_names, inputs)
        if (
            not self.active  # ONNX Runtime has fallen back to another provider.
            or len(inputs.values) > len(session.get_inputs())  # An initializer is overridden.
            or len(set(output_names)) < len(output_names)
            or not all(array.nbytes for array in (*inputs.values.values(), *results))
        ):
            return results
        try:
            shape = self._shapes.get(key) or self._new_shape(inputs, output_names, results)
        except UnpoolError as error:  # There is no memory for staging, or a type is unusual.
            self._count_failure(error)
        else:
            self._planned = self._shapes[key] = shape
            self._shapes.move_to_end(key)
            if len(self._shapes) > SHAPES_KEPT:
                self._shapes.popitem(last=False)
            if self._may_capture():
                shape.staged_graph = self._capture(session, shape, shape.staging_addresses)
        if self._failures >= _FAILURES_ALLOWED:
            self.stop()
        return results

    def _may_capture(self) -> bool:
        return not self._spares_threads or other_threads.are_at_rest()

    def _drop_invalidated_graphs(self, inputs: Inputs, shape_is_new: bool) -> None:
        """Drop the graphs that a run without a graph could leave with dangling references."""
        sizes = {name: tuple(array.shape) for name, array in inputs.values.items()}
        for shape in self._shapes.values():
            replans = sizes != {tensor.name: tensor.shape for tensor in shape.inputs}
            graphs = filter(None, [shape.staged_graph, *shape.direct_graphs.values()])
            buffers_move = shape_is_new and self._traits.moves_buffers
            if buffers_move or (replans and any(graph.needs_current_plans for graph in graphs)):
                shape.staged_graph = None
                shape.direct_graphs.clear()

    def _new_shape(
        self, inputs: Inputs, output_names: Sequence[str], results: list[Array]
    ) -> _Shape:
        tensors = [
            _Tensor(name, tuple(array.shape), arrays.dtype_number(array.dtype), array.nbytes)
            for name, array in (*inputs.values.items(), *zip(output_names, results, strict=True))
        ]
        offsets, size = [], 0
        for tensor in tensors:
            offsets.append(size)
            size += tensor.nbytes + -tensor.nbytes % _STAGING_ALIGNMENT
        # Shapes share the largest buffer so far. A smaller one is freed with its last shape.
        if self._staging is None or size > self._staging_size:
            self._staging, self._staging_size = driver.allocate(self._device, size), size
        addresses = [self._staging.handle + offset for offset in offsets]
        count = len(inputs.values)
        return _Shape(tensors[:count], tensors[count:], self._staging, addresses)

    def _capture_direct(
        self, session: onnxruntime.InferenceSession, shape: _Shape, addresses: tuple[int, ...]
    ) -> cuda_graph.CudaGraph | None:
        """Capture a graph for the caller's own addresses, if they seem to keep coming."""
        if shape is not self._planned or len(shape.direct_graphs) >= _DIRECT_GRAPHS_PER_SHAPE:
            return None
        if addresses not in shape.recent_addresses:
            if not any(address % ALIGNMENT for address in addresses):
                shape.recent_addresses.append(addresses)
            return None
        if not self._may_capture():
            return None
        cu.cuEventSynchronize(self._last_run.handle)
        if graph := self._capture(session, shape, addresses):
            shape.direct_graphs[addresses] = graph
        return graph

    def _capture(
        self, session: onnxruntime.InferenceSession, shape: _Shape, addresses: Sequence[int]
    ) -> cuda_graph.CudaGraph | None:
        binding, number = _PlainSession.io_binding(session), self._device.number
        binders = [binding.bind_input] * len(shape.inputs)
        binders += [binding.bind_output] * len(shape.outputs)
        tensors = [*shape.inputs, *shape.outputs]
        options = onnxruntime.RunOptions()
        options.add_run_config_entry(SKIP_SYNCHRONIZATION, "1")
        options.log_severity_level = 4  # A failed capture is not the caller's error.

        def run() -> None:
            with TranslatedErrors():
                _PlainSession.run_with_iobinding(session, binding, options)

        for bind, tensor, address in zip(binders, tensors, addresses, strict=True):
            bind(tensor.name, "cuda", number, tensor.dtype, list(tensor.shape), address)
        try:
            graph = cuda_graph.capture(self._device, self.stream.handle, run)
        except UnpoolError as error:
            self._count_failure(error)
            return None
        if graph is not None:
            self._failures = 0
        return graph

    def _count_failure(self, error: UnpoolError) -> None:
        _logger.info("no CUDA graph was captured: %s", error)
        is_final = isinstance(error, cuda_graph.NotReplayableError)
        self._failures += _FAILURES_ALLOWED if is_final else 1


def _launch_staged(
    shape: _Shape, graph: cuda_graph.CudaGraph, addresses: Sequence[int], stream: int
) -> None:
    count, staging = len(shape.inputs), shape.staging_addresses
    for i, tensor in enumerate(shape.inputs):
        driver.copy(staging[i], addresses[i], tensor.nbytes, stream)
    graph.launch(stream)
    for i, tensor in enumerate(shape.outputs, count):
        driver.copy(addresses[i], staging[i], tensor.nbytes, stream)
