"""Tensors past 2^31 elements, batches and channels past 65,535, and the largest steps.

A large tensor repeats a small case along its first axis, so the reference stays small.
"""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from backends import DEVICES, run_native, to_numpy, to_torch
from case import Case, assert_same
from cases import UNFUSED_OPS, pad, pool, scale, size, small_case
from unpool import ops

INDEXED = {"return_indices": 1}
# A period of 3 samples shows any offset that wrapped at a power of two.
SHAPE = (3, 8, 64, 96)
REPEATED = [
    Case("IndexedMaxPool", SHAPE, pool(2, 4) | INDEXED, "u8"),
    Case("BiasCompactMaxPool", SHAPE, pool(2, 2), "f16"),
    Case("CompactUnpool", SHAPE, pool(2, 2), "u8", "nhwc"),
    Case("IndexedUnpool", SHAPE, pool(2, 5, 4, 1), "u8"),
    Case("IndexedMaxPoolGrad", SHAPE, pool(2, 5, 4, 1), "f16", "nhwc"),
    Case("IndexedUnpoolGrad", SHAPE, pool(2, 5, 4, 1), "f16"),
    Case("AdaptiveMaxPool", SHAPE, size(5, 7) | INDEXED, "u8", "nhwc"),
    Case("AdaptiveMaxPoolGrad", SHAPE, size(5, 7), "f16"),
    Case("PadToSize", SHAPE, size(70, 100), "u8"),
    Case("NearestUpsample", SHAPE, scale(2, 2), "u8"),
    Case("NearestUpsampleGrad", SHAPE, scale(2, 2), "f16"),
    Case("ReflectionPad", SHAPE, pad(1, 1, 1, 1), "u8"),
    Case("ReflectionPadGrad", SHAPE, pad(1, 1, 1, 1), "f16", "nhwc"),
    Case("CompactMaxPool", SHAPE, pool(2, 5, 1, 2), "f16"),
]
ADAPTIVE = [
    Case(op, shape, settings | extra, dtype, fill=fill)
    for op, extra in [
        ("AdaptiveMaxPool", INDEXED),
        ("AdaptiveMaxPool", {}),
        ("AdaptiveAvgPool", {}),
        ("AdaptiveAvgPoolGrad", {}),
    ]
    for shape, settings, dtype, fill in [
        ((3, 5, 37, 41), size(7, 6), "f16", "ties"),
        ((3, 5, 64, 64), size(6, 6), "bf16", "normal"),
        ((3, 3, 9, 20, 27), size(2, 3, 5), "bf16", "special"),
        ((3, 1, 13, 57, 55), size(2, 7, 7), "f16", "rare"),
        ((1, 7, 30, 1201), size(4, 100), "f32", "rare"),
        ((1, 7, 30, 1201), size(4, 100), "f16", "rare"),
        ((3, 3, 45, 63), size(5, 9), "f16", "lowest"),
        ((3, 7, 33, 35), size(1, 1), "f16", "normal"),
        ((3, 7, 7, 7), size(1, 1), "f16", "special"),
        ((3, 7, 7, 7), size(1, 1), "bf16", "ties"),
        ((3, 7, 13, 13), size(6, 6), "f16", "special"),
        ((3, 7, 301), size(5), "f16", "rare"),
    ]
]
# Planes that take several blocks each, and planes that share a block.
ODD_WIDTHS = [
    Case(op, shape, window, dtype, fill=fill, **options)
    for op, options in [
        ("IndexedMaxPoolGrad", {}),
        ("IndexedMaxPoolGrad", {"layout": "nhwc"}),
        ("IndexedUnpool", {}),
        ("IndexedUnpool", {"window_attributes": False}),
        ("IndexedUnpool", {"window_attributes": False, "layout": "nhwc"}),
        ("IndexedUnpool", {"window_attributes": False, "indices": "repeated"}),
        ("IndexedUnpool", {"window_attributes": False, "indices": "permuted", "layout": "nhwc"}),
    ]
    for shape, window, dtype, fill in [
        ((3, 1, 113, 111), pool(2, 3, 2, 1), "f16", "special"),
        ((1, 8, 112, 112), pool(2, 3, 2, 1), "f16", "normal"),
        ((1, 8, 101, 133), pool(2, 3, 2), "bf16", "normal"),
        ((3, 5, 13, 15), pool(2, 3, 2, 1), "bf16", "ties"),
        ((1, 3, 99, 201), pool(2, 2), "f16", "special"),
        ((1, 1, 41, 1023), pool(2, 3, 2), "f16", "normal"),
        ((1, 3, 75, 77), pool(2, 3, 1, 1), "f16", "normal"),
    ]
]
OVERLAPPING = [
    Case("IndexedMaxPool", (3, 5, 37, 41), pool(2, 3, 1, 1) | INDEXED, "f16", fill="special"),
    Case("IndexedMaxPool", (3, 8, 37, 41), pool(2, 5, 1, 2), "bf16", "nhwc", "special"),
    Case("IndexedMaxPool", (3, 8, 45, 30), pool(2, 13, 2, 6) | INDEXED, "f32", "nhwc", "ties"),
    Case(
        "IndexedMaxPool", (3, 2, 60, 9), pool(2, (24, 3), 1, (23, 1, 5, 0)) | INDEXED, fill="ties"
    ),
    Case("IndexedMaxPool", (3, 2, 11, 9, 13), pool(3, 3, 1, 1) | INDEXED, "f16", fill="lowest"),
    Case("IndexedMaxPool", (1, 1, 1100, 900), pool(2, 7, 1, 3) | INDEXED, "f16", fill="ties"),
    Case("IndexedMaxPool", (1, 3, 1100, 900), pool(2, 5, 1) | INDEXED, fill="special"),
    Case("CompactMaxPool", (3, 20, 40, 33), pool(2, 7, 2, 2, (1, 2), 1), "f16", "nhwc", "special"),
    Case("BiasIndexedMaxPool", (3, 5, 37, 41), pool(2, 5, 1, 2) | INDEXED | {"relu": 1}, "f16"),
    Case("BiasCompactMaxPool", (3, 8, 37, 41), pool(2, 5, 1, 2), "f32", "nhwc"),
]


