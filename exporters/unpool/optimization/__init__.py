"""Rewrites that move fewer bytes on one provider, and keep every result."""

from typing import Any

import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.files import PathLike
from unpool.graph import files
from unpool.graph.nodes import is_ours
from unpool.optimization.blocked import keep_blocked_layout
from unpool.optimization.compact import compact_indices
from unpool.optimization.fusion import fuse_biases, fuse_pads
from unpool.optimization.layout import go_channels_last

PROVIDERS = ("cpu", "cuda", "tensorrt")
_NHWC = "unpool.prefer_nhwc"


def rewrite(model: ir.Model, provider: str, *, channels_last: bool = True) -> bool:
    """Rewrite the main graph in place, and tell whether it changed."""
    if provider not in PROVIDERS:
        raise UnpoolError(f"provider must be one of {', '.join(PROVIDERS)}, not {provider!r}")
    if not any(map(is_ours, model.graph)):
        return False
    changes = compact_indices(model) + fuse_pads(model)
    if provider == "cpu":
        changes += keep_blocked_layout(model)
    if provider == "cuda":
        changes += fuse_biases(model)
        if channels_last and go_channels_last(model):
            model.metadata_props[_NHWC] = "1"
            changes += 1
    return changes > 0


def wants_nhwc(model: ir.Model) -> bool:
    """Whether the graph counts on the CUDA provider's option `prefer_nhwc`."""
    return _NHWC in model.metadata_props


def optimize(source: PathLike, destination: PathLike, *, provider: str) -> dict[str, Any]:
    """Write the graph that `session` or `build_engine` would run, for use outside Python.

    `provider` is "cpu", "cuda" or "tensorrt". Gives the provider options to run the file with.
    """
    model = files.load(source)
    rewrite(model, provider)
    files.save(model, destination)
    return {"prefer_nhwc": 1} if wants_nhwc(model) else {}
