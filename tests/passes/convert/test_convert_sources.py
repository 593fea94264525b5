"""`convert` on the forms that tf2onnx, float16 tools and hand-written workarounds produce."""

import json

import numpy as np
import onnx_ir as ir
import pytest

from backends import IS_OLD_RUNTIME
from converting import (
    TARGETS,
    assert_same,
    converted,
    keeps_result,
    op_types,
    parse,
    random,
    reasons,
    run,
)
from unpool.passes.convert import CONVERSIONS, convert_model, driver
from unpool.passes.report import changed_results

X = random(2, 3, 6, 8)
CONSTANTS = """int64[1] c0 = {0}, int64[1] c1 = {1}, int64[1] c2 = {2}, int64[1] c3 = {3},
    int64[1] last = {-1}, int64[1] end = {9223372036854775807}, int64 zero = {0}, int64 one = {1},
    int64[2] zeros = {0,0}, int64[2] ones = {1,1}, int64[2] axes = {2,3}, int64[2] size = {6,8},
    int64[3] planes = {0,0,-1}, int64[2] column = {-1,1}, int64[4] samples = {-1,1,1,1},
    float[4] twice = {1,1,2,2}, float[0] none = {}"""
POOL = """p, whole = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
    same, positions = MaxPool<kernel_shape=[1,1]>(x)
    firsts = Slice(positions, zeros, ones, axes)  i = Sub(whole, firsts) """
# As tf2onnx writes `max_pool_with_argmax`, for an input that is first turned channels-last.
ARGMAX = """t = Transpose<perm=[0,2,3,1]>(x)  shape = Shape(t)  n, h, w, c = Split(shape)
    first = Transpose<perm=[0,3,1,2]>(t)
    p, whole = MaxPool<kernel_shape=[2,2], strides=[2,2]>(first)
    values = Transpose<perm=[0,2,3,1]>(p)  updates = Reshape(values, last)
    turned = Transpose<perm=[0,2,3,1]>(whole)  area = Mul(h, w)  place = Mod(turned, area)
    scaled = Mul(place, c)  channels = Constant<value_ints=[0,1,2]>()
    argmax = Add(scaled, channels)
    count = Squeeze(n, c0)  numbers = Range(zero, count, one)  sample = Reshape(numbers, samples)
    volume = Mul(area, c) """
RESIZE = 'y = Resize<coordinate_transformation_mode="{}", nearest_mode="floor">(x, none, {})'

