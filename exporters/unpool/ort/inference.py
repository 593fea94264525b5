"""The subclass of `onnxruntime.InferenceSession` that `unpool.session` returns."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import onnxruntime

from unpool.errors import UnpoolError
from unpool.native import faults, libraries
from unpool.ort import convolutions, cuda_driver, gpu_tensors, other_threads, providers
from unpool.ort.cuda_graph import captures_paused
from unpool.ort.errors import TranslatedErrors
from unpool.ort.gpu_tensors import Array, Inputs
from unpool.ort.options import SKIP_SYNCHRONIZATION, config_entry, has_providers, overridden
from unpool.ort.passes import is_on
from unpool.ort.preparation import Candidate, Request, candidates
from unpool.ort.providers import (
    CPU,
    CUDA,
    TENSORRT_PROVIDERS,
    TENSORRT_RTX,
    Provider,
    ProviderArgument,
)
from unpool.ort.replay import Replayer

_Result = TypeVar("_Result")

# A caller who sets one of these manages the provider's stream, memory or graphs.
_OPTIONS_WITHOUT_GRAPHS = ("enable_cuda_graph", "user_compute_stream", "gpu_external_alloc")
_SEQUENTIAL = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
_TRANSLATED, _NOTHING = TranslatedErrors(), nullcontext()

_reopening = threading.Lock()
_logger = logging.getLogger(__name__)


class Session(onnxruntime.InferenceSession):
    """An `InferenceSession` that also takes GPU tensors, replays CUDA graphs and checks indices."""

    _replayer: Replayer | None = None

    def __init__(self, request: Request, wanted: Sequence[ProviderArgument] | None) -> None:
        self._request, self._wanted = request, wanted
        self._open(wanted)

    def __del__(self) -> None:
        if self._replayer is not None:
            self._replayer.stop()  # A replay may still be using the session's memory.

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Array],
        run_options: onnxruntime.RunOptions | None = None,
    ) -> list[Array]:
        """Run the model, as `InferenceSession.run` does.

        If an input is a PyTorch or CuPy tensor on the GPU, the results are such tensors too. They
        are ready for work on that library's current stream.

        Raises:
            UnpoolError: An input is wrong, or an index is out of range.
        """
        names = tuple(output_names) if output_names else self._output_names
        request = self._request
        try:
            return self._run(names, input_feed, run_options)
        except UnpoolError as error:
            if not request.calls_cudnn or not convolutions.is_refusal(error):
                raise
            _logger.warning("the provider's own convolutions are used from now on: %s", error)
        with _reopening:
            if self._request.calls_cudnn:  # Another thread may have come first.
                self._reopen(request._replace(calls_cudnn=False), self._wanted)
        return self._run(names, input_feed, run_options)

    def _run(
        self,
        names: tuple[str, ...],
        input_feed: Mapping[str, Array],
        run_options: onnxruntime.RunOptions | None,
    ) -> list[Array]:
        replayer = self._replayer
        if replayer is not None and replayer.active and run_options is None:
            inputs = Inputs(input_feed)
            if inputs.all_arrays:
                with self._lock:
                    if replayer.active:
                        with self._watch or _NOTHING, _TRANSLATED:
                            return replayer.run(self, names, inputs)
        if not gpu_tensors.has_gpu_tensor(input_feed):
            return self._run_checked(run_options, super().run, names, input_feed, run_options)
        return self._run_checked(None, self._run_on_gpu, names, Inputs(input_feed), run_options)

    def run_with_iobinding(
        self, iobinding: onnxruntime.IOBinding, run_options: onnxruntime.RunOptions | None = None
    ) -> None:
        self._run_checked(run_options, super().run_with_iobinding, iobinding, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, onnxruntime.OrtValue],
        run_options: onnxruntime.RunOptions | None = None,
    ) -> list[onnxruntime.OrtValue]:
        run = super().run_with_ort_values
        return self._run_checked(run_options, run, output_names, input_dict_ort_values, run_options)

    def run_with_ortvaluevector(
        self, run_options: onnxruntime.RunOptions, *args: Any, **kwargs: Any
    ) -> None:
        run = super().run_with_ortvaluevector
        self._run_checked(run_options, lambda: run(run_options, *args, **kwargs))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Array],
        callback: Callable[[list[Array], Any, str], None],
        user_data: object,
        run_options: onnxruntime.RunOptions | None = None,
    ) -> None:
        def finished(results: list[Array], data: object, message: str) -> None:
            try:  # This is called on the thread that launched the kernels.
                libraries.raise_fault("onnxruntime")
            except UnpoolError as error:
                results, message = [], str(error)
            callback(results, data, message)

        self._stop_replaying()
        with _TRANSLATED:
            super().run_async(output_names, input_feed, finished, user_data, run_options)

    def io_binding(self) -> onnxruntime.IOBinding:
        self._stop_replaying()
        return super().io_binding()

    def create_ortvalue_from_shape_and_type(
        self, *args: Any, **kwargs: Any
    ) -> onnxruntime.OrtValue:
        self._stop_replaying()
        return super().create_ortvalue_from_shape_and_type(*args, **kwargs)

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Open the model again, rewritten for other providers."""
        if providers and provider_options is not None:
            providers = list(zip(providers, provider_options, strict=True))
        self._reopen(self._request, providers)

    def _reopen(self, request: Request, wanted: Sequence[ProviderArgument] | None) -> None:
        self._stop_replaying()
        # A failure must leave this session as it was.
        other = Session(request, wanted)
        self.__dict__.update(vars(other))
        other._replayer = None

    def _stop_replaying(self) -> None:
        """Give up CUDA graphs, because the caller may now hold memory that they would overwrite."""
        if self._replayer is not None and self._replayer.active:
            with self._lock:
                self._replayer.stop()

    def _run_checked(
        self, run_options: onnxruntime.RunOptions | None, run: Callable[..., _Result], *args: object
    ) -> _Result:
        """Call one of ONNX Runtime's own ways to run, and raise if a kernel met a bad index."""
        if self._device_id is None:
            with _TRANSLATED:
                return run(*args)
        self._stop_replaying()
        waits = run_options is None or config_entry(run_options, SKIP_SYNCHRONIZATION) != "1"
        watch = (self._watch or faults.thread_watch("onnxruntime")) if waits else _NOTHING
        with self._lock, watch, _TRANSLATED:
            return run(*args)

    def _run_on_gpu(
        self,
        output_names: Sequence[str],
        inputs: Inputs,
        run_options: onnxruntime.RunOptions | None,
    ) -> list[Array]:
        if self._device_id is None:
            raise UnpoolError(
                f"an input is on the GPU, but this session runs on {self.get_providers()[0]}"
            )
        if self._has_own_graph:
            raise UnpoolError("with enable_cuda_graph=1, tensors on the GPU need an I/O binding")
        with (device := cuda_driver.Device(self._device_id)):
            return gpu_tensors.run(self, device, output_names, inputs, run_options)

    def _open(self, wanted: Sequence[ProviderArgument] | None) -> None:
        """Create the session on the first of the wanted providers that works."""
        in_options = not wanted and has_providers(self._request.options)
        chosen = [Provider("", {})] if in_options else providers.parse(wanted)
        failures: list[UnpoolError] = []
        for position, provider in enumerate(chosen):
            try:
                self._open_on(provider, chosen[position + 1 :])
                break
            except providers.UnavailableError as error:
                failures.append(error)
        else:
            raise failures[0]
        for failure in failures:
            _logger.warning("%s; using %s", failure, self.get_providers()[0])
        source = self._request.source  # ONNX Runtime would keep our temporary copy.
        self._model_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        if len(chosen) > 1:
            self.enable_fallback()
        else:
            self.disable_fallback()

    def _open_on(self, provider: Provider, others: list[Provider]) -> None:
        """Create the session from the rewritten model, or else from the original."""
        others = providers.load(provider, others, self._request.options)
        refusal = None
        with ExitStack() as files:
            for candidate in candidates(self._request, provider, files):
                try:
                    self._create(candidate, others)
                except UnpoolError as error:
                    if candidate.is_rewritten and not isinstance(error, providers.UnavailableError):
                        refusal = str(error)
                        continue
                    if candidate.read_error is not None:
                        error.args = (f"{candidate.read_error}. ONNX Runtime says: {error}",)
                    raise
                if refusal:
                    _logger.warning("the model runs without unpool's optimizations: %s", refusal)
                return

    def _create(self, candidate: Candidate, others: list[Provider]) -> None:
        provider, options = candidate.provider, self._request.options
        self._replayer = replayer = self._new_replayer(candidate)
        if replayer is not None:
            stream = {"user_compute_stream": replayer.stream.handle}
            provider = Provider(provider.name, provider.options | stream)
        if not self._request.options_are_callers:
            # The provider would plan and keep one more block of memory for each shape.
            options.enable_mem_pattern = replayer is None
        in_options = provider.name in ("", TENSORRT_RTX) and has_providers(options)
        # A bad index is traced to its run through the thread that launched the kernel.
        needs_one_thread = provider.name != CPU and candidate.traits.may_fault
        sequential: AbstractContextManager[None] = _NOTHING
        if needs_one_thread and options.execution_mode != _SEQUENTIAL:
            sequential = overridden(options, execution_mode=_SEQUENTIAL)
        try:
            with sequential, captures_paused(), _TRANSLATED:
                listed = None if in_options else [tuple(entry) for entry in (provider, *others)]
                super().__init__(candidate.model, options, listed, enable_fallback=0)
        except UnpoolError as error:
            # These two types are how ONNX Runtime reports that a provider failed to start.
            if isinstance(error, RuntimeError | ValueError) and not candidate.is_rewritten:
                raise providers.UnavailableError(str(error)) from error
            raise
        if provider.name not in ("", self.get_providers()[0]):
            raise providers.failed_to_load(provider.name)
        self._output_names = tuple(output.name for output in self.get_outputs())
        self._set_up_gpu(provider)

    def _new_replayer(self, candidate: Candidate) -> Replayer | None:
        provider, options = candidate.provider, self._request.options
        if (
            provider.name != CUDA
            or self._request.cuda_graphs is False
            or not candidate.traits.replayable
            or any(name in provider.options for name in _OPTIONS_WITHOUT_GRAPHS)
            or options.execution_mode != _SEQUENTIAL
            or options.enable_profiling
            or config_entry(options, "session.use_env_allocators") == "1"
            or not hasattr(self, "get_input_memory_infos")  # ONNX Runtime before 1.23
        ):
            return None
        try:
            device = cuda_driver.Device(int(provider.options.get("device_id", 0)))
        except (cuda_driver.CudaError, ValueError):
            return None  # ONNX Runtime will report the bad device.
        return Replayer(device, candidate.traits, self._request.cuda_graphs is None)

    def _set_up_gpu(self, provider: Provider) -> None:
        """Choose how runs are locked and watched for bad indices."""
        self._lock: AbstractContextManager[object] = _NOTHING
        self._watch: faults.Watch | None = None
        self._device_id: int | None = None
        active = [name for name in self.get_providers() if name in (CUDA, *TENSORRT_PROVIDERS)]
        if not active:
            return
        settings = provider.options | self.get_provider_options().get(active[0], {})
        self._device_id = int(settings.get("device_id", 0))
        self._has_own_graph = is_on(settings.get("enable_cuda_graph"))
        copies = [libraries.load("onnxruntime")]
        if active[0] != CUDA:
            from unpool.trt.messages import fault_libraries

            copies += fault_libraries()
        if self._replayer is not None or self._has_own_graph or active[0] != CUDA:
            # A graph reports to the watch that it was captured in, so all threads share that one.
            self._lock = other_threads.Lock()
            self._watch = faults.Watch(copies, replays_graphs=True)
        if self._replayer is not None:
            # The stream is ours, so these options must not pass it on to another session.
            reported = self.get_provider_options()[CUDA]
            reported.update(user_compute_stream="0", has_user_compute_stream="0")
            # A tensor that the provider wants on the CPU is copied outside the stream.
            places = (*self.get_input_memory_infos(), *self.get_output_memory_infos())
            if any(place.name != "Cuda" for place in places):
                self._replayer.stop()
