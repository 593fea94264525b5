"""TensorRT's Python packages, which may be installed side by side."""

import os
from importlib.util import find_spec
from typing import Any

from unpool.errors import UnpoolError, import_optional, install_command

RTX = "tensorrt_rtx"
# In order of preference, each with the first version whose plugin interface is enough.
_OLDEST = {"tensorrt": (10, 3), RTX: (1, 7), "tensorrt_lean": (10, 3)}
_CHOICE = "UNPOOL_TENSORRT"


def installed() -> list[str]:
    """Return the installed packages' names, best first. UNPOOL_TENSORRT selects a single one."""
    choice = os.environ.get(_CHOICE)
    if choice and choice not in _OLDEST:
        raise UnpoolError(f"{_CHOICE} must be one of {', '.join(_OLDEST)}, not {choice!r}")
    return [name for name in ([choice] if choice else _OLDEST) if find_spec(name)]


def load(name: str) -> Any:
    """Import a package. Raises UnpoolError if it is missing or too old."""
    trt = import_optional(name, "tensorrt-rtx" if name == RTX else "tensorrt")
    if tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise UnpoolError(f"{name} {trt.__version__} is too old; unpool needs {oldest} or later")
    return trt


def preferred() -> Any:
    """Import the package that builds and runs engines. Raises UnpoolError if there is none."""
    if names := installed():
        return load(names[0])
    raise UnpoolError(
        f"{os.environ.get(_CHOICE) or 'TensorRT'} is not installed; run "
        f"{install_command('tensorrt')}, or take the extra tensorrt-rtx"
    )
