"""The portable target in plain ONNX Runtime. test_cases.py runs the table on static shapes."""

from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
from hypothesis import HealthCheck, given, settings, strategies
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import backend_portable
import backends
import reference
from backend_portable import lowered, plain_session, pooled_pair
from case import Case, assert_same
from cases import CASES, WINDOWS, pad, pool, size
from random_cases import cases
from unpool import UnpoolError
from unpool.passes.portable import lower
from unpool.passes.portable.lowering import LOWERINGS
from unpool.passes.report import Report


def is_portable(case):
    is_lowered = case.op in LOWERINGS and not case.attributes.get("compact")
    if backend_portable.is_misreduced(case.op, case.attributes, case.inputs):
        return False
    return is_lowered and not backend_portable.needs_static_sizes(case)


PORTABLE = list(filter(is_portable, CASES))
READERS = ("IndexedUnpool", "IndexedMaxPoolGrad", "IndexedUnpoolGrad")
REFUSED = (Fail, InvalidArgument, RuntimeException)
PROVIDERS = [backends.CPU, pytest.param(backends.CUDA, marks=pytest.mark.gpu)]
INDEX_FREE = [
    ("IndexedMaxPool", pool(2, 2)),
    ("IndexedMaxPool", pool(2, 3, 2, 1, ceil=1)),
    ("AdaptiveMaxPool", size(1, 1)),
]
WITH_FLOOR = [
    "a = Relu(x)",
    "low = Constant<value={dtype} {{0}}>() a = Clip(x, low)",
    "s = Sigmoid(x) a = Mul(x, s)",
    "r = Relu(x) t = Tanh(x) a = Add(r, t)",
]
SUM = "axes = Constant<value_ints=[0]>() y = ReduceMean(p, axes)"  # of one sample


def parse(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.unpool": 1, "local": 1]>'
    return ir.from_proto(onnx.parser.parse_model(header + text))


def listed(attributes):
    return ", ".join(f"{name}={value}" for name, value in attributes.items())


def pool_between(before, op, attributes, after, dtype="float"):
    """A graph's text: x leads to the pool's input a, and its output p to y."""
    return f"""g ({dtype}[1, c, h, w] x) => ({dtype}[1, c, ?, ?] y, {dtype}[1, c, h, w] a) {{
      {before} p = ai.unpool.{op}<{listed(attributes)}>(a) {after} }}"""


def op_types(data):
    model = ir.from_proto(onnx.load_from_string(data))
    return Counter(node.op_type for node in model.graph.all_nodes())


def test_every_operator_but_the_optimisers_has_a_lowering():
    forward = [
        "IndexedMaxPool",
        "IndexedUnpool",
        "AdaptiveMaxPool",
        "NearestUpsample",
        "ReflectionPad",
        "BorderPad",
        "AdaptiveAvgPool",
        "PadToSize",
    ]
    assert set(LOWERINGS) == {op + end for op in forward for end in ("", "Grad")}


@pytest.mark.parametrize("case", PORTABLE, ids=lambda case: case.id)
def test_table_with_dynamic_shapes_at_the_oldest_opset(case):
    case.check(partial(backend_portable.run, dynamic=True, opset=11))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [c for c in PORTABLE if c.type == "f32"], ids=lambda c: c.id)
def test_table_on_cuda(case):
    run = partial(backend_portable.run, dynamic=True, provider=backends.CUDA)
    case.check(run, payloads=case.layout == "nchw")  # a Transpose on CUDA rewrites NaN's bits


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck])
@given(cases().filter(is_portable), strategies.booleans())
def test_random_cases(case, dynamic):
    case.check(partial(backend_portable.run, dynamic=dynamic))


@pytest.mark.parametrize("fill", ["special", "ties", "lowest"])
@pytest.mark.parametrize("window", [pool(2, (9, 70), 1, (4, 30, 3, 0)), pool(2, (6, 20), 2, 0, 3)])
def test_long_windows_that_overlap(window, fill):
    case = Case("IndexedMaxPool", (1, 2, 21, 90), window | {"return_indices": 1}, fill=fill)
    for dynamic in (False, True):
        case.check(partial(backend_portable.run, dynamic=dynamic))


def test_a_reflection_that_outgrows_a_dynamic_axis_is_an_error():
    with pytest.raises(REFUSED, match="too short for its pads"):
        Case("ReflectionPad", (2, 3), pad(3, 0)).check(partial(backend_portable.run, dynamic=True))


def test_an_axis_of_one_element_pooled_to_a_size_given_at_run_time():
    Case("AdaptiveMaxPool", (2, 1, 5), size(3, 2), size_input=True).check(backend_portable.run)


