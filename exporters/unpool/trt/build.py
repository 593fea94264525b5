"""Building a TensorRT engine from an ONNX model."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from unpool.errors import UnpoolError, install_command, quoted
from unpool.graph.nodes import is_ours
from unpool.io import model_files
from unpool.io.atomic import PathLike, atomic_path, check_writable
from unpool.io.model_files import ModelSource
from unpool.native import libraries
from unpool.passes.convert import convert_model
from unpool.passes.precision import apply_precision, check_precision
from unpool.passes.report import Report
from unpool.trt import loader, messages, packages, plugin
from unpool.trt.parsing import Parsed, parse, refusal
from unpool.trt.preparation import prepare
from unpool.trt.profiles import Shapes, add_profiles
from unpool.trt.progress import progress_monitor
from unpool.trt.settings import Settings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildResult:
    """What `build_engine` wrote. Printing it says what the engine needs on its host."""

    path: Path
    size: int  # in bytes
    plugins: dict[str, int]  # how many layers use each of unpool's plugins
    embedded: bool  # whether the engine holds the plugin library

    @property
    def needs_library(self) -> bool:
        """Whether a host must load unpool's plugins before it loads this engine."""
        return bool(self.plugins) and not self.embedded

    def __str__(self) -> str:
        lines = [f"wrote {quoted(self.path)} ({self.size / 1e6:.2f} MB)"]
        if self.plugins:
            counts = ", ".join(f"{count} {op}" for op, count in self.plugins.items())
            lines.append(f"Plugin layers: {counts}.")
        if self.needs_library:
            lines.append(
                "The host must load unpool's plugins first: libunpool_trt.so "
                "(`unpool path tensorrt`), or unpool.load_plugins() in Python."
            )
        elif self.embedded:
            lines.append(
                "The engine holds the plugin library, so its host needs nothing of unpool, "
                "but must allow host code."
            )
        else:
            lines.append("The engine uses no plugin, so its host needs nothing of unpool.")
        return "\n".join(lines)


def build_engine(
    onnx: ModelSource,
    engine: PathLike,
    shapes: Shapes | Sequence[Shapes] | None = None,
    *,
    precision: str | None = None,
    calibration: object = None,
    plugins: str = "all",
    embed_plugins: bool = False,
    timing_cache: PathLike | None = None,
    workspace: int | None = None,
    optimization_level: int | None = None,
    before_build: Callable[[ir.Model], object] | None = None,
) -> BuildResult:
    """Build a strongly typed engine. A stock model that TensorRT refuses is converted first.

    Args:
        onnx: The model: a path, bytes, a `ModelProto` or an onnx-ir model. It is not changed.
        engine: The file to write. An existing one is replaced only if the build succeeds.
        shapes: For each dynamic input `(min, opt, max)`, or its one shape; for an input that holds
            sizes, its values. A list of such mappings makes one optimization profile of each.
        precision: "float16", "bfloat16" or "int8" makes a float32 model compute in that type. Its
            inputs and outputs keep their types.
        calibration: Typical inputs, which int8 needs and float16 can use; as in `convert`.
        plugins: "all" runs every `ai.unpool` node as a plugin. "needed" uses TensorRT's own layer
            wherever that gives the same result.
        embed_plugins: Put the C++ plugin library into the engine, for hosts without unpool.
        timing_cache: A file of layer timings. It is read if it exists, and written afterwards.
        workspace: The most scratch memory that a layer may use, in bytes.
        optimization_level: From 0, the quickest build, to 5. TensorRT's default is 3.
        before_build: Is called with the converted and cast model, which it may check or save.
            If it raises, nothing is built.

    Returns:
        The engine's size and plugins, and whether its host needs the plugin library.

    Raises:
        UnpoolError: An argument is invalid, TensorRT is missing, or it refuses the model.
    """
    trt = packages.preferred()
    if plugins not in ("all", "needed"):
        raise UnpoolError(f"plugins must be 'all' or 'needed', not {plugins!r}")
    precision = check_precision(precision, calibration)
    settings = Settings(timing_cache, workspace, optimization_level)
    if embed_plugins and not libraries.find("tensorrt"):
        raise UnpoolError(f"embedding needs the C++ plugin library; {plugin.HOW_TO_GET_CPP}")
    model = model_files.load(onnx)
    sources: list[PathLike] = [tensor.path for tensor in model_files.external_tensors(model)]
    label = "the model"
    if isinstance(onnx, str | os.PathLike):
        sources.append(onnx)
        label = quoted(onnx)
    _check_destination(engine, sources, "the model")
    if timing_cache is not None:
        _check_destination(timing_cache, [*sources, engine], "the model or the engine")

    loader.register(trt)
    builder = create_builder(trt)
    if precision != "float32" or before_build:
        # Convert first, because casts and Q/DQ nodes can hide the patterns.
        if parser_refusal(model, label, Report()):
            _convert(model, label)
        for line in apply_precision(model, precision, calibration, for_engine=True):
            _log.warning("%s", line)
        if before_build:
            before_build(model)
    parsed = _parse_or_convert(trt, builder, model, label, plugins == "needed")
    used = Counter(node.op_type for node in model.graph.all_nodes() if is_ours(node))
    config = builder.create_builder_config()
    add_profiles(builder, config, parsed.network, shapes)
    if embedded := embed_plugins and bool(used):
        config.plugins_to_serialize = [str(libraries.path("tensorrt"))]
    with settings.applied(trt, config):
        messages.forget()
        with progress_monitor(trt) as config.progress_monitor:
            plan = builder.build_serialized_network(parsed.network, config)
        if plan is None:
            raise messages.failure(f"TensorRT could not build {label}")
        with atomic_path(engine) as temporary:
            size = temporary.write_bytes(plan)
    return BuildResult(Path(engine), size, dict(used), embedded)


