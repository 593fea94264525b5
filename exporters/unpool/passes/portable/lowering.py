"""Replacing each `ai.unpool` node of a model."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from unpool import native
from unpool.errors import UnpoolError, printable
from unpool.graph.builder import import_domain, remove_dead, replace_value
from unpool.graph.nodes import attributes_of, is_ours, make_node
from unpool.graph.shapes import ShapeAnalysis, TensorInfo, annotation
from unpool.native import Role
from unpool.passes.annotations import DropUnprovenShapes
from unpool.passes.portable import pooling, remapping, unpooling
from unpool.passes.portable.call import Call, Pooled
from unpool.passes.portable.tensor import FLOAT, INT64, Emitter, Size, Tensor, maximum
from unpool.passes.report import Report, family_of

LOWERINGS: dict[str, Callable[[Call], list[Tensor]]] = {
    "IndexedMaxPool": pooling.max_pool,
    "IndexedMaxPoolGrad": unpooling.pool_grad,
    "IndexedUnpool": unpooling.unpool,
    "IndexedUnpoolGrad": unpooling.unpool_grad,
    "AdaptiveMaxPool": pooling.adaptive_max_pool,
    "AdaptiveMaxPoolGrad": unpooling.pool_grad,
    "NearestUpsample": remapping.nearest_upsample,
    "NearestUpsampleGrad": remapping.nearest_upsample_grad,
    "ReflectionPad": remapping.reflection_pad,
    "ReflectionPadGrad": remapping.reflection_pad_grad,
}
_STANDARD = "standard operators"
# TensorRT only casts these, and float32 holds them exactly.
_NARROW = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.INT16)
_Pools = dict[tuple[ir.Value, int, int], Pooled]  # by indices, spatial rank and inner axes


def lower(model: ir.Model, report: Report) -> None:
    """Rewrite every `ai.unpool` node in place, or raise UnpoolError naming one that cannot be."""
    _inline_functions(model)
    original = dict.fromkeys(model.graph.all_nodes())
    nodes = [node for node in original if is_ours(node)]
    _record(nodes, report)
    known = ShapeAnalysis(model)  # a file's own annotations may be stale
    facts = {node: [known[value] for value in _given(node)] for node in nodes}
    if nodes:
        _need_opset(model, max(_least_opset(*each) for each in facts.items()))
    pools: _Pools = {}
    for node in nodes:
        try:
            _lower_node(model, node, facts[node], pools)
        except UnpoolError as error:
            label = f"{node.op_type} node '{node.name or ''}'"
            raise UnpoolError(printable(f"cannot make {label} portable: {error}")) from error
    made = [node for node in model.graph.all_nodes() if node not in original]
    remove_dead([*nodes, *made])
    import_domain(model)
    if nodes:
        DropUnprovenShapes()(model)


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
        passes.InlinePass(lambda function: function.identifier() in chosen)(model)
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


def _given(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _least_opset(node: ir.Node, facts: list[TensorInfo]) -> int:
    if 0 in np.ravel(attributes_of(node).get("output_size", ())):
        return 14  # for the `allowzero` of Reshape
    return 13 if any(fact.dtype == ir.DataType.BFLOAT16 for fact in facts) else 11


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


def _size(tensor: Tensor, fact: TensorInfo, axis: int) -> Size:
    known = None if fact.shape is None else fact.shape[axis]
    return known if isinstance(known, int) else tensor.shape().gather(0, axis)


def _element(tensor: Tensor, fact: TensorInfo, i: int) -> Size:
    known = None if fact.elements is None else fact.elements[i]
    return known if isinstance(known, int) else tensor.gather(0, i)


def _checked(node: ir.Node, facts: list[TensorInfo]) -> ir.Node:
    """A twin of `node`, outside the graph, whose outputs have the right types and shapes."""
    if node.op_type not in native.table():
        raise UnpoolError(f"{native.DOMAIN} has no such operator")
    if native.is_optimized_form(node.op_type):
        raise UnpoolError("`unpool.optimize` put it in; convert the file from before that step")
    if node.op_type not in LOWERINGS:
        raise UnpoolError("it has no form in standard operators")
    attributes = attributes_of(node)
    checked = native.Node(node.op_type, attributes)
    rank, inner = attributes["spatial_rank"], attributes.get("inner_axes", 0)
    checked.shape_rules(0, rank + inner, len(facts))  # checks the number of inputs
    if len(node.outputs) > checked.output_count:
        raise UnpoolError(f"it has {len(node.outputs)} outputs, not {checked.output_count}")
    dtype, shape, _ = facts[0]
    if dtype is None or (inner and shape is None):
        raise UnpoolError(f"the {'rank' if dtype else 'type'} of its input cannot be inferred")
    if dtype not in checked.op.dtypes:
        raise UnpoolError(f"it does not take {dtype.name.lower()}")
    inputs = []
    for port, fact in zip(checked.op.inputs, facts, strict=False):
        wanted = ir.DataType(port.dtype or dtype)
        if fact.dtype not in (None, wanted):
            raise UnpoolError(f"'{port.name}' must be {wanted.name.lower()}")
        if port.role is Role.SIZE and fact.elements is not None and len(fact.elements) != rank:
            raise UnpoolError(f"'{port.name}' must hold {rank} sizes")
        if port.role is not Role.SIZE and fact.shape is not None and len(fact.shape) < rank + inner:
            raise UnpoolError(f"'{port.name}' must have at least {rank + inner} axes")
        inputs.append(ir.Value(type=ir.TensorType(wanted), shape=annotation(fact.shape)))
    return make_node(node.op_type, inputs, attributes)


def _lower_node(model: ir.Model, node: ir.Node, facts: list[TensorInfo], pools: _Pools) -> None:
    twin, emit, attributes = _checked(node, facts), Emitter(model, node), attributes_of(node)
    rank, inner = attributes["spatial_rank"], attributes.get("inner_axes", 0)
    roles = [port.role for port in native.table()[node.op_type].inputs]
    dtype = twin.outputs[0].dtype or FLOAT
    inputs = [Tensor(emit, v, INT64 if i else dtype) for i, v in enumerate(_given(node))]

    sizes = [_size(inputs[0], facts[0], axis - rank - inner) for axis in range(rank)]
    output_sizes: list[Size] = []
    rules = native.Node(node.op_type, attributes).shape_rules(0, rank + inner, len(inputs))
    for rule in rules[:rank]:
        source = inputs[rule.input], facts[rule.input]
        if rule.input == 0:
            n = sizes[rule.axis] if rule.a else 0
        elif roles[rule.input] is Role.SIZE:
            n = _element(*source, rule.axis)
        else:
            n = _size(*source, rule.axis - rank - inner)
        top = n * rule.a + rule.b
        output_sizes.append(top if rule.c == 1 else maximum(top, 0) // rule.c)

    # An inner axis moves before the spatial ones, and back.
    axes = list(range(len(facts[0].shape or ())))
    order = [*axes[: -1 - rank], *axes[-1:], *axes[-1 - rank : -1]]

    def transposed(tensor: Tensor, perm: list[int]) -> Tensor:
        return tensor.apply("Transpose", perm=perm) if inner else tensor

    x = transposed(inputs[0].cast(FLOAT) if dtype in _NARROW else inputs[0], order)
    call = Call(emit, attributes, x, sizes, output_sizes)
    if Role.INDICES in roles:
        call.indices = transposed(inputs[1], order)
        if pooled := pools.get((inputs[1].value, rank, inner)):
            call.pooled = pooled.read_by(emit)
    results = LOWERINGS[node.op_type](call)
    for old, result, like in zip(node.outputs, results, twin.outputs, strict=False):
        new = transposed(result, list(map(order.index, axes))).cast(like.dtype or dtype).value
        new.type = like.type
        replace_value(old, new)
        if call.pooled and old is not node.outputs[0]:
            pools[new, rank, inner] = call.pooled
