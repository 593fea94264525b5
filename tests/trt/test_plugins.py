"""Both TensorRT plugins, through the test host. The GPU runs of the table are in test_cases.py."""

import numpy as np
import pytest

import backend_plugins
import stored_fields
from backend_plugins import enqueue, run_fields, specs_of
from backends import Unsupported
from case import assert_same
from cases import CASES
from plugin_host import BUILD, RUNTIME, TYPES, Format, Plugin, Spec, parser_fields
from unpool import UnpoolError
from unpool.trt.plugin import operators

POOL = {"spatial_rank": 2, "kernel_shape": [2, 2], "return_indices": 1}
UNPOOL = {"spatial_rank": 1, "kernel_shape": [2]}
ON_GPU = [pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in ("cpp", "python")]
ON_CPU = [("cpp_on_cpu", "cpu"), ("python", "cpu")]
both_plugins = pytest.mark.parametrize("kind", ["cpp", "python"])
everywhere = pytest.mark.parametrize(("kind", "device"), ON_CPU + ON_GPU)


@pytest.fixture(autouse=True)
def _needs_the_host(request):
    parameters = getattr(request.node, "callspec", None)
    kind = parameters.params.get("kind", "python") if parameters else "python"
    try:
        Plugin(kind, "IndexedMaxPool", parser_fields(POOL), BUILD)
    except Unsupported as reason:
        pytest.skip(str(reason))


def _small_cases(op):
    return [
        case
        for case in CASES
        if case.op == op
        and np.prod(case.shape) < 20_000
        and case.dtype in backend_plugins.PLUGIN_TYPES
    ]


@pytest.mark.parametrize(("kind", "device"), ON_CPU)
@pytest.mark.parametrize("op", operators())
def test_enqueue_on_the_cpu_kernels(kind, device, op):
    cases = _small_cases(op)
    assert cases
    for case in cases:
        case.check(lambda *arguments: backend_plugins.run(kind, device, *arguments))


def test_both_plugins_serialize_the_same_bytes():
    for case in CASES:
        given = parser_fields(case.attributes)[::-1]
        cpp, python = (
            Plugin(kind, case.op, given, BUILD).serialize() for kind in ("cpp", "python")
        )
        assert stored_fields.encode(cpp) == stored_fields.encode(python)
        assert {name for name, _ in cpp} == set(case.attributes)


@everywhere
@pytest.mark.parametrize("op", stored_fields.OPS)
def test_stored_fields_still_give_their_results(kind, device, op):
    fields, inputs, expected = stored_fields.load(op)
    written = Plugin(kind, op, fields, RUNTIME).serialize()
    assert stored_fields.encode(written) == stored_fields.encode(fields)
    assert_same(op, run_fields(kind, device, op, fields, inputs), expected)


@both_plugins
@pytest.mark.parametrize(
    ("dtype", "shape", "rank", "inner_axes", "offered"),
    [
        ("float32", (2, 3, 8, 8), 2, 0, "HWC"),
        ("float32", (-1, 3, -1, -1), 2, 0, "HWC"),
        ("float32", (2, 3, 8, 8, 8), 3, 0, "DHWC"),
        ("float16", (2, 16, 8, 8), 2, 0, "HWC8"),
        ("bfloat16", (2, 8, 8, 8, 8), 3, 0, "DHWC8"),
        ("float16", (2, 12, 8, 8), 2, 0, None),  # padding lanes
        ("float16", (2, -1, 8, 8), 2, 0, None),
        ("float32", (8, 8, 8), 1, 0, None),  # TensorRT would move the batch axis
        ("float32", (8, 8, 8), 2, 0, None),
        ("float32", (2, 8, 8, 8), 3, 0, None),
        ("float32", (2, 8, 8, 8), 2, 1, None),
        ("int32", (2, 8, 8, 8), 2, 0, None),
    ],
)
def test_formats(kind, dtype, shape, rank, inner_axes, offered):
    attributes = {
        **POOL,
        "spatial_rank": rank,
        "kernel_shape": [1] * rank,
        "inner_axes": inner_axes,
    }
    plugin = Plugin(kind, "IndexedMaxPool", parser_fields(attributes), BUILD)
    supported = {
        (x.name, y.name, i.name)
        for x in Format
        for y in Format
        for i in Format
        if plugin.supports(
            [Spec(dtype, shape, x)], [Spec(dtype, shape, y), Spec("int64", shape, i)]
        )
    }
    assert supported == {(name, name, "LINEAR") for name in ("LINEAR", offered) if name}