def create_builder(trt: Any) -> Any:
    """Return a builder of that TensorRT package, or raise UnpoolError saying why there is none."""
    if not hasattr(trt, "Builder"):
        raise UnpoolError(f"{trt.__name__} has no builder; run {install_command('tensorrt')}")
    try:
        return trt.Builder(messages.logger(trt))
    except TypeError as error:  # how the bindings report a null builder, as without a GPU
        raise messages.failure("TensorRT's builder did not start") from error


def _check_destination(destination: PathLike, others: Sequence[PathLike], what: str) -> None:
    check_writable(destination)
    for other in others:
        both_exist = os.path.exists(destination) and os.path.exists(other)
        same_name = os.path.realpath(destination) == os.path.realpath(other)
        if same_name or (both_exist and os.path.samefile(destination, other)):
            raise UnpoolError(f"cannot write {quoted(destination)}: that would overwrite {what}")


def parser_refusal(model: ir.Model, label: str, report: Report) -> str | None:
    """Return what TensorRT's parser refuses in a model, or None. The model is not changed.

    `report` is that of the model's conversion. Raises UnpoolError if there is no parser to ask.
    """
    loader.register(trt := packages.preferred())
    builder, model = create_builder(trt), model_files.load(model)
    try:
        prepare(model)
    except UnpoolError as error:
        return f"TensorRT refuses {label}: {error}"
    parsed = parse(trt, builder, model)
    return None if parsed.accepted else str(refusal(label, model, parsed, report))


def _convert(model: ir.Model, label: str) -> Report:
    if (report := convert_model(model)).replaced:
        _log.warning("TensorRT refuses %s as it is, so it is converted: %s", label, report)
    return report


def _parse_or_convert(
    trt: Any, builder: Any, model: ir.Model, label: str, prefer_builtin: bool
) -> Parsed:
    prepare(model, prefer_builtin=prefer_builtin)
    parsed = parse(trt, builder, model)
    if parsed.accepted:
        return parsed
    if (report := _convert(model, label)).replaced:
        prepare(model, prefer_builtin=prefer_builtin)
        parsed = parse(trt, builder, model)
    if not parsed.accepted:
        raise refusal(label, model, parsed, report)
    return parsed
