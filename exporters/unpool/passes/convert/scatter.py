"""The scatters that stand for an unpool become an IndexedUnpool.

    before:  y = Reshape(ScatterND(flat zeros, flat(indices + offsets), flat(values)))
         or  y = Reshape(ScatterElements(zeros, indices, values)), each with its planes flattened
    after:   y = IndexedUnpool(values, indices)

PyTorch's exporter writes the first, and so does tf2onnx with the channels last. The second is what
people write by hand, as `zeros.flatten(2).scatter_(2, indices.flatten(2), values.flatten(2))`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder
from unpool.graph.nodes import is_ours, is_standard
from unpool.graph.shapes import Shape, Size, annotation, is_static, product
from unpool.graph.shapes.contents import INTEGERS
from unpool.passes.convert import offsets
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, Declined, require
from unpool.passes.convert.max_pool import Pool, trace
from unpool.passes.convert.unpool_node import emit_unpool, has_pool_size, pool_size, size_from

_MAX_VIEWS = 48
_MAX_SEARCHED = 64  # values, between a scatter and the pool that its indices may come from


class _Scatter(NamedTuple):
    """A scatter that is proven to be an unpool."""

    node: Any
    zeros: list[ir.Value]
    results: list[ir.Value]  # its output, and the reshapings that follow
    indices: ir.Value
    pool: Pool | None
    window: dict[str, Any]
    size: Shape


class ConvertScatterND(Conversion):
    family, op_types = "max_unpool", ("ScatterND",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        new = _channels_last(context, node) or _flat_scatter(context, node)
        require(new or not _reads_pool_indices(context, node), _NO_MATCH)
        return new


class ConvertScatterElements(Conversion):
    family, op_types = "max_unpool", ("ScatterElements", "Scatter")

    def replace(self, context: Context, node: Any) -> ir.Node | None:
        shapes, (data, positions, _) = context.shapes, node.inputs
        if (pool := trace(context, positions)) is None:
            require(not _reads_pool_indices(context, node), _NO_MATCH)
            return None
        zeros, flat, rank = _canvas(context, node), context.shape(data), pool.window["spatial_rank"]
        outer = context.shape(pool.indices)[:-rank]
        require(
            context.attributes(node).get("axis", 0) in (-1, len(flat) - 1)
            and shapes.equal(flat[:-1], outer)
            and shapes.equal(context.shape(positions)[:-1], outer),
            "it does not scatter within each of the pool's planes",
        )
        results = context.views_after(node.outputs[0])
        candidates = [shapes[view].shape for view in (*reversed(results), *zeros, pool.x)]
        size = _plane(context, product(outer), rank, candidates)
        if size is None or not shapes.equal([product(size)], flat[-1:]):
            raise Declined("the size of its result cannot be worked out")
        match = _Scatter(node, zeros, results, pool.indices, pool, pool.window, size)
        return _replace_scatter(context, match)


_NO_MATCH = "it scatters by a pool's indices, but not in a form that is known to be an unpool"


def _reads_pool_indices(context: Context, scatter: Any) -> bool:
    """Return whether integer arithmetic leads from a pool's indices to a scatter's."""
    values = [scatter.inputs[1]]
    for value in values:
        node = value.producer()
        if node is None or is_standard(node, "Shape") or len(values) > _MAX_SEARCHED:
            continue
        if value.index() and (is_standard(node, "MaxPool") or is_ours(node)):
            return True
        values += [
            v for v in node.inputs if v and v not in values and context.shapes[v].dtype in INTEGERS
        ]
    return False


def _canvas(context: Context, scatter: Any) -> list[ir.Value]:
    """Return `_zeros` of what a scatter writes into, or decline."""
    require(context.attributes(scatter).get("reduction", "none") == "none", "it has a reduction")
    if (zeros := _zeros(context, scatter.inputs[0])) is None:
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
        fill = context.attributes(views[-1].producer()).get("value")
        return views if fill is None or _is_zero(fill.numpy()) else None
    source = (context.operands(views[-1], "Expand") or views[-1:])[0]
    return views if context.inspect(source, _is_zero) else None


def _shaped_like(context: Context, builder: Builder, values: ir.Value, like: ir.Value) -> ir.Value:
    """Return `values` with the shape of `like`, by as few nodes as are proven to give it."""
    shape = context.shape(like)
    views = context.views_before(values)[::-1]
    for view in views:
        if context.shapes.equal(context.shapes[view].shape, shape):
            return view
    for view in reversed(views) if context.pytorch else ():
        # PyTorch requires the two shapes to be equal, and the kernel checks that again.
        if annotation(context.shapes[view].shape) == annotation(shape):
            return view
    for view in views:
        if shape[0] == 1 and context.shapes.equal(context.shapes[view].shape, shape[1:]):
            return builder.unsqueeze(view, [0])
    return builder.op("Reshape", views[0], shape if is_static(shape) else builder.shape(like))


def _plane(context: Context, planes: Size, rank: int, shapes: Sequence[Any]) -> Shape | None:
    """Return the last `rank` sizes of the first shape whose other sizes count the planes."""
    for shape in shapes:
        for end in range(len(shape or ()), rank - 1, -1):  # 1D unpooling adds an axis of 1
            if product(shape[end:]) == 1 and context.shapes.equal(
                [product(shape[: end - rank])], [planes]
            ):
                return shape[end - rank : end]
    return None


def _flat_scatter(context: Context, node: Any) -> ir.Node | None:
    shapes = context.shapes
    data, positions, _ = node.inputs
    flat = shapes[data].shape
    if flat is None or len(flat) != 1:
        return None
    indices, found = offsets.split(context, positions) or (positions, None)
    pool = trace(context, indices)
    if found is None and pool is None:
        terms = context.operands(context.views_before(positions)[-1], "Add")
        from_pool = any(trace(context, term) for term in terms)
        require(not from_pool, "what it adds to the indices is not the offset of each plane")
        return None
    zeros = _canvas(context, node)

    if found is None:  # with one plane, an optimiser drops the addition of 0
        assert pool is not None
        outer = context.shape(pool.indices)[: -pool.window["spatial_rank"]]
        require(product(outer) == 1, "it does not add the offset of each plane to the indices")
    else:
        outer = context.shape(indices)[: found.outer_axes]
    planes = product(outer)
    if pool is not None:
        pooled = context.shape(pool.indices)[: -pool.window["spatial_rank"]]
        # Offsets cannot tell [N, 1, H] from [N, H, 1].
        pool = pool if shapes.equal([product(pooled)], [planes]) else None
    if pool is None:
        window = {"spatial_rank": len(context.shape(indices)) - len(outer)}
        require(window["spatial_rank"] <= 3, "it has more than three spatial axes")
    else:
        indices, window = pool.indices, pool.window
    rank = window["spatial_rank"]

    results = context.views_after(node.outputs[0])
    candidates = [shapes[view].shape for view in (*reversed(results), *zeros)]
    size = _plane(context, planes, rank, [*candidates, pool and shapes[pool.x].shape])
    if size is None:
        raise Declined("the size of its result cannot be worked out")
    step = product(size)
    require(
        (found is None or found.step in (None, step)) and shapes.equal([planes * step], flat),
        "its offsets do not match the size of its result",
    )
    same = has_pool_size(context, pool, size)
    if not same and not (planes == 1 and pool is not None):
        reason = "an index might reach past its plane, which ONNX allows and IndexedUnpool does not"
        require(context.pytorch, reason)
        context.narrow_inputs(reason)
    return _replace_scatter(context, _Scatter(node, zeros, results, indices, pool, window, size))


def _channels_last(context: Context, node: Any) -> ir.Node | None:
    """Match TensorFlow's form, whose indices count through a channels-last tensor."""
    shapes, (data, positions, updates) = context.shapes, node.inputs
    planar, channels, others = offsets.split_channels_last(context, positions) or (None, 0, [])
    turned = context.operands(planar, "Transpose") if planar else ()
    if planar is None or not turned or (pool := trace(context, turned[0])) is None:
        return None
    batch, _, *size = shape = context.shape(pool.x)
    rank = len(size)
    to_last, to_first = [0, *range(2, rank + 2), 1], [0, rank + 1, *range(1, rank + 1)]
    if (
        turned[0] is not pool.indices
        or list(context.attributes(planar.producer()).get("perm", ())) != to_last
        or not shapes.equal([channels], shape[1:2])
        or not offsets.count_channels_last(context, others, shape)
        or context.shape(positions)[-1:] != (1,)
    ):
        return None
    _canvas(context, node)
    require(
        shapes.equal(context.shape(data), [product(shape)]),
        "its result is not proven to have the size of the pool's input",
    )
    wanted = (batch, *size, channels)
    fits = [
        v for v in context.views_after(node.outputs[0]) if shapes.equal(shapes[v].shape, wanted)
    ]
    result = (fits or node.outputs)[-1]
    builder = context.builder(result.producer())
    values = builder.op("Transpose", _shaped_like(context, builder, updates, planar), perm=to_first)
    size_input = pool_size(context, builder, pool)
    new = emit_unpool(context, builder, node, [values, pool.indices], pool.window, size_input)
    y = builder.op("Transpose", new.outputs[0], perm=to_last)
    context.replace(result, y if fits else builder.op("Reshape", y, [-1]))
    return new


