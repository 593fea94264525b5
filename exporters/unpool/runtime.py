"""ONNX Runtime sessions with the `ai.unpool` operators."""

import os
from collections.abc import Sequence
from typing import Any

from unpool import libraries
from unpool.dependencies import need


def register(session_options: Any) -> Any:
    session_options.register_custom_ops_library(str(libraries.path("onnxruntime")))
    return session_options


def session(
    model: str | os.PathLike[str] | bytes,
    providers: Sequence[Any] | None = None,
    sess_options: Any = None,
    *,
    optimize: bool = True,
) -> Any:
    ort = need("onnxruntime", "cpu")
    options = register(sess_options or ort.SessionOptions())
    return ort.InferenceSession(model, options, providers or ["CPUExecutionProvider"])
