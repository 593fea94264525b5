"""Telling whether the process's other Python threads are at rest.

While a CUDA graph is being captured, CUDA fails any call that waits for the whole GPU, such as
`torch.cuda.synchronize()`, in every thread. A capture that the application did not ask for must not
cause that, so it is put off while other threads are at work.
"""

import threading
import time

REST_SECONDS = 0.05

# By thread: its CPU time, and when that value was first seen.
_last_seen: dict[int, tuple[int, float]] = {}
_blocked: set[int] = set()


class Lock:
    """A reentrant lock. A thread that waits for it counts as being at rest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            _blocked.add(thread := threading.get_native_id())
            try:
                self._lock.acquire()
            finally:
                _blocked.discard(thread)

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def are_at_rest() -> bool:
    """Return whether no other thread has run lately, judging by this call and earlier ones."""
    global _last_seen
    now, before, seen = time.monotonic(), _last_seen, {}
    for thread in threading.enumerate():
        if thread.native_id and (used := _cpu_time(thread.native_id)) is not None:
            last = before.get(thread.native_id)
            seen[thread.native_id] = last if last and last[0] == used else (used, now)
    _last_seen = seen
    others = seen.keys() - _blocked.copy() - {threading.get_native_id()}
    return all(now - seen[thread][1] >= REST_SECONDS for thread in others)


def _cpu_time(thread: int) -> int | None:
    # This is Linux's clock ID for a thread. `pthread_getcpuclockid` crashes if the thread is gone.
    try:
        return time.clock_gettime_ns(~thread << 3 | 6)
    except OSError:
        return None
