"""Giving convolutions the shapes that cuDNN's channels-last kernels are fast on.

    before:  Conv(pad(NearestUpsample(x)))    ConvTranspose(x)    Conv(x) to or from few channels
    after:   FusedRemap<depth to space>(Conv(FusedRemap<zero channels>(x), new weights)) + bias

- A nearest upsample is folded into the convolution after it, which then runs at the low resolution.
- A strided transposed convolution becomes a plain one.
- A convolution with few output channels makes a block of pixels at a time, to fill a tile.
- Channel counts are rounded up to whole vectors with zero weights.

`ReshapeCpuConvolutions` makes the first three of these changes for the CPU provider.
`FuseStages` then merges the new `FusedRemap` nodes into the passes that are there anyway.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder, import_domain, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, Window, is_standard
from unpool.graph.shapes import Shape, ShapeAnalysis, annotation, is_static
from unpool.native.pad_modes import REFLECT, REPLICATE
from unpool.passes.base import Pass
from unpool.passes.optimize import phases
from unpool.passes.optimize.edits import CONVOLUTIONS, IS_FREE, image_channels, only_reader
from unpool.passes.optimize.phases import PhaseAxis

_TILE_CHANNELS = 64  # Fewer output channels leave part of a tensor-core tile idle.
_LEAST_BLOCKS = 8192  # Fewer positions leave part of the GPU idle.
_CPU_BLOCK = 16  # The CPU provider computes 8 or 16 channels at a time.
_MOST_PHASES = 16
_MOST_NEW_WEIGHTS = 1 << 24


@dataclass
class _Convolution:
    """A convolution with one group and explicit pads, and the form that it is to take."""

    node: ir.Node
    x: ir.Value
    windows: list[Window]
    x_shape: Shape
    y_shape: Shape
    axes: list[PhaseAxis]
    border: dict[str, Any] | None = None  # the attributes of a `BorderPad` in place of zero pads

    @property
    def inputs(self) -> int:
        return int(self.x_shape[1])  # type: ignore[arg-type]

    @property
    def outputs(self) -> int:
        return int(self.y_shape[1])  # type: ignore[arg-type]

    @property
    def phase_count(self) -> int:
        return math.prod(axis.block for axis in self.axes)


class ReshapeConvolutions(Pass):
    """Rewrite the convolutions that have a faster form on a GPU, in channels-last layout."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        count = 0
        for node in [node for node in model.graph if is_standard(node, *CONVOLUTIONS)]:
            if (conv := _read(shapes, node)) is None:
                continue
            lanes = 16 // shapes[conv.x].dtype.numpy().itemsize  # type: ignore[union-attr]
            if node.op_type == "ConvTranspose":
                is_faster = _plan_transposed(conv)
            else:
                is_faster = _plan_upsample(shapes, conv) or _plan_blocks(conv)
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
            conv, is_transposed = _read(shapes, node), node.op_type == "ConvTranspose"
            if conv is None or shapes[conv.x].dtype is not ir.DataType.FLOAT:
                continue
            if is_transposed:  # The gain is that of the blocked layout, which is only for 2D.
                is_whole = conv.inputs % _CPU_BLOCK == conv.outputs % _CPU_BLOCK == 0
                is_faster = is_whole and len(conv.windows) == 2 and _plan_phases(conv)
            else:
                is_faster = _plan_upsample(shapes, conv) or _plan_head(conv)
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


def _plan_head(conv: _Convolution) -> bool:
    """Fill the CPU provider's block of output channels with 2x2 pixels of a few channels each."""
    last = conv.windows[-2:]
    if conv.outputs > 4 or conv.inputs < _CPU_BLOCK or len(last) < 2:
        return False
    if any(window.kernel < 3 or window.stride > 1 or window.dilation > 1 for window in last):
        return False
    sizes = [n if isinstance(n, int) else None for n in conv.y_shape[-2:]]
    conv.axes[-2:] = [phases.widened(w, 2, n) for w, n in zip(last, sizes, strict=True)]
    return True


def _read(shapes: ShapeAnalysis, node: ir.Node) -> _Convolution | None:
    x, y, get = node.inputs[0], node.outputs[0], node.attributes.get
    if x is None or not image_channels(shapes, x) or not image_channels(shapes, y):
        return None
    attributes = shapes.node(node).attributes
    x_shape, y_shape, w_shape = (shapes[v].shape or () for v in (x, y, node.inputs[1] or x))
    if attributes.get("group", 1) != 1 or attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    if get("output_shape") or len(w_shape) != len(x_shape) or not is_static(w_shape):
        return None
    if w_shape[0 if node.op_type == "ConvTranspose" else 1] != x_shape[1]:
        return None
    rank = len(x_shape) - 2
    pads, ones = attributes.get("pads", [0] * 2 * rank), [1] * rank
    lists: Any = w_shape[2:], attributes.get("strides", ones), attributes.get("dilations", ones)
    if any(len(each) != rank for each in lists) or len(pads) != 2 * rank:
        return None
    windows = [Window(*each) for each in zip(*lists, pads[:rank], pads[rank:], strict=True)]
    if min(min(window[:3]) for window in windows) < 1 or min(pads) < 0:
        return None
    return _Convolution(
        node, x, windows, x_shape, y_shape, [phases.widened(w, 1, None) for w in windows]
    )


