"""The graph optimisation that each provider of ONNX Runtime gets."""

from typing import Any

import onnx_ir as ir

from unpool.graph.builder import opset_of
from unpool.ort.providers import PROVIDERS
from unpool.passes import optimize
from unpool.passes.annotations import DropUnprovenShapes, SeparateAxisNames
from unpool.passes.base import Pass, run_passes
from unpool.passes.optimize.inner_channels import ChannelsLastInt8
from unpool.passes.precision.int8_operators import RunOnInt8

# In the metadata of a model that is optimised for the CUDA provider in channels-last layout.
_CHANNELS_LAST = "unpool.prefer_nhwc"
_FIRST_FUSED_OPSET = 7  # Before it, Add and Mul broadcast by other rules.


def cpu_passes() -> list[Pass]:
    """Return the passes for the CPU provider."""
    return [
        RunOnInt8("cpu"),
        optimize.WidenComparedPools(),
        optimize.CompactIndices(),
        optimize.ReshapeCpuConvolutions(),
        optimize.FuseStages(for_cpu=True, unpools=False),
        optimize.MergePasses(),
        optimize.FuseUpsampleAndPad(),
        optimize.KeepBlockedLayout(),
        ChannelsLastInt8(),
    ]


def cuda_passes(channels_last: bool = True) -> list[Pass]:
    """Return the passes for the CUDA provider, with its option `prefer_nhwc` on or off."""
    return [
        RunOnInt8("cuda"),
        optimize.CompactIndices(),
        *[optimize.UndilateDepthwise(), optimize.UseFusedOperators()] * channels_last,
        *[optimize.SplitUpsampledConcat(), optimize.ReshapeConvolutions()] * channels_last,
        optimize.FuseStages(unpools=channels_last),
        optimize.MergePasses(),
        optimize.FuseUpsampleAndPad(),
        *[optimize.ChannelsLast()] * channels_last,
    ]


def is_on(option: object) -> bool:
    """Return whether the value of a provider's option means yes."""
    return str(option).lower() in ("1", "true")


def required_options(model: ir.Model) -> dict[str, Any]:
    """Return the CUDA provider's options that an optimised model counts on for its speed."""
    return {"prefer_nhwc": 1} if _CHANNELS_LAST in model.metadata_props else {}


def rewrite_for(model: ir.Model, provider: str, options: dict[str, Any]) -> bool:
    """Optimise a model for a provider, in place.

    Args:
        model: The model.
        provider: The provider's full name. Any but CUDA gets the passes for the CPU.
        options: The provider's options. Those that the result counts on are added.

    Returns:
        Whether the model changed.
    """
    is_cuda = provider == PROVIDERS["cuda"]
    channels_last = is_cuda and is_on(options.get("prefer_nhwc", 1))
    if required_options(model) or opset_of(model, model.graph) < _FIRST_FUSED_OPSET:
        changed = run_passes(model, [DropUnprovenShapes()])
    else:
        passes = cuda_passes(channels_last) if is_cuda else cpu_passes()
        changed = run_passes(
            model, [optimize.SortNodes(), DropUnprovenShapes(), *passes, SeparateAxisNames()]
        )
        if changed and channels_last and any(n.op_type.startswith("Conv") for n in model.graph):
            model.metadata_props[_CHANNELS_LAST] = "1"
    if channels_last:
        options.update(required_options(model))
    return changed
