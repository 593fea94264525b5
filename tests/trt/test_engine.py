"""`Engine` around a stand-in for TensorRT's runtime: with PyCUDA on a GPU, and on the host."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import engine_stand_in
import plugin_host
import unpool
from backends import Unsupported
from unpool import UnpoolError
from unpool.trt import device, loader, packages

ON_GPU = [
    pytest.param((k, "cuda"), id=f"{k}-cuda", marks=pytest.mark.gpu) for k in ("cpp", "python")
]
ON_CPU = [pytest.param((k, "cpu"), id=f"{k}-cpu") for k in ("cpp_on_cpu", "python")]


@pytest.fixture(params=ON_CPU + ON_GPU)
def engine(request, monkeypatch, tmp_path):
    kind, where = request.param
    workspace = torch.empty(1 << 16, dtype=torch.uint8, device=where)
    try:
        package = engine_stand_in.runtime_package(kind, workspace.data_ptr())
    except Unsupported as reason:
        pytest.skip(str(reason))
    monkeypatch.setattr(packages, "preferred", lambda: package)
    monkeypatch.setattr(loader, "register", lambda trt: None)
    with ExitStack() as stack:
        if where == "cpu":
            monkeypatch.setattr(device, "open_gpu", engine_stand_in.open_host_as_gpu)
            stack.enter_context(plugin_host.python_plugin_on_cpu())
        else:
            pytest.importorskip("pycuda.driver")
        (tmp_path / "m.engine").write_bytes(b"plan")
        opened = unpool.Engine(tmp_path / "m.engine")
        stack.callback(opened.close)
        yield opened


def example(shape, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape, np.float32)
    indices = 2 * np.arange(shape[1]) + rng.integers(0, 2, shape)
    y = np.zeros((shape[0], 2 * shape[1]), np.float32)
    np.put_along_axis(y, indices, x, axis=1)
    return {"x": x, "indices": indices}, y


def test_later_runs_leave_earlier_results_alone(engine):
    examples = [example(shape) for shape in [(2, 5), (4, 64), (0, 3), (1, 7), (4, 64)]]
    results = [engine.run(inputs)["y"] for inputs, _ in examples]
    for result, (_, y) in zip(results, examples, strict=True):
        np.testing.assert_array_equal(result, y, strict=True)


def test_strided_and_torch_inputs_in_host_memory(engine):
    inputs, y = example((3, 8))
    given = {"x": np.asfortranarray(inputs["x"]), "indices": torch.tensor(inputs["indices"])}
    np.testing.assert_array_equal(engine.run(given)["y"], y, strict=True)


def test_threads_share_an_engine(engine):
    def check(seed):
        inputs, y = example((1 + seed % 4, 1 + seed), seed)
        return np.array_equal(engine.run(inputs)["y"], y)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(64)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"z": np.zeros(1)}, "the engine takes"),
        ({"x": np.zeros((2, 5))}, "'x' must be float32, not float64"),
        ({"x": np.zeros(5, "f4")}, "'x' must have shape"),
        ({"x": np.zeros((5, 5), "f4")}, r"outside the engine's range of \(0, 1\) to \(4, 64\)"),
        ({"x": [[1.0]]}, "expected a NumPy"),
        ({"indices": np.zeros((2, 4), "i8")}, "IndexedUnpool: 'indices' must have shape"),
        ({"indices": np.full((2, 5), 10)}, "IndexedUnpool: .*out of range"),
    ],
)
def test_an_error_names_its_cause_and_the_engine_still_works(engine, change, cause):
    inputs, y = example((2, 5))
    with pytest.raises(UnpoolError, match=cause):
        engine.run(inputs | change)
    np.testing.assert_array_equal(engine.run(inputs)["y"], y)


def test_bad_files_and_a_closed_engine(engine, tmp_path):
    for content, cause in (None, "cannot read"), (b"", "is empty"), (b"junk", "could not load"):
        if content is not None:
            (tmp_path / "bad").write_bytes(content)
        with pytest.raises(UnpoolError, match=cause):
            unpool.Engine(tmp_path / "bad")
    engine.close()
    with pytest.raises(UnpoolError, match="closed"):
        engine.run(example((1, 1))[0])


@pytest.mark.parametrize("engine", ON_GPU, indirect=True)
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("offset", [0, 1])
def test_device_arrays_stay_on_the_device(engine, library, offset):
    inputs, y = example((4, 33))
    x = torch.tensor(inputs["x"], device="cuda")[offset:]  # a later row is not aligned
    if library == "cupy":
        x = pytest.importorskip("cupy").asarray(x)
    result = engine.run({"x": x, "indices": inputs["indices"][offset:]})["y"]
    assert type(result) is type(x)
    assert result.tolist() == y[offset:].tolist()
