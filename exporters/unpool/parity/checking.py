"""`verify`: open both sides, choose the inputs, and check each back end on each of them."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import onnx
import onnx_ir as ir
from tqdm import tqdm

from unpool.errors import UnpoolError, brief
from unpool.graph.example_sizes import example_halvings
from unpool.io.feeds import FLOAT_TYPES, Feed, checked_feed
from unpool.parity import graphs
from unpool.parity.backends import Backend, EngineBackend, onnx_backends
from unpool.parity.comparison import Criterion
from unpool.parity.float_form import FloatForm
from unpool.parity.inputs import (
    FeedMaker,
    Shapes,
    Specs,
    label_of,
    requested_shapes,
    unequal_shapes,
    varied_shapes,
)
from unpool.parity.judging import Judge
from unpool.parity.one_check import check_backend, explain
from unpool.parity.onnx_reference import OnnxReference
from unpool.parity.reference import Reference, RefusedError, Trace
from unpool.parity.result import Result
from unpool.parity.rounding import rounding_between

_ONNX_MODEL = (str, os.PathLike, bytes, onnx.ModelProto, ir.Model)
_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
_NO_FLOAT_FORM = (
    "a fault as small as int8 noise would not show, as the check without Q/DQ is left out"
)
_ShapeRequest = Mapping[str, Sequence[int]]


def verify(
    reference: Any,
    model: Any,
    inputs: Any = None,
    *,
    providers: Sequence[Any] | None = None,
    sizes: int = 3,
    shapes: _ShapeRequest | Sequence[_ShapeRequest] | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    precision: str | None = None,
) -> Result:
    """Check that a model gives the results of a reference, but for rounding.

    Args:
        reference: A `torch.nn.Module`, or an ONNX model: a path, bytes, `ModelProto` or `ir.Model`.
        model: An ONNX model, an `unpool.Engine`, or a path ending in .engine, .plan or .trt.
        inputs: An array, a tuple of arguments or a dictionary by input name. By default, random.
        providers: The ONNX Runtime providers to check, each by itself. By default the CPU, and
            CUDA where it can run.
        sizes: How many sizes of a dynamic model to check, that of `inputs` included.
        shapes: Shapes to check in place of those: a dictionary by input name, or a list of such.
        seed: The seed of the random inputs, and of the noise that stands for rounding.
        tolerance: A relative tolerance to use in place of the measured effect of rounding.
        precision: "float16", "bfloat16" or "int8", if an engine or a provider computes in that
            precision although neither its inputs nor its ONNX model show it.

    Returns:
        A result that is true if the two agree. Printing it gives a table and any diagnosis.

    Raises:
        UnpoolError: An argument is invalid, a model cannot be loaded, or the reference refuses
            the given inputs or all of the random ones.
    """
    for name, number, least in ("sizes", sizes, 1), ("seed", seed, 0):
        if not isinstance(number, int) or number < least:
            raise UnpoolError(f"{name} must be an integer of at least {least}, not {number!r}")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise UnpoolError(f"tolerance must be finite and not negative, not {tolerance!r}")
    if precision not in (None, "int8", *FLOAT_TYPES):
        raise UnpoolError(
            f"precision is one of {', '.join(FLOAT_TYPES)} or int8, not {precision!r}"
        )
    result = Result()
    backends = _open_model(model, providers, result.notes)
    for backend in backends:
        backend.computes_in |= {precision} if precision else set()
    opened, given = _open_reference(reference, backends[0].inputs, inputs, seed)
    with tqdm(desc="verifying", unit=" checks", leave=False, disable=None) as progress:
        checker = _Checker(opened, backends, seed, tolerance, progress, result)
        checker.check_all(given, sizes, [shapes] if isinstance(shapes, Mapping) else shapes)
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _open_model(model: Any, providers: Sequence[Any] | None, notes: list[str]) -> list[Backend]:
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(_ENGINE_SUFFIXES):
        from unpool.trt import Engine

        model = Engine(model)
    if isinstance(model, _ONNX_MODEL):
        return onnx_backends(graphs.load(model), providers, notes)
    if not hasattr(model, "inputs") or not hasattr(model, "run"):
        raise UnpoolError(f"the model is an ONNX model or an engine, not {type(model).__name__}")
    if providers is not None:
        raise UnpoolError("an engine takes no providers")
    return [EngineBackend(model)]


def _open_reference(
    reference: Any, specs: Specs, inputs: Any, seed: int
) -> tuple[Reference, Feed | None]:
    """Also return the given inputs, which may be in the reference's types, in the model's."""
    if isinstance(reference, _ONNX_MODEL):
        file = OnnxReference(graphs.load(reference), list(specs), seed)
        types = {dtype.name for dtype in file.input_types.values()}.intersection(FLOAT_TYPES)
        return file, None if inputs is None else checked_feed(specs, inputs, types)
    if not hasattr(reference, "modules"):
        kind = type(reference).__name__
        raise UnpoolError(f"the reference is a torch.nn.Module or an ONNX model, not {kind}")
    from unpool.parity.torch_reference import TorchReference

    module = TorchReference(reference, seed)
    if inputs is not None and not isinstance(inputs, Mapping):
        inputs = module.take_arguments(
            tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        )
    return module, None if inputs is None else checked_feed(specs, inputs, FLOAT_TYPES)


@dataclass
class _Checker:
    reference: Reference
    backends: list[Backend]
    seed: int
    tolerance: float | None
    progress: tqdm
    result: Result
    checked: list[Feed] = field(default_factory=list)

    def check_all(
        self, given: Feed | None, sizes: int, requests: Sequence[_ShapeRequest] | None
    ) -> None:
        first = self.backends[0]
        specs, maker = first.inputs, FeedMaker(first.inputs, given, self.seed)
        required = [] if given is None else [given]
        required += maker.feeds(requested_shapes(specs, given, requests or ()))
        self.progress.reset((len(required) if requests else sizes) * len(self.backends))
        for feed in required:
            if refusal := self._check(feed):
                raise UnpoolError(f"the reference refuses the inputs {label_of(feed)}: {refusal}")
        if requests:
            return
        is_engine = isinstance(first, EngineBackend)
        if isinstance(first, EngineBackend):
            shapes: Iterable[Shapes] = first.profile_shapes()
        else:
            shapes = varied_shapes(specs, given, example_halvings(first.model))
        refusals = self._check_until(maker.feeds(shapes), sizes)
        if not self.checked:
            label, refusal = next(iter(refusals.items()))
            raise UnpoolError(
                f"give inputs: the reference refuses all the seeded ones, as at {label}: {refusal}"
            )
        self.result.notes += [
            f"the reference refuses the size {label}, which was left out" for label in refusals
        ]
        if sizes > 1 and not is_engine:
            unequal = maker.feeds(unequal_shapes(specs, self.checked[0]))
            self._check_until(unequal, len(self.checked) + 2)

    def _check_until(self, feeds: Iterable[Feed], count: int) -> dict[str, str]:
        """Check until `count` feeds are done in all. Return the refusals by the feeds' labels."""
        refusals = {}
        for feed in feeds if len(self.checked) < count else ():
            if refusal := self._check(feed):
                refusals[label_of(feed)] = refusal
            elif len(self.checked) == count:
                break
        return refusals

    def _check(self, feed: Feed) -> str | None:
        """Check every back end on a feed, or return why the reference refuses it."""
        try:
            plain = self.reference.run(feed)
        except RefusedError as error:
            return brief(error) or "it gave no reason"
        self.checked.append(feed)
        self.progress.total = max(self.progress.total, len(self.checked) * len(self.backends))
        for backend in self.backends:
            self._check_backend(backend, feed, plain)
            self.progress.update()
        if "int8" not in plain.computes_in and self._float_form is not None:
            self._check_backend(self._float_form, feed, plain)
        return None

    def _check_backend(self, backend: Backend, feed: Feed, plain: Trace) -> None:
        rounding = rounding_between(
            plain.computes_in, backend.computes_in, tf32=backend.tf32, on_gpu=backend.on_gpu
        )
        if isinstance(backend, FloatForm):
            rounding = rounding._replace(weight_noise=backend.weight_noise)
        self.progress.set_description(f"verifying {backend.name} at {label_of(feed)}")
        criterion = Criterion(rounding, self.tolerance)
        judge = Judge(self.reference, feed, criterion, self.seed, self.progress.refresh)
        check = check_backend(backend, judge, plain, self.result.notes)
        if not check:
            if isinstance(backend, FloatForm) and (excuse := backend.excuse(judge, plain)):
                self.result.notes.append(f"{_NO_FLOAT_FORM} at {label_of(feed)}: {excuse}")
                return
            explain(backend, judge, check)
        self.result.checks.append(check)

    @cached_property
    def _float_form(self) -> FloatForm | None:
        first = self.backends[0]
        if self.tolerance is not None or isinstance(first, EngineBackend):
            return None
        try:
            if "int8" in graphs.computes_in(first.model):
                return FloatForm(first, self.reference.weights())
        except UnpoolError as error:
            self.result.notes.append(f"{_NO_FLOAT_FORM}: {brief(error)}")
        return None