@pytest.mark.parametrize("opset", range(12, 25))
def test_each_opset(opset):
    if opset > 23 and backends.IS_OLD_RUNTIME:
        pytest.skip("this ONNX Runtime does not know the opset")
    for case in {case.op: case for case in PORTABLE if np.prod(case.shape) < 500}.values():
        case.check(partial(backend_portable.run, dynamic=opset % 2, opset=opset))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("op", READERS)
@pytest.mark.parametrize("number", [*range(9), 12, 14, 16, 19, 21])
def test_a_pool_and_the_reader_of_its_indices(op, number, provider):
    shape, window = WINDOWS[number]
    layout, fill = ("nchw", "nhwc", "nchw")[number % 3], ("special", "ties")[number % 2]
    source = Case("IndexedMaxPool", shape, window | {"return_indices": 1}, "f32", layout, fill)
    reader = Case(op, shape, window, "f32", layout, "special")
    expected = reference.run(op, reader.attributes, [reader.inputs[0], source.expected[1]])
    for dynamic in (False, True):
        session = plain_session(lowered(pooled_pair(source, reader, dynamic)), provider)
        actual = backends.run_session(session, [*source.inputs, reader.inputs[0]])
        assert_same(op, actual, expected, payloads=provider == backends.CPU or layout == "nchw")


@pytest.mark.parametrize("window", [pool(2, 2), pool(2, 3, 2, 1)])
@pytest.mark.parametrize("op", READERS[:2])
def test_a_pair_needs_no_loop(op, window):
    source = Case("IndexedMaxPool", (1, 2, 9, 11), window | {"return_indices": 1})
    found = op_types(lowered(pooled_pair(source, Case(op, source.shape, window), dynamic=True)))
    assert not found.keys() & {"ScatterND", "Loop", "If", "MaxPool", "MaxUnpool"}


ROUND_TRIP = """
g (float[n, c, h, w] x) => (float[n, c, a, b] z) {
  y, i = ai.unpool.IndexedMaxPool<spatial_rank=2, kernel_shape=[2, 2], return_indices=1>(x)
  z = ai.unpool.IndexedUnpool<spatial_rank=2, kernel_shape=[2, 2]>(y, i)
}"""


def test_indices_count_in_the_unpools_plane_when_it_is_smaller_than_the_pools():
    session = plain_session(lowered(parse(ROUND_TRIP)))
    x = -np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5) - 1
    y, indices = reference.run("IndexedMaxPool", pool(2, 2) | {"return_indices": 1}, [x])
    expected = reference.run("IndexedUnpool", pool(2, 2), [y, indices])
    assert_same("IndexedUnpool", session.run(None, {"x": x}), expected)
    with pytest.raises(REFUSED, match="an index is out of range"):
        session.run(None, {"x": -x})


@pytest.mark.parametrize("op", [*READERS, "AdaptiveMaxPoolGrad"])
@pytest.mark.parametrize("index", [-1, 36, 2**32])
def test_an_index_out_of_range_is_refused(op, index):
    case = Case(op, (1, 2, 6, 6), size(3, 3) if "Adaptive" in op else pool(2, 2))
    x, indices = case.inputs
    indices[0, 1, 2, 0] = index
    with pytest.raises(REFUSED, match="an index is out of range"):
        backend_portable.run(op, case.attributes, [x, indices])


@pytest.mark.gpu
def test_an_index_out_of_range_is_not_silent_on_cuda():
    case = Case("IndexedUnpool", (1, 2, 6, 6), pool(2, 2))
    x, indices = case.inputs
    indices[0, 1, 2, 0] = 36
    try:
        (y,) = backend_portable.run(case.op, case.attributes, [x, indices], provider=backends.CUDA)
    except REFUSED as error:
        assert "an index is out of range" in str(error)
    else:
        assert np.isnan(y).all()


@pytest.mark.parametrize(
    ("op", "attributes", "length", "fault"),
    [
        ("ReflectionPad", pad(-3, -2), 4, "too short for its pads"),
        ("ReflectionPadGrad", pad(3, 0), 3, "too short for its pads"),
        ("IndexedMaxPool", pool(1, 4), 3, "does not fit"),
        ("IndexedMaxPool", pool(1, 2, 1, 1, dilation=2), 1, "misses the input"),
    ],
)
def test_a_size_that_the_kernels_refuse_is_refused(op, attributes, length, fault):
    x = np.ones((1, 1, length), np.float32)
    with pytest.raises(UnpoolError):
        backends.run_native(op, attributes, [x])
    with pytest.raises(REFUSED, match=fault):
        backend_portable.run(op, attributes, [x], dynamic=True)


