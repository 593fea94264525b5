"""Running the graph that a CUDA session would get, on the CPU."""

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
    return build.ours("FusedRemap", stage, attributes).outputs[0]