def _replace_scatter(context: Context, match: _Scatter) -> ir.Node:
    """Replace the last reshaping of the scatter that has the unpooled shape."""
    node, zeros, results, indices, pool, window, size = match
    shapes, rank = context.shapes, len(size)
    shape = context.shape(indices)[:-rank] + size
    fits = [v for v in results if shapes.equal(shapes[v].shape, shape)]
    unbatched = [v for v in results if shape[0] == 1 and shapes.equal(shapes[v].shape, shape[1:])]
    result = (fits or unbatched or results[:1])[-1]
    builder = context.builder(result.producer())
    if pool is not None and has_pool_size(context, pool, size):
        given = pool_size(context, builder, pool)
    else:
        makers = [v.producer() for v in (*results[: results.index(result) + 1], *zeros)]
        vectors = [
            n.inputs[-1]
            for n in makers
            if n and is_standard(n, "Reshape", "ConstantOfShape", "Expand")
        ]
        given = size_from(context, builder, size, vectors)
        require(given is not None, "the size of its result is in no vector of the graph")
    values = _shaped_like(context, builder, node.inputs[2], indices if pool is None else pool.y)
    new = emit_unpool(context, builder, node, [values, indices], window, given)
    y = new.outputs[0]
    if not fits and unbatched:
        y = builder.squeeze(y, [0])
    elif not fits:
        y = builder.op("Reshape", y, [0] * (len(context.shape(result)) - 1) + [-1])
    context.replace(result, y)
    return new
