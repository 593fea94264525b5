"""What the table of fused cases leaves out: norms at many sizes, special values, and refusals."""

import random
from functools import partial

import numpy as np
import pytest

from backends import DEVICES, run_native
from fused_cases import normalised_pass
from unpool import UnpoolError


def random_normalised_pass(seed):
    """Whole vectors of channels, which a GPU with clusters normalises in one launch."""
    rng = random.Random(seed)
    channels = rng.choice([8, 16, 24, 32, 64, 128])
    size = [rng.randint(2, n) for n in rng.choice([[3000], [12, 12], [70, 70], [6, 20, 20]])]
    group = rng.choice([n for n in (1, 1, 2, 8, 16, 32, 64) if channels % n == 0])
    residual = rng.choice([None, "residual", "post_residual"])
    return normalised_pass(
        (rng.choice([1, 2, 5]), channels, *size),
        channels // group,
        rng.choice(["f16", "f32"]),
        rng.choice([0, 50]),
        residual,
        pads=[rng.randint(0, 3) for _ in size * 2],
        mode=rng.randrange(4),
        post_activation=rng.randrange(11),
        return_intermediate=int(residual == "residual" or rng.random() < 0.2),
    )


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("device", DEVICES)
def test_a_normalised_pass_is_right_and_repeatable(device, seed):
    case, run = random_normalised_pass(seed), partial(run_native, device=device)
    case.check_outputs(outputs := run(case.op, case.attributes, inputs := case.inputs))
    np.testing.assert_equal(run(case.op, case.attributes, inputs), outputs)


@pytest.mark.parametrize("device", DEVICES)
def test_an_outlier_or_a_nan_affects_only_what_it_must(device):
    x = np.random.default_rng(0).standard_normal((1, 4096, 16), np.float32)
    x[0, 0, 0], x[0, 4096 // 7, 1], x[0, 5, 2] = 1e4, -1e4, np.nan
    attributes = {"spatial_rank": 1, "inner_axes": 1, "channels": 16, "groups": 16, "epsilon": [0]}
    (y,) = run_native("FusedRemap", attributes, [x], device)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(y, (wide - wide.mean(1)) / wide.std(1), rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("device", DEVICES)
def test_a_linear_resize_keeps_an_infinity(device, channels):
    x = np.tile(np.float32([[[0], [np.inf], [0], [4]]]), channels)
    attributes = {"spatial_rank": 1, "inner_axes": 1, "channels": channels, "resample": 3}
    (y,) = run_native("FusedRemap", attributes | {"scales": [2]}, [x], device)
    assert y[0, 1:, -1].tolist() == [*[np.inf] * 4, 1, 3, 4]


X, NORM = np.zeros((1, 4, 5), np.float32), {"epsilon": [1e-5]}
LINEAR, SKIP = {"resample": 3, "scales": [1]}, {"skip_channels": 4}
WITH_SKIP = [X, None, None, None, X]


@pytest.mark.parametrize(
    ("attributes", "inputs", "cause"),
    [
        ({"groups": 2}, [X], "'epsilon' is required"),
        (NORM | {"groups": 3}, [X], "no multiple of 'groups'"),
        (NORM | LINEAR, [X], "neither a linear resize"),
        (NORM | {"pads": [-1, 0]}, [X], "a norm cannot crop"),
        (NORM | {"return_intermediate": 1, "output_channels": 8}, [X], "cannot append"),
        (LINEAR, [X, None, None, X], "takes 'post_residual'"),
        (LINEAR | {"coordinates": 4}, [X], "'coordinates' must be at most 3"),
        ({"extra_channels": [4]}, [X], "needs 'skip_channels'"),
        (SKIP | {"extra_channels": [4] * 7}, WITH_SKIP, "needs 6 values, not 7"),
        (SKIP | {"extra_channels": [4]}, WITH_SKIP, "'extra1' and its value"),
        (SKIP | {"extra_activations": [1]}, WITH_SKIP, "a value for each"),
        (SKIP | {"first_channels": [0]}, WITH_SKIP, "'first_channels' needs 2 values"),
        ({"first_channels": [1]}, [X], r"'x' must have shape \[1, 5, 5\]"),
    ],
)
def test_a_pass_that_cannot_be_done_is_refused(attributes, inputs, cause):
    with pytest.raises(UnpoolError, match=cause):
        run_native("FusedRemap", {"spatial_rank": 1, "channels": 4} | attributes, inputs)