@pytest.fixture
def roomy_gpu():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def check_repeated(case, elements):
    """Codes repeat only if the channels fill their words."""
    inputs, expected = case.inputs, case.expected
    repeats = math.ceil(elements / max(inputs[0].size, expected[0].size))
    tensors = [to_torch(array, "cuda") for array in inputs]
    tensors = [t.repeat(repeats, *[1] * (t.ndim - 1)) if t.ndim > 1 else t for t in tensors]
    for output, period in zip(ops.run(case.op, case.attributes, *tensors), expected, strict=True):
        wanted = _bytes(to_torch(period, "cuda"))
        for rows in _bytes(output).view(repeats, -1).split(512):
            assert (rows == wanted).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
@pytest.mark.parametrize("case", REPEATED, ids=lambda case: case.op)
def test_past_2_31_elements(case):
    check_repeated(case, 2**31 + 2**24)


@pytest.mark.gpu
@pytest.mark.parametrize("case", OVERLAPPING, ids=lambda case: case.id)
def test_overlapping_windows_on_enough_data_to_share_their_taps(case):
    check_repeated(case, 2**25 if case.shape[0] > 1 else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ADAPTIVE + ODD_WIDTHS, ids=lambda case: case.id)
def test_enough_planes_of_any_width_to_fill_the_gpu(case):
    inputs, expected, repeats = case.inputs, case.expected, 2**26 // math.prod(case.shape)
    many = [to_torch(x, "cuda").repeat(repeats, *[1] * (x.ndim - 1)) for x in inputs]
    outputs = ops.run(case.op, case.attributes, *many)
    for part in slice(case.shape[0]), slice(-case.shape[0], None):
        assert_same(case.op, [to_numpy(output[part]) for output in outputs], expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
def test_one_channels_last_video_past_the_limit_is_upsampled_and_padded():
    x = torch.randint(0, 256, (1, 8, 360, 640, 150), dtype=torch.uint8, device="cuda")
    y = ops.nearest_upsample(x, scale_factor=(2, 2, 2), layout="channels_last")
    padded = ops.pad(y, (0, 0, 0, 0, 2, 0), "replicate", layout="channels_last")
    for t in 0, 7, 15:
        frame = x[0, t // 2].repeat_interleave(2, 0).repeat_interleave(2, 1)
        assert torch.equal(y[0, t], frame) and torch.equal(padded[0, t + 2], frame)
    assert torch.equal(padded[0, 0], y[0, 0])


VIDEO = (1, 15, 72, 128, 16000)  # 2.2e9 elements
LAST = {"layout": "channels_last"}


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
def test_one_channels_last_video_past_the_limit_is_pooled_and_unpooled():
    """Channels are independent, so a few of them alone must give the same."""

    def results(x):
        window = (3, 4, 4), (2, 4, 4), (1, 0, 0)
        y, indices = ops.max_pool(x, *window, return_indices=True, **LAST)
        unpooled = ops.max_unpool(y, indices, *window, output_size=VIDEO[1:4], **LAST)
        adaptive = ops.adaptive_max_pool(x, (4, 5, 7), return_indices=True, **LAST)
        return y, indices, unpooled, *adaptive

    x = torch.randint(0, 256, VIDEO, dtype=torch.uint8, device="cuda")
    for whole, part in zip(results(x), results(x[..., ::3999]), strict=True):
        assert torch.equal(whole[..., ::3999], part)


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
def test_one_channels_last_video_past_the_limit_is_averaged():
    x = torch.rand(VIDEO, dtype=torch.float16, device="cuda")
    whole, part = (ops.adaptive_avg_pool(t, (4, 5, 7), **LAST) for t in (x, x[..., ::3999]))
    torch.testing.assert_close(whole[..., ::3999], part)


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
def test_one_axis_near_the_limit():
    x = torch.randint(0, 256, (1, 1, 1_999_999_992), dtype=torch.uint8, device="cuda")
    (y,) = ops.run("ReflectionPad", pad(3, 5), x)
    assert torch.equal(y[..., 3:-5], x)
    assert torch.equal(y[..., -5:], x[..., -6:-1].flip(-1))
    y, indices = ops.run("IndexedMaxPool", pool(1, 24) | INDEXED, x)
    best, within = x.view(-1, 24).max(1)
    assert torch.equal(y[0, 0], best)
    assert torch.equal(indices[0, 0], within + torch.arange(0, x.numel(), 24, device="cuda"))


@pytest.mark.parametrize(("many", "layout"), [((70_001, 1), "nchw"), ((1, 70_001), "nhwc")])
@pytest.mark.parametrize("op", UNFUSED_OPS)
@pytest.mark.parametrize("device", DEVICES)
def test_past_65535_batches_or_channels(device, op, many, layout):
    case = replace(small_case(op, 1, layout=layout), shape=(*many, 5))
    case.check(partial(run_native, device=device))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    "op", [op for op in UNFUSED_OPS if "kernel_shape" in small_case(op).settings]
)
@pytest.mark.parametrize("device", DEVICES)
def test_steps_near_the_32_bit_limit(device, op, layout):
    for settings in pool(3, 2, 2**29), pool(3, (1, 2, 1), dilation=(2**29, 1, 2**29)):
        case = small_case(op, 3, layout=layout)
        kept = {name: case.settings[name] for name in INDEXED if name in case.settings}
        case = replace(case, shape=(2, 9, 3, 5, 20), settings=settings | kept)
        case.check(partial(run_native, device=device))
