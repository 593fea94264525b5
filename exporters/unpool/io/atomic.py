"""Writing files so that a failure or an interruption leaves no partial file."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unpool.errors import UnpoolError, quoted

PathLike = str | os.PathLike[str]


@contextmanager
def cleanup_on_sigterm() -> Iterator[None]:
    """Let SIGTERM run the block's `finally` clauses before it ends the process.

    Python runs signal handlers only in the main thread, so this does nothing in other threads.
    A handler that the application has installed is left alone.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    terminated = False

    def unwind(number: int, _frame: object) -> None:
        nonlocal terminated
        if not terminated:  # A second signal must not interrupt the cleanup.
            terminated = True
            raise SystemExit(128 + number)

    try:
        signal.signal(signal.SIGTERM, unwind)
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if terminated:
            signal.raise_signal(signal.SIGTERM)


def check_writable(destination: PathLike) -> None:
    """Raise UnpoolError if a file cannot be written at `destination`. Nothing is written."""
    path = Path(destination)
    if os.path.isdir(path):
        reason = "it is a folder"
    elif os.path.exists(path) and not os.path.isfile(path):
        reason = "it is not a regular file"
    elif not os.path.isdir(path.parent):
        reason = f"there is no folder {quoted(path.parent)}"
    elif os.path.exists(path) and not os.access(path, os.W_OK):
        reason = "it is read-only"
    elif not os.access(path.parent, os.W_OK):
        reason = "its folder is read-only"
    else:
        return
    raise UnpoolError(f"cannot write {quoted(path)}: {reason}")


@contextmanager
def atomic_path(destination: PathLike) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `destination` if the block succeeds.

    SIGTERM is handled between Python instructions, so keep long native calls out of the block.

    Raises:
        UnpoolError: The file cannot be written. `destination` is then unchanged.
    """
    path = Path(destination)
    check_writable(path)
    temporary = path.parent / f".unpool-{uuid.uuid4().hex}{path.suffix[:16]}"
    try:
        with cleanup_on_sigterm():
            try:
                temporary.touch(exist_ok=False)
                if path.exists():
                    shutil.copymode(path, temporary)
                yield temporary
                with temporary.open("rb") as written:
                    os.fsync(written.fileno())
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UnpoolError(f"cannot write {quoted(path)}: {error.strerror or error}") from error
