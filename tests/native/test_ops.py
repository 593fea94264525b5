"""`unpool.ops`: PyTorch's arguments, each layout, and each array library."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from unpool import UnpoolError, ops

X = torch.randn(2, 3, 9, 11, generator=torch.Generator().manual_seed(0))
POOLED, INDICES = F.max_pool2d(X, 2, return_indices=True)


def grad(function, dy):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, dy)[0]


def whole(*size):
    """Sums of these are exact in any order."""
    return torch.arange(2 * 3 * np.prod(size)).reshape(2, 3, *size).remainder(17).float()


def pad(x):
    return F.pad(x, (1, 2, 3, 0), "reflect")


def upsample(x):
    return F.interpolate(x, scale_factor=2.3)


CALLS = [
    (ops.max_pool, [X], (3, 2, 1, 1, True), F.max_pool2d(X, 3, 2, 1, 1, True)),
    (ops.max_pool, [X], ((2, 3), (1, 2), (1, 0), 2), F.max_pool2d(X, (2, 3), (1, 2), (1, 0), 2)),
    (
        ops.max_unpool,
        [POOLED, INDICES],
        (2, 2, 0, (9, 11)),
        F.max_unpool2d(POOLED, INDICES, 2, 2, 0, (9, 11)),
    ),
    (ops.adaptive_max_pool, [X], ((None, 4),), F.adaptive_max_pool2d(X, (None, 4))),
    (ops.adaptive_avg_pool, [whole(8, 6)], ((2, None),), F.avg_pool2d(whole(8, 6), (4, 1))),
    (ops.adaptive_avg_pool_grad, [whole(2, 3)], ((4, 6),), F.interpolate(whole(2, 3), (4, 6)) / 4),
    (ops.nearest_upsample, [X], (None, 2.3), upsample(X)),
    (
        ops.nearest_upsample,
        [X],
        ((13, 7), None, "nearest-exact"),
        F.interpolate(X, (13, 7), mode="nearest-exact"),
    ),
    (ops.pad, [X], ((1, 2, 3, 0), "circular"), F.pad(X, (1, 2, 3, 0), "circular")),
    (
        ops.pad,
        [X],
        ((2, 0, 1, 3), "symmetric"),
        torch.tensor(np.pad(X, ((0, 0), (0, 0), (1, 3), (2, 0)), "symmetric")),
    ),
    (
        ops.pad_grad,
        [whole(12, 14)],
        ((1, 2, 3, 0), "replicate"),
        grad(lambda x: F.pad(x, (1, 2, 3, 0), "replicate"), whole(12, 14)),
    ),
    (ops.reflection_pad, [X], ((1, 2, 3, 0),), pad(X)),
    (
        ops.max_pool_grad,
        [POOLED, INDICES],
        ((9, 11), 2),
        grad(lambda x: F.max_pool2d(x, 2), POOLED),
    ),
    (ops.max_unpool_grad, [X, INDICES], (), POOLED),
    (
        ops.adaptive_max_pool_grad,
        [whole(4, 4), F.adaptive_max_pool2d(X, 4, True)[1]],
        ((9, 11),),
        grad(lambda x: F.adaptive_max_pool2d(x, 4), whole(4, 4)),
    ),
    (ops.nearest_upsample_grad, [whole(20, 25)], ((9, 11), 2.3), grad(upsample, whole(20, 25))),
    (ops.reflection_pad_grad, [whole(12, 14)], ((1, 2, 3, 0),), grad(pad, whole(12, 14))),
]
LAYOUTS = {
    "channels_first": (0, 1, 2, 3),
    "channels_last": (0, 2, 3, 1),
    "batch_last": (1, 2, 3, 0),
}


def to_pycuda(tensor):
    pytest.importorskip("pycuda.autoprimaryctx")
    return pytest.importorskip("pycuda.gpuarray").to_gpu(tensor.contiguous().numpy())


LIBRARIES = [
    pytest.param(torch.Tensor.numpy, id="numpy"),
    pytest.param(lambda t: t, id="torch"),
    pytest.param(torch.Tensor.cuda, id="torch-cuda", marks=pytest.mark.gpu),
    pytest.param(
        lambda t: pytest.importorskip("cupy").asarray(t.numpy()), id="cupy", marks=pytest.mark.gpu
    ),
    pytest.param(to_pycuda, id="pycuda", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("convert", LIBRARIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_function_equals_pytorch(layout, convert):
    for function, tensors, arguments, expected in CALLS:
        arrays = [convert(tensor.permute(LAYOUTS[layout])) for tensor in tensors]
        result = function(*arrays, *arguments, layout=layout)
        assert type(result) is type(arrays[0])
        values = result.get() if hasattr(result, "get") else result
        assert values.tolist() == expected.permute(LAYOUTS[layout]).tolist(), function.__name__


def test_unpool_takes_a_whole_shape_as_its_size():
    expected = F.max_unpool2d(POOLED, INDICES, 2, output_size=X.shape)
    assert torch.equal(ops.max_unpool(POOLED, INDICES, 2, output_size=X.shape), expected)
    assert torch.equal(
        ops.max_unpool(POOLED[0], INDICES[0], (2, 2), output_size=X[0].shape), expected[0]
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.max_pool([1.0, 2.0], 2), "not list"),
        (lambda: ops.max_pool(X.bool(), 2), "does not take bool"),
        (lambda: ops.max_pool(X.cfloat(), 2), "type complex64"),
        (lambda: ops.max_pool(X.numpy().astype(">f4"), 2), "type >f4"),
        (lambda: ops.max_pool(X, 2, layout="NHWC"), "layout must be one of"),
        (lambda: ops.max_pool(X, 2.5), "'kernel_shape' takes 32-bit integers"),
        (lambda: ops.max_pool(X, "2"), "'kernel_shape' takes numbers"),
        (lambda: ops.max_pool(X.to("meta"), 2), "device meta"),
        (lambda: ops.max_unpool(POOLED, INDICES.numpy(), 2), "one library"),
        (lambda: ops.max_unpool(POOLED, INDICES.int(), 2), "must be int64"),
        (lambda: ops.nearest_upsample(X), "either size or scale_factor"),
        (lambda: ops.nearest_upsample(X, scale_factor=float("nan")), "positive and finite"),
        (lambda: ops.pad(X, (1, 1), "constant"), "mode must be one of reflect, replicate"),
        (lambda: ops.reflection_pad(X, (1, 1, 1)), "2, 4 or 6"),
        (lambda: ops.run("IndexedMaxPool", {"spatial_rank": 1, "kernel_shape": [2]}), "0 inputs"),
        (lambda: ops.run("AdaptiveMaxPool", {"spatial_rank": 1}, X, [2.5]), "integers"),
    ],
)
def test_bad_arguments_name_the_cause(call, cause):
    with pytest.raises(UnpoolError, match=cause):
        call()


def test_running_models_imports_neither_pytorch_nor_tensorrt():
    code = (
        "import sys, unpool; unpool.ops, unpool.session, unpool.convert, unpool.build_engine;"
        "print([m for m in sys.modules if m.startswith(('torch', 'tensorrt', 'pycuda'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
