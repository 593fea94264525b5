"""`export`: torch.onnx.export with our operators, a report, and a file that is whole or absent."""

import logging
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import IdentityEliminationPass

from unpool.errors import UnpoolError
from unpool.graph.builder import import_domain
from unpool.graph.nodes import is_ours
from unpool.io.atomic import PathLike, check_writable, scratch_folder
from unpool.io.model_files import save
from unpool.passes.convert import convert_model
from unpool.passes.portable import lower
from unpool.passes.precision import apply_precision, check_precision
from unpool.passes.report import Report, check_target, families, family_of
from unpool.pytorch import dynamic_axes, private
from unpool.pytorch.calls import Refused
from unpool.pytorch.failures import export_error
from unpool.pytorch.tracing import TakesGradients, Tracer
from unpool.pytorch.translation import Translator

# While PyTorch exports, it replaces the model's weights and changes settings of the whole process.
_ONE_AT_A_TIME = threading.RLock()


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any,
    path: PathLike,
    *,
    target: str | None = None,
    ops: Iterable[str] | None = None,
    precision: str | None = None,
    calibration: object = None,
    external_data: bool = False,
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    **keywords: Any,
) -> Report:
    """Write a PyTorch model as an ONNX file that uses unpool's operators.

    Exports from several threads take turns. The model must not be used while it is exported.

    Args:
        model: The module, or a program from `torch.export.export`.
        args: Example inputs: a tensor, or a tuple of the arguments of `forward`.
        path: The file to write. It is replaced only once the new one is complete.
        target: "portable" writes only standard operators. The default writes `ai.unpool` nodes.
        ops: The families to replace, such as "max_unpool". None replaces all.
        precision: "float16", "bfloat16" or "int8" makes a float32 model compute in that type. Its
            inputs and outputs keep their types.
        calibration: Typical inputs, as for `convert`. int8 needs them. float16 finds from them
            what would overflow, and by default uses the example.
        external_data: Whether the weights go in a second file. They always do past 2 GB.
        export_params: Whether the file holds the weights.
        keep_initializers_as_inputs: Whether the weights are also inputs of the graph.
        **keywords: Other arguments of `torch.onnx.export`, such as `dynamic_shapes`.

    Returns:
        A report of the nodes that were written, the calls that stayed standard, and the file
        that holds the weights if there is one.

    Raises:
        UnpoolError: If an argument is wrong or the model cannot be exported. The message names
            the layer where that is known.
    """
    target, translator = check_target(target), Translator(families(ops))
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise UnpoolError(f"export takes a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise UnpoolError(f"export writes to a path, not to {type(path).__name__}")
    if not keywords.get("dynamo", True):
        raise UnpoolError("export needs dynamo=True; give the legacy exporter's file to convert")
    if keywords.get("verify"):
        raise UnpoolError("PyTorch's verify=True cannot load our operators; call unpool.verify")
    check_precision(precision, calibration)
    check_writable(path)

    with _ONE_AT_A_TIME:
        result = _translate(model, args, translator, keywords)
    report = _finish(result, translator)
    if "max_unpool" in translator.families:
        _convert_scatters(result, report)
    import_domain(result)
    if precision == "float16" and calibration is None:
        calibration = _example_arrays(args, result.graph)
    report.notes += apply_precision(result, precision, calibration)
    if target == "portable":
        lower(result, report)

    graph = result.graph
    if keep_initializers_as_inputs:
        graph.inputs.extend(graph.initializers.values())
    if not export_params:
        graph.initializers.clear()
    with scratch_folder() if external_data else nullcontext() as staging:
        if staging:  # `save` keeps external weights external
            ir.external_data.unload_from_model(result, staging, "weights", size_threshold_bytes=256)
        report.data_file = save(result, path)
    return report


def _translate(model: Any, args: Any, translator: Translator, keywords: Any) -> ir.Model:
    table = translator.table() | (keywords.get("custom_translation_table") or {})
    keywords = {"verbose": False} | keywords | {"custom_translation_table": table}

    def attempt(gradients: bool) -> Any:
        is_module = isinstance(model, torch.nn.Module)
        with Tracer(translator.families, gradients).watching(model) if is_module else nullcontext():
            return torch.onnx.export(model, args, None, **keywords)

    quiet = nullcontext() if keywords["verbose"] else _quiet()
    try:
        if isinstance(model, torch.export.ExportedProgram):
            dynamic_axes.check_program(model, translator.families)
        with quiet, private.unsolved_constraints_allowed():
            try:
                program = attempt(gradients=False)
            except TakesGradients:
                program = attempt(gradients=True)
    except (Refused, Exception) as error:
        raise export_error(error, model) from error
    dynamic_axes.declare_fixed_axes(program.model.graph)
    dynamic_axes.separate_names(program.model)
    return program.model


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide what PyTorch says about its own internals. Warnings about the model still show."""
    levels = {logger: logger.level for logger in map(logging.getLogger, private.EXPORTER_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.filterwarnings("ignore", "# ('dynamic_axes' is not|The axis name)")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _example_arrays(args: Any, graph: ir.Graph) -> tuple[np.ndarray, ...] | None:
    """Return the example as the graph's inputs, if it is simply one tensor for each."""
    tensors = args if isinstance(args, tuple) else (args,)
    if len(tensors) != len(graph.inputs) or not all(
        isinstance(tensor, torch.Tensor) and tensor.dtype != torch.bfloat16 for tensor in tensors
    ):
        return None
    return tuple(tensor.numpy(force=True) for tensor in tensors)


def _convert_scatters(model: ir.Model, report: Report) -> None:
    """Replace the unpools that the model's author wrote as a scatter into zeros."""
    nodes = list(model.graph.all_nodes())
    if any(map(is_ours, nodes)) and any(node.op_type.startswith("Scatter") for node in nodes):
        converted = convert_model(model, ops=["max_unpool"], keep_results=True)
        report.replaced += converted.replaced
        report.left += converted.left


def _finish(model: ir.Model, translator: Translator) -> Report:
    """Drop the indices that nothing reads, and say what became of each call."""
    report = Report()
    for family, node, reason in translator.left:
        report.add_left(family, node.name, reason)
    IdentityEliminationPass()(model)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in filter(is_ours, graph.all_nodes()):
            report.add_replaced(family_of(node.op_type), node.name, node.op_type)
            indices = node.outputs[-1]
            if len(node.outputs) > 1 and not (indices.uses() or indices.is_graph_output()):
                node.resize_outputs(1)
                del node.attributes["return_indices"]
    return report
