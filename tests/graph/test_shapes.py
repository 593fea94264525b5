"""What `ShapeAnalysis` proves, and what it must not believe."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from converting import parse
from onnx_text import proto
from random_graphs import RandomGraph
from unpool.graph.shapes import ShapeAnalysis
from unpool.io import model_files
from unpool.passes.annotations import DropUnprovenShapes, SeparateAxisNames

INPUTS = "float[n,4,h,w] x, float[n,4,h,w] z"


def analysed(body, declared="", inputs=INPUTS):
    model = ir.from_proto(parse(f"g ({inputs}) => (float[?,?,?,?] y) <{declared}> {{ {body} }}"))
    return ShapeAnalysis(model), ir.convenience.create_value_mapping(model.graph)


@pytest.mark.parametrize("seed", range(0, 60, 20))
def test_what_is_proven_holds_at_run_time(seed):
    """Each size that is proven has that value, and sizes that are proven equal are equal."""
    for graph in map(RandomGraph, range(seed, seed + 20)):
        model = ir.from_proto(graph.model)
        shapes, values = ShapeAnalysis(model), [v for node in model.graph for v in node.outputs]
        graph.truth.graph.ClearField("output")
        graph.truth.graph.output.extend(onnx.ValueInfoProto(name=v.name) for v in values)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(graph.truth.SerializeToString(), options)
        for feed in graph.feeds:
            found = {}
            for value, array in zip(values, session.run(None, feed), strict=True):
                dtype, shape, content = shapes[value]
                assert dtype is None or dtype.numpy() == array.dtype
                pairs = [*zip(shape, array.shape, strict=True)] if shape is not None else []
                if content is not None and array.dtype.kind == "i":
                    pairs += zip(content.ravel(), array.ravel(), strict=True)
                for size, n in pairs:
                    assert n == (size if isinstance(size, int) else found.setdefault(size, n))


@pytest.mark.parametrize(
    ("body", "is_proven"),
    [
        ("y = Relu(z)", False),
        ("y = Add(x, z)", False),
        ("y = local.Unknown(x)", False),
        ("e = Elu(x) y = Add(e, x)", True),
        ("s = Shape(x) r = Reshape(x, groups) y = Reshape(r, s)", True),
        ("c = Concat<axis=1>(x, z) y = Conv<pads=[1,1,1,1]>(c, weights)", True),
        ("y = Relu(z) unread = Concat<axis=1>(x, z)", False),
        ("p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) y = Resize(p, , twice)", False),
        ("u = Resize(x, , twice) y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(u)", True),
    ],
)
def test_equal_shapes(body, is_proven):
    constants = "int64[3] groups = {0,2,-1}, float[4] twice = {1,1,2,2}"
    shapes, values = analysed(body, constants, f"{INPUTS}, float[4,8,3,3] weights")
    values["y"].shape = values["x"].shape
    assert shapes.same_shape(values["x"], values["y"]) == is_proven


def test_a_concat_proves_its_inputs_equal_off_its_axis():
    body = "a = Pad(x, pads) b = Pad(z, pads) y = Concat<axis=1>(a, b)"
    shapes, values = analysed(body, "int64[8] pads = {0,0,1,1,0,0,1,1}")
    assert shapes.same_shape(values["x"], values["z"])


@pytest.mark.parametrize(
    ("step", "sizes"), [("Relu(a)", [4, 4]), ("Concat<axis=3>(a, a)", [4, None])]
)
def test_a_loop_keeps_only_the_sizes_that_its_body_keeps(step, sizes):
    body = f"""b (int64 i, bool go, float[1,1,4,4] a) => (bool on, float[1,1,4,4] c)
        {{ c = {step} on = Identity(go) }}"""
    shapes, values = analysed(f"y = Loop<body={body}>(n, , x)", inputs="float[1,1,4,4] x, int64 n")
    for name in "y", "a":
        assert [n if isinstance(n, int) else None for n in shapes[values[name]].shape[2:]] == sizes


def test_a_fed_shape_may_hold_minus_one():
    body = "y = Reshape(x, s) e = Expand(z, s)"
    shapes, values = analysed(body, inputs="float[n] x, float z, int64[4] s")
    assert not shapes.same_shape(values["y"], values["e"])


def test_constants_are_seen_through_casts_and_take_no_memory_when_repeated():
    body = """h = Cast<to=10>(k) u = Unsqueeze(h, axes) wide = Expand(u, small)
        one = Constant<value_float=1.0>() y = Expand(one, huge)"""
    constants = "float[2] k = {1,2}, int64[1] axes = {1}, int64[2] small = {2,70}"
    shapes, values = analysed(body, constants + ", int64[4] huge = {9999,9999,9999,9999}")
    expected = np.float16([[1] * 70, [2] * 70])
    np.testing.assert_array_equal(shapes.constant(values["wide"]), expected, strict=True)
    assert shapes.constant(values["y"])[5, 6, 7, 8] == 1
    assert shapes.constant(values["x"]) is None


def test_unproven_shapes_are_dropped():
    declared = "float[1,4,8,8] a, float[1,4,8,8] b, float[n,4,h,w] c"
    body = "a = Relu(x) b = local.Unknown(a) c = Pad(x, pads) y = Relu(b)"
    shapes, values = analysed(
        body, declared + ", int64[8] pads = {0,0,0,0,0,0,0,1}", "float[-1,4,h,w] x"
    )
    assert DropUnprovenShapes()(shapes.model).modified
    assert values["x"].shape == ir.Shape([None, 4, "h", "w"])
    assert values["a"].shape == ir.Shape([None, 4, None, None])
    assert (values["b"].shape, values["b"].dtype) == (None, ir.DataType.FLOAT)
    assert values["c"].shape == ir.Shape(["n", 4, "h", None])
    assert not DropUnprovenShapes()(shapes.model).modified


def test_a_name_that_two_inputs_share_does_not_spread():
    model = analysed("a = Relu(x) t = Relu(z) y = Add(a, t)")[0].model
    assert SeparateAxisNames()(model).modified
    own = (node for node in model.graph if node.op_type in ("Relu", "Add"))
    declared = {v.name: v.shape for node in own for v in node.outputs if v.shape}
    assert declared.keys() == {"t", "y"}
    assert not {n.value for n in declared["t"] if n != 4} & {"n", "h", "w", None}
    assert [value.shape for value in model.graph.inputs] == [ir.Shape(["n", 4, "h", "w"])] * 2


def test_a_shared_name_that_was_copied_onwards_is_replaced():
    shapes, values = analysed("t = Relu(z) u = Relu(t) y = Add(x, u)", "float[n,4,h,w] u")
    SeparateAxisNames()(shapes.model)
    assert values["u"].shape == values["t"].shape != values["x"].shape


@pytest.mark.parametrize("dtype", ["float16", "float"])
def test_the_runtimes_own_copies_of_inputs_do_not_share_a_buffer(dtype):
    """It casts float16 inputs on the CPU, and reorders float32 ones for a convolution."""
    images = ", ".join(f"{dtype}[1, 16, h, w] x{i}" for i in range(3))
    text = f"""g ({images}) => ({dtype}[?, ?, ?, ?] y) {{
        a = Conv(x0, k) b = GlobalMaxPool(a) c = Conv(x1, k) d = GlobalMaxPool(c)
        e = Conv(x2, k) f = GlobalMaxPool(e) y = Sum(b, d, f) }}"""
    model, number = proto(text), np.dtype("e" if dtype == "float16" else "f")
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.ones((16, 16, 1, 1), number), "k")
    )
    model = model_files.load(model)
    assert DropUnprovenShapes()(model).modified and not DropUnprovenShapes()(model).modified
    assert all(value.shape == [1, 16, "h", "w"] for value in model.graph.inputs)
    session = onnxruntime.InferenceSession(model_files.to_bytes(model))
    for heights in (2, 3, 4), (4, 3, 2):
        feed = {f"x{i}": np.ones((1, 16, n, 3), number) for i, n in enumerate(heights)}
        np.testing.assert_array_equal(session.run(None, feed)[0], np.full((1, 16, 1, 1), 48))


def test_a_partial_window_gives_a_short_axis_one_output():
    pool = "ai.unpool.IndexedMaxPool<spatial_rank=1, kernel_shape=[{}], partial_window={}>"
    body = f"""y = {pool.format(7, 1)}(x)
        a = {pool.format(2, 1)}(z)  b = {pool.format(2, 1)}(z)  c = {pool.format(2, 0)}(z)"""
    text = f"g (float[1, 2, 1] x, float[1, 2, n] z) => (float[?, ?, ?] y) {{ {body} }}"
    shapes = ShapeAnalysis(model := model_files.load(proto(text)))
    y, a, b, c = (node.outputs[0] for node in model.graph)
    assert shapes[y].shape == (1, 2, 1)
    assert shapes.same_shape(a, b) and not shapes.same_shape(a, c)
