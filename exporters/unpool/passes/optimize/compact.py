"""Passing a pool's choices as a byte each, in place of an int64.

    before:  y, indices = IndexedMaxPool(x)             z = IndexedUnpool(v, indices)
    after:   y, codes = IndexedMaxPool<compact=1>(x)    z = IndexedUnpool<compact=1>(v, codes)

A code only numbers the taps of a window. So every reader of the indices must be an unpool or a pool
gradient whose result is proven to have the size of the pool's input.
"""

import math

import onnx_ir as ir

from unpool.graph.nodes import UnpoolNode
from unpool.graph.shapes import ShapeAnalysis, annotation
from unpool.passes.base import Pass

_MOST_TAPS = 256


class CompactIndices(Pass):
    """Replace indices by codes where nothing needs the indices themselves."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        pools = (UnpoolNode.match(node, "IndexedMaxPool") for node in model.graph)
        found = [(pool, views) for pool in pools if pool and (views := _readers(shapes, pool))]
        for pool, views in found:
            pool.update({"compact": 1})
            shapes.forget(codes := pool.outputs["indices"])  # Codes have another shape.
            codes.shape = annotation(shapes[codes].shape)
            for view in views:
                view.update(pool.window_attributes | {"compact": 1})
        return len(found)


def _readers(shapes: ShapeAnalysis, pool: UnpoolNode) -> list[UnpoolNode]:
    """Return the readers of a pool's indices if all of them can take codes, and else none."""
    indices, rank = pool.outputs.get("indices"), shapes[pool.x].rank
    if (
        indices is None
        or indices.is_graph_output()
        or pool.attributes.get("compact")
        or (rank or 0) <= pool.spatial_rank  # Codes are packed along the channel axis.
        or math.prod(window.kernel for window in pool.windows) > _MOST_TAPS
    ):
        return []
    views = []
    for node, position in indices.uses():
        view = UnpoolNode.match(node, "IndexedUnpool", "IndexedMaxPoolGrad")
        if view is None or position != 1 or not _takes_codes(shapes, view, pool):
            return []
        views.append(view)
    return views


def _takes_codes(shapes: ShapeAnalysis, reader: UnpoolNode, pool: UnpoolNode) -> bool:
    # A size that comes from the reader's own window needs that window to stay.
    is_sized = "size" in reader.inputs or "output_size" in reader.attributes
    keeps_window = reader.op_type == "IndexedMaxPoolGrad" or not is_sized
    return (
        reader.node.graph is pool.node.graph
        and reader.layout == pool.layout
        and not (keeps_window and reader.windows != pool.windows)
        and shapes.equal(pool.spatial(shapes[pool.x].shape), pool.spatial(shapes[reader.y].shape))
        # Packing rounds the channels up, so a wrong number of them would no longer be refused.
        and not _differ(shapes, reader.x, pool.y)
    )


def _differ(shapes: ShapeAnalysis, a: ir.Value, b: ir.Value) -> bool:
    pairs = zip(shapes[a].shape or (), shapes[b].shape or (), strict=False)
    return any(isinstance(m, int) and isinstance(n, int) and m != n for m, n in pairs)
