"""What the two kinds of reference, a PyTorch module and an ONNX model, have in common."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from unpool.io.feeds import Feed
from unpool.parity.comparison import Expected
from unpool.parity.rounding import Rounding


class RefusedError(Exception):
    """The reference does not take these inputs."""


class Detail(IntEnum):
    """How much of a run is recorded. Each level includes those before it."""

    OUTPUTS = 0
    POOLS = 1
    ALL_VALUES = 2


class Pool(NamedTuple):
    """One max pool in a run of the reference."""

    name: str  # unique in the run
    x: Expected
    indices: np.ndarray  # as the pool chose them, even if others were forced on its readers
    plane_rank: int  # how many axes of `indices` belong to one plane
    channels_last: bool = False


@dataclass
class Trace:
    """The record of one run of the reference."""

    outputs: list[Expected] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=list)
    values: list[Expected] = field(default_factory=list)
    input_types: list[np.dtype] = field(default_factory=list)
    computes_in: Collection[str] = ()  # the names of types, as `rounding_between` takes them

    def recorded(self) -> list[list[Expected]]:
        return [self.outputs, [pool.x for pool in self.pools], self.values]


class Reference(Protocol):
    def weights(self) -> list[np.ndarray]:
        """Return the floating-point constants."""
        ...

    def run(
        self,
        feed: Feed,
        detail: Detail = Detail.OUTPUTS,
        forced: Mapping[str, np.ndarray] | None = None,
        noise: Rounding | None = None,
    ) -> Trace:
        """Run once, or raise RefusedError.

        `forced` gives, by the name of a pool, indices to use in place of those that it chooses.
        With `noise`, every operation's result is moved at random, differently in each run.
        """
        ...
