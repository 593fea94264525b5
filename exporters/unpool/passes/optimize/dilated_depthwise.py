"""Taking the dilation out of a depthwise convolution, as DeepLab and its like have them.

    before:  y = Conv<group=C, dilations=d>(x, w)
    after:   y = FusedRemap<depth to space d>(Conv<group=d*d*C>(space to depth(x), tiled w))

Pixels that lie a dilation apart form a picture of their own, which the taps never leave. cuDNN has
no fast depthwise kernel with dilation, except for a 3x3 one with a dilation of 2.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder, import_domain, remove_dead, replace_value
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import ShapeAnalysis, is_static
from unpool.passes.base import Pass
from unpool.passes.optimize.chains import Resample
from unpool.passes.optimize.edits import image_channels, to_channels_first, to_channels_last

_LEAST_SIZE = 16  # of each of those pictures. cuDNN is slow on smaller ones too.


class UndilateDepthwise(Pass):
    """Rewrite the dilated 2D depthwise convolutions whose static sizes the dilations divide."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        convolutions = [node for node in model.graph if is_standard(node, "Conv")]
        found = [(node, operands) for node in convolutions if (operands := _operands(shapes, node))]
        for node, operands in found:
            _replace(model, node, *operands)
        if found:
            import_domain(model)
        return len(found)


def _operands(shapes: ShapeAnalysis, node: Any) -> tuple[Any, np.ndarray] | None:
    """Return the input's shape and the weights, if the convolution is to be rewritten."""
    given, channels = shapes.node(node).attributes, image_channels(shapes, node.inputs[0])
    if not channels or channels == 1 or given.get("group") != channels:
        return None
    shape, dilations = shapes[node.inputs[0]].shape or (), given.get("dilations", ())
    pads = given.get("pads", [0] * 4)
    if (
        (len(shape), len(dilations), len(pads)) != (4, 2, 4)
        or not is_static(shape[2:])
        or min(dilations) < 1
        or max(dilations) == 1
        or np.any(np.reshape([*pads, *shape[2:]], (3, 2)) % dilations)
        or min(np.floor_divide(shape[2:], dilations)) < _LEAST_SIZE
        or set(given.get("strides", [1])) != {1}
        or given.get("auto_pad", "NOTSET") != "NOTSET"
    ):
        return None
    weights = shapes.constant(node.inputs[1])
    if weights is None or weights.ndim != 4 or len(weights) != channels:
        return None
    return None if (*weights.shape[2:], *dilations) == (3, 3, 2, 2) else (shape, weights)


def _replace(model: ir.Model, node: ir.Node, shape: Any, weights: np.ndarray) -> None:
    build, (_, channels, *size) = Builder(model, node), shape
    blocks = down, across = list(node.attributes.get_ints("dilations", ()))
    height, width = size[0] // down, size[1] // across
    x = build.op("Transpose", node.inputs[0], perm=to_channels_last(4))
    x = build.op("Reshape", x, [0, height, down, width, across * channels])
    x = build.op("Transpose", x, perm=[0, 1, 3, 2, 4])
    x = build.op("Reshape", x, [0, height, width, down * across * channels])
    x = build.op("Transpose", x, perm=to_channels_first(4))

    pads = (np.array(node.attributes.get_ints("pads", [0] * 4)) // (blocks * 2)).tolist()
    tiled = np.tile(weights, (down * across, 1, 1, 1))
    new = build.node("Conv", x, tiled, pads=pads, group=len(tiled))
    new.name, node.name = node.name or new.name, None
    spread: dict[str, Any] = {
        "resample": Resample.DEPTH_TO_SPACE,
        "blocks": blocks,
        "crops": [0] * 4,
    }
    y = build.ours(
        "FusedRemap", new.outputs, {"spatial_rank": 2, "channels": channels} | spread
    ).outputs[0]
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        y = build.op("Add", y, build.unsqueeze(node.inputs[2], [1, 2]))
    replace_value(node.outputs[0], y)
    remove_dead([node])
