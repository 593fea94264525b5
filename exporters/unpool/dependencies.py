"""Optional dependencies, imported where they are used."""

from importlib import import_module
from typing import Any

from unpool.errors import UnpoolError


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in a clone of unpool'


def need(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UnpoolError(f"this needs {module} ({error}); run {install_command(extra)}") from error
