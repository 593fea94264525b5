"""Opening ONNX Runtime sessions that have the `ai.unpool` operators."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from unpool.errors import import_optional
from unpool.native import libraries
from unpool.ort.providers import (
    PROVIDERS,
    ProviderArgument,
    best_device,
    cuda_unavailable_reason,
)

if TYPE_CHECKING:
    import onnxruntime

    from unpool.io.model_files import ModelSource

__all__ = ["PROVIDERS", "best_device", "cuda_unavailable_reason", "register", "session"]


def register(session_options: "onnxruntime.SessionOptions") -> "onnxruntime.SessionOptions":
    """Add the `ai.unpool` operators to session options, for a session that you create yourself.

    Returns:
        The same options.

    Raises:
        UnpoolError: The operator library was not built.
    """
    session_options.register_custom_ops_library(os.fspath(libraries.path("onnxruntime")))
    return session_options


def session(
    model: "ModelSource",
    providers: Sequence[ProviderArgument] | None = None,
    sess_options: "onnxruntime.SessionOptions | None" = None,
    *,
    optimize: bool = True,
    cuda_graphs: bool | None = None,
) -> "onnxruntime.InferenceSession":
    """Open a model in ONNX Runtime, with the `ai.unpool` operators and optimizations.

    Args:
        model: A path, the bytes of a file, an `onnx.ModelProto` or an `onnx_ir.Model`. It may be a
            standard model, or one from `export` or `convert`. It is not changed.
        providers: As in ONNX Runtime. The default is the providers in `sess_options` if there are
            any, or else CUDA where it can run, or else the CPU.
        sess_options: As in ONNX Runtime. The operators are added to them.
        optimize: Whether to convert and optimize the model for the first provider. The results
            stay the same to within rounding.
        cuda_graphs: Whether `run` replays CUDA graphs where the model allows it. By default it
            does, but captures a graph only while the process's other threads are at rest.

    Returns:
        An `onnxruntime.InferenceSession`. Its `run` also takes PyTorch and CuPy tensors on the GPU.

    Raises:
        UnpoolError: The model cannot be opened, or none of the providers can run.
    """
    onnxruntime = import_optional("onnxruntime", "cpu")
    from unpool.ort.inference import Session
    from unpool.ort.preparation import Request

    options = register(sess_options or onnxruntime.SessionOptions())
    request = Request(model, options, sess_options is not None, optimize, cuda_graphs)
    return Session(request, providers)
