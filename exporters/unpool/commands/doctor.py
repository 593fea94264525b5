"""Show what is installed and built, and how to install what is missing."""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

from unpool import native
from unpool.errors import UnpoolError, import_optional, install_command
from unpool.native import gpu_check, libraries

_REBUILD = "run `pip install --force-reinstall --no-deps .` in a clone of unpool"
_FIRST_STEPS = {
    "onnxruntime": "go online or set ONNXRUNTIME_ROOT to ONNX Runtime's SDK, and ",
    "tensorrt": "set TENSORRT_ROOT to TensorRT's SDK and ",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _kernels() -> str:
    if architectures := native.cuda_architectures():
        return f"CPU, and CUDA {gpu_check.toolkit_version()} for {', '.join(architectures)}"
    return f"CPU only; for CUDA put nvcc on PATH and {_REBUILD}"


def _gpu() -> str:
    if not native.cuda_architectures():
        return "not looked for, as there are no CUDA kernels"
    name = native.cuda_device()
    if reason := gpu_check.launch_failure():
        return f"{name} is not usable: {reason}" if name else f"none is usable: {reason}"
    return f"{name}; a test kernel ran"


def _onnxruntime() -> str:
    from unpool.ort.session import cuda_unavailable_reason

    ort = import_optional("onnxruntime", "cpu")
    reason = cuda_unavailable_reason()
    default = f"sessions run on the CPU: {reason}" if reason else "sessions run on CUDA"
    return f"{ort.__version__} with {', '.join(ort.get_available_providers())}; {default}"


def _tensorrt() -> str:
    from unpool import trt

    return str(trt.status())


def _findings() -> Iterator[tuple[str, str]]:
    yield "unpool", f"{_version('unpool') or 'from source'}, on Python {platform.python_version()}"
    for name, file in libraries.FILES.items():
        first = _FIRST_STEPS.get(name, "")
        yield file, str(libraries.find(name) or f"not built; {first}{_REBUILD}")
    for name, find in (
        ("kernels", _kernels),
        ("GPU", _gpu),
        ("ONNX Runtime", _onnxruntime),
        ("TensorRT", _tensorrt),
    ):
        try:
            yield name, find()
        except UnpoolError as error:
            yield name, str(error)
    yield "ONNX", metadata.version("onnx")
    yield "PyTorch", _version("torch") or f"missing; to export, run {install_command('torch')}"


def run(args: argparse.Namespace) -> int:
    for name, finding in _findings():
        print(f"{name:18}{finding}")
    return 0
