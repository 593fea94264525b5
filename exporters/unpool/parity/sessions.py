"""Running a graph in ONNX Runtime with inner values read or replaced."""

import ctypes
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from unpool.errors import import_optional
from unpool.io import model_files
from unpool.io.atomic import PathLike
from unpool.ort import session as runtime

Source = PathLike | bytes
Provider = tuple[str, dict[str, Any]]


class Session:
    """Gives its outputs by name, and takes bfloat16."""

    def __init__(self, source: Source, provider: Provider, *, optimize: bool) -> None:
        self._ort = import_optional("onnxruntime", "cpu")
        options = self._ort.SessionOptions()
        options.log_severity_level = 4  # errors are raised, and reported once
        self._session = runtime.session(source, [provider], options, optimize=optimize)
        self._session.disable_fallback()
        self.provider: str = self._session.get_providers()[0]

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self._session.get_outputs()
        if any("bfloat16" in port.type for port in (*self._session.get_inputs(), *outputs)):
            wrapped = {name: self._wrap(array) for name, array in feed.items()}
            results = list(map(_unwrap, self._session.run_with_ort_values(None, wrapped)))
        else:
            results = self._session.run(None, dict(feed))
        pairs = zip(outputs, results, strict=True)
        return {port.name: array for port, array in pairs if isinstance(array, np.ndarray)}

    def _wrap(self, array: np.ndarray) -> Any:
        if array.dtype != ml_dtypes.bfloat16:
            return self._ort.OrtValue.ortvalue_from_numpy(array)
        wrap = self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type
        return wrap(array.view(np.uint16), int(ir.DataType.BFLOAT16))


def _unwrap(value: Any) -> np.ndarray | None:
    if not value.is_tensor():
        return None
    if value.element_type() != ir.DataType.BFLOAT16:
        return value.numpy()
    array = np.empty(value.shape(), ml_dtypes.bfloat16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def replacement_of(name: str) -> str:
    return f"unpool_replaced_{name}"


def instrumented(
    model: ir.Model,
    provider: Provider,
    shown: Iterable[str],
    replaced: Mapping[str, np.ndarray] | None = None,
) -> Session:
    """A session that also gives the values `shown`. It edits `model`.

    The readers of a value in `replaced` read the new input `replacement_of(name)` in its place.
    """
    graph = model.graph
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    for name, array in (replaced or {}).items():
        kind = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        graph.inputs.append(new := ir.Value(name=replacement_of(name), type=kind))
        for node, i in values[name].uses():
            node.replace_input_with(i, new)
    for name in dict.fromkeys(shown):
        if not values[name].is_graph_output():
            graph.outputs.append(values[name])
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model_files.save(model, path := Path(folder, "model.onnx"))
        return Session(path, provider, optimize=False)
