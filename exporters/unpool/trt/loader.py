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
# The Python creators of each package, kept here because a registry does not keep them alive.
_creators: dict[str, list[Any]] = {}


def load_plugins() -> None:
    """Register the plugins with every TensorRT package that is installed.

    Call this before TensorRT's own parser or runtime meets an `ai.unpool` node. It registers the
    C++ plugins where their library was built, and otherwise the Python ones. Calling it again does
    nothing.

    Raises:
        UnpoolError: TensorRT is missing or too old, or it refuses the plugins.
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
        if not found.issuperset(plugin.operators()):
            source = quoted(library) if library else "the Python plugin"
            raise UnpoolError(f"{trt.__name__} {trt.__version__} refused {source}")
        _creators[trt.__name__] = creators


def _load_rtx_alias() -> None:
    try:
        ctypes.CDLL(str(libraries.path("kernels").with_name(_RTX_ALIAS)))
    except OSError as error:
        raise UnpoolError(f"{packages.RTX} cannot parse plugin nodes: {error}") from error
