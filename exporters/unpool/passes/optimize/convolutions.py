"""Giving convolutions the shapes that cuDNN's channels-last kernels are fast on.

    before:  Conv(pad(NearestUpsample(x)))    ConvTranspose(x)    Conv(x) to or from few channels
    after:   FusedRemap<depth to space>(Conv(FusedRemap<zero channels>(x), new weights)) + bias

- A nearest upsample is folded into the convolution after it, which then runs at the low resolution.
- A strided transposed convolution becomes a plain one.
- A convolution with few output channels makes a block of pixels at a time, to fill a tile.
- A picture's pixels, and those of a tensor with few channels, are taken several at a time.
- Channel counts are rounded up to whole vectors with zero weights.

`ReshapeCpuConvolutions` makes the first three of these changes for the CPU provider.
`FuseStages` then merges the new `FusedRemap` nodes into the passes that are there anyway.
"""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder, import_domain, remove_dead, replace_value
from unpool.graph.nodes import Window, is_standard
from unpool.graph.shapes import ShapeAnalysis, annotation
from unpool.passes.base import Pass
from unpool.passes.optimize import convolution_forms as forms
from unpool.passes.optimize import phases
from unpool.passes.optimize.convolution_forms import Convolution
from unpool.passes.optimize.edits import CONVOLUTIONS, IS_FREE, to_channels_first, to_channels_last
from unpool.passes.optimize.phases import PhaseAxis

_MOST_NEW_WEIGHTS = 1 << 24


class ReshapeConvolutions(Pass):
    """Rewrite the convolutions that have a faster form on a GPU, in channels-last layout."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        count = 0
        for node in [node for node in model.graph if is_standard(node, *CONVOLUTIONS)]:
            if (conv := forms.read(shapes, node)) is None:
                continue
            lanes = 16 // shapes[conv.x].dtype.numpy().itemsize  # type: ignore[union-attr]
            if node.op_type == "ConvTranspose":
                is_faster = forms.plan_transposed(conv)
            else:
                is_faster = (
                    forms.plan_upsample(shapes, conv)
                    or forms.plan_picture(conv)
                    or forms.plan_blocks(conv)
                )
                is_faster |= conv.outputs % lanes > 0 or (
                    conv.inputs > 1 and conv.inputs % lanes > 0
                )
            if is_faster and (weights := _new_weights(shapes, conv, lanes)) is not None:
                _replace(model, shapes, conv, weights)
                count += 1
        if count:
            import_domain(model)
        return count


class ReshapeCpuConvolutions(Pass):
    """Rewrite the float32 convolutions that have a faster form on the CPU provider."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        count = 0
        for node in [node for node in model.graph if is_standard(node, *CONVOLUTIONS)]:
            conv, is_transposed = forms.read(shapes, node), node.op_type == "ConvTranspose"
            if conv is None or shapes[conv.x].dtype is not ir.DataType.FLOAT:
                continue
            if is_transposed:  # The gain is that of the blocked layout, which is only for 2D.
                is_whole = conv.inputs % forms.CPU_BLOCK == conv.outputs % forms.CPU_BLOCK == 0
                is_faster = is_whole and len(conv.windows) == 2 and forms.plan_phases(conv)
            else:
                is_faster = forms.plan_upsample(shapes, conv) or forms.plan_head(conv)
            weights = shapes.constant(node.inputs[1]) if is_faster else None
            if weights is None or weights.size * conv.phase_count > _MOST_NEW_WEIGHTS:
                continue
            weights = weights.swapaxes(0, 1) if is_transposed else weights
            if np.isfinite(weights := phases.phase_weights(weights, conv.axes)).all():
                new = _replace(model, shapes, conv, weights, regroups=False)
                if is_transposed:
                    _drop_zero_taps(model, new, conv.axes, weights)
                count += 1
        if count:
            import_domain(model)
        return count


def _drop_zero_taps(
    model: ir.Model, node: ir.Node, axes: list[PhaseAxis], weights: np.ndarray
) -> None:
    """Give each phase a convolution of its own, if some have no use for all the taps."""
    trimmed = [[phases.trimmed(axis, phase) for phase in range(axis.block)] for axis in axes]
    if all(window == a.window for a, row in zip(axes, trimmed, strict=True) for _, window in row):
        return
    build, parts, each_phase = Builder(model, node), [], list(itertools.product(*trimmed))
    for part, choice in zip(np.split(weights, len(each_phase)), each_phase, strict=True):
        taps, windows = zip(*choice, strict=True)
        pads = [w.pad_begin for w in windows] + [w.pad_end for w in windows]
        parts.append(build.op("Conv", node.inputs[0], part[(..., *taps)].copy(), pads=pads))
    replace_value(node.outputs[0], build.op("Concat", *parts, axis=1))
    remove_dead([node])