class ScatterElements(OpRun):
    """Keeps the first write to a place, where ONNX Runtime's CPU provider keeps the last."""

    def _run(self, data, indices, updates, axis, reduction):
        result = data.copy()
        np.put_along_axis(result, indices[..., ::-1], updates[..., ::-1], axis)
        return (result,)


class GatherElements(OpRun):
    def _run(self, data, indices, axis):
        return (np.take_along_axis(data, indices, axis),)


def run_with_first_write_kept(model, inputs):
    feed = {value.name: array for value, array in zip(model.graph.inputs, inputs, strict=True)}
    proto = onnx.load_from_string(lowered(model))
    return ReferenceEvaluator(proto, new_ops=[ScatterElements, GatherElements]).run(None, feed)


def test_the_last_duplicate_wins_whichever_write_a_scatter_keeps():
    def run(op, attributes, inputs):
        return run_with_first_write_kept(backends.single_node_model(op, attributes, inputs), inputs)

    Case("IndexedUnpool", (2, 2, 6, 8), pool(2, 2, 1), indices="repeated").check(run)
    Case("IndexedMaxPoolGrad", (2, 2, 6, 8), pool(2, 3, 1)).check(run)


@pytest.mark.parametrize("dtype", ["f32", "i32"])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 3, 9, 11), pool(2, 3, 2, 1)),
        ((2, 3, 9, 1), pool(2, 3, 1, 1)),
        ((2, 3, 8, 2), pool(2, 5, 1, 2)),
        ((2, 3, 12), pool(1, 3, 1, 1, 2)),
        ((1, 4, 4, 1, 5), pool(3, 3, 1, 1)),
    ],
)
def test_the_last_of_a_pools_duplicates_wins_whichever_write_a_scatter_keeps(shape, window, dtype):
    source = Case("IndexedMaxPool", shape, window | {"return_indices": 1})
    reader = Case("IndexedUnpool", shape, window, dtype)
    values = reader.inputs[0]
    expected = reference.run(reader.op, reader.attributes, [values, source.expected[1]])
    for dynamic in False, True:
        model = pooled_pair(source, reader, dynamic)
        assert_same(reader.op, run_with_first_write_kept(model, [*source.inputs, values]), expected)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("IndexedMaxPool", pool(2, 2000)),
        ("IndexedMaxPool", pool(2, 501, 1, 250)),
        ("AdaptiveMaxPool", size(1, 1)),
        ("NearestUpsample", size(5000, 7000)),
        ("ReflectionPad", pad(1999, 1999, 1999, 1999)),
    ],
)
def test_the_file_stays_small_for_large_windows_and_planes(op, attributes):
    x = np.broadcast_to(np.float32(0), (1, 1, 2000, 2000))
    data = lowered(backends.single_node_model(op, attributes, [x]))
    assert op_types(data).total() < 500 and len(data) < 60_000


def test_subgraphs_and_local_functions():
    model = parse(
        """
        g (float[1, 2, w] x, int32[1, 2, 4] k, bool c) => (float[1, 2, a] z, int32[1, 2, 6] m) {
          r = Relu(x)
          y, i = ai.unpool.IndexedMaxPool<spatial_rank=1, kernel_shape=[2], return_indices=1>(r)
          z = If(c) <
            then_branch = t () => (float[1, 2, b] u) {
              u = ai.unpool.IndexedUnpool<spatial_rank=1, kernel_shape=[2]>(y, i)
            },
            else_branch = e () => (float[1, 2, d] v) { v = local.Outer<pads=[2, 0]>(y) }
          >
          m = local.Outer<pads=[1, 1]>(k)
        }
        <domain: "local", opset_import: ["local": 1]>
        Outer <pads> (a) => (b) { b = local.Inner<pads: ints = @pads>(a) }
        <domain: "local", opset_import: ["ai.unpool": 1]>
        Inner <pads> (a) => (b) {
          b = ai.unpool.ReflectionPad<spatial_rank=1, pads: ints = @pads>(a)
        }"""
    )
    session = plain_session(lowered(model))
    x, k = np.arange(1, 17, dtype=np.float32).reshape(1, 2, 8), np.int32([[[1, 2, 3, 4]] * 2])
    z, m = session.run(None, {"x": x, "k": k, "c": np.array(True)})
    assert z[0, 0].tolist() == [0, 2, 0, 4, 0, 6, 0, 8]
    assert m[0, 0].tolist() == [2, 1, 2, 3, 4, 3]
    z, _ = session.run(None, {"x": x, "k": k, "c": np.array(False)})
    assert z[0, 0].tolist() == [6, 4, 2, 4, 6, 8]


