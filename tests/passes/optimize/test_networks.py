"""Whole networks keep their results under each back end's passes, and end up fused."""

import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import unpool
from backends import CPU, CUDA
from unpool import models
from unpool.commands.main import main
from unpool.commands.optimize import PROVIDERS
from unpool.graph.nodes import is_ours
from unpool.io import model_files
from unpool.ort.passes import rewrite_for
from without_cudnn import rewrite_as_a_cuda_session, spell_out_convolutions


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


# The example's shape, and a second one if the export is dynamic.
NETWORKS = {
    "codec": (codec, (2, 2, 50), (1, 2, 77)),
    "segnet": (lambda: models.SegNet((8, 16), (2, 1)), (2, 3, 45, 50), (1, 3, 33, 64)),
    "enet": (lambda: models.ENet(dilations=(0,)), (2, 3, 128, 256)),
    "style": (lambda: models.StyleDecoder(64), (2, 64, 4, 5), (1, 64, 7, 3)),
    "video": (lambda: models.VideoDecoder(32), (2, 16, 2, 4, 5), (1, 16, 3, 3, 4)),
    "cyclegan": (lambda: models.CycleGANGenerator(8, 2), (2, 3, 32, 40), (1, 3, 27, 33)),
    "melgan": (lambda: models.MelGANGenerator(32, (8, 2)), (2, 80, 1100)),
    "unet": (lambda: models.UNet3D((16, 32)), (2, 1, 6, 8, 10), (1, 1, 5, 9, 4)),
    "vae": (lambda: models.VideoVAEDecoder((16, 8), 4), (2, 16, 2, 4, 5), (1, 16, 3, 3, 4)),
    "depth": (lambda: models.DepthNet((16, 32)), (2, 3, 96, 192)),
}
# What must be left between the convolutions on a GPU: our passes, and arithmetic on sizes.
_FUSED_AWAY = {"Relu", "PRelu", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "InstanceNormalization"}
_FUSED_AWAY |= {"BatchNormalization", "Pad", "ReflectionPad", "BorderPad"}


@pytest.fixture(scope="module", params=NETWORKS)
def network(request, tmp_path_factory):
    """Its name, a file with external weights, and PyTorch's result for each input."""
    make, *shapes = NETWORKS[request.param]
    torch.manual_seed(0)
    model, path = make().eval(), tmp_path_factory.mktemp("a folder") / "model.onnx"
    for module in model.modules():
        if isinstance(module, torch.nn.GroupNorm | torch.nn.BatchNorm2d | torch.nn.PReLU):
            for parameter in module.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
    inputs = [torch.randn(shape) for shape in shapes]
    free = {axis: torch.export.Dim.DYNAMIC for axis in range(len(shapes[0])) if axis != 1}
    dynamic = [free] if len(shapes) > 1 else None
    unpool.export(
        model, (inputs[0],), path, input_names=["x"], dynamic_shapes=dynamic, external_data=True
    )
    return request.param, path, [(x.numpy(), model(x).detach().numpy()) for x in inputs]


def check(session, pairs):
    for x, expected in pairs:
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_optimized_files_keep_their_results(network, provider, tmp_path):
    name, path, pairs = network
    options = unpool.optimize(path, fast := tmp_path / "fast.onnx", provider=provider)
    assert options == ({"prefer_nhwc": 1} if provider == "cuda" else {})
    onnx.checker.check_model(fast)
    check(unpool.session(fast, [CPU], optimize=False), pairs)
    graph = model_files.load(fast).graph
    assert sum("compact" in n.attributes and "Pool" in n.op_type for n in graph) == 2 * (
        name in ("segnet", "enet")
    )
    left = {node.op_type for node in graph}
    assert provider == "tensorrt" or "InstanceNormalization" not in left
    assert provider != "cuda" or not left & _FUSED_AWAY
    unpool.optimize(fast, again := tmp_path / "again.onnx", provider=provider)
    assert Counter(n.op_type for n in model_files.load(again).graph) == Counter(
        n.op_type for n in graph
    )


def test_channels_first_on_a_gpu_keeps_the_result(network, tmp_path):
    _, path, pairs = network
    model, options = model_files.load(path), {"prefer_nhwc": 0}
    assert rewrite_for(model, CUDA, options)
    assert options == {"prefer_nhwc": 0}
    assert not any(node.op_type == "Transpose" for node in model.graph)
    model_files.save(model, tmp_path / "fast.onnx")
    check(unpool.session(tmp_path / "fast.onnx", [CPU], optimize=False), pairs)


def test_the_graph_of_a_cuda_session_keeps_the_result(network):
    _, path, pairs = network
    model = rewrite_as_a_cuda_session(model_files.load(path))
    left = [node for node in model.graph if node.op_type in ("Conv", "ConvTranspose")]
    shapes = [node.inputs[1].shape.numpy() for node in left]
    assert all(np.prod(shape) <= 100 or len(shape) == 5 for shape in shapes)
    assert any(is_ours(node, "Convolution") for node in model.graph)
    check(unpool.session(spell_out_convolutions(model), [CPU], optimize=False), pairs)


def test_sessions_on_the_cpu_keep_their_results(network):
    _, path, pairs = network
    check(unpool.session(path, [CPU]), pairs)


def test_the_command_writes_the_graph(network, tmp_path, capsys):
    arguments = ["optimize", str(network[1]), "-o", str(tmp_path / "out.onnx"), "--provider"]
    assert main([*arguments, "cuda"]) == 0
    assert "prefer_nhwc=1" in capsys.readouterr().out
    assert any(
        is_ours(node, "FusedRemap") for node in model_files.load(tmp_path / "out.onnx").graph
    )
    assert main([*arguments, "rocm"]) == 1
    assert "cpu, cuda, tensorrt" in capsys.readouterr().err


@pytest.mark.gpu
def test_cuda_sessions_run_our_nodes_on_the_gpu_and_channels_last(network, tmp_path):
    name, path, pairs = network
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    check(session := unpool.session(path, [(CUDA, {"use_tf32": 0})], options), pairs)
    with open(session.end_profiling()) as file:
        ran = [event["args"] for event in json.load(file) if "provider" in event.get("args", {})]
    ours = [node for node in ran if node["op_name"] in unpool.native.table()]
    assert ours and {node["provider"] for node in ours} == {CUDA}
    transposes = sum(n["op_name"] == "Transpose" for n in ran) // len(pairs)
    assert transposes <= 2, f"{name} should transpose at most its input and its output"
