"""Size arithmetic as int64 operators, since TensorRT's shape tensors have no doubles."""

from collections.abc import Callable
from fractions import Fraction

import onnx_ir as ir

from unpool.native import sampling

_SIGNIFICAND_BITS = 53
_LIMB_BITS = 26
_MAX_SIZE = 2**31


def scaled(op: Callable[..., ir.Value], n: ir.Value, factor: float) -> ir.Value:
    """`sampling.output_size` of one size. `op` emits a node, as `Builder.op` does."""
    if fraction := sampling.exact_fraction(factor):
        return op("Div", op("Mul", n, fraction.numerator), fraction.denominator)
    # Rounding to a double lifts a product to the next integer if it falls short by at most half a
    # unit in its last place. That half doubles each time that n * top gains a bit.
    top, bottom = Fraction(factor).as_integer_ratio()
    lengths = range(_SIGNIFICAND_BITS, max(_SIGNIFICAND_BITS + 1, (top * _MAX_SIZE).bit_length()))
    thresholds = [-(-(2**bits) // top) for bits in lengths]
    halves = [2 ** (bits - _SIGNIFICAND_BITS) for bits in lengths]
    reached = op("Div", op("Mul", n, 2), op("Add", n, thresholds))  # 1 from each threshold on
    half = op("ReduceMax", op("Mul", reached, halves), keepdims=0)
    # Two limbs keep the product within 64 bits.
    limb = min(bottom, 2**_LIMB_BITS)
    carry = op("Div", op("Add", op("Mul", n, top % limb), half), limb)
    return op("Div", op("Add", op("Mul", n, top // limb), carry), bottom // limb)
