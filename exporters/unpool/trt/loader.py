"""Registering the plugins with TensorRT."""

import ctypes
import threading
from contextlib import suppress
from typing import Any

from unpool import native
from unpool.errors import UnpoolError, quoted
from unpool.native import libraries
from unpool.trt import packages, plugin

_RTX_ALIAS = "libunpool_rtx_alias.so"  # see plugins/CMakeLists.txt
_lock = threading.Lock()
# By package. A registry does not keep the Python creators alive.
_creators: dict[str, list[Any]] = {}


def load_plugins() -> None:
    """Register the plugins with every TensorRT package that is installed.

    They are the C++ library's where it was built, and else their Python twins.
    """
    register(packages.preferred())
    for name in packages.installed()[1:]:
        with suppress(UnpoolError):  # an unusable package beside a good one
            register(packages.load(name))


def register(trt: Any) -> None:
    """Register the plugins with one package, once."""
    with _lock:
        if trt.__name__ in _creators:
            return
        if trt.__name__ == packages.RTX:
            _load_rtx_alias()
        registry, creators = trt.get_plugin_registry(), []
        if library := libraries.find("tensorrt"):
            registry.load_library(str(library))
        else:
            creators = plugin.creators(trt)
            for creator in creators:
                registry.register_creator(creator, native.DOMAIN)
        found = {c.name for c in registry.all_creators if c.plugin_namespace == native.DOMAIN}
        if not found.issuperset(native.table()):
            source = quoted(library) if library else "the Python plugin"
            raise UnpoolError(f"{trt.__name__} {trt.__version__} refused {source}")
        _creators[trt.__name__] = creators


def _load_rtx_alias() -> None:
    try:
        ctypes.CDLL(str(libraries.path("kernels").with_name(_RTX_ALIAS)))
    except OSError as error:
        raise UnpoolError(f"{packages.RTX} cannot parse plugin nodes: {error}") from error
