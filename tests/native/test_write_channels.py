"""The `WriteChannels` operator, with and without the memory of its input."""

import numpy as np
import pytest
import torch

from unpool import UnpoolError, native
from unpool.native import arrays, direct

ATTRIBUTES = {"spatial_rank": 2, "inner_axes": 1, "activation": 1}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.half, torch.float])
@pytest.mark.parametrize(
    ("size", "total", "first", "count"),
    [((5, 7), 40, 16, 8), ((5, 7), 7, 2, 3), ((3, 4), 24, 3, 16), ((250, 300), 96, 32, 64)],
)
def test_only_the_parts_channels_change(size, total, first, count, dtype, device):
    x, part = (torch.randn(2, *size, n).to(device, dtype) for n in (total, count))
    rows = torch.tensor([-2.0, 0, 0], device=device).view(1, 3, 1).repeat(1, 1, count)
    expected, attributes = x.clone(), ATTRIBUTES | {"first_channel": first}
    expected[..., first : first + count] = (part * -2).relu()
    assert torch.equal(direct.run("WriteChannels", attributes, x, part, rows)[0], expected)

    inputs = [
        native.Tensor.of(t.data_ptr(), arrays.dtype_number(t.dtype), t.shape)
        for t in (x, part, rows)
    ]
    native.Node("WriteChannels", attributes).run(inputs, inputs[:1], native.Context(cuda=x.is_cuda))
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 4, 4, 9), "no room"), ((1, 4, 5, 8), r"'part' must have shape \[1, 4, 4, 8\]")],
)
def test_a_part_that_does_not_fit_is_refused(shape, message):
    x, part = np.zeros((1, 4, 4, 16), np.float32), np.zeros(shape, np.float32)
    with pytest.raises(UnpoolError, match=message):
        direct.run("WriteChannels", ATTRIBUTES | {"first_channel": 8}, x, part)
