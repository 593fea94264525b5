"""Runs on the GPU: CUDA graphs, changing shapes, and PyTorch and CuPy tensors."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import unpool
from backends import CPU, CUDA, single_node_model
from converting import parse, random
from unpool.io import model_files
from unpool.ort import cuda_graph, other_threads, replay
from unpool.ort.traits import traits_of

gpu = pytest.mark.gpu
EXACT = [(CUDA, {"use_tf32": 0})]


def open_session(model, providers=None):
    """Graphs are captured even if a thread of the test runner is at work."""
    return unpool.session(model, providers, cuda_graphs=True)


def model_with(body, outputs="float[?,?,?,?] y"):
    """A model of `x`, which can use the weights w (a convolution), m (a matrix) and b (a bias)."""
    model = parse(f"g (float[n,4,h,v] x) => ({outputs}) {{ {body} }}")
    for name, shape in {"w": (4, 4, 3, 3), "m": (4, 4), "b": (4,)}.items():
        if f", {name}" in body:
            model.graph.initializer.append(onnx.numpy_helper.from_array(random(*shape) / 4, name))
    return model


NETWORK = model_with("""
    c = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(c)  s = Shape(r)
    p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    u = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)  y = Conv(u, w)""")
POINTWISE = model_with("c = Conv(x, w, b)  y = Tanh(c)")

# Each model, and whether it must get a graph. None where that is up to ONNX Runtime.
MODELS = {
    "unpool": (NETWORK, True),
    "sizes from arithmetic": (
        model_with("""
            c = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(c)
            p = Constant<value_ints=[0,0,1,1,0,0,1,1]>()
            q = Pad<mode="reflect">(r, p)  d = Conv(q, w)  s = Shape(d)
            k = Constant<value_ints=[0,1,3,2]>()  t = Gather(s, k)  y = Reshape(d, t)"""),
        True,
    ),
    "unequal concat": (model_with("a = Concat<axis=2>(x, x)  y = Concat<axis=2>(a, x)"), True),
    "split": (
        model_with("k = Constant<value_ints=[1,3]>()  a, c = Split<axis=1>(x, k)  y = Mul(a, c)"),
        True,
    ),
    "gemm": (
        model_with(
            "p = GlobalAveragePool(x)  f = Flatten(p)  y = Gemm(f, m, b)", outputs="float[?,?] y"
        ),
        True,
    ),
    "sizes as data": (
        model_with("""
            s = Shape<start=2, end=3>(x)  t = Shape<start=3>(x)  u = Mul(s, t)  z = Add(u, s)
            f = Cast<to=1>(s)  g = Cast<to=1>(u)  k = Cast<to=1>(z)
            a = Div(x, f)  c = Add(a, g)  y = Div(c, k)"""),
        None,
    ),
    "a node on the CPU": (model_with("r = Relu(x)  s = Softsign(r)  y = Hardmax(s)"), False),
    "a type that only the CPU has": (
        model_with("""
            r = Relu(x)  i = Cast<to=6>(r)  k = ArgMax<axis=1>(i)
            f = Cast<to=1>(k)  y = Add(f, x)"""),
        None,
    ),
    "size from values": (model_with("r = Relu(x)  y = NonZero(r)", "int64[?,?] y"), False),
    "a shape as output": (
        model_with("y = Relu(x) s = Shape(x)", "float[?,?,?,?] y, int64[4] s"),
        False,
    ),
    "identity": (model_with("y = Identity(x)"), None),
}


@pytest.fixture
def launches(monkeypatch):
    """The graphs that are launched, in order."""
    launched, launch = [], cuda_graph.CudaGraph.launch

    def recorded(graph, stream):
        launched.append(graph)
        launch(graph, stream)

    monkeypatch.setattr(cuda_graph.CudaGraph, "launch", recorded)
    return launched


@pytest.fixture(params=["numpy", "torch", "cupy"])
def library(request):
    """A function that moves a NumPy array to a library."""
    if request.param == "cupy":
        return pytest.importorskip("cupy", reason="CuPy is not installed").asarray
    return np.asarray if request.param == "numpy" else on_gpu


def on_gpu(array):
    return torch.from_numpy(array).cuda()


def sample(seed, n=1, h=8, w=8):
    return np.random.default_rng(seed).standard_normal((n, 4, h, w), np.float32)


def checker(model):
    """A function that compares the results for an input with those of plain ONNX Runtime."""
    reference = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU])

    def check(results, x):
        for result, expected in zip(results, reference.run(None, {"x": x}), strict=True):
            actual = torch.as_tensor(result).cpu().numpy()
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-5, strict=True)

    return check


@pytest.mark.parametrize(
    ("body", "replayable"),
    [
        ("s = Shape(x)  r = Relu(x)  y = Reshape(r, s)", True),
        ("y = RandomNormalLike(x)", False),
        ("s = Cast<to=7>(x)  y = Reshape(x, s)", False),
        ("s = Shape(x)  y = ConstantOfShape(s)", False),
        ("y = local.Relu(x)", False),
    ],
)
def test_only_work_that_depends_on_shapes_alone_is_replayable(body, replayable):
    assert traits_of(model_files.load(model_with(body)), True).replayable == replayable


@gpu
@pytest.mark.parametrize("name", MODELS)
def test_results_stay_right_as_shapes_change(name, library, launches):
    model, has_graph = MODELS[name]
    session, check = open_session(model, EXACT), checker(model)
    shapes = [(1, 8, 8), (3, 6, 10), (700, 4, 4)]
    inputs = [sample(i, *shape) for i, shape in enumerate(shapes * 3 + shapes[-1:] * 4)]
    results = [session.run(None, {"x": library(x)}) for x in inputs]
    for result, x in zip(results, inputs, strict=True):  # No later run has overwritten one.
        assert type(result[0]) is type(library(x))
        check(result, x)
    assert has_graph is None or bool(launches) == has_graph


@gpu
def test_the_last_eight_shapes_keep_their_graphs(launches):
    session = open_session(NETWORK)

    def replays(height):
        launches.clear()
        session.run(None, {"x": sample(0, h=height)})
        return bool(launches)

    heights = range(4, 5 + replay.SHAPES_KEPT)
    assert not any(map(replays, heights))
    assert all([replays(height) for height in heights[1:]])
    assert not replays(heights[0])


@gpu
def test_repeated_addresses_are_used_without_copies(launches, monkeypatch):
    session, check, x = open_session(POINTWISE, EXACT), checker(POINTWISE), on_gpu(sample(0))
    for seed in range(8):
        if seed == 6:
            monkeypatch.delattr(replay, "_launch_staged")
        x.copy_(torch.from_numpy(sample(seed)))
        check(session.run(None, {"x": x}), sample(seed))
    assert len(launches) == 7


@gpu
def test_threads_and_streams_share_a_session(launches):
    session, check = open_session(POINTWISE, EXACT), checker(POINTWISE)

    def work(number):
        inputs = [sample((number, i), 2, 64 + i % 3, 64) for i in range(20)]
        with torch.cuda.stream(torch.cuda.Stream()):
            feeds = [{"x": on_gpu(x) if number % 2 else x} for x in inputs]
            results = [session.run(None, feed) for feed in feeds]
            for result, x in zip(results, inputs, strict=True):
                check(result, x)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert len(launches) > 100


def test_a_thread_is_at_rest_once_it_blocks():
    done, lock = Event(), other_threads.Lock()

    def work():
        while not done.wait(0.001):
            pass
        with lock:
            pass

    def comes_to_rest(seconds):
        end = time.monotonic() + seconds
        while not (at_rest := other_threads.are_at_rest()) and time.monotonic() < end:
            time.sleep(0.01)
        return at_rest

    with ThreadPoolExecutor(1) as thread, lock:
        thread.submit(work)
        was_at_rest = comes_to_rest(4 * other_threads.REST_SECONDS)
        done.set()
        assert not was_at_rest and comes_to_rest(10)


@gpu
def test_by_default_no_capture_fails_another_threads_wait(launches):
    session, done = unpool.session(POINTWISE, EXACT), Event()

    def wait_for_the_gpu():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(wait_for_the_gpu)
        try:
            for height in range(4, 20):
                session.run(None, {"x": sample(0, h=height)})
        finally:
            done.set()
        waiting.result()
    for _ in range(3):
        time.sleep(2 * other_threads.REST_SECONDS)
        checker(POINTWISE)(session.run(None, {"x": sample(0)}), sample(0))
    assert launches


@gpu
def test_a_run_follows_the_work_on_the_callers_stream():
    session, check = open_session(POINTWISE, EXACT), checker(POINTWISE)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = on_gpu(sample(0))
        for seed in range(1, 6):
            values = on_gpu(sample(seed))
            torch.cuda._sleep(10_000_000)
            x.copy_(values)
            check(session.run(None, {"x": x}), sample(seed))


@gpu
def test_views_and_empty_tensors(library):
    model = model_with("y = Relu(x)")
    session, check = open_session(model), checker(model)
    flat = random(257)
    for _ in range(4):
        check(
            session.run(None, {"x": library(flat)[1:].reshape(1, 4, 8, 8)}),
            flat[1:].reshape(1, 4, 8, 8),
        )
        check(session.run(None, {"x": library(sample(1))[..., ::2]}), sample(1)[..., ::2].copy())
        check(session.run(None, {"x": library(sample(2, n=0))}), sample(2, n=0))


@gpu
def test_inputs_on_the_cpu_and_the_gpu_can_be_mixed():
    session = open_session(parse("g (float[n] x, float k) => (float[n] y) { y = Mul(x, k) }"))
    for k in range(4):
        (y,) = session.run(None, {"x": torch.ones(3, device="cuda"), "k": np.array(k, np.float32)})
        assert y.is_cuda and y.tolist() == [k] * 3


@gpu
def test_an_input_that_the_provider_reads_on_the_cpu_is_read_in_each_run():
    text = "g (float[12] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }"
    session, x = open_session(parse(text)), torch.ones(12, device="cuda")
    for shape in (3, 4), (3, 4), (2, 6), (12, 1):
        assert session.run(None, {"x": x, "s": torch.tensor(shape).cuda()})[0].shape == shape


@gpu
def test_random_numbers_differ_between_runs():
    session = open_session(model_with("y = RandomNormalLike(x)"))
    assert len({session.run(None, {"x": sample(0)})[0].tobytes() for _ in range(4)}) == 4


@gpu
def test_a_bad_index_fails_its_own_replay_in_any_thread(library, launches):
    x, good, bad = np.ones((1, 1, 2), np.float32), np.array([[[0, 3]]]), np.array([[[0, 4]]])
    attributes = {"spatial_rank": 1, "kernel_shape": [2]}
    session = open_session(single_node_model("IndexedUnpool", attributes, [x, good]))

    def run(indices):
        return session.run(None, {"x": library(x), "indices": library(indices)})[0].tolist()

    assert run(good) == [[[1, 0, 0, 1]]]
    with ThreadPoolExecutor(1) as thread, pytest.raises(unpool.UnpoolError, match="out of range"):
        thread.submit(run, bad).result()
    assert run(good) == [[[1, 0, 0, 1]]]
    assert len(launches) == 2


@gpu
def test_the_output_of_an_io_binding_is_not_overwritten():
    session, check = open_session(POINTWISE, EXACT), checker(POINTWISE)
    for seed in range(3):
        check(session.run(None, {"x": sample(seed)}), sample(seed))
    binding = session.io_binding()
    binding.bind_cpu_input("x", sample(3))
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    for seed in range(3):
        check(session.run(None, {"x": on_gpu(sample(seed))}), sample(seed))
    check(binding.copy_outputs_to_cpu(), sample(3))


@gpu
def test_the_provider_takes_over_a_convolution_that_cudnn_refuses(monkeypatch, caplog):
    def run_unless_ours(session, *args):
        if session._request.calls_cudnn:
            raise InvalidArgument("Convolution: cuDNN has no engine for this convolution")
        return run(session, *args)

    session, check = open_session(POINTWISE, EXACT), checker(POINTWISE)
    run = onnxruntime.InferenceSession.run
    with monkeypatch.context() as patch:
        patch.setattr(onnxruntime.InferenceSession, "run", run_unless_ours)
        results = [session.run(None, {"x": sample(seed)}) for seed in range(3)]
    assert "the provider's own convolutions are used" in caplog.text
    for seed, result in enumerate(results):
        check(result, sample(seed))


@gpu
def test_compiled_kernels_keep_their_graphs_while_the_shape_stays(launches, monkeypatch):
    monkeypatch.setattr(cuda_graph, "_kernel_name", lambda _: b"cudnn_generated")
    session, check = open_session(POINTWISE, EXACT), checker(POINTWISE)
    for place in [np.asarray, on_gpu] * 3:
        check(session.run(None, {"x": place(sample(0))}), sample(0))
    assert len(launches) == 4


@gpu
def test_graphs_can_be_switched_off(launches):
    session = unpool.session(NETWORK, EXACT, cuda_graphs=False)
    for seed in range(3):
        checker(NETWORK)(session.run(None, {"x": on_gpu(sample(seed))}), sample(seed))
    assert not launches


@gpu
def test_providers_can_be_set_again():
    session, check = open_session(NETWORK, EXACT), checker(NETWORK)
    for providers, options in ([CUDA], [session.get_provider_options()[CUDA]]), ([CPU], None):
        check(session.run(None, {"x": sample(0)}), sample(0))
        session.set_providers(providers, options)
        assert session.get_providers()[0] == providers[0]
    with pytest.raises(unpool.UnpoolError, match="on the GPU, but this session runs on CPU"):
        session.run(None, {"x": on_gpu(sample(0))})


@gpu
def test_bad_inputs_are_named_and_do_no_harm(library):
    session, x = open_session(POINTWISE, EXACT), sample(0)
    session.run(None, {"x": library(x)})
    for feed, message in [
        ({"x": library(x.astype(np.float64))}, "data type"),
        ({"x": library(x[0])}, "rank"),
        ({"z": library(x)}, r"\b[xz]\b"),
    ]:
        with pytest.raises(unpool.UnpoolError, match=message):
            session.run(None, feed)
    checker(POINTWISE)(session.run(None, {"x": library(x)}), x)
