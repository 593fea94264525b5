"""Finding out whether a run on the GPU met an index that is out of range.

A kernel cannot return an error. It writes the fault to a word of host memory instead, which is
read once the stream is idle. Each shared library keeps its own words.
"""

import ctypes
import threading
from collections.abc import Iterable
from functools import cache

from unpool.native import libraries

_thread = threading.local()


class Watch:
    """A context manager that raises UnpoolError if a run launched inside it met a bad index.

    The block must wait for its stream before it ends. Runs outside the block do not affect it.
    One thread may use a watch at a time.

    Args:
        copies: The loaded libraries whose kernels the runs use.
        replays_graphs: Whether a CUDA graph that is captured inside the block reports to this
            watch. Every replay of it, from any thread, must then be inside this watch too.
    """

    def __init__(self, copies: Iterable[ctypes.CDLL], replays_graphs: bool = False) -> None:
        self._copies = list(copies)
        # The library that an engine of version 0.1 embeds reports only to the thread.
        self._handles = [
            (library, _declared(library).unpool_create_watch(replays_graphs))
            for library in self._copies
            if hasattr(library, "unpool_create_watch")
        ]

    def __enter__(self) -> None:
        for library, handle in self._handles:
            library.unpool_use_watch(handle)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        messages = [library.unpool_take_fault(False) for library in self._copies]
        for library, _handle in self._handles:
            library.unpool_use_watch(None)
        if error_type is None:
            libraries.check(next(filter(None, messages), None))

    def __del__(self) -> None:
        for library, handle in self._handles:
            library.unpool_destroy_watch(handle)


@cache
def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    library.unpool_create_watch.restype = ctypes.c_void_p
    library.unpool_use_watch.argtypes = library.unpool_destroy_watch.argtypes = [ctypes.c_void_p]
    return library


def thread_watch(*names: str) -> Watch:
    """Return the calling thread's own watch over the libraries with these keys of `FILES`."""
    watches = vars(_thread).setdefault("watches", {})
    if names not in watches:
        watches[names] = Watch(map(libraries.load, names))
    return watches[names]
