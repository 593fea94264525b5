"""Which pixels ONNX's Resize picks, and the sampling of NearestUpsample that picks the same."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from unpool.graph.sizes import nearest_sources
from unpool.passes.convert.context import Declined, require

MAX_LENGTH = 1 << 21
_PROBE = 64  # input pixels; under a periodic rule they stand for any number

_ROUNDINGS: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


class Axis(NamedTuple):
    """A Resize along one axis."""

    transformation: str
    rounding: str
    n: int
    out: int
    scale: float


def _by_formula(axis: Axis, real: Any) -> np.ndarray:
    transformation, rounding, n, out, _ = axis
    j, scale = np.arange(out, dtype=real), real(axis.scale)
    centred = (j + 0.5) / scale - 0.5
    shortfall = real(n / 2 * (1 - out / (axis.scale * n)))
    coordinates = {
        "asymmetric": lambda: j / scale,
        "align_corners": lambda: j * (n - 1) / max(out - 1, 1),
        "half_pixel": lambda: centred,
        "half_pixel_symmetric": lambda: centred + shortfall,
        "pytorch_half_pixel": lambda: centred * (out > 1),
        "tf_half_pixel_for_nn": lambda: (j + 0.5) / scale,
    }
    require(
        transformation in coordinates and rounding in _ROUNDINGS,
        f"NearestUpsample has nothing like {transformation} with {rounding}",
    )
    return np.clip(_ROUNDINGS[rounding](coordinates[transformation]()), 0, n - 1).astype(np.int64)


def in_runtime(axis: Axis) -> np.ndarray:
    """Return each output's source in a runtime, which copies where the size stays the same."""
    return np.arange(axis.n) if axis.out == axis.n else _by_formula(axis, np.float32)


def is_power_of_two(scale: float) -> bool:
    return math.frexp(scale)[0] == 0.5


@lru_cache(maxsize=1024)
def _ratio(axis: Axis, exact: bool) -> float | None:
    """Return the ratio under which NearestUpsample picks this axis's pixels, if there is one."""
    require(0 < axis.out <= MAX_LENGTH, f"an axis of {axis.out} pixels is too long or empty")
    pixels = _by_formula(axis, np.float64)
    require(np.array_equal(pixels, in_runtime(axis)), "its pixels depend on the runtime")
    for ratio in (0.0, float(np.float32(1 / axis.scale))):
        if np.array_equal(nearest_sources(axis.n, axis.out, ratio, exact), pixels):
            return ratio
    return None


def probe(transformation: str, rounding: str, scale: float) -> Axis:
    """Return a sample axis that stands for any size, if the pixels repeat in an exact period."""
    whole = scale.is_integer()
    sizeless = ("asymmetric", "half_pixel", "tf_half_pixel_for_nn")
    require(
        (whole and transformation != "align_corners")
        or (is_power_of_two(scale) and transformation in sizeless),
        "the pixels that it picks cannot be shown to be the same at every input size",
    )
    n = _PROBE if whole else round(_PROBE / scale)
    return Axis(transformation, rounding, n, round(n * scale), scale)


def sampling(axes: Sequence[Axis], probed: Sequence[bool]) -> dict[str, Any]:
    """Return NearestUpsample's `ratios` and `exact`. `probed` tells which axes are samples."""
    # 1 / 3 is not a float. Sampling at the centres keeps its error clear of every boundary.
    inexact = any(p and not is_power_of_two(a.scale) for a, p in zip(axes, probed, strict=True))
    for exact in (True,) if inexact else (False, True):
        ratios = [_ratio(axis, exact) for axis in axes]
        if None not in ratios:
            ratios = [1 / a.scale if p else r for a, p, r in zip(axes, probed, ratios, strict=True)]
            return ({"ratios": ratios} if any(ratios) else {}) | ({"exact": 1} if exact else {})
    raise Declined("it picks other pixels than either `nearest` or `nearest-exact`")
