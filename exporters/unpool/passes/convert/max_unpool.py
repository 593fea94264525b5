"""MaxUnpool, and the scatter that PyTorch writes in its place:

Reshape(ScatterND(flat(zeros), Unsqueeze(flat(indices + offsets)), flat(values)), shape)
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import Shape, annotation, is_static, product
from unpool.graph.shapes.symbols import Size
from unpool.passes.convert import offsets
from unpool.passes.convert.context import Context, Declined, Rewrite, require
from unpool.passes.convert.max_pool import Pool, trace


class _Scatter(NamedTuple):
    """A ScatterND that has been shown to be an unpool."""

    node: Any
    zeros: list[ir.Value]
    results: list[ir.Value]  # its output, and the reshapings that follow
    indices: ir.Value
    pool: Pool | None
    window: dict[str, Any]
    size: Shape
    has_pool_size: bool


def _emit(
    context: Context,
    builder: Builder,
    like: ir.Node,
    values: ir.Value,
    indices: ir.Value,
    window: dict[str, Any],
    size: Shape | ir.Value,
) -> ir.Node:
    if isinstance(size, ir.Value):
        return context.ours(builder, "IndexedUnpool", [values, indices, size], window, like)
    attributes: Any = window | {"output_size": list(size)}
    return context.ours(builder, "IndexedUnpool", [values, indices], attributes, like)


def _size_of(context: Context, builder: Builder, x: ir.Value, rank: int) -> Shape | ir.Value:
    """The spatial size of `x`."""
    shape = context.shape(x)
    return shape[-rank:] if is_static(shape[-rank:]) else builder.shape(x, len(shape) - rank)


def _size_from(context: Context, builder: Builder, size: Shape, vectors: Sequence[Any]) -> Any:
    """`size`, cut if need be from one of the graph's own vectors. None if none holds it."""
    if is_static(size):
        return size
    for vector in vectors:
        elements = tuple(context.facts[vector].elements or ())
        for start in range(len(elements)):
            if elements[start : start + len(size)] == size:
                return builder.slice(vector, start, start + len(size))
    return None


def _has_pool_size(context: Context, pool: Pool, size: Shape) -> bool:
    shape = context.facts[pool.x].shape
    return shape is not None and shape[-len(size) :] == size


def _is_zero(array: np.ndarray) -> bool:
    return not np.ascontiguousarray(array).reshape(-1).view(np.uint8).any()  # -0.0 is not


def _zeros(context: Context, value: ir.Value) -> list[ir.Value] | None:
    """The views that lead to `value`, if it is all zeros."""
    views = context.views_before(value)
    if cast := context.operands(views[-1], "Cast", "CastLike"):
        views += context.views_before(cast[0])
    if context.operands(views[-1], "ConstantOfShape"):
        fill = context.attributes(views[-1].producer()).get("value")
        return views if fill is None or _is_zero(fill.numpy()) else None
    source = (context.operands(views[-1], "Expand") or views[-1:])[0]
    return views if context.inspect(source, _is_zero) else None


def _shaped_like(context: Context, builder: Builder, values: ir.Value, like: ir.Value) -> ir.Value:
    """`values` with the shape of `like`, by as few nodes as can be shown to give it."""
    shape = context.shape(like)
    views = context.views_before(values)[::-1]
    for view in views:
        if context.facts.equal(context.facts[view].shape, shape):
            return view
    for view in reversed(views) if context.pytorch else ():
        # PyTorch requires the two shapes to be equal, and the kernel checks that again.
        if annotation(context.facts[view].shape) == annotation(shape):
            return view
    for view in views:
        if shape[0] == 1 and context.facts.equal(context.facts[view].shape, shape[1:]):
            return builder.unsqueeze(view, [0])
    return builder.op("Reshape", views[0], shape if is_static(shape) else builder.shape(like))


