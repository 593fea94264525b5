"""Choosing providers, and ONNX Runtime's TensorRT providers as far as they go without a GPU."""

import importlib.util
from contextlib import ExitStack
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest

import unpool
from backends import CPU, CUDA
from converting import parse, random
from unpool.io import model_files
from unpool.ort import preparation, providers, tensorrt
from unpool.ort.providers import TENSORRT, TENSORRT_RTX, Provider
from unpool.trt import messages, packages

needs_rtx = pytest.mark.skipif(
    not importlib.util.find_spec(packages.RTX), reason="tensorrt-rtx is not installed"
)
MODEL = parse("""g (float[1,8,8,8] x) => (float[1,8,8,8] y) {
    c = Conv(x, w)  p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)  d = Conv(p, w)
    u = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(d, i)  y = Conv(u, w) }""")
MODEL.graph.initializer.append(onnx.numpy_helper.from_array(random(8, 8, 1, 1), "w"))
MODEL = onnx.shape_inference.infer_shapes(MODEL)


@pytest.fixture
def listed_only(monkeypatch):
    """ONNX Runtime lists the GPU providers but leaves them out, as when libraries are missing.

    The fixture's value collects the providers that each new session is asked to use.
    """
    asked, create = [], onnxruntime.InferenceSession.__init__

    def on_the_cpu(self, model, options, providers=None, **keywords):
        asked.append(providers)
        create(self, model, options, [CPU], **keywords)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", on_the_cpu)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(providers, "cuda_unavailable_reason", lambda: None)
    return asked


def first_candidate(source, provider, optimize=True):
    options = unpool.register(onnxruntime.SessionOptions())
    request = preparation.Request(source, options, False, optimize)
    return next(preparation.candidates(request, Provider(provider, {}), ExitStack()))


@pytest.mark.parametrize("provider", [CUDA, TENSORRT])
def test_a_provider_that_does_not_load_is_an_error(provider, listed_only):
    with pytest.raises(unpool.UnpoolError, match=f"could not load {provider}"):
        unpool.session(MODEL, [provider])


@pytest.mark.parametrize("named", [None, [CUDA, CPU]])
def test_a_fallback_is_logged_and_gets_its_own_rewrites(named, listed_only, caplog):
    assert unpool.session(MODEL, named).get_providers() == [CPU]
    assert f"could not load {CUDA}" in caplog.text
    assert listed_only[-1] == [(CPU, {})]


def test_cuda_runs_what_tensorrt_leaves(listed_only):
    unpool.session(MODEL, [(TENSORRT, {"device_id": 1}), CPU])
    assert listed_only[0] == [(TENSORRT, {"device_id": 1}), (CUDA, {"device_id": 1}), (CPU, {})]


def test_providers_in_the_options_are_kept(listed_only):
    options = onnxruntime.SessionOptions()
    cpu = [device for device in onnxruntime.get_ep_devices() if device.ep_name == CPU]
    options.add_provider_for_devices(cpu, {})
    unpool.session(MODEL, None, options)
    assert listed_only[-1] is None


@pytest.mark.parametrize("optimize", [True, False])
def test_an_optimized_file_gets_the_options_that_it_counts_on(optimize, tmp_path):
    unpool.convert(MODEL, path := tmp_path / "m.onnx")
    needed = unpool.optimize(path, path, provider="cuda")
    assert "prefer_nhwc" in needed
    assert first_candidate(path, CUDA, optimize).provider.options.items() >= needed.items()


def test_a_run_waits_only_if_an_index_can_be_bad(tmp_path):
    unpool.convert(MODEL, path := tmp_path / "m.onnx")
    assert not first_candidate(path, CUDA).traits.may_fault
    assert first_candidate(path, CUDA, optimize=False).traits.may_fault


def test_other_providers_get_the_model_as_it_is():
    assert not first_candidate(MODEL, "OpenVINOExecutionProvider").is_rewritten


def test_a_tensorrt_package_of_another_version_is_named(tmp_path, monkeypatch, caplog):
    (library := tmp_path / "provider.so").write_bytes(b"\0libnvinfer.so.10\0")
    monkeypatch.setattr(tensorrt, "_provider_library", lambda: library)
    monkeypatch.setattr(packages, "load", lambda _: SimpleNamespace(__version__="11.1.0"))
    assert not first_candidate(MODEL, TENSORRT).is_rewritten
    assert "needs TensorRT 10, and 11.1.0 is installed" in caplog.text


def test_the_rtx_provider_is_added_to_the_options(monkeypatch):
    devices = [SimpleNamespace(ep_name=name) for name in (CPU, TENSORRT_RTX, TENSORRT_RTX)]
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: devices)
    added = []
    options = SimpleNamespace(add_provider_for_devices=lambda *args: added.append(args))
    providers.load(Provider(TENSORRT_RTX, {"device_id": 1}), [], options)
    ((chosen,), settings) = added[0]
    assert chosen is devices[2] and settings == {"device_id": "1"}
    with pytest.raises(unpool.UnpoolError, match="no GPU 2"):
        providers.load(Provider(TENSORRT_RTX, {"device_id": 2}), [], options)


@needs_rtx
def test_tensorrts_parser_takes_the_providers_graph_whole(tmp_path):
    (source := tmp_path / "my model.onnx").write_bytes(MODEL.SerializeToString())
    options = unpool.register(onnxruntime.SessionOptions())
    request = preparation.Request(source, options, False, True)
    # A provider gets the graph after ONNX Runtime's basic optimizations.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with ExitStack() as files:
        path = next(preparation.candidates(request, Provider(TENSORRT_RTX, {}), files)).model
        assert path.endswith("/my model.onnx")  # The provider's engine cache goes by this name.
        options.optimized_model_filepath = str(given := tmp_path / "given.onnx")
        session = onnxruntime.InferenceSession(path, options, [CPU])
    feed = {"x": random(1, 8, 8, 8)}
    original = onnxruntime.InferenceSession(source, providers=[CPU])
    assert session.run(None, feed)[0] == pytest.approx(original.run(None, feed)[0], abs=1e-4)

    trt = packages.load(packages.RTX)
    network = (builder := trt.Builder(messages.logger(trt))).create_network()
    parser = trt.OnnxParser(network, builder.logger)
    assert parser.supports_model_v2(given.read_bytes())
    assert parser.num_subgraphs == 1 and parser.is_subgraph_supported(0)
    assert len(parser.get_subgraph_nodes(0)) == len(model_files.load(given).graph)
