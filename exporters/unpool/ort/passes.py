"""The rewrites that each provider of ONNX Runtime gets."""

from typing import Any

import onnx_ir as ir

from unpool.passes import optimize as optimization

PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


def rewrite_for(model: ir.Model, provider: str, options: dict[str, Any]) -> bool:
    """Optimise `model` for a provider, add to `options` what that needs, and tell if it changed."""
    cuda = provider == PROVIDERS["cuda"]
    last = str(options.get("prefer_nhwc", 1)).lower() in ("1", "true")
    changed = optimization.rewrite(model, "cuda" if cuda else "cpu", channels_last=last)
    if cuda and last and optimization.wants_nhwc(model):
        options["prefer_nhwc"] = 1
    return changed
