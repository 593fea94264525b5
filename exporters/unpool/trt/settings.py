"""The builder's settings that users choose: timing cache, workspace limit, optimization level."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unpool.errors import UnpoolError, quoted
from unpool.io.atomic import PathLike, atomic_path
from unpool.trt import messages, packages

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """The arguments of `build_engine` with the same names. None keeps TensorRT's default."""

    timing_cache: PathLike | None
    workspace: int | None
    optimization_level: int | None

    def __post_init__(self) -> None:
        size, level = self.workspace, self.optimization_level
        if size is not None and not (isinstance(size, int) and 0 <= size < 2**63):
            raise UnpoolError(f"the workspace limit must be a number of bytes, not {size!r}")
        if level is not None and not (isinstance(level, int) and 0 <= level <= 5):
            raise UnpoolError(f"the optimization level must be from 0 to 5, not {level!r}")

    def applied(self, trt: Any, config: Any) -> AbstractContextManager[None]:
        """Set up a builder config. The build runs inside the returned context manager."""
        if self.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace)
        if self.optimization_level is not None:
            config.builder_optimization_level = self.optimization_level
        if self.timing_cache is None:
            return nullcontext()
        if trt.__name__ == packages.RTX:
            _log.warning("%s times no layers, so it ignores the timing cache", packages.RTX)
            return nullcontext()
        return _timing_cache(config, Path(self.timing_cache))


@contextmanager
def _timing_cache(config: Any, path: Path) -> Iterator[None]:
    """Load the cache, and save it if the block succeeds. A file that is refused is kept."""
    try:
        stored = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise UnpoolError(f"cannot read {quoted(path)}: {error.strerror}") from error
    messages.forget()
    cache = config.create_timing_cache(stored)
    if cache is None or not config.set_timing_cache(cache, False):
        raise messages.failure(
            f"{quoted(path)} is not a timing cache for this GPU and version of TensorRT"
        )
    yield
    with atomic_path(path) as temporary:
        temporary.write_bytes(config.get_timing_cache().serialize())
