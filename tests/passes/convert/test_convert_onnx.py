"""`convert` on ONNX's own operators, in files that keep ONNX's meaning."""

import copy
import itertools
import warnings
from functools import cache
from importlib import import_module

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from converting import (
    TARGETS,
    assert_same,
    attributes,
    converted,
    keeps_result,
    only,
    op_types,
    parse,
    random,
    reasons,
    run,
)


@cache
def node_tests():
    """ONNX's cases for the five operators. Importing a generator registers its cases."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("maxpool", "maxunpool", "globalmaxpool", "pad", "resize", "upsample"):
            import_module(f"{node_cases.__name__}.{name}")
    words = ("maxpool", "maxunpool", "reflect", "nearest")
    return [case for case in node_cases._NodeTestCases if any(w in case.name for w in words)]


def frozen(case):
    """The case's model with its pads, scales and sizes as constants, as real files have them."""
    model, (inputs, _) = copy.deepcopy(case.model), case.data_sets[0]
    kept = 2 if "unpool" in case.name else 1
    for value, array in list(zip(model.graph.input, inputs, strict=True))[kept:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    del model.graph.input[kept:]
    model.ir_version = 10
    # ONNX Runtime can be a release behind. None of these operators has changed its results since.
    model.opset_import[0].version = min(model.opset_import[0].version, 22)
    return model, inputs[:kept]


LEFT = {
    "test_maxunpool_export_4d": "4 spatial axes",
    "test_resize_downsample_sizes_nearest": "other pixels",
    "test_resize_downsample_sizes_nearest_not_smaller": "other pixels",
    "test_resize_upsample_sizes_nearest_ceil_half_pixel": "other pixels",
    "test_resize_upsample_sizes_nearest_floor_align_corners": "other pixels",
    "test_resize_upsample_sizes_nearest_round_prefer_ceil_asymmetric": "other pixels",
}


@pytest.mark.parametrize("target", TARGETS)
def test_onnx_node_tests(target):
    replaced = 0
    for case in node_tests():
        model, inputs = frozen(case)
        result, report = converted(model, target=target)
        if case.name in LEFT:
            assert LEFT[case.name] in reasons(report), case.name
            assert result.graph.node == model.graph.node
            continue
        assert len(report.replaced) == 1, (case.name, reasons(report))
        # Before onnx 1.24 this case expected other values than ONNX Runtime gives.
        outdated = case.name.endswith("with_output_shape") and onnx.__version__ < "1.24"
        expected = run(model, *inputs) if outdated else case.data_sets[0][1]
        assert_same(run(result, *inputs), expected)
        replaced += 1
    print(f"{replaced} of {len(node_tests())} replaced")
    assert replaced >= 35


def test_scales_and_pads_given_at_run_time_are_left():
    for case in node_tests():
        if "resize" in case.name or "reflect" in case.name:
            _, report = converted(case.model)
            assert len(report.left) == 1 and not report.replaced, case.name


def declared(shape, dynamic):
    return ",".join(f"d{i}" if dynamic else str(n) for i, n in enumerate(shape))


@pytest.mark.parametrize("dynamic", [False, True])
def test_random_max_pools_keep_their_result(dynamic):
    rng, replaced = np.random.default_rng(0), 0
    for _ in range(100):
        rank = rng.integers(1, 4)
        shape = [2, 3, *rng.integers(7, 12, rank).tolist()]
        kernel, strides = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
        options = f"kernel_shape={kernel.tolist()}, strides={strides.tolist()}"
        options += f", storage_order={rng.integers(2)}"
        if auto_pad := rng.choice(["", "", "SAME_UPPER", "SAME_LOWER", "VALID"]):
            options += f', auto_pad="{auto_pad}"'
        else:
            options += f", pads={rng.integers(0, [*kernel, *kernel]).tolist()}"
            options += (
                f", ceil_mode={rng.integers(2)}, dilations={rng.integers(1, 3, rank).tolist()}"
            )
        free = ",".join("?" * len(shape))
        model = parse(
            f"g (float[{declared(shape, dynamic)}] x) => (float[{free}] y, int64[{free}] i) "
            f"{{ y, i = MaxPool<{options}>(x) }}",
            opset=rng.choice([11, 18, 22]),
        )
        result, report = converted(model)
        if report.replaced:
            assert_same(run(result, random(*shape)), run(model, random(*shape)))
            replaced += 1
    assert replaced > 50


@pytest.mark.parametrize("dynamic", [False, True])
def test_resizes_keep_their_pixels(dynamic):
    transformations = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
    roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    requests = [f"float[3] s = {{1, 1, {s}}}" for s in (2, 3, 41, 0.5, 0.7, 1.5, 1.02, 2.3)]
    requests += [f"int64[3] s = {{1, 2, {n}}}" for n in (1, 13, 64)]
    replaced = set()
    for case in itertools.product(transformations, roundings, requests):
        transformation, rounding, request = case
        model = parse(
            f"g (float[1,2,{'n' if dynamic else 26}] x) => (float[?,?,?] y) <{request}> "
            f'{{ y = Resize<coordinate_transformation_mode="{transformation}", '
            f'nearest_mode="{rounding}">(x, {", s" if "float" in request else ", , s"}) }}'
        )
        result, report = converted(model)
        if report.replaced:
            replaced.add(case)
            for n in (26, 3, 1001) if dynamic else (26,):
                assert_same(run(result, random(1, 2, n)), run(model, random(1, 2, n)))
    for request in requests[:4]:
        assert ("asymmetric", "floor", request) in replaced
        assert ("half_pixel", "round_prefer_floor", request) in replaced


@pytest.mark.parametrize(("arithmetic", "count"), [("Mul", 1), ("Div", 0), ("Add", 0)])
def test_resize_with_computed_sizes(arithmetic, count):
    model = parse(f"""
        g (float[n,3,h,w] x) => (float[?,?,?,?] y)
        <int64[4] k = {{{"0, 0" if arithmetic == "Add" else "1, 1"}, 2, 2}}> {{
            shape = Shape(x)
            sizes = {arithmetic}(shape, k)
            y = Resize(x, , , sizes)
        }}""")
    assert len(keeps_result(model, random(2, 3, 7, 9))[1].replaced) == count


@pytest.mark.parametrize(
    ("shape", "pads", "outcome"),
    [
        ("n,3,h,w", "0,0,1,2,0,0,3,4", 0),
        ("n,h,w,c", "0,1,2,0,0,2,1,0", 1),
        ("2,3,6,6", "0,1,0,1,0,1,0,1", 0),
        ("2,3,6,6", "0,0,0,-2,0,0,0,3", 0),
        ("2,3,6,6", "1,0,0,1,0,0,0,1", "more than three axes"),
        ("n,3,h,w", "0,0,0,-2,0,0,0,3", "crops and reflects"),
    ],
)
def test_reflect_pad(shape, pads, outcome):
    model = parse(f"""g (float[{shape}] x) => (float[?,?,?,?] y) <int64[8] pads = {{{pads}}}>
        {{ y = Pad<mode="reflect">(x, pads) }}""")
    result, report = keeps_result(model, random(2, 3, 6, 6))
    if isinstance(outcome, str):
        assert outcome in reasons(report)
    else:
        assert attributes(only(result.graph, "ReflectionPad")).get("inner_axes", 0) == outcome


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            '(bool[2,4] x) => (bool[2,6] y) { y = Pad<mode="reflect">(x, one) }',
            "does not take bool",
        ),
        (
            "(float[1,1,n] x) => (float[1,1,?] y) { y = MaxPool<kernel_shape=[2], pads=[2,0]>(x) }",
            "wholly in the padding",
        ),
    ],
)
def test_what_the_kernels_refuse_is_left(text, reason):
    model = parse("g " + text.replace("{", "<int64[4] one = {0,1,0,1}> {", 1))
    result, report = converted(model)
    assert reason in reasons(report)
    assert op_types(result.graph) == op_types(model.graph)


