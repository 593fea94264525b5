"""Running a model in ONNX Runtime, with inner values read or replaced."""

import ctypes
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from unpool.errors import UnpoolError, import_optional
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.ort.providers import PROVIDERS
from unpool.ort.session import session
from unpool.parity import graphs
from unpool.parity.emulation import emulate

Provider = tuple[str, dict[str, Any]]  # a provider's name and options
CPU: Provider = (PROVIDERS["cpu"], {})


class Session:
    """A session that gives its tensor outputs by name, and handles bfloat16."""

    def __init__(self, model: ir.Model, provider: Provider, *, optimize: bool) -> None:
        self._ort = import_optional("onnxruntime", "cpu")
        self.emulates_bfloat16 = False
        try:
            self._session = self._open(model, provider, optimize)
        except UnpoolError:
            if provider[0] != CPU[0] or "bfloat16" not in graphs.computes_in(model):
                raise
            self.emulates_bfloat16 = True
            self._session = self._open(emulate(model, ir.DataType.BFLOAT16), provider, optimize)
        self._session.disable_fallback()
        self.provider: str = self._session.get_providers()[0]

    def _open(self, model: ir.Model, provider: Provider, optimize: bool) -> Any:
        def open_with(entry: str) -> Any:
            options = self._ort.SessionOptions()
            options.log_severity_level = 4  # errors are raised, and reported once
            # Several sessions are open at once, and each would keep its threads spinning.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            options.add_session_config_entry(entry, "1")
            return session(model, [provider], options, optimize=optimize, cuda_graphs=False)

        # Either entry keeps int8 sums from overflowing, as they do on some processors. The first
        # keeps the integer kernels, but ONNX Runtime fails with it where two nodes share a weight.
        try:
            return open_with("session.x64quantprecision")
        except UnpoolError:
            if not any(is_standard(node, "DequantizeLinear") for node in model.graph):
                raise
            return open_with("session.disable_quant_qdq")

    def output_types(self) -> dict[str, ir.DataType]:
        """Return the element types of the tensor outputs, as ONNX Runtime infers them."""
        types = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
        return {y.name: types[y.type] for y in self._session.get_outputs() if y.type in types}

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self._session.get_outputs()
        if any("bfloat16" in each.type for each in (*self._session.get_inputs(), *outputs)):
            wrapped = {name: self._wrap(array) for name, array in feed.items()}
            results = list(map(_unwrap, self._session.run_with_ort_values(None, wrapped)))
        else:
            results = self._session.run(None, dict(feed))
        pairs = zip(outputs, results, strict=True)
        return {output.name: array for output, array in pairs if isinstance(array, np.ndarray)}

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


def instrument(
    model: ir.Model, shown: Iterable[str | None], replaced: Mapping[str, np.dtype] | None = None
) -> ir.Model:
    """Make the values `shown` outputs of `model`, and return it.

    The readers of a value in `replaced` read the new input `replacement_of(name)` in its place.
    """
    graph = model.graph
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    shapes = ShapeAnalysis(model)
    ranks = {name: shapes[values[name]].rank for name in replaced or ()}
    for name, dtype in (replaced or {}).items():
        kind = ir.TensorType(ir.DataType.from_numpy(dtype))
        # ONNX Runtime 1.23 crashes on a MaxUnpool whose indices have no rank.
        shape = None if ranks[name] is None else ir.Shape([None] * (ranks[name] or 0))
        graph.inputs.append(new := ir.Value(name=replacement_of(name), type=kind, shape=shape))
        for node, i in values[name].uses():
            node.replace_input_with(i, new)
    for name in dict.fromkeys(filter(None, shown)):
        if not values[name].is_graph_output():
            graph.outputs.append(values[name])
    return model
