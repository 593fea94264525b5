"""An .onnx file as the reference: as it stands, on the CPU."""

from collections.abc import Mapping

import numpy as np

from unpool.errors import UnpoolError
from unpool.ort.session import PROVIDERS
from unpool.parity import graphs
from unpool.parity.comparison import Expected
from unpool.parity.reference import Feed, Pool, RefusedError, Trace, expect
from unpool.parity.sessions import Session, Source, instrumented, replacement_of

_CPU = PROVIDERS["cpu"]


class OnnxReference:
    def __init__(self, source: Source, input_names: list[str], tolerance: float | None) -> None:
        """`input_names` are the model's. Inputs pair up by name, or failing that by position."""
        self._source, self._chosen = source, tolerance
        graph = graphs.load(source).graph
        names = list(map(graphs.name_of, graphs.fed_inputs(graph)))
        if len(names) != len(input_names):
            raise UnpoolError(f"the reference takes {names}, but the model takes {input_names}")
        self._inputs = input_names if set(names) == set(input_names) else names
        self._outputs = list(map(graphs.name_of, graph.outputs))
        self._tolerances = graphs.tolerances(graph)
        self._sites = [site for site in graphs.pool_sites(graph) if site.indices and not site.bias]
        self._values = list(map(graphs.name_of, graphs.dependent_values(graph)))
        try:
            self._plain = Session(source, (_CPU, {}), optimize=False)
        except UnpoolError as error:
            raise UnpoolError(f"ONNX Runtime cannot load the reference: {error}") from error

    def run(
        self, feed: Feed, replaced: Mapping[str, np.ndarray], *, pools: bool, values: bool
    ) -> Trace:
        sites = self._sites if pools else []
        shown = [name for site in sites for name in (site.x, site.indices) if name]
        shown += self._values if values else []
        session = self._plain
        if shown:
            session = instrumented(graphs.load(self._source), (_CPU, {}), shown, replaced)
        feed = dict(zip(self._inputs, feed.values(), strict=True))
        try:
            found = session.run(feed | {replacement_of(name): a for name, a in replaced.items()})
        except UnpoolError as error:
            raise RefusedError(str(error)) from error

        def expected(name: str | None, arrays: Mapping[str, np.ndarray] = found) -> Expected:
            if name is None or name not in arrays:
                raise UnpoolError(f"only tensors can be compared, and {name!r} is not one")
            return expect(name, arrays[name], self._tolerances.get(name, 0.0), self._chosen)

        forced = {**found, **replaced}
        return Trace(
            [expected(name, forced) for name in self._outputs],
            [
                Pool(
                    f"pool '{site.name}'",
                    expected(site.x),
                    expected(site.indices),
                    site.plane_rank or found[site.x].ndim,
                    site.channels_last,
                )
                for site in sites
            ],
            [expected(name, forced) for name in self._values if values and name in found],
        )
