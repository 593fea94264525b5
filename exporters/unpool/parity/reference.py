"""What `verify` needs of a reference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from unpool.parity.comparison import Expected, carried_tolerance, is_float

Feed = dict[str, np.ndarray]  # by the model's input names, in its order


class RefusedError(Exception):
    """The reference does not take these inputs."""


class Pool(NamedTuple):
    """One max pool of a run. The names of its input and indices are keys to replace them by."""

    name: str
    x: Expected
    indices: Expected  # as the pool chose them, even where others replace them
    plane_rank: int  # the indices count within a plane, which has this many of their axes
    channels_last: bool = False


@dataclass
class Trace:
    outputs: list[Expected] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=list)
    values: list[Expected] = field(default_factory=list)


class Reference(Protocol):
    def run(
        self, feed: Feed, replaced: Mapping[str, np.ndarray], *, pools: bool, values: bool
    ) -> Trace:
        """The outputs, and on request the pools and every value. Raises RefusedError."""
        ...


def expect(name: str, array: np.ndarray, carried: float, chosen: float | None) -> Expected:
    """`chosen`, the caller's tolerance, loosens nothing that is held to exactness."""
    if not carried or not is_float(array):
        return Expected(name, array, 0.0)
    own = carried_tolerance([carried], True, array.dtype.name)
    return Expected(name, array, own if chosen is None else chosen)
