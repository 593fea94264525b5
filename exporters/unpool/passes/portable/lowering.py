"""Replacing each `ai.unpool` node by standard operators that give the same bits.

    before:  y = ai.unpool.ReflectionPad(x)
    after:   y = Pad<mode="reflect">(x)

pooling.py, unpooling.py, averaging.py and remapping.py show what each operator becomes.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from unpool import native
from unpool.errors import UnpoolError, printable
from unpool.graph.builder import import_domain, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_ours
from unpool.graph.shapes import ShapeAnalysis, TensorInfo, whole_ratio
from unpool.native import Role
from unpool.passes.annotations import DropUnprovenShapes, SeparateAxisNames
from unpool.passes.base import Pass, run_passes
from unpool.passes.portable import averaging, pooling, remapping, unpooling
from unpool.passes.portable.branches import tighten_branches
from unpool.passes.portable.odd_values import values_only_summed, values_with_floor
from unpool.passes.portable.operands import Operands, Pooled
from unpool.passes.portable.tensor import FLOAT, INT64, Emitter, Size, Tensor, maximum
from unpool.passes.report import Report, family_of

LOWERINGS: dict[str, Callable[[Operands], list[Tensor]]] = {
    "IndexedMaxPool": pooling.max_pool,
    "IndexedMaxPoolGrad": unpooling.pool_grad,
    "IndexedUnpool": unpooling.unpool,
    "IndexedUnpoolGrad": unpooling.unpool_grad,
    "AdaptiveMaxPool": pooling.adaptive_max_pool,
    "AdaptiveMaxPoolGrad": unpooling.pool_grad,
    "AdaptiveAvgPool": averaging.adaptive_avg_pool,
    "AdaptiveAvgPoolGrad": averaging.adaptive_avg_pool_grad,
    "PadToSize": remapping.pad,
    "PadToSizeGrad": remapping.pad_grad,
    "NearestUpsample": remapping.nearest_upsample,
    "NearestUpsampleGrad": remapping.nearest_upsample_grad,
    "ReflectionPad": remapping.pad,
    "ReflectionPadGrad": remapping.pad_grad,
    "BorderPad": remapping.pad,
    "BorderPadGrad": remapping.pad_grad,
}
_STANDARD = "standard operators"
# TensorRT only casts these, and float32 holds them exactly.
_NARROW = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.INT16)


def lower(model: ir.Model, report: Report) -> None:
    """Rewrite every `ai.unpool` node of a model in place, and list each in `report`.

    Raises:
        UnpoolError: A node has no standard form. The message names it and the cause.
    """
    _inline_functions(model)
    if nodes := [node for node in model.graph.all_nodes() if is_ours(node)]:
        _record(nodes, report)
        run_passes(model, [DropUnprovenShapes(), LowerToStandardOperators(), SeparateAxisNames()])
    import_domain(model)


class _Proven(NamedTuple):
    """A checked node, and what was proven about it before the graph began to change."""

    view: UnpoolNode
    inputs: list[TensorInfo]
    factors: tuple[int, ...]
    has_pool_size: bool
    has_floor: bool
    is_only_summed: bool


@dataclass
class _Earlier:
    """What the nodes that are already lowered tell about their outputs."""

    pools: dict[tuple[ir.Value, int, int], Pooled]  # by indices, spatial rank and inner axes
    checks: dict[ir.Value, Tensor]  # as `Operands.is_ordinary`


class LowerToStandardOperators(Pass):
    """Lower the nodes of the main graph and its subgraphs."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        original = dict.fromkeys(model.graph.all_nodes())
        nodes = [node for node in original if is_ours(node)]
        with_floor, only_summed = values_with_floor(original, shapes), values_only_summed(original)
        proven = []
        for node in nodes:
            with _naming(node):
                proven.append(_checked(node, shapes, with_floor, only_summed))
        if nodes:
            _need_opset(model, max(map(_least_opset, proven)))
        earlier = _Earlier({}, {})
        for each in proven:
            with _naming(each.view.node):
                _lower_node(model, each, earlier)
        added = [node for node in model.graph.all_nodes() if node not in original]
        remove_dead([*nodes, *added])
        tighten_branches(added)
        return len(nodes)


