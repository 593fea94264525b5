"""Choosing the form in which a convolution runs fastest.

Each `plan_...` function sets the axes of a `Convolution`, and returns whether that form pays.
"""

import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from unpool.graph.nodes import UnpoolNode, Window
from unpool.graph.shapes import Shape, ShapeAnalysis, is_static
from unpool.native.pad_modes import REFLECT, REPLICATE
from unpool.passes.optimize import phases
from unpool.passes.optimize.edits import image_channels, only_reader
from unpool.passes.optimize.phases import PhaseAxis

_TILE_CHANNELS = 64  # Fewer output channels leave part of a tensor-core tile idle.
_LEAST_BLOCKS = 8192  # Fewer positions leave part of the GPU idle.
_LOADED_CHANNELS = 32  # cuDNN's best kernels load at least this many input channels at a time.
_PICTURE_BLOCK = 8
CPU_BLOCK = 16  # The CPU provider computes 8 or 16 channels at a time.
_MOST_PHASES = 16


@dataclass
class Convolution:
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


def plan_head(conv: Convolution) -> bool:
    """Fill the CPU provider's block of output channels with 2x2 pixels of a few channels each."""
    last = conv.windows[-2:]
    if conv.outputs > 4 or conv.inputs < CPU_BLOCK or len(last) < 2:
        return False
    if any(window.kernel < 3 or window.stride > 1 or window.dilation > 1 for window in last):
        return False
    sizes = [n if isinstance(n, int) else None for n in conv.y_shape[-2:]]
    conv.axes[-2:] = [phases.widened(w, 2, n) for w, n in zip(last, sizes, strict=True)]
    return True


def read(shapes: ShapeAnalysis, node: ir.Node) -> Convolution | None:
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
    return Convolution(
        node, x, windows, x_shape, y_shape, [phases.widened(w, 1, None) for w in windows]
    )


def _has_valid_pads(axes: list[PhaseAxis]) -> bool:
    return all(min(axis.window.pad_begin, axis.window.pad_end) >= 0 for axis in axes)


def plan_transposed(conv: Convolution) -> bool:
    # Where the stride does not divide the kernel, the phases multiply by zeros.
    if conv.outputs > _TILE_CHANNELS and any(w.kernel % w.stride for w in conv.windows):
        return False
    return plan_phases(conv)


def plan_phases(conv: Convolution) -> bool:
    strides = math.prod(window.stride for window in conv.windows)
    if not 1 < strides <= _MOST_PHASES or any(window.dilation > 1 for window in conv.windows):
        return False
    extra = conv.node.attributes.get_ints("output_padding", [0] * len(conv.windows))
    conv.axes = [phases.transposed(w, more) for w, more in zip(conv.windows, extra, strict=False)]
    return len(extra) == len(conv.windows) and _has_valid_pads(conv.axes)


def plan_upsample(shapes: ShapeAnalysis, conv: Convolution) -> bool:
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


def plan_picture(conv: Convolution) -> bool:
    """Take a large picture's pixels eight at a time, which makes 32 channels of its 3 or 4."""
    row, (batch, _, *sizes) = conv.windows[-1], conv.y_shape
    if conv.inputs not in (3, 4) or not 32 <= conv.outputs <= _TILE_CHANNELS or conv.outputs % 8:
        return False
    if row.stride > 1 or row.dilation > 1 or row.kernel < 3 or not is_static(sizes):
        return False
    counts: list[Any] = [batch if isinstance(batch, int) else 1, *sizes]
    if counts[-1] % _PICTURE_BLOCK or math.prod(counts) < _PICTURE_BLOCK * _LEAST_BLOCKS:
        return False
    width: Any = conv.x_shape[-1]
    if missing := -width % _PICTURE_BLOCK:  # A pad of ours can make the row longer for free.
        pad = UnpoolNode.match(conv.x.producer(), "ReflectionPad", "BorderPad")
        if pad is None or pad.layout != (len(sizes), 0) or row.pad_end or not only_reader(conv.x):
            return False
        begins, ends = zip(*pad.pads, strict=True)
        conv.border = {"pads": [*begins, *ends[:-1], ends[-1] + missing]}
        conv.border["mode"] = pad.attributes.get("mode", REFLECT)
        conv.x, conv.x_shape = pad.x, (*conv.x_shape[:-1], width + missing)
    conv.axes[-1] = phases.widened(row, _PICTURE_BLOCK, counts[-1])
    return True


