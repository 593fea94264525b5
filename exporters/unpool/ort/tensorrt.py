"""Giving our TensorRT plugins to ONNX Runtime's two TensorRT providers.

Both providers hand our nodes to TensorRT's parser, which looks for plugins in the registry of the
TensorRT library that the provider uses. The plugins must be there before the session is created.
"""

import logging
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime

from unpool.errors import UnpoolError, import_optional
from unpool.ort.options import has_providers
from unpool.ort.providers import TENSORRT, TENSORRT_RTX, UnavailableError
from unpool.trt import loader, packages

_logger = logging.getLogger(__name__)


def register_plugins(provider: str) -> bool:
    """Register the plugins for a TensorRT provider. Log a warning and return False on failure."""
    try:
        trt = packages.load(packages.RTX if provider == TENSORRT_RTX else "tensorrt")
        if provider == TENSORRT:
            _check_version(trt.__version__)
        loader.register(trt)
    except UnpoolError as error:
        _logger.warning(
            "%s cannot use unpool's plugins, so other providers will run those nodes: %s",
            provider,
            error,
        )
        return False
    return True


def _provider_library() -> Path:
    return Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_tensorrt.so"


def _check_version(installed: str) -> None:
    """Raise if the provider links another TensorRT than the package, which has its own registry."""
    library = _provider_library()
    linked = library.is_file() and re.search(rb"libnvinfer\.so\.(\d+)", library.read_bytes())
    if linked and (major := linked[1].decode()) != installed.partition(".")[0]:
        raise UnpoolError(
            f"this ONNX Runtime needs TensorRT {major}, and {installed} is installed; "
            f'run pip install "tensorrt=={major}.*"'
        )


def add_rtx_provider(options: onnxruntime.SessionOptions, settings: Mapping[str, Any]) -> None:
    """Add the TensorRT for RTX provider to session options, unless they have a provider already.

    Raises:
        UnavailableError: The provider is not installed, cannot be loaded, or has no GPU here.
    """
    if not hasattr(onnxruntime, "get_ep_devices"):
        raise UnavailableError(f"{TENSORRT_RTX} needs ONNX Runtime 1.24 or later")
    if not _rtx_devices():  # The application may have loaded the provider itself.
        _load_rtx_provider()
    number = int(settings.get("device_id", 0))
    if not (device := _rtx_devices()[number : number + 1]):
        raise UnavailableError(f"{TENSORRT_RTX} finds no GPU {number} that it supports")
    if not has_providers(options):
        options.add_provider_for_devices(device, {k: str(v) for k, v in settings.items()})


def _rtx_devices() -> list["onnxruntime.OrtEpDevice"]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == TENSORRT_RTX]


@cache
def _load_rtx_provider() -> None:
    try:
        package = import_optional("onnxruntime_ep_nv_tensorrt_rtx", "ort-tensorrt-rtx")
        onnxruntime.register_execution_provider_library(TENSORRT_RTX, package.get_library_path())
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise UnavailableError(f"{TENSORRT_RTX} cannot be loaded: {error}") from error
