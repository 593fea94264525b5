"""The `Convolution` operator against PyTorch, in each of the ways in which cuDNN can run it."""

import importlib.util
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from unpool import UnpoolError, native
from unpool.native import direct

MODES = ("reflect", "replicate", "circular")
ACTIVATIONS = {
    0: lambda x, slope: x,
    1: lambda x, slope: x.relu(),
    2: lambda x, slope: torch.where(x < 0, x * slope, x),
    3: lambda x, slope: functional.elu(x),
    4: lambda x, slope: functional.silu(x),
    6: lambda x, slope: x.sigmoid(),
    7: lambda x, slope: x.relu().minimum(slope),
}


@dataclass
class Layer:
    size: tuple = (13, 17)
    channels: tuple = (16, 24)
    kernel: int = 3
    stride: int = 1
    dilation: int = 1
    pads: tuple = (1, 1)
    groups: int = 1
    transposed: bool = False
    stage: str = "bias"
    residual: int = 0  # the stage that adds it
    post: bool = False  # a second stage, which is the first one again
    activation: int = 1
    border: tuple = (0, 0)
    mode: int = 0
    batch: int = 2

    def attributes(self, dtype, **more):
        rank = len(self.size)
        more |= {"post_activation": self.activation} if self.post else {}
        return more | {
            "spatial_rank": rank,
            "inner_axes": 1,
            "float16": int(dtype is torch.float16),
            "channels": self.channels[0],
            "output_channels": self.channels[1],
            "groups": self.groups,
            "kernel_shape": [self.kernel] * rank,
            "strides": [self.stride] * rank,
            "dilations": [self.dilation] * rank,
            "window_pads": [pad for pad in self.pads for _ in range(rank)],
            "transposed": int(self.transposed),
            "output_padding": [(self.stride - 1) * self.transposed] * rank,
            "stage_input": ("", "bias", "coefficients").index(self.stage),
            "residual_stage": self.residual,
            "activation": self.activation,
            "pads": [pad for pad in self.border for _ in range(rank)],
            "mode": self.mode,
        }

    def example(self, dtype, device):
        """Return the node's inputs, of which x holds a NaN, and the result in float64."""
        generator = torch.Generator().manual_seed(0)

        def random(*shape, scale=1.0):
            return (torch.randn(shape, generator=generator) * scale).to(device, dtype).double()

        rank, (inputs, outputs) = len(self.size), self.channels
        first, second = self.channels if self.transposed else (outputs, inputs)
        x = random(self.batch, inputs, *self.size)
        taps = self.kernel**rank * inputs / self.groups
        w = random(first, second // self.groups, *[self.kernel] * rank, scale=taps**-0.5)
        y, reached = self.convolve(x, w), torch.zeros_like(x)
        x.view(-1)[0], reached.view(-1)[0] = np.nan, 1
        y[self.convolve(reached, torch.ones_like(w)) > 0.5] = np.nan
        rows = torch.stack([random(outputs), random(outputs), random(outputs).tanh().abs()])
        if self.stage != "coefficients":
            rows[0], rows[1] = 1, rows[1] * (self.stage == "bias")
        if self.activation == 3:
            rows[2] = 1
        scale, shift, slope = rows.view(3, -1, *[1] * rank)
        residual = random(*y.shape)
        for stage in range(1, 2 + self.post):
            y = y * scale + shift + residual * (stage == self.residual)
            y = ACTIVATIONS[self.activation](y, slope)
        y = functional.pad(y, self.border * rank, MODES[self.mode])
        x, w, residual = (t.movedim(1, -1).to(dtype).contiguous() for t in (x, w, residual))
        bias = rows[1].to(dtype) if self.stage == "bias" else None
        coefficients = rows[None].float() if self.stage == "coefficients" else None
        more = [residual if self.residual else None, coefficients if self.post else None]
        return [x, w, bias, coefficients, *more], y.movedim(1, -1)

    def convolve(self, x, w):
        rank = len(self.size)
        strides, dilations, zeros = [self.stride] * rank, [self.dilation] * rank, [0] * rank
        if not self.transposed:
            x = functional.pad(x, self.pads * rank)
            return torch.convolution(
                x, w, None, strides, zeros, dilations, False, zeros, self.groups
            )
        pads, extra = [self.pads[0]] * rank, [self.stride - 1] * rank
        return torch.convolution(x, w, None, strides, pads, dilations, True, extra, self.groups)


LAYERS = {
    "bare": Layer(stage="", activation=0),
    "bias": Layer(activation=0),
    "bias and ReLU": Layer(),
    "ReLU alone": Layer(stage=""),
    "residual": Layer(residual=1),
    "odd channels": Layer(channels=(5, 7), residual=1),
    "one pixel": Layer(size=(1, 1), batch=1),
    "pointwise": Layer(kernel=1, pads=(0, 0), residual=1),
    "strided": Layer(stride=2),
    "dilated": Layer(dilation=3, pads=(3, 3)),
    "a pad that is not reached": Layer(size=(14, 18), stride=2, pads=(1, 0)),
    "widely dilated": Layer(size=(300,), channels=(256, 256), dilation=9, pads=(0, 0), batch=8),
    "unequal pads": Layer(size=(14, 18), stride=2, pads=(0, 1)),
    "unequal pads, depthwise": Layer(channels=(6, 6), groups=6, pads=(0, 2)),
    "groups": Layer(groups=2),
    "depthwise": Layer(channels=(16, 16), groups=16, stage="coefficients", activation=7),
    "1D": Layer(size=(40,), border=(3, 3)),
    "3D": Layer(size=(5, 6, 7), residual=1),
    "transposed": Layer(transposed=True, stride=2),
    "transposed groups": Layer(transposed=True, groups=2, size=(4, 5, 6), border=(1, 1)),
    "two stages": Layer(stage="coefficients", residual=2, post=True),
    "sigmoid": Layer(stage="coefficients", activation=6),
    "a border alone": Layer(stage="", activation=0, border=(1, 1)),
    "reflected": Layer(border=(2, 2)),
    "reflected, strided": Layer(border=(1, 1), stride=2),
    "reflected, odd channels": Layer(channels=(8, 3), border=(1, 1)),
    "replicated, 3D": Layer(size=(4, 5, 6), border=(2, 0), mode=1),
    "circular": Layer(border=(1, 3), mode=2),
}
LARGE = {"size": (96, 96), "channels": (32, 64), "batch": 8, "stage": "coefficients"}
COMPILED = {
    "PReLU and residual": Layer(**LARGE, activation=2, residual=1),
    "ELU and border": Layer(**LARGE, activation=3, border=(1, 1)),
    "two stages": Layer(**LARGE, activation=2, residual=2, post=True),
    "bare": Layer(**LARGE | {"stage": ""}, activation=0),
    "bias, residual and ReLU": Layer(**LARGE | {"stage": "bias"}, residual=1),
    "SiLU": Layer(**LARGE, activation=4),
    "capped ReLU": Layer(**LARGE, activation=7, kernel=1, pads=(0, 0)),
}


def check(layer, dtype, **settings):
    inputs, expected = layer.example(dtype, "cuda")
    attributes = layer.attributes(dtype, **settings)
    (first,), (second,) = (direct.run("Convolution", attributes, *inputs) for _ in range(2))
    exact = dtype is torch.float32 and not settings.get("tf32")
    tolerance = 3e-5 if exact else 8e-3
    assert first.dtype is dtype
    assert first.isnan()[expected.isnan()].all()
    # An engine that pads its window with zero weights takes the NaN to a few more pixels.
    kept = ~first.isnan()
    assert kept[1:].all()
    torch.testing.assert_close(first.double()[kept], expected[kept], rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("timed", [0, 1])
@pytest.mark.parametrize(("dtype", "tf32"), [(torch.half, 0), (torch.float, 0), (torch.float, 1)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_equals_pytorch(name, dtype, tf32, timed):
    check(LAYERS[name], dtype, tf32=tf32, timed=timed)


@pytest.mark.gpu
@pytest.mark.parametrize("name", COMPILED)
def test_a_layer_that_cudnn_may_compile_equals_pytorch(name):
    layer = COMPILED[name]
    check(layer, torch.half, timed=1, expected_batch=layer.batch, expected_size=list(layer.size))


@pytest.mark.gpu
def test_one_node_serves_many_sizes_and_threads():
    def run(size):
        with torch.cuda.stream(torch.cuda.Stream()):
            check(Layer(size=(size, size + 3), border=(1, 1)), torch.half, timed=1)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(run, [*range(4, 44, 2), 200, 4]))) == 22


@pytest.mark.parametrize(
    ("position", "shape", "message"),
    [
        (0, (2, 13, 17, 8), r"'x' must have shape \[2, 13, 17, 16\]"),
        (0, (2, 0, 17, 16), "the input has shape"),
        (1, (24, 3, 3, 8), r"'weights' must have shape \[24, 3, 3, 16\]"),
        (2, (23,), r"'bias' must have shape \[24\]"),
        (3, (1, 3, 24), "'stage_input' names"),
        (4, (2, 13, 17, 23), "as many elements as 'y'"),
        (4, (2 * 13 * 17 * 24,), "runs only on a GPU"),
    ],
)
def test_bad_operands_are_refused(position, shape, message):
    layer = LAYERS["residual"]
    inputs, _ = layer.example(torch.float, "cpu")
    inputs[position] = torch.zeros(shape)
    with pytest.raises(UnpoolError, match=message):
        direct.run("Convolution", layer.attributes(torch.float), *inputs)


@pytest.mark.parametrize("name", LAYERS)
def test_the_shape_rule_is_pytorchs(name):
    inputs, expected = LAYERS[name].example(torch.float, "cpu")
    node = native.Node("Convolution", LAYERS[name].attributes(torch.float))
    given = [None if t is None else native.Tensor.of(None, 1, t.shape) for t in inputs]
    (output,) = node.infer(given)
    assert tuple(output.shape[: output.rank]) == expected.shape


@pytest.mark.parametrize(("stride", "has_room_for_a_copy"), [(1, False), (2, True)])
def test_only_an_unusual_layer_asks_for_scratch_memory_of_its_own_size(stride, has_room_for_a_copy):
    layer = Layer(size=(48, 96, 96), channels=(32, 64), stride=stride, stage="", activation=0)
    node = native.Node("Convolution", layer.attributes(torch.float, tf32=1))
    shapes = (8, *layer.size, 32), (64, 3, 3, 3, 32)
    inputs = [native.Tensor.of(None, 1, shape) for shape in shapes]
    workspace = node.workspace_size(inputs, node.infer(inputs))
    assert (workspace > 4 * np.prod(shapes[0])) == has_room_for_a_copy


def test_our_constants_are_those_of_cudnns_header():
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else []
    headers = [path for folder in folders for path in Path(folder).glob("cudnn/*/cudnn_graph.h")]
    ours = Path(__file__).parents[2] / "kernels" / "cudnn" / "library.h"
    if not headers:
        pytest.skip("cuDNN's header is not installed: install nvidia-cudnn-cu13")
    theirs = dict(
        re.findall(r"CUDNN_(\w+)(?: +CUDNN_DEPRECATED_ENUM)? += (\d+)", headers[0].read_text())
    )
    named = re.findall(r"k\w+(?: = |\{)(\d+)[^/\n]*// (\w+)", ours.read_text())
    assert len(named) > 80
    assert [name for value, name in named if theirs[name] != value] == []
