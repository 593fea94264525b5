"""`export`: torch.onnx.export with our operators, a report, and a file that is whole or absent."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import IdentityEliminationPass

from unpool.errors import UnpoolError
from unpool.graph.nodes import is_ours
from unpool.io.atomic import PathLike
from unpool.io.model_files import save
from unpool.passes.portable import lower
from unpool.passes.report import Report, check_target, families, family_of
from unpool.pytorch import sizes
from unpool.pytorch.calls import Refused
from unpool.pytorch.tracing import TakesGradients, Tracer, unsolved_constraints_allowed
from unpool.pytorch.translation import Translator


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any,
    path: PathLike,
    *,
    target: str | None = None,
    ops: Iterable[str] | None = None,
    external_data: bool = False,
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    **keywords: Any,
) -> Report:
    """Write `model` as an ONNX file. The other keywords are those of torch.onnx.export.

    `target="portable"` writes only standard operators. `ops` selects the families to replace.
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

    result = _translate(model, args, translator, keywords)
    report = _finish(result, translator)
    if target == "portable":
        lower(result, report)

    graph = result.graph
    if keep_initializers_as_inputs:
        graph.inputs.extend(graph.initializers.values())
    if not export_params:
        graph.initializers.clear()
    with TemporaryDirectory() if external_data else nullcontext() as staging:
        if staging:  # `save` keeps external weights external
            ir.external_data.unload_from_model(result, staging, "weights", size_threshold_bytes=256)
        save(result, path)
    return report


def _translate(model: Any, args: Any, translator: Translator, keywords: Any) -> ir.Model:
    table = translator.table() | (keywords.get("custom_translation_table") or {})
    keywords = {"verbose": False} | keywords | {"custom_translation_table": table}

    def attempt(gradients: bool) -> Any:
        is_module = isinstance(model, torch.nn.Module)
        with Tracer(translator.families, gradients).watching(model) if is_module else nullcontext():
            return torch.onnx.export(model, args, None, **keywords)

    try:
        with nullcontext() if keywords["verbose"] else _quiet(), unsolved_constraints_allowed():
            try:
                program = attempt(gradients=False)
            except TakesGradients:
                program = attempt(gradients=True)
    except Refused as refusal:
        raise UnpoolError(f"cannot export the model: {refusal}") from refusal
    except Exception as error:
        raise UnpoolError(f"PyTorch cannot export the model: {_cause(error)}") from error
    _refuse_baked_windows(program.exported_program)
    return program.model


def _refuse_baked_windows(program: torch.export.ExportedProgram) -> None:
    """PyTorch turns an adaptive pool that we left into a pool with the example's window."""
    for node in program.graph.nodes:
        name = str(node.target).removeprefix("aten.max_pool")
        if name[0].isdigit() and "adaptive_max_pool" in str(node.meta.get("original_aten")):
            size = sizes.spatial(node.args[0].meta["val"], rank=int(name[0]))
            if not all(isinstance(n, int) for n in size):
                raise UnpoolError(
                    "PyTorch's own export of an adaptive pool is right only at the example's size; "
                    "add adaptive_max_pool to `ops`"
                )


def _cause(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, UnpoolError):
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:500]}"


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide what PyTorch says about its own affairs. Warnings about the model still show."""
    names = "torch.onnx._internal.exporter._registration", "onnx_ir._convenience"
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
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
