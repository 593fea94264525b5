"""Running a model on typical inputs, to find the range of each of its float32 values."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from unpool.errors import UnpoolError, brief, import_optional
from unpool.graph import dataflow
from unpool.graph.builder import Builder
from unpool.graph.example_sizes import example_halvings
from unpool.io import feeds, model_files
from unpool.io.atomic import scratch_folder
from unpool.io.feeds import Feed, InputSpec
from unpool.native import libraries

Ranges = Mapping[str, tuple[float, float]]  # the least and the greatest element, by value name
_DYNAMIC_BATCH = 4


def random_feed(model: ir.Model) -> Feed:
    rng, halvings = np.random.default_rng(0), example_halvings(model)
    return {
        name: feeds.random_array(name, spec, feeds.example_shape(name, spec, halvings), rng)
        for name, spec in feeds.input_specs(model.graph).items()
    }


def calibration_feeds(graph: ir.Graph, calibration: Any) -> list[Feed]:
    """Turn what `apply_precision` takes into feeds. Raises UnpoolError if it does not fit."""
    if isinstance(calibration, str | os.PathLike):
        calibration = feeds.read_arrays(calibration)
    specs = feeds.input_specs(graph)
    samples = calibration if isinstance(calibration, list | Iterator) else [calibration]
    try:
        found = [
            feeds.checked_feed(specs, batch, feeds.FLOAT_TYPES)
            for sample in samples
            for batch in _batches(specs, feeds.by_name(specs, sample))
        ]
    except UnpoolError as error:
        raise UnpoolError(f"the calibration inputs do not fit: {error}") from error
    if not any(array.size for feed in found for array in feed.values()):
        raise UnpoolError("the calibration inputs are empty")
    for name, array in (item for feed in found for item in feed.items()):
        if feeds.is_float(array) and np.isnan(array).any():
            raise UnpoolError(f"the calibration input {name!r} holds NaN")
    return found


def _batches(specs: Mapping[str, InputSpec], arrays: Feed) -> list[Feed]:
    """Split samples that are stacked along the first axis. An input given once goes with all."""
    parts = {name: _split(specs[name], array) for name, array in arrays.items()}
    counts = {len(each) for each in parts.values()}
    if len(counts - {1}) > 1 or 0 in counts:
        return [arrays]
    return [
        {name: each[i % len(each)] for name, each in parts.items()}
        for i in range(max(counts, default=0))
    ]


def _split(spec: InputSpec, array: np.ndarray) -> list[np.ndarray]:
    if spec.shape is not None and array.ndim == len(spec.shape) + 1:
        return list(array)
    if not spec.shape or not array.ndim:
        return [array]
    batch = spec.shape[0]
    if not isinstance(batch, int) or not batch:
        return [array[i : i + _DYNAMIC_BATCH] for i in range(0, len(array), _DYNAMIC_BATCH)]
    # The last batch is filled up from the start.
    starts = range(0, len(array), batch)
    return [array.take(range(i, i + batch), 0, mode="wrap") for i in starts]


def measure_ranges(original: ir.Model, inputs: list[Feed]) -> Ranges:
    """Return the ranges of the main graph's float32 inputs and results, on the CPU provider.

    Raises:
        UnpoolError: ONNX Runtime is not installed, or cannot run the model on these inputs.
    """
    model = model_files.load(original)
    graph, types = model.graph, dataflow.element_types(model)
    values = [*dataflow.fed_inputs(graph), *(value for node in graph for value in node.outputs)]
    values = [value for value in values if value.name and types.get(value) is ir.DataType.FLOAT]
    if not values:
        return {}
    graph.append(end := ir.node("Identity", [values[0]]))
    builder = Builder(model, end)
    bounds = [builder.op(op, x, keepdims=0) for x in values for op in ("ReduceMin", "ReduceMax")]
    graph.remove(end, safe=True)
    graph.outputs.clear()
    graph.outputs.extend(bounds)
    runs = np.array(list(_run(model, inputs)), np.float64).reshape(len(inputs), -1, 2)
    lows, highs = np.fmin.reduce(runs[..., 0]), np.fmax.reduce(runs[..., 1])
    # An empty tensor has its least element above its greatest.
    return {
        value.name or "": (0.0, 0.0) if low > high else (float(low), float(high))
        for value, low, high in zip(values, lows, highs, strict=True)
    }


def _run(model: ir.Model, inputs: list[Feed]) -> Iterator[list[np.ndarray]]:
    ort = import_optional("onnxruntime", "cpu")
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors are raised, and reported once
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.register_custom_ops_library(os.fspath(libraries.path("onnxruntime")))
    with scratch_folder() as folder:
        model_files.save(model, path := Path(folder, "model.onnx"))
        try:
            session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
            for feed in tqdm(inputs, "calibrating", leave=False, disable=None, delay=1):
                yield session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise UnpoolError(f"ONNX Runtime cannot run the model: {brief(error)}") from error
