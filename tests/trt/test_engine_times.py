"""The engines that `unpool bench models` compares."""

from types import SimpleNamespace as Namespace

import onnx_ir as ir
import pytest
import torch

from unpool import trt
from unpool.bench import engines

MODEL = """<ir_version: 8, opset_import: ["": 18, "ai.unpool": 1]>
g (float[1,8,6,6] x) => (float[1,8,8,8] y) {
  p, i = ai.unpool.IndexedMaxPool<spatial_rank=2, kernel_shape=[2,2], return_indices=1>(x)
  u = ai.unpool.IndexedUnpool<spatial_rank=2, kernel_shape=[2,2]>(p, i)
  y = ai.unpool.ReflectionPad<spatial_rank=2, pads=[1,1,1,1]>(u)
}"""


@pytest.fixture
def model(tmp_path):
    ir.save(ir.from_onnx_text(MODEL), path := tmp_path / "m.onnx")
    return path


def test_the_three_engines_differ_in_their_plugins(model, monkeypatch):
    """TensorRT builds them. A stand-in takes the place of running them."""
    if reason := trt.status().cannot_build:
        pytest.skip(reason)
    plans = []

    def open_engine(path):
        plans.append(path.read_bytes())
        return Namespace(inputs={"x": None}, run=lambda feed: feed["x"], close=lambda: None)

    monkeypatch.setattr(trt, "Engine", open_engine)
    monkeypatch.setattr(engines, "wall_times", lambda calls: {k: f() for k, f in calls.items()})
    assert engines.engine_times(model, 7) == dict.fromkeys(engines.VARIANTS, 7)
    held = [(b"Unpool\0" in plan, b"ReflectionPad\0" in plan) for plan in plans]
    assert held == [(True, True), (True, False), (False, False)]


@pytest.mark.gpu
def test_each_engine_is_timed(model):
    if reason := engines.unavailable_reason():
        pytest.skip(f"no TensorRT engine can run here: {reason}")
    times = engines.engine_times(model, torch.randn(1, 8, 6, 6, device="cuda"))
    assert list(times) == list(engines.VARIANTS) and min(times.values()) > 0
