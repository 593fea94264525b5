"""Rewrites that move fewer bytes on one provider, and keep every result."""

import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.nodes import is_ours
from unpool.passes.optimize.blocked import keep_blocked_layout
from unpool.passes.optimize.compact import compact_indices
from unpool.passes.optimize.fusion import fuse_biases, fuse_pads
from unpool.passes.optimize.layout import go_channels_last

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
