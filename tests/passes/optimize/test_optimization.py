"""The rewrites of `session` and `optimize` change the graph as promised, and no result."""

import json
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import unpool
from backends import CPU, CUDA, model_of
from unpool import models
from unpool.commands import main as cli
from unpool.graph.nodes import make_node
from unpool.io import model_files
from unpool.ort import session as runtime
from unpool.passes import optimize as optimization


def codec():
    nn = torch.nn
    return nn.Sequential(
        *(nn.Conv1d(2, 8, 7, padding=3, padding_mode="reflect"), nn.ReLU(), nn.MaxPool1d(3, 2, 1)),
        *(
            nn.Conv1d(8, 8, 3, groups=2),
            nn.Upsample(scale_factor=3),
            nn.ConvTranspose1d(8, 2, 4, 2),
        ),
    )


NETWORKS = {
    "codec": (codec, (2, 2, 50), (1, 2, 77)),
    "segnet": (lambda: models.SegNet((8, 16), (2, 1)), (2, 3, 45, 50), (1, 3, 33, 64)),
    "enet": (lambda: models.ENet(dilations=(2,)), (2, 3, 32, 48), (1, 3, 56, 24)),
    "style": (lambda: models.StyleDecoder(64), (2, 64, 4, 5), (1, 64, 7, 3)),
    "video": (lambda: models.VideoDecoder(32), (2, 16, 2, 4, 5), (1, 16, 3, 3, 4)),
}


@pytest.fixture(scope="module", params=NETWORKS)
def network(request, tmp_path_factory):
    """Its name, a file with dynamic sizes and external weights, and inputs of two sizes."""
    make, *shapes = NETWORKS[request.param]
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("a folder") / "model.onnx"
    dynamic = {axis: torch.export.Dim.DYNAMIC for axis in range(len(shapes[0])) if axis != 1}
    unpool.export(
        make().eval(),
        (torch.randn(shapes[0]),),
        path,
        input_names=["x"],
        dynamic_shapes=[dynamic],
        external_data=True,
    )
    return request.param, path, [{"x": torch.randn(shape).numpy()} for shape in shapes]


def op_counts(model):
    return Counter(node.op_type for node in model.graph)


@pytest.mark.parametrize("provider", optimization.PROVIDERS)
def test_optimized_files_keep_their_results(network, provider, tmp_path):
    name, path, feeds = network
    options = unpool.optimize(path, tmp_path / "fast.onnx", provider=provider)
    assert options == ({"prefer_nhwc": 1} if provider == "cuda" else {})
    onnx.checker.check_model(tmp_path / "fast.onnx")
    fast = model_files.load(tmp_path / "fast.onnx")
    counts = op_counts(fast)
    assert counts["IndexedUnpool"] == counts["NearestUpsample"] * (provider == "cuda") == 0
    assert counts["CompactUnpool"] == 2 * (name in ("segnet", "enet"))
    if provider == "cuda":
        assert counts["Relu"] == 0
    assert not optimization.rewrite(fast, provider)

    plain, rewritten = (
        unpool.session(p, [CPU], optimize=False) for p in (path, tmp_path / "fast.onnx")
    )
    for feed in feeds:  # a bias that is added apart from the convolution may round differently
        np.testing.assert_allclose(
            rewritten.run(None, feed)[0], plain.run(None, feed)[0], atol=1e-6
        )


def test_cuda_gets_prefer_nhwc_with_the_graphs_that_count_on_it(network, tmp_path, monkeypatch):
    _, plain, _ = network
    unpool.optimize(plain, fast := tmp_path / "fast.onnx", provider="cuda")

    def options_for(path):
        runtime._prepared(str(path), CUDA, options := {}, optimize=True)
        return options

    assert options_for(plain) == options_for(fast) == {"prefer_nhwc": 1}
    monkeypatch.setattr(model_files, "_PROTOBUF_LIMIT", 1)  # too large to rewrite in memory
    assert (options_for(plain), options_for(fast)) == ({}, {"prefer_nhwc": 1})


def test_sessions_on_the_cpu_keep_their_results(network):
    _, path, feeds = network
    plain, default = unpool.session(path, [CPU], optimize=False), unpool.session(path, [CPU])
    for feed in feeds:
        np.testing.assert_allclose(default.run(None, feed)[0], plain.run(None, feed)[0], atol=1e-6)


def test_sessions_find_their_own_external_weights(tmp_path, monkeypatch):
    x, options, wanted = torch.randn(1, 3, 8, 8), onnxruntime.SessionOptions(), {}
    for name in "first", "second":
        (tmp_path / name).mkdir()
        model, path = models.SegNet((8,), (1,)).eval(), tmp_path / name / "model.onnx"
        unpool.export(model, (x,), path, external_data=True)
        wanted[path] = model(x).detach().numpy()
    blobs = tmp_path / "blobs"  # where a model cache keeps what its links lead to
    blobs.mkdir()
    for i, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(blobs / str(i)))

    def check(optimize):
        for path, expected in wanted.items():
            session = unpool.session(path, [CPU], options, optimize=optimize)
            np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], expected, atol=1e-5)

    check(optimize=True)
    check(optimize=False)
    monkeypatch.setattr(model_files, "_PROTOBUF_LIMIT", 1)
    check(optimize=True)