# For each form: the passes that it needs, its nodes, and the operators that must result.
FORMS = {
    "resize": ("ConvertResize", "y = Resize(x, none, twice)", ["NearestUpsample"]),
    "scales behind casts": (
        "ConvertResize",
        "half = Cast<to=10>(twice)  scales = Cast<to=1>(half)  y = Resize(x, none, scales)",
        ["NearestUpsample"],
    ),
    "nearest-exact": (
        "ConvertNearestExact",
        """grid = Constant<value=int64[2,2,2] {1,2, 1,6, 4,2, 4,6}>()
        t = Transpose<perm=[2,3,0,1]>(x)  g = GatherND(t, grid)
        y = Transpose<perm=[2,3,0,1]>(g)""",
        ["NearestUpsample"],
    ),
    "tile": (
        "ConvertTile",
        """rows = Constant<value_ints=[1,1,1,2,1]>()  columns = Constant<value_ints=[1,1,1,1,3]>()
        k1 = Constant<value_ints=[1,1,2,1]>()  k2 = Constant<value_ints=[1,1,1,3]>()
        s1 = Shape(x)  to1 = Mul(s1, k1)  u1 = Unsqueeze(x, c3)  t1 = Tile(u1, rows)
        r = Reshape(t1, to1)  s2 = Shape(r)  to2 = Mul(s2, k2)  u2 = Unsqueeze(r, last)
        t2 = Tile(u2, columns)  y = Reshape(t2, to2)""",
        ["NearestUpsample"],
    ),
    **{
        mode: (
            "ConvertPad",
            f'pads = Constant<value_ints=[0,0,1,{n},0,0,2,0]>()  y = Pad<mode="{mode}">(x, pads)',
            [op],
        )
        for mode, n, op in [
            ("reflect", 3, "ReflectionPad"),
            ("edge", -1, "BorderPad"),
            ("wrap", 11, "BorderPad"),
        ]
    },
    "circular slices": (
        "ConvertCircularConcat",
        """top = Slice(x, last, end, c2)  t = Concat<axis=2>(top, x)
        left = Slice(t, last, end, c3)  right = Slice(t, c0, c1, c3)
        y = Concat<axis=3>(left, t, right)""",
        ["BorderPad"],
    ),
    "symmetric": (
        "ConvertSymmetricPad",
        """border = Constant<value_ints=[0,0,0,1,0,0,0,1]>()  b = Pad(x, border)
        pads = Constant<value_ints=[0,0,0,2,0,0,0,3]>()  m = Pad<mode="reflect">(b, pads)
        shape = Shape(m)  n, c, h, w = Split(shape)  all = ConstantOfShape<value=bool[1] {1}>(w)
        at = Constant<value_ints=[2,-4]>()  no = Constant<value=bool[2] {0,0}>()
        mask = ScatterElements(all, at, no)  y = Compress<axis=3>(m, mask)""",
        ["BorderPad"],
    ),
    "global": ("ConvertGlobalMaxPool", "y = GlobalMaxPool(x)", ["AdaptiveMaxPool"]),
    "pool": ("ConvertMaxPool", "y = MaxPool<kernel_shape=[2,2]>(x)", ["IndexedMaxPool"]),
    "unpool of other indices": (
        "ConvertMaxUnpool",
        """p, whole = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  i = Div(whole, c2)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)""",
        ["IndexedMaxPool", "IndexedUnpool"],
    ),
    "zeros behind casts": (
        "ConvertScatterND",
        POOL
        + """offsets = Constant<value=int64[2,3,1,1] {0,48,96,144,192,240}>()
        across = Add(i, offsets)  flat = Reshape(across, column)  shape = Shape(x)
        z = ConstantOfShape(shape)  z16 = Cast<to=10>(z)  z32 = Cast<to=1>(z16)
        data = Reshape(z32, last)  updates = Reshape(p, last)
        s = ScatterND(data, flat, updates)  y = Reshape(s, shape)""",
        ["IndexedMaxPool", "IndexedUnpool"],
    ),
    "scatter_": (
        "ConvertScatterElements",
        POOL
        + """shape = Shape(x)  z = ConstantOfShape(shape)  data = Reshape(z, planes)
        at = Reshape(i, planes)  updates = Reshape(p, planes)
        s = ScatterElements<axis=2>(data, at, updates)  y = Reshape(s, shape)""",
        ["IndexedMaxPool", "IndexedUnpool"],
    ),
    "scatter_nd, flat": (
        "ConvertTensorFlowUnpool",
        ARGMAX
        + """offsets = Mul(sample, volume)  across = Add(argmax, offsets)
        at = Reshape(across, column)  total = Mul(volume, n)  z = ConstantOfShape(total)
        s = ScatterND(z, at, updates)  y = Reshape(s, shape)""",
        ["IndexedMaxPool", "IndexedUnpool"],
    ),
    "scatter_nd, four columns": (
        "ConvertTensorFlowUnpool",
        ARGMAX
        + """grid = Shape(argmax)  b = Expand(sample, grid)  line = Mul(w, c)
        row = Div(argmax, line)  pixel = Div(argmax, c)  col = Mod(pixel, w)  f = Mod(argmax, c)
        k0 = Reshape(b, column)  k1 = Reshape(row, column)  k2 = Reshape(col, column)
        k3 = Reshape(f, column)  at = Concat<axis=1>(k0, k1, k2, k3)  z = ConstantOfShape(shape)
        y = ScatterND(z, at, updates)""",
        ["IndexedMaxPool", "IndexedUnpool"],
    ),
}
STATIC_ONLY = ("nearest-exact", "zeros behind casts")
INVALID_UNPOOLS = [
    "y = MaxUnpool(p, i, size)",
    "y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, size)",
    'y = org.pytorch.aten.ATen<operator="max_unpool2d">(p, i, size)',
]


