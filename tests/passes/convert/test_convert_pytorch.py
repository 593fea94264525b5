"""`convert` on what PyTorch's two exporters write."""

import io
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import unpool
from converting import TARGETS, assert_same, attributes, converted, only, op_types, random, run
from unpool import models

STOCK = {"MaxPool", "ScatterND", "GatherND", "Resize", "Pad"}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def dynamo(module, x, axes):
    """The export without and with the exporter's optimiser."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            (torch.from_numpy(x),),
            dynamic_shapes=(axes,),
            optimize=False,
            verbose=False,
        )
        raw = program.model_proto
        program.optimize()
    return [raw, program.model_proto]


def legacy(module, x, axes):
    results = []
    for opset in (11, 17):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module,
                (torch.from_numpy(x),),
                file := io.BytesIO(),
                dynamo=False,
                opset_version=opset,
                input_names=["x"],
                dynamic_axes={"x": list(axes)},
            )
        results.append(onnx.load_from_string(file.getvalue()))
    return results


def round_trip(rank, *window, sized=True, **options):
    def function(x):
        pool, unpool = (getattr(functional, f"max_{op}{rank}d") for op in ("pool", "unpool"))
        y, indices = pool(x, *window, return_indices=True, **options)
        return unpool(-y, indices, *window, output_size=x.shape[-rank:] if sized else None)

    return function


def interpolate(mode="nearest", **options):
    return lambda x: functional.interpolate(x, mode=mode, **options)


def grown(mode):
    return lambda x: functional.interpolate(x, size=(x.shape[2] + 3, 20), mode=mode)


def indexed(x):
    return functional.max_pool2d(x, 3, 2, 1, (1, 2), return_indices=True)


LINE, IMAGE, VOLUME = (2, 3, 11), (2, 3, 9, 11), (2, 3, 5, 7, 9)
BOTH = (dynamo, legacy)
CASES = {
    "unpool-1d": (round_trip(1, 2), LINE, [dynamo]),
    "unpool-1d-unbatched": (round_trip(1, 2), LINE[1:], [dynamo]),
    "unpool-2d-one-plane": (round_trip(2, 2), (1, 1, 9, 11), [dynamo]),
    "unpool-2d-overlapping": (round_trip(2, 3, 2, 1, sized=False), IMAGE, [dynamo]),
    "unpool-2d-ceil": (round_trip(2, 2, ceil_mode=True), IMAGE, [dynamo]),
    "unpool-3d-unbatched": (round_trip(3, 2), VOLUME[1:], [dynamo]),
    "indices": (indexed, IMAGE, BOTH),
    "ceil-drops-a-window": (
        lambda x: functional.max_pool1d(x, 2, 2, 1, ceil_mode=True),
        LINE,
        BOTH,
    ),
    "nearest-factor-2.3": (interpolate(scale_factor=(1, 2, 2.3)), (2, 3, 3, 4, 50), BOTH),
    "nearest-26-to-64": (interpolate(size=(3, 5, 64)), (2, 3, 3, 4, 26), BOTH),
    "nearest-computed-size": (grown("nearest"), IMAGE, BOTH),
    "nearest-recomputed": (interpolate(scale_factor=1.5, recompute_scale_factor=True), LINE, BOTH),
    "exact-1d": (interpolate("nearest-exact", scale_factor=1.5), LINE, [dynamo]),
    "exact-2d": (grown("nearest-exact"), IMAGE, [dynamo]),
    "exact-3d": (interpolate("nearest-exact", scale_factor=2), VOLUME, [dynamo]),
    "reflect-and-crop": (lambda x: functional.pad(x, (-3, 4), mode="reflect"), (2, 3, 6), BOTH),
}


@cache
def exports(name, dynamic):
    function, shape, exporters = CASES[name]
    axes = {i: torch.export.Dim.AUTO for i, n in enumerate(shape) if dynamic and i != 1 and n > 1}
    axes |= {len(shape) - 1: torch.export.Dim.AUTO} if dynamic else {}
    return [m for export in exporters for m in export(Function(function), random(*shape), axes)]


def check(name, dynamic, model, target):
    function, shape, _ = CASES[name]
    result, report = converted(model, target=target)
    assert report.replaced and not report.left
    if target == "default":
        assert not STOCK & set(op_types(result.graph))
    if target == "default" and name.startswith("unpool"):
        pool, unpool = (only(result.graph, op) for op in ("IndexedMaxPool", "IndexedUnpool"))
        assert unpool.input[1] == pool.output[1]
        assert attributes(unpool)["strides"] == attributes(pool)["strides"]
        assert ("output_size" in attributes(unpool)) != dynamic
    for x in [random(*shape), random(*shape[:-1], shape[-1] + 10)][: 1 + dynamic]:
        expected = function(torch.from_numpy(x))
        assert_same(run(result, x), expected if isinstance(expected, tuple) else [expected])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_exports_equal_pytorch(name, dynamic):
    for model in exports(name, dynamic):
        check(name, dynamic, model, "default")
    check(name, dynamic, model, TARGETS[1])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_slimmed_exports(name, dynamic):
    onnxslim = pytest.importorskip("onnxslim")
    for model in exports(name, dynamic):
        slim = onnxslim.slim(onnx.load_from_string(model.SerializeToString()))
        slim.producer_name = "onnxslim"
        if name.startswith("exact") and dynamic:  # onnxslim can round the ratio down to 0
            x = random(*CASES[name][1])
            assert_same(run(converted(slim)[0], x), run(slim, x))
        else:
            check(name, dynamic, slim, "default")


def test_float16_ties_and_nan_follow_pytorch():
    x = random(*IMAGE).round().astype(np.float16)
    x[0, 0, 1, 1] = np.nan
    result, _ = converted(dynamo(Function(indexed), x, {})[1])
    assert_same(run(result, x), indexed(torch.from_numpy(x)))


def test_a_gather_with_other_indices_stays():
    model = onnx.load_from_string(exports("exact-2d", False)[1].SerializeToString())
    (grid,) = model.graph.initializer
    original = onnx.numpy_helper.to_array(grid)
    one_off, reversed_rows = original.copy(), original[::-1]
    one_off[3, 3, 1] += 1
    for array in (one_off, reversed_rows, original - 1):
        grid.CopyFrom(onnx.numpy_helper.from_array(array, grid.name))
        result, report = converted(model)
        assert report.left and "GatherND" in op_types(result.graph)


@cache
def network(name):
    torch.manual_seed(0)
    module = models.SegNet((4, 8, 8), (1, 1, 1)) if name == "SegNet" else models.ENet(dilations=())
    axes = {2: 8 * torch.export.Dim("h", min=4), 3: 8 * torch.export.Dim("w", min=4)}
    if name == "SegNet":
        axes = dict.fromkeys(axes, torch.export.Dim.AUTO)
    return dynamo(module, random(1, 3, 32, 48), axes)[1]


@pytest.mark.parametrize("target", ["default", "portable"])
@pytest.mark.parametrize("name", ["SegNet", "ENet"])
def test_networks_keep_their_result(name, target):
    result, report = converted(network(name), target=target)
    assert not report.left
    x = random(1, 3, 40, 56)
    assert_same(run(result, x), run(network(name), x))
    makers = {output: node for node in result.graph.node for output in node.output}
    for node in result.graph.node:
        if node.op_type == "IndexedUnpool":
            values, pool, sliced = (makers[value] for value in node.input)
            assert values.op_type != "Reshape"
            # ENet's file computes sizes that are only its pools' at multiples of 8.
            if name == "SegNet":
                assert makers[sliced.input[0]].input[0] == pool.input[0]


@pytest.mark.parametrize("target", ["default", "portable"])
@pytest.mark.parametrize("name", ["SegNet", "ENet"])
def test_converted_networks_build_in_tensorrt(name, target, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    unpool.convert(network(name).SerializeToString(), tmp_path / "m.onnx", target=target)
    shapes = {"x": ((1, 3, 32, 32), (1, 3, 32, 48), (1, 3, 64, 64))}
    unpool.build_engine(tmp_path / "m.onnx", tmp_path / "m.engine", shapes)
    assert (tmp_path / "m.engine").stat().st_size


@pytest.mark.parametrize("name", ["nearest-factor-2.3", "exact-2d", "unpool-2d-overlapping"])
def test_tensorrt_takes_computed_sizes(name, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    shape = CASES[name][1]
    unpool.convert(exports(name, True)[1].SerializeToString(), tmp_path / "m.onnx")
    shapes = {"x": (shape, shape, (*shape[:-1], 80))}
    unpool.build_engine(tmp_path / "m.onnx", tmp_path / "m.engine", shapes)
    assert (tmp_path / "m.engine").stat().st_size
