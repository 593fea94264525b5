"""Sizes during translation: an int where static, and otherwise an int64 scalar in the graph."""

import operator
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from unpool.errors import import_optional
from unpool.graph import sizes as graph_sizes
from unpool.pytorch import private, sizes
from unpool.pytorch.sizes import Size

op = import_optional("onnxscript", "torch").opset18


@sizes.spatial.register(ir.Value)
def _spatial(x: Any, rank: int, inner_axes: int = 0) -> list[Size]:
    axes = list(enumerate(x.shape))[-rank - inner_axes :][:rank]
    return [n if isinstance(n, int) else op.Gather(op.Shape(x), axis) for axis, n in axes]


@sizes.symbolic.register
def _symbolic_value(n: ir.Value) -> torch.SymInt | None:
    traced = private.traced_node(n)
    return traced.meta["val"] if traced else None


@sizes.symbolic.register
def _symbolic_dimension(n: ir.SymbolicDim) -> str | None:
    return n.value  # the exporter puts the user's names in only after translation


@sizes.scaled.register
def _scaled(n: ir.Value, factor: float) -> ir.Value:
    return graph_sizes.scaled(_emit, n, factor)


def _emit(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
    operands = [op.Constant(value_ints=v) if isinstance(v, list) else v for v in inputs]
    return getattr(op, op_type)(*operands, **attributes)


def vector(size: Sequence[Size]) -> ir.Value:
    """Join sizes into the int64 vector that a node's `size` input takes."""
    one = op.Constant(value_ints=[1])
    parts = [
        op.Constant(value_ints=[n]) if isinstance(n, int) else op.Reshape(n, one) for n in size
    ]
    return op.Concat(*parts, axis=0)


def translate_trunc(number: ir.Value) -> ir.Value:
    """Translate `int(number)`."""
    return _scaled_length(number) or op.Cast(number, to=ir.DataType.INT64)


def translate_floor(number: ir.Value) -> ir.Value:
    """Translate `math.floor(number)`."""
    return _scaled_length(number) or op.Cast(op.Floor(number), to=ir.DataType.INT64)


def _scaled_length(product: Any) -> ir.Value | None:
    """Round `size * factor` down exactly. PyTorch's float32 gives one too many at 50 * 2.3."""
    traced = private.traced_node(product)
    if traced and traced.target is operator.mul:
        for size, factor in zip(product.producer().inputs, reversed(traced.args), strict=True):
            cast = size.producer()
            is_size = cast and cast.op_type == "Cast" and cast.inputs[0].dtype == ir.DataType.INT64
            if is_size and isinstance(factor, float) and 2**-31 < factor < 2**31:
                return sizes.scaled(cast.inputs[0], factor)
    return None