@both_plugins
@pytest.mark.parametrize(
    ("declared", "accepted"),
    [
        ("float32", {"float32", "float16", "bfloat16"}),
        ("float16", {"float32", "float16", "bfloat16"}),
        ("int8", {"int8"}),
        ("int64", {"int64"}),
    ],
)
def test_a_weakly_typed_build_may_only_swap_one_float_type_for_another(kind, declared, accepted):
    plugin = Plugin(kind, "IndexedMaxPool", parser_fields(POOL), BUILD)
    _, indices = plugin.outputs([Spec(declared, (1, 8, 4, 4))])
    assert accepted == {
        dtype
        for dtype in TYPES
        if plugin.supports([Spec(dtype, (1, 8, 4, 4))], [Spec(dtype, indices.shape), indices])
    }


@pytest.mark.parametrize(("kind", "device"), ON_CPU)
def test_int8_values_are_not_copied_between_different_scales(kind, device):
    plugin = Plugin(
        kind, "ReflectionPad", parser_fields({"spatial_rank": 1, "pads": [1, 0]}), RUNTIME
    )

    def run(output_scale):
        inputs, outputs = [Spec("int8", (2,), scale=0.5)], [Spec("int8", (3,), scale=output_scale)]
        return enqueue(plugin, [np.array([1, 2], np.int8)], inputs, outputs, 0, device)[0].tolist()

    assert run(0.5) == [2, 1, 2]
    with pytest.raises(UnpoolError, match=r"^ReflectionPad: .*different scales"):
        run(0.25)


def _ints(*values):
    return np.array(values, np.int32)


@both_plugins
@pytest.mark.parametrize(
    ("field", "cause"),
    [
        (("strides", _ints(0, 1)), "'strides' must be at least 1"),
        (("strides", _ints(2)), "'strides' needs 2"),
        (("strides", np.array([2**32 + 1, 1])), "'strides' takes 32-bit integers"),
        (("strides", np.array([1.5, np.nan], "f4")), "'strides' takes 32-bit integers"),
        (("strides", np.ones(2, "f2")), "'strides' takes integers or floats"),
        (("strides", _ints(1, 1), -1), "'strides' holds no number"),
        (("strides", _ints(1, 1), 2**31 - 1), "'strides' holds too many"),
        (("stridez", _ints(1, 1)), "no attribute 'stridez'"),
        (("kernel_shape", _ints(2, 2)), "'kernel_shape' is given twice"),
        ((None, _ints(1)), "an attribute has no name"),
    ],
)
def test_damaged_fields_are_refused(kind, field, cause):
    with pytest.raises(UnpoolError, match=f"^IndexedMaxPool: .*{cause}"):
        Plugin(kind, "IndexedMaxPool", [*parser_fields(POOL), field], RUNTIME)


@everywhere
@pytest.mark.parametrize("op", stored_fields.OPS)
def test_any_flipped_bit_is_refused_or_stays_inside_the_tensors(kind, device, op):
    fields, inputs, expected = stored_fields.load(op)
    tensors, size = backend_plugins.split_size(op, inputs)
    building, specs = Plugin(kind, op, fields, BUILD), specs_of(op, tensors)
    outputs = building.outputs(specs, size)
    arguments = tensors, specs, outputs, building.configure(specs, outputs), device
    refused = 0
    for number, (name, data) in enumerate(fields):
        for bit in 0, 1, 4, 16, 30, 31:
            damaged = data.copy()
            damaged.view(np.uint32)[-1] ^= np.uint32(1 << bit)
            changed = [*fields[:number], (name, damaged), *fields[number + 1 :]]
            try:
                enqueue(Plugin(kind, op, changed, RUNTIME), *arguments)
            except UnpoolError as error:
                assert str(error).startswith(f"{op}: ")
                refused += 1
    assert refused >= 4  # at least those of 'spatial_rank'
    assert_same(op, enqueue(Plugin(kind, op, fields, RUNTIME), *arguments), expected)


