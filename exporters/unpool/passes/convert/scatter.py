"""The scatters that stand for an unpool become an IndexedUnpool.

    before:  y = Reshape(ScatterND(flat zeros, flat(indices + offsets), flat(values)))
         or  y = Reshape(ScatterElements(zeros, indices, values)), each with its planes flattened
    after:   y = IndexedUnpool(values, indices)

PyTorch's exporter writes the first. The second is what people write by hand, as
`zeros.flatten(2).scatter_(2, indices.flatten(2), values.flatten(2))`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from unpool.graph.nodes import is_standard
from unpool.graph.shapes import Shape, Size, product
from unpool.passes.convert import offsets
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, Declined, inputs_of, producer_of, require
from unpool.passes.convert.pool_indices import Pool, trace
from unpool.passes.convert.unpool_node import (
    emit_unpool,
    has_pool_size,
    pool_indices_behind,
    pool_size,
    shaped_like,
    size_from,
    zeros_of,
)

_NO_MATCH = "it scatters by a pool's indices, but not in a form that is known to be an unpool"


class _Scatter(NamedTuple):
    """A scatter that is proven to be an unpool."""

    node: ir.Node
    zeros: list[ir.Value]
    results: list[ir.Value]  # its output, and the reshapings that follow
    indices: ir.Value
    pool: Pool | None
    window: dict[str, Any]
    size: Shape


class ConvertScatterND(Conversion):
    family, op_types = "max_unpool", ("ScatterND",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        new = _flat_scatter(context, node)
        require(new or not pool_indices_behind(context, node), _NO_MATCH)
        return new


class ConvertScatterElements(Conversion):
    family, op_types = "max_unpool", ("ScatterElements", "Scatter")

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        shapes, (data, positions, _) = context.shapes, inputs_of(node)
        if (pool := trace(context, positions)) is None:
            require(not pool_indices_behind(context, node), _NO_MATCH)
            return None
        zeros, flat, rank = (
            zeros_of(context, node),
            context.shape(data),
            pool.window["spatial_rank"],
        )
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


def _plane(
    context: Context, planes: Size, rank: int, shapes: Sequence[Shape | None]
) -> Shape | None:
    """Return the last `rank` sizes of the first shape whose other sizes count the planes."""
    for shape in filter(None, shapes):
        for end in range(len(shape), rank - 1, -1):  # 1D unpooling adds an axis of 1
            if product(shape[end:]) == 1 and context.shapes.equal(
                [product(shape[: end - rank])], [planes]
            ):
                return shape[end - rank : end]
    return None


def _flat_scatter(context: Context, node: ir.Node) -> ir.Node | None:
    shapes = context.shapes
    data, positions, _ = inputs_of(node)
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
    zeros = zeros_of(context, node)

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


def _replace_scatter(context: Context, match: _Scatter) -> ir.Node:
    """Replace the last reshaping of the scatter that has the unpooled shape."""
    node, zeros, results, indices, pool, window, size = match
    shapes, rank = context.shapes, len(size)
    shape = context.shape(indices)[:-rank] + size
    fits = [v for v in results if shapes.has_shape(v, shape)]
    unbatched = [v for v in results if shape[0] == 1 and shapes.has_shape(v, shape[1:])]
    result = (fits or unbatched or results[:1])[-1]
    builder = context.builder(producer_of(result))
    if pool is not None and has_pool_size(context, pool, size):
        given = pool_size(context, builder, pool)
    else:
        makers = [v.producer() for v in (*results[: results.index(result) + 1], *zeros)]
        vectors = [
            inputs_of(n)[-1]
            for n in makers
            if n and is_standard(n, "Reshape", "ConstantOfShape", "Expand")
        ]
        given = size_from(context, builder, size, vectors)
        require(given is not None, "the size of its result is in no vector of the graph")
    values = shaped_like(context, builder, inputs_of(node)[2], indices if pool is None else pool.y)
    new = emit_unpool(context, builder, node, [values, indices], window, given)
    y = new.outputs[0]
    if not fits and unbatched:
        y = builder.squeeze(y, [0])
    elif not fits:
        y = builder.op("Reshape", y, [0] * (len(context.shape(result)) - 1) + [-1])
    context.replace(result, y)
    return new
