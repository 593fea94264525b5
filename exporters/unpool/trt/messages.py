"""What TensorRT and the plugins have to say, gathered for the error that the user sees."""

import ctypes
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from tqdm import tqdm

from unpool import native
from unpool.errors import UnpoolError, printable
from unpool.native import libraries
from unpool.trt import plugin

# The parser warns of each attribute that is left at its default, and of each int64 port.
_NOISE = re.compile("not found in plugin node|has Int64 binding")
_SOURCE_PLACE = re.compile(r" ?In \w+ at \S+:\d+")
_errors: deque[str] = deque(maxlen=100)


@cache
def logger(trt: Any) -> Any:
    """Prints warnings, and keeps errors for `failure`. TensorRT holds it until the process ends."""

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity.name.endswith("ERROR"):
                _errors.append(message)
            elif severity.name == "WARNING" and not _NOISE.search(message):
                tqdm.write(f"TensorRT: {printable(message)}", sys.stderr)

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


def raise_fault(copies: Iterable[ctypes.CDLL]) -> None:
    """Raise if a finished run of this thread met a bad index, in either plugin."""
    faults = [library.unpool_take_fault(False) for library in copies]
    libraries.raise_fault("kernels")
    libraries.check(next(filter(None, faults), None))


def take(copies: Iterable[ctypes.CDLL]) -> list[str]:
    """The errors since the last call: this thread's plugins' first, then TensorRT's."""
    texts = [library.unpool_trt_take_error() for library in copies]
    causes = [plugin.take_error(), *(text.decode(errors="replace") for text in texts if text)]
    with suppress(IndexError):
        while True:
            causes.append(_errors.popleft())
    return [cause for cause in causes if cause]


def failure(what: str, details: Iterable[str] = ()) -> UnpoolError:
    """The error for a call that failed. Its cause is the most telling message at hand."""
    logged = take(plugin_libraries())
    ours = [cause for cause in logged if cause.partition(":")[0] in native.table()]
    cause = next(iter([*ours, *details, *logged]), "it gave no reason")
    return UnpoolError(f"{what}: {printable(_SOURCE_PLACE.sub('', cause).strip())}")


def forget() -> None:
    """Drop the errors so far, so that a later `failure` does not name them."""
    take(plugin_libraries())
