"""Giving each convolution to our `Convolution` operator, which calls cuDNN itself.

    before:  y = Conv(x, w, b)
    after:   y = Transpose(Convolution(Transpose(x), Transpose(w), b))

The CUDA provider takes cuDNN's first guess at an engine, plans each node anew at each change of
size, and adds a bias in a pass of its own. Our operator does none of these. `ChannelsLast` then
removes the transposes that meet, and ONNX Runtime folds those of the weights.
"""

import math
from typing import Any

import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.builder import Builder, import_domain, remove_dead, replace_value
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import ShapeAnalysis, annotation, is_static
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import (
    CONVOLUTIONS,
    image_channels,
    to_channels_first,
    to_channels_last,
)

# After a node on the CPU, the provider leaves a float32 node there too if it has this few weights.
_FEW_WEIGHTS = 100


class UseCudnn(Pass):
    """Replace the convolutions of the main graph. Only the CUDA provider can run the result.

    Args:
        tf32: Whether float32 factors may be rounded to TF32, as with the option `use_tf32`.
        timed: Whether each node times cuDNN's engines at its first run.
    """

    def __init__(self, tf32: bool, timed: bool) -> None:
        self._settings = {"tf32": int(tf32), "timed": int(timed), "inner_axes": 1}

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        found = {
            node: attributes | self._settings
            for node in model.graph
            if is_standard(node, *CONVOLUTIONS) and (attributes := _attributes(shapes, node))
        }
        count = sum(_replace(model, shapes, *each) for each in found.items())
        if count:
            import_domain(model)
        return count


def _attributes(shapes: ShapeAnalysis, node: ir.Node) -> dict[str, Any] | None:
    """Return the attributes of our node, or None if the convolution must stay as it is."""
    x, weights = (*node.inputs, None)[:2]
    channels, outputs = image_channels(shapes, x), image_channels(shapes, node.outputs[0])
    if x is None or weights is None or not channels or not outputs:
        return None
    given, w_shape = shapes.node(node).attributes, shapes[weights].shape
    if (
        w_shape is None
        or not is_static(w_shape)
        or is_standard(weights.producer(), "DequantizeLinear")
    ):
        return None
    if given.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in given:
        return None
    rank = len(w_shape) - 2
    if shapes[x].dtype is ir.DataType.FLOAT and math.prod(w_shape) <= _FEW_WEIGHTS:  # type: ignore[operator]
        return None
    attributes: dict[str, Any] = {
        "spatial_rank": rank,
        "float16": int(shapes[x].dtype is ir.DataType.FLOAT16),
        "channels": channels,
        "output_channels": outputs,
        "groups": given.get("group", 1),
        "kernel_shape": list(w_shape[2:]),
        "strides": list(given.get("strides", [1] * rank)),
        "dilations": list(given.get("dilations", [1] * rank)),
        "window_pads": list(given.get("pads", [0] * 2 * rank)),
    }
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        attributes["stage_input"] = 1
    if (shape := shapes[x].shape) and is_static(shape) and shape[0]:
        attributes |= {"expected_batch": shape[0], "expected_size": list(shape[2:])}
    if node.op_type == "ConvTranspose":
        extra = list(given.get("output_padding", [0] * rank))
        if any(more >= stride for more, stride in zip(extra, attributes["strides"], strict=False)):
            return None
        attributes |= {"transposed": 1, "output_padding": extra}
    return attributes


def _replace(
    model: ir.Model, shapes: ShapeAnalysis, node: ir.Node, attributes: dict[str, Any]
) -> bool:
    build, rank = Builder(model, node), attributes["spatial_rank"] + 2
    to_last = to_channels_last(rank)
    x, weights = (build.op("Transpose", value, perm=to_last) for value in node.inputs[:2])
    for old, new in zip(node.inputs, (x, weights), strict=False):
        info = shapes[old]  # type: ignore[index]
        new.dtype = info.dtype  # type: ignore[assignment]
        if info.rank == rank and info.shape is not None:
            new.shape = annotation(tuple(info.shape[axis] for axis in to_last))
    try:
        ours = build.ours("Convolution", [x, weights, *node.inputs[2:]], attributes, node.name)
    except UnpoolError:  # The node is malformed, or past our limits. The provider may take it.
        remove_dead(build.emitted)
        return False
    y = build.op("Transpose", ours.outputs[0], perm=to_channels_first(rank))
    shapes.inherit(y, node.outputs[0])
    replace_value(node.outputs[0], y)
    model.graph.remove(node, safe=True)
    return True
