"""When two tensors count as the same."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

# What rounding may add up to over a deep network, as a share of a value's size.
TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 3e-2, "bfloat16": 1e-1}
_SAMPLE = 4096


class Expected(NamedTuple):
    """A value of the reference."""

    name: str
    array: np.ndarray
    tolerance: float  # 0 for what was only selected or copied from the inputs and weights


class Difference(NamedTuple):
    compared: int  # elements
    wrong: int
    largest: float  # the largest absolute error
    fault: str = ""  # what is wrong, if it is more than a distance

    @property
    def agrees(self) -> bool:
        return not (self.wrong or self.fault)


def is_float(array: np.ndarray) -> bool:
    return array.dtype.name in TOLERANCES


def carried_tolerance(operands: Iterable[float], computes: bool, dtype: str | None) -> float:
    """The tolerance of an operator's result: that of the coarsest type it has been through."""
    inherited = max(operands, default=0.0)
    if not (inherited or computes):
        return 0.0
    return max(inherited, TOLERANCES.get(dtype or "", TOLERANCES["float64"]))


def _wide(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).astype(np.float64 if array.itemsize == 8 else np.float32, copy=False)


def _typical(values: np.ndarray) -> float:
    """The median size of the values that are not zero: no outlier or mask can inflate it."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes[:: sizes.size // _SAMPLE | 1])) if sizes.size else 0.0


def compare_values(expected: Expected, actual: np.ndarray) -> Difference:
    """Element by element, whatever the two shapes and types."""
    wrong: Any
    if expected.array.dtype.kind in "OU":
        return Difference(actual.size, int((expected.array.ravel() != actual.ravel()).sum()), 0.0)
    want, got = _wide(expected.array), _wide(actual)
    with np.errstate(all="ignore"):
        same = (want == got) | (np.isnan(want) & np.isnan(got))
        error = np.where(same, 0, np.abs(want - got))
        if not is_float(expected.array):
            wrong = expected.array.ravel() != actual.ravel()
        elif not expected.tolerance:
            wrong = ~same | ((want == 0) & (np.signbit(want) != np.signbit(got)))
        else:
            close = error <= expected.tolerance * (np.abs(want) + _typical(want))
            wrong = ~(same | (close & np.isfinite(want)))
    nans = int(np.isnan(error).sum())
    largest = float(np.fmax.reduce(error, initial=0))
    fault = f"NaN on one side at {nans:,} places" if nans else ""
    return Difference(want.size, int(wrong.sum()), largest, fault)


def compare(expected: Expected, actual: np.ndarray) -> Difference:
    """An output, whose shape and type count too."""
    want = expected.array
    if actual.shape != want.shape:
        return Difference(0, 0, 0.0, f"shape {list(actual.shape)}, not {list(want.shape)}")
    if actual.dtype != want.dtype:
        return Difference(0, 0, 0.0, f"type {actual.dtype}, not {want.dtype}")
    if expected.tolerance and want.size and np.isnan(_wide(want)).all():
        return Difference(0, 0, 0.0, "the reference computes only NaN, which shows nothing")
    return compare_values(expected, actual)


def resembles(expected: Expected, actual: np.ndarray) -> bool:
    """Whether an inner value of the model is this one of the reference, in whatever shape."""
    want = expected.array
    if want.size != actual.size or is_float(want) != is_float(actual):
        return False
    if want.size > _SAMPLE:  # most candidates fail on a few elements, by far
        step = want.size // 256 | 1
        few = Expected("", want.flat[::step], expected.tolerance * 100)
        if compare_values(few, actual.flat[::step]).wrong > 128:
            return False
    return compare_values(expected, actual).agrees
