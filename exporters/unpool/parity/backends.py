"""The model under test, on one back end."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.ort import session as runtime
from unpool.parity import graphs
from unpool.parity.flips import channels_first
from unpool.parity.inputs import Port, Shapes
from unpool.parity.reference import Feed
from unpool.parity.sessions import Provider, Session, Source, instrumented

_CPU, _CUDA = runtime.PROVIDERS["cpu"], runtime.PROVIDERS["cuda"]


def choose_providers(providers: Sequence[Any] | None, notes: list[str]) -> list[Provider]:
    """Each is a back end of its own."""
    if providers is None:
        providers = [_CPU] if (lack := runtime.cuda_unavailable_reason()) else [_CPU, _CUDA]
        notes += [f"CUDA was not checked: {lack}"] if lack else []
    chosen: list[Provider] = []
    for provider in [providers] if isinstance(providers, str) else providers:
        name = provider if isinstance(provider, str) else provider[0]
        options = {} if isinstance(provider, str) else dict(provider[1])
        name = runtime.PROVIDERS.get(name, name)
        if name == _CUDA and "use_tf32" not in options:
            options["use_tf32"] = 0
            notes.append("CUDA ran with use_tf32=0: by default it rounds float32 products to TF32")
        chosen.append((name, options))
    if not chosen:
        raise UnpoolError("providers is empty, so there is nothing to check")
    return chosen


def ports_of(graph: ir.Graph) -> dict[str, Port]:
    ports = {}
    for value in graphs.fed_inputs(graph):
        if not isinstance(value.type, ir.TensorType):
            raise UnpoolError(f"only tensors can be fed, and {value.name!r} is not one")
        shape = None
        if value.shape is not None:
            sizes = (d if isinstance(d, int) else d.value for d in value.shape)
            shape = tuple(None if isinstance(d, int) and d < 0 else d for d in sizes)
        ports[graphs.name_of(value)] = Port(value.type.dtype.numpy(), shape)
    return ports


class OnnxBackend:
    """A file in `unpool.session`, optimised as users get it."""

    def __init__(self, source: Source, provider: Provider) -> None:
        self.name = provider[0].removesuffix("ExecutionProvider")
        self._source, self._provider = source, provider
        self._session = Session(source, provider, optimize=True)
        if self._session.provider != provider[0]:
            raise UnpoolError(f"ONNX Runtime could not start {provider[0]}")

    def run(self, feed: Feed) -> dict[str, np.ndarray]:
        return self._session.run(feed)

    def pool_inputs(self, feed: Feed) -> list[np.ndarray]:
        """Read from the optimised graph, which so does the same arithmetic as in `run`."""
        model, name, options = graphs.load(self._source), self._provider[0], dict(self._provider[1])
        runtime.rewrite_for(model, name, options)
        if not (sites := list(graphs.pool_sites(model.graph))):
            return []
        shown = [value for site in sites for value in (site.x, site.bias) if value]
        return _pool_inputs(sites, instrumented(model, (name, options), shown).run(feed))

    def inner_values(self, feed: Feed) -> tuple[ir.Graph, dict[str, np.ndarray], list[np.ndarray]]:
        """The graph as it is in the file, its values, and among them the pools' inputs."""
        model = graphs.load(self._source)
        sites = list(graphs.pool_sites(model.graph))
        shown = [*map(graphs.name_of, graphs.dependent_values(model.graph))]
        shown += [value for site in sites for value in (site.x, site.bias) if value]
        values = instrumented(model, self._provider, shown).run(feed)
        return model.graph, values, _pool_inputs(sites, values)


def _pool_inputs(sites: list[graphs.PoolSite], values: dict[str, np.ndarray]) -> list[np.ndarray]:
    arrays = []
    for site in sites:
        rank = site.plane_rank or 0
        x = channels_first(values[site.x], rank, site.channels_last)
        if site.bias:
            x = x + values[site.bias].reshape(-1, *[1] * rank)
        arrays.append(np.ascontiguousarray(np.maximum(x, 0) if site.relu else x))
    return arrays


class EngineBackend:
    """A TensorRT engine, which shows nothing but its outputs."""

    name = "TensorRT"

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.ports = {
            name: Port(port.dtype, tuple(None if n < 0 else n for n in port.shape))
            for name, port in engine.inputs.items()
        }

    def shapes_to_try(self) -> Iterator[Shapes]:
        """The usual, least and largest of its profile."""
        ranges = {name: self._engine.shape_range(name) for name in self.ports}
        for bound in (1, 0, 2):
            yield {name: tuple(shapes[bound]) for name, shapes in ranges.items()}

    def run(self, feed: Feed) -> dict[str, np.ndarray]:
        return self._engine.run(feed)

    def pool_inputs(self, feed: Feed) -> list[np.ndarray]:
        return list(self.run(feed).values())


Backend = OnnxBackend | EngineBackend
