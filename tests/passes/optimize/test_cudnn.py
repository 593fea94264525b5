"""A CUDA session's convolutions become our own nodes, and take over the passes after them."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import unpool
from backends import CPU, CUDA
from converting import parse, random
from unpool.graph.nodes import UnpoolNode
from unpool.io import model_files
from unpool.ort.convolutions import use_cudnn
from unpool.passes.convert import convert_model
from without_cudnn import rewrite_as_a_cuda_session, spell_out_convolutions

WEIGHTS = {
    "w": random(64, 64, 3, 3) / 24,
    "w1": random(64, 64, 3) / 14,
    "thin": random(8, 64, 3, 3) / 24,
    "narrow": random(5, 64, 1, 1) / 8,
    "wide": random(64, 5, 3, 3) / 7,
    "few": random(64, 1, 1, 1),
    "back": random(64, 8, 1, 1) / 3,
    "depthwise": random(64, 1, 3, 3) / 3,
    "cube": random(64, 64, 3, 3, 3) / 42,
    "head": random(3, 64, 3, 3) / 24,
    "head3": random(3, 64, 3, 3, 3) / 42,
    "twice": np.float32([1, 1, 2, 2]),
    "twice3": np.float32([1, 1, 2, 2, 2]),
    "around": np.array([0, 0, 1, 1] * 2),
    "around3": np.array([0, 0, 1, 1, 1] * 2),
    **{f"dense{n}": random(32, n, 3, 3) / 30 for n in (64, 96, 128, 160)},
    "b": random(64),
    "scale": random(64, 1, 1),
    "gentle": np.tanh(random(64, 1, 1)),
    "steep": random(64, 1, 1) * 3,
    "pads": np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    "pads1": np.array([0, 0, 3, 0, 0, 3]),
}
CONV = "Conv<pads=[1,1,1,1]>"
FIRST = f"c = {CONV}(x, w, b)"
LAST = f"y = {CONV}(r, w)"
# The nodes; what the first convolution takes over; and how many passes are left.
MODELS = {
    "bias and ReLU": (f"{FIRST} r = Relu(c) {LAST}", "bias activation", 0),
    "a scale": (f"{FIRST} s = Mul(c, scale) r = Relu(s) {LAST}", "bias activation", 0),
    "a later residual": (
        f"{FIRST} d = {CONV}(x, w) s = Add(c, d) r = Relu(s) {LAST}",
        "bias residual activation",
        0,
    ),
    "a sum in the other order": (
        f"d = Max(x, x) c = {CONV}(d, w, b) s = Add(d, c) r = Relu(s) {LAST}",
        "bias residual activation",
        1,
    ),
    "a pad": (
        f'{FIRST} a = Relu(c) r = Pad<mode="reflect">(a, pads) {LAST}',
        "bias activation pads",
        0,
    ),
    "PReLU": (f"{FIRST} r = PRelu(c, gentle) {LAST}", "coefficients activation", 0),
    "PReLU with slopes over 1": (f"{FIRST} r = PRelu(c, steep) {LAST}", "", 1),
    "two stages": (
        f"{FIRST} a = PRelu(c, gentle) s = Add(a, x) r = Relu(s) {LAST}",
        "coefficients post_coefficients residual activation",
        1,
    ),
    "channels that fill a vector": (
        f"c = Conv(x, narrow) r = Relu(c) y = {CONV}(r, wide)",
        "bias activation",
        0,
    ),
    "ELU": (f"{FIRST} r = Elu(c) {LAST}", "coefficients activation", 0),
    "ELU with another alpha": (f"{FIRST} r = Elu<alpha=0.5>(c) {LAST}", "", 1),
    "groups": (
        f"c = Conv<group=64>(x, depthwise, b) r = Relu(c) {LAST}",
        "bias activation",
        0,
    ),
    "a result that is used twice": (
        f"{FIRST} r = Elu(c) d = {CONV}(r, w) e = {CONV}(c, w) y = Max(d, e)",
        "bias",
        1,
    ),
    "a sum that is normalised and used again": (
        f"{FIRST} d = {CONV}(x, w) s = Add(c, d) r = InstanceNormalization(s, b, b)"
        f" e = {CONV}(r, w) y = Max(e, s)",
        "bias residual",
        1,
    ),
    "a norm": (f"{FIRST} n = InstanceNormalization(c, b, b) r = Relu(n) {LAST}", "", 1),
    "blocks of pixels": (
        f"c = {CONV}(x, thin) r = Relu(c) y = Conv(r, back)",
        "bias activation",
        0,
    ),
    "1D with a pad": (
        'c = Conv(x, w1, b) a = LeakyRelu(c) r = Pad<mode="edge">(a, pads1) y = Conv(r, w1)',
        "coefficients activation pads",
        1,
    ),
}


def stock(nodes, shape):
    sizes = ",".join(map(str, shape))
    model = parse(f"g (float[{sizes}] x) => (float[{','.join('?' * len(shape))}] y) {{ {nodes} }}")
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items() if name in used
    )
    return model


def example(name):
    shape = (2, 64, 30) if "1D" in name else (2, 64, 128, 128)
    return stock(MODELS[name][0], shape), {"x": random(*shape)}


def rewritten(proto):
    convert_model(model := model_files.load(proto))
    return rewrite_as_a_cuda_session(model, prefer_nhwc=1)


def convolutions(model):
    return [view for node in model.graph if (view := UnpoolNode.match(node, "Convolution"))]


def assert_keeps_result(session, proto, feed, tolerance):
    expected = onnxruntime.InferenceSession(proto.SerializeToString(), providers=[CPU])
    np.testing.assert_allclose(
        session.run(None, feed)[0], expected.run(None, feed)[0], rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_convolution_takes_what_it_can_of_the_pass_after_it(name):
    (proto, feed), (_, operands, passes) = example(name), MODELS[name]
    model = rewritten(proto)
    left = Counter(node.op_type for node in model.graph)
    assert (left["Conv"], left["FusedRemap"]) == (0, passes)
    taken = [
        {*view.inputs, *(k for k in ("activation", "pads") if view.attributes.get(k))}
        for view in convolutions(model)
    ]
    assert max(taken, key=len) == {"x", "weights", *operands.split()}
    onnx.checker.check_model(ir.to_proto(model))
    session = unpool.session(spell_out_convolutions(model), [CPU], optimize=False)
    assert_keeps_result(session, proto, feed, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("tf32", [0, 1])
def test_the_result_stays_on_a_gpu(name, tf32):
    proto, feed = example(name)
    session = unpool.session(proto, [(CUDA, {"use_tf32": tf32})])
    assert_keeps_result(session, proto, feed, 3e-2 if tf32 else 1e-4)
    assert session._request.calls_cudnn


def decoder_end(activation, mode, rank=2):
    """An upsample and a convolution, and then a thin last one."""
    end, w = ("", "w") if rank == 2 else ("3", "cube")
    return f"""u = Resize<mode="nearest", coordinate_transformation_mode="asymmetric",
            nearest_mode="floor">(x, , twice{end})
        p = Pad<mode="reflect">(u, around{end}) c = Conv(p, {w}, b) a = {activation}(c)
        q = Pad<mode="{mode}">(a, around{end}) y = Conv(q, head{end})"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("activation", "mode", "shape"),
    [
        ("Relu", "reflect", (2, 64, 96, 104)),
        ("Elu", "edge", (2, 64, 95, 97)),
        ("Tanh", "wrap", (2, 64, 96, 96)),
        ("Relu", "reflect", (1, 64, 3, 56, 58)),
    ],
)
def test_a_thin_last_layer_reads_the_phases_before_it(activation, mode, shape, device):
    proto = stock(decoder_end(activation, mode, len(shape) - 2), shape)
    model = rewritten(proto)
    assert "phase_pads" in convolutions(model)[0].attributes
    assert sum("resample" in node.attributes for node in model.graph) == 1  # the last layer's own
    if device == "cuda":
        session = unpool.session(proto, [(CUDA, {"use_tf32": 0})])
    else:
        session = unpool.session(spell_out_convolutions(model), [CPU], optimize=False)
    assert_keeps_result(session, proto, {"x": random(*shape)}, 1e-4)
    assert device == "cpu" or session._request.calls_cudnn


