"""Writing files so that a failure leaves nothing half done."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unpool.errors import UnpoolError, quoted

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(destination: PathLike) -> Iterator[Path]:
    """An empty file beside `destination`, which takes its place if the block succeeds."""
    path = Path(destination)
    temporary = path.parent / f".unpool-{uuid.uuid4().hex}{path.suffix[:16]}"
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise UnpoolError(f"cannot write {quoted(path)}: it is {kind}")
        if not path.parent.is_dir():
            raise UnpoolError(
                f"cannot write {quoted(path)}: there is no folder {quoted(path.parent)}"
            )
        temporary.touch(exist_ok=False)
        try:
            if path.exists():
                if not os.access(path, os.W_OK):
                    raise UnpoolError(f"cannot write {quoted(path)}: it is read-only")
                shutil.copymode(path, temporary)
            yield temporary
            with temporary.open("rb") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UnpoolError(f"cannot write {quoted(path)}: {error.strerror or error}") from error
