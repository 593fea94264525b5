"""`demo`, `doctor`, `path` and `bench`, and the libraries as people outside Python use them."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from backends import single_node_model
from unpool import trt
from unpool.bench import suites
from unpool.commands import main as cli
from unpool.io import model_files
from unpool.models import SegNet
from unpool.native import libraries
from unpool.ort import session as runtime

ROOT = Path(__file__).parents[2]


def output_of(capsys, *arguments):
    assert cli.main(arguments) == 0
    return capsys.readouterr().out


def test_the_demo_checks_builds_and_times_both_networks(capsys):
    text = output_of(capsys, "demo", "--small")
    assert text.count(" ms, unpool ") == text.count(f"on {runtime.best_device()}") == 2
    assert text.count("No engine" if trt.status().cannot_build else "Built a TensorRT engine") == 2


def test_doctor_shows_what_is_there(capsys):
    text = output_of(capsys, "doctor")
    for fact in onnxruntime.__version__, libraries.path("onnxruntime"), trt.status():
        assert str(fact) in text


def test_doctor_names_the_remedy_for_missing_libraries(tmp_path):
    environment = os.environ | {"UNPOOL_LIBRARY_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "unpool", "doctor"]
    text = subprocess.check_output(command, env=environment, text=True)
    assert "libunpool.so      not built; run `pip install" in text


def test_bench_prints_and_records_each_row(capsys, tmp_path):
    record = tmp_path / "times.json"
    text = output_of(
        capsys, "bench", "--only", "reflect3d", "--device", "cpu", "--json", str(record)
    )
    (row,) = json.loads(record.read_text())["rows"]
    assert "| reflect3d p1 | 1x32x32x96x96 | float32 |" in text
    assert row["bytes"] == 32 * 4 * (32 * 96 * 96 + 34 * 98 * 98)
    assert set(row["times"]) == {"unpool", "onnxruntime", "pytorch"}


def test_bench_times_portable_networks_and_pools(capsys, monkeypatch):
    from unpool.bench import portable

    tiny = partial(SegNet, (4,), (1,)), (3, 8, 8)
    monkeypatch.setitem(portable.ALL_NETWORKS, "2x2 net", tiny)
    output = output_of(capsys, "bench", "portable", "--only", "2x2", "--device", "cpu")
    rows = [line.split(" | ") for line in output.splitlines() if "2x2" in line]
    assert [row[3] == "-" for row in rows] == [False] * 2 + [True] * 4
    assert all(float(row[4].rstrip(" |")) > 0 for row in rows)


def test_bench_times_training_calls_and_steps(capsys, monkeypatch):
    from unpool.bench import training

    tiny = partial(SegNet, (4,), (1,)), (3, 8, 8)
    monkeypatch.setitem(training.NETWORKS, "1D, 3 net", tiny)
    monkeypatch.setitem(training.STEP_BATCHES, "1D, 3 net", 1)
    output = output_of(capsys, "bench", "training", "--only", "1D, 3", "--device", "cpu")
    rows = [line.split(" | ")[0] for line in output.splitlines() if "1D" in line]
    assert rows == ["| reflect 1D, 3", "| reflect 1D, 3, host", "| 1D, 3 net"]


def test_benchmarked_peers_compute_what_our_nodes_do():
    from unpool import ops
    from unpool.bench import workloads

    small = [w for w, _ in suites.random_rows(1, 120, cuda=False) if np.prod(w.shape) < 50_000]
    small += [
        workloads.gradient(w)
        for w in small
        if "values" not in w.name and w.op != "IndexedUnpool" and len(w.shape) > 3
    ]
    assert len({workload.op for workload in small}) == 9
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # with more, PyTorch's unpool has no fixed result
    try:
        for w in small:
            if "2.3" in w.name or "1.5" in w.name:  # PyTorch's CPU kernels differ among themselves
                continue
            inputs = w.inputs(torch.randn(w.shape))
            ours = ops.run(w.op, {"spatial_rank": len(w.shape) - 2, **w.attributes}, *inputs)
            theirs = w.pytorch(*inputs)
            torch.testing.assert_close(ours, theirs if isinstance(theirs, tuple) else (theirs,))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "entry_points"),
    [
        ("onnxruntime", {"RegisterCustomOps", "unpool_take_fault"}),
        (
            "tensorrt",
            {"getCreators", "setLoggerFinder", "unpool_take_fault", "unpool_trt_take_error"},
        ),
    ],
)
def test_a_library_exports_only_its_entry_points_and_links_no_runtime(name, entry_points):
    if not (path := libraries.find(name)):
        pytest.skip("the C++ plugin library was not built: there are no TensorRT headers")
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", path], text=True)
    watches = {f"unpool_{verb}_watch" for verb in ("create", "use", "destroy")}
    assert set(symbols.split()) == entry_points | watches
    needed = [
        line
        for line in subprocess.check_output(["readelf", "-d", path], text=True).splitlines()
        if "NEEDED" in line
    ]
    assert not [line for line in needed if any(w in line for w in ("cuda", "nvinfer", "onnx"))]


def test_the_header_is_c_and_the_library_serves_it(capsys, tmp_path):
    include, library = (output_of(capsys, "path", what).strip() for what in ("include", "kernels"))
    source = '#include <stdio.h>\n#include "unpool.h"\nint main(void) { puts(unpool_op(0)->name); }'
    command = ["cc", "-std=c99", "-I", include, "-xc", "-", "-xnone", library, "-o", tmp_path / "c"]
    subprocess.run(
        [*command, f"-Wl,-rpath,{Path(library).parent}"], input=source, text=True, check=True
    )
    assert subprocess.check_output(tmp_path / "c", text=True) == "IndexedMaxPool\n"


def test_the_cpp_example_runs_our_operators(capsys, tmp_path):
    sdk = Path(os.environ.get("ONNXRUNTIME_ROOT", tmp_path / "sdk"))
    if not sdk.exists():
        pytest.importorskip(
            "rattler", reason="needs ONNXRUNTIME_ROOT, or py-rattler for the header"
        )
        subprocess.run([sys.executable, ROOT / "cmake/onnxruntime_headers.py", sdk], check=True)
    headers = next(sdk.rglob("onnxruntime_cxx_api.h")).parent
    wanted = re.search(r"ORT_API_VERSION (\d+)", (headers / "onnxruntime_c_api.h").read_text())[1]
    if int(wanted) > int(onnxruntime.__version__.split(".")[1]):
        pytest.skip("the headers are newer than this ONNX Runtime; set ONNXRUNTIME_ROOT")
    runtime_library = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime_library)
    program, source = tmp_path / "run_model", ROOT / "examples/cpp/run_model.cpp"
    flags = ["-std=c++17", "-I", headers, f"-Wl,-rpath,{tmp_path}", "-o", program]
    subprocess.run(["c++", source, runtime_library, *flags], check=True)

    attributes, x = {"spatial_rank": 1, "pads": [2, 1]}, np.zeros((1, 1, 4), np.float32)
    model_files.save(single_node_model("ReflectionPad", attributes, [x]), tmp_path / "pad.onnx")
    library = output_of(capsys, "path", "onnxruntime").strip()
    printed = subprocess.check_output([program, library, tmp_path / "pad.onnx"], text=True)
    assert printed.split() == ["2", "1", "0", "1", "2", "3", "2"]
