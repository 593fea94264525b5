"""Rewriting a model for a provider, and putting it in a form that ONNX Runtime can open."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import onnxruntime

from unpool.errors import UnpoolError
from unpool.graph.nodes import is_ours, is_standard
from unpool.io import model_files, weights
from unpool.io.atomic import scratch_folder
from unpool.io.model_files import ModelSource, UnsupportedModelError
from unpool.io.traversal import all_graphs
from unpool.ort import blocked_layout
from unpool.ort.convolutions import use_cudnn
from unpool.ort.nhwc import UseNhwcKernels
from unpool.ort.options import config_entry, probe
from unpool.ort.passes import is_on, required_options, rewrite_for
from unpool.ort.providers import CPU, CUDA, TENSORRT_PROVIDERS, Provider
from unpool.ort.traits import Traits, reads_codes, traits_of
from unpool.passes.base import run_passes
from unpool.passes.convert import convert_model
from unpool.passes.convert.driver import replace_operators
from unpool.passes.optimize.channel_blocks import Marks

# A model with more bytes of weights than this goes through a temporary file. As bytes it would
# stay in memory beside the copies that ONNX Runtime makes while it loads.
_LARGE = 8 << 20
# With these settings ONNX Runtime reads or writes files that belong with the original model.
_ENTRIES_WITH_FILES = ("session.model_external_initializers_file_folder_path", "ep.context_enable")
_OPTIONS_WITH_FILES = ("trt_dump_ep_context_model", "trt_weight_stripped_engine_enable")

_logger = logging.getLogger(__name__)


class Request(NamedTuple):
    """The arguments of `session`, except the providers."""

    source: ModelSource
    options: onnxruntime.SessionOptions
    options_are_callers: bool
    optimize: bool
    cuda_graphs: bool | None = None
    calls_cudnn: bool = True  # Or else convolutions are left to the CUDA provider.


class Candidate(NamedTuple):
    """Something to create a session from."""

    model: str | bytes  # A path, or a serialized model.
    provider: Provider  # With the options that the model needs.
    traits: Traits
    is_rewritten: bool = False
    # Why unpool could not read the model. If ONNX Runtime cannot either, this says more.
    read_error: UnpoolError | None = None
    marks: Marks | None = None  # If set, the model must still go through `blocked_layout.finish`.


def candidates(request: Request, provider: Provider, files: ExitStack) -> Iterator[Candidate]:
    """Yield the rewritten model if there is one, and then the original.

    Args:
        request: What the caller asked for.
        provider: The first provider. Its name is empty if the session options select it.
        files: Temporary files are removed when this is closed.

    Raises:
        UnpoolError: The model is missing or damaged.
    """
    for optimize in (request.optimize, False):
        with _garbage_collector_paused():
            candidate, is_large = _prepare(request._replace(optimize=optimize), provider, files)
        if is_large:
            gc.collect()  # A graph is full of reference cycles, which keep its weights in memory.
        if candidate is not None and candidate.marks:
            with _garbage_collector_paused():
                candidate = _in_blocked_layout(candidate, candidate.marks, request, files)
            if is_large:
                gc.collect()
        if candidate is not None:
            yield candidate
            if not candidate.is_rewritten:
                return


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Save half the time on a large graph, which the collector would otherwise scan repeatedly."""
    if was_enabled := gc.isenabled():  # If not, another thread may be about to enable it again.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _in_blocked_layout(
    candidate: Candidate, marks: Marks, request: Request, files: ExitStack
) -> Candidate | None:
    model = blocked_layout.finish(candidate.model, marks, request.options, files)
    stored = _store(model, False, request, candidate.provider, files)
    return None if stored is None else candidate._replace(model=stored, marks=None)


def _prepare(
    request: Request, provider: Provider, files: ExitStack
) -> tuple[Candidate | None, bool]:
    """Return a candidate, or None if rewriting failed, and whether the weights are large."""
    source = request.source
    try:
        model = model_files.load(source)
    except UnsupportedModelError as error:
        if isinstance(source, ir.Model):
            raise
        return Candidate(_as_given(source), provider, Traits(), read_error=error), True
    is_large = sum(tensor.nbytes for tensor, _ in weights.slots(model)) > _LARGE
    codes_are_proven = not reads_codes(model)
    provider, is_rewritten = Provider(provider.name, dict(provider.options)), False
    target, may_rewrite = _read_settings(request, model, provider)
    if target.name in TENSORRT_PROVIDERS:
        may_rewrite &= _register_plugins(model, target.name)
    traits, marks = None, None
    if may_rewrite:
        description = model.doc_string
        try:
            is_rewritten = _rewrite(model, target)
            traits = traits_of(model, codes_are_proven)
            if provider.name == CUDA:
                if request.calls_cudnn:
                    is_rewritten |= use_cudnn(model, provider.options, request.options)
                is_rewritten |= _keep_sizes_on_the_cpu(model, provider.options)
            if provider.name == CPU and (marks := blocked_layout.mark(model, request.options)):
                is_rewritten = True
        except Exception as error:  # The original may still run, so no error here is final.
            _logger.warning("the model runs without unpool's optimizations: %s", error)
            return None, is_large
        model.doc_string = description  # The caller reads it with `get_modelmeta`.
    traits = traits or traits_of(model, codes_are_proven)
    if provider.name == CUDA and required_options(model):
        provider.options.setdefault("prefer_nhwc", 1)
    if not is_rewritten and not isinstance(source, ir.Model | onnx.ModelProto):
        return Candidate(_as_given(source), provider, traits), is_large
    if (stored := _store(model, is_large, request, provider, files)) is not None:
        return Candidate(stored, provider, traits, is_rewritten, marks=marks), is_large
    problem = "it is larger than 2 GB and cannot be written to a temporary folder (see TMPDIR)"
    if not is_rewritten:
        raise UnpoolError(f"the model cannot be given to ONNX Runtime: {problem}")
    _logger.warning("the model runs without unpool's optimizations: %s", problem)
    return None, is_large


