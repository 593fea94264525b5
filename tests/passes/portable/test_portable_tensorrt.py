"""Portable files in TensorRT's own parser and builder, which need no GPU in the RTX edition."""

import onnx
import pytest
import torch

import backend_portable
import backends
import unpool
from case import Case
from cases import pad, pool, scale, size
from onnx_text import traced
from unpool import models
from unpool.passes.convert import convert_model

trt = pytest.importorskip("tensorrt_rtx")

INDEXED = {"return_indices": 1}
IMAGE, CLIP = (2, 3, 9, 11), (1, 2, 5, 6, 7)
OPERATORS = [
    Case("IndexedMaxPool", IMAGE, pool(2, 3, 2, 1, 2, ceil=1) | INDEXED),
    Case("IndexedMaxPool", CLIP, pool(3, 2) | INDEXED, "f16", "nhwc"),
    Case("IndexedMaxPool", (2, 3, 50), pool(1, 20, 3), "u8"),
    Case("IndexedMaxPool", IMAGE, pool(2, 2) | INDEXED, "bf16"),
    Case("IndexedMaxPool", (1, 1, 20, 90), pool(2, (9, 70), 1, 4) | INDEXED),
    Case("IndexedMaxPool", IMAGE, pool(2, 3, 2, 1), "f16"),
    Case("AdaptiveMaxPool", IMAGE, size(1, 1)),
    Case("ReflectionPad", IMAGE, pad(1, 2, 3, 4)),
    Case("BorderPad", IMAGE, pad(1, 2, 3, 4) | {"mode": 3}),
    Case("BorderPadGrad", IMAGE, pad(1, 2, 3, 4) | {"mode": 2}),
    Case("IndexedUnpool", IMAGE, pool(2, 3, 2, 1)),
    Case("IndexedUnpool", CLIP, pool(3, 2), "f16", size_input=True),
    Case("AdaptiveMaxPool", CLIP, size(2, -1, 4) | INDEXED),
    Case("AdaptiveMaxPool", (2, 3, 100), size(23), "i32"),
    Case("AdaptiveMaxPool", IMAGE, size(4, 5), "f16", size_input=True),
    Case("NearestUpsample", IMAGE, scale(1.5, 2, pads=[1, 1, 2, -1])),
    Case("NearestUpsample", CLIP, size(7, 9, 20, exact=1), "i8", size_input=True),
    Case("ReflectionPad", IMAGE, pad(1, -2, 3, 4), "f16"),
    Case("IndexedMaxPoolGrad", IMAGE, pool(2, 3, 2, 1), "f16", size_input=True),
    Case("IndexedUnpoolGrad", IMAGE, pool(2, 3, 2, 1)),
    Case("AdaptiveMaxPoolGrad", CLIP, size(2, 4, 4)),
    Case("AdaptiveMaxPoolGrad", IMAGE, size(12, 13)),
    Case("NearestUpsampleGrad", IMAGE, scale(2, 1.5), "bf16", size_input=True),
    Case("ReflectionPadGrad", CLIP, pad(1, 1, 1, 2, -1, 1)),
]


def build(data, ranges):
    """The output shapes of a file that builds. `ranges` has (min, opt, max) for each input."""
    assert {node.domain for node in onnx.load_from_string(data).graph.node} == {""}
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(data), parser.get_error(0)
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for i, bounds in enumerate(ranges):
        tensor = network.get_input(i)
        (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(
            tensor.name, *bounds
        )
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None
    return [tuple(network.get_output(i).shape) for i in range(network.num_outputs)]


def batches(array, dynamic):
    if array.ndim == 1:  # a size input
        return [array.tolist()] * 3
    return [array.shape, array.shape, (array.shape[0] + dynamic, *array.shape[1:])]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", OPERATORS, ids=lambda case: case.id)
def test_operator(case, dynamic):
    model = backends.single_node_model(case.op, case.attributes, case.inputs, dynamic)
    shapes = build(backend_portable.lowered(model), [batches(a, dynamic) for a in case.inputs])
    if not dynamic and not case.size_input:
        assert shapes == [array.shape for array in case.expected]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("op", ["IndexedUnpool", "IndexedMaxPoolGrad", "IndexedUnpoolGrad"])
def test_pair(op, dynamic):
    source = Case("IndexedMaxPool", IMAGE, pool(2, 3, 2, 1) | INDEXED)
    reader = Case(op, IMAGE, pool(2, 3, 2, 1))
    data = backend_portable.lowered(backend_portable.pooled_pair(source, reader, dynamic))
    build(data, [batches(case.inputs[0], dynamic) for case in (source, reader)])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["SegNet", "ENet"])
def test_network_builds_and_runs_in_plain_onnx_runtime(name, dynamic, tmp_path):
    torch.manual_seed(0)
    module = models.SegNet((4, 8, 8), (1, 1, 1), 5) if name == "SegNet" else models.ENet(5, [2])
    x, free = torch.randn(1, 3, 48, 64), dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    if name == "ENet":
        free = {axis: 8 * torch.export.Dim(f"eighth{axis}", min=2) for axis in free}
    shapes = (free,) if dynamic else None
    unpool.export(
        module.eval(), (x,), tmp_path / "m.onnx", target="portable", dynamic_shapes=shapes
    )
    data = onnx.load(tmp_path / "m.onnx").SerializeToString()
    ranges = [(1, 3, 32, 32), x.shape, (1, 3, 96, 128)] if dynamic else [x.shape] * 3
    assert build(data, [ranges]) == [(1, 5, -1, -1) if dynamic else (1, 5, 48, 64)]
    if dynamic:
        x = torch.randn(1, 3, 37, 51) if name == "SegNet" else torch.randn(1, 3, 40, 56)
    (y,) = backends.run_session(backend_portable.plain_session(data), [x.numpy()])
    torch.testing.assert_close(torch.from_numpy(y), module(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.LeakyReLU])
def test_pools_between_convolutions(activation, dynamic):
    nn, x = torch.nn, torch.randn(2, 3, 40, 56)
    pools = nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True), nn.AdaptiveMaxPool2d(1)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), activation(), *pools, nn.Conv2d(8, 4, 1))
    model = traced(module, x, dynamic_axes={"x": {2: "h", 3: "w"}} if dynamic else None)
    assert len(convert_model(model).replaced) == len(pools)
    ranges = [(2, 3, 16, 16), x.shape, (2, 3, 96, 128)] if dynamic else [x.shape] * 3
    assert build(backend_portable.lowered(model), [ranges]) == [(2, 4, 1, 1)]
