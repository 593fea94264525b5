"""Telling a near-tie in a max pool from a fault.

Two elements of a window can be so close that rounding decides which is larger. An unpool then puts
the value in another place, and the outputs differ by far more than a rounding error. So the
reference is run with the model's indices, and each index that differs from its own is checked:
the two candidates must be no further apart in the reference than rounding can move them.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from unpool.parity.comparison import Criterion
from unpool.parity.reference import Pool

# An array of the model is taken for a pool's input if its mean error is below this share.
_SAME_INPUT = 0.05


class Observation(NamedTuple):
    """A run of the model that also shows its pools. Their arrays are channels first."""

    outputs: dict[str, np.ndarray]
    indices: list[np.ndarray]
    pool_inputs: list[np.ndarray]


class Flips(NamedTuple):
    """The near-ties of one pool that the model decided differently from the reference."""

    pool: str
    flipped: int
    total: int
    gap: float  # the most by which two candidates differ in the reference

    def __str__(self) -> str:
        return (
            f"{self.pool}: {self.flipped:,} of {self.total:,} indices flip, "
            f"between candidates at most {self.gap:.2g} apart"
        )


def channels_first(array: np.ndarray, rank: int, channels_last: bool) -> np.ndarray:
    return np.moveaxis(array, -1, -1 - rank) if channels_last else array


def _by_plane(pool: Pool, array: np.ndarray) -> np.ndarray:
    """View an array in the layout of the pool's input or indices with one row for each plane."""
    planes = channels_first(pool.indices, pool.plane_rank, pool.channels_last).shape
    array = channels_first(array, pool.plane_rank, pool.channels_last)
    return array.reshape(prod(planes[: -pool.plane_rank]), -1)


def model_indices(pools: list[Pool], seen: Observation) -> dict[str, np.ndarray]:
    """Pair each pool of the reference with one of the model, and return the model's indices.

    Pools of one size pair up one to one, the most similar first. A pool that is left over takes
    the most similar again, since an exporter merges pools that do the same.
    """
    pairs = [
        (pool, number, _converted(pool, indices))
        for pool in pools
        for number, indices in enumerate(seen.indices)
        if indices.size == pool.indices.size > 0
    ]
    pairs.sort(key=lambda pair: float(np.mean(pair[2] != pair[0].indices)))
    found: dict[str, np.ndarray] = {}
    taken = set()
    for may_share in False, True:
        for pool, number, indices in pairs:
            if pool.name not in found and (may_share or number not in taken):
                found[pool.name] = indices
                taken.add(number)
    return found


def _converted(pool: Pool, indices: np.ndarray) -> np.ndarray:
    """Give the model's indices the shape, layout and type of those of `pool`."""
    own, plane_size = _by_plane(pool, pool.indices), _by_plane(pool, pool.x.array).shape[1]
    # ONNX's MaxPool counts across the whole tensor, and the other pools within a plane.
    result = own - own % plane_size + indices.reshape(own.shape) % plane_size
    result = result.reshape(channels_first(pool.indices, pool.plane_rank, pool.channels_last).shape)
    result = np.moveaxis(result, -1 - pool.plane_rank, -1) if pool.channels_last else result
    return np.ascontiguousarray(result, pool.indices.dtype)


def _model_input(x: np.ndarray, seen: Observation) -> np.ndarray | None:
    candidates = [each.reshape(x.shape) for each in seen.pool_inputs if each.size == x.size]
    errors = [np.nansum(np.abs(each.astype(np.float64) - x)) for each in candidates]
    if not errors or min(errors) > _SAME_INPUT * np.nansum(np.abs(x)):
        return None
    return candidates[int(np.argmin(errors))]


def explain_flips(
    pool: Pool, indices: np.ndarray, seen: Observation, criterion: Criterion
) -> Flips | None:
    """Describe how the model's `indices` differ from the pool's. None if rounding cannot be why."""
    x = _by_plane(pool, pool.x.array).astype(np.float64)
    allowed = _by_plane(pool, criterion.allowed(pool.x)[0].reshape(pool.x.array.shape))
    allowed = (
        allowed
        + criterion.rounding.quantization * np.abs(np.nan_to_num(x, posinf=0, neginf=0)).max()
    )
    own, other = (_by_plane(pool, each) % x.shape[1] for each in (pool.indices, indices))
    plane, window = np.nonzero(own != other)
    ours, theirs = (plane, own[plane, window]), (plane, other[plane, window])
    with np.errstate(invalid="ignore"):
        gaps, reach = x[ours] - x[theirs], allowed[ours] + allowed[theirs]
        # A tie between values that no rounding moves, such as a ReLU's zeros, has one right answer.
        explained = (gaps >= 0) & (gaps <= reach) & (reach > 3 * criterion.rounding.absolute)
        if (shown := _model_input(x, seen)) is not None:
            first_of_equals = (shown[theirs] == shown[ours]) & (theirs[1] < ours[1])
            explained &= (shown[theirs] > shown[ours]) | first_of_equals
            for place in ours, theirs:
                explained &= np.abs(shown[place] - x[place]) <= allowed[place]
    if not explained.all():
        return None
    return Flips(pool.name, plane.size, own.size, float(gaps.max(initial=0)))
