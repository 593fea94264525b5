"""Running the graph that a CUDA session would get, on the CPU."""

import math

import onnxruntime

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode
from unpool.ort.convolutions import use_cudnn
from unpool.ort.passes import rewrite_for


def rewrite_as_a_cuda_session(model, **options):
    rewrite_for(model, "CUDAExecutionProvider", options)
    use_cudnn(model, options, onnxruntime.SessionOptions())
    return model


def spell_out_convolutions(model):
    """Replace each `Convolution` by the nodes that define it."""
    for node in list(model.graph):
        if view := UnpoolNode.match(node, "Convolution"):
            replace_value(view.y, _spelled_out(Builder(model, node), view))
            remove_dead([node])
    return model


def _spelled_out(build, view):
    given, inputs, rank = view.attributes, view.inputs, view.spatial_rank + 2
    first = [0, rank - 1, *range(1, rank - 1)]
    x, weights = (build.op("Transpose", inputs[name], perm=first) for name in ("x", "weights"))
    x = build.op("Slice", x, [0], [given["channels"]], [1])
    same = {k: given[k] for k in ("strides", "dilations", "output_padding") if k in given}
    op = "ConvTranspose" if given.get("transposed") else "Conv"
    operands = [x, weights, *([inputs["bias"]] if "bias" in inputs else [])]
    y = build.op(op, *operands, pads=given["window_pads"], group=given["groups"], **same)
    y = build.op("Transpose", y, perm=[0, *range(2, rank), 1])
    stage = {"x": y} | {k: v for k, v in inputs.items() if "coefficients" in k}
    if "residual" in inputs:
        name = "residual" if given["residual_stage"] == 1 else "post_residual"
        stage[name] = build.op("Reshape", inputs["residual"], build.shape(y))
    names = ("spatial_rank", "inner_axes", "activation", "post_activation", "pads", "mode")
    attributes = {k: given[k] for k in names if k in given}
    attributes["channels"] = given["output_channels"]
    y = build.ours("FusedRemap", stage, attributes).outputs[0]
    return _with_phase_pads(build, y, given) if "phase_pads" in given else y


def _with_phase_pads(build, y, given):
    rank, blocks, pads = given["spatial_rank"], given["blocks"], given["phase_pads"]
    attributes = {k: given[k] for k in ("spatial_rank", "inner_axes", "blocks", "mode")}
    attributes |= {"channels": given["output_channels"] // math.prod(blocks), "resample": 2}
    pixels = build.ours("FusedRemap", [y], attributes | {"crops": pads, "pads": pads}).outputs[0]
    split = [part for i, b in enumerate(blocks, 1) for part in (build.shape(y, i, i + 1), [b])]
    pixels = build.op("Reshape", pixels, build.op("Concat", [0], *split, [-1], axis=0))
    order = [0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1]
    return build.op("Reshape", build.op("Transpose", pixels, perm=order), build.shape(y))
