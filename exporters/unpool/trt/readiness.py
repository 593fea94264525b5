"""What TensorRT can do on this machine."""

from typing import Any, NamedTuple

from unpool.errors import UnpoolError
from unpool.native import gpu_check, libraries
from unpool.trt import loader, packages
from unpool.trt.build import create_builder
from unpool.trt.device import open_gpu


class Status(NamedTuple):
    """What `status` found. Printing it gives one line."""

    package: str | None  # the name to import; None if there is no usable one
    version: str | None
    plugin: str  # "C++" or "Python"
    cannot_build: str | None  # the reason, or None if engines can be built
    cannot_run: str | None  # the reason, or None if engines can run

    def __str__(self) -> str:
        if self.package is None:
            return str(self.cannot_build)
        builds = (
            f"cannot build engines ({self.cannot_build})" if self.cannot_build else "builds engines"
        )
        runs = f"cannot run them ({self.cannot_run})" if self.cannot_run else "runs them"
        return f"{self.package} {self.version} with the {self.plugin} plugin: {builds}; {runs}"


def status() -> Status:
    """Return whether engines can be built and run here. What is missing is never an error."""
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
    # The RTX edition times nothing, but the full builder runs each plugin on the GPU.
    return None if trt.__name__ == packages.RTX else gpu_check.launch_failure()


def _cannot_run(trt: Any) -> str | None:
    if reason := gpu_check.launch_failure():
        return reason
    try:
        _, gpu = open_gpu(0)
    except UnpoolError as error:
        return str(error)
    if trt.__name__ == packages.RTX and gpu.compute_capability() == (9, 0):
        return f"{packages.RTX} refuses Hopper GPUs; install tensorrt"
    return None
