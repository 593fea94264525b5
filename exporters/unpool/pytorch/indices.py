"""What is known about a call's indices from the pool that made them."""

import onnx_ir as ir

from unpool.graph.nodes import UnpoolNode
from unpool.pytorch import sizes
from unpool.pytorch.calls import Call


def _pool(call: Call) -> UnpoolNode | None:
    if len(call.inputs) < 2:
        return None
    indices = call.inputs[1]
    while (node := indices.producer()) and node.op_type == "Identity" and node.inputs[0]:
        indices = node.inputs[0]
    pool = UnpoolNode.match(node, "IndexedMaxPool", "AdaptiveMaxPool")
    matches = pool and indices.index() == 1 and pool.layout == (call.rank, call.inner_axes)
    return pool if matches else None


def pool_input(call: Call) -> ir.Value | None:
    """Return the input of the pool that made the call's indices, if that pool is known."""
    pool = _pool(call)
    return pool.x if pool else None


def window(call: Call) -> dict[str, list[int]]:
    """Return that pool's window attributes, or none if the pool is adaptive or unknown."""
    pool = _pool(call)
    return pool.window_attributes if pool else {}


def are_distinct(call: Call) -> bool:
    """Return whether that pool's windows are disjoint, so that no index of a plane can repeat."""
    if (pool := _pool(call)) and pool.windows:
        return all(window.extent <= window.stride for window in pool.windows)
    x, indices = pool_input(call), call.inputs[1]
    if x is None or x.shape is None or indices.shape is None:
        return False
    return all(
        sizes.equal(n, count)
        or count == 1
        or (isinstance(n, int) and isinstance(count, int) and n % count == 0)
        for n, count in zip(x.shape, indices.shape, strict=True)
    )
