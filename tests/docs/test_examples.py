"""The Python examples, each run as a script in an empty folder."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from unpool.graph.nodes import is_ours
from unpool.io import model_files
from unpool.trt.readiness import status

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example, and gives its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_segnet_to_engine(run):
    if reason := status().cannot_build:
        pytest.skip(reason)
    assert len(run("segnet_to_engine.py")["report"].replaced) == 6
    assert Path("segnet.engine").stat().st_size > 0


def test_convert_existing(run):
    assert run("convert_existing.py")["result"]
    assert sum(map(is_ours, model_files.load("converted.onnx").graph)) == 4


def test_reflection_image_does_not_darken_the_borders(run):
    image = pytest.importorskip("PIL.Image")
    run("reflection_image.py")
    before, after = np.split(np.asarray(image.open("reflection.png")), 2, axis=1)
    assert (before[0, :100] == after[0, :100]).all() and (before != after).any()


def test_saliency_equals_autograd(run):
    image = pytest.importorskip("PIL.Image")
    # Small and without flat areas, so that no pool meets a near-tie.
    noise = np.random.default_rng(0).integers(0, 256, (17, 23, 3), np.uint8)
    image.fromarray(noise).save("my picture.png")
    assert run("saliency.py", "my picture.png")["error"] < 1e-5
    picture, saliency = np.split(np.asarray(image.open("saliency.png")), 2, axis=1)
    assert (picture == noise).all() and saliency.min() < saliency.max() == 255


def test_deterministic_training_learns_and_repeats(run):
    variables = run("train_deterministically.py")
    assert variables["same"] and variables["losses"][-1] < 0.7 * variables["losses"][0]