PAIR = """g (float[{shape}] x) => (float[?,?,?,?] y) {{
    pooled, indices = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)
    values = Neg(pooled)
    size = Shape(x)
    y = MaxUnpool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(values, indices{size})
}}"""


@pytest.mark.parametrize("opset", [11, 13, 22])
@pytest.mark.parametrize(
    ("shape", "size"), [("2,3,9,11", ""), ("2,3,9,11", ", size"), ("n,c,h,w", ", size")]
)
def test_pool_and_unpool_become_a_direct_pair(shape, size, opset):
    model = parse(PAIR.format(shape=shape, size=size), opset)
    result, _ = keeps_result(model, random(2, 3, 9, 11))
    unpool = only(result.graph, "IndexedUnpool")
    assert unpool.input[1] == only(result.graph, "IndexedMaxPool").output[1]
    assert attributes(unpool)["pads"] == [1, 1, 1, 1]
    assert not {"Add", "Mul", "Range"} & set(op_types(result.graph))


@pytest.mark.parametrize("target", TARGETS)
def test_unpool_to_a_size_that_may_not_be_the_pools(target):
    model = parse(PAIR.format(shape="n,c,h,w", size=""))
    assert len(keeps_result(model, random(2, 3, 9, 11), target=target)[1].replaced) == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", ["2,3,2,2", "n,c,h,w"])
def test_unpool_indices_may_cross_planes(shape, target):
    model = parse(f"""g (float[{shape}] x, int64[{shape}] i) => (float[?,?,?,?] y)
        {{ y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, i) }}""")
    indices = np.random.default_rng(0).integers(0, 96, (2, 3, 2, 2))
    assert keeps_result(model, random(2, 3, 2, 2), indices, target=target)[1].replaced