def _has_valid_pads(axes: list[PhaseAxis]) -> bool:
    return all(min(axis.window.pad_begin, axis.window.pad_end) >= 0 for axis in axes)


def _plan_transposed(conv: _Convolution) -> bool:
    # Where the stride does not divide the kernel, the phases multiply by zeros.
    if conv.outputs > _TILE_CHANNELS and any(w.kernel % w.stride for w in conv.windows):
        return False
    return _plan_phases(conv)


def _plan_phases(conv: _Convolution) -> bool:
    strides = math.prod(window.stride for window in conv.windows)
    if not 1 < strides <= _MOST_PHASES or any(window.dilation > 1 for window in conv.windows):
        return False
    extra = conv.node.attributes.get_ints("output_padding", [0] * len(conv.windows))
    conv.axes = [phases.transposed(w, more) for w, more in zip(conv.windows, extra, strict=False)]
    return len(extra) == len(conv.windows) and _has_valid_pads(conv.axes)


def _plan_upsample(shapes: ShapeAnalysis, conv: _Convolution) -> bool:
    """Look for `Conv(NearestUpsample(x))`, with or without one of our pads in between."""
    pad = UnpoolNode.match(conv.x.producer(), "ReflectionPad", "BorderPad")
    upsample = UnpoolNode.match((pad.x if pad else conv.x).producer(), "NearestUpsample")
    if upsample is None or upsample.spatial_rank != len(conv.windows):
        return False
    if not only_reader(upsample.y) or (
        pad and (not only_reader(pad.y) or pad.layout != upsample.layout)
    ):
        return False
    factors = phases.exact_factors(shapes, upsample)
    if not factors or math.prod(factors) > _MOST_PHASES or any(w.stride > 1 for w in conv.windows):
        return False
    mode = pad.attributes.get("mode", REFLECT) if pad else None
    axes, border = [], []
    for window, factor, pads in zip(
        conv.windows, factors, pad.pads if pad else [(0, 0)] * 3, strict=False
    ):
        if any(pads):
            # A reflection that stays within the copies of the end element only repeats it.
            if (
                window.pad_begin
                or window.pad_end
                or min(pads) < 0
                or (mode == REFLECT and max(pads) >= factor)
            ):
                return False
            window = window._replace(pad_begin=pads[0], pad_end=pads[1])
        axis = phases.after_upsample(window, factor)
        if not _has_valid_pads([axis]):
            return False
        border.append(axis.window[3:] if any(pads) else (0, 0))
        axes.append(
            axis._replace(window=axis.window._replace(pad_begin=0, pad_end=0))
            if any(pads)
            else axis
        )
    if math.prod(a.window.kernel for a in axes) >= math.prod(w.kernel for w in conv.windows):
        return False
    conv.x, conv.x_shape, conv.axes = upsample.x, shapes[upsample.x].shape or (), axes
    if pad is not None:
        begins, ends = zip(*border, strict=True)
        conv.border = {"pads": [*begins, *ends], "mode": REPLICATE if mode == REFLECT else mode}
    return True


