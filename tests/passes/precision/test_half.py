"""`precision="float16"` and `"bfloat16"`: what is cast, what stays, and that results hold."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import unpool
from backends import CPU
from onnx_text import parse, traced
from unpool import UnpoolError
from unpool.graph.dataflow import element_types
from unpool.io import model_files
from unpool.passes.precision import apply_precision

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def cast(original, precision="float16", calibration=None, inputs=None):
    """The cast model, checked to be valid ONNX and to agree with the original."""
    model = model_files.load(original)
    apply_precision(model, precision, calibration)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    result = unpool.verify(original, model, inputs, providers=[CPU])
    assert result, str(result)
    return model


def types_of(model):
    """The type of each node's result, by its name and by its operator."""
    types = element_types(model)
    results = [node.outputs[0] for node in model.graph.all_nodes()]
    return {key: types[y] for y in results for key in (y.name, y.producer().op_type)}


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.ReflectionPad2d(1), nn.Conv2d(3, 32, 3), nn.InstanceNorm2d(32, affine=True)),
        *(nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.Conv2d(32, 2, 1)),
    ).eval()


@pytest.mark.parametrize("target", ["default", "portable"])
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_network_has_casts_only_at_its_ends(precision, target, tmp_path):
    stock = traced(network(), torch.randn(1, 3, 8, 12), dynamic_axes={"x": {2: "h", 3: "w"}})
    report = unpool.convert(stock, tmp_path / "m.onnx", precision=precision, target=target)
    assert f"{precision}: cast 7 nodes" in str(report)
    model = model_files.load(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert [v.dtype for v in (*model.graph.inputs, *model.graph.outputs)] == [FLOAT, FLOAT]
    assert {v.const_value.dtype.numpy().name for v in model.graph.initializers.values()} == {
        precision
    }
    if target == "default":
        assert [node.op_type for node in model.graph].count("Cast") == 2
    result = unpool.verify(stock, model, providers=[CPU])
    assert result and result.checks[0].precision == precision, str(result)


def test_external_weights_and_an_old_opset(tmp_path):
    stock = traced(network(), torch.randn(1, 3, 8, 12), opset=11)
    ir.save(stock, tmp_path / "in.onnx", external_data="weights")
    for precision in "float16", "bfloat16":
        unpool.convert(tmp_path / "in.onnx", tmp_path / "out.onnx", precision=precision)
        assert unpool.verify(tmp_path / "in.onnx", tmp_path / "out.onnx", providers=[CPU])


def test_equal_weights_are_cast_once_and_bfloat16_spares_transposed_convolutions():
    norms = [nn.InstanceNorm2d(4, affine=True) for _ in range(2)]
    module = nn.Sequential(norms[0], nn.Conv2d(4, 4, 1), norms[1], nn.ConvTranspose2d(4, 2, 2))
    stock = traced(module.eval(), torch.randn(1, 4, 6, 6))
    assert [node.op_type for node in cast(stock).graph].count("Cast") == 2
    assert types_of(cast(stock, "bfloat16"))["ConvTranspose"] == FLOAT


def test_sizes_and_scales_stay_in_float32():
    model = parse(
        """g (float[1, 1, n] x, float[1] factor) => (float[1, 1, ?] y)
        <float[2] ones = {1, 1}, float one = {1}> {
          r = Relu(x) f = Add(factor, one) scales = Concat<axis=0>(ones, f)
          y = Resize<mode="linear">(r, , scales) }"""
    )
    x = np.random.default_rng(0).random((1, 1, 3000), np.float32)
    types = types_of(cast(model, inputs=(x, np.float32([0.3003]))))
    assert (types["r"], types["f"], types["scales"]) == (HALF, FLOAT, FLOAT)


@pytest.mark.parametrize(
    ("constant", "nodes"),
    [
        ("1e6", "a = Mul(r, c) b = Div(a, c)"),  # a constant that overflows
        ("1000", "p = Mul(r, c) a = Mul(p, c) q = Div(a, c) b = Div(q, c)"),  # a measured value
        ("1e-12", "a = Add(r, c) b = Div(r, a)"),  # an epsilon that vanishes
        ("2", "p = Pow(r, c) a = ReduceSum(p) s = Sqrt(a) b = Div(r, s)"),  # it grows with the size
        ("0", "n = Size(r) k = Cast<to=1>(n) a = Mul(r, k) b = Div(a, k)"),
    ],
)
def test_what_may_not_fit_stays_in_float32(constant, nodes):
    text = f"""g (float[n, 100] x) => (float[n, 100] y) <float c = {{{constant}}}> {{
      r = Relu(x) {nodes} t = Tanh(b) y = Neg(t) }}"""
    x = np.random.default_rng(0).standard_normal((2000, 100), np.float32)
    types = types_of(cast(parse(text), inputs=x))
    assert (types["Relu"], types["a"], types["t"]) == (HALF, FLOAT, HALF)


def test_calibration_inputs_show_what_random_ones_do_not():
    text = "g (float[1, 8] x) => (float[1, 8] y) <float c = {500}> { a = Mul(x, c) y = Div(a, c) }"
    pixels = np.linspace(0, 255, 8, dtype=np.float32)[None]
    assert types_of(cast(parse(text)))["a"] == HALF
    assert types_of(cast(parse(text), calibration=pixels, inputs=pixels))["a"] == FLOAT


def test_a_mask_of_the_least_float_is_not_made_infinite():
    text = """g (float[4, 8] x) => (float[4, 8] y) <float c = {-3.4028235e38}> {
      a = Add(x, c) y = Softmax(a) }"""
    for precision in "float16", "bfloat16":
        assert types_of(cast(parse(text), precision))["a"] == FLOAT


def test_the_body_of_a_loop_is_cast():
    model = parse(
        """g (float[2, 4] x, int64 n) => (float[2, 4] y) <float w = {0.7}> {
          r = Tanh(x)
          y = Loop(n, , r) <body = b (int64 i, bool c, float[2, 4] v) => (bool d, float[2, 4] u) {
            d = Identity(c) m = Mul(v, w) u = Add(m, r) }> }"""
    )
    assert types_of(cast(model))["m"] == HALF


def test_a_model_that_cannot_be_measured_says_so():
    text = "g (float[n] x) => (float[7] y) <int64[1] s = {7}> { r = Reshape(x, s) y = Relu(r) }"
    cast_line, warning = apply_precision(parse(text), "float16")
    assert cast_line == "float16: cast 2 nodes" and "give calibration inputs" in warning


@pytest.mark.parametrize(
    ("precision", "calibration", "message"),
    [
        ("half", None, "there is no precision 'half'"),
        ("int8", None, "int8 needs typical inputs"),
        (None, np.ones((1, 8)), "used only by"),
        ("float16", "missing.npy", "cannot read 'missing.npy'"),
        ("float16", np.ones((1, 9)), r"do not fit: input 'x' must be \[1, 8\]"),
        ("float16", np.full((1, 8), np.nan), "holds NaN"),
        ("float16", [], "empty"),
        ("int8", np.ones((1, 8)), "no float32 convolution"),
    ],
)
def test_refusals(precision, calibration, message, tmp_path):
    model = parse("g (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }")
    with pytest.raises(UnpoolError, match=message):
        unpool.convert(model, tmp_path / "m.onnx", precision=precision, calibration=calibration)
    assert not list(tmp_path.iterdir())
