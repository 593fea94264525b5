"""Collecting the messages of TensorRT and the plugins, for the error that the user sees."""

import ctypes
import logging
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from unpool import native
from unpool.errors import UnpoolError, printable
from unpool.native import libraries
from unpool.trt import plugin

# The parser warns of each attribute that is left at its default, and of each int64 port.
_NOISE = re.compile("not found in plugin node|has Int64 binding")
_SOURCE_PLACE = re.compile(r" ?In \w+ at \S+:\d+")
_log = logging.getLogger(__name__)
_errors: deque[str] = deque(maxlen=100)


@cache
def logger(trt: Any) -> Any:
    """Return the ILogger for a TensorRT package. It logs warnings and keeps errors for `failure`.

    It is cached because TensorRT holds its first logger until the process ends.
    """

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity.name.endswith("ERROR"):
                _errors.append(message)
            elif severity.name == "WARNING" and not _NOISE.search(message):
                _log.warning("TensorRT: %s", printable(message))

    return Logger()


class _LinkMap(ctypes.Structure):
    """The head of `struct link_map` in <link.h>."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def _loaded_names() -> Iterator[str]:
    link = ctypes.CDLL(None)._handle
    while link := _LinkMap.from_address(link).next:
        yield os.fsdecode(_LinkMap.from_address(link).name)


def plugin_libraries() -> list[ctypes.CDLL]:
    """Every copy of the C++ plugin library in the process: an engine may bring its own."""
    found = []
    for name in list(_loaded_names()):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(name, os.RTLD_NOLOAD)
            library.unpool_trt_take_error.restype = ctypes.c_char_p
            library.unpool_take_fault.restype = ctypes.c_char_p
            found.append(library)
    return found


def fault_libraries() -> list[ctypes.CDLL]:
    """Every library whose kernels a plugin may launch, for a `faults.Watch`."""
    return [libraries.load("kernels"), *plugin_libraries()]


def take(copies: Iterable[ctypes.CDLL]) -> list[str]:
    """Return and clear the errors so far: those of this thread's plugins, then TensorRT's."""
    causes = _take_plugin_errors(copies)
    with suppress(IndexError):
        while True:
            causes.append(_errors.popleft())
    return causes


def _take_plugin_errors(copies: Iterable[ctypes.CDLL]) -> list[str]:
    texts = [library.unpool_trt_take_error() for library in copies]
    causes = [plugin.take_error(), *(text.decode(errors="replace") for text in texts if text)]
    return [cause for cause in causes if cause]


def plugin_error() -> str | None:
    """Return and clear the message of this thread's last failed plugin callback."""
    return next(iter(_take_plugin_errors(plugin_libraries())), None)


def without_source_place(message: str) -> str:
    """Drop the places in TensorRT's own source code from one of its messages."""
    return _SOURCE_PLACE.sub("", message).strip()


def failure(what: str) -> UnpoolError:
    """Return the error for a failed call. A plugin's message is preferred to TensorRT's."""
    logged = take(plugin_libraries())
    ours = [cause for cause in logged if cause.partition(":")[0] in native.table()]
    cause = next(iter([*ours, *logged]), "it gave no reason")
    return UnpoolError(f"{what}: {printable(without_source_place(cause))}")


def forget() -> None:
    """Drop the errors so far, so that a later `failure` does not name them."""
    take(plugin_libraries())
