"""An ONNX model as the reference. It runs on the CPU, without our optimizations."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph import dataflow
from unpool.io import model_files, weights
from unpool.io.feeds import Feed, input_specs, is_float
from unpool.parity import graphs
from unpool.parity.comparison import Expected
from unpool.parity.onnx_noise import add_noise_nodes
from unpool.parity.reference import Detail, Pool, RefusedError, Trace
from unpool.parity.rounding import Rounding
from unpool.parity.sessions import CPU, Session, instrument, replacement_of
from unpool.passes.convert import convert_model

# Each session holds the weights. A check needs one plain, two that show pools, and one with noise.
_OPEN_SESSIONS = 4


class Repair(NamedTuple):
    """A reference in which `convert` has repaired what its exporter wrote wrongly."""

    reference: "OnnxReference"
    description: str


class OnnxReference:
    def __init__(self, model: ir.Model, input_names: list[str], seed: int) -> None:
        """`input_names` are the checked model's. Inputs pair up by name, or else by position."""
        self.model, self._seed = model, seed
        specs = input_specs(model.graph)
        if len(specs) != len(input_names):
            raise UnpoolError(f"the reference takes {list(specs)}, but the model {input_names}")
        order = input_names if set(specs) == set(input_names) else specs
        self.input_types = {name: specs[name].dtype for name in order}
        self._computes_in = graphs.computes_in(model)
        self._computed = set(map(graphs.name_of, graphs.computed_values(model.graph)))
        self._values = list(map(graphs.name_of, graphs.data_results(model.graph)))
        sites = [site for site in graphs.pool_sites(model.graph) if site.x]
        names = [site.name for site in sites]
        self._pools = {
            f"pool '{site.name if names.count(site.name) == 1 else site.indices}'": site
            for site in sites
        }
        self._session = lru_cache(_OPEN_SESSIONS)(self._open)
        try:
            self._session((), (), None)
        except UnpoolError as error:
            raise UnpoolError(f"ONNX Runtime cannot load the reference: {error}") from error

    @cached_property
    def repair(self) -> Repair | None:
        """None if there is nothing to repair. Other families stay, and so are still checked."""
        with suppress(UnpoolError):
            families = {each.family for each in convert_model(model_files.load(self.model)).changed}
            if "max_unpool" in families:  # its repair starts from the converted pool
                families.add("max_pool")
            model = model_files.load(self.model)
            if families and (changes := convert_model(model, ops=families).changed):
                first, more = changes[0], len(changes) - 1
                where = f"'{first.node_name}'" + (f" and {more} more nodes" if more else "")
                repaired = OnnxReference(model, list(self.input_types), self._seed)
                return Repair(repaired, f"at {where}, {first.reason}")
        return None

    def weights(self) -> list[np.ndarray]:
        return [t.numpy() for t, _ in weights.slots(self.model) if t.dtype.is_floating_point()]

    def _open(
        self,
        shown: tuple[str | None, ...],
        replaced: tuple[tuple[str, np.dtype], ...],
        noise: Rounding | None,
    ) -> Session:
        model = model_files.load(self.model)
        if noise:
            _annotate_unknown_types(model)
            add_noise_nodes(model, noise, self._seed)
        return Session(instrument(model, shown, dict(replaced)), CPU, optimize=False)

    def run(
        self,
        feed: Feed,
        detail: Detail = Detail.OUTPUTS,
        forced: Mapping[str, np.ndarray] | None = None,
        noise: Rounding | None = None,
    ) -> Trace:
        pools = self._pools if detail >= Detail.POOLS else {}
        values = self._values if detail >= Detail.ALL_VALUES else []
        shown = (*(name for site in pools.values() for name in (site.x, site.indices)), *values)
        replaced = {pools[name].indices: array for name, array in (forced or {}).items()}
        session = self._session(shown, tuple((n, a.dtype) for n, a in replaced.items()), noise)
        inputs = {
            name: array.astype(dtype, copy=False) if is_float(array) else array
            for (name, dtype), array in zip(self.input_types.items(), feed.values(), strict=True)
        }
        try:
            found = session.run(inputs | {replacement_of(n): a for n, a in replaced.items()})
        except UnpoolError as error:
            raise RefusedError(str(error)) from error

        def expected(name: str | None) -> Expected:
            if name is None or name not in found:
                raise UnpoolError(f"only tensors can be compared, and {name!r} is not one")
            array = replaced.get(name, found[name])
            return Expected(name, array, name not in self._computed or not is_float(array))

        return Trace(
            [expected(output.name) for output in self.model.graph.outputs],
            [
                Pool(
                    name,
                    expected(site.x),
                    found[site.indices],
                    site.plane_rank or found[site.indices].ndim - 2,
                    site.channels_last,
                )
                for name, site in pools.items()
            ],
            [expected(name) for name in values if name in found],
            list(self.input_types.values()),
            self._computes_in,
        )


def _annotate_unknown_types(model: ir.Model) -> None:
    """Only ONNX Runtime knows the results of its own operators, such as those of com.microsoft."""
    known = dataflow.element_types(model)
    unknown = {v.name: v for v in graphs.data_results(model.graph) if v not in known and not v.type}
    if unknown:
        session = Session(instrument(model_files.load(model), unknown), CPU, optimize=False)
        for name, dtype in session.output_types().items():
            if name in unknown:
                unknown[name].dtype = dtype