@pytest.mark.gpu
def test_cuda_sessions_run_our_nodes_on_the_gpu_and_channels_last(network, tmp_path):
    name, path, feeds = network
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = unpool.session(path, [(CUDA, {"use_tf32": 0})], options)
    plain = unpool.session(path, [CPU], optimize=False)
    for feed in feeds:
        np.testing.assert_allclose(session.run(None, feed)[0], plain.run(None, feed)[0], atol=1e-5)
    with open(session.end_profiling()) as file:
        ran = [event["args"] for event in json.load(file) if "provider" in event.get("args", {})]
    ours = [node for node in ran if node["op_name"] in unpool.native.table()]
    assert ours and {node["provider"] for node in ours} == {CUDA}
    transposes = sum(n["op_name"] == "Transpose" for n in ran) // len(feeds)
    assert transposes <= 2, f"{name} should transpose only its input and its output"


def round_trip(size=(8, 10), window=None, reader=None, keep_indices=False):
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape([2, 3, *size]))
    window = {"spatial_rank": 2, "kernel_shape": [2, 2]} | (window or {})
    pool = make_node("IndexedMaxPool", [x], window | {"return_indices": 1})
    back = make_node("IndexedUnpool", pool.outputs, window | (reader or {}))
    return model_of([x], [*back.outputs, *pool.outputs[1:] * keep_indices], [pool, back])


@pytest.mark.parametrize(
    ("arguments", "compacted"),
    [
        ({}, True),
        ({"size": (9, 11), "reader": {"output_size": [9, 11]}}, True),
        ({"size": (9, 11), "reader": {"output_size": [11, 9]}}, False),
        ({"size": (9, 11), "window": {"kernel_shape": [3, 3], "strides": [2, 2]}}, True),
        ({"reader": {"kernel_shape": [4, 4], "strides": [2, 2], "pads": [1] * 4}}, False),
        ({"size": (34, 34), "window": {"kernel_shape": [17, 17]}}, False),
        ({"keep_indices": True}, False),
    ],
)
def test_indices_are_compacted_only_where_nothing_changes(arguments, compacted):
    model = round_trip(**arguments)
    data = ir.to_proto(model).SerializeToString()
    assert optimization.rewrite(model, "tensorrt") == compacted
    assert op_counts(model)["CompactUnpool"] == compacted
    feed = {"x": np.random.default_rng(0).random(model.graph.inputs[0].shape.numpy(), np.float32)}
    results = [unpool.session(data, [CPU], optimize=on).run(None, feed) for on in (True, False)]
    np.testing.assert_equal(*results)


def test_a_dynamic_default_size_is_not_taken_for_the_pools_input_size():
    assert not optimization.rewrite(round_trip(size=("h", "w")), "tensorrt")


def test_the_command_writes_the_graph(tmp_path, capsys):
    model_files.save(round_trip(), source := tmp_path / "in.onnx")
    arguments = ["optimize", str(source), "-o", str(tmp_path / "out.onnx"), "--provider"]
    assert cli.main([*arguments, "cuda"]) == 0
    assert op_counts(model_files.load(tmp_path / "out.onnx"))["CompactMaxPool"] == 1
    assert cli.main([*arguments, "rocm"]) == 1
    assert "cpu, cuda, tensorrt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("upsample", "dynamic", "handed_back"),
    [
        (torch.nn.Upsample(scale_factor=(2, 4)), True, True),
        (torch.nn.Upsample(size=(10, 14), mode="nearest-exact"), False, True),
        (torch.nn.Upsample(size=(10, 14)), True, False),
        (torch.nn.Upsample(scale_factor=2.1), False, False),
    ],
)
def test_only_exact_upsamples_go_back_to_the_cpu_provider(upsample, dynamic, handed_back, tmp_path):
    x, path = torch.randn(1, 16, 5, 7), tmp_path / "model.onnx"
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 1), upsample).eval()
    shapes = [{2: torch.export.Dim.DYNAMIC}] if dynamic else None
    unpool.export(model, (x,), path, input_names=["x"], dynamic_shapes=shapes)
    optimization.rewrite(rewritten := model_files.load(path), "cpu")
    assert op_counts(rewritten)["Resize"] == handed_back
    sessions = (unpool.session(path, [CPU], optimize=on) for on in (True, False))
    np.testing.assert_equal(*(session.run(None, {"x": x.numpy()}) for session in sessions))


def test_volumes_with_instance_norms_stay_channels_first(tmp_path):
    nn, path = torch.nn, tmp_path / "model.onnx"
    model = nn.Sequential(nn.Conv3d(2, 8, 1), nn.InstanceNorm3d(8), nn.MaxPool3d(2)).eval()
    unpool.export(model, (torch.randn(1, 2, 4, 4, 4),), path)
    assert unpool.optimize(path, path, provider="cuda") == {}
    assert op_counts(model_files.load(path))["Transpose"] == 0
