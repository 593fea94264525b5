"""`unpool.ops` on PyTorch tensors: autograd, torch.func, torch.compile and export."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F

from exported import check_export, op_types, sample
from unpool import UnpoolError, ops
from unpool.pytorch import library
from unpool.pytorch.calls import Call

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def round_trip(pool, unpool, *window):
    def function(x):
        y, indices = pool(x, *window, return_indices=True)
        return unpool(y, indices, *window, output_size=x.shape[2:])

    return function


# Ours, and the same call in PyTorch.
PAIRS = {
    "max_pool": (lambda x: ops.max_pool(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "max_unpool": (
        round_trip(ops.max_pool, ops.max_unpool, 2),
        round_trip(F.max_pool2d, F.max_unpool2d, 2),
    ),
    "adaptive_max_pool": (
        lambda x: ops.adaptive_max_pool(x, (None, 4)),
        lambda x: F.adaptive_max_pool2d(x, (None, 4)),
    ),
    "adaptive_avg_pool": (
        lambda x: ops.adaptive_avg_pool(x, (3, 4)),
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    ),
    "pad_to_a_multiple": (
        lambda x: ops.pad(x, (1, -x.shape[3] % 4, 0, 0)),
        lambda x: F.pad(x, (1, -x.shape[3] % 4, 0, 0), "reflect"),
    ),
    "nearest_upsample": (
        lambda x: ops.nearest_upsample(x, scale_factor=(2, 1.5)),
        lambda x: F.interpolate(x, scale_factor=(2, 1.5)),
    ),
    "reflection_pad": (
        lambda x: ops.reflection_pad(x, (1, 2, 3, -1)),
        lambda x: F.pad(x, (1, 2, 3, -1), "reflect"),
    ),
    "replicate": (
        lambda x: ops.pad(x, (3, 0, 1, 2), "replicate"),
        lambda x: F.pad(x, (3, 0, 1, 2), "replicate"),
    ),
}
STRIDES = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last)[:, :3],
    "transposed": lambda x: x.mT.contiguous().mT,
}


def all_of_ours(x):
    return [ours(x) for ours, _ in PAIRS.values()]


def all_of_pytorchs(x):
    return [theirs(x) for _, theirs in PAIRS.values()]


def with_gradients(function, x):
    x = x.detach().requires_grad_()
    ys = function(x)
    return ys, [torch.autograd.grad(y.square().sum(), x, retain_graph=True)[0] for y in ys]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PAIRS)
def test_first_and_second_derivatives(name, device):
    x = sample((1, 2, 5, 6), torch.float64).to(device).requires_grad_()
    options = {"fast_mode": True, "check_batched_grad": False}
    assert gradcheck(PAIRS[name][0], x, check_forward_ad=True, **options)
    assert gradgradcheck(PAIRS[name][0], x, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strides", STRIDES)
def test_values_and_gradients_equal_pytorchs_for_any_strides(strides, device):
    x = STRIDES[strides](sample((2, 3, 7, 9)).to(device))
    ys, gradients = with_gradients(all_of_ours, x)
    torch.testing.assert_close((ys, gradients), with_gradients(all_of_pytorchs, x))
    last = strides in ("channels_last", "sliced")
    assert {y.is_contiguous(memory_format=torch.channels_last) for y in ys + gradients} == {last}


def test_every_repeat_of_an_index_gets_the_gradient_as_in_autograd():
    x, indices = torch.ones(1, 1, 3, requires_grad=True), torch.tensor([[[1, 1, 4]]])
    y = ops.max_unpool(x, indices, output_size=(6,))
    assert torch.autograd.grad(y, x, torch.arange(6.0).view(1, 1, 6))[0].tolist() == [[[1, 1, 4]]]


def test_an_explicit_channels_last_shape_is_differentiable():
    def function(x):
        y, indices = ops.max_pool(x, 2, return_indices=True, layout="channels_last")
        return ops.max_unpool(y, indices, 2, output_size=x.shape, layout="channels_last")

    x = sample((1, 5, 4, 2), torch.float64).requires_grad_()
    assert gradcheck(function, x, fast_mode=True) and gradgradcheck(function, x, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strides", ["contiguous", "channels_last"])
def test_opcheck(strides, device):
    x = STRIDES[strides](sample((2, 3, 6, 8)).to(device))
    window = {"spatial_rank": 2, "kernel_shape": [2, 2]}
    y, indices = ops.max_pool(x, 2, return_indices=True)
    for call in (
        Call("IndexedMaxPool", [x.requires_grad_()], window),
        Call("IndexedUnpool", [y.requires_grad_(), indices], window, size=[6, 8]),
    ):
        torch.library.opcheck(library.OPERATOR, library.pack(call))


def test_torch_func():
    def per_sample_gradients(function):
        loss = torch.func.grad(lambda x: sum(y.square().sum() for y in function(x)))
        return torch.func.vmap(loss)(sample((2, 1, 2, 5, 6)))

    expected = [with_gradients(all_of_pytorchs, x)[1] for x in sample((2, 1, 2, 5, 6))]
    expected = torch.stack([sum(gradients) for gradients in expected])
    torch.testing.assert_close(per_sample_gradients(all_of_ours), expected)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, "vjp"])
def test_jacobians(transform):
    x, (ours, theirs) = sample((1, 1, 4, 5)), PAIRS["max_unpool"]
    if transform == "vjp":  # which runs the backward pass after the transform has ended
        torch.testing.assert_close(torch.func.vjp(ours, x)[1](x), torch.func.vjp(theirs, x)[1](x))
    else:
        expected = torch.autograd.functional.jacobian(theirs, x)
        torch.testing.assert_close(transform(ours)(x), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_keeps_the_type_of_the_input(device):
    x = sample((1, 2, 5, 6), torch.bfloat16).to(device)
    with torch.autocast(device, torch.bfloat16):
        ys, gradients = with_gradients(all_of_ours, x)
    assert {tensor.dtype for tensor in ys + gradients} == {torch.bfloat16}


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_as_one_graph_at_any_size(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(all_of_ours, backend=backend, fullgraph=True)
    for shape in (2, 3, 7, 9), (2, 3, 8, 6), (2, 3, 11, 10):
        x = STRIDES["channels_last"](sample(shape).to(device)).requires_grad_()
        results = [function(x) for function in (compiled, all_of_pytorchs)]
        gradients = [torch.autograd.grad(sum(y.square().sum() for y in ys), x) for ys in results]
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]))


def test_exports_with_dynamic_sizes(tmp_path):
    def function(x):
        last = x.permute(0, 2, 3, 1)
        return [
            *all_of_ours(x),
            ops.nearest_upsample(last, scale_factor=2.3, layout="channels_last"),
        ]

    graph, report = check_export(tmp_path, function, (2, 3, 7, 9), (2, 3, 10, 50), tolerance=1e-6)
    assert len(report.replaced) == len(PAIRS) + 2 and "Cast" not in op_types(graph)


def test_an_operator_without_a_gradient_says_so():
    x = sample((1, 2, 4, 4)).requires_grad_()
    attributes = {"spatial_rank": 2, "scales": [2, 2], "pads": [1, 1, 1, 1]}
    with pytest.raises(UnpoolError, match="no gradient with 'pads'"):
        ops.run("NearestUpsample", attributes, x)[0].sum().backward()
    with pytest.raises(UnpoolError, match="records no gradient"):
        ops.run("CompactMaxPool", {"spatial_rank": 2, "kernel_shape": [2, 2]}, x)
