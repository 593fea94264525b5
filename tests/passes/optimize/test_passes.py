"""Each optimisation pass makes the change it promises, only where it may, and keeps results."""

import itertools
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import unpool
from backends import CPU, CUDA, model_of
from converting import parse, random
from unpool.graph.nodes import make_node
from unpool.io import model_files
from unpool.ort.passes import rewrite_for
from unpool.passes.convert import convert_model
from unpool.passes.optimize import CompactIndices, split_concat


def run(model, feed):
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    return unpool.session(proto.SerializeToString(), [CPU], optimize=False).run(None, feed)


def optimized(text, provider=CUDA, feed=None, opset=18, **weights):
    """Convert and optimise a model whose `weights` have these shapes. Its results must stay."""
    proto = parse(text, opset)
    for name, shape in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(random(*shape) / 4, name))
    ports = proto.graph.input
    feed = feed or {
        p.name: random(*(d.dim_value for d in p.type.tensor_type.shape.dim)) for p in ports
    }
    model = model_files.load(proto)
    convert_model(model)
    rewrite_for(model, provider, {})
    onnx.checker.check_model(ir.to_proto(model))
    for actual, expected in zip(run(model, feed), run(proto, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
    return model


def counts(model):
    views = ("Constant", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
    return Counter(node.op_type for node in model.graph if node.op_type not in views)


def having(model, attribute):
    return [node for node in model.graph if attribute in node.attributes]


def kernels(model):
    return [
        tuple(node.inputs[1].const_value.shape) for node in model.graph if node.op_type == "Conv"
    ]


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
    feed = {"x": random(*model.graph.inputs[0].shape)}
    expected = run(model, feed)
    assert CompactIndices()(model).modified == compacted
    assert len(having(model, "compact")) == 2 * compacted
    np.testing.assert_equal(run(model, feed), expected)


def test_a_dynamic_default_size_is_not_taken_for_the_pools_input_size():
    assert not CompactIndices()(round_trip(size=("h", "w"))).modified


RESIZE = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'


@pytest.mark.parametrize("provider", [CPU, CUDA])
def test_an_upsample_and_its_pad_are_one_node(provider):
    text = f"""g (float[1,2,4,5] x) => (float[1,2,14,17] y)
        <float[4] s = {{1,1,3,3}}, int64[8] p = {{0,0,1,1,0,0,1,1}}>
        {{ u = {RESIZE}(x, , s) y = Pad<mode="reflect">(u, p) }}"""
    assert counts(optimized(text, provider)) == {"NearestUpsample": 1}


@pytest.mark.parametrize(
    ("factor", "handed_back"), [(2, True), (4, True), (3, False), (2.5, False)]
)
def test_only_exact_upsamples_go_back_to_the_cpu_provider(factor, handed_back):
    text = f"""g (float[1,16,4,6] x) => (float[1,16,?,?] y) <float[4] s = {{1,1,2,{factor}}}>
        {{ c = Conv(x, w) y = {RESIZE}(c, , s) }}"""
    assert counts(optimized(text, CPU, w=(16, 16, 1, 1)))["Resize"] == handed_back


@pytest.mark.parametrize(
    "middle",
    [
        *(f"m = {op}(c)" for op in ("Relu", "LeakyRelu", "Elu<alpha=0.5>", "Tanh", "Sigmoid")),
        "m = PRelu(c, k)",
        "l = Constant<value_float=0.0>() h = Constant<value_float=0.25>() m = Clip(c, l, h)",
        "p = Constant<value_ints=[0,0,0,0,0,0,0,0]>() a = Pad(c, p) i = Identity(a) m = Relu(i)",
        "s = Sigmoid(c) m = Mul(s, c)",
        *("m = HardSigmoid(c)", "m = HardSwish(c)", "s = HardSigmoid<alpha=0.3>(c) m = Mul(c, s)"),
        "m = Gelu(c)",
        *(
            "r = Constant<value_float=1.4142135>() o = Constant<value_float=1.0>()"
            f" h = Constant<value_float=0.5>() d = Div(c, r) e = Erf(d) a = Add(e, o) {products}"
            for products in ("p = Mul(c, a) m = Mul(p, h)", "p = Mul(h, a) m = Mul(c, p)")
        ),
        "a = Mul(k, c) d = Sub(a, k) e = Div(d, k) m = Relu(e)",
        "v = Constant<value_floats=[1.,2.,3.,4.,5.,6.,7.,8.]>()"
        " m = BatchNormalization(c, b, b, b, v)",
        "a = Relu(c) d = Mul(a, k) m = Elu(d)",
    ],
)
def test_the_work_between_two_convolutions_is_one_pass(middle):
    text = f"""g (float[2,8,5,6] x) => (float[2,8,5,6] y)
        {{ c = Conv(x, w, b) {middle} y = Conv(m, w) }}"""
    model = optimized(text, opset=20, w=(8, 8, 1, 1), b=(8,), k=(8, 1, 1))
    assert counts(model) == {"Conv": 2, "FusedRemap": 1}
    assert [node.attributes["inner_axes"].value for node in having(model, "channels")] == [1]


@pytest.mark.parametrize("constant", [(6,), (5, 1), (2, 1, 1, 1), (8, 5, 6)])
def test_a_constant_that_varies_along_another_axis_is_no_stage(constant):
    text = "g (float[2,8,5,6] x) => (float[2,8,5,6] y) { c = Conv(x, w) y = Mul(c, k) }"
    assert counts(optimized(text, w=(8, 8, 1, 1), k=constant))["Mul"] == 1


def test_a_sum_that_may_broadcast_is_no_residual():
    text = """g (float[1,8,h,4] x, float[1,8,h,4] z) => (float[1,8,h,4] y)
        { c = Conv(x, w) y = Add(c, z) }"""
    feed = {"x": random(1, 8, 3, 4), "z": random(1, 8, 1, 4)}
    assert counts(optimized(text, feed=feed, w=(8, 8, 1, 1)))["Add"] == 1


GROUPED = """g3 = Constant<value_ints=[0,2,-1]>() r = Reshape(c, g3)
    n = InstanceNormalization(r, two, two) s = Shape(c) back = Reshape(n, s) m = Mul(back, k)"""


@pytest.mark.parametrize("provider", [CPU, CUDA])
@pytest.mark.parametrize("before", ["c = Conv(x, w, b)", "a = Conv(x, w, b) c = Relu(a)"])
@pytest.mark.parametrize(
    "norm",
    [
        "m = InstanceNormalization(c, b, b)",
        "m = GroupNormalization<num_groups=4>(c, b, b)",
        GROUPED,
    ],
)
def test_a_norm_is_one_pass_and_after_an_activation_its_statistics(norm, before, provider):
    text = f"""g (float[n,8,h,6] x) => (float[n,8,h,6] y)
        {{ {before} {norm} p = PRelu(m, k) y = Conv(p, w) }}"""
    feed = {"x": random(2, 8, 5, 6)}
    found = counts(
        optimized(text, provider, feed, 21, w=(8, 8, 1, 1), b=(8,), k=(8, 1, 1), two=(2,))
    )
    assert (found["FusedRemap"], found["PRelu"]) == (1, 0)
    assert found["NormCoefficients"] == ("Relu" in before and provider == CUDA)


PAD = "p = Constant<value_ints=[0,0,1,1,0,0,1,1]>()"


@pytest.mark.parametrize(
    ("second", "attribute"),
    [
        (f'{PAD} m = Pad<mode="reflect">(a, p)', "residual_pads"),
        (f'{PAD} t = Tanh(a) m = Pad<mode="reflect">(t, p)', "return_intermediate"),
        (f'{PAD} t = InstanceNormalization(a, b, b) m = Pad<mode="reflect">(t, p)', "groups"),
    ],
)
def test_a_tensor_that_must_be_stored_is_written_by_the_pass_that_reads_it(second, attribute):
    text = f"""g (float[2,8,5,6] x) => (float[2,8,5,6] y) {{ c = Conv(x, w, b) a = Relu(c)
        {second} d = Conv(m, v, b) y = Add(d, a) }}"""
    model = optimized(text, w=(8, 8, 1, 1), v=(8, 8, 3, 3), b=(8,))
    assert len(having(model, attribute)) == 1
    assert counts(model)["FusedRemap"] == 2


def test_a_skip_connection_is_not_stored():
    text = f"""g (float[2,8,4,6] x) => (float[2,8,4,6] y) <float[4] s = {{1,1,2,2}}> {{
        c = Conv(x, w, b) a = Relu(c) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
        d = Conv(p, w, b) e = Elu(d) u = {RESIZE}(e, , s) m = Concat<axis=1>(a, u)
        y = Conv(m, v) }}"""
    model = optimized(text, w=(8, 8, 1, 1), v=(8, 16, 1, 1), b=(8,))
    assert counts(model) == {"Conv": 3, "FusedMaxPool": 1, "FusedRemap": 1}


@pytest.mark.parametrize("height", ["5", "h"])
@pytest.mark.parametrize(
    "mode", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize(
    "request_",
    [
        "k = Constant<value_floats=[1.,1.,2.,2.5]>() u = {}(a, , k)",
        "k = Constant<value_floats=[1.,1.,0.25,1.]>() u = {}(a, , k)",
        "k = Constant<value_ints=[2,8,1,13]>() u = {}(a, , , k)",
        "s = Shape(c) t = Constant<value_ints=[0,0,4,-2]>() k = Add(s, t) u = {}(a, , , k)",
    ],
)
def test_a_linear_resize_takes_the_stages_around_it(request_, mode, height):
    resize = request_.format(f'Resize<mode="linear", coordinate_transformation_mode="{mode}">')
    text = f"""g (float[2,8,{height},6] x) => (float[2,8,?,?] y)
        {{ c = Conv(x, w, b) a = Elu(c) {resize} m = Tanh(u) y = Conv(m, w) }}"""
    found = counts(optimized(text, feed={"x": random(2, 8, 5, 6)}, w=(8, 8, 1, 1), b=(8,)))
    assert (found["FusedRemap"], found["Resize"], found["Tanh"]) == (1, 0, 0)


@pytest.mark.parametrize(
    ("attributes", "scales"),
    [
        ('mode="cubic"', "1,1,2,2"),
        ('mode="linear", antialias=1', "1,1,0.5,0.5"),
        ('mode="linear", coordinate_transformation_mode="half_pixel_symmetric"', "1,1,2.5,2.5"),
        ('mode="linear"', "1,1,1.125,1.125"),
    ],
)
def test_other_resizes_stay(attributes, scales):
    text = f"""g (float[2,8,4,6] x) => (float[2,8,?,?] y) <float[4] s = {{{scales}}}>
        {{ c = Conv(x, w) y = Resize<{attributes}>(c, , s) }}"""
    assert counts(optimized(text, w=(8, 8, 1, 1)))["Resize"] == 1


@pytest.mark.parametrize(("parts", "passes"), [(1, 1), (3, 1), (8, 1), (9, 2), (16, 3)])
def test_a_concatenation_takes_the_stage_of_each_part(parts, passes):
    names = [f"p{i}" for i in range(parts)]
    each = [
        f"{n}c = Conv(x, w, b) {n} = LeakyRelu<alpha=0.{i}1>({n}c)" for i, n in enumerate(names)
    ]
    text = f"""g (float[2,8,4,6] x) => (float[2,8,4,6] y) {{ {" ".join(each)}
        j = Concat<axis=1>({", ".join(names)}) m = Tanh(j) y = Conv(m, v) }}"""
    model = optimized(text, w=(8, 8, 1, 1), v=(8, 8 * parts, 1, 1), b=(8,))
    assert counts(model) == {"Conv": parts + 1, "FusedRemap": passes}


@pytest.mark.parametrize(
    "halves",
    [
        "p, q = Split<axis=1, num_outputs=2>(a)",
        "z = Constant<value_ints=[0]>() i = Constant<value_ints=[1]>()"
        " m = Constant<value_ints=[-8]>() e = Constant<value_ints=[99]>()"
        " p = Slice(a, z, m, i) q = Slice(a, m, e, i, i)",
    ],
)
def test_a_run_of_channels_is_read_in_place(halves):
    text = f"""g (float[2,16,h,6] x) => (float[2,16,h,6] y) {{ c = Conv(x, w, b) a = PRelu(c, k)
        {halves} d = Conv(q, v) s = Add(d, q) j = Concat<axis=1>(p, q, s) y = Conv(j, u) }}"""
    weights = {"w": (16, 16, 1, 1), "v": (8, 8, 1, 1), "u": (16, 24, 1, 1)}
    model = optimized(text, feed={"x": random(2, 16, 5, 6)}, b=(16,), k=(16, 1, 1), **weights)
    assert counts(model) == {"Conv": 3, "FusedRemap": 3}


@pytest.mark.parametrize("parts", ["u, c, c", "u, q"])
def test_an_unpool_goes_with_any_concatenation(parts):
    text = f"""g (float[1,8,4,6] x) => (float[1,?,4,6] y) {{ c = Conv(x, w)
        p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        u = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)
        o, q = Split<axis=1, num_outputs=2>(c) y = Concat<axis=1>({parts}) }}"""
    assert "Concat" not in counts(optimized(text, w=(8, 8, 1, 1)))


@pytest.mark.parametrize(("channels", "stays"), [(2, False), (5, True)])
def test_many_odd_channels_are_concatenated_by_the_provider(channels, stays):
    text = """g (float[2,8,4,6] x) => (float[2,?,4,6] y)
        { c = Conv(x, w) y = Concat<axis=1>(c, c, c) }"""
    assert counts(optimized(text, w=(channels, 8, 1, 1)))["Concat"] == stays


def test_a_stage_after_a_concatenation_goes_to_the_parts_that_have_none():
    text = f"""g (float[2,8,4,6] x) => (float[2,8,4,6] y) <float[4] s = {{1,1,2,2}}> {{
        c = Conv(x, w, b) d = Conv<strides=[2,2]>(x, w) u = {RESIZE}(d, , s)
        j = Concat<axis=1>(c, u, x) a = Mul(j, k) m = PRelu(a, k) y = Conv(m, v) }}"""
    model = optimized(text, w=(8, 8, 1, 1), v=(8, 24, 1, 1), b=(8,), k=(24, 1, 1))
    assert having(model, "skip_first") and not having(model, "post_activation")


@pytest.mark.parametrize(
    ("mean", "replaced"),
    [
        ("m = GlobalAveragePool(c)", True),
        ("a = Constant<value_ints=[-1,2]>() m = ReduceMean(c, a)", True),
        (
            "a = Constant<value_ints=[2,3]>() r = ReduceMean<keepdims=0>(c, a) m = Unsqueeze(r, a)",
            True,
        ),
        ("a = Constant<value_ints=[1,2]>() m = ReduceMean(c, a)", False),
        ("m = ReduceMean(c)", False),
    ],
)
def test_the_mean_of_each_plane_is_found_channels_last(mean, replaced):
    text = f"""g (float[2,8,h,6] x) => (float[2,8,h,6] y)
        {{ c = Conv(x, w, b) {mean} s = Sigmoid(m) y = Mul(c, s) }}"""
    model = optimized(text, feed={"x": random(2, 8, 5, 6)}, w=(8, 8, 1, 1), b=(8,))
    means = [node for node in model.graph if node.op_type == "ChannelMeans"]
    assert [node.attributes["inner_axes"].value for node in means] == [1] * replaced


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ("a = Identity(c)", "y = Conv(s, w)", 1),
        ("a = Elu(c)", "y = Conv(s, w)", 1),
        ("a = Elu(c)", "t = Add(s, d) r = Relu(t) y = Conv(r, w)", 1),
        ("t = Add(c, d) a = Relu(t)", "y = Conv(s, w)", 2),
        ("a = Relu(c)", "n = InstanceNormalization(s, b, b) y = Conv(n, w)", 1),
    ],
)
@pytest.mark.parametrize("product", ["Mul(a, k)", "Mul(k, a)"])
def test_squeeze_and_excite_rides_in_the_pass_after_it(before, after, passes, product):
    text = f"""g (float[n,8,h,6] x) => (float[n,8,h,6] y) {{
        d = Conv(x, w) c = Conv(d, w, b) {before} m = GlobalAveragePool(a)
        e = Conv(m, w, b) k = Sigmoid(e) s = {product} {after} }}"""
    left = counts(optimized(text, feed={"x": random(3, 8, 5, 6)}, w=(8, 8, 1, 1), b=(8,)))
    assert (left["GateCoefficients"], left["FusedRemap"], left["Mul"]) == (1, passes, 0)


@pytest.mark.parametrize("gate", ["1,8,1,1", "2,1,1,1", "2,8,1,6", "2,8,h,1"])
def test_a_factor_that_is_not_one_for_each_plane_is_no_gate(gate):
    text = f"""g (float[2,8,5,6] x, float[{gate}] k) => (float[2,8,5,6] y)
        {{ c = Conv(x, w) s = Mul(c, k) y = Conv(s, w) }}"""
    feed = {"x": random(2, 8, 5, 6), "k": random(*map(int, gate.replace("h", "1").split(",")))}
    assert counts(optimized(text, feed=feed, w=(8, 8, 1, 1)))["Mul"] == 1


@pytest.mark.parametrize(
    ("size", "attributes", "replaced"),
    [
        ("64,68", "dilations=[4,4], pads=[4,4,4,4]", True),
        ("64,51", "dilations=[4,3], pads=[4,0,8,3]", True),
        ("17,32", "dilations=[1,2]", True),
        ("32,32", "dilations=[2,2]", False),
        ("65,64", "dilations=[4,4]", False),
        ("32,32", "dilations=[4,4]", False),
        ("64,64", "dilations=[4,4], pads=[1,1,1,1]", False),
        ("64,64", "dilations=[4,4], strides=[2,2]", False),
        ("h,64", "dilations=[4,4]", False),
    ],
)
def test_a_depthwise_convolution_loses_its_dilation(size, attributes, replaced):
    text = f"""g (float[n,8,{size}] x) => (float[n,8,?,?] y) {{
        c = Conv(x, w) d = Conv<group=8, {attributes}>(c, k, b) r = Relu(d) y = Conv(r, w) }}"""
    feed = {"x": random(2, 8, *map(int, size.replace("h", "64").split(",")))}
    model = optimized(text, feed=feed, w=(8, 8, 1, 1), k=(8, 1, 3, 3), b=(8,))
    groups = max(node.attributes.get_int("group", 1) for node in model.graph)
    assert (groups > 8) == replaced


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_a_pixel_shuffle_is_a_move(mode):
    text = f"""g (float[2,8,h,6] x) => (float[2,6,?,12] y)
        {{ c = Conv(x, w) d = DepthToSpace<blocksize=2, mode="{mode}">(c) y = Relu(d) }}"""
    model = optimized(text, feed={"x": random(2, 8, 5, 6)}, w=(24, 8, 1, 1))
    assert counts(model) == {"Conv": 1, "FusedRemap": 1}
    assert not model.graph.initializers or mode == "DCR"


def test_a_value_that_a_subgraph_or_the_caller_reads_is_stored():
    text = """g (float[2,8,4,6] x) => (float[2,8,4,6] a, float[2,8,4,6] y) <bool t = {1}> {
        c = Conv(x, w, b) a = Relu(c) e = Tanh(a)
        y = If(t) <then_branch = one () => (float[2,8,4,6] p) { p = Neg(e) },
                   else_branch = two () => (float[2,8,4,6] q) { q = Neg(c) }> }"""
    assert not counts(optimized(text, w=(8, 8, 1, 1), b=(8,))).keys() & {"Relu", "Tanh"}


@pytest.mark.parametrize(
    ("mode", "pad", "own_pad", "kernel", "factor", "new_kernel"),
    [
        ("reflect", 1, 0, 3, 2, 2),
        ("edge", 2, 0, 5, 2, 3),
        ("wrap", 1, 0, 3, 4, 2),
        ("reflect", 0, 1, 3, 2, 2),
        ("reflect", 0, 0, 4, 2, 3),
        ("reflect", 2, 0, 5, 2, 5),  # This reflection reaches a second input pixel.
        ("reflect", 1, 1, 5, 2, 5),
    ],
)
def test_an_upsample_is_folded_into_its_convolution(mode, pad, own_pad, kernel, factor, new_kernel):
    text = f"""g (float[2,8,h,5] x) => (float[2,8,?,?] y)
        <float[4] s = {{1,1,{factor},{factor}}}, int64[8] p = {{0,0,{pad},{pad},0,0,{pad},{pad}}}>
        {{ u = {RESIZE}(x, , s) m = Pad<mode="{mode}">(u, p)
           y = Conv<pads={[own_pad] * 4}>(m, w, b) }}"""
    model = optimized(
        text, feed={"x": random(2, 8, 3, 5)}, opset=19, w=(8, 8, kernel, kernel), b=(8,)
    )
    assert kernels(model)[0][2] == new_kernel


@pytest.mark.parametrize(
    ("kernel", "stride", "pad", "extra"),
    [c for c in itertools.product((1, 2, 3, 4, 7), (2, 3), (0, 1), (0, 1)) if c[2] < c[0]],
)
def test_a_transposed_convolution_becomes_a_plain_one(kernel, stride, pad, extra):
    text = f"""g (float[2,3,4,5] x) => (float[2,5,?,?] y) {{ y = ConvTranspose
        <strides=[{stride},2], pads=[{pad},0,0,{pad}], output_padding=[{extra},0]>(x, w, b) }}"""
    assert counts(optimized(text, w=(3, 5, kernel, 3), b=(5,)))["ConvTranspose"] == 0


@pytest.mark.parametrize(
    ("size", "weights", "attributes", "new_weights"),
    [
        ((370, 371), (3, 8, 3, 3), "pads=[1,0,1,2]", (64, 8, 6, 6)),  # 4x4 pixels, cut to size
        ((128, 258), (16, 16, 3, 3), "pads=[0,0,0,0]", (32, 32, 3, 2)),  # two pixels as one
        ((256, 512), (13, 3, 3, 3), "pads=[1,1,1,1], strides=[2,2]", (64, 32, 3, 2)),
        ((128, 256), (4, 16, 1, 1), "pads=[0,0,0,0]", (16, 64, 1, 1)),
        ((128, 256), (16, 8, 3, 3), "pads=[2,2,2,2], dilations=[2,2]", (16, 8, 3, 3)),
        ((9, 9), (64, 3, 7, 7), "pads=[3,3,3,3]", (64, 4, 7, 7)),
    ],
)
def test_thin_convolutions_are_widened(size, weights, attributes, new_weights):
    text = f"""g (float[1,{weights[1]},{size[0]},{size[1]}] x) => (float[1,?,?,?] y)
        {{ y = Conv<{attributes}>(x, w, b) }}"""
    assert kernels(optimized(text, w=weights, b=weights[:1])) == [new_weights]


@pytest.mark.parametrize("size", [(5, 6), (8, 7), (3, 3)])
def test_a_widened_convolution_is_cut_to_a_dynamic_size(size):
    text = "g (float[1,8,h,w] x) => (float[1,3,?,?] y) { y = Conv<strides=[1,2]>(x, k) }"
    model = optimized(text, feed={"x": random(1, 8, *size)}, k=(3, 8, 3, 3))
    assert kernels(model) == [(16, 8, 4, 5)]


def test_weights_that_a_caller_may_override_stay():
    text = """g (float[1,3,5,5] x, float[5,3,3,3] w, float[5] b) => (float[1,5,3,3] y)
        { y = Conv(x, w, b) }"""
    feed = {"x": random(1, 3, 5, 5), "w": random(5, 3, 3, 3), "b": random(5)}
    assert counts(optimized(text, feed=feed, w=(5, 3, 3, 3), b=(5,))) == {"Conv": 1}


def test_the_layout_changes_within_our_passes_and_1d_convolutions_become_2d():
    text = """g (float[2,8,20] x) => (float[2,8,20] y) <int64[6] p = {0,0,1,0,0,1}>
        { m = Pad<mode="reflect">(x, p) c = Conv(m, w, b) y = Tanh(c) }"""
    model = optimized(text, w=(8, 8, 3), b=(8,))
    assert [node.attributes["inner_axes"].value for node in having(model, "transpose")] == [0, 1]
    assert kernels(model) == [(8, 8, 1, 3)]


@pytest.mark.parametrize("order", ["u, skip", "skip, u"])
@pytest.mark.parametrize("pays", [True, False])
def test_an_upsampled_half_of_a_concatenation_is_convolved_apart(order, pays, monkeypatch):
    monkeypatch.setattr(split_concat, "_LEAST_SAVED_PRODUCTS", 1 if pays else 1e9)
    text = f"""g (float[2,16,5,6] x, float[2,8,10,12] skip) => (float[2,64,10,12] y) {{
        scales = Constant<value=float[4]{{1,1,2,2}}>()
        u = Resize<mode="nearest", nearest_mode="floor",
            coordinate_transformation_mode="asymmetric">(x, , scales)
        both = Concat<axis=1>({order})  c = Conv<pads=[1,1,1,1]>(both, w, b)  y = Relu(c) }}"""
    model = optimized(text, w=(64, 24, 3, 3), b=(64,))
    shapes = sorted(tuple(node.inputs[1].shape) for node in model.graph if node.op_type == "Conv")
    assert shapes == ([(64, 8, 3, 3), (256, 16, 2, 2)] if pays else [(64, 24, 3, 3)])


@pytest.mark.parametrize(
    ("mode", "pad", "own_pad", "kernel", "new_weights"),
    [
        ("reflect", 3, 0, 7, (256, 32, 7, 2)),
        ("edge", 4, 0, 9, (256, 32, 9, 2)),
        ("reflect", 0, 1, 3, (256, 32, 3, 3)),
        ("constant", 3, 0, 7, (64, 8, 7, 4)),
    ],
)
def test_a_large_picture_is_taken_eight_pixels_at_a_time(mode, pad, own_pad, kernel, new_weights):
    text = f"""g (float[1,3,256,256] x) => (float[1,32,256,256] y)
        <int64[8] p = {{0,0,{pad},{pad},0,0,{pad},{pad}}}>
        {{ m = Pad<mode="{mode}">(x, p) y = Conv<pads={[own_pad] * 4}>(m, w, b) }}"""
    assert kernels(optimized(text, w=(32, 3, kernel, kernel), b=(32,))) == [new_weights]


def test_a_float16_pool_that_is_compared_runs_in_float32_on_the_cpu():
    text = """g (float16[1,2,6,7] x) => (bool[1,2,6,7] y) { heat = Sigmoid(x)
        top = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(heat)  y = Equal(top, heat) }"""
    model = model_files.load(parse(text))
    convert_model(model)
    rewrite_for(model, CPU, {})
    (pool,) = [node for node in model.graph if node.op_type == "IndexedMaxPool"]
    assert pool.inputs[0].producer().attributes["to"].value == ir.DataType.FLOAT
    feed = {"x": random(1, 2, 6, 7).astype(np.float16)}
    np.testing.assert_array_equal(run(model, feed)[0], run(parse(text), feed)[0])
