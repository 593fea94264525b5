"""Exact, fast pooling, unpooling, upsampling and padding for ONNX Runtime and TensorRT."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unpool.errors import UnpoolError

if TYPE_CHECKING:
    from unpool import ops
    from unpool.commands.optimize import optimize
    from unpool.ort.session import register, session
    from unpool.parity import verify
    from unpool.passes.convert import convert
    from unpool.pytorch.accelerating import accelerate
    from unpool.pytorch.exporting import export
    from unpool.pytorch.translation import translation_table
    from unpool.trt import Engine, build_engine, load_plugins

__all__ = [
    "Engine",
    "UnpoolError",
    "accelerate",
    "build_engine",
    "convert",
    "export",
    "load_plugins",
    "ops",
    "optimize",
    "register",
    "session",
    "translation_table",
    "verify",
]

# Imported on first use, so that each name needs only its own dependencies.
_HOMES = {
    "Engine": "trt",
    "accelerate": "pytorch.accelerating",
    "build_engine": "trt",
    "convert": "passes.convert",
    "export": "pytorch.exporting",
    "load_plugins": "trt",
    "optimize": "commands.optimize",
    "register": "ort.session",
    "session": "ort.session",
    "translation_table": "pytorch.translation",
    "verify": "parity",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("unpool.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'unpool' has no attribute {name!r}")
    return getattr(import_module(f"unpool.{_HOMES[name]}"), name)