def test_a_stale_annotation_is_not_believed():
    model = parse("""g (float[1, n] x) => (float[1, m] y) <float[1, 4] r> {
      r = Relu(x) y = ai.unpool.ReflectionPad<spatial_rank=1, pads=[0, 1]>(r) }""")
    lower(model, Report())
    model.graph[0].outputs[0].shape = None  # ONNX Runtime itself would believe it
    session = plain_session(ir.to_proto(model).SerializeToString())
    assert session.run(None, {"x": np.float32([[1, 2, 3, 4, 5]])})[0].tolist() == [
        [1, 2, 3, 4, 5, 4]
    ]


def test_names_stay_and_a_second_run_changes_nothing():
    model, report = parse(ROUND_TRIP), Report()
    report.add_replaced("max_pool", "as convert lists it", "IndexedMaxPool")
    lower(model, report)
    assert [entry.family for entry in report.replaced] == ["max_pool", "max_unpool"]
    assert {entry.op_type for entry in report.replaced} == {"standard operators"}
    assert [value.name for value in (*model.graph.inputs, *model.graph.outputs)] == ["x", "z"]
    assert ir.to_proto(model).SerializeToString() == lowered(model)


def test_the_opset_is_raised_only_if_it_must_be():
    text = """g (float[1, 4] x) => (float[1, 6] y) {
      r = %s(x) y = ai.unpool.ReflectionPad<spatial_rank=1, pads=[1, 1]>(r) }"""
    for opset, expected in (9, 11), (11, 11), (17, 17):
        model = parse(text % "Relu", opset)
        lowered(model)
        assert model.opset_imports[""] == expected
    with pytest.raises(UnpoolError, match="needs opset 11, where Softmax"):
        lowered(parse(text % "Softmax", 9))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("BiasReflectionPad<spatial_rank=1, pads=[1, 1]>(x, x)", "BiasReflectionPad.*optimize"),
        ("Other(x)", "Other.*no such operator"),
        ("ReflectionPad<spatial_rank=1>(x)", "ReflectionPad.*'pads' is required"),
        ("ReflectionPad<spatial_rank=1, pads=[-4, -4]>(x)", "ReflectionPad.*would have shape"),
        ("AdaptiveMaxPool<spatial_rank=1, output_size=3>(x, x, x)", "AdaptiveMaxPool.*3 inputs"),
    ],
)
def test_refusals_name_the_node(node, message):
    with pytest.raises(UnpoolError, match=message):
        lowered(parse(f"g (float[1, 4] x) => (float[1, n] y) {{ y = ai.unpool.{node} }}"))


