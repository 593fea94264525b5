"""Show what is installed and built, and the command that mends each lack."""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

from unpool import native
from unpool.errors import UnpoolError, import_optional, install_command
from unpool.native import libraries

_REBUILD = "run `pip install --force-reinstall --no-deps .` in a clone of unpool"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _kernels() -> str:
    if architectures := native.cuda_architectures():
        return f"CPU, and CUDA for {', '.join(architectures)}"
    return f"CPU only; for CUDA put nvcc on PATH and {_REBUILD}"


def _gpu() -> str:
    if not native.cuda_architectures():
        return "not looked for, as there are no CUDA kernels"
    return native.cuda_device() or "none; `nvidia-smi` should list one, with a recent driver"


def _onnxruntime() -> str:
    from unpool.ort import session as runtime

    ort = import_optional("onnxruntime", "cpu")
    lack = runtime.cuda_unavailable_reason()
    default = f"sessions run on the CPU: {lack}" if lack else "sessions run on CUDA"
    return f"{ort.__version__} with {', '.join(ort.get_available_providers())}; {default}"


def _tensorrt() -> str:
    from unpool import trt

    return str(trt.status())


def _findings() -> Iterator[tuple[str, str]]:
    yield "unpool", f"{_version('unpool') or 'from source'}, on Python {platform.python_version()}"
    for name, file in libraries.FILES.items():
        first = "set TENSORRT_ROOT to TensorRT's SDK and " if name == "tensorrt" else ""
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
