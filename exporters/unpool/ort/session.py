"""ONNX Runtime sessions with the `ai.unpool` operators."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from unpool import native
from unpool.errors import UnpoolError, import_optional, install_command
from unpool.io import model_files
from unpool.io.atomic import PathLike
from unpool.native import libraries
from unpool.ort.passes import PROVIDERS, rewrite_for

_RUNS = ("run", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector")


def register(session_options: Any) -> Any:
    """Add the `ai.unpool` operators to an `onnxruntime.SessionOptions`, and return it."""
    session_options.register_custom_ops_library(os.fspath(libraries.path("onnxruntime")))
    return session_options


def cuda_unavailable_reason() -> str | None:
    """Why the CUDA provider cannot run the operators here, with the remedy; None if it can."""
    if PROVIDERS["cuda"] not in import_optional("onnxruntime", "cpu").get_available_providers():
        return (
            f"this ONNX Runtime has no CUDA provider; uninstall it and run {install_command('gpu')}"
        )
    if not native.cuda_architectures():
        return "unpool was built without its CUDA kernels; reinstall it with nvcc on PATH"
    if native.cuda_device() is None:
        return "there is no NVIDIA GPU, or its driver is too old for this build"
    return None


def best_device() -> str:
    return "cpu" if cuda_unavailable_reason() else "cuda"


@cache
def _unpool_error(kind: type[Exception]) -> type[Exception]:
    return type(kind.__name__, (UnpoolError, kind), {})


def _translated(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """ONNX Runtime's errors become UnpoolError, and keep their own type too."""
    try:
        return function(*args, **kwargs)
    except UnpoolError:
        raise
    except Exception as error:
        kind: Any = type(error)
        if kind in (RuntimeError, ValueError) or kind.__module__.startswith("onnxruntime"):
            raise _unpool_error(kind)(*error.args) from None
        raise


def _checked(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return _translated(run, self, *args, **kwargs)
        finally:
            self._raise_fault()

    return checked


@cache
def _session_class() -> Any:
    ort = import_optional("onnxruntime", "cpu")

    class Session(ort.InferenceSession):  # type: ignore[name-defined]
        """Raises, in place of a result, if a GPU kernel of that run met a bad index."""

        def __init__(self, model: Any, options: Any, providers: Any) -> None:
            # Kernels are launched by the calling thread, unless the session runs in parallel.
            self._any_thread = options.execution_mode == ort.ExecutionMode.ORT_PARALLEL
            super().__init__(model, options, providers)

        def _raise_fault(self) -> None:
            libraries.raise_fault("onnxruntime", self._any_thread)

        def run_async(
            self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, **options: Any
        ) -> Any:
            def finished(results: Any, data: Any, message: str) -> None:
                try:
                    self._raise_fault()
                except UnpoolError as error:
                    results, message = [], str(error)
                callback(results, data, message)

            return super().run_async(output_names, input_feed, finished, user_data, **options)

    for name in _RUNS:
        setattr(Session, name, _checked(getattr(ort.InferenceSession, name)))
    return Session


def _choose(providers: Sequence[Any] | None) -> dict[str, dict[str, Any]]:
    """Each provider's options, best provider first."""
    ort = import_optional("onnxruntime", "cpu")
    if isinstance(providers, str):
        providers = [providers]
    chosen = {
        name: dict(options)
        for name, options in (
            (p, {}) if isinstance(p, str) else p for p in providers or [PROVIDERS[best_device()]]
        )
    }
    if PROVIDERS["cuda"] in chosen:
        if lack := cuda_unavailable_reason():
            if next(reversed(chosen)) == PROVIDERS["cuda"]:
                raise UnpoolError(lack)
            del chosen[PROVIDERS["cuda"]]  # the caller named a fallback
        elif hasattr(ort, "preload_dlls"):
            ort.preload_dlls()
    if not set(chosen) & set(available := ort.get_available_providers()):
        raise UnpoolError(f"ONNX Runtime has {', '.join(available)}, not {', '.join(chosen)}")
    return chosen


def _prepared(
    source: str | bytes, provider: str, options: dict[str, Any], optimize: bool
) -> str | bytes:
    """What to give ONNX Runtime. Opening the file here also names what is wrong with a bad one."""
    model, wanted = model_files.load(source), dict(options)
    if optimize and rewrite_for(model, provider, wanted):
        # External weights go along in the bytes. Naming their folder in the session options would
        # make the next model that is given those options read these weights.
        if (data := model_files.to_bytes(model)) is None:
            return source
        source = data
    options.update(wanted)
    return source


def session(
    model: PathLike | bytes,
    providers: Sequence[Any] | None = None,
    sess_options: Any = None,
    *,
    optimize: bool = True,
) -> Any:
    """An `onnxruntime.InferenceSession` with the operators registered.

    `providers` is as in ONNX Runtime; by default CUDA where it can run, and else the CPU. With
    `optimize` the graph is first rewritten for that provider, as `unpool.optimize` does.
    """
    ort = import_optional("onnxruntime", "cpu")
    chosen = _choose(providers)
    options = register(sess_options or ort.SessionOptions())
    source: Any = os.fspath(model) if isinstance(model, os.PathLike) else model
    with suppress(model_files.UnsupportedModelError):
        source = _prepared(source, *next(iter(chosen.items())), optimize)
    return _translated(_session_class(), source, options, list(chosen.items()))