def _as_given(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> str | bytes:
    if isinstance(source, onnx.ModelProto):
        return source.SerializeToString()
    return os.fspath(source)


def _read_settings(request: Request, model: ir.Model, provider: Provider) -> tuple[Provider, bool]:
    """Return the first provider, and whether the caller's settings allow rewriting the model."""
    may_rewrite = (
        request.optimize
        and not any(name in provider.options for name in _OPTIONS_WITH_FILES)
        and all(config_entry(request.options, key) in ("", "0") for key in _ENTRIES_WITH_FILES)
    )
    if not provider.name or (may_rewrite and request.options_are_callers):
        names = {name for graph in all_graphs(model) for name in graph.initializers}
        contents = probe(request.options, names)
        may_rewrite &= not contents.supplies_weights  # A rewrite would use those of the file.
        if not provider.name:  # A provider in the options can be given no further settings.
            provider = Provider(contents.provider or "", {"prefer_nhwc": 0})
    return provider, may_rewrite


def _register_plugins(model: ir.Model, provider: str) -> bool:
    """Register the TensorRT plugins if the model has use for them. Return whether that was done."""
    from unpool.ort import tensorrt

    nodes = (node for graph in all_graphs(model) for node in graph)
    needs_plugins = any(is_ours(node) or is_standard(node, "MaxUnpool") for node in nodes)
    return needs_plugins and tensorrt.register_plugins(provider)


def _rewrite(model: ir.Model, provider: Provider) -> bool:
    """Convert and optimize a model in place, and return whether it changed."""
    if provider.name in (CPU, CUDA):
        ops = blocked_layout.families_to_convert(model) if provider.name == CPU else None
        converted = bool(replace_operators(model, ops, keep_results=True).replaced)
        return rewrite_for(model, provider.name, provider.options) or converted
    if provider.name not in TENSORRT_PROVIDERS:
        return False  # Our nodes would split a graph that another provider can run whole.
    from unpool.trt.preparation import prepare

    # TensorRT has layers of its own for the other standard operators, and can fuse those.
    if any(is_standard(node, "MaxUnpool") for graph in all_graphs(model) for node in graph):
        convert_model(model, ops=("max_pool", "max_unpool"), keep_results=True)
    prepare(model)
    return True


def _has_dynamic_shapes(model: ir.Model) -> bool:
    shapes = (value.shape for value in model.graph.inputs)
    return not all(s is not None and s.is_static() and -1 not in s.numpy() for s in shapes)


def _keep_sizes_on_the_cpu(model: ir.Model, options: dict[str, Any]) -> bool:
    """Do without `prefer_nhwc` where it would move sizes to the GPU. Return whether it was done."""
    if not is_on(options.get("prefer_nhwc")) or not _has_dynamic_shapes(model):
        return False
    if not any(is_standard(node, "Shape") for node in model.graph):
        return False
    options["prefer_nhwc"] = 0
    return run_passes(model, [UseNhwcKernels()])


def _store(
    model: ir.Model, is_large: bool, request: Request, provider: Provider, files: ExitStack
) -> str | bytes | None:
    """Return the path of a temporary copy of the model, or its bytes, or None if neither works."""
    # From a file, external weights stay external: ONNX Runtime maps them, and it reports an error
    # if the options supply their data file. TensorRT's engine cache tells models apart by name.
    has_external = bool(model_files.external_tensors(model))
    wants_file = is_large or has_external or provider.name in TENSORRT_PROVIDERS
    # A model that ONNX Runtime saves would refer to the temporary data file.
    if wants_file and not request.options.optimized_model_filepath:
        source = request.source
        name = Path(source).name if isinstance(source, str | os.PathLike) else "model.onnx"
        try:
            folder = files.enter_context(scratch_folder())
            model_files.save_temporary(model, path := Path(folder, name))
        except OSError as error:
            _logger.info("the model cannot be written to a temporary folder: %s", error)
        else:
            return str(path)
    return model_files.to_bytes(model)
