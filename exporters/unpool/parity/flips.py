"""Telling a near-tie from a fault.

Where a pool's input in the model equals that in the reference but for rounding, the reference's
own pool is run on the model's input. Any index that changes is a near-tie. The reference then runs
once more with those indices, and with nothing else changed. The model's indices are never trusted,
nor even read: if they are wrong, the outputs still disagree.
"""

from typing import NamedTuple

import numpy as np

from unpool.parity.comparison import compare_values, resembles
from unpool.parity.reference import Feed, Pool, Reference, Trace


class Flips(NamedTuple):
    """The near-ties of one pool."""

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


def _counterpart(pool: Pool, candidates: list[np.ndarray]) -> np.ndarray | None:
    """The model's version of the pool's input, in the reference's layout."""
    x = pool.x._replace(array=channels_first(pool.x.array, pool.plane_rank, pool.channels_last))
    if not x.tolerance:  # nothing was rounded, so nothing may flip
        return None
    alike = [c for c in candidates if c.dtype == x.array.dtype and resembles(x, c)]
    if not alike:
        return None
    best = min(alike, key=lambda c: compare_values(x, c).largest).reshape(x.array.shape)
    best = np.moveaxis(best, -1 - pool.plane_rank, -1) if pool.channels_last else best
    return np.ascontiguousarray(best)


def _measure(pool: Pool, other: np.ndarray) -> Flips:
    x, own, other = (
        channels_first(array, pool.plane_rank, pool.channels_last)
        for array in (pool.x.array, pool.indices.array, other)
    )
    planes = int(np.prod(own.shape[: own.ndim - pool.plane_rank]))
    x, own, other = (array.reshape(planes, -1) for array in (x, own, other))
    plane, place = np.nonzero(own != other)
    gaps = x[plane, own[plane, place]].astype(float) - x[plane, other[plane, place]].astype(float)
    return Flips(pool.name, plane.size, own.size, float(np.abs(gaps).max()))


def follow_flips(
    reference: Reference, feed: Feed, pool_inputs: list[np.ndarray], *, values: bool = False
) -> tuple[Trace, list[Flips]]:
    """The reference's run when it settles its near-ties as the model's `pool_inputs` do."""
    inputs: dict[str, np.ndarray] = {}
    while True:  # a pool after an unpool may match only once the flips before it are followed
        trace = reference.run(feed, inputs, pools=True, values=False)
        unmatched = (pool for pool in trace.pools if pool.x.name not in inputs)
        found = {pool.x.name: _counterpart(pool, pool_inputs) for pool in unmatched}
        if not (new := {name: x for name, x in found.items() if x is not None}):
            break
        inputs |= new
    indices = {p.indices.name: p.indices.array for p in trace.pools if p.x.name in inputs}
    trace = reference.run(feed, indices, pools=True, values=values)
    flips = []
    for pool in trace.pools:
        other = indices.get(pool.indices.name, pool.indices.array)
        if np.array_equal(other, pool.indices.array):
            continue
        if not resembles(pool.x, inputs[pool.x.name]):  # small errors added up from pool to pool
            return reference.run(feed, {}, pools=True, values=values), []
        flips.append(_measure(pool, other))
    return trace, flips
