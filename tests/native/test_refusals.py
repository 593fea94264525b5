"""Bad requests give an error that names the operator and the cause, and harm nothing."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

from backends import (
    DEVICES,
    PROVIDERS,
    graph_inputs,
    model_of,
    open_session,
    run_native,
    run_session,
    single_node_model,
)
from case import Case, assert_same
from cases import UNFUSED_OPS, pad, pool, scale, size, small_case
from unpool import UnpoolError, native


def _f32(*shape):
    return np.zeros(shape, np.float32)


def _i64(*shape):
    return np.zeros(shape, np.int64)


X, INDICES, HUGE = _f32(1, 2, 4, 4), _i64(1, 2, 4, 4), 2**31 - 1
POOL, UNPOOL = "IndexedMaxPool", "IndexedUnpool"
RANK_2 = {"spatial_rank": 2}
# Operator, attributes, inputs, and what the message must say.
REFUSED = [
    (POOL, {"kernel_shape": [2, 2]}, [X], "'spatial_rank' is required"),
    (POOL, pool(4, 2), [X], "'spatial_rank' must be at most 3"),
    (POOL, RANK_2, [X], "'kernel_shape' is required"),
    (POOL, pool(2, (2, 2, 2)), [X], "'kernel_shape' needs 2 values, not 3"),
    (POOL, pool(2, 0), [X], "'kernel_shape' must be at least 1"),
    (POOL, pool(2, 2.5), [X], "'kernel_shape' takes 32-bit integers"),
    (POOL, pool(2, 2**32 + 2), [X], "'kernel_shape' takes 32-bit integers"),
    (POOL, pool(2, 2, (0, 1)), [X], "'strides' must be at least 1"),
    (POOL, pool(2, 2, dilation=-1), [X], "'dilations' must be at least 1"),
    (POOL, pool(2, 2, pad=-1), [X], "'pads' must be at least 0"),
    (POOL, pool(2, 2, pad=(1, 1)), [X], "'pads' needs 4 values"),
    (POOL, pool(2, 2, ceil=2), [X], "'ceil_mode' must be at most 1"),
    (POOL, pool(2, 2) | {"inner_axes": 2}, [X], "'inner_axes' must be at most 1"),
    (POOL, pool(2, 2**30, dilation=2**30), [X], "past the limit"),
    (POOL, pool(2, 2, HUGE), [X], "past the limit"),
    (POOL, pool(2, 5), [X], "does not fit an axis of size 4"),
    (POOL, pool(2, 2, pad=2), [X], "misses the input"),
    (POOL, pool(1, 2, 1, 1, dilation=2), [_f32(1, 1, 1)], "misses the input"),
    (POOL, pool(3, 2), [_f32(4, 4)], "needs rank 3 to 8, not 2"),
    (POOL, pool(2, 1), [_f32(*[1] * 9)], "needs rank 2 to 8, not 9"),
    (POOL, pool(2, 2), [_f32(1, 2, 0, 4)], "spatial axis of size 0"),
    ("CompactMaxPool", pool(2, 17), [X], "more than 256"),
    ("CompactUnpool", pool(2, 2), [X, INDICES.astype(np.int32)], "'codes' must have shape"),
    ("BiasIndexedMaxPool", pool(2, 2), [X, _f32(3)], "'bias' must have shape [2]"),
    ("IndexedMaxPoolGrad", pool(2, 2) | size(4, 4), [X, INDICES], "does not give 4"),
    (UNPOOL, RANK_2, [X, INDICES], "needs the attribute 'output_size' or a size input"),
    (UNPOOL, pool(2, 2), [X, _i64(1, 2, 4, 3)], "'indices' must have shape [1, 2, 4, 4]"),
    (UNPOOL, pool(2, 2), [X, _i64(2, 4, 4)], "'indices' must have rank 4"),
    (UNPOOL, size(8, 8), [X, INDICES, np.array([8, 8])], "not both"),
    (UNPOOL, RANK_2, [X, INDICES, np.array([1, 2, 8, 8])], "'size' must have shape [2]"),
    (UNPOOL, RANK_2, [X, INDICES, np.array([8, -8])], "spatial axis of size -8"),
    (UNPOOL, RANK_2, [X, INDICES, np.array([2**62, 2**62])], "past the limit"),
    ("IndexedUnpoolGrad", RANK_2, [X, _i64(1, 3, 2, 2)], "'indices' must have shape"),
    ("AdaptiveMaxPool", size(2, -2), [X], "'output_size' must be at least -1"),
    ("AdaptiveMaxPool", size(50_000, 50_000), [X], "past the limit"),
    ("AdaptiveMaxPoolGrad", size(0, 4), [X, INDICES], "spatial axis of size 0"),
    ("NearestUpsample", size(8, 0), [X], "spatial axis of size 0"),
    ("NearestUpsample", size(8, 8, ratios=[-1.0, 1.0]), [X], "'ratios' must be finite"),
    ("NearestUpsample", size(8, 8, ratios=[np.nan, 1.0]), [X], "'ratios' must be finite"),
    ("NearestUpsample", scale(HUGE, HUGE), [X], "past the limit"),
    ("NearestUpsample", scale(2, 2, pads=[8, 0, 0, 0]), [X], "each pad must be less than 8"),
    ("ReflectionPad", RANK_2, [X], "'pads' is required"),
    ("PadToSize", RANK_2, [X], "needs the attribute 'output_size' or a size input"),
    ("PadToSize", size(5, 5, align=[0, 4]), [X], "'align' must be at most 3"),
    ("PadToSize", size(5, 3, mode=2), [X], "a pad of -1 would crop"),
    ("PadToSize", size(5, 5, margins=[0, -HUGE]), [X], "past the limit"),
    ("ReflectionPad", pad(-3, 0, -3, 0), [X], "the output would have shape"),
    ("ReflectionPad", pad(-HUGE, 0, -HUGE, 0), [X], "past the limit"),
    ("ReflectionPadGrad", pad(2, 2, 2, 2), [X], "spatial axis of size 0"),
]
# ONNX Runtime refuses these itself, in its own words.
MISTYPED = [
    (POOL, pool(2, 2), [X.astype(bool)], "does not take bool"),
    ("ReflectionPadGrad", pad(1, 1, 1, 1), [INDICES], "does not take int64"),
    (UNPOOL, pool(2, 2), [X, X], "'indices' must be int64, not float32"),
    (UNPOOL, pool(2, 2), [X], "got 1 inputs"),
    ("BiasReflectionPad", pad(1, 1, 1, 1), [X, np.zeros(2)], "'bias' must be float32"),
]
READS_INDICES = [op for op in UNFUSED_OPS if op.endswith(("MaxPoolGrad", "Unpool", "UnpoolGrad"))]


def _requests(rows):
    ids = [f"{op}-{cause}" for op, _, _, cause in rows]
    return pytest.mark.parametrize(("op", "attributes", "inputs", "cause"), rows, ids=ids)


def _naming(op, cause):
    return f"{op}: .*{re.escape(cause)}"


def _run_hand_made(op, attributes, inputs, provider):
    """Run a graph that nothing of ours has checked."""
    values = graph_inputs(op, inputs)
    node = ir.node(op, values, attributes, domain=native.DOMAIN, name=op)
    node.outputs[0].name, node.outputs[0].type = "out", values[0].type
    return run_session(open_session(model_of(values, node.outputs, [node]), provider), inputs)


@_requests(
    [
        *REFUSED,
        *MISTYPED,
        ("MaxPool", pool(2, 2), [X], "no such operator"),
        (POOL, pool(2, 2) | {"stride": [1, 1]}, [X], "no attribute 'stride'"),
        (POOL, pool(2, 2) | {"strides": []}, [X], "'strides' holds no number"),
    ]
)
def test_the_c_api_refuses(op, attributes, inputs, cause):
    with pytest.raises(UnpoolError, match=_naming(op, cause)):
        run_native(op, attributes, inputs)


@_requests(
    [
        *(row for row in REFUSED if row[0] != "CompactMaxPool"),  # it has two outputs
        (POOL, pool(2, 2) | {"strides": "1, 1"}, [X], "'strides' holds no number"),
        (POOL, pool(2, 2) | {"return_indices": 1}, [X], "lacks the output 'indices'"),
    ]
)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_onnxruntime_refuses(provider, op, attributes, inputs, cause):
    with pytest.raises(Exception, match=_naming(op, cause)):
        _run_hand_made(op, attributes, inputs, provider)


@_requests(MISTYPED)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_onnxruntime_refuses_wrong_types_and_counts(provider, op, attributes, inputs, cause):
    with pytest.raises(Exception, match=op):
        _run_hand_made(op, attributes, inputs, provider)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_session_works_after_a_bad_size(provider):
    case = small_case(UNPOOL, size_input=True)
    inputs = case.inputs
    session = open_session(single_node_model(UNPOOL, case.attributes, inputs, True), provider)
    for bad in [-1, 8], [2**40, 2**40], [40_000, 60_000]:
        with pytest.raises(Exception, match=f"{UNPOOL}: "):
            run_session(session, [*inputs[:2], np.array(bad)])
        assert_same(UNPOOL, run_session(session, inputs), case.expected)


def _bad_indices(case):
    """The case's inputs, each time with one index or code spoiled."""
    x, good = case.inputs
    plane = case.shape[-2] * case.shape[-1]
    spoiled = [(0, -1), (good.size // 2, plane), (-1, 2**32), (1, -(2**63)), (-1, 2**63 - 1)]
    if "Compact" in case.op:  # code 0 of the first window lies in the padding
        spoiled = [(0, 0), (x.size // 2, 9), (x.size - 1, 255)]
    elif "PoolGrad" in case.op:  # within the plane, but in another window
        spoiled += [(0, plane - 1), (-1, 0)]
    for position, value in spoiled:
        bad = good.copy()
        bad.reshape(-1).view(np.uint8 if "Compact" in case.op else np.int64)[position] = value
        yield [x, bad], value


def _index_cases():
    for op in READS_INDICES:
        yield small_case(op)
        yield small_case(op, layout="nhwc", type="f16")
        yield replace(small_case(op), shape=(2, 16, 128, 160))  # enough for several threads


@pytest.mark.parametrize("case", list(_index_cases()), ids=lambda case: case.id)
@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_index_is_an_error(device, case):
    for inputs, value in _bad_indices(case):
        cause = f"{value} is out of range" if device == "cpu" else "out of range"
        with pytest.raises(UnpoolError, match=_naming(case.op, cause)):
            run_native(case.op, case.attributes, inputs, device)
    case.check(partial(run_native, device=device))


@pytest.mark.parametrize("op", ["CompactUnpool", "CompactMaxPoolGrad"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_code_of_windows_that_tile_is_an_error(device, op):
    case = Case(op, (1, 8, 32, 64), pool(2, 2))
    x, codes = case.inputs
    codes.reshape(-1)[100] = 4
    with pytest.raises(UnpoolError, match=_naming(op, "out of range")):
        run_native(op, case.attributes, [x, codes], device)


@pytest.mark.parametrize("case", list(_index_cases())[2::3], ids=lambda case: case.op)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_session_works_after_a_bad_index(provider, case):
    good, expected = case.inputs, case.expected
    session = open_session(single_node_model(case.op, case.attributes, good), provider)
    for inputs, _ in _bad_indices(case):
        with pytest.raises(Exception, match=_naming(case.op, "out of range")):
            run_session(session, inputs)
        assert_same(case.op, run_session(session, good), expected)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((1, 1, 2_000_000_001), pad(0, 0)),
        ((1, 1, 1_999_999_999), pad(1, 1)),
        ((1, 1, 2**16, 2**15), pad(0, 0, 0, 0)),
        ((1, 2**16, 2**15), pad(0, 0) | {"inner_axes": 1}),
        ((2**40, 2**40, 4), pad(0, 0)),
    ],
)
def test_limits_are_refused_from_shapes_alone(shape, attributes):
    with pytest.raises(UnpoolError, match=_naming("ReflectionPad", "past the limit")):
        native.Node("ReflectionPad", attributes).infer([native.Tensor.of(None, 1, shape)])


@pytest.mark.parametrize(
    ("op", "attributes", "fits"),
    [
        (POOL, pool(3, 2), True),
        (POOL, pool(3, (15, 2, 2)), False),
        ("AdaptiveAvgPool", size(4, 5, 7), True),
        ("AdaptiveMaxPool", size(1, 1, 1), False),
        ("ReflectionPadGrad", pad(0, 0, 0, 0, 0, 0), False),
    ],
)
def test_a_video_past_the_limit_is_taken_if_the_frames_of_one_window_fit(op, attributes, fits):
    node = native.Node(op, attributes | {"inner_axes": 1})
    video = native.Tensor.of(None, 1, (1, 15, 720, 1280, 160))
    if fits:
        assert node.infer([video])[0].shape[-1] == 160
    else:
        with pytest.raises(UnpoolError, match=_naming(op, "past the limit")):
            node.infer([video])


def test_bad_tensors_are_refused_before_a_run():
    node, y = native.Node(POOL, pool(2, 2)), _f32(1, 2, 2, 2)
    x = native.Tensor.of(X.ctypes.data, 1, X.shape)
    for output, cause in [
        (native.Tensor.of(None, 1, y.shape), "null or not aligned"),
        (native.Tensor.of(y.ctypes.data + 1, 1, y.shape), "null or not aligned"),
        (native.Tensor.of(y.ctypes.data, 1, (1, 2, 2, 1)), "must have shape [1, 2, 2, 2]"),
        (native.Tensor.of(y.ctypes.data, 10, y.shape), "must be float32"),
    ]:
        with pytest.raises(UnpoolError, match=_naming(POOL, cause)):
            node.run([x], [output], native.Context())
