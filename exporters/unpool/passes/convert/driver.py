"""Running the rewrites over a model."""

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.builder import import_domain, opset_of, remove_dead
from unpool.io import model_files
from unpool.io.atomic import PathLike
from unpool.io.traversal import all_graphs
from unpool.passes import portable
from unpool.passes.annotations import DropUnprovenShapes
from unpool.passes.convert import (
    adaptive_max_pool,
    annotations,
    forms,
    max_pool,
    max_unpool,
    nearest_exact,
    nearest_upsample,
    reflection_pad,
)
from unpool.passes.convert.context import Context, Rewrite
from unpool.passes.report import Report, check_target, families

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
    model = model_files.load(source)
    report = convert_model(model, target=target, ops=ops)
    model_files.save(model, destination)
    return report


def convert_model(
    model: ir.Model, *, target: str | None = None, ops: str | Iterable[str] | None = None
) -> Report:
    """`convert` for a model in memory, which it changes."""
    target, chosen = check_target(target), families(ops)
    report, context = Report(), Context(model)
    rewrites = {op: r for r in _REWRITES if r.family in chosen for op in r.op_types}
    candidates: dict[Rewrite, list[ir.Node]] = defaultdict(list)
    for graph in all_graphs(model):
        opset = opset_of(model, graph)
        for node in (node for node in graph if node.domain == ""):
            defined, rewrite = forms.check(node, opset), rewrites.get(node.op_type)
            if rewrite is not None and defined:
                candidates[rewrite].append(node)
            elif rewrite is not None:
                report.add_left(rewrite.family, _name(node), f"opset {opset} has no such node")
    for rewrite in _REWRITES:
        for node in candidates[rewrite]:
            if node.graph is not None:
                _attempt(context, rewrite, node, report)
    if report.replaced:
        annotations.type_calls(context)
        import_domain(model)
        DropUnprovenShapes()(model)
    if target == "portable":
        portable.lower(model, report)
    return report


def _name(node: ir.Node) -> str | None:
    return node.name or next((output.name for output in node.outputs), None)


def _attempt(context: Context, rewrite: Rewrite, node: ir.Node, report: Report) -> None:
    name = _name(node)
    context.begin()
    try:
        new = rewrite.apply(context, node)
    except UnpoolError as reason:
        context.undo()
        report.add_left(rewrite.family, name, str(reason))
        return
    if new is not None:
        remove_dead(context.replaced)
        report.add_replaced(rewrite.family, name, new.op_type)
