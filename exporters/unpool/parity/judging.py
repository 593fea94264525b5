"""Judging a model's outputs by how far rounding moves those of the reference."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from unpool.io.feeds import Feed, is_float
from unpool.parity.comparison import Criterion, Difference, Expected
from unpool.parity.near_ties import Flips, Observation, explain_flips, model_indices
from unpool.parity.reference import Detail, Reference, RefusedError, Trace
from unpool.parity.rounding import add_noise

# More runs can only widen what is allowed, so they stop as soon as the model agrees.
_RUNS = (0, 2, 4, 8, 16, 24, 32, 48, 64)
# After this many they also stop if so much is wrong that further runs cannot explain it.
_ENOUGH_RUNS = 16


class Judgement(NamedTuple):
    trace: Trace  # of the reference, with the model's near-ties
    expected: dict[str, Expected]  # by the name of the model's output, as are the differences
    differences: dict[str, Difference]
    flips: list[Flips]

    @property
    def agrees(self) -> bool:
        return all(difference.agrees for difference in self.differences.values())


class Judge:
    """Compares outputs for one feed with the reference's, which it runs as often as it needs to."""

    def __init__(
        self,
        reference: Reference,
        feed: Feed,
        criterion: Criterion,
        seed: int,
        on_run: Callable[[], object],
    ) -> None:
        self.reference, self.feed, self.criterion = reference, feed, criterion
        self._seed, self._rng, self._on_run = seed, np.random.default_rng(seed), on_run

    def against(self, reference: Reference) -> "Judge":
        return Judge(reference, self.feed, self.criterion, self._seed, self._on_run)

    def compare(
        self, trace: Trace, outputs: Mapping[str, np.ndarray], flips: list[Flips] | None = None
    ) -> Judgement:
        """Compare without running anything. Outputs pair up by name, or else by position."""
        expected = {output.name: output for output in trace.outputs}
        if set(expected) != set(outputs):
            expected = dict(zip(outputs, trace.outputs, strict=True))
        # A model that takes float16 where the reference takes float32 may give float16 as well.
        pairs = zip(trace.input_types, self.feed.values(), strict=True)
        types = {theirs: array.dtype for theirs, array in pairs if theirs != array.dtype}
        differences = {}
        for name, actual in outputs.items():
            dtype = expected[name].array.dtype
            differences[name] = self.criterion.compare(
                expected[name], actual, types.get(dtype, dtype)
            )
        return Judgement(trace, expected, differences, flips or [])

    def judge(
        self,
        outputs: Mapping[str, np.ndarray],
        seen: Observation | None = None,
        detail: Detail = Detail.POOLS,
    ) -> Judgement:
        """Compare `outputs` with the reference, following the near-ties of the pools in `seen`.

        The indices of a pool that `seen` shows are held fixed while noise is added, which keeps
        the comparison tight. Any other pool decides anew in each run, and its flips widen it.
        """
        seen = seen or Observation({}, [], [])
        pools = self.reference.run(self.feed, detail).pools if seen.indices else []
        forced = model_indices(pools, seen)
        held = set(forced)
        while True:
            judgement, unexplained = self._measure(outputs, seen, detail, forced, held)
            if not unexplained:
                return judgement
            forced = {name: each for name, each in forced.items() if name not in unexplained}

    def _measure(
        self,
        outputs: Mapping[str, np.ndarray],
        seen: Observation,
        detail: Detail,
        forced: Mapping[str, np.ndarray],
        held: set[str],
    ) -> tuple[Judgement, set[str]]:
        """Return the judgement, and the pools whose `forced` indices are no near-ties."""
        trace = self.reference.run(self.feed, detail, forced)
        fixed = {p.name: forced.get(p.name, p.indices) for p in trace.pools if p.name in held}
        done = 0
        for runs in _RUNS:
            for _ in range(done, runs):
                self._run_with_noise(trace, detail, fixed)
            done = runs
            flips = {
                pool.name: explain_flips(pool, forced[pool.name], seen, self.criterion)
                for pool in trace.pools
                if pool.name in forced
            }
            unexplained = {name for name, each in flips.items() if each is None}
            judgement = self.compare(trace, outputs, [f for f in flips.values() if f and f.flipped])
            if judgement.agrees and not unexplained:
                break
            if runs >= _ENOUGH_RUNS and any(map(_is_hopeless, judgement.differences.values())):
                break
        return judgement, unexplained

    def _run_with_noise(
        self, trace: Trace, detail: Detail, fixed: Mapping[str, np.ndarray]
    ) -> None:
        self._on_run()
        feed = {name: self._rounded(array) for name, array in self.feed.items()}
        with suppress(RefusedError):  # noise can push a computed index out of range
            noisy = self.reference.run(feed, detail, fixed, self.criterion.rounding)
            for values, others in zip(trace.recorded(), noisy.recorded(), strict=True):
                if len(values) == len(others):  # else the module took another branch
                    for value, other in zip(values, others, strict=True):
                        value.record(other.array)

    def _rounded(self, array: np.ndarray) -> np.ndarray:
        rounding = self.criterion.rounding
        # A single number is more likely a scale or a threshold than data.
        if not (rounding.rounds_inputs and is_float(array)) or array.size == 1:
            return array
        uniform = self._rng.uniform(-1, 1, array.shape)
        noisy = add_noise(array.astype(np.float64), uniform, rounding, share=rounding.quantization)
        return noisy.astype(array.dtype)


def _is_hopeless(difference: Difference) -> bool:
    if not difference.compared:
        return bool(difference.fault)
    return difference.wrong > max(100, difference.compared // 20)