@contextmanager
def _naming(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except UnpoolError as error:
        label = f"{node.op_type} node '{node.name or ''}'"
        raise UnpoolError(printable(f"cannot make {label} portable: {error}")) from error


def _inline_functions(model: ir.Model) -> None:
    """Types and attributes, on which a lowering depends, can differ from call to call."""

    def holds_ours(function: ir.Function) -> bool:
        return any(
            is_ours(node) or (node.op_identifier() in model.functions and holds_ours(called(node)))
            for node in function.all_nodes()
        )

    def called(node: ir.Node) -> ir.Function:
        return model.functions[node.op_identifier()]

    for key in [key for key, f in model.functions.items() if f.domain == native.DOMAIN]:
        del model.functions[key]
    if chosen := {key for key, function in model.functions.items() if holds_ours(function)}:
        InlinePass(lambda function: function.identifier() in chosen)(model)
        for key in chosen:
            model.functions.pop(key, None)


def _record(nodes: list[ir.Node], report: Report) -> None:
    """List each node once, also if `export` or `convert` has just listed it as put in."""
    listed = Counter(entry.op_type for entry in report.replaced)
    names = {entry.node_name for entry in report.replaced}
    report.replaced[:] = [
        entry._replace(op_type=_STANDARD) if entry.op_type in LOWERINGS else entry
        for entry in report.replaced
    ]
    for node in sorted(nodes, key=lambda node: node.name not in names):
        listed[node.op_type] -= 1
        if listed[node.op_type] < 0 and node.op_type in LOWERINGS:
            report.add_replaced(family_of(node.op_type), node.name, _STANDARD)


def _least_opset(proven: _Proven) -> int:
    if 0 in np.ravel(proven.view.attributes.get("output_size", ())):
        return 14  # for the `allowzero` of Reshape
    return 13 if proven.inputs[0].dtype == ir.DataType.BFLOAT16 else 11


def _need_opset(model: ir.Model, least: int) -> None:
    """Raise the opset, provided that this changes the meaning of no node."""
    now = model.opset_imports.get("", 0)
    if now >= least:
        return
    owners = (model.graph, *(function.graph for function in model.functions.values()))
    for op_type in {n.op_type for owner in owners for n in owner.all_nodes() if n.domain == ""}:
        if onnx.defs.get_schema(op_type, least).since_version > now:
            raise UnpoolError(
                f"the portable target needs opset {least}, where {op_type} differs from that of "
                f"the model's opset {now}; raise the opset first, with onnx.version_converter"
            )
    for owner in owners:
        owner.opset_imports[""] = least


def _checked(
    node: ir.Node,
    shapes: ShapeAnalysis,
    with_floor: Container[ir.Value],
    only_summed: Container[ir.Value],
) -> _Proven:
    compact = node.attributes.get("compact")
    if node.op_type in native.table() and (
        node.op_type not in LOWERINGS or (compact and compact.value)
    ):
        raise UnpoolError("`unpool.optimize` put it in; convert the file from before that step")
    view = UnpoolNode(node)
    inputs = [TensorInfo() if value is None else shapes[value] for value in node.inputs]
    x, y = inputs[0], shapes[view.y]
    if x.dtype is None or (view.inner_axes and x.shape is None):
        raise UnpoolError(f"the {'rank' if x.dtype else 'type'} of its input cannot be inferred")
    view.check_inputs([info.dtype for info in inputs], [info.shape for info in inputs])

    factors = (0,) * view.spatial_rank
    if (
        (before := view.spatial(x.shape))
        and (after := view.spatial(y.shape))
        and not np.any(view.pads)
    ):
        factors = tuple(map(whole_ratio, after, before))
    indices = view.inputs.get("indices")
    pool = UnpoolNode.match(indices.producer() if indices else None)
    plane = view.spatial((x if view.op_type == "IndexedUnpoolGrad" else y).shape)
    has_pool_size = pool is not None and shapes.equal(pool.spatial(shapes[pool.x].shape), plane)
    return _Proven(
        view, inputs, factors, has_pool_size, view.x in with_floor, view.y in only_summed
    )


def _lower_node(model: ir.Model, proven: _Proven, earlier: _Earlier) -> None:
    view, infos = proven.view, proven.inputs
    emit, (rank, inner), dtype = Emitter(model, view.node), view.layout, infos[0].dtype or FLOAT
    inputs = [Tensor(emit, v, INT64 if i else dtype) for i, v in enumerate(view.inputs.values())]

    @cache
    def size_of(i: int, axis: int) -> Size:
        """Return the size of a spatial axis, counted from the first one."""
        if view.op.inputs[i].role is Role.SIZE:
            known, axis_of_vector = infos[i].elements, axis
        else:
            known, axis_of_vector = infos[i].shape, axis - rank - inner  # type: ignore[assignment]
        if known and isinstance(n := known[axis_of_vector], int):
            return n
        vector = inputs[i] if view.op.inputs[i].role is Role.SIZE else inputs[i].shape()
        return vector.gather(0, axis_of_vector)

    def rule_input(i: int, axis: int) -> _Floored | None:
        return _Floored(size_of(i, axis)) if axis < rank else None

    sizes = [size_of(0, axis) for axis in range(rank)]
    rule = view.output_shape(0, rank + inner, rule_input)[:rank]
    output_sizes = [n.size if isinstance(n, _Floored) else n for n in rule]
    if view.attributes.get("partial_window"):
        output_sizes = [maximum(n, 1) for n in output_sizes]

    # An inner axis moves before the spatial ones, and back.
    axes = list(range(infos[0].rank or 0))
    order = [*axes[: -1 - rank], *axes[-1:], *axes[-1 - rank : -1]]

    def transposed(tensor: Tensor, perm: list[int]) -> Tensor:
        return tensor.apply("Transpose", perm=perm) if inner else tensor

    x = transposed(inputs[0].cast(FLOAT) if dtype in _NARROW else inputs[0], order)
    operands = Operands(emit, view, x, infos[0].rank, dtype, sizes, output_sizes)
    operands.factors, operands.has_pool_size = proven.factors, proven.has_pool_size
    operands.has_elements = all(isinstance(n, int) and n for n in infos[0].shape or [0])
    operands.has_floor, operands.is_only_summed = proven.has_floor, proven.is_only_summed
    if "indices" in view.inputs:
        operands.indices = transposed(inputs[1], order)
        if pooled := earlier.pools.get((inputs[1].value, rank, inner)):
            operands.pooled = pooled.read_by(emit)
    if view.op_type.endswith("MaxPool"):
        operands.is_ordinary = emit.adopt(earlier.checks.get(view.x))
    if "size" in view.inputs and infos[-1].numbers is None and view.op_type != "NearestUpsample":
        operands.size = inputs[-1]  # an upsample's output may be larger, by its pads
    results = LOWERINGS[view.op_type](operands)
    for i, (old, result) in enumerate(zip(view.node.outputs, results, strict=True)):
        wanted = view.output_dtype(i, dtype) or dtype
        new = transposed(result, list(map(order.index, axes))).cast(wanted).value
        new.dtype = wanted
        replace_value(old, new)
        if i and operands.pooled:
            earlier.pools[new, rank, inner] = operands.pooled
        if not i and operands.is_ordinary is not None:
            earlier.checks[new] = operands.is_ordinary


@dataclass
class _Floored:
    """A size in the shape rule's arithmetic, whose `//` rounds down where ONNX's Div would not."""

    size: Size
    may_be_negative: bool = False

    def __mul__(self, factor: int) -> "_Floored":
        return _Floored(self.size * factor)

    def __add__(self, term: int) -> "_Floored":
        return _Floored(self.size + term, term < 0)

    def __floordiv__(self, divisor: int) -> "_Floored":
        rounds_up = self.may_be_negative and divisor > 1
        return _Floored((maximum(self.size, 0) if rounds_up else self.size) // divisor)
