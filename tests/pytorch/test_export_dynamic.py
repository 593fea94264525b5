"""No export keeps the example's size in a call while the file claims a dynamic one."""

import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import unpool
from exported import Function, check_export, check_file, op_types, sample
from unpool.trt.readiness import status


def test_pyramid_pooling_whose_windows_follow_the_input(tmp_path):
    def function(x):
        half = [(n + 1) // 2 for n in x.shape[2:]]
        kernel, stride = [(n + 2) // 3 for n in x.shape[2:]], [n // 3 for n in x.shape[2:]]
        return [
            F.max_pool2d(x, half, half, ceil_mode=True),
            *F.max_pool2d(x.round(), kernel, stride, 1, return_indices=True),
            *F.max_pool2d(x, x.shape[2:], return_indices=True),
            F.avg_pool2d(x, x.shape[2:]),
            F.avg_pool2d(x, kernel, stride),
        ]

    shapes = (1, 2, 13, 19), (1, 2, 18, 21), (1, 2, 6, 8)
    graph, report = check_export(tmp_path, function, *shapes, tolerance=1e-6)
    assert op_types(graph).count("AdaptiveMaxPool") == 3 and not report.left


def averages(x):
    return [
        F.adaptive_avg_pool2d(x, 6),
        F.adaptive_avg_pool2d(x, (None, 2)),
        F.adaptive_avg_pool1d(x.flatten(2), 5),
        F.adaptive_avg_pool3d(x, (2, 3, 4)),
        F.interpolate(x, scale_factor=(0.7, 2.3), mode="area"),
    ]


def pads(x):
    height, width = -x.shape[2] % 8, -x.shape[3] % 8
    halves = width // 2, width - width // 2, height - height // 2, height // 2
    return [
        F.pad(x, (2, width, 0, height), "reflect"),
        F.pad(x, halves, "replicate"),
        F.pad(x, (width, 1, 0, 0), "circular"),
    ]


@pytest.mark.parametrize("as_program", [False, True], ids=["module", "program"])
def test_average_pools_and_pads_follow_the_input(tmp_path, as_program):
    model = Function(lambda x: [*averages(x), *pads(x), F.adaptive_avg_pool2d(x, 1)])
    inputs = [sample((1, 3, *size)) for size in [(13, 19), (16, 16), (21, 50), (10, 9)]]
    options = {"dynamic_shapes": ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)}
    source = torch.export.export(model, (inputs[0],), **options) if as_program else model
    report = unpool.export(source, inputs[0], tmp_path / "m.onnx", **options)
    check_file(tmp_path / "m.onnx", model, inputs, tolerance=1e-6)
    assert [each.op_type for each in report.replaced] == ["AdaptiveAvgPool"] * 5 + ["PadToSize"] * 3
    assert not report.left


def test_their_gradients_follow_it_too(tmp_path):
    def gradient(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(averages(pads(x)[1])[0].square().sum(), x)[0]

    graph, _ = check_export(tmp_path, gradient, (1, 3, 13, 19), (1, 3, 16, 9), tolerance=1e-6)
    assert {"AdaptiveAvgPoolGrad", "PadToSizeGrad"} <= set(op_types(graph))


def test_a_transposed_convolution_with_an_output_size(tmp_path):
    """ENet's decoder step, as it is published."""
    torch.manual_seed(0)
    convolution = nn.ConvTranspose2d(3, 3, 2, 2)

    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = convolution

        def forward(self, x):
            y, indices = F.max_pool2d(x, 2, return_indices=True)
            unpooled = F.max_unpool2d(y, indices, 2, output_size=x.size())
            return unpooled + self.convolution(y, output_size=x.size())

    shapes = (1, 3, 16, 24), (1, 3, 17, 9), (1, 3, 6, 11)
    check_export(tmp_path, Step(), *shapes, tolerance=1e-5)


def with_table(function, shape, dimension, path):
    table = unpool.translation_table()
    options = {"dynamic_shapes": ({2: dimension},), "custom_translation_table": table}
    torch.onnx.export(Function(function), sample(shape), path, verbose=False, **options)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.adaptive_max_pool2d(x, (None, 2)), (1, 2, 6, 8)),
        (lambda x: F.max_pool1d(x, 2), (1, 2, 6)),
        (lambda x: F.avg_pool2d(x, x.shape[2:]), (1, 2, 6, 8)),
    ],
)
def test_an_axis_that_pytorch_has_fixed_is_static_in_the_file(tmp_path, function, shape):
    with pytest.warns(UserWarning, match="fixed axis 2 of 'x' at 6"):
        with_table(function, shape, Dim.AUTO, tmp_path / "m.onnx")
    graph = check_file(tmp_path / "m.onnx", function, [sample(shape)], tolerance=1e-6)
    assert graph.inputs[0].shape == shape


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, (x.shape[2] // 2, 2)),
        lambda x: F.avg_pool2d(x, (x.shape[2] // 2, 2)),
        lambda x: F.adaptive_max_pool2d(F.max_pool2d(x, 2), (None, 2)),
    ],
)
def test_a_program_with_a_fixed_window_is_refused(tmp_path, function):
    shapes = ({2: Dim.DYNAMIC},)
    program = torch.export.export(
        Function(function), (sample((1, 2, 10, 8)),), dynamic_shapes=shapes
    )
    with pytest.raises(unpool.UnpoolError, match=r"depends on a dynamic size.* fixed it at 5"):
        unpool.export(program, (), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, size=(int(x.shape[2] / 2), 3)),
        lambda x: F.interpolate(x, size=(int(x.shape[2] / 2), 3), mode="bilinear"),
        lambda x: F.max_pool2d(x, int(x.shape[2] // 2)),
    ],
)
def test_a_size_that_the_model_turned_into_an_int_is_refused(tmp_path, function):
    with pytest.raises(unpool.UnpoolError, match=r"fixed it at 5.*without int\(\)"):
        check_export(tmp_path, function, (1, 2, 10, 8), (1, 2, 14, 8))


def test_the_table_refuses_a_fixed_window(tmp_path):
    def function(x):
        return F.max_pool2d(x, (x.shape[2] // 2, 2))

    with pytest.raises(torch.onnx.OnnxExporterError, match="fixed it at 5"):
        with_table(function, (1, 2, 10, 8), "height", tmp_path / "m.onnx")


@pytest.mark.parametrize("pool", [F.adaptive_max_pool2d, F.adaptive_avg_pool2d])
def test_an_adaptive_pool_left_to_pytorch_needs_a_static_size(tmp_path, pool):
    function, keywords = lambda x: pool(x, 4), {"ops": "max_pool", "tolerance": 1e-6}
    if pool is F.adaptive_avg_pool2d or torch.__version__ >= "2.13":  # 2.11 cannot export the other
        check_export(tmp_path, function, (2, 2, 8, 8), (3, 2, 8, 8), **keywords)
    with pytest.raises(unpool.UnpoolError, match=pool.__name__.removesuffix("2d")):
        check_export(tmp_path, function, (2, 2, 8, 8), (2, 2, 9, 8), **keywords)


def test_so_does_one_in_a_program(tmp_path):
    model, shapes = Function(lambda x: F.adaptive_max_pool2d(x, 6)), ({2: Dim.DYNAMIC},)
    program = torch.export.export(model, (sample((1, 2, 16, 16)),), dynamic_shapes=shapes)
    with pytest.raises(unpool.UnpoolError, match="add adaptive_max_pool to `ops`"):
        unpool.export(program, (), tmp_path / "m.onnx", ops=[])


@pytest.mark.parametrize("second", [(9, 11), (8, 10)], ids=["unequal", "equal"])
def test_equal_axis_names_do_not_make_sizes_equal(tmp_path, second):
    class Model(nn.Module):
        def forward(self, x, like):
            y, indices = F.max_pool2d(x, 2, return_indices=True)
            return F.max_unpool2d(y, indices, 2, output_size=like.shape[-2:])

    model, path, axes = Model().eval(), tmp_path / "m.onnx", {2: "height", 3: "width"}
    x, like = sample((1, 2, 8, 10)), sample((1, 2, 9, 11))
    unpool.export(model, (x, sample((1, 2, *second))), path, dynamic_shapes=(axes, axes))
    names = "height_2,width_2" if second == (9, 11) else "height,width"
    assert str(ir.load(path).graph.inputs[1].shape) == f"[1,2,{names}]"
    session = unpool.session(path, ["CPUExecutionProvider"], optimize=False)
    (found,) = session.run(None, {"x": x.numpy(), "like": like.numpy()})
    assert found.tolist() == model(x, like).tolist()


def test_tensorrt_builds_windows_and_pads_that_follow_the_input(tmp_path):
    if reason := status().cannot_build:
        pytest.skip(reason)

    def function(x):
        half = [(n + 1) // 2 for n in x.shape[2:]]
        return [F.max_pool2d(x, half, half, ceil_mode=True), *pads(x), averages(x)[0]]

    check_export(tmp_path, function, (1, 2, 13, 19), (1, 2, 18, 21), tolerance=1e-6)
    shapes = {"x": ((1, 2, 9, 9), (1, 2, 13, 19), (1, 2, 40, 40))}
    unpool.build_engine(tmp_path / "model.onnx", tmp_path / "model.engine", shapes)
    assert (tmp_path / "model.engine").stat().st_size > 0
