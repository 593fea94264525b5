"""Reading what a caller has put in ONNX Runtime's session and run options."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import onnx
import onnxruntime

from unpool.ort.cuda_graph import captures_paused

SKIP_SYNCHRONIZATION = "disable_synchronize_execution_providers"

_UNLIKELY_SHAPE = [1] * 7
_NO_FILES_OR_LOGS = dict(enable_profiling=False, optimized_model_filepath="", log_severity_level=4)
_lock = threading.Lock()


def config_entry(options: onnxruntime.SessionOptions | onnxruntime.RunOptions, key: str) -> str:
    """Return a configuration entry of session or run options, or "" if it is not set."""
    try:
        if isinstance(options, onnxruntime.RunOptions):
            return options.get_run_config_entry(key)
        return options.get_session_config_entry(key)
    except RuntimeError:
        return ""


def has_providers(options: onnxruntime.SessionOptions) -> bool:
    """Return whether providers were added to the options, which ONNX Runtime 1.22 introduced."""
    return hasattr(options, "has_providers") and options.has_providers()


class Contents(NamedTuple):
    """What `probe` found in session options."""

    provider: str | None  # The first provider, if it could be found out.
    supplies_weights: bool


def probe(options: onnxruntime.SessionOptions, weight_names: Collection[str]) -> Contents:
    """Find out which provider the options select, and whether they replace any of these weights.

    ONNX Runtime has no call that tells either. This opens a model that only returns placeholders
    with the names of the weights, and checks whether the placeholders come back.
    """
    names = list(weight_names) or ["placeholder"]
    helper, dtype = onnx.helper, onnx.TensorProto.FLOAT
    outputs = [helper.make_tensor_value_info(name, dtype, _UNLIKELY_SHAPE) for name in names]
    placeholders = [helper.make_tensor(name, dtype, _UNLIKELY_SHAPE, [0]) for name in names]
    graph = helper.make_graph([], "probe", [], outputs, placeholders)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4
    try:
        with overridden(options, **_NO_FILES_OR_LOGS), captures_paused():
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, enable_fallback=0
            )
        results = session.run(None, {}, quiet)
    except Exception:  # The weights in the options do not fit the placeholders.
        return Contents(None, supplies_weights=True)
    replaced = any(list(result.shape) != _UNLIKELY_SHAPE for result in results)
    return Contents(session.get_providers()[0], replaced)


@contextmanager
def overridden(options: onnxruntime.SessionOptions, **settings: object) -> Iterator[None]:
    """Change attributes of session options within the block. Options cannot be copied."""
    with _lock:
        before = {name: getattr(options, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(options, name, value)
