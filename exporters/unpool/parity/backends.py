"""The model under test, on one provider of ONNX Runtime or as a TensorRT engine."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool import native
from unpool.errors import UnpoolError
from unpool.io import model_files
from unpool.io.feeds import Feed, InputSpec, input_specs, is_float
from unpool.ort.providers import CUDA, PROVIDERS, cuda_unavailable_reason
from unpool.parity import graphs
from unpool.parity.emulation import emulate
from unpool.parity.inputs import Shapes
from unpool.parity.near_ties import Observation, channels_first
from unpool.parity.rounding import Rounding
from unpool.parity.sessions import CPU, Provider, Session, instrument


def _choose_providers(providers: Sequence[Any] | None, notes: list[str]) -> list[Provider]:
    """Return each provider with its options, and add to `notes` what a user should know."""
    if providers is None:
        providers = [CPU[0], CUDA]
        if reason := cuda_unavailable_reason():
            # How to install the CUDA provider is no advice for a machine without a GPU.
            has_no_gpu = native.cuda_architectures() and native.cuda_device() is None
            notes.append(f"CUDA was not checked: {'no GPU was found' if has_no_gpu else reason}")
            providers = [CPU[0]]
    chosen: list[Provider] = []
    for provider in [providers] if isinstance(providers, str) else providers:
        name = provider if isinstance(provider, str) else provider[0]
        options = {} if isinstance(provider, str) else dict(provider[1])
        name = PROVIDERS.get(name, name)
        if name == CUDA and "use_tf32" not in options:
            options["use_tf32"] = 0
            notes.append("CUDA ran with use_tf32=0: by default it rounds float32 products to TF32")
        chosen.append((name, options))
    if not chosen:
        raise UnpoolError("providers is empty, so there is nothing to check")
    return chosen


class OnnxBackend:
    """An ONNX model in `unpool.session`, optimized as users get it."""

    def __init__(self, model: ir.Model, provider: Provider, notes: list[str]) -> None:
        self.model, self.provider = model, provider
        self.name = provider[0].removesuffix("ExecutionProvider")
        self.inputs = input_specs(model.graph)
        self.computes_in = graphs.computes_in(model)
        self.on_gpu = provider[0] != CPU[0]
        self.tf32 = self.on_gpu and str(provider[1].get("use_tf32", 1)).lower() in ("1", "true")
        self._sites = list(graphs.pool_sites(model.graph))
        self._session = cache(self._open)
        session = self._session((), True)
        if session.provider != provider[0]:
            raise UnpoolError(f"ONNX Runtime could not start {provider[0]}")
        if session.emulates_bfloat16:
            notes.append(
                "ONNX Runtime cannot run this bfloat16 model on the CPU, so each standard node "
                "ran in float32 and was rounded to bfloat16"
            )

    def _open(self, shown: tuple[str | None, ...], optimize: bool) -> Session:
        model = instrument(model_files.load(self.model), shown)
        return Session(model, self.provider, optimize=optimize)

    def run(self, feed: Feed) -> Feed:
        return self._session((), True).run(feed)

    def observations(self, feed: Feed, outputs: Feed, rounding: Rounding) -> Iterator[Observation]:
        """Run with the pools' values as further outputs, first more of them and then fewer.

        An extra output can prevent a fusion, and so change the rounding that it was meant to show.
        In a half type, a pool's input may even be compared before it is rounded.
        """
        indices = tuple(site.indices for site in self._sites)
        inputs = tuple(site.x for site in self._sites)
        for shown in [indices] if rounding.is_half else [indices + inputs, indices]:
            if shown:
                yield self._observed(self._session(shown, True).run(feed), shown != indices)

    def observe_all(self, feed: Feed, rounding: Rounding) -> tuple[Observation, Feed]:
        """Run the graph as it is in the file, and also return all of its values by name."""
        shown = [value.name for value in graphs.data_results(self.model.graph)]
        shown += [name for site in self._sites for name in (site.x, site.indices)]
        values = self._session(tuple(shown), False).run(feed)
        return self._observed(values, not rounding.is_half), values

    def _observed(self, values: Feed, with_inputs: bool) -> Observation:
        def read(site: graphs.PoolSite, name: str) -> np.ndarray:
            return channels_first(values[name], site.plane_rank or 0, site.channels_last)

        names = map(graphs.name_of, self.model.graph.outputs)
        return Observation(
            {name: values[name] for name in names if name in values},
            [read(site, site.indices) for site in self._sites],
            [read(site, site.x) for site in self._sites if site.x and with_inputs],
        )


def onnx_backends(
    model: ir.Model, providers: Sequence[Any] | None, notes: list[str]
) -> list["Backend"]:
    """Return a back end for each provider. By default an emulation stands in for a missing GPU."""
    backends = [OnnxBackend(model, each, notes) for each in _choose_providers(providers, notes)]
    if providers is None and len(backends) == 1 and "float16" in backends[0].computes_in:
        backends.append(OnnxBackend(emulate(model, ir.DataType.FLOAT16), CPU, notes))
        backends[-1].name = "strict CPU"
        notes.append(
            "the CPU provider computes float16 in float32, so 'strict CPU' also rounds after "
            "every node, as a GPU would"
        )
    return [*backends]


class EngineBackend:
    """A TensorRT engine, which shows nothing but its outputs."""

    name = "TensorRT"
    on_gpu = tf32 = True

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.inputs = {
            name: InputSpec(tensor.dtype, tuple(None if n < 0 else n for n in tensor.shape))
            for name, tensor in engine.inputs.items()
        }
        self.computes_in = {spec.dtype.name for spec in self.inputs.values()} - {"int8"}

    def profile_shapes(self) -> list[Shapes]:
        """Return the optimum, minimum and maximum shapes of the engine's profile."""
        return [{name: self._bound(name, i) for name in self.inputs} for i in (1, 0, 2)]

    def _bound(self, name: str, i: int) -> tuple[int, ...] | np.ndarray:
        tensor, numbers = self._engine.inputs[name], self._engine.shape_range(name)[i]
        if tensor.on_host:  # it holds sizes, and the profile gives its values
            return np.array(numbers, tensor.dtype).reshape(tensor.shape)
        return tuple(numbers)

    def run(self, feed: Feed) -> Feed:
        return self._engine.run(feed)

    def observations(self, feed: Feed, outputs: Feed, rounding: Rounding) -> Iterator[Observation]:
        """Any output may be a pool's indices or its input."""
        if indices := [array for array in outputs.values() if array.dtype == np.int64]:
            yield Observation(outputs, indices, list(filter(is_float, outputs.values())))


Backend = OnnxBackend | EngineBackend
