"""`verify`: compare, and explain what differs."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from unpool.errors import UnpoolError
from unpool.parity import graphs
from unpool.parity.backends import Backend, EngineBackend, OnnxBackend, choose_providers, ports_of
from unpool.parity.comparison import Expected, compare
from unpool.parity.divergence import first_divergence
from unpool.parity.flips import follow_flips
from unpool.parity.inputs import Port, feeds, given_feed, shapes_to_try
from unpool.parity.onnx_reference import OnnxReference
from unpool.parity.reference import Feed, Reference, RefusedError, Trace
from unpool.parity.result import Check, Output, Result

_FILE = str | os.PathLike | bytes
_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def verify(
    reference: Any,
    model: Any,
    inputs: Any = None,
    *,
    providers: Sequence[Any] | None = None,
    sizes: int = 3,
    seed: int = 0,
    tolerance: float | None = None,
) -> Result:
    """Compare `model`, an .onnx file or an engine, with a torch module or another .onnx file.

    `inputs` is an array, a tuple of arguments or a dictionary by input name; without it they are
    seeded. A dynamic model is checked at `sizes` sizes in all, on each of `providers`: by default
    the CPU, and CUDA if it can run. `tolerance` applies to outputs that involve arithmetic.
    """
    for name, number, least in ("sizes", sizes, 1), ("seed", seed, 0):
        if not isinstance(number, int) or number < least:
            raise UnpoolError(f"{name} must be an integer of at least {least}, not {number!r}")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise UnpoolError(f"tolerance must be finite and not negative, not {tolerance!r}")
    result = Result()
    backends, ports = _open_model(model, providers, result.notes)
    truth, given = _open_reference(reference, ports, inputs, tolerance)
    first = backends[0]
    shapes = first.shapes_to_try() if isinstance(first, EngineBackend) else None
    refusal = ""
    for feed in feeds(ports, shapes or shapes_to_try(ports, given), given, seed):
        label = ", ".join("x".join(map(str, array.shape)) or "scalar" for array in feed.values())
        try:
            expected = truth.run(feed, {}, pools=False, values=False)
        except RefusedError as error:
            if feed is given:
                raise UnpoolError(f"the reference refuses the inputs: {_brief(error)}") from error
            refusal = refusal or f"at {label}: {_brief(error)}"
            result.notes.append(f"the reference refuses the size {label}, which was left out")
            continue
        for backend in backends:
            result.checks.append(_check(truth, backend, feed, expected, Check(backend.name, label)))
        if len(result.checks) == sizes * len(backends):
            break
    if not result.checks:
        raise UnpoolError(f"give inputs: the reference refuses all the seeded ones, as {refusal}")
    return result


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:400]


def _open_model(
    model: Any, providers: Sequence[Any] | None, notes: list[str]
) -> tuple[Sequence[Backend], dict[str, Port]]:
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(_ENGINE_SUFFIXES):
        from unpool.trt import Engine

        model = Engine(model)
    if isinstance(model, _FILE):
        ports = ports_of(graphs.load(model).graph)
        return [OnnxBackend(model, p) for p in choose_providers(providers, notes)], ports
    if not hasattr(model, "inputs") or not hasattr(model, "run"):
        raise UnpoolError(f"the model is an .onnx file or an engine, not {type(model).__name__}")
    if providers is not None:
        raise UnpoolError("an engine takes no providers")
    backend = EngineBackend(model)
    return [backend], backend.ports


def _open_reference(
    reference: Any, ports: dict[str, Port], inputs: Any, tolerance: float | None
) -> tuple[Reference, Feed | None]:
    if inputs is not None and not isinstance(inputs, Mapping):
        inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    truth: Reference
    if isinstance(reference, _FILE):
        truth = OnnxReference(reference, list(ports), tolerance)
    elif not hasattr(reference, "modules"):
        kind = type(reference).__name__
        raise UnpoolError(f"the reference is a torch.nn.Module or an .onnx file, not {kind}")
    else:
        from unpool.parity.torch_reference import TorchReference

        truth = module = TorchReference(reference, tolerance)
        if isinstance(inputs, tuple):
            inputs = module.take_arguments(inputs)
    return truth, None if inputs is None else given_feed(ports, inputs)


def _paired(trace: Trace, names: list[str]) -> list[Expected]:
    """The reference's outputs for these of the model: by name, or failing that by position."""
    by_name = {output.name: output for output in trace.outputs}
    return [by_name[name] for name in names] if set(by_name) == set(names) else trace.outputs


def _wrong(trace: Trace, names: list[str], actual: Mapping[str, np.ndarray]) -> set[str]:
    pairs = zip(names, _paired(trace, names), strict=True)
    return {name for name, expected in pairs if not compare(expected, actual[name]).agrees}


def _check(truth: Reference, backend: Backend, feed: Feed, trace: Trace, check: Check) -> Check:
    try:
        actual = backend.run(feed)
    except UnpoolError as error:
        check.failure = f"the model fails where the reference runs: {_brief(error)}"
        return check
    names = list(actual)
    if len(expected := _paired(trace, names)) != len(names):
        check.failure = f"the model has {len(names)} outputs, and the reference {len(expected)}"
        return check
    check.outputs = [
        Output(name, want.tolerance, compare(want, actual[name]))
        for name, want in zip(names, expected, strict=True)
    ]
    try:
        if not check and (pool_inputs := backend.pool_inputs(feed)):
            settled, check.flips = follow_flips(truth, feed, pool_inputs)
            check.outputs = [
                output._replace(settled=compare(want, actual[output.name]) if check.flips else None)
                for output, want in zip(check.outputs, _paired(settled, names), strict=True)
            ]
        if not check:
            _diagnose(truth, backend, feed, check)
    except (UnpoolError, RefusedError) as error:
        check.diagnosis = f"the search for the cause failed: {_brief(error)}"
    return check


def _diagnose(truth: Reference, backend: Backend, feed: Feed, check: Check) -> None:
    if isinstance(backend, EngineBackend):
        check.diagnosis = (
            "an engine hides its inner values: verify its .onnx file to find a node, and make each "
            "pool's input an output to rule near-ties in or out"
        )
        return
    graph, values, pool_inputs = backend.inner_values(feed)
    trace, _ = follow_flips(truth, feed, pool_inputs, values=True)
    if not (wrong := _wrong(trace, [output.name for output in check.outputs], values)):
        check.diagnosis = "node by node the file agrees; the session's optimisations differ"
    elif found := first_divergence(graph, values, trace.values, wrong):
        node, how = found
        check.node = node.name or graphs.name_of(node.outputs[0])
        check.diagnosis = f"first node that diverges: '{check.node}' ({node.op_type}): {how}"
