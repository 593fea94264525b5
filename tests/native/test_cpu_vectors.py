"""The CPU's blocked layout, its vector activations, and its pools across channels."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from backends import run_native
from case import FILLS, Case
from fused_cases import BLOCKED_CASES

_EDGES = [0.0, 1e-30, 1e-7, 20, 80, 87, 89, 104, 1e30, np.inf, np.nan]


@pytest.mark.parametrize("case", BLOCKED_CASES, ids=lambda case: case.id)
def test_channel_blocks(case):
    case.check(run_native)


@pytest.mark.parametrize(
    ("number", "function"),
    [(3, functional.elu), (4, functional.silu), (5, torch.tanh), (6, torch.sigmoid)],
)
def test_activations_are_within_three_steps_of_float32(number, function):
    x = np.concatenate([np.geomspace(1e-6, 80, 20_001), _EDGES]).astype(np.float32)
    x = np.concatenate([x, -x])[None, None]
    attributes = {"spatial_rank": 1, "channels": 1, "activation": number}
    (y,) = run_native("FusedRemap", attributes, [x])
    wanted = function(torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(y, wanted, rtol=3 * np.finfo(np.float32).eps, atol=1e-35)


def test_a_norm_is_accurate_when_the_first_value_is_an_outlier():
    x = np.random.default_rng(0).standard_normal((1, 1, 60_000)).astype(np.float32)
    x[..., 0] = 300
    attributes = {"spatial_rank": 1, "channels": 1, "epsilon": [0.0]}
    (norm,) = run_native("NormCoefficients", attributes, [x])
    np.testing.assert_allclose(norm[0, 0], 1 / x.std(dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize(("type", "channels"), [("f32", 5), ("f32", 16), ("u8", 19), ("i8", 70)])
@pytest.mark.parametrize(
    ("kernel", "stride", "pad", "dilation"),
    [(2, 2, 0, 1), (3, 2, 1, 1), (5, 1, 2, 1), (3, 1, 2, 2)],
)
def test_pools_across_channels(kernel, stride, pad, dilation, type, channels, fill):
    attributes = {"spatial_rank": 2, "kernel_shape": [kernel] * 2, "strides": [stride] * 2}
    attributes |= {"pads": [pad] * 4, "dilations": [dilation] * 2, "ceil_mode": 1}
    Case("IndexedMaxPool", (2, channels, 9, 15), attributes, type, "nhwc", fill).check(run_native)
