"""What the pool that made an index tensor tells about it."""

from typing import Any

import onnx_ir as ir

from unpool.graph.nodes import attributes_of, is_ours

_WINDOW = ("kernel_shape", "strides", "pads", "dilations")


def _pool(indices: ir.Value, rank: int) -> ir.Node | None:
    while (node := indices.producer()) and node.op_type == "Identity" and node.inputs[0]:
        indices = node.inputs[0]
    if node and is_ours(node, "IndexedMaxPool", "AdaptiveMaxPool") and indices.index() == 1:
        return node if attributes_of(node)["spatial_rank"] == rank else None
    return None


def pool_input(indices: ir.Value, rank: int) -> ir.Value | None:
    pool = _pool(indices, rank)
    return pool.inputs[0] if pool else None


def window(indices: ir.Value, rank: int) -> dict[str, Any]:
    """The pool's window attributes; none if it is adaptive or unknown."""
    pool = _pool(indices, rank)
    return {k: v for k, v in attributes_of(pool).items() if k in _WINDOW} if pool else {}


def are_distinct(indices: ir.Value, rank: int) -> bool:
    """Whether the pool's windows are disjoint, so that no index of a plane can repeat."""
    if known := window(indices, rank):
        axes = zip(known["kernel_shape"], known["strides"], known["dilations"], strict=True)
        return all((kernel - 1) * dilation < stride for kernel, stride, dilation in axes)
    x = pool_input(indices, rank)
    if x is None or x.shape is None or indices.shape is None:
        return False
    return all(
        n == count
        or count == 1
        or (isinstance(n, int) and isinstance(count, int) and n % count == 0)
        for n, count in zip(x.shape[-rank:], indices.shape[-rank:], strict=True)
    )
