"""Writing an IndexedUnpool, and finding its size."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from unpool.graph.builder import Builder
from unpool.graph.shapes import Shape, is_static
from unpool.passes.convert.context import Context
from unpool.passes.convert.max_pool import Pool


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
    attributes: Any = window | {"output_size": list(size)}
    return context.emit(builder, "IndexedUnpool", inputs, attributes, like)


def pool_size(context: Context, builder: Builder, pool: Pool) -> Shape | ir.Value:
    """Return the spatial size of a pool's input."""
    shape, rank = context.shape(pool.x), pool.window["spatial_rank"]
    return shape[-rank:] if is_static(shape[-rank:]) else builder.shape(pool.x, len(shape) - rank)


def has_pool_size(context: Context, pool: Pool | None, size: Shape) -> bool:
    """Return whether `size` is proven to be the spatial size of the pool's input."""
    shape = pool and context.shapes[pool.x].shape
    return bool(shape) and context.shapes.equal((shape or ())[-len(size) :], size)


def size_from(context: Context, builder: Builder, size: Shape, vectors: Sequence[Any]) -> Any:
    """Return `size`, cut if need be from one of the graph's own vectors; None if none holds it."""
    if is_static(size):
        return size
    for vector in vectors:
        elements = tuple(context.shapes[vector].elements or ())
        for start in range(len(elements)):
            if elements[start : start + len(size)] == size:
                return builder.slice(vector, start, start + len(size))
    return None