def _new_weights(shapes: ShapeAnalysis, conv: Convolution, lanes: int) -> np.ndarray | None:
    weights = shapes.constant(conv.node.inputs[1])
    if weights is None or weights.size * conv.phase_count > _MOST_NEW_WEIGHTS:
        return None
    if conv.node.op_type == "ConvTranspose":
        weights = weights.swapaxes(0, 1)
    packed = conv.outputs < 4 and conv.phase_count * conv.outputs >= lanes
    outputs = forms.padded_outputs(conv.outputs, lanes, packed)
    # cuDNN has good kernels for one input channel, and for four if there are many outputs.
    is_picture = conv.inputs <= (3 if conv.x.producer() else 4) and outputs * conv.phase_count >= 32
    inputs = 1 if conv.inputs == 1 else 4 if is_picture else -(-conv.inputs // lanes) * lanes
    zeros = [(0, outputs - conv.outputs), (0, inputs - conv.inputs)] + [(0, 0)] * len(conv.axes)
    result = phases.phase_weights(np.pad(weights, zeros), conv.axes)
    return result if np.isfinite(result).all() else None


def _regrouped(build: Builder, x: ir.Value, width: int, channels: int, rank: int) -> ir.Value:
    """Give the last axis another width, as a reshape does in channels-last layout: for free."""
    last = build.op("Transpose", x, perm=to_channels_last(rank + 2))
    last = build.op("Reshape", last, [0] * rank + [width, channels])
    result = build.op("Transpose", last, perm=to_channels_first(rank + 2))
    for node in build.emitted[-4:]:
        node.meta[IS_FREE] = True
    return result


def _prepared_input(
    build: Builder, conv: Convolution, weights: np.ndarray, regroups: bool
) -> tuple[ir.Value, np.ndarray, list[Window]]:
    """Return the new convolution's input, and the weights and windows that go with it."""
    x, rank, channels = conv.x, len(conv.axes), weights.shape[1]
    windows = [axis.window for axis in conv.axes]
    if conv.border is not None:
        x = build.ours("BorderPad", [x], {"spatial_rank": rank, **conv.border}).outputs[0]
    if channels > conv.inputs:
        zeros = {"spatial_rank": rank, "channels": conv.inputs, "output_channels": channels}
        x = build.ours("FusedRemap", [x], zeros).outputs[0]
    # The inputs of one step along the row can be seen as one pixel with more channels.
    if regroups and (row := forms.whole_steps(conv, channels)):
        step, before = row.stride, row.pad_begin - windows[-1].pad_begin
        zero_taps = (before, row.kernel - before - windows[-1].kernel)
        weights = np.pad(weights, [(0, 0)] * (rank + 1) + [zero_taps])
        x = _regrouped(build, x, conv.x_shape[-1] // step, channels * step, rank)  # type: ignore[arg-type]
        split = weights.reshape(*weights.shape[:-1], -1, step)
        weights = np.moveaxis(split, -1, 1).reshape(len(weights), -1, *split.shape[2:-1])
        windows[-1] = Window(row.kernel // step, 1, 1, row.pad_begin // step, row.pad_end // step)
    return x, weights, windows


def _output_size(build: Builder, conv: Convolution) -> ir.Value:
    """The spatial size of the original convolution's result, computed at run time."""
    slack = [w.pad_begin + w.pad_end - w.extent + w.stride for w in conv.windows]
    size = build.op("Add", build.shape(conv.x, 2), slack)
    return build.op("Div", size, [window.stride for window in conv.windows])


def _placed_output(
    build: Builder, conv: Convolution, y: ir.Value, channels: int, regroups: bool
) -> ir.Value:
    """Put the phases of `y`, each of `channels` channels, in their places."""
    rank, width = len(conv.axes), conv.y_shape[-1]
    attributes: dict[str, Any] = {"spatial_rank": rank, "channels": conv.outputs}
    crops: list[Any] = [a.crop_begin for a in conv.axes] + [a.crop_end for a in conv.axes]
    inputs = {"x": y}
    in_one_row = conv.phase_count == conv.axes[-1].block > 1
    if regroups and in_one_row and set(crops) == {0} and isinstance(width, int):
        inputs["x"] = _regrouped(build, y, width, channels, rank)
    elif conv.phase_count > 1:
        attributes |= {"resample": 2, "blocks": [axis.block for axis in conv.axes]}
        if None in crops:
            inputs["size"] = _output_size(build, conv)
        else:
            attributes["crops"] = crops
    if "resample" in attributes or channels > conv.outputs:
        return build.ours("FusedRemap", inputs, attributes).outputs[0]
    return inputs["x"]


def _replace(
    model: ir.Model,
    shapes: ShapeAnalysis,
    conv: Convolution,
    weights: np.ndarray,
    regroups: bool = True,
) -> ir.Node:
    """Return the new convolution. `regroups` allows reshapes that are free only channels-last."""
    node, build = conv.node, Builder(model, conv.node)
    x, weights, windows = _prepared_input(build, conv, weights, regroups)
    kernels, strides, dilations, begins, ends = map(list, zip(*windows, strict=True))
    geometry: dict[str, Any] = {"kernel_shape": kernels, "strides": strides, "dilations": dilations}
    new = build.node("Conv", x, np.ascontiguousarray(weights), pads=begins + ends, **geometry)
    new.name, node.name = node.name or new.name, None
    y = _placed_output(build, conv, new.outputs[0], len(weights) // conv.phase_count, regroups)
    shapes.inherit(y, node.outputs[0])
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        y = build.op("Add", y, build.unsqueeze(node.inputs[2], range(1, len(windows) + 1)))
        shapes.inherit(y, node.outputs[0])
    y.dtype, y.shape = shapes[y].dtype, annotation(conv.y_shape)  # type: ignore[assignment]
    replace_value(node.outputs[0], y)
    remove_dead([node])
    return new
