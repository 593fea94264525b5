"""Each gradient operator against float64 autograd, and as the adjoint of its forward operator."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from backends import DEVICES, run_native
from case import Case, assert_same
from cases import pad, pool, scale, size

FORWARD = ["IndexedMaxPool", "AdaptiveMaxPool", "IndexedUnpool", "NearestUpsample", "ReflectionPad"]
FORWARD += ["AdaptiveAvgPool", "PadToSize"]


def _random_case(op, rank, seed):
    """The gradient's case, and the PyTorch function of (x, indices) that it belongs to."""
    rng = np.random.default_rng([rank, seed])

    def ints(low, high, count=rank):
        return tuple(rng.integers(low, high, count).tolist())

    def layer(name):
        return getattr(functional, f"{name}{rank}d")

    shape, kernel, stride, sizes = ints(1, 4, 2) + ints(5, 14), ints(2, 5), ints(1, 4), ints(1, 17)
    pads, factors = ints(-2, 5, 2 * rank), [n / 2 for n in ints(5, 9)]
    torch_pads = [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
    settings, function = {
        "IndexedMaxPool": (
            pool(rank, kernel, stride, 1, ceil=seed % 2),
            lambda x, _: layer("max_pool")(x, kernel, stride, 1, ceil_mode=bool(seed % 2)),
        ),
        "AdaptiveMaxPool": (size(*sizes), lambda x, _: layer("adaptive_max_pool")(x, sizes)),
        "AdaptiveAvgPool": (size(*sizes), lambda x, _: layer("adaptive_avg_pool")(x, sizes)),
        "PadToSize": (
            size(*map(sum, zip(shape[2:], pads[:rank], pads[rank:], strict=True)))
            | {"margins": list(pads[:rank])},
            lambda x, _: functional.pad(x, torch_pads, "reflect"),
        ),
        # Windows apart: autograd also gives a gradient to a duplicate that was overwritten.
        "IndexedUnpool": (
            pool(rank, kernel),
            lambda x, indices: layer("max_unpool")(x, indices, kernel, output_size=shape[2:]),
        ),
        "NearestUpsample": (
            scale(*factors),
            lambda x, _: functional.interpolate(x, scale_factor=factors),
        ),
        "ReflectionPad": (pad(*pads), lambda x, _: functional.pad(x, torch_pads, "reflect")),
    }[op]
    return Case(op + "Grad", shape, settings, "f64", seed=seed), function


def _forward(case, device):
    """A forward run: its input, its output, and the indices that the gradient takes, if any."""
    forward = replace(case, op=case.op.removesuffix("Grad"))
    inputs, attributes = forward.inputs, forward.attributes
    if "MaxPool" in case.op:
        attributes["return_indices"] = 1
    y, *indices = run_native(forward.op, attributes, inputs, device)
    return inputs[0], y, indices or inputs[1:]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op", FORWARD)
@pytest.mark.parametrize("device", DEVICES)
def test_gradient_equals_autograd(device, op, rank):
    for seed in range(6):
        case, function = _random_case(op, rank, seed)
        x, y, indices = _forward(case, device)
        dy = case.inputs[0]
        (dx,) = run_native(case.op, case.attributes, [dy, *indices], device)
        leaf = torch.tensor(x, requires_grad=True)
        expected = function(leaf, torch.tensor(indices[0]) if indices else None)
        expected.backward(torch.tensor(dy))
        assert_same(op, [y], [expected.detach().numpy()])
        np.testing.assert_allclose(dx, leaf.grad.numpy(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "chwn"])
@pytest.mark.parametrize("op", FORWARD)
@pytest.mark.parametrize("device", DEVICES)
def test_gradient_is_the_adjoint(device, op, layout):
    for seed in range(9):
        rank = seed % 3 + 1
        case = replace(_random_case(op, rank, seed)[0], layout=layout)
        if op == "IndexedUnpool":  # overlapping windows, for duplicate indices
            case = replace(case, settings=pool(rank, 3, 1, 1))
        x, y, indices = _forward(case, device)
        dy = case.inputs[0]
        (dx,) = run_native(case.op, case.attributes, [dy, *indices], device)
        assert np.vdot(y, dy) == pytest.approx(np.vdot(x, dx), rel=0, abs=1e-9)
