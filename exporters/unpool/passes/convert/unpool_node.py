"""What the unpool patterns share: finding the operands and the size, and writing the node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder
from unpool.graph.nodes import is_ours, is_standard
from unpool.graph.shapes import Shape, annotation, is_static, product
from unpool.graph.shapes.contents import INTEGERS
from unpool.passes.convert.context import Context, Declined, inputs_of, producer_of, require
from unpool.passes.convert.pool_indices import Pool

_MAX_VIEWS = 48
_MAX_SEARCHED = 128  # values, between a scatter and the pool that its indices may come from


def emit_unpool(
    context: Context,
    builder: Builder,
    like: ir.Node,
    inputs: Sequence[ir.Value],
    window: dict[str, Any],
    size: Shape | ir.Value,
) -> ir.Node:
    """Add an IndexedUnpool of `inputs`, which are the values and the indices."""
    if isinstance(size, ir.Value):
        return context.emit(builder, "IndexedUnpool", [*inputs, size], window, like)
    attributes: dict[str, Any] = window | {"output_size": list(size)}
    return context.emit(builder, "IndexedUnpool", inputs, attributes, like)


def replace_as_one_plane(
    context: Context,
    builder: Builder,
    node: ir.Node,
    values: ir.Value,
    indices: ir.Value,
    shape: Shape | ir.Value,
) -> ir.Node:
    """Replace a node whose indices may point into any plane of its result, which has `shape`."""
    total: Any = (product(shape),) if isinstance(shape, tuple) else None
    flat: Any = [1, 1, -1]
    if isinstance(shape, ir.Value):
        context.narrow_inputs("its result may have more than 2^31 elements")
        # An empty batch stays empty, with planes of 1: the kernels refuse an empty plane.
        count = builder.op("ReduceProd", builder.shape(values))
        batch = builder.op("Div", builder.op("Mul", count, 2), builder.op("Add", count, 1))
        is_empty = builder.op("Sub", 1, batch)
        flat = builder.op("Concat", batch, [1], builder.op("Add", count, is_empty), axis=0)
        total = builder.op("Add", builder.op("ReduceProd", shape), is_empty)
    literal = {"allowzero": 1} if builder.opset >= 14 else {}  # Without it TensorRT warns of a 0.
    inputs = [builder.op("Reshape", value, flat, **literal) for value in (values, indices)]
    new = emit_unpool(context, builder, node, inputs, {"spatial_rank": 1}, total)
    context.replace(node.outputs[0], builder.op("Reshape", new.outputs[0], shape))
    return new


def pool_size(context: Context, builder: Builder, pool: Pool) -> Shape | ir.Value:
    """Return the spatial size of a pool's input."""
    shape, rank = context.shape(pool.x), pool.window["spatial_rank"]
    return shape[-rank:] if is_static(shape[-rank:]) else builder.shape(pool.x, len(shape) - rank)


def has_pool_size(context: Context, pool: Pool | None, size: Shape) -> bool:
    """Return whether `size` is proven to be the spatial size of the pool's input."""
    shape = pool and context.shapes[pool.x].shape
    return bool(shape) and context.shapes.equal((shape or ())[-len(size) :], size)


def size_from(context: Context, builder: Builder, size: Shape, vectors: Sequence[ir.Value]) -> Any:
    """Return `size`, cut if need be from one of the graph's own vectors; None if none holds it."""
    if is_static(size):
        return size
    for vector in vectors:
        elements = tuple(context.shapes[vector].elements or ())
        for start in range(len(elements)):
            if elements[start : start + len(size)] == size:
                return builder.slice(vector, start, start + len(size))
    return None


def pool_indices_behind(context: Context, scatter: ir.Node) -> ir.Value | None:
    """Return a pool's indices, if integer arithmetic leads from them to a scatter's."""
    values = [inputs_of(scatter)[1]]
    for value in values:
        node = value.producer()
        if node is None or is_standard(node, "Shape") or len(values) > _MAX_SEARCHED:
            continue
        if value.index() and (is_standard(node, "MaxPool") or is_ours(node)):
            return value
        values += [
            v
            for v in inputs_of(node)
            if v and v not in values and context.shapes[v].dtype in INTEGERS
        ]
    return None


def zeros_of(context: Context, scatter: ir.Node) -> list[ir.Value]:
    """Return `_zeros` of what a scatter writes into, or decline."""
    require(context.attributes(scatter).get("reduction", "none") == "none", "it has a reduction")
    if (zeros := _zeros(context, inputs_of(scatter)[0])) is None:
        raise Declined("it does not scatter into zeros")
    return zeros


def _is_zero(array: np.ndarray) -> bool:
    return not np.ascontiguousarray(array).reshape(-1).view(np.uint8).any()  # -0.0 is not


def _zeros(context: Context, value: ir.Value) -> list[ir.Value] | None:
    """Return the reshapings and casts that lead to `value`, if it is all zeros."""
    views = context.views_before(value)
    while len(views) < _MAX_VIEWS and (cast := context.operands(views[-1], "Cast", "CastLike")):
        views += context.views_before(cast[0])
    if context.operands(views[-1], "ConstantOfShape"):
        fill = context.attributes(producer_of(views[-1])).get("value")
        return views if fill is None or _is_zero(fill.numpy()) else None
    source = (context.operands(views[-1], "Expand") or views[-1:])[0]
    return views if context.inspect(source, _is_zero) else None


def shaped_like(context: Context, builder: Builder, values: ir.Value, like: ir.Value) -> ir.Value:
    """Return `values` with the shape of `like`, by as few nodes as are proven to give it."""
    shape = context.shape(like)
    views = context.views_before(values)[::-1]
    for view in views:
        if context.shapes.has_shape(view, shape):
            return view
    for view in reversed(views) if context.pytorch else ():
        # PyTorch requires the two shapes to be equal, and the kernel checks that again.
        if annotation(context.shapes[view].shape) == annotation(shape):
            return view
    for view in views:
        if shape[0] == 1 and context.shapes.has_shape(view, shape[1:]):
            return builder.unsqueeze(view, [0])
    return builder.op("Reshape", views[0], shape if is_static(shape) else builder.shape(like))
