"""Refusing bad sizes and indices at run time, with operators that were not made for it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from unpool.errors import UnpoolError
from unpool.passes.portable.operands import Operands
from unpool.passes.portable.tensor import FLOAT, INT32, INT64, Size, Tensor


def _named(tensor: Tensor, fault: str) -> Tensor:
    """Runtimes print the name of a node that fails, so the name carries the message."""
    node = tensor.value.producer()
    assert node is not None
    node.name = f"{node.name}: {fault}"
    return tensor


def refuse_size(bad: bool | Tensor, fault: str, vector: Tensor) -> Tensor:
    """Return `vector`, through a `Reshape` that fails if `bad`, which depends on sizes alone."""
    if isinstance(bad, Tensor):
        return _named(vector.reshape(vector.shape() + bad.where(1, 0)), fault)
    if bad:
        raise UnpoolError(fault)
    return vector


def refuse_short(node: Operands, least_sizes: Sequence[Size], fault: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, through a `Reshape` that fails if a spatial axis of the input is too short.

    Only such an axis gets a wrong size, so TensorRT still knows the others.
    """
    short = [
        size < least
        for size, least in zip(node.sizes, least_sizes, strict=False)
        if isinstance(least, Tensor) or least > 1
    ]
    if any(is_short is True for is_short in short):
        raise UnpoolError(fault)
    if all(is_short is False for is_short in short):
        return tensor
    have, shape, rank = node.x.shape(), tensor.shape(), len(node.sizes)
    if node.rank:  # which takes fewer nodes
        shape += (have < node.emit.vector(*[0] * (node.rank - rank), *least_sizes)).cast(INT64)
    else:
        error = (have.slice(0, -rank) < node.emit.vector(*least_sizes)).cast(INT64)
        shape = tensor.shape_ending(rank, shape.slice(0, -rank) + error)
    return _named(tensor.reshape(shape), fault)


def refuse_data(bad: Tensor, fault: str) -> Tensor:
    """Return zero, from a `Gather` that is out of range if `bad`. GPUs do not check that."""
    return _named(bad.emit.tensor([0]).gather(0, bad.where(1, 0)), fault)


class Checked(NamedTuple):
    indices: Tensor  # int32
    zero: Tensor  # float32; what a place that no index names is to hold


def check_indices(indices: Tensor, plane: Size, of: Tensor) -> Checked:
    """Refuse indices outside [0, plane), which place the values `of`.

    On a runtime that runs on regardless, every index becomes `plane` and zero becomes NaN.
    """
    emit = indices.emit
    bad = ((indices < 0) | (indices > emit.tensor(plane - 1).cast(indices.dtype))).any()
    nowhere = (refuse_data(bad, "an index is out of range") + plane).cast(INT32)
    zero = emit.tensor(0.0, FLOAT)
    if of.dtype.is_floating_point():
        zero = bad.where(math.nan, zero)
    return Checked(bad.where(nowhere, indices.cast(INT32)), zero)
