"""Engines that TensorRT builds and runs, against the reference and PyTorch."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

import backends
import unpool
from backend_plugins import PLUGIN_TYPES
from builtin_cases import REPLACED, REPLACED_IF_STATIC
from cases import CASES
from unpool import UnpoolError, models, trt

STATUS = trt.status()
REASON = STATUS.cannot_build or STATUS.cannot_run
pytestmark = pytest.mark.skipif(bool(REASON), reason=f"no TensorRT engine can run here: {REASON}")


def engine_of(path, shapes=None, embed=False):
    unpool.build_engine(path, plan := path.with_suffix(".engine"), shapes, embed_plugins=embed)
    return unpool.Engine(plan, allow_host_code=embed)


def operator_engine(folder, op, attributes, inputs, embed=False):
    """The engine, with dynamic axes, and its inputs by name."""
    model = backends.single_node_model(op, attributes, inputs, dynamic=True)
    ir.save(model, folder / "m.onnx")
    feed = {value.name: x for value, x in zip(model.graph.inputs, inputs, strict=True)}
    shapes = {name: x.tolist() if name == "size" else x.shape for name, x in feed.items()}
    return engine_of(folder / "m.onnx", shapes, embed), feed


@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_the_table_of_cases(op, tmp_path):
    def run(op, attributes, inputs):
        engine, feed = operator_engine(tmp_path, op, attributes, inputs)
        return list(engine.run(feed).values())

    for case in CASES:
        if case.op == op and case.dtype in PLUGIN_TYPES and np.prod(case.shape) < 100_000:
            case.check(run)


@pytest.mark.parametrize("case", [*REPLACED, *REPLACED_IF_STATIC], ids=lambda case: case.id)
def test_tensorrts_own_layers_give_the_same_results(case, tmp_path):
    def run(op, attributes, inputs):
        model = backends.single_node_model(op, attributes, inputs)
        result = unpool.build_engine(model, tmp_path / "m.engine", plugins="needed")
        assert not result.plugins
        return list(unpool.Engine(result.path).run({"x": inputs[0]}).values())

    case.check(run)


@pytest.mark.parametrize("embed", [False, True])
def test_a_bad_index_is_raised_by_its_own_run(embed, tmp_path):
    if embed and STATUS.plugin != "C++":
        pytest.skip("libunpool_trt.so was not built: it needs TensorRT's headers")
    inputs = [np.ones((1, 2), np.float32), np.array([[0, 3]])]
    attributes = {"spatial_rank": 1, "kernel_shape": [2]}
    engine, feed = operator_engine(tmp_path, "IndexedUnpool", attributes, inputs, embed)
    with pytest.raises(UnpoolError, match=r"IndexedUnpool: .*out of range"):
        engine.run(feed | {"indices": np.array([[0, 4]])})
    assert engine.run(feed)["y"].tolist() == [[1, 0, 0, 1]]


class WithPoolInputs(torch.nn.Module):
    """Also returns what each pool reads, by which `verify` tells a near-tie from a fault."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        seen = []
        pools = [m for m in self.model.modules() if isinstance(m, torch.nn.MaxPool2d)]
        hooks = [pool.register_forward_pre_hook(lambda _, a: seen.extend(a)) for pool in pools]
        y = self.model(x)
        for hook in hooks:
            hook.remove()
        return y, *(value for value in seen if value is not x)


@pytest.mark.parametrize(
    "make", [lambda: models.SegNet((8, 16), (1, 1)), lambda: models.ENet(dilations=(2,))]
)
def test_networks_equal_pytorch_at_several_sizes(make, tmp_path):
    torch.manual_seed(0)
    model, path = WithPoolInputs(make()).eval(), tmp_path / "m.onnx"
    sizes = (1, 3, 32, 32), (1, 3, 64, 96), (1, 3, 128, 160)
    free = {axis: 8 * torch.export.Dim(f"eighth{axis}", min=2) for axis in (2, 3)}
    unpool.export(model, (torch.randn(sizes[1]),), path, dynamic_shapes=(free,))
    engine = engine_of(path, {"x": sizes})
    result = unpool.verify(model, engine, tolerance=5e-3)  # TensorRT's convolutions round in TF32
    assert result, str(result)


def test_pool_and_unpool_equal_pytorch_bit_for_bit_at_odd_sizes(tmp_path):
    class RoundTrip(torch.nn.Module):
        def forward(self, x):
            y, indices = torch.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)
            return torch.nn.functional.max_unpool2d(y, indices, 3, 2, 1, output_size=x.shape)

    torch.manual_seed(0)
    sizes, path = ((1, 8, 5, 5), (2, 8, 9, 11), (3, 8, 47, 64)), tmp_path / "m.onnx"
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    unpool.export(RoundTrip().eval(), (torch.randn(sizes[1]).half(),), path, dynamic_shapes=(free,))
    engine = engine_of(path, {"x": sizes})
    for size in sizes:
        x = torch.randn(size).half()
        (y,) = engine.run({"x": x.numpy()}).values()
        np.testing.assert_array_equal(y, RoundTrip()(x).numpy(), strict=True)