@both_plugins
@pytest.mark.parametrize(
    ("inputs", "size", "cause"),
    [
        ([Spec("uint8", (1, 4)), Spec("int64", (1, 4))], None, "does not take the type of 'x'"),
        ([Spec("float32", (1, 4)), Spec("int32", (1, 4))], None, "'indices' has the wrong type"),
        ([Spec("float32", (1, 4))], None, "got 1 tensor inputs"),
        ([Spec("float32", (1, 4)), *[Spec("int64", (1,))] * 2], None, "only as a shape input"),
        ([Spec("float32", (1, 4)), Spec("int64", (1, 4))], [8, 8], "'size' must hold 1"),
        ([Spec("float32", ()), Spec("int64", ())], None, "needs rank 1 to 8"),
        ([Spec("float32", (1, 4)), Spec("int64", (1, 5))], None, "'indices' must have shape"),
        ([Spec("float32", (1, 4)), Spec("int64", (1, 4))], [2**40], "past the limit"),
    ],
)
def test_bad_inputs_fail_the_build(kind, inputs, size, cause):
    plugin = Plugin(kind, "IndexedUnpool", parser_fields(UNPOOL), BUILD)
    with pytest.raises(UnpoolError, match=f"^IndexedUnpool: .*{cause}"):
        plugin.configure(inputs, plugin.outputs(inputs, size))


@both_plugins
@pytest.mark.parametrize("op", ["IndexedUnpool", "IndexedUnpoolGrad"])
def test_the_workspace_covers_bounds_that_do_not_fit_together(kind, op):
    attributes = UNPOOL if op == "IndexedUnpool" else {"spatial_rank": 1}
    plugin = Plugin(kind, op, parser_fields(attributes), BUILD)

    def tensors(n):
        inputs = [Spec("float32", (9, n)), Spec("int64", (9, n))]
        return [*inputs, *plugin.outputs(inputs)]

    largest = tensors(10**6)
    loose = [a._replace(bound=b.shape) for a, b in zip(tensors(10**5), largest, strict=True)]
    loose[1] = loose[1]._replace(bound=(9, 10**6 + 1))
    needed = plugin.configure(largest[:2], largest[2:])
    assert 0 < needed <= plugin.configure(loose[:2], loose[2:]) < 2 * needed


@both_plugins
def test_the_workspace_covers_a_pool_that_needs_none_at_its_usual_size(kind):
    plugin = Plugin(kind, "IndexedMaxPool", parser_fields(UNPOOL), BUILD)

    def workspace(n, x_bound=None, y_bound=None):
        x, y = Spec("float32", (n,), bound=x_bound), Spec("float32", (n // 2,), bound=y_bound)
        return plugin.configure([x], [y])

    assert workspace(8) == 0 < workspace(10**7) == workspace(8, (10**7,), (10**7,))


def _unpool(kind, device, phase, indices):
    tensors = [np.ones((1, 2), np.float32), np.array([indices], np.int64)]
    plugin = Plugin(kind, "IndexedUnpool", parser_fields(UNPOOL), phase)
    specs, outputs = specs_of("IndexedUnpool", tensors), [Spec("float32", (1, 4))]
    workspace = Plugin(kind, "IndexedUnpool", plugin.serialize(), BUILD).configure(specs, outputs)
    return enqueue(plugin, tensors, specs, outputs, workspace, device)[0].tolist()


@everywhere
def test_a_bad_index_is_an_error_at_run_time(kind, device):
    with pytest.raises(UnpoolError, match=r"^IndexedUnpool: .*out of range"):
        _unpool(kind, device, RUNTIME, [0, 4])
    assert _unpool(kind, device, RUNTIME, [0, 3]) == [[1, 0, 0, 1]]


@pytest.mark.parametrize(("kind", "device"), ON_GPU)
def test_a_bad_index_does_not_fail_the_builders_timing_runs(kind, device):
    assert _unpool(kind, device, BUILD, [1, -(2**40)]) == [[0, 1, 0, 0]]