def model_of(body, shape="2,3,6,8", opset=17, producer=""):
    opset = 19 if "wrap" in body else opset
    text = f"g (float[{shape}] x) => (float[?,?,?,?] y) <{CONSTANTS}> {{ {body} }}"
    return parse(text, opset, producer)


def ours(model):
    return [node.op_type for node in model.graph.node if node.domain == "ai.unpool"]


@pytest.mark.parametrize("target", [*TARGETS, "portable"])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_replaced_and_keeps_its_result(name, target):
    _, body, expected = FORMS[name]
    if name == "wrap" and IS_OLD_RUNTIME:
        pytest.skip("this ONNX Runtime's own result for the mode is uninitialised memory")
    for shape in ["2,3,6,8", "n,3,h,w"][: 1 if name in STATIC_ONLY else 2]:
        result, report = keeps_result(model_of(body, shape), X, target=target)
        assert not report.left and not report.changed
        assert ours(result) == (expected if target == "default" else [])
        assert not {"Compress", "MaxUnpool"} & set(op_types(result.graph))


@pytest.mark.parametrize("conversion", CONVERSIONS, ids=lambda conversion: conversion.__name__)
def test_each_pass_is_needed(conversion, monkeypatch):
    forms = [(body, ops) for name, body, ops in FORMS.values() if name == conversion.__name__]
    if conversion.__name__ == "ConvertInvalidUnpool":
        forms = [(POOL + INVALID_UNPOOLS[0], ["IndexedMaxPool", "IndexedUnpool"])]
    if not forms:
        pytest.skip("this pass is tested beside its operator")
    monkeypatch.setattr(driver, "CONVERSIONS", [c for c in CONVERSIONS if c is not conversion])
    for body, expected in forms:
        model = ir.from_proto(model_of(body))
        convert_model(model)
        assert ours(ir.to_proto(model)) != expected


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("scatter_nd, flat", "Mul(sample, volume)", "Mul(sample, area)", "offsets do not match"),
        ("scatter_nd, flat", "[0,1,2]", "[2,1,0]", "past its plane"),
        ("scatter_nd, four columns", "Mod(pixel, w)", "Mod(pixel, h)", "not in a form"),
        ("scatter_nd, four columns", "Shape(shape)", "Shape<value=float[1] {1}>(shape)", "zeros"),
        ("scatter_", "z = ConstantOfShape(shape)", "z = Neg(x)", "zeros"),
        ("scatter_", "at = Reshape(i,", "j = Div(i, c2) at = Reshape(j,", "not in a form"),
        ("symmetric", "[2,-4]", "[2,-3]", "border of a symmetric pad"),
    ],
)
def test_what_only_resembles_a_form_is_left_with_its_reason(name, old, new, reason):
    assert old in FORMS[name][1]
    (left,) = keeps_result(model_of(FORMS[name][1].replace(old, new)), X)[1].left
    assert reason in left.reason


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("tile", "Unsqueeze(x, c3)  t1 = Tile(u1, rows)", "Unsqueeze(x, c2)  t1 = Tile(u1, rows2)"),
        ("circular slices", "Slice(t, c0, c1, c3)", "Slice(t, c1, c2, c3)"),
        ("circular slices", "(left, t, right)", "(right, t, left)"),
    ],
)
def test_other_tiles_and_slices_keep_their_result(name, old, new):
    body = "rows2 = Constant<value_ints=[1,1,2,1,1]>() " + FORMS[name][1].replace(old, new)
    keeps_result(model_of(body), X)