def _plane(context: Context, planes: Size, rank: int, shapes: Sequence[Any]) -> Shape | None:
    """The last `rank` sizes of the first shape whose other sizes count the planes."""
    for shape in shapes:
        for end in range(len(shape or ()), rank - 1, -1):  # 1D unpooling adds an axis of 1
            if product(shape[end:]) == 1 and context.facts.equal(
                [product(shape[: end - rank])], [planes]
            ):
                return shape[end - rank : end]
    return None


def _scatter(context: Context, node: Any) -> ir.Node | None:
    facts = context.facts
    data, positions, _ = node.inputs
    flat = facts[data].shape
    if flat is None or len(flat) != 1:
        return None
    indices, found = offsets.split(context, positions) or (positions, None)
    pool = trace(context, indices)
    zeros = _zeros(context, data)
    if found is None and pool is None:
        terms = context.operands(context.views_before(positions)[-1], "Add")
        from_pool = any(trace(context, term) for term in terms)
        require(not from_pool, "what it adds to the indices is not the offset of each plane")
        return None
    if zeros is None:
        raise Declined("it does not scatter into zeros")
    require(context.attributes(node).get("reduction", "none") == "none", "it has a reduction")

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
        pool = pool if facts.equal([product(pooled)], [planes]) else None
    if pool is None:
        window = {"spatial_rank": len(context.shape(indices)) - len(outer)}
        require(window["spatial_rank"] <= 3, "it has more than three spatial axes")
    else:
        indices, window = pool.indices, pool.window
    rank = window["spatial_rank"]

    results = context.views_after(node.outputs[0])
    shapes = [facts[view].shape for view in (*reversed(results), *zeros)]
    size = _plane(context, planes, rank, [*shapes, pool and facts[pool.x].shape])
    if size is None:
        raise Declined("the size of its result cannot be worked out")
    step = product(size)
    require(
        (found is None or found.step in (None, step)) and facts.equal([planes * step], flat),
        "its offsets do not match the size of its result",
    )
    # An exporter's names for sizes come from guards on the model, so they are as good as proof.
    same = pool is not None and (
        _has_pool_size(context, pool, size)
        or (context.pytorch and facts.equal(context.shape(pool.x)[-rank:], size))
    )
    require(
        same or context.pytorch or (planes == 1 and pool is not None),
        "an index might reach past its plane, which ONNX allows and IndexedUnpool does not",
    )

    match = _Scatter(node, zeros, results, indices, pool, window, size, same)
    return _replace_scatter(context, match)


def _replace_scatter(context: Context, match: _Scatter) -> ir.Node:
    """Replace the last reshaping of the scatter that has the unpooled shape."""
    node, zeros, results, indices, pool, window, size, same = match
    facts, rank = context.facts, len(size)
    shape = context.shape(indices)[:-rank] + size
    fits = [v for v in results if facts.equal(facts[v].shape, shape)]
    unbatched = [v for v in results if shape[0] == 1 and facts.equal(facts[v].shape, shape[1:])]
    result = (fits or unbatched or results[:1])[-1]
    builder = context.builder(result.producer())
    if same and pool is not None:
        given = _size_of(context, builder, pool.x, rank)
    else:
        makers = [v.producer() for v in (*results[: results.index(result) + 1], *zeros)]
        vectors = [
            n.inputs[-1]
            for n in makers
            if n and is_standard(n, "Reshape", "ConstantOfShape", "Expand")
        ]
        given = _size_from(context, builder, size, vectors)
        require(given is not None, "the size of its result is in no vector of the graph")
    values = _shaped_like(context, builder, node.inputs[2], indices if pool is None else pool.y)
    new = _emit(context, builder, node, values, indices, window, given)
    y = new.outputs[0]
    if not fits:
        y = builder.squeeze(y, [0]) if unbatched else builder.op("Reshape", y, [-1])
    context.replace(result, y)
    return new


