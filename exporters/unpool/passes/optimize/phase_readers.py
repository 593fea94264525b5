"""Letting a strided convolution read the phases of the one before it.

    before:  Convolution<strides=4>(FusedRemap<depth to space 2, ReLU, pad>(Convolution(x)), w)
    after:   Convolution<strides=2>(FusedRemap<ReLU>(Convolution<phase_pads>(x)), regrouped w)

A decoder ends like this: its last upsample is folded into a convolution, and its thin last layer
makes blocks of pixels. The depth-to-space is then a pass over its largest tensor. The phases have
room for the pad where the depth-to-space crops as much as the pad adds, so only the border needs to
be written. `FuseEpilogues` then moves the stage into the first convolution.
"""

import math

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder
from unpool.graph.nodes import UnpoolNode
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import replace_node

_LAYOUT_AND_STAGE = {"spatial_rank", "inner_axes", "channels", "activation"}
_ATTRIBUTES = _LAYOUT_AND_STAGE | {"resample", "blocks", "crops", "pads", "mode"}
_DEPTH_TO_SPACE = 2


class ReadPhases(Pass):
    """Remove the depth-to-space between two `Convolution` nodes, where the second can do it."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        count = 0
        for node in list(model.graph):
            if (remap := UnpoolNode.match(node, "FusedRemap")) and _only_spreads(shapes, remap):
                writer = UnpoolNode.match(remap.x.producer(), "Convolution")
                reader = UnpoolNode.match(next(iter(remap.y.consumers())), "Convolution")
                if writer and reader and _can_write(writer, remap) and _can_read(reader, remap):
                    count += _rewrite(model, shapes, writer, remap, reader)
        return count


def _only_spreads(shapes: ShapeAnalysis, remap: UnpoolNode) -> bool:
    """Return whether this is a depth-to-space with a constant stage, which pads what it crops."""
    given, zeros = remap.attributes, [0] * 2 * remap.spatial_rank
    coefficients = remap.inputs.get("coefficients")
    return (
        given.get("resample") == _DEPTH_TO_SPACE
        and remap.inner_axes == 1
        and {name for name, value in given.items() if np.any(value)} <= _ATTRIBUTES
        and remap.inputs.keys() <= {"x", "coefficients"}
        and (coefficients is None or shapes.constant(coefficients) is not None)
        and list(given.get("crops", [])) == list(given.get("pads", zeros))
        and all(len(v.uses()) == 1 and not v.is_graph_output() for v in (remap.x, remap.y))
    )


def _can_write(writer: UnpoolNode, remap: UnpoolNode) -> bool:
    channels = math.prod(remap.attributes["blocks"]) * remap.attributes["channels"]
    return writer.attributes["output_channels"] == channels and "pads" not in writer.attributes


def _can_read(reader: UnpoolNode, remap: UnpoolNode) -> bool:
    given, rank = reader.attributes, remap.spatial_rank
    if reader.x is not remap.y or reader.spatial_rank != rank or given.get("transposed"):
        return False
    in_pixels = np.array([given["kernel_shape"], given["strides"], given["window_pads"][:rank]])
    is_dense = given["groups"] == 1 and set(given["dilations"]) == {1}
    return is_dense and not (in_pixels % remap.attributes["blocks"]).any()


def _regrouped(weights: np.ndarray, blocks: list[int]) -> np.ndarray:
    """Turn [M, taps..., C] into [M, blocks of taps..., phases * C]."""
    split = [n for taps, b in zip(weights.shape[1:], blocks, strict=False) for n in (taps // b, b)]
    last = len(split) + 1
    order = [0, *range(1, last, 2), *range(2, last, 2), last]
    result = weights.reshape(len(weights), *split, -1).transpose(order)
    return result.reshape(len(weights), *split[::2], -1)


def _rewrite(
    model: ir.Model,
    shapes: ShapeAnalysis,
    writer: UnpoolNode,
    remap: UnpoolNode,
    reader: UnpoolNode,
) -> bool:
    if (weights := shapes.constant(reader.inputs["weights"])) is None:
        return False
    given, blocks = remap.attributes, list(remap.attributes["blocks"])
    channels, build = writer.attributes["output_channels"], Builder(model, remap.node)
    border = {"blocks": blocks, "phase_pads": given["crops"], "mode": given.get("mode", 0)}
    x = replace_node(model, writer.node, "Convolution", writer.inputs, writer.attributes | border).y
    if "coefficients" in remap.inputs or given.get("activation"):
        stage = {"x": x}
        if coefficients := remap.inputs.get("coefficients"):
            rows = np.tile(shapes.constant(coefficients), math.prod(blocks))  # type: ignore[arg-type]
            stage["coefficients"] = build.constant(rows)
        kept = {name: value for name, value in given.items() if name in _LAYOUT_AND_STAGE}
        x = build.ours("FusedRemap", stage, kept | {"channels": channels}).outputs[0]

    attributes = reader.attributes | {"channels": channels}
    for name in {"kernel_shape", "strides", "window_pads", "expected_size"} & attributes.keys():
        attributes[name] = [n // b for n, b in zip(attributes[name], blocks * 2, strict=False)]
    inputs = reader.inputs | {"x": x, "weights": build.constant(_regrouped(weights, blocks))}
    replace_node(model, reader.node, "Convolution", inputs, attributes)
    return True