DENSE_BLOCK = f"""a = {CONV}(x, w)
    b1 = {CONV}(a, dense64) r1 = LeakyRelu(b1) c1 = Concat<axis=1>(a, r1)
    b2 = {CONV}(c1, dense96) r2 = LeakyRelu(b2) c2 = Concat<axis=1>(a, r1, r2)
    b3 = {CONV}(c2, dense128) r3 = Relu(b3) c3 = Concat<axis=1>(a, r1, r2, r3)
    z = {CONV}(c3, dense160)"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("end", "width", "writes"),
    [
        ("y = Relu(z)", 64, 2),
        ("y = Relu(z)", "n", 0),
        (f"o = Concat<axis=1>(a, r1, z) p = {CONV}(o, dense128) y = Add(p, z)", 64, 2),
        ("o = ReduceMax<keepdims=0>(c1) y = Add(z, o)", 64, 0),
    ],
    ids=["static", "dynamic", "a branch", "another reader"],
)
def test_a_dense_block_grows_in_place(end, width, writes, device):
    proto = stock(f"{DENSE_BLOCK} {end}", (2, 64, 48, width))
    model = rewritten(proto)
    assert sum(node.op_type == "WriteChannels" for node in model.graph) == writes
    if device == "cuda":
        session = unpool.session(proto, [CUDA])
    else:
        session = unpool.session(spell_out_convolutions(model), [CPU], optimize=False)
    for scale in 1, -1, 1:
        feed = {"x": random(2, 64, 48, 64) * scale}
        assert_keeps_result(session, proto, feed, 3e-2 if device == "cuda" else 1e-4)


def test_a_scale_that_would_overflow_the_weights_is_not_folded():
    proto = parse("""g (float16[1,64,8,8] x) => (float16[1,64,8,8] y) {
        c = Conv(x, w) s = Mul(c, scale) r = Relu(s) y = Conv(r, w) }""")
    for name, array in ("w", np.full((64, 64, 1, 1), 300)), ("scale", np.full((64, 1, 1), 300)):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float16(array), name))
    assert "coefficients" in convolutions(rewritten(proto))[0].inputs


@pytest.mark.parametrize(("size", "expected"), [(16, [16, 16]), ("n", None)])
def test_only_a_static_size_is_worth_compiling_for(size, expected):
    model = rewritten(stock(MODELS["ELU"][0], (1, 64, size, 16)))
    assert convolutions(model)[0].attributes.get("expected_size") == expected


@pytest.mark.parametrize(
    ("provider_options", "settings", "expected"),
    [
        ({}, {}, {"tf32": 1, "timed": 1}),
        ({"use_tf32": "0"}, {}, {"tf32": 0, "timed": 1}),
        ({"cudnn_conv_algo_search": "HEURISTIC"}, {}, {"tf32": 1, "timed": 0}),
        ({}, {"use_deterministic_compute": True}, {"tf32": 1, "timed": 0}),
        ({"prefer_nhwc": 0}, {}, None),
        ({}, {"optimized_model_filepath": "saved.onnx"}, None),
    ],
)
def test_the_sessions_options_are_followed(provider_options, settings, expected):
    options = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    model = model_files.load(stock(f"y = {CONV}(x, w)", (1, 64, 8, 8)))
    assert use_cudnn(model, {"prefer_nhwc": 1} | provider_options, options) == bool(expected)
    for view in convolutions(model):
        assert view.attributes.items() >= expected.items()


@pytest.mark.parametrize("node", ['Conv<auto_pad="SAME_UPPER">(x, w)', "Conv<group=64>(x, few)"])
def test_automatic_pads_and_few_weights_stay_with_the_provider(node):
    assert not convolutions(rewritten(stock(f"y = {node}", (1, 64, 8, 8))))