def test_a_long_circular_slice_of_a_dynamic_axis_is_left():
    body = "right = Slice(x, c0, c3, c3)  y = Concat<axis=3>(x, right)"
    assert "shorter" in reasons(keeps_result(model_of(body, "n,3,h,w"), random(1, 3, 2, 2))[1])


@pytest.mark.parametrize("target", ["default", "portable"])
@pytest.mark.parametrize("unpool", INVALID_UNPOOLS)
def test_invalid_unpools_get_pytorchs_meaning(unpool, target):
    model = model_of(POOL + unpool, producer="pytorch")
    model.opset_import.add(domain="org.pytorch.aten", version=1)
    result, report = converted(model, target=target)
    assert_same(run(result, X), run(model_of(FORMS["scatter_"][1]), X))
    assert "no runtime can run" in report.changed[0].reason
    assert "org.pytorch.aten" not in str(result.opset_import)


def test_other_aten_nodes_of_our_families_are_reported():
    body = """t = org.pytorch.aten.ATen<operator="adaptive_max_pool2d">(x, size)
        y = org.pytorch.aten.ATen<operator="cumsum">(t, one)"""
    report = convert_model(ir.from_proto(model_of(body)))
    assert [entry.family for entry in report.left] == ["adaptive_max_pool"]


def test_a_rank_follows_from_the_weights_or_the_pads():
    for step in "Conv(r, w)", "Relu(r)":
        model = parse(f"""g (float[n] x, int64[k] s, float[2,2,3] w) => (float[?,?,?] y)
            <int64[6] pads = {{0,0,1,0,0,0}}>
            {{ r = Reshape(x, s)  c = {step}  y = Pad<mode="reflect">(c, pads) }}""")
        inputs = random(10), np.array([1, 2, 5]), random(2, 2, 3)
        assert keeps_result(model, *inputs)[1].replaced


def test_pads_may_be_arithmetic_on_a_static_shape():
    body = """shape = Shape(x)  k = Constant<value_ints=[1,1,4,5]>()  negative = Neg(shape)
        ends = Mod(negative, k)  begins = Sub(ends, ends)  pads = Concat<axis=0>(begins, ends)
        y = Pad<mode="reflect">(x, pads)"""
    assert keeps_result(model_of(body), X)[1].replaced


REPAIRS = {
    "indices within planes": (
        POOL + "y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)",
        "within a plane",
    ),
    "length": (
        "s = Constant<value_floats=[1.0,1.0,1.0,2.3]>() " + RESIZE.format("asymmetric", "s"),
        "into 115, and not 114",
    ),
    "pixels": (
        "s = Constant<value_ints=[2,3,22,50]>() " + RESIZE.format("asymmetric", "none, s"),
        "other pixels than PyTorch",
    ),
}


@pytest.mark.parametrize("name", REPAIRS)
def test_a_changed_result_is_reported_and_recorded(name):
    body, words = REPAIRS[name]
    model, x = model_of(body, "2,3,26,50", producer="pytorch"), random(2, 3, 26, 50)
    result, report = converted(model)
    assert not np.array_equal(run(result, x)[0], run(model, x)[0])
    assert words in str(report) and words in json.loads(report.to_json())["changed"][0]["reason"]
    assert changed_results(ir.from_proto(result)) == report.changed
    assert not keeps_result(model, x, keep_results=True)[1].changed


@pytest.mark.parametrize("shape", ["2,3,6,8", "2,3,h,w"])
def test_tensorflows_resize_gets_tensorflows_pixels(shape):
    """tf2onnx writes scales for a static input, and sizes for a dynamic one."""
    body = "s = Constant<value=int64[4] {2,3,13,7}>() " + RESIZE.format(
        "tf_half_pixel_for_nn", "none, s"
    )
    if "h" not in shape:
        body = f"s = Constant<value=float[4] {{1, 1, {13 / 6}, {7 / 8}}}>() "
        body += RESIZE.format("tf_half_pixel_for_nn", "s")
    result, report = converted(model_of(body, shape, 11, "tf2onnx"))
    rows, columns = (
        ((np.arange(m, dtype="f") + 0.5) * (np.float32(n) / np.float32(m))).astype(int)
        for n, m in ((6, 13), (8, 7))
    )
    assert_same(run(result, X), [X[:, :, rows][..., columns]])
    assert report.replaced and (report.changed or "h" not in shape)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kernel", "n"), [(2, 1), (3, 2), (3, 1)])
