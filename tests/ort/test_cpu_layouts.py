"""On the CPU provider our nodes run in the layouts of its convolutions, with the same results."""

import logging
import tempfile
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import unpool
from backends import CPU
from converting import converted, parse, random
from unpool.ort import blocked_layout

needs_blocks = pytest.mark.skipif(
    blocked_layout.block_size() == 1, reason="ONNX Runtime has no blocked layout on this processor"
)

_POOL = "<kernel_shape=[2, 2], strides=[2, 2]>"
_SAME = "<pads=[1, 1, 1, 1]>"
_NEAREST = '<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
_CONSTANTS = """
    int64[8] border = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] twice = {1, 1, 2, 2},
    float step = {0.05}, uint8 zero = {128}, float fine = {0.01}, int8 centre = {0}
"""
_WEIGHTS = {
    "first": (32, 3, 3, 3),
    "w": (32, 32, 3, 3),
    "wide": (32, 64, 3, 3),
    "thin": (3, 32, 3, 3),
    "g": (32,),
    "slope": (32, 1, 1),
}
# Each takes `a`, the result of a convolution, and gives `y`.
BODIES = {
    "pool": f"p = MaxPool {_POOL} (a)  y = Conv {_SAME} (p, w)",
    "pool as a residual": f"""
        p = MaxPool <kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]> (a)
        c = Conv {_SAME} (p, w)  s = Add(c, p)  r = Relu(s)  y = Conv {_SAME} (r, w)""",
    "pool and concatenation": f"""
        p = MaxPool <kernel_shape=[5, 5], pads=[2, 2, 2, 2]> (a)
        c = Concat <axis=1> (a, p)  y = Conv {_SAME} (c, wide)""",
    "unpool": f"""
        p, i = MaxPool {_POOL} (a)  c = Conv {_SAME} (p, w)
        size = Shape(a)  u = MaxUnpool {_POOL} (c, i, size)  y = Conv {_SAME} (u, w)""",
    "pad": 'p = Pad <mode="reflect"> (a, border)  y = Conv(p, w)',
    "norm and pad": """
        n = InstanceNormalization(a, g, g)  s = Sigmoid(n)  m = Mul(n, s)  r = Add(m, a)
        p = Pad <mode="edge"> (r, border)  y = Conv(p, w)""",
    "norm and pool": f"""
        n = InstanceNormalization(a, g, g)  r = Relu(n)  p = MaxPool {_POOL} (r)
        y = Conv {_SAME} (p, w)""",
    "prelu": f"p = PRelu(a, slope)  y = Conv {_SAME} (p, w)",
    "upsample": f'u = Resize {_NEAREST} (a, "", twice)  y = Conv {_SAME} (u, w, g)',
    "transposed": f"""
        t = ConvTranspose <strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]> (a, w, g)
        e = Elu(t)  y = Conv {_SAME} (e, w)""",
}


def model_with(body, sizes="2, 3, 12, 14", outputs="float[?, ?, ?, ?] y"):
    graph = f"g (float[{sizes}] x) => ({outputs}) <{_CONSTANTS}>"
    model = parse(f"{graph} {{ a = Conv {_SAME} (x, first)  {body} }}", 18)
    for name, shape in _WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random(*shape) / 8, name))
    return model


def compared(model, folder, shape=(2, 3, 12, 14), level=None, convert=True):
    """Assert that the results are the file's own, and return the nodes that were run."""
    options, feed = onnxruntime.SessionOptions(), {"x": random(*shape)}
    options.log_severity_level = 3
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU]).run(
        None, feed
    )
    model = converted(model)[0] if convert else model
    options.optimized_model_filepath = str(folder / "run.onnx")
    options.graph_optimization_level = level or options.graph_optimization_level
    results = unpool.session(model, [CPU], options).run(None, feed)
    reopened = unpool.session(folder / "run.onnx", [CPU]).run(None, feed)
    for actual, wanted in zip(results + reopened, expected * 2, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, strict=True)
    return onnx.load(folder / "run.onnx").graph.node


def counts(nodes):
    return Counter(node.op_type for node in nodes)


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]


@needs_blocks
@pytest.mark.parametrize("sizes", ["2, 3, 12, 14", "n, 3, h, w"])
@pytest.mark.parametrize("name", BODIES)
def test_only_the_output_is_reordered(name, sizes, tmp_path):
    nodes = compared(model_with(BODIES[name], sizes), tmp_path)
    found = counts(nodes)
    assert (found["ReorderInput"], found["ReorderOutput"]) == (0, 1)
    assert not found.keys() & {"PRelu", "Elu", "ConvTranspose", "Upsample", "Resize"}
    if sizes[0] != "n":  # A pool stays as it is if its input may be smaller than its window.
        assert not found["MaxPool"]
        assert any(node.domain == "ai.unpool" for node in nodes)