@pytest.mark.parametrize(
    ("op", "attributes", "nodes"),
    [
        ("ReflectionPad", pad(1, 2, 3, 0), ["Pad"]),
        ("BorderPad", pad(1, 2, 3, 0) | {"mode": 1}, ["Pad"]),
        ("NearestUpsample", size(12, 24), ["Resize"]),
    ],
)
def test_a_standard_operator_is_used_where_it_is_exact(op, attributes, nodes):
    x = np.zeros((1, 2, 6, 8), np.float32)
    found = op_types(lowered(backends.single_node_model(op, attributes, [x])))
    assert [name for name in found.elements() if name != "Constant"] == nodes


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("odd", [0.0, -0.0, np.nan, -np.inf])
@pytest.mark.parametrize(("op", "attributes"), INDEX_FREE)
def test_a_pool_is_onnxs_own_unless_its_input_holds_an_odd_value(
    op, attributes, odd, dtype, provider
):
    """One such value among ordinary ones must be enough to choose the exact branch."""
    x = np.zeros((2, 2, 6, 8), dtype)
    x[1] = np.random.default_rng(0).standard_normal(x[1].shape)
    x[0, 0, 0, 0] = odd
    if odd == -np.inf:
        x[0, 0] = odd
    data = lowered(backends.single_node_model(op, attributes, [x], True))
    assert op_types(data)["If"] == 1
    session, (expected,) = plain_session(data, provider), reference.run(op, attributes, [x])
    for count in 2, 0:
        assert_same(op, backends.run_session(session, [x[:count]]), [expected[:count]])


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(("op", "attributes"), INDEX_FREE)
@pytest.mark.parametrize("before", WITH_FLOOR)
def test_a_pool_between_an_activation_and_a_sum_needs_no_branch(
    before, op, attributes, dtype, provider
):
    text = pool_between(before.format(dtype=dtype), op, attributes, SUM, dtype)
    assert not op_types(lowered(parse(text)))["If"]
    x = (
        np.random.default_rng(0)
        .standard_normal((1, 16, 6, 8))
        .astype("float32" if dtype == "float" else dtype)
    )
    x[0, 0], x[0, 1], x[0, 2, :, ::2], x[0, 3] = -np.inf, np.inf, -np.inf, np.finfo(x.dtype).max
    x[0, 2, :, 1::2] = np.inf
    for channel in range(2, 11):  # a NaN at each tap
        x[0, channel, 2 + channel // 3, 2 + channel % 3] = np.nan
    y, pooled = plain_session(lowered(parse(text)), provider).run(None, {"x": x})
    np.testing.assert_array_equal(y, reference.run(op, attributes, [pooled])[0])


@pytest.mark.parametrize(
    ("before", "after", "x", "expected"),
    [
        ("a = LeakyRelu(x)", SUM, [-np.inf] * 4, -np.inf),
        ("r = Relu(x) a = Add(r, x)", SUM, [-np.inf] * 4, -np.inf),
        ("r = Sigmoid(x) s = Sigmoid(r) a = Mul(x, s)", SUM, [-np.inf] * 4, -np.inf),
        ("a = Identity(x)", SUM, [1, np.inf, -np.inf, 0], np.inf),
        ("a = Identity(x)", SUM, [1, np.nan, 2, 0], np.nan),
        ("a = Tanh(x)", "y = Reciprocal(p)", [-1, -0.0, 0, 0], -np.inf),
        ("a = Tanh(x)", "r = Identity(p) y = Reciprocal(r)", [-1, 0, -0.0, -0.0], np.inf),
    ],
)
def test_a_check_is_dropped_only_where_it_is_idle(before, after, x, expected):
    data = lowered(parse(pool_between(before, "IndexedMaxPool", pool(2, 2), after)))
    y, _ = plain_session(data).run(None, {"x": np.float32(x).reshape(1, 1, 2, 2)})
    np.testing.assert_array_equal(y.item(), expected)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("before", ["a = Relu(x)", "a = Neg(x)"])
@pytest.mark.parametrize("sizes", [(1, 4), (4, 1), (1, 1)])
def test_onnxs_own_pool_takes_the_sizes_that_the_kernels_take(before, sizes, provider):
    def run(attributes):
        data = lowered(parse(pool_between(before, "IndexedMaxPool", attributes, SUM)))
        return plain_session(data, provider).run(None, {"x": x})

    x = np.random.default_rng(0).standard_normal((1, 16, *sizes)).astype(np.float32)
    for attributes in pool(2, 2), pool(2, 2, 1):
        with pytest.raises(REFUSED, match="does not fit"):
            run(attributes)
    for attributes in pool(2, 2, ceil=1), pool(2, 2) | {"partial_window": 1}:
        y, pooled = run(attributes)
        np.testing.assert_array_equal(y, reference.run("IndexedMaxPool", attributes, [pooled])[0])


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("sizes", ["1, 2, 6, 8", "n, c, h, w"])
@pytest.mark.parametrize("shown", ["", ", float[?, ?, ?, ?] b"])
def test_a_chain_of_pools_is_checked_once(shown, sizes, provider):
    attributes = pool(2, 3, 1, 1)
    step = f"ai.unpool.IndexedMaxPool<{listed(attributes)}>"
    text = f"""g (float[{sizes}] x) => (float[?, ?, ?, ?] y{shown}) {{
      a = {step}(x) b = {step}(a) y = {step}(b) }}"""
    data = lowered(parse(text))
    assert (op_types(data)["Reciprocal"], op_types(data)["If"]) == (1, 2 if shown else 1)
    session = plain_session(data, provider)
    for fill in "normal", "special":
        (x,) = y = Case("IndexedMaxPool", (1, 2, 6, 8), attributes, fill=fill).inputs
        for _ in range(3):
            y = reference.run("IndexedMaxPool", attributes, y)
        assert_same("IndexedMaxPool", session.run(["y"], {"x": x}), y)


def test_a_short_axis_is_refused_in_a_tensor_of_unknown_rank():
    text = """g (float[] x) => (float[] y) {
      y = ai.unpool.IndexedMaxPool<spatial_rank=1, kernel_shape=[3]>(x) }"""
    lower(model := parse(text), Report())
    session = plain_session(ir.to_proto(model).SerializeToString())
    assert session.run(None, {"x": np.float32([[1, 3, 2, 5]])})[0].tolist() == [[3]]
    with pytest.raises(REFUSED, match="does not fit"):
        session.run(None, {"x": np.float32([[1, 3]])})
