"""What TensorRT can do on this machine."""

from typing import Any, NamedTuple

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import libraries
from unpool.trt import loader, packages
from unpool.trt.build import create_builder
from unpool.trt.device import open_gpu


class Status(NamedTuple):
    package: str | None  # the name to import; None if there is no usable one
    version: str | None
    plugin: str  # "C++" or "Python"
    cannot_build: str | None  # the reason, or None if engines can be built
    cannot_run: str | None  # likewise

    def __str__(self) -> str:
        if self.package is None:
            return str(self.cannot_build)
        builds = (
            f"cannot build engines ({self.cannot_build})" if self.cannot_build else "builds engines"
        )
        runs = f"cannot run them ({self.cannot_run})" if self.cannot_run else "runs them"
        return f"{self.package} {self.version} with the {self.plugin} plugin: {builds}; {runs}"


def status() -> Status:
    """Never raises for a lack: each is a reason in the result."""
    plugin = "C++" if libraries.find("tensorrt") else "Python"
    try:
        trt = packages.preferred()
        loader.register(trt)
    except UnpoolError as error:
        return Status(None, None, plugin, str(error), str(error))
    return Status(trt.__name__, trt.__version__, plugin, _cannot_build(trt), _cannot_run(trt))


def _cannot_build(trt: Any) -> str | None:
    try:
        create_builder(trt)
    except UnpoolError as error:
        return str(error)
    return None


def _cannot_run(trt: Any) -> str | None:
    if not native.cuda_architectures():
        return "this build has no CUDA kernels; reinstall with nvcc on PATH"
    try:
        _, gpu = open_gpu(0)
    except UnpoolError as error:
        return str(error)
    if trt.__name__ == packages.RTX and gpu.compute_capability() == (9, 0):
        return f"{packages.RTX} refuses Hopper GPUs; install tensorrt"
    return None
