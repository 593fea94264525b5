"""Writing files so that a failure, or the end of the process, leaves nothing partial behind.

None of this uses a signal handler, which Python runs only in the main thread, and not before a long
native call returns.
"""

import os
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from unpool.errors import UnpoolError, quoted

PathLike = str | os.PathLike[str]

# `read` returns when the pipe closes, which it does however our process ends.
_REMOVE_WHEN_ORPHANED = 'trap "" HUP INT TERM; read -r line; exec rm -rf -- "$0"'


@contextmanager
def _removed_if_killed(path: Path) -> Iterator[None]:
    """Have a shell wait beside the block, to remove `path` if this process ends within it."""
    with ExitStack() as stack:
        with suppress(OSError):  # A system without a shell only loses this safeguard.
            shell = subprocess.Popen(
                ["/bin/sh", "-c", _REMOVE_WHEN_ORPHANED, path.absolute()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                start_new_session=True,
            )
            stack.enter_context(shell)
            stack.callback(shell.kill)
        yield


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty temporary folder, which goes away with the block or with the process.

    Raises:
        OSError: The folder cannot be made.
    """
    with ExitStack() as stack:
        folder = Path(tempfile.gettempdir(), f"unpool-{uuid.uuid4().hex}")
        stack.enter_context(_removed_if_killed(folder))
        folder.mkdir(0o700)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


class PendingFile(NamedTuple):
    """A file that is not yet where others can find it."""

    path: Path  # to open it by
    descriptor: int
    hidden: Path  # the name that it has, or will have for a moment, in its folder

    def publish(self, destination: Path, *, replace: bool) -> None:
        """Give the file its name. Unless it may `replace` a file, that name must be free."""
        os.fsync(self.descriptor)
        if self.path != self.hidden:  # Given a descriptor, `link` follows the path to the file.
            os.link(self.path, self.hidden, src_dir_fd=self.descriptor)
        if not replace:
            destination.touch(exist_ok=False)
        self.hidden.replace(destination)


@contextmanager
def pending_file(folder: Path) -> Iterator[PendingFile]:
    """Yield an empty file that can be published in `folder`, and else is discarded.

    Raises:
        OSError: The file cannot be made.
    """
    hidden = folder / f".unpool-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
            path = Path(f"/proc/self/fd/{descriptor}")
        except OSError:  # Some file systems, such as NFS, have no files without a name.
            stack.enter_context(_removed_if_killed(hidden))
            descriptor, path = os.open(hidden, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666), hidden
        stack.callback(os.close, descriptor)
        stack.callback(hidden.unlink, missing_ok=True)
        yield PendingFile(path, descriptor, hidden)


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

    Raises:
        UnpoolError: The file cannot be written. `destination` is then unchanged.
    """
    path = Path(destination)
    check_writable(path)
    try:
        with pending_file(path.parent) as file:
            if path.exists():
                shutil.copymode(path, file.path)
            yield file.path
            file.publish(path, replace=True)
    except OSError as error:
        raise UnpoolError(f"cannot write {quoted(path)}: {error.strerror or error}") from error
