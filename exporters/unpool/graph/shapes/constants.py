"""Constants of any size, also where a few operators reshape, cast or repeat them."""

import math

import numpy as np
import onnx_ir as ir

from unpool.graph.shapes.info import NodeInfo, TensorInfo

RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
FOLDED = (*RESHAPES, "Cast", "CastLike", "Expand", "Transpose")
_MAX_COPIED = 1 << 24  # elements


def read(tensor: ir.TensorProtocol) -> np.ndarray | None:
    """Return a stored tensor's elements, unless its data is missing or does not fit its shape."""
    try:
        return tensor.numpy()
    except (ValueError, TypeError):
        return None


def fold(node: NodeInfo, array: np.ndarray, result: TensorInfo) -> np.ndarray | None:
    """Apply one of the operators in `FOLDED`, whose output has a static shape.

    A tensor that repeats one number takes no memory, whatever its size.
    """
    shape: tuple[int, ...] = result.shape  # type: ignore[assignment]
    if result.dtype is None or result.dtype.bitwidth < 8:
        return None
    if array.size == 1 or (array.size and not any(array.strides)):
        return np.broadcast_to(array[(0,) * array.ndim].astype(result.dtype.numpy()), shape)
    if math.prod(shape) > _MAX_COPIED:
        return None
    if node.op_type == "Expand":
        return np.broadcast_to(array, shape)
    if node.op_type == "Transpose":
        return array.transpose(node.attributes.get("perm"))
    return array.astype(result.dtype.numpy(), copy=False).reshape(shape)
