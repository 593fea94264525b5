"""Running the rewrites over a model."""

from collections.abc import Iterable

import onnx_ir as ir

from unpool import portable
from unpool.conversion import (
    adaptive_max_pool,
    max_pool,
    max_unpool,
    nearest_exact,
    nearest_upsample,
    reflection_pad,
)
from unpool.conversion.analysis.facts import is_standard
from unpool.conversion.context import Context, Rewrite, annotation, contradicts
from unpool.errors import UnpoolError
from unpool.files import PathLike
from unpool.graph import files
from unpool.graph.builder import all_graphs, import_domain, remove_dead
from unpool.report import Report, check_target, families

# Upsampling is first because PyTorch's sizes can differ from ONNX's, and facts are kept once shown.
# Unpooling follows pooling so that it meets indices within planes.
_REWRITES = (
    nearest_upsample.REWRITE,
    nearest_exact.REWRITE,
    reflection_pad.REWRITE,
    adaptive_max_pool.REWRITE,
    max_pool.REWRITE,
    *max_unpool.REWRITES,
)


def convert(
    source: PathLike | bytes,
    destination: PathLike,
    *,
    target: str | None = None,
    ops: str | Iterable[str] | None = None,
) -> Report:
    """Convert an .onnx file. `destination` may be `source`.

    `target` is "default" or "portable"; `ops` names the families to replace, by default all.
    """
    target, ops = check_target(target), families(ops)
    model = files.load(source)
    report = convert_model(model, target=target, ops=ops)
    files.save(model, destination)
    return report


def convert_model(
    model: ir.Model, *, target: str | None = None, ops: str | Iterable[str] | None = None
) -> Report:
    """`convert` for a model in memory, which it changes."""
    target, chosen = check_target(target), families(ops)
    report, context = Report(), Context(model)
    nodes = [node for graph in all_graphs(model) for node in graph]
    for rewrite in _REWRITES:
        for node in nodes if rewrite.family in chosen else ():
            if node.graph is not None and is_standard(node, *rewrite.op_types):
                _attempt(context, rewrite, node, report)
    if context.stale:
        _correct_annotations(context)
    if report.replaced:
        import_domain(model)
    if target == "portable":
        portable.lower(model, report)
    return report


def _attempt(context: Context, rewrite: Rewrite, node: ir.Node, report: Report) -> None:
    name = node.name or next((output.name for output in node.outputs), "")
    context.begin()
    try:
        context.check_form(node)
        new = rewrite.apply(context, node)
    except UnpoolError as reason:
        context.undo()
        report.add_left(rewrite.family, name, str(reason))
        return
    if new is not None:
        remove_dead(context.replaced)
        report.add_replaced(rewrite.family, name, new.op_type)


def _correct_annotations(context: Context) -> None:
    """ONNX's inference gives some lengths that neither PyTorch nor the runtimes do."""
    for graph in all_graphs(context.model):
        for value in (output for node in graph for output in node.outputs):
            shape = context.facts[value].shape
            if contradicts(value.shape, shape):
                value.shape = annotation(shape)
