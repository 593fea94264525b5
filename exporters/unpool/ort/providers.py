"""Choosing ONNX Runtime's execution providers, and checking that they can run here."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from unpool import native
from unpool.errors import UnpoolError, import_optional, install_command

if TYPE_CHECKING:
    import onnxruntime

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
TENSORRT_RTX = "NvTensorRTRTXExecutionProvider"
TENSORRT_PROVIDERS = (TENSORRT, TENSORRT_RTX)
PROVIDERS = {"cuda": CUDA, "cpu": CPU}  # By device.

# As in ONNX Runtime: a name, or a name with its options.
ProviderArgument = str | tuple[str, Mapping[str, Any]]


class UnavailableError(UnpoolError):
    """A provider cannot run here. The next one that the caller named may."""


class Provider(NamedTuple):
    """An execution provider and its options."""

    name: str
    options: dict[str, Any]


def cuda_unavailable_reason() -> str | None:
    """Return why the CUDA provider cannot run the operators and how to fix it, or else None."""
    if CUDA not in import_optional("onnxruntime", "cpu").get_available_providers():
        return (
            f"this ONNX Runtime has no CUDA provider; uninstall it and run {install_command('gpu')}"
        )
    if not native.cuda_architectures():
        return "unpool was built without its CUDA kernels; reinstall it with nvcc on PATH"
    if native.cuda_device() is None:
        return "there is no NVIDIA GPU, or its driver is too old for this build"
    return None


def best_device() -> str:
    """Return "cuda" if the CUDA provider can run the operators, or else "cpu"."""
    return "cpu" if cuda_unavailable_reason() else "cuda"


def parse(providers: Sequence[ProviderArgument] | None) -> list[Provider]:
    """Return the providers that a caller asked for, in order of preference."""
    if not providers:
        providers = [CPU] if cuda_unavailable_reason() else [CUDA, CPU]
    if isinstance(providers, str):
        providers = [providers]
    try:
        pairs = [(entry, {}) if isinstance(entry, str) else entry for entry in providers]
        return [Provider(name, dict(options)) for name, options in pairs]
    except (TypeError, ValueError) as error:
        raise UnpoolError("providers must be a list of names or of (name, options)") from error


def load(
    provider: Provider, others: list[Provider], options: "onnxruntime.SessionOptions"
) -> list[Provider]:
    """Load what a provider needs before a session is created.

    Args:
        provider: The provider to run on. Its name is empty if `options` select it.
        others: The providers that the caller named after it.
        options: The session options. A provider from a separate package is added to them.

    Returns:
        The providers for the nodes that `provider` leaves.

    Raises:
        UnavailableError: The provider is not installed or cannot run here.
    """
    runtime = import_optional("onnxruntime", "cpu")
    available, has_cuda = runtime.get_available_providers(), not cuda_unavailable_reason()
    if provider.name == CUDA and not has_cuda:
        raise UnavailableError(cuda_unavailable_reason())
    if provider.name == TENSORRT_RTX:
        from unpool.ort import tensorrt

        tensorrt.add_rtx_provider(options, provider.options)
    elif provider.name and provider.name not in available:
        raise UnavailableError(f"ONNX Runtime has {', '.join(available)}, not {provider.name}")
    others = [p for p in others if p.name in available and (p.name != CUDA or has_cuda)]
    if provider.name == TENSORRT and has_cuda and all(p.name != CUDA for p in others):
        others.insert(0, Provider(CUDA, {"device_id": provider.options.get("device_id", 0)}))
    if any(p.name == CUDA for p in (provider, *others)) and hasattr(runtime, "preload_dlls"):
        runtime.preload_dlls()  # It finds CUDA and cuDNN in their Python packages.
    return others


def failed_to_load(name: str) -> UnavailableError:
    """Return the error for a provider that ONNX Runtime lists, but left out of a session."""
    message = f"ONNX Runtime could not load {name}; its log names the library that is missing"
    if extra := {CUDA: "gpu", TENSORRT: "ort-tensorrt"}.get(name):
        message += f". To install it, run {install_command(extra)}"
    return UnavailableError(message)
