"""How PyTorch turns a scale factor into a size and a sampling ratio."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

_MAX_TERM = 1 << 16


def output_size(n: int, factor: float) -> int:
    return math.floor(n * float(factor))


def scale_attributes(factors: Sequence[float], recompute: bool = False) -> dict[str, list[float]]:
    """NearestUpsample's `ratios`. With `recompute` the sizes alone give them."""
    return {} if recompute else {"ratios": [float(np.float32(1 / f)) for f in factors]}


def exact_fraction(factor: float) -> Fraction | None:
    """A fraction f with floor(n * f) == output_size(n, factor) for every n, if there is one."""
    fraction = Fraction(factor).limit_denominator(_MAX_TERM)
    if float(fraction) != factor or not 0 < fraction.numerator <= _MAX_TERM:
        return None
    # A factor just under its fraction, such as 2.3, can round a whole product down to the integer
    # below. It cannot if it falls short by no more than half of the smallest relative step.
    return fraction if 1 - Fraction(factor) / fraction <= Fraction(1, 2**54) else None
