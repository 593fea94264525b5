"""`precision="int8"`, and our operators on the int8 values of any Q/DQ model."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import unpool
from backends import CPU
from onnx_text import parse, traced
from unpool import UnpoolError, models, trt
from unpool.graph.dataflow import element_types
from unpool.graph.nodes import is_ours
from unpool.io import model_files
from unpool.passes.precision import apply_precision
from unpool.passes.precision.int8_operators import RunOnInt8
from unpool.passes.precision.ranges import calibration_feeds

POOL = "ai.unpool.IndexedMaxPool<spatial_rank=1, kernel_shape=[2], return_indices=1>"
UNPOOL = "ai.unpool.IndexedUnpool<spatial_rank=1, kernel_shape=[2]>"
UPSAMPLE = "ai.unpool.NearestUpsample<spatial_rank=1, scales=[2]>"
PAD = "ai.unpool.ReflectionPad<spatial_rank=1, pads=[1, 2]>"


def run(model, feed, optimize=False):
    return unpool.session(model_files.to_bytes(model), [CPU], optimize=optimize).run(None, feed)


def types_of_ours(model):
    types = element_types(model)
    return [types[node.outputs[0]].numpy().name for node in model.graph if is_ours(node)]


@pytest.mark.parametrize(
    ("provider", "zero", "relu", "expected"),
    [
        ("tensorrt", "int8 z = {0}", "Relu", ["int8"] * 4),
        ("cuda", "int8 z = {0}", "Neg", ["int8"] * 4),
        ("cpu", "uint8 z = {0}", "Relu", ["uint8"] * 4),
        ("cpu", "int8 z = {0}", "Relu", ["uint8"] * 4),
        # An unpool's zeros would dequantize to another number.
        ("cpu", "uint8 z = {9}", "Neg", ["uint8", "float32", "uint8", "uint8"]),
        ("tensorrt", "uint8 z = {0}", "Relu", ["float32"] * 4),
    ],
)
def test_our_operators_run_on_integers_with_the_same_result(provider, zero, relu, expected):
    text = f"""g (float[2, 3, n] x) => (float[2, 3, ?] y, int64[2, 3, ?] i, int64[3] size)
      <float s = {{0.05}}, float t = {{0.03}}, {zero}> {{
      q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) size = Shape(d)
      p, i = {POOL}(d) r = {relu}(p) u = {UNPOOL}(r, i) a = {UPSAMPLE}(u)
      aq = QuantizeLinear(a, t, z) ad = DequantizeLinear(aq, t, z) y = {PAD}(ad) }}"""
    model = parse(text)
    RunOnInt8(provider)(model)
    assert types_of_ours(model) == expected
    feed = {"x": 3 * np.random.default_rng(0).standard_normal((2, 3, 500), np.float32)}
    for got, want in zip(run(model, feed), run(parse(text), feed), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("scale", ["float s = {-0.1}", "float[3] s = {0.1, 0.2, 0.3}"])
def test_other_scales_are_left_alone(scale):
    zero = "int8[3] z = {0, 0, 0}" if "[3]" in scale else "int8 z = {0}"
    text = f"""g (int8[1, 3, 4] q) => (float[1, 3, 2] y, int64[1, 3, 2] i) <{scale}, {zero}> {{
      d = DequantizeLinear(q, s, z) y, i = {POOL}(d) }}"""
    assert not RunOnInt8("cpu")(parse(text)).modified


@pytest.fixture(scope="module")
def segnet(tmp_path_factory):
    torch.manual_seed(0)
    folder, x = tmp_path_factory.mktemp("int8"), torch.randn(6, 3, 16, 24)
    unpool.export(models.SegNet((8, 16), (1, 1), 3).eval(), (x[:1],), folder / "float.onnx")
    np.save(folder / "x.npy", x.numpy())
    paths = folder / "float.onnx", folder / "int8.onnx"
    report = unpool.convert(*paths, precision="int8", calibration=folder / "x.npy")
    assert "from 6 calibration batches" in str(report)
    return *paths, x[:1].numpy()


def test_a_file_that_holds_our_nodes_is_quantized(segnet):
    original, quantized, x = segnet
    onnx.checker.check_model(quantized, full_check=True)
    result = unpool.verify(original, quantized, x, providers=[CPU])
    assert result and result.checks[0].precision == "int8", str(result)
    (got,), (want,) = (run(model_files.load(path), {"x": x}) for path in (quantized, original))
    assert np.median(abs(got - want)) < 0.05 * abs(want).max()
    with pytest.raises(UnpoolError, match="quantized already"):
        apply_precision(model_files.load(quantized), "int8", x)


@pytest.mark.parametrize(("for_engine", "largest"), [(False, 64), (True, 127)])
def test_a_files_weights_cannot_overflow_the_sums_of_any_processor(segnet, for_engine, largest):
    model = model_files.load(segnet[0])
    apply_precision(model, "int8", segnet[2], for_engine=for_engine)
    arrays = [value.const_value.numpy() for value in model.graph.initializers.values()]
    assert max(abs(a).max() for a in arrays if a.dtype == np.int8 and a.ndim == 4) == largest


def test_it_builds_in_tensorrt(segnet, tmp_path):
    if reason := trt.status().cannot_build:
        pytest.skip(f"no engine can be built here: {reason}")
    result = unpool.build_engine(segnet[1], tmp_path / "m.engine")
    assert sum(result.plugins.values()) == 4


def test_a_head_with_mixed_scales_stays_in_float32():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 5, 1)

        def forward(self, x):
            y = self.last(nn.functional.silu(self.first(x))).sigmoid()
            return torch.cat([y[:, :4] * 640, y[:, 4:]], 1)

    torch.manual_seed(0)
    module, x = Detector().eval(), torch.randn(1, 3, 12, 12)
    model = traced(module, x, opset=11)
    assert apply_precision(model, "int8", [x])[0].startswith("int8: quantized 4 nodes, 2 of")
    (y,) = run(model, {"x": x.numpy()})
    np.testing.assert_allclose(y[:, 4], module(x)[:, 4].detach(), atol=0.01)
    assert model.graph.outputs[0].dtype is ir.DataType.FLOAT


@pytest.mark.parametrize(
    ("declared", "given", "batches"),
    [
        ("1, 4", (3, 4), [(1, 4)] * 3),
        ("2, 4", (3, 4), [(2, 4)] * 2),
        ("2, 4", (3, 2, 4), [(2, 4)] * 3),
        ("n, 4", (6, 4), [(4, 4), (2, 4)]),
    ],
)
def test_calibration_samples_are_stacked_along_the_first_axis(declared, given, batches):
    text = f"g (float[{declared}] x, float k) => (float[{declared}] y) {{ y = Mul(x, k) }}"
    feeds = calibration_feeds(parse(text).graph, {"x": np.ones(given), "k": np.float32(2)})
    assert [(f["x"].shape, f["x"].dtype, f["k"]) for f in feeds] == [(b, "f", 2) for b in batches]
