"""The engines that timing chooses are saved, so that every process gives the same bits."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import unpool

pytestmark = pytest.mark.gpu

SHAPE = (4, 32, 96, 96)
PROGRAM = """
import hashlib, sys, numpy, unpool
session = unpool.session(sys.argv[1], ["CUDAExecutionProvider"])
(y,) = session.run(None, {"x": numpy.load(sys.argv[2])})
assert numpy.isfinite(y).all()
print(hashlib.sha1(y).hexdigest())
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a model of two layers in a new process, and returns a hash of its result."""
    folder = tmp_path_factory.mktemp("model")
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.SiLU(), nn.Conv2d(64, 64, 3), nn.ReLU())
    x = torch.randn(SHAPE).half()
    unpool.export(model.half().eval(), (x,), folder / "model.onnx", input_names=["x"])
    np.save(folder / "x.npy", x.numpy())
    command = [sys.executable, "-c", PROGRAM, folder / "model.onnx", folder / "x.npy"]
    return lambda cache: subprocess.check_output(
        command, env=os.environ | {"UNPOOL_CACHE_DIR": str(cache)}, cwd=folder
    )


def saved(cache):
    return {path: (path.stat().st_ino, path.read_bytes()) for path in cache.glob("engines/*")}


def test_processes_that_start_together_or_later_give_the_same_bits(run, tmp_path):
    cache = tmp_path / "a new folder"
    with ThreadPoolExecutor(3) as pool:
        results = set(pool.map(run, [cache] * 3))
    before = saved(cache)
    assert len(before) == 2
    assert results == {run(cache)}
    assert saved(cache) == before


def test_damaged_files_are_replaced(run, tmp_path):
    run(tmp_path)
    first, second = saved(tmp_path)
    first.write_bytes(b"")
    second.write_bytes(cut := second.read_bytes()[:-2])
    assert run(tmp_path) == run(tmp_path)
    assert first.read_bytes()
    assert second.read_bytes() != cut


def test_a_folder_that_cannot_be_made_does_no_harm(run, tmp_path):
    (file := tmp_path / "file").write_text("mine")
    assert run(file)
    assert file.read_text() == "mine"
