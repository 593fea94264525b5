"""Sizes: an int where static, else a SymInt while tracing and an int64 scalar in ONNX."""

from fractions import Fraction
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from unpool import sampling

op: Any = opset18  # its annotations describe eager use, not the exporter's values

_SIGNIFICAND_BITS = 53
_LIMB_BITS = 26
_MAX_SIZE = 2**31


def spatial(x: Any, rank: int) -> list[Any]:
    """The last `rank` sizes of a tensor."""
    if isinstance(x, torch.Tensor):
        return [settled(n) for n in x.shape[-rank:]]
    return [
        n if isinstance(n, int) else op.Gather(op.Shape(x), axis)
        for axis, n in list(enumerate(x.shape))[-rank:]
    ]


def settled(n: Any) -> Any:
    """An int in place of a symbol that can have only one value."""
    return int(n) if isinstance(n, torch.SymInt) and n.node.expr.is_number else n


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or dimensions of ONNX values, are the same for every input."""
    return _expression(a) is not None and _expression(a) == _expression(b)


def _expression(n: Any) -> str | None:
    if isinstance(n, ir.Value):
        n = source(n).meta["val"] if source(n) else None
    if isinstance(n, ir.SymbolicDim):
        n = n.value
    return None if n is None else str(n)


def source(value: ir.Value) -> Any:
    """The traced node that PyTorch's exporter made this value from, if any."""
    producer = value.producer()
    return producer.meta.get("node") if producer else None


def scaled(n: Any, factor: float) -> Any:
    """floor(n * factor), with the product rounded to a double as in PyTorch."""
    if isinstance(n, int):
        return sampling.output_size(n, factor)
    if isinstance(n, torch.SymInt):
        return n * int(factor) if factor.is_integer() else torch.sym_int(n * factor)
    if fraction := sampling.exact_fraction(factor):
        return op.Div(op.Mul(n, fraction.numerator), fraction.denominator)
    return _rounded_product(n, Fraction(factor))


def _rounded_product(n: ir.Value, factor: Fraction) -> ir.Value:
    """In integers, since TensorRT's shape arithmetic has no doubles.

    Rounding lifts a product to the next integer if it falls short by at most half a unit in its
    last place. That half doubles each time that n * numerator gains a bit.
    """
    top, bottom = factor.numerator, factor.denominator
    lengths = range(_SIGNIFICAND_BITS, max(_SIGNIFICAND_BITS + 1, (top * _MAX_SIZE).bit_length()))
    thresholds = [-(-(2**bits) // top) for bits in lengths]
    halves = [2 ** (bits - _SIGNIFICAND_BITS) for bits in lengths]
    reached = op.Min(op.Div(n, op.Constant(value_ints=thresholds)), 1)
    half = op.ReduceMax(op.Mul(reached, op.Constant(value_ints=halves)), keepdims=0)
    # Two limbs keep the product within 64 bits.
    limb = min(bottom, 2**_LIMB_BITS)
    carry = op.Div(op.Add(op.Mul(n, top % limb), half), limb)
    return op.Div(op.Add(op.Mul(n, top // limb), carry), bottom // limb)


def vector(size: Any) -> ir.Value:
    """A size input."""
    one = op.Constant(value_ints=[1])
    parts = [
        op.Constant(value_ints=[n]) if isinstance(n, int) else op.Reshape(n, one) for n in size
    ]
    return op.Concat(*parts, axis=0)
