"""The arithmetic of nearest upsampling: its output size in a graph, and the pixels it picks."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from unpool.native import sampling

_SIGNIFICAND_BITS = 53
_LIMB_BITS = 26
_MAX_SIZE = 2**31


def scaled(op: Callable[..., ir.Value], n: ir.Value, factor: float) -> ir.Value:
    """Return `sampling.output_size` of one size. `op` emits a node, as `Builder.op` does.

    Only int64 operators are used, since TensorRT's shape tensors have no doubles.
    """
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


def nearest_sources(n: int, out: int, ratio: float, exact: bool) -> np.ndarray:
    """Return the source of each output of NearestUpsample, along one axis."""
    step = np.float32(ratio) if ratio else np.float32(n) / np.float32(out)
    positions = (np.arange(out, dtype=np.float32) + np.float32(0.5 * exact)) * step
    return np.minimum(positions.astype(np.int64), n - 1)
