"""Finding and loading the shared libraries."""

import ctypes
import os
from functools import cache
from pathlib import Path

import unpool
from unpool.errors import UnpoolError

FILES = {
    "kernels": "libunpool.so",
    "onnxruntime": "libunpool_ort.so",
    "tensorrt": "libunpool_trt.so",
}


def find(name: str) -> Path | None:
    """Return the path of the library with this key of FILES, or None if it was not built."""
    chosen = os.environ.get("UNPOOL_LIBRARY_DIR")
    folders = [Path(chosen)] if chosen else [Path(root, "lib") for root in unpool.__path__]
    paths = (folder.absolute() / FILES[name] for folder in folders)
    return next((path for path in paths if path.is_file()), None)


def path(name: str) -> Path:
    """Like `find`, but raises UnpoolError if the library was not built."""
    found = find(name)
    if found is None:
        raise UnpoolError(f"{FILES[name]} was not built; `unpool doctor` says how to get it")
    return found


@cache
def load(name: str) -> ctypes.CDLL:
    """Load the library with this key of FILES. Raises UnpoolError if it was not built."""
    library = ctypes.CDLL(str(path(name)))
    library.unpool_take_fault.restype = ctypes.c_char_p
    return library


def check(message: bytes | None) -> None:
    """Raise UnpoolError if a function of the C API returned a message."""
    if message is not None:
        raise UnpoolError(message.decode(errors="replace"))


def raise_fault(name: str, any_thread: bool = False) -> None:
    """Raise if a finished GPU run of this thread, through that library, met a bad index."""
    check(load(name).unpool_take_fault(any_thread))
