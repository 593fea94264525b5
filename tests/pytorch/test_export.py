"""`export` of the forward operators, and `translation_table`."""

import logging
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import unpool
from exported import Function, check_export, check_file, only, op_types, sample, varying
from unpool.graph.nodes import UnpoolNode, is_ours
from unpool.models import ENet, SegNet
from unpool.trt.readiness import status

SIZES = {1: [(10,), (13,)], 2: [(8, 10), (9, 11)], 3: [(4, 6, 8), (5, 7, 9)]}


def round_trip(x, rank=2):
    y, indices = getattr(F, f"max_pool{rank}d")(x, 2, return_indices=True)
    return getattr(F, f"max_unpool{rank}d")(y, indices, 2, output_size=x.shape[-rank:])


def every_family(rank, batched=True):
    def module(name, *arguments, **keywords):
        return getattr(nn, f"{name}{rank}d")(*arguments, **keywords)

    def function(x):
        outputs = [
            round_trip(x, rank),
            module("MaxPool", 3, 2, 1, ceil_mode=True)(x),
            *module("MaxPool", 2, 1, dilation=2, return_indices=True)(x),
            *module("AdaptiveMaxPool", 3, return_indices=True)(x),
            F.pad(x, (1, 2, 0, -1, 3, 1)[: 2 * rank], mode="reflect"),
            F.pad(x, (3, -1, 2, 0, 1, 1)[: 2 * rank], mode="replicate"),
            module("CircularPad", 2)(x),
        ]
        if batched:
            outputs.append(nn.Upsample(scale_factor=(2, 3, 1.5)[:rank])(x))
            outputs.append(F.interpolate(x, size=7, mode="nearest-exact"))
        return outputs

    return function


@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize(
    "leading", [[(2, 3)], [(2, 3), (3, 3)], [(3,), (3,)]], ids=["static", "dynamic", "unbatched"]
)
def test_each_call_becomes_one_node(tmp_path, rank, leading):
    shapes = [outer + size for outer, size in zip(leading, SIZES[rank], strict=False)]
    batched = len(leading[0]) == 2
    graph, report = check_export(tmp_path, every_family(rank, batched), *shapes)
    ours = list(filter(is_ours, graph))
    assert len(ours) == (10 if batched else 8) and not report.left
    assert [entry.node_name for entry in report.replaced] == [node.name for node in ours]
    assert {UnpoolNode(node).attributes["spatial_rank"] for node in ours} == {rank}
    assert {node.op_type for node in graph if not is_ours(node)} <= {"Shape"}