@needs_blocks
def test_a_residual_from_our_node_is_added_by_the_convolution(tmp_path):
    found = counts(compared(model_with(BODIES["pool as a residual"]), tmp_path))
    assert not found.keys() & {"Add", "Relu"}


@needs_blocks
def test_pools_in_a_row_need_no_reshapes_between_them(tmp_path):
    window = "<kernel_shape=[5, 5], pads=[2, 2, 2, 2]>"
    body = f"p = MaxPool {window} (a)  q = MaxPool {window} (p)  y = Conv {_SAME} (q, w)"
    found = counts(compared(model_with(body), tmp_path))
    assert (found["IndexedMaxPool"], found["Reshape"], found["ReorderInput"]) == (2, 2, 0)


@pytest.mark.parametrize("shape", [(1, 3, 12, 14), (2, 3, 7, 9), (1, 3, 1, 1)])
@pytest.mark.parametrize("is_static", [True, False])
def test_a_thin_convolution_makes_four_pixels_at_a_time(shape, is_static, tmp_path):
    sizes = ", ".join(map(str, shape)) if is_static else "n, 3, h, w"
    nodes = compared(model_with(f"y = Conv {_SAME} (a, thin)", sizes), tmp_path, shape)
    assert [2, 2] in [a.ints for node in nodes for a in node.attribute if a.name == "strides"]


def test_values_and_indices_that_are_outputs_stay_channels_first(tmp_path):
    outputs = "float[?, ?, ?, ?] y, float[?, ?, ?, ?] p, float[?, ?, ?, ?] q, int64[?, ?, ?, ?] i"
    body = f"{BODIES['pool']}  q, i = MaxPool {_POOL} (a)"
    assert counts(compared(model_with(body, outputs=outputs), tmp_path))["IndexedMaxPool"] == 2


def test_nan_passes_through_a_blocked_pool():
    model, _ = converted(model_with(f"y = MaxPool {_POOL} (a)"))
    x = random(2, 3, 12, 14)
    x[0, 0, 4, 4] = np.nan
    (y,) = unpool.session(model, [CPU]).run(None, {"x": x})
    expected = np.zeros(y.shape, bool)
    expected[0, :, 1:3, 1:3] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


@needs_blocks
def test_a_stock_file_keeps_its_plain_pools(tmp_path):
    assert counts(compared(model_with(BODIES["pool"]), tmp_path, convert=False))["MaxPool"] == 1
    assert not counts(compared(model_with(BODIES["unpool"]), tmp_path, convert=False))["MaxPool"]


@needs_blocks
def test_a_model_with_subgraphs(tmp_path):
    def branch(name):
        nodes = f"{name}_y = AveragePool {_POOL} (d)"
        return f"{name} () => (float[?, ?, ?, ?] {name}_y) {{ {nodes} }}"

    body = f"""
        n = Neg(a)  b = Conv(n, w)  p = MaxPool {_POOL} (b)  d = Conv {_SAME} (p, w)
        sum = ReduceSum <keepdims=0> (d)  is_less = Less(sum, step)
        y = If(is_less) <then_branch = {branch("less")}, else_branch = {branch("more")}>"""
    assert counts(compared(model_with(body), tmp_path))["ReorderInput"] == 1  # after Neg


@needs_blocks
def test_a_model_with_an_unread_node(tmp_path):
    body = f"unread = MaxPool <kernel_shape=[3, 3]> (a)  {BODIES['pool']}"
    assert not counts(compared(model_with(body), tmp_path))["ReorderInput"]


def test_a_lower_optimization_level_is_respected(tmp_path):
    level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    nodes = compared(model_with(BODIES["pool"]), tmp_path, level=level)
    assert counts(nodes) == {"Conv": 2, "IndexedMaxPool": 1}


def test_without_a_temporary_folder_the_other_optimizations_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    found = counts(compared(model_with(BODIES["norm and pool"]), tmp_path))
    assert (found["FusedMaxPool"], found["MaxPool"]) == (1, 0)


def test_int8_nodes_are_not_transposed_back(tmp_path):
    def quantized(name, source):
        return f"""{name}_q = QuantizeLinear({source}, step, zero)
            {name} = DequantizeLinear({name}_q, step, zero)"""

    body = f"""
        w_q = QuantizeLinear(w, fine, centre)  w_1 = DequantizeLinear(w_q, fine, centre)
        w_2 = DequantizeLinear(w_q, fine, centre)
        {quantized("b", "a")}  c = Conv {_SAME} (b, w_1)  {quantized("d", "c")}
        p = MaxPool {_POOL} (d)  {quantized("e", "p")}
        f = Conv {_SAME} (e, w_2)  {quantized("y", "f")}"""
    found = counts(compared(model_with(body), tmp_path))
    assert (found["QLinearConv"], found["IndexedMaxPool"], found["Transpose"]) == (2, 1, 2)
