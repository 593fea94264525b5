"""Random stock models keep their results through every rewrite.

UNPOOL_RANDOM_GRAPHS sets how many are tried, and UNPOOL_FIRST_SEED where they start. They are split
into tests of 20, which `pytest -n` spreads over cores. A failure saves its model and feeds.
"""

import os
from functools import partial
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import unpool
from random_graphs import RandomGraph
from unpool.ort.passes import rewrite_for
from unpool.passes.convert import convert_model
from unpool.passes.optimize import convolution_forms, dilated_depthwise, split_concat
from unpool.trt.preparation import prepare
from without_cudnn import rewrite_as_a_cuda_session, spell_out_convolutions

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_BATCH = 20
_TOLERANCES = {"float32": 3e-4, "float16": 2e-2}  # relative to the largest element
_FIRST = int(os.environ.get("UNPOOL_FIRST_SEED", 0))
BATCHES = range(_FIRST, _FIRST + int(os.environ.get("UNPOOL_RANDOM_GRAPHS", 100)), _BATCH)


OPTIMIZERS = {
    "cpu": lambda model: rewrite_for(model, CPU, {}),
    "cuda": lambda model: rewrite_for(model, CUDA, {}),
    "cuda, channels first": lambda model: rewrite_for(model, CUDA, {"prefer_nhwc": 0}),
    "cuda, with cuDNN": lambda model: spell_out_convolutions(rewrite_as_a_cuda_session(model)),
    "tensorrt": prepare,
}


def session_options(optimized=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def plain(data, provider=CPU, optimized=True, registered=False):
    options = session_options(optimized)
    providers = [(CUDA, {"use_tf32": 0})] if provider == CUDA else [CPU]
    return onnxruntime.InferenceSession(
        data, unpool.register(options) if registered else options, providers
    )


def ours(data, provider):
    providers = [(CUDA, {"use_tf32": 0})] if provider == CUDA else [CPU]
    return unpool.session(data, providers, session_options())


def rewritten(data, function, **options):
    model = ir.from_proto(onnx.load_from_string(data))
    function(model, **options)
    return ir.to_proto(model).SerializeToString()


def candidates(stock, provider, seed):
    """Yield the name of each way through unpool, and a function that opens its result.

    A function gives None if its file has been tried already.
    """
    tried = set()

    def opened(source, function, **options):
        data = rewritten(source, function, **options)
        if data in tried:
            return None
        tried.add(data)
        return plain(data, provider, registered=options.get("target") != "portable")

    default = rewritten(stock, convert_model)
    tried.add(default)
    yield "default", partial(plain, default, provider, registered=True)
    yield "keep_results", partial(opened, stock, convert_model, keep_results=True)
    yield "session of the stock file", partial(ours, stock, provider)
    yield "session of the converted file", partial(ours, default, provider)
    yield "portable from the stock file", partial(opened, stock, convert_model, target="portable")
    if seed % 4 == 0:  # this takes as long as all the others together
        portable = partial(opened, default, convert_model, target="portable")
        yield "portable from the converted file", portable
    for name, function in OPTIMIZERS.items() if provider == CPU else ():
        yield f"optimize for {name}", partial(opened, default, function)


def difference(open_session, feeds, expected):
    """Return how a session's results differ from those expected, or None."""
    try:
        if (session := open_session()) is None:
            return None
        results = [session.run(None, feed) for feed in feeds]
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for run, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        for i, (a, e) in enumerate(zip(actual, wanted, strict=True)):
            if (a.dtype, a.shape) != (e.dtype, e.shape):
                return f"run {run}, output {i}: {a.dtype}{a.shape} for {e.dtype}{e.shape}"
            tolerance = _TOLERANCES.get(e.dtype.name, 0) * (1 + np.abs(e).max())
            if not (np.abs(a - e) <= tolerance).all():
                return f"run {run}, output {i}: off by {np.abs(a - e).max()}"
    return None


def is_inconclusive(seed, graph, expected, provider):
    """Whether ONNX Runtime fails on the model without us, or rounding can move a pool's index."""
    truth = graph.truth.SerializeToString()
    if difference(partial(plain, truth, provider), graph.feeds, expected):
        return True
    noisy = RandomGraph(
        seed, jitter=2e-5 if graph.dtype == np.float32 else 5e-3
    ).truth.SerializeToString()
    session = plain(noisy, optimized=False)
    return any(difference(lambda: session, graph.feeds, expected) for _ in range(8))


def check(seed, provider, folder):
    """Return the failures of one model, or None if it cannot tell right from wrong."""
    graph = RandomGraph(seed)
    stock, failures = graph.model.SerializeToString(), []
    reference = plain(graph.truth.SerializeToString(), optimized=False)
    expected = [reference.run(None, feed) for feed in graph.feeds]
    # These models are too small for some forms of a convolution to be chosen.
    with (
        mock.patch.object(convolution_forms, "_LEAST_BLOCKS", 1 if seed % 2 else 8192),
        mock.patch.object(split_concat, "_LEAST_SAVED_PRODUCTS", 1),
        mock.patch.object(dilated_depthwise, "_LEAST_SIZE", 1),
    ):
        for name, open_session in candidates(stock, provider, seed):
            if found := difference(open_session, graph.feeds, expected):
                failures.append((name, found))
    if failures and difference(partial(plain, stock, provider), graph.feeds, expected):
        # The declared shapes mislead ONNX Runtime itself, so only a rewritten file must be right.
        failures = [(name, found) for name, found in failures if was_rewritten(name, stock)]
    if failures and is_inconclusive(seed, graph, expected, provider):
        return None
    if failures:
        (folder / f"{seed}.onnx").write_bytes(stock)
        feeds = {f"{run}/{k}": v for run, feed in enumerate(graph.feeds) for k, v in feed.items()}
        np.savez(folder / f"{seed}.npz", **feeds)
    return [f"{folder / str(seed)}.onnx, {name}: {found}" for name, found in failures]


def was_rewritten(name, stock):
    if name == "session of the stock file":  # it may choose to run the file as it is
        return False
    options = {
        "keep_results": {"keep_results": True},
        "portable from the stock file": {"target": "portable"},
    }
    model = ir.from_proto(onnx.load_from_string(stock))
    return bool(convert_model(model, **options.get(name, {})).replaced)


def test_nodes_are_sorted_before_the_layout_is_chosen():
    model = ir.from_proto(RandomGraph(5).model)
    rewrite_for(model, CUDA, {})
    position = {node: i for i, node in enumerate(model.graph)}
    for node, i in position.items():
        assert all(position.get(v.producer(), -1) < i for v in node.inputs if v is not None)


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("first", BATCHES)
def test_random_graphs_keep_their_results(first, provider, tmp_path, record_property):
    outcomes = [check(seed, provider, tmp_path) for seed in range(first, first + _BATCH)]
    record_property("inconclusive", outcomes.count(None))
    failures = [failure for outcome in outcomes for failure in outcome or ()]
    assert not failures, "\n".join(failures)
    assert outcomes.count(None) <= _BATCH // 3