def plan_blocks(conv: Convolution) -> bool:
    """Choose a block of outputs for a convolution with few output channels."""
    sizes: list[Any] = [n if isinstance(n, int) else None for n in conv.y_shape[2:]]
    is_head = conv.outputs < 4  # Its few channels are best spread over two axes.
    most = min(_TILE_CHANNELS // padded_outputs(conv.outputs, 8, is_head), _MOST_PHASES)
    kernels = [window.kernel for window in conv.windows]
    if set(kernels) == {1}:
        most = min(most, _TILE_CHANNELS // conv.inputs if conv.inputs < 32 or is_head else 1)
        most = max(most, 2 if conv.inputs * conv.outputs <= 1024 else 1)
        most = most if sizes[-1] and sizes[-1] % 8 == 0 else 1
    if is_static(sizes):
        batch = conv.y_shape[0] if isinstance(conv.y_shape[0], int) else 1
        most = min(most, batch * math.prod(sizes) // _LEAST_BLOCKS)
    else:  # The size is cut off in a pass of ours, which must pay for itself.
        most = min(most, 4) if conv.outputs <= 16 else 1
    if conv.outputs == 3 and conv.inputs >= _TILE_CHANNELS and kernels == [3, 3]:
        most = min(most, 8)  # In a 4x4 block, three quarters of the weights would be zeros.
    blocks = [1] * len(sizes)
    is_head &= set(kernels) != {1}
    spread = [-1, -2] if is_head and len(sizes) > 1 else [-1]
    if is_head and len(sizes) == 3 and sizes[0] and sizes[0] % 2 == 0:
        spread.append(-3)
    longest = 8 if len(sizes) == 1 else 4
    for axis in spread * 3:
        has_room = 2 * math.prod(blocks) <= most and blocks[axis] < longest
        # A block that does not divide the row would need a pass of its own to cut it off.
        divides = is_head or not sizes[axis] or sizes[axis] % (2 * blocks[axis]) == 0
        if has_room and divides and conv.windows[axis].dilation == 1:
            blocks[axis] *= 2
    conv.axes = [phases.widened(*each) for each in zip(conv.windows, blocks, sizes, strict=True)]
    return conv.phase_count > 1


def padded_outputs(channels: int, lanes: int, packed: bool) -> int:
    """The channels of one phase. Packed phases share a vector."""
    return 1 << (channels - 1).bit_length() if packed else -(-channels // lanes) * lanes


def whole_steps(conv: Convolution, channels: int) -> Window | None:
    """Return the row's window, widened to whole steps, if the input should be regrouped."""
    axis, width, outputs = conv.axes[-1], conv.x_shape[-1], conv.y_shape[-1]
    row, step = axis.window, axis.window.stride
    if not (isinstance(width, int) and isinstance(outputs, int)) or width % step:
        return None
    if axis.block == 1 or step == 1 or (conv.inputs >= _TILE_CHANNELS and row.kernel > step):
        return None
    pad_begin = row.pad_begin + -row.pad_begin % step
    kernel = pad_begin - row.pad_begin + row.kernel
    kernel += -kernel % step
    pad_end = (-(-outputs // axis.block) - 1) * step + kernel - width - pad_begin
    # Taps of zeros cost nothing where cuDNN would otherwise fill up the channels with zeros.
    pays = kernel == row.kernel or channels < _LOADED_CHANNELS <= channels * step
    return Window(kernel, step, 1, pad_begin, pad_end) if pays and pad_end >= 0 else None