def test_an_input_smaller_than_the_window_keeps_its_result(kernel, n, target):
    body = f"y = MaxPool<kernel_shape=[{kernel},{kernel}], strides=[2,2]>(x)"
    report = keeps_result(model_of(body, "1,1,h,w"), random(1, 1, n, n), target=target)[1]
    assert bool(report.replaced) == (kernel == 2)


@pytest.mark.parametrize("target", TARGETS)
def test_an_empty_batch_is_unpooled(target):
    model = model_of(FORMS["unpool of other indices"][1], "n,3,h,w")
    keeps_result(model, random(0, 3, 4, 4), target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(2, 3, 6, 8), (1, 3, 7, 8), (0, 3, 4, 4)])
def test_a_scatter_nd_to_twice_the_pooled_size_is_replaced(shape, target):
    old = "total = Mul(volume, n)"
    new = "four = Mul(c2, c2)  pooled = Shape(updates)  total = Mul(pooled, four)"
    body = FORMS["scatter_nd, flat"][1].replace(old, new).replace("(s, shape)", "(s, samples)")
    _, report = keeps_result(model_of(body, "n,3,h,w"), random(*shape), target=target)
    assert "max_unpool" in {entry.family for entry in report.replaced} and not report.left


def test_an_axis_too_long_for_float32_positions_is_refused():
    body = "s = Constant<value_floats=[1.0,1.0,1.0,3.0]>() " + RESIZE.format("asymmetric", "s")
    result, _ = keeps_result(model := model_of(body, "1,1,1,w"), random(1, 1, 1, 2**22 // 3))
    with pytest.raises(Exception, match="must be shorter than 4194304"):
        run(result, np.zeros((1, 1, 1, 2**22 // 3 + 1), np.float32))
    assert not converted(model, keep_results=True)[1].replaced


def test_the_portable_target_keeps_what_tensorrt_takes():
    body = """a = MaxPool<kernel_shape=[2,2]>(x)  b = Resize(a, none, twice)
        y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(b)"""
    result, report = keeps_result(model_of(body), X, target="portable")
    assert (report.kept, len(report.replaced)) == (2, 1)
    assert [node.op_type for node in result.graph.node[:2]] == ["MaxPool", "Resize"]


def test_equal_reasons_are_counted():
    pads = " ".join(f'v{i + 1} = Pad<mode="reflect">(v{i}, p)' for i in range(5))
    model = parse(f"g (float[n,4] v0, int64[4] p) => (float[?,?] v5) {{ {pads} }}")
    assert str(converted(model)[1]).splitlines() == [
        "replaced 0, left 5",
        "  reflection_pad: left 5 nodes ('v1', 'v2', 'v3', ...): its pads are not constant, "
        "and both pads of an axis vary at run time, and not as halves of a total",
    ]


def test_each_pool_may_read_a_cast_of_its_own():
    body = FORMS["scatter_"][1].replace("[1,1]>(x)", "[1,1]>(half)")
    model = model_of(f"half = Cast<to=10>(x) {body}", "n,3,h,w")
    assert ours(keeps_result(model, X)[0]) == ["IndexedMaxPool", "IndexedUnpool"]


def test_the_helper_pool_goes_also_after_a_quantizer():
    body = "q = QuantizeLinear(same, scale)  unread = DequantizeLinear(q, scale)"
    model = model_of(f"scale = Constant<value_float=0.1>() {FORMS['scatter_'][1]} {body}")
    assert ours(keeps_result(model, X)[0]) == ["IndexedMaxPool", "IndexedUnpool"]
