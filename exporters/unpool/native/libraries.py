"""Where the shared libraries are, and the GPU faults that each of them records."""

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
    """The path of a library in FILES, if it was built."""
    chosen = os.environ.get("UNPOOL_LIBRARY_DIR")
    folders = [Path(chosen)] if chosen else [Path(root, "lib") for root in unpool.__path__]
    paths = (folder.absolute() / FILES[name] for folder in folders)
    return next((path for path in paths if path.is_file()), None)


def path(name: str) -> Path:
    found = find(name)
    if found is None:
        raise UnpoolError(f"{FILES[name]} was not built; `unpool doctor` says how to get it")
    return found


@cache
def load(name: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path(name)))
    library.unpool_take_fault.restype = ctypes.c_char_p
    return library


def check(message: bytes | None) -> None:
    """Raise the message that a C function returned."""
    if message is not None:
        raise UnpoolError(message.decode(errors="replace"))


def raise_fault(name: str, any_thread: bool = False) -> None:
    """Raise if a finished GPU run of this thread, through that library, met a bad index."""
    check(load(name).unpool_take_fault(any_thread))
