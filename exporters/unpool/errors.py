"""The error that users see, and helpers for writing its messages."""

import os
from importlib import import_module
from typing import Any


class UnpoolError(Exception):
    """A bad request, file or installation. The message names the cause."""


def printable(text: str) -> str:
    """Return `text` with its control characters escaped, so that it stays text in a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def brief(error: Exception) -> str:
    """Return the start of another library's error message, on one line."""
    return " ".join(str(error).split())[:400]


def quoted(path: str | os.PathLike[str]) -> str:
    """Return a path as messages show it."""
    return repr(os.fspath(path))


def install_command(extra: str) -> str:
    """Return the command that a user runs to install one of the package's extras."""
    return f'pip install ".[{extra}]" in a clone of unpool'


def import_optional(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an error that names the extra which installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UnpoolError(f"this needs {module} ({error}); run {install_command(extra)}") from error