def test_adaptive_pools_follow_the_size_of_each_input(tmp_path):
    def function(x):
        return [
            F.adaptive_max_pool3d(x, (2, 4, 4)),
            F.adaptive_max_pool3d(x, (1, None, None)),
            F.adaptive_max_pool3d(x, (x.shape[2] // 2, None, 3)),
            F.adaptive_max_pool1d(x.flatten(2), 23),
            torch.max_pool3d(x, x.shape[2:]),
        ]

    graph, _ = check_export(
        tmp_path, function, (1, 2, 4, 8, 8), (1, 2, 8, 12, 16), (1, 2, 15, 5, 3)
    )
    assert op_types(graph).count("AdaptiveMaxPool") == 5


def test_a_size_after_a_ceil_mode_pool_holds_whether_or_not_a_window_is_dropped(tmp_path):
    def function(x):
        y = F.max_pool1d(x, 2, 2, 1, ceil_mode=True)
        return y.reshape(y.shape[2], -1)

    check_export(tmp_path, function, (1, 2, 8), (1, 2, 9))


@pytest.mark.parametrize("widths", [[50], [10, 26, 50]])
def test_nearest_picks_pytorchs_pixels_and_length(tmp_path, widths):
    def function(x):
        scaled = F.interpolate(x, scale_factor=(1, 2, 2.3))
        return [
            scaled,
            scaled.reshape(scaled.shape[-1], -1),
            F.interpolate(x, size=(2, 3, 64)),
            F.interpolate(x, size=(2, 3, x.shape[-1] + 3)),
            F.interpolate(x, scale_factor=(2.3, 1.7, 1.5), mode="nearest-exact"),
            F.interpolate(x, scale_factor=2.3, recompute_scale_factor=True),
        ]

    graph, _ = check_export(tmp_path, function, *[(1, 2, 10, 3, width) for width in widths])
    assert op_types(graph).count("NearestUpsample") == 5
    assert "Cast" not in op_types(graph)  # TensorRT needs sizes to stay in integers


def test_scaled_lengths_equal_the_double_product_at_every_size(tmp_path):
    factors = [2.3, 0.7, 1.15, 1 / 3, 1.5, math.pi, 224 / 517, 0.0029, 70001.7, 1 + 2**-40]
    function = Function(lambda x: [torch.sym_int(x.shape[1] * factor) for factor in factors])
    path = tmp_path / "model.onnx"
    unpool.export(function, sample((0, 9)), path, dynamic_shapes=varying((0, 9), (0, 10)))
    session = unpool.session(path, ["CPUExecutionProvider"], optimize=False)
    rng = np.random.default_rng(0)
    large = [int(2**bits) for bits in rng.uniform(10, 31, 500)]
    multiples = [n // unit * unit for n in large for unit in (10, 20, 517, 10000)]
    for n in [*range(1, 1000), *large, *multiples, 2**31 - 1]:
        lengths = session.run(None, {"x": np.empty((0, n), np.float32)})
        assert lengths == [math.floor(n * factor) for factor in factors], n


def test_tensorrt_computes_the_scaled_length_too(tmp_path):
    if reason := status().cannot_build:
        pytest.skip(reason)

    def function(x):  # the reshape builds only if the length is 114, and not 115
        return F.interpolate(x, scale_factor=2.3).reshape(2, -1, 19)

    check_export(tmp_path, function, (1, 2, 50), (1, 2, 58))
    unpool.build_engine(tmp_path / "model.onnx", tmp_path / "engine", {"x": (1, 2, 50)})
    with pytest.raises(unpool.UnpoolError):
        unpool.build_engine(tmp_path / "model.onnx", tmp_path / "engine", {"x": (1, 2, 51)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32], ids=str)
def test_types_are_kept(tmp_path, dtype):
    def function(x):
        return [*F.max_pool2d(x, 2, return_indices=True), F.pad(x, (-3, 4, 0, 0), mode="reflect")]

    graph, _ = check_export(tmp_path, function, (2, 3, 6, 6), dtype=dtype)
    assert op_types(graph) == ["IndexedMaxPool", "ReflectionPad"]


def test_unread_indices_are_left_out(tmp_path):
    def function(x):
        return torch.adaptive_max_pool1d(F.max_pool1d(x, 2, return_indices=True)[0], 3)[0]

    graph, _ = check_export(tmp_path, function, (2, 3, 10))
    assert [len(node.outputs) for node in graph] == [1, 1]


def test_an_unpool_shows_the_window_and_size_of_its_pool(tmp_path):
    def function(x):
        y, indices = F.max_pool2d(x + 1, 3, 2, 1, return_indices=True)
        return F.max_unpool2d(y, indices, 2, output_size=x.shape)

    graph, _ = check_export(tmp_path, function, (2, 3, 8, 8), (2, 3, 9, 11))
    pool, node = only(graph, "IndexedMaxPool"), only(graph, "IndexedUnpool")
    assert UnpoolNode(node).attributes.items() <= UnpoolNode(pool).attributes.items()
    assert node.inputs[1] is pool.outputs[1]
    assert node.inputs[2].producer().op_type == "Shape"
    assert node.inputs[2].producer().inputs[0].shape == pool.inputs[0].shape


def test_an_unpool_of_other_indices_keeps_its_own_window(tmp_path):
    def function(x):
        indices = 3 * torch.arange(x.shape[2]).expand(x.shape)
        return F.max_unpool1d(x, indices, 2, 3)

    graph, _ = check_export(tmp_path, function, (2, 3, 4), (2, 3, 7))
    attributes = UnpoolNode(only(graph, "IndexedUnpool")).attributes
    assert (attributes["kernel_shape"], attributes["strides"]) == ([2], [3])


def test_other_calls_stay_standard_and_declined_ones_say_why(tmp_path):
    def function(x):
        return [
            F.pad(x, (x.shape[2] // 3, -x.shape[2] % 4), mode="reflect"),
            F.adaptive_avg_pool1d(x, 1),
            F.pad(x, (1, 2), value=3.0),
            F.interpolate(x, scale_factor=2, mode="linear"),
        ]

    graph, report = check_export(tmp_path, function, (1, 2, 6), (1, 2, 9), tolerance=1e-6)
    ((family, name, reason),) = report.left
    assert (family, graph.node(name).op_type) == ("reflection_pad", "Pad")
    assert "run time" in reason and not report.replaced


def test_an_unpool_written_as_a_scatter_is_replaced(tmp_path):
    def function(x):
        y, indices = F.max_pool2d(x, 2, return_indices=True)
        zeros = torch.zeros_like(x).flatten(2)
        return zeros.scatter_(2, indices.flatten(2), y.flatten(2)).view(x.shape)

    _, report = check_export(tmp_path, function, (1, 3, 6, 8))
    assert [entry.op_type for entry in report.replaced] == ["IndexedMaxPool", "IndexedUnpool"]


def test_ops_selects_families(tmp_path):
    def function(x):
        return round_trip(F.pad(x, (1, 1, 1, 1), mode="reflect"))

    graph, report = check_export(tmp_path, function, (2, 3, 6, 6), ops=["reflection_pad"])
    assert [node.op_type for node in graph if is_ours(node)] == ["ReflectionPad"]
    assert [entry.family for entry in report.replaced] == ["reflection_pad"]


def test_the_portable_target_has_only_standard_operators(tmp_path):
    shapes = (2, 3, 8, 10), (2, 3, 9, 11)
    graph, _ = check_export(tmp_path, every_family(2), *shapes, target="portable")
    assert {node.domain for node in graph} == {""} == set(graph.opset_imports)


def test_calls_inside_a_branch(tmp_path):
    def function(x):
        return torch.cond(x.sum() > 0, round_trip, lambda x: round_trip(-x), (x,))

    _, report = check_export(tmp_path, function, (1, 2, 4, 6))
    assert len(report.replaced) == 4


@pytest.mark.parametrize(
    "make", [lambda: SegNet((4, 8), (1, 1)), lambda: ENet(3, dilations=())], ids=["SegNet", "ENet"]
)
def test_whole_models_with_dynamic_axes(tmp_path, capfd, make):
    torch.manual_seed(0)
    model, path = make().eval(), tmp_path / "a model.onnx"
    inputs = [sample((2, 3, 16, 24)), sample((1, 3, 32, 16))]
    axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unpool.export(model, (inputs[0],), path, input_names=["image"], dynamic_axes=axes)
    assert not caught and capfd.readouterr() == ("", "")
    graph = check_file(path, model, inputs, tolerance=1e-4)
    assert str(graph.inputs[0].shape) == "[batch,3,height,width]"
    assert op_types(graph).count("IndexedUnpool") == 2
    assert list(tmp_path.iterdir()) == [path]


def test_weights_go_where_the_keywords_ask(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.MaxPool2d(2)).eval(), sample((1, 8, 6, 6))
    report = unpool.export(model, x, tmp_path / "m.onnx", external_data=True)
    assert report.data_file == tmp_path / "m.onnx.data"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    check_file(tmp_path / "m.onnx", model, [x], tolerance=1e-5)
    bare = {"export_params": False, "keep_initializers_as_inputs": True}
    unpool.export(model, x, tmp_path / "bare.onnx", **bare)
    graph = ir.load(tmp_path / "bare.onnx").graph
    assert not graph.initializers
    assert [value.name for value in graph.inputs] == ["input", "0.weight", "0.bias"]


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_precision_changes_the_weights_but_not_the_inputs_and_outputs(tmp_path, precision):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.MaxPool2d(2)).eval(), sample((1, 8, 6, 6))
    calibration = x.numpy() if precision == "int8" else None
    unpool.export(model, x, tmp_path / "m.onnx", precision=precision, calibration=calibration)
    graph = check_file(tmp_path / "m.onnx", model, [x], tolerance=0.05)
    weights = max(graph.initializers.values(), key=lambda value: value.const_value.size)
    assert weights.const_value.dtype.name.lower() == precision


def test_an_exported_program_and_the_users_own_translation(tmp_path):
    from onnxscript import opset18

    x, path = sample((2, 3, 9, 11)), tmp_path / "model.onnx"
    program = torch.export.export(Function(lambda x: round_trip(x).relu()), (x,))
    table = {torch.ops.aten.relu.default: lambda x: opset18.Abs(x)}
    unpool.export(program, (), path, custom_translation_table=table)
    graph = check_file(path, lambda x: round_trip(x).abs(), [x])
    assert op_types(graph) == ["IndexedMaxPool", "IndexedUnpool", "Abs"]


@pytest.mark.parametrize("rank", SIZES)
def test_translation_table(tmp_path, rank):
    model, path = Function(every_family(rank)), tmp_path / "model.onnx"
    # PyTorch fixes the length of a 1D pool that has no indices.
    shapes = [(2, 3, *size) for size in SIZES[rank][:rank]]
    inputs = [sample(shape) for shape in shapes]
    table = unpool.translation_table()
    torch.onnx.export(
        model, inputs[0], path, dynamic_shapes=varying(*shapes), custom_translation_table=table
    )
    assert sum(map(is_ours, check_file(path, model, inputs))) == 10


def fails(x):
    F.max_pool1d(x, 2)
    raise ValueError("the model's own fault")


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (fails, {}, r"the layer '1' \(Function\): ValueError: the model's own fault"),
        (lambda x: torch.special.zeta(x, x), {}, r"the layer '1' \(Function\).*zeta"),
        (lambda x: F.max_pool1d(x, x.shape[2] // 4, 1, 0, 2), {}, "'1'.*window depends on a dyn"),
        (
            lambda x: F.interpolate(x, scale_factor=9 / x.shape[2]),
            {},
            "factor depends on a dynamic",
        ),
        (lambda x: F.adaptive_max_pool1d(x, 4), {"ops": "max_pool"}, "adaptive_max_pool"),
        (torch.relu, {"ops": ["pooling"]}, "no family 'pooling'"),
        (torch.relu, {"precision": "int8"}, "needs typical inputs"),
        (torch.relu, {"target": "fast"}, "no target 'fast'"),
        (torch.relu, {"dynamo": False}, "dynamo=True"),
        (torch.relu, {"verify": True}, "unpool.verify"),
        (torch.relu, {"opset": 18}, "unexpected keyword argument 'opset'"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(tmp_path, function, keywords, message):
    model, path = nn.Sequential(nn.Conv1d(2, 2, 1), Function(function)).eval(), tmp_path / "m.onnx"
    path.write_bytes(b"before")

    def state():
        return [
            list(vars(model)),
            [id(parameter) for parameter in model.parameters()],
            torch._C._len_torch_function_stack(),
            torch._C._len_torch_dispatch_stack(),
            torch.is_grad_enabled(),
            torch.compiler.is_compiling(),
            torch.onnx.is_in_onnx_export(),
            torch.backends.mkldnn.enabled,
            torch.get_rng_state().tolist(),
            logging.getLogger("torch.onnx._internal.exporter._registration").level,
        ]

    before, dynamic = state(), varying((1, 2, 8), (1, 2, 9))
    with pytest.raises(unpool.UnpoolError, match=message):
        unpool.export(model, sample((1, 2, 8)), path, dynamic_shapes=dynamic, **keywords)
    assert state() == before
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"before"


def test_two_threads_export_one_model_and_leave_it_as_it_was(tmp_path):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.MaxPool1d(2)).eval(), sample((1, 2, 8))
    paths, weight = [tmp_path / "1.onnx", tmp_path / "2.onnx"], model[0].weight
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda path: unpool.export(model, x, path), paths))
    assert "forward" not in vars(model) and model[0].weight is weight
    assert torch.backends.mkldnn.enabled and not torch.compiler.is_exporting()
    for path in paths:
        check_file(path, model, [x], tolerance=1e-6)


def test_a_wrong_model_or_path_is_named(tmp_path):
    with pytest.raises(unpool.UnpoolError, match="not function"):
        unpool.export(round_trip, sample((1, 2, 4, 4)), tmp_path / "m.onnx")
    with pytest.raises(unpool.UnpoolError, match="no folder"):
        unpool.export(Function(round_trip), sample((1, 2, 4, 4)), tmp_path / "none" / "m.onnx")
