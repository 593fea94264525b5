"""`doctor` and `trt.status` call a GPU usable only after a kernel has run on it."""

import os
import subprocess
import sys
from types import SimpleNamespace as Namespace

import pytest

from unpool import native
from unpool.commands import doctor
from unpool.native import gpu_check
from unpool.trt import loader, packages, readiness

# All that the CUDA runtime asks of a driver that is too old for it.
OLD_DRIVER = "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"


def test_a_driver_that_is_older_than_the_toolkit_is_named(tmp_path):
    if not native.cuda_architectures():
        pytest.skip("this build has no CUDA kernels")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=OLD_DRIVER, text=True, check=True)
    script = "from unpool.commands import doctor; print(doctor._gpu())"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    text = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert f"built with CUDA {gpu_check.toolkit_version()}, but" in text
    assert "driver supports only CUDA 11.8" in text


@pytest.mark.gpu
def test_a_kernel_runs():
    assert gpu_check.launch_failure() is None
    assert doctor._gpu() == f"{native.cuda_device()}; a test kernel ran"


@pytest.mark.parametrize(("package", "builds"), [("tensorrt", False), (packages.RTX, True)])
def test_only_the_rtx_edition_builds_where_no_kernel_runs(package, builds, monkeypatch):
    monkeypatch.setattr(packages, "preferred", lambda: Namespace(__name__=package, __version__="1"))
    monkeypatch.setattr(loader, "register", lambda trt: None)
    monkeypatch.setattr(readiness, "create_builder", lambda trt: None)
    monkeypatch.setattr(gpu_check, "launch_failure", lambda: "the driver is too old")
    status = readiness.status()
    assert status.cannot_run == "the driver is too old"
    assert status.cannot_build == (None if builds else status.cannot_run)
