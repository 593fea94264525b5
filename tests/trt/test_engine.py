"""`Engine` around a stand-in for TensorRT's runtime: with PyCUDA on a GPU, and on the host."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace as Namespace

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


def test_a_run_uses_the_first_profile_that_fits(engine):
    for shape in (2, 5), (6, 8), (5, 3), (4, 64):
        inputs, y = example(shape)
        np.testing.assert_array_equal(engine.run(inputs)["y"], y, strict=True)
    assert engine.shape_range("x", profile=1) == [(5, 1), (6, 8), (6, 8)]
    with pytest.raises(UnpoolError, match=r"in profile 0; .* \(5, 1\) to \(6, 8\) in profile 1"):
        engine.run(example((5, 9))[0])
    with pytest.raises(UnpoolError, match="no range for 'x' in profile 2"):
        engine.shape_range("x", profile=2)


def test_the_range_of_an_input_that_holds_sizes_is_of_its_values(engine, tmp_path):
    stand_in = packages.preferred().stand_in
    stand_in.get_tensor_location = lambda name: Namespace(name="HOST" if name == "x" else "DEVICE")
    stand_in.get_tensor_profile_values = lambda profile, name: {(0, "x"): [[2], [3], [9]]}.get(
        (profile, name), []
    )
    assert unpool.Engine(tmp_path / "m.engine").shape_range("x") == [(2,), (3,), (9,)]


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
        ({"x": np.zeros((7, 5), "f4")}, r"outside the engine's range of \(0, 1\) to \(4, 64\)"),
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


@pytest.mark.parametrize("engine", ON_GPU, indirect=True)
def test_a_run_waits_for_work_in_a_pycuda_context_of_the_callers_own(engine):
    import pycuda.driver as cuda
    from pycuda import gpuarray

    inputs, y = example((4, 32))
    context = cuda.Device(0).make_context()  # as pycuda.autoinit does
    try:
        ready, x = gpuarray.to_gpu(inputs["x"]), gpuarray.to_gpu(np.zeros_like(inputs["x"]))
        ballast = cuda.mem_alloc(1 << 30)
        engine.run(inputs | {"x": x})  # the first run loads kernels, and that takes time too
        for _ in range(200):  # keeps the copy waiting
            cuda.memset_d8_async(ballast, 0, 1 << 30)
        cuda.memcpy_dtod_async(x.ptr, ready.ptr, x.nbytes)
        np.testing.assert_array_equal(engine.run(inputs | {"x": x})["y"].get(), y)
    finally:
        context.pop()
