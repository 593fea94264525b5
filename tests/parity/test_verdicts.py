"""Right models pass and wrong ones fail, at mixed scales and in every precision.

Each model is written once, with a flag that plants its fault. The file that is checked comes from
the right or from the wrong module, and the reference is the right module or its stock file.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import unpool
from backends import CPU, CUDA
from onnx_text import traced
from unpool.passes.convert import convert_model
from unpool.passes.precision import apply_precision


class Net(nn.Module):
    """Convolutions of 8 channels for `function` to use. The first takes the image."""

    def __init__(self, function, wrong, dtype, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.function, self.wrong = function, wrong
        self.c = nn.ModuleList(nn.Conv2d(8 if i else 3, 8, 3, padding=1) for i in range(4))
        for convolution in self.c:
            nn.init.kaiming_normal_(convolution.weight)
        self.to(dtype).eval()

    def forward(self, x):
        return self.function(self.c, x, self.wrong)


def up(x):
    return F.interpolate(x, scale_factor=2)


def scatter(x, indices):
    """`max_unpool2d(x, indices, 2)`, for which the TorchScript exporter has no operator."""
    zeros = torch.zeros_like(up(x))
    return zeros.flatten(2).scatter(2, indices.flatten(2), x.flatten(2)).view_as(zeros)


def inverted_scores(c, x, wrong):
    y = up(c[0](x)).sigmoid()
    return torch.cat([y[:, :4] * 640, 1 - y[:, 4:] if wrong else y[:, 4:]], 1)


def weaker_scores(c, x, wrong):
    y = c[1](c[0](x).relu()).sigmoid()
    return torch.cat([y[:, :7] * 640, y[:, 7:] * (0.8 if wrong else 1)], 1)


def negated_under_a_mask(c, x, wrong):
    y = up(c[0](x))
    return (-y if wrong else y).masked_fill(torch.arange(48) < 30, -1e4)


def faint_mask(c, x, wrong):
    return (up(c[0](x)) - (9.5 if wrong else 10)).sigmoid()


def byte_image(c, x, wrong):
    return (c[0](x).sigmoid() * (235 if wrong else 255)).to(torch.uint8)


def class_map(c, x, wrong):
    y = c[1](c[0](x).relu())
    return (y[:, :7] if wrong else y).argmax(1)


def thresholded(c, x, wrong):
    return c[0](x).sigmoid() > (0.6 if wrong else 0.5)


def segnet(c, x, wrong):
    a, i = F.max_pool2d(c[0](x).relu(), 2, return_indices=True)
    b, j = F.max_pool2d(c[1](a).relu(), 2, return_indices=True)
    y = scatter(c[2](b).relu(), j.flip(1) if wrong else j)
    return c[3](scatter(c[1](y).relu(), i))


def overlapping_pools(c, x, wrong):
    y = c[0](x)
    indices = F.max_pool2d(y.abs() if wrong else y, 3, 2, 1, return_indices=True)[1]
    return c[2](y).flatten(2).gather(2, indices.flatten(2))


def wrong_border(c, x, wrong):
    return c[1](F.pad(c[0](x), (1, 1, 1, 1), "replicate" if wrong else "reflect"))


def one_wrong_pixel(c, x, wrong):
    change = torch.zeros(1, 8, 16, 24, dtype=x.dtype)
    change[0, 3, 5, 7] = 1
    y = c[1](c[0](x).relu())
    return y + change if wrong else y


def tiny_values(c, x, wrong):
    return F.leaky_relu(c[0](x), 0.2 if wrong else 0.1) * 1e-3


def large_offset(c, x, wrong):
    return c[0](x) * (3 if wrong else 1) + 30


def cancellation(c, x, wrong):
    y = c[0](x)
    return (y + 4) - (F.avg_pool2d(y, 3, 1, 1, count_include_pad=not wrong) + 4)


def classifier(c, x, wrong):
    y = F.max_pool2d(c[1](c[0](x).relu()), 2)
    return y.mean((2, 3)).mul(0.7 if wrong else 1).softmax(1)


def normalized(c, x, wrong):
    y = F.instance_norm(c[0](x), eps=1 if wrong else 1e-5)
    return c[1](up(F.gelu(y))).tanh()


def peaks(c, x, wrong):
    heat = c[0](x).sigmoid()
    size = 5 if wrong else 3
    return heat * (F.max_pool2d(heat, size, 1, size // 2) == heat)


def attention(c, x, wrong):
    y = c[0](x).flatten(2)
    return (y.transpose(1, 2) @ y / (4 if wrong else 8)).softmax(2) @ y.transpose(1, 2)


def slightly_off(c, x, wrong):
    return c[1](c[0](x).relu()) * (1.001 if wrong else 1)


def without_convolutions(c, x, wrong):
    return F.max_pool2d(x * x - x, 2) / (3.0001 if wrong else 3)


def copy(c, x, wrong):
    return F.pad(up(F.max_pool2d(x, 2)), (1, 0, 0, 0) if wrong else (0, 1, 0, 0), "reflect")


# "to float16" is a float32 reference, and a file that was cast after its export.
EVERYWHERE = ("float32", "float16", "to float16")
MODELS = {
    inverted_scores: ("float32", "float16", "to bfloat16", "to int8"),
    weaker_scores: EVERYWHERE,
    negated_under_a_mask: ("float32", "to float16"),
    faint_mask: ("float32", "to float16"),
    byte_image: ("float32", "float16"),
    class_map: ("float32", "to float16", "to bfloat16"),
    thresholded: ("float32", "float16"),
    segnet: (*EVERYWHERE, "to bfloat16"),
    overlapping_pools: ("float32", "to float16"),
    wrong_border: ("float32", "bfloat16", "to int8"),
    one_wrong_pixel: ("float32", "to float16"),
    tiny_values: ("float32", "float16"),
    large_offset: ("float16", "to int8"),
    cancellation: ("float32", "to float16"),
    classifier: ("float32", "to float16"),
    normalized: ("float32", "float16"),
    peaks: ("float32", "to float16"),
    attention: ("float32", "to float16"),
    slightly_off: ("float32",),
    without_convolutions: ("float64",),
    copy: ("bfloat16", "to float16"),
}
CASES = [
    (function, precision) for function, precisions in MODELS.items() for precision in precisions
]


def verdict(function, precision, wrong, by_file, provider, seed=0):
    dtype = torch.float32 if precision.startswith("to ") else getattr(torch, precision)
    right = Net(function, False, dtype, seed)
    x = torch.randn(1, 3, 16, 24).to(dtype)
    model = traced(Net(function, wrong, dtype, seed), x)
    convert_model(model)
    if precision.startswith("to "):
        apply_precision(model, precision[3:], x if precision == "to int8" else None)
    return unpool.verify(traced(right, x) if by_file else right, model, x, providers=[provider])


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("wrong", [False, True], ids=["right", "wrong"])
@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{f.__name__}-{p}" for f, p in CASES])
def test_the_verdict(number, wrong, provider):
    function, precision = CASES[number]
    if provider == CUDA and "bfloat16" in precision:
        pytest.skip("ONNX Runtime's CUDA provider lacks bfloat16 kernels for most operators")
    result = verdict(function, precision, wrong, number % 2, provider)
    assert bool(result) != wrong, str(result)
    assert not any(check.failure for check in result.checks), str(result)
