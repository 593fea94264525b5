"""The last rewrite for the CUDA provider, which only `session` makes: our own calls of cuDNN.

It is not part of `optimize`, because it follows the options that a session is opened with.
"""

from typing import Any

import onnx_ir as ir
import onnxruntime

from unpool.ort.passes import is_on
from unpool.passes.base import run_passes
from unpool.passes.optimize import ChannelsLast
from unpool.passes.optimize.cudnn import UseCudnn
from unpool.passes.optimize.epilogues import FuseEpilogues
from unpool.passes.optimize.growing_concat import GrowConcatInPlace
from unpool.passes.optimize.phase_readers import ReadPhases


def use_cudnn(
    model: ir.Model, provider_options: dict[str, Any], options: onnxruntime.SessionOptions
) -> bool:
    """Replace the convolutions of a channels-last model, and return whether there were any."""
    # A saved model could be opened with other options.
    if not is_on(provider_options.get("prefer_nhwc")) or options.optimized_model_filepath:
        return False
    search = provider_options.get("cudnn_conv_algo_search", "EXHAUSTIVE")
    replace = UseCudnn(
        tf32=is_on(provider_options.get("use_tf32", 1)),
        timed=search == "EXHAUSTIVE" and not options.use_deterministic_compute,
    )
    if not run_passes(model, [replace]):
        return False
    run_passes(model, [ChannelsLast(), ReadPhases(), FuseEpilogues(), GrowConcatInPlace()])
    return True


def is_refusal(error: Exception) -> bool:
    """Return whether a run failed because one of our nodes had no engine, or no GPU."""
    return any(f"Convolution: {cause}" in str(error) for cause in ("cuDNN", "runs only on a GPU"))