def _plan_blocks(conv: _Convolution) -> bool:
    """Choose a block of outputs for a convolution with few output channels."""
    sizes: list[Any] = [n if isinstance(n, int) else None for n in conv.y_shape[2:]]
    is_head = conv.outputs < 4  # Its few channels are best spread over two axes.
    most = min(_TILE_CHANNELS // _padded_outputs(conv.outputs, 8, is_head), _MOST_PHASES)
    if is_static(sizes):
        batch = conv.y_shape[0] if isinstance(conv.y_shape[0], int) else 1
        most = min(most, batch * math.prod(sizes) // _LEAST_BLOCKS)
    else:  # The size is cut off in a pass of ours, which must pay for itself.
        most = min(most, 4) if conv.outputs <= 16 else 1
    kernels = [window.kernel for window in conv.windows]
    if conv.outputs == 3 and conv.inputs >= _TILE_CHANNELS and kernels == [3, 3]:
        most = min(most, 8)  # In a 4x4 block, three quarters of the weights would be zeros.
    if set(kernels) == {1}:
        most = min(most, _TILE_CHANNELS // conv.inputs if conv.inputs < 32 or is_head else 1)
        most = most if sizes[-1] and sizes[-1] % 8 == 0 else 1
        is_head = False
    blocks = [1] * len(sizes)
    spread = [-1, -2] if is_head and len(sizes) > 1 else [-1]
    longest = 8 if len(sizes) == 1 else 4
    for axis in spread * 3:
        has_room = 2 * math.prod(blocks) <= most and blocks[axis] < longest
        # A block that does not divide the row would need a pass of its own to cut it off.
        divides = is_head or not sizes[axis] or sizes[axis] % (2 * blocks[axis]) == 0
        if has_room and divides and conv.windows[axis].dilation == 1:
            blocks[axis] *= 2
    conv.axes = [phases.widened(*each) for each in zip(conv.windows, blocks, sizes, strict=True)]
    return conv.phase_count > 1


def _padded_outputs(channels: int, lanes: int, packed: bool) -> int:
    """The channels of one phase. Packed phases share a vector."""
    return 1 << (channels - 1).bit_length() if packed else -(-channels // lanes) * lanes


def _new_weights(shapes: ShapeAnalysis, conv: _Convolution, lanes: int) -> np.ndarray | None:
    weights = shapes.constant(conv.node.inputs[1])
    if weights is None or weights.size * conv.phase_count > _MOST_NEW_WEIGHTS:
        return None
    if conv.node.op_type == "ConvTranspose":
        weights = weights.swapaxes(0, 1)
    packed = conv.outputs < 4 and conv.phase_count * conv.outputs >= lanes
    outputs = _padded_outputs(conv.outputs, lanes, packed)
    # cuDNN has good kernels for one input channel, and for four if there are many outputs.
    is_picture = conv.inputs <= (3 if conv.x.producer() else 4) and outputs * conv.phase_count >= 32
    inputs = 1 if conv.inputs == 1 else 4 if is_picture else -(-conv.inputs // lanes) * lanes
    zeros = [(0, outputs - conv.outputs), (0, inputs - conv.inputs)] + [(0, 0)] * len(conv.axes)
    result = phases.phase_weights(np.pad(weights, zeros), conv.axes)
    return result if np.isfinite(result).all() else None


def _regrouped(build: Builder, x: ir.Value, width: int, channels: int, rank: int) -> ir.Value:
    """Give the last axis another width, as a reshape does in channels-last layout: for free."""
    last = build.op("Transpose", x, perm=[0, *range(2, rank + 2), 1])
    last = build.op("Reshape", last, [0] * rank + [width, channels])
    result = build.op("Transpose", last, perm=[0, rank + 1, *range(1, rank + 1)])
    for node in build.emitted[-4:]:
        node.meta[IS_FREE] = True
    return result


def _prepared_input(
    build: Builder, conv: _Convolution, weights: np.ndarray, regroups: bool
) -> tuple[ir.Value, np.ndarray, list[Window]]:
    """Return the new convolution's input, and the weights and windows that go with it."""
    x, rank, channels = conv.x, len(conv.axes), weights.shape[1]
    windows = [axis.window for axis in conv.axes]
    if conv.border is not None:
        x = build.ours("BorderPad", [x], {"spatial_rank": rank, **conv.border}).outputs[0]
    if channels > conv.inputs:
        zeros = {"spatial_rank": rank, "channels": conv.inputs, "output_channels": channels}
        x = build.ours("FusedRemap", [x], zeros).outputs[0]
    # Where the stride divides everything, each step's inputs are one pixel with more channels.
    row, width = windows[-1], conv.x_shape[-1]
    step, is_thin = row.stride, conv.axes[-1].block > 1 and conv.inputs < _TILE_CHANNELS
    if (
        regroups
        and is_thin
        and step > 1
        and isinstance(width, int)
        and math.gcd(width, row.kernel, *row[3:]) % step == 0
    ):
        x = _regrouped(build, x, width // step, channels * step, rank)
        split = weights.reshape(*weights.shape[:-1], -1, step)
        weights = np.moveaxis(split, -1, 1).reshape(len(weights), -1, *split.shape[2:-1])
        windows[-1] = Window(row.kernel // step, 1, 1, row.pad_begin // step, row.pad_end // step)
    return x, weights, windows


def _output_size(build: Builder, conv: _Convolution) -> ir.Value:
    """The spatial size of the original convolution's result, computed at run time."""
    slack = [w.pad_begin + w.pad_end - w.extent + w.stride for w in conv.windows]
    size = build.op("Add", build.shape(conv.x, 2), slack)
    return build.op("Div", size, [window.stride for window in conv.windows])


def _placed_output(
    build: Builder, conv: _Convolution, y: ir.Value, channels: int, regroups: bool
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
    conv: _Convolution,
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
