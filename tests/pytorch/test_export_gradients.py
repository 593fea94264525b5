"""`export` of modules that return a gradient, and of ATen's backward operators."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import unpool
from exported import Function, check_export, check_file, only, op_types, sample

aten = torch.ops.aten


def input_gradient(function):
    def gradient(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x).square().sum(), x)[0]

    return gradient


def every_family(rank):
    def function(x):
        x = F.pad(x, (1, 2, -1, 1, 1, 0)[: 2 * rank], mode="reflect")
        x = F.pad(x, (1, 1) * rank, mode="circular")
        y, indices = getattr(F, f"max_pool{rank}d")(x, 2, return_indices=True)
        x = getattr(F, f"max_unpool{rank}d")(y, indices, 2, output_size=x.shape)
        x = F.interpolate(x, scale_factor=3, mode="nearest-exact")
        x = getattr(F, f"max_pool{rank}d")(x, 3, 2, 1)
        return getattr(F, f"adaptive_max_pool{rank}d")(x, 3)

    return function


@pytest.mark.parametrize(
    "shapes",
    [[(2, 3, 10), (3, 3, 13)], [(2, 3, 6, 8), (2, 3, 9, 7)], [(1, 2, 4, 5, 6)]],
    ids=["1D", "2D", "3D"],
)
def test_each_family_has_its_gradient_node(tmp_path, shapes):
    function = input_gradient(every_family(len(shapes[0]) - 2))
    graph, report = check_export(tmp_path, function, *shapes, tolerance=1e-6)
    assert [op for op in op_types(graph) if op.endswith("Grad")] == [
        "AdaptiveMaxPoolGrad",
        "IndexedMaxPoolGrad",
        "NearestUpsampleGrad",
        "IndexedUnpoolGrad",
        "IndexedMaxPoolGrad",
        "BorderPadGrad",
        "ReflectionPadGrad",
    ]
    assert not report.left


def test_overlapping_windows_keep_autograds_gather(tmp_path):
    def function(x):
        y, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        return F.max_unpool2d(y, indices, 3, 2, 1, x.shape)

    shapes = (2, 3, 8, 8), (2, 3, 9, 11)
    graph, report = check_export(tmp_path, input_gradient(function), *shapes, tolerance=1e-6)
    assert "IndexedUnpoolGrad" not in op_types(graph)
    assert [(entry.family, "repeat" in entry.reason) for entry in report.left] == [
        ("max_unpool", True)
    ]
    assert only(graph, "IndexedMaxPoolGrad").inputs[2].producer().op_type == "Shape"


def test_torch_func(tmp_path):
    function = torch.func.grad(lambda x: every_family(1)(x).sum())
    _, report = check_export(tmp_path, function, (2, 3, 10))
    assert len(report.replaced) == 14


def test_backward_through_strided_and_transposed_convolutions(tmp_path):
    class Model(nn.Sequential):
        def forward(self, x):
            x = x.detach().requires_grad_()
            super().forward(x).sum().backward()
            return x.grad

    torch.manual_seed(0)
    layers = nn.Conv1d(4, 4, 2, 3, groups=2), nn.Tanh(), nn.ConvTranspose1d(4, 2, 3, 2, 1, 1)
    model = Model(*layers, nn.MaxPool1d(2))
    check_export(tmp_path, model, (2, 4, 14), (2, 4, 15), (2, 4, 16), tolerance=1e-5)


def test_backward_operators_called_by_name(tmp_path):
    def function(x):
        window = [3, 3], [2, 2], [1, 1], [1, 1], False
        y, indices = aten.max_pool2d_with_indices(x, *window)
        z, places = aten.adaptive_max_pool2d(x, [3, 4])
        padded, doubled = aten.reflection_pad2d(x, [1, 2, 0, 1]), x.repeat(1, 1, 2, 2)
        return [
            aten.max_pool2d_with_indices_backward(y, x, *window, indices),
            aten.adaptive_max_pool2d_backward(z, x, places),
            aten.reflection_pad2d_backward(padded, x, [1, 2, 0, 1]),
            aten.replication_pad2d_backward(padded, x, [1, 2, 0, 1]),
            aten.upsample_nearest2d_backward(doubled, doubled.shape[2:], x.shape, 2.0, 2.0),
            aten._upsample_nearest_exact2d_backward(doubled, doubled.shape[2:], x.shape),
        ]

    graph, _ = check_export(tmp_path, function, (2, 3, 8, 8), (2, 3, 9, 11), tolerance=1e-6)
    assert sum(op.endswith("Grad") for op in op_types(graph)) == 6


@pytest.mark.gpu
def test_an_example_on_the_gpu(tmp_path):
    model, x = Function(input_gradient(every_family(2))), sample((2, 3, 6, 8))
    assert len(unpool.export(model, x.cuda(), tmp_path / "model.onnx").replaced) == 14
    check_file(tmp_path / "model.onnx", model, [x], tolerance=1e-6)
