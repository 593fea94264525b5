"""From an .onnx file to an engine."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from unpool.errors import UnpoolError, install_command, quoted
from unpool.io import model_files
from unpool.io.atomic import PathLike, atomic_path
from unpool.native import libraries
from unpool.trt import loader, messages, packages, plugin
from unpool.trt.preparation import prepare
from unpool.trt.profiles import Shapes, make_profile
from unpool.trt.progress import progress_monitor


def build_engine(
    onnx: PathLike, engine: PathLike, shapes: Shapes | None = None, *, embed_plugins: bool = False
) -> None:
    """Build a strongly typed engine. A stock model that TensorRT refuses is converted first.

    `shapes` gives (min, opt, max), or the one shape, of each dynamic input. `embed_plugins` puts
    the C++ plugin library into the engine, for hosts that have nothing of unpool installed.
    """
    trt = packages.preferred()
    if embed_plugins and not libraries.find("tensorrt"):
        raise UnpoolError(f"embedding needs the C++ plugin library; {plugin.GET_CPP}")
    model = model_files.load(onnx)
    sources = [onnx, *(tensor.path for tensor in model_files.external_tensors(model))]
    if os.path.exists(engine) and any(os.path.samefile(engine, path) for path in sources):
        raise UnpoolError(f"cannot write {quoted(engine)}: that would overwrite the model")
    loader.register(trt)
    with atomic_path(engine) as temporary:
        builder = create_builder(trt)
        # The parser owns the weights, so it must outlive the build.
        network, _parser = _parse_or_convert(trt, builder, model, quoted(onnx))
        config = builder.create_builder_config()
        config.add_optimization_profile(make_profile(builder, network, shapes or {}))
        if embed_plugins:
            config.plugins_to_serialize = [str(libraries.path("tensorrt"))]
        messages.forget()
        with progress_monitor(trt) as config.progress_monitor:
            plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise messages.failure(f"TensorRT could not build {quoted(onnx)}")
        temporary.write_bytes(plan)


def create_builder(trt: Any) -> Any:
    if not hasattr(trt, "Builder"):
        raise UnpoolError(f"{trt.__name__} has no builder; run {install_command('tensorrt')}")
    try:
        return trt.Builder(messages.logger(trt))
    except TypeError as error:  # how the bindings report a null builder, as without a GPU
        raise messages.failure("TensorRT's builder did not start") from error


def _parse_or_convert(trt: Any, builder: Any, model: ir.Model, label: str) -> tuple[Any, Any]:
    network, parser = parse(trt, builder, model)
    if network is None and _convert(model, label):
        network, parser = parse(trt, builder, model)
    if network is None:
        errors = map(parser.get_error, range(parser.num_errors))
        causes = (f"{e.node_operator()} node {e.node_name()!r}: {e.desc()}" for e in errors)
        raise messages.failure(f"TensorRT refuses {label}", causes)
    return network, parser


def _convert(model: ir.Model, label: str) -> bool:
    """Tells whether anything was replaced."""
    from unpool.passes.convert import convert_model

    report = convert_model(model)
    if report.replaced or report.left:
        print(f"TensorRT refuses {label} as it is, so it is converted: {report}", file=sys.stderr)
    return bool(report.replaced)


def parse(trt: Any, builder: Any, model: ir.Model) -> tuple[Any, Any]:
    """The network, or None if the model is refused, and its parser."""
    prepare(model)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, messages.logger(trt))
    messages.forget()
    with tempfile.TemporaryDirectory(prefix="unpool-") as folder:
        model_files.save(model, path := Path(folder, "model.onnx"))
        return network if parser.parse_from_file(str(path)) else None, parser