def _counts_across(
    context: Context, indices: ir.Value, found: offsets.Offsets | None, pool: Pool | None
) -> bool:
    """Whether a MaxUnpool's indices are meant to count across the tensor, or within a plane."""
    if found is not None:
        return True
    if pool is not None:
        require(
            context.pytorch,
            "its indices count within a plane, but ONNX reads them across the whole tensor",
        )
        return False
    require(
        not context.pytorch or is_standard(indices.producer(), "MaxPool"),
        "its indices may count within a plane, as PyTorch's do, or across the whole tensor",
    )
    return True


def _as_one_plane(
    context: Context, builder: Builder, node: ir.Node, shape: Shape | ir.Value
) -> ir.Node:
    """Any index may point into any plane, so the whole tensor is unpooled as one."""
    total = builder.op("ReduceProd", shape) if isinstance(shape, ir.Value) else (product(shape),)
    values, indices = (builder.op("Reshape", value, [1, 1, -1]) for value in node.inputs[:2])
    new = _emit(context, builder, node, values, indices, {"spatial_rank": 1}, total)
    context.replace(node.outputs[0], builder.op("Reshape", new.outputs[0], shape))
    return new


def _max_unpool(context: Context, node: Any) -> ir.Node:
    values, indices = node.inputs[:2]
    output_shape: Any = node.inputs[2] if len(node.inputs) > 2 else None
    get = context.attributes(node).get
    kernel = list(get("kernel_shape", ()))
    rank = len(kernel)
    require(1 <= rank <= 3, f"it has {rank} spatial axes")
    strides, pads = list(get("strides", [1] * rank)), list(get("pads", [0] * 2 * rank))
    source = context.shape(values)
    lengths = (len(source), len(strides), len(pads))
    require(lengths == (rank + 2, rank, 2 * rank), "its attributes do not fit its input")
    window = {"spatial_rank": rank, "kernel_shape": kernel, "strides": strides, "pads": pads}
    growth = [
        k - s - pads[i] - pads[rank + i]
        for i, (k, s) in enumerate(zip(kernel, strides, strict=True))
    ]
    if output_shape is None:
        shape = source[:2] + tuple(
            n * s + g for n, s, g in zip(source[2:], strides, growth, strict=True)
        )
    else:
        shape = tuple(context.facts[output_shape].elements or ())
        require(len(shape) == rank + 2, "its output_shape does not have one size per axis")
    size, builder = shape[2:], context.builder(node)

    planar, found = offsets.split(context, indices) or (indices, None)
    pool = trace(context, planar)
    if pool is not None and not context.facts.equal(
        context.facts[pool.indices].shape, context.facts[indices].shape
    ):
        pool = None
    same = pool is not None and _has_pool_size(context, pool, size)
    if source[:2] != (1, 1) or shape[:2] != (1, 1):
        kept = same and found == (2, product(size)) and context.facts.equal(shape[:2], source[:2])
        if not kept and _counts_across(context, indices, found, pool):
            if is_static(shape):
                return _as_one_plane(context, builder, node, shape)
            if output_shape is None:
                scaled = builder.op("Mul", builder.shape(values), [1, 1, *strides])
                output_shape = builder.op("Add", scaled, [0, 0, *growth])
            return _as_one_plane(context, builder, node, output_shape)
    if pool is not None and (found is None or found.step in (None, product(size))):
        indices = pool.indices
    if same and pool is not None:
        given = _size_of(context, builder, pool.x, rank)
    elif is_static(size) or output_shape is not None:
        given = _size_from(context, builder, size, [output_shape])
    else:
        scaled = builder.op("Mul", builder.shape(values, 2), strides)
        given = builder.op("Add", scaled, growth)
    new = _emit(context, builder, node, values, indices, pool.window if pool else window, given)
    context.replace(node.outputs[0], new.outputs[0])
    return new


REWRITES = (
    Rewrite("max_unpool", ("ScatterND",), _scatter),
    Rewrite("max_unpool", ("MaxUnpool",), _max_unpool),
)
