"""Whether an array of the model equals one of the reference, but for rounding."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unpool.io.feeds import is_float
from unpool.parity.rounding import Rounding

# An element may be this many times as far off as it moved in any run with noise.
_MARGIN = 2
_MEDIAN_SAMPLE = 4096


@dataclass
class Expected:
    """A value of the reference, and how far it moved in the runs with noise."""

    name: str
    array: np.ndarray
    exact: bool  # an integer, or only selected and copied from inputs and weights
    moved: np.ndarray | float = 0.0  # the largest distance of each element
    mean_moved: float = 0.0  # the largest mean distance of a run
    shape_varies: bool = False

    def record(self, noisy: np.ndarray) -> None:
        """Take note of this value in one more run with noise."""
        if noisy.shape != self.array.shape:
            self.shape_varies = True
        elif noisy.size:
            distance = _distance(self.array, noisy)
            distance[~np.isfinite(distance)] = 0  # noise left a function's domain
            self.moved = np.maximum(distance, self.moved)
            self.mean_moved = max(self.mean_moved, float(distance.mean(dtype=np.float64)))


class Difference(NamedTuple):
    """How an array differs from the expected one."""

    compared: int  # the number of elements
    wrong: int  # how many of them are further off than rounding explains
    largest: float  # the largest absolute error, among the wrong elements if there are any
    allowed: float = 0.0  # the error that was allowed at that place
    fault: str = ""  # what else is wrong

    @property
    def agrees(self) -> bool:
        return not (self.wrong or self.fault)


def _flat(array: np.ndarray) -> np.ndarray:
    narrow = array.itemsize <= 2 or array.dtype == np.float32
    return array.reshape(-1).astype(np.float32 if narrow else np.float64, copy=False)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The absolute differences, flattened. NaN equals NaN, and is at distance NaN from numbers."""
    unequal = a.ravel() != b.ravel()
    if a.dtype.kind in "OU":
        return unequal.astype(np.float32)
    x, y = _flat(a), _flat(b)
    with np.errstate(all="ignore"):
        distance = np.abs(x - y)
    if not is_float(a):  # float64 cannot tell all large integers apart
        return np.maximum(distance, unequal)
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, distance)


class Criterion(NamedTuple):
    """What counts as agreement: within rounding, or else within the caller's `tolerance`."""

    rounding: Rounding
    tolerance: float | None = None

    def is_exact(self, expected: Expected) -> bool:
        return expected.exact and not (self.rounding.rounds_inputs and is_float(expected.array))

    def allowed(self, expected: Expected) -> tuple[np.ndarray, float]:
        """Return the error allowed for each element, flattened, and for their mean."""
        last_step = np.zeros(expected.array.size, np.float32)
        if not self.is_exact(expected):
            sizes = np.nan_to_num(np.abs(_flat(expected.array)), nan=0, posinf=0)
            if self.tolerance is not None:
                nonzero = sizes[sizes != 0]
                step = nonzero.size // _MEDIAN_SAMPLE | 1
                median = np.median(nonzero[::step]) if nonzero.size else 0
                return self.tolerance * (sizes + median), np.inf
            last_step = sizes * self.rounding.relative + self.rounding.absolute
        mean = expected.mean_moved + last_step.sum(dtype=np.float64) / max(last_step.size, 1)
        return last_step + _MARGIN * expected.moved, float(mean)

    def compare_elements(self, expected: Expected, actual: np.ndarray) -> Difference:
        """Compare two arrays of one size, whatever their shapes and types."""
        if not actual.size:
            return Difference(0, 0, 0.0)
        error = _distance(expected.array, actual)
        allowed, allowed_mean = self.allowed(expected)
        wrong = ~(error <= allowed)
        if is_float(expected.array) and self.is_exact(expected):
            want, got = _flat(expected.array), _flat(actual)
            wrong |= (allowed == 0) & (want == 0) & (np.signbit(want) != np.signbit(got))
        count, fault = int(wrong.sum()), ""
        if nans := int(np.isnan(error).sum()):
            fault = f"NaN on one side at {nans:,} places"
        elif not count and (mean := float(error.mean(dtype=np.float64))) > allowed_mean:
            fault = f"the mean error is {mean:.2g}, and rounding explains {allowed_mean:.2g}"
        error = np.fmax(error, 0)
        place = np.argmax(np.where(wrong, error, -1) if count else error)
        return Difference(error.size, count, float(error[place]), float(allowed[place]), fault)

    def compare(self, expected: Expected, actual: np.ndarray, dtype: np.dtype) -> Difference:
        """Compare an output, which must also have the expected shape, and the type `dtype`."""
        want, fault = expected.array, ""
        if actual.shape != want.shape:
            fault = f"shape {list(actual.shape)}, not {list(want.shape)}"
            if expected.shape_varies:
                fault += "; rounding changes this shape, so compare the values that decide it"
        elif actual.dtype not in (want.dtype, dtype):
            fault = f"type {actual.dtype}, not {want.dtype}"
        elif not expected.exact and want.size and np.isnan(_flat(want)).all():
            fault = "the reference computes only NaN, which shows nothing"
        return (
            Difference(0, 0, 0.0, 0.0, fault) if fault else self.compare_elements(expected, actual)
        )


def relative_movement(expected: Expected) -> float:
    """Return how far noise moved a value, as a share of how much its elements vary."""
    if not expected.mean_moved or not is_float(expected.array):
        return 0.0
    values = _flat(expected.array)
    values = values[np.isfinite(values)]
    variation = np.abs(values - values.mean()).mean() if values.size else 0
    return expected.mean_moved / float(variation) if variation else 0.0
