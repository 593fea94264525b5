"""The table of matchers: which nodes are steps that a chain can take."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph.nodes import UnpoolNode, is_standard
from unpool.graph.shapes import ShapeAnalysis, is_static, product
from unpool.graph.shapes.rules import pads_of
from unpool.passes.optimize.chains import MOST_PARTS, Activation, Chain, Move, Resample, Stage
from unpool.passes.optimize.edits import image_channels, is_fusable_concat, only_reader

_MOST_COVERING_WINDOWS = 24  # the limit of FusedUnpool
_ACTIVATIONS = {
    "Relu": (Activation.RELU, None),
    "LeakyRelu": (Activation.LEAKY_RELU, 0.01),  # with the default of its attribute `alpha`
    "Elu": (Activation.ELU, 1.0),
    "Tanh": (Activation.TANH, None),
    "Sigmoid": (Activation.SIGMOID, None),
    "HardSigmoid": (Activation.HARD_SIGMOID, 0.2),
    "HardSwish": (Activation.HARD_SWISH, 1 / 6),
    "Gelu": (Activation.GELU, None),
}
# What x times such a function of x is.
_GATED = {"Sigmoid": Activation.SILU, "HardSigmoid": Activation.HARD_SWISH}
_MOVE_ATTRIBUTES: dict[int | None, set[str]] = {
    Resample.DEPTH_TO_SPACE: {"resample", "blocks", "crops"},
    Resample.LINEAR: {
        "resample",
        "coordinates",
        "ratios",
        "output_size",
        "scales",
        "scale_divisors",
    },
}


class Step(NamedTuple):
    """One or more nodes that a chain can take over.

    `extend` takes a chain for each of `inputs`. It returns None if one pass cannot add the step to
    those, which never happens if they are all plain sources.
    """

    inputs: Sequence[ir.Value]
    output: ir.Value
    extend: Callable[..., Chain | None]
    later_nodes: Sequence[ir.Node] = ()  # those after the first that it stands for
    is_norm: bool = False
    is_gate: bool = False


Matcher = Callable[[ShapeAnalysis, Any], Step | None]
MATCHERS: dict[tuple[str, str], Matcher] = {}


def _matches(*op_types: str, domain: str = "") -> Callable[[Matcher], Matcher]:
    def register(matcher: Matcher) -> Matcher:
        MATCHERS.update(((domain, op_type), matcher) for op_type in op_types)
        return matcher

    return register


def match(shapes: ShapeAnalysis, node: ir.Node) -> Step | None:
    """Return the step that begins at a node, if there is one."""
    matcher = MATCHERS.get((node.domain, node.op_type))
    step = matcher(shapes, node) if matcher and node.inputs and node.inputs[0] else None
    if step is None or not all(image_channels(shapes, v) for v in (*step.inputs, step.output)):
        return None
    return step


def finite_constant(shapes: ShapeAnalysis, value: ir.Value | None, size: int) -> np.ndarray | None:
    """Return a constant of one or `size` elements as a flat float64 array."""
    shape = None if value is None else shapes[value].shape
    if not is_static(shape) or product(shape or ()) not in (1, size):
        return None
    array = shapes.constant(value)
    flat = None if array is None else array.astype(np.float64).reshape(-1)
    return flat if flat is not None and np.isfinite(flat).all() else None


def _per_channel(shapes: ShapeAnalysis, value: ir.Value, x: ir.Value) -> np.ndarray | None:
    """Return a constant that, broadcast against `x`, varies only by channel."""
    shape, rank, channels = shapes[value].shape, shapes[x].rank or 0, image_channels(shapes, x)
    if shape is None or channels is None or len(shape) > rank:
        return None
    aligned = (1,) * (rank - len(shape)) + shape
    if any(n != 1 for n in (aligned[0], *aligned[2:])):
        return None
    return finite_constant(shapes, value, channels)


def _stage_step(x: ir.Value, y: ir.Value, stage: Stage, *later: ir.Node) -> Step:
    return Step([x], y, lambda chain: chain.then_stage(stage), later)


@_matches(*_ACTIVATIONS)
def _activation(shapes: ShapeAnalysis, node: Any) -> Step | None:
    x: ir.Value = node.inputs[0]
    y, given = node.outputs[0], node.attributes
    if given.get_float("beta", 0.5) != 0.5 or given.get_string("approximate", "none") != "none":
        return None
    activation, default = _ACTIVATIONS[node.op_type]
    slope = None if default is None else given.get_float("alpha", default)
    if node.op_type in _GATED and (gate := _sole_use(y, "Mul")) and _other_input(gate, y) is x:
        stage = Stage(activation=_GATED[node.op_type], slope=slope)
        return _stage_step(x, gate.outputs[0], stage, gate)
    return _stage_step(x, y, Stage(activation=activation, slope=slope))


def _sole_use(value: ir.Value, op_type: str) -> ir.Node | None:
    """Return the only node that takes a value, even for its shape, if it is of this operator."""
    node = only_reader(value)
    return node if is_standard(node, op_type) and len(value.uses()) == 1 else None


def _other_input(node: ir.Node, value: ir.Value) -> ir.Value | None:
    return node.inputs[-1] if node.inputs[0] is value else node.inputs[0]


def _written_out_gelu(shapes: ShapeAnalysis, node: Any) -> Step | None:
    """Before opset 20 exporters write `(Erf(x / sqrt(2)) + 1) * x * 0.5`, in either order."""
    x, nodes = node.inputs[0], [node]
    for op_type in "Erf", "Add", "Mul", "Mul":
        if (following := _sole_use(nodes[-1].outputs[0], op_type)) is None:
            return None
        nodes.append(following)
    one, *factors = (_other_input(b, a.outputs[0]) for a, b in pairwise(nodes[1:]))
    half = factors[1] if factors[0] is x else factors[0]

    def equals(value: ir.Value | None, number: float) -> bool:
        found = finite_constant(shapes, value, 1)
        rounded = shapes[x].dtype.numpy().type(number)  # type: ignore[union-attr]
        return found is not None and found[0] == rounded

    y = nodes[-1].outputs[0]
    if x not in factors or not image_channels(shapes, x) or not shapes.same_shape(x, y):
        return None
    if not (equals(node.inputs[1], math.sqrt(2)) and equals(one, 1) and equals(half, 0.5)):
        return None
    return _stage_step(x, y, Stage(activation=Activation.GELU), *nodes[1:])


@_matches("Clip")
def _clip(shapes: ShapeAnalysis, node: Any) -> Step | None:
    low, high = (finite_constant(shapes, value, 1) for value in (*node.inputs, None, None)[1:3])
    if low is None or high is None or not low[0] == 0 < high[0]:
        return None
    stage = Stage(activation=Activation.CAPPED_RELU, slope=float(high[0]))
    return _stage_step(node.inputs[0], node.outputs[0], stage)


@_matches("Identity")
def _identity(shapes: ShapeAnalysis, node: Any) -> Step:
    return Step(node.inputs[:1], node.outputs[0], lambda chain: chain)


@_matches("Swish")
def _swish(shapes: ShapeAnalysis, node: Any) -> Step | None:
    if node.attributes.get_float("alpha", 1.0) != 1:
        return None
    return _stage_step(node.inputs[0], node.outputs[0], Stage(activation=Activation.SILU))


@_matches("PRelu")
def _prelu(shapes: ShapeAnalysis, node: Any) -> Step | None:
    x, slopes = node.inputs
    if (slope := _per_channel(shapes, slopes, x)) is None:
        return None
    return _stage_step(x, node.outputs[0], Stage(activation=Activation.LEAKY_RELU, slope=slope))


@_matches("Add", "Sub", "Mul", "Div")
def _arithmetic(shapes: ShapeAnalysis, node: Any) -> Step | None:
    if node.op_type == "Div" and (gelu := _written_out_gelu(shapes, node)):
        return gelu
    a, b = node.inputs
    orders = [(a, b), (b, a)] if node.op_type in ("Add", "Mul") else [(a, b)]
    for x, other in orders:
        if (numbers := _per_channel(shapes, other, x)) is None:
            continue
        if node.op_type in ("Add", "Sub"):
            stage = Stage(shift=numbers if node.op_type == "Add" else -numbers)
        elif node.op_type == "Mul" or (np.abs(numbers) > 1e-30).all():
            stage = Stage(scale=numbers if node.op_type == "Mul" else 1 / numbers)
        else:
            return None
        return _stage_step(x, node.outputs[0], stage)
    if node.op_type == "Add" and shapes.same_shape(a, b):
        return Step([a, b], node.outputs[0], _residual_sum)
    for x, gate in orders if node.op_type == "Mul" else ():
        shape, gate_shape = shapes[x].shape or (), shapes[gate].shape or ()
        if (
            set(gate_shape[2:]) == {1} != set(shape[2:])
            and len(shape) == len(gate_shape)
            and shapes.equal(shape[:2], gate_shape[:2])
        ):
            return Step([x, gate], node.outputs[0], Chain.then_gate, is_gate=True)
    return None


def _residual_sum(a: Chain, b: Chain) -> Chain | None:
    """One side must be a stored tensor, but for a shift. Channels that it lacks count as zeros."""
    for main, other in (a, b), (b, a):
        moves = other.move or other.skips or other.pad or other.first_channel
        if (
            moves
            or not other.post.is_empty
            or not other.pre.is_linear
            or other.pre.scale is not None
        ):
            continue
        if other.output_channels and (other.is_cropped or not other.pre.is_empty):
            continue
        if chain := main.then_stage(Stage(shift=other.pre.shift, residual=other.source)):
            return chain
    return None


@_matches("BatchNormalization")
def _batch_norm(shapes: ShapeAnalysis, node: Any) -> Step | None:
    x, channels = node.inputs[0], image_channels(shapes, node.inputs[0]) or 0
    parts: Any = [finite_constant(shapes, value, channels) for value in node.inputs[1:]]
    if len(node.outputs) > 1 or len(parts) != 4 or any(part is None for part in parts):
        return None
    weight, bias, mean, variance = parts
    variance = variance + node.attributes.get_float("epsilon", 1e-5)
    if (variance <= 0).any() or node.attributes.get_int("training_mode", 0):
        return None
    scale = weight / np.sqrt(variance)
    return _stage_step(x, node.outputs[0], Stage(scale=scale, shift=bias - mean * scale))


def _norm_step(
    shapes: ShapeAnalysis, norm: Any, x: ir.Value, y: ir.Value, groups: int, *later: ir.Node
) -> Step | None:
    """`norm` has a weight and a bias for each channel, or for each group."""
    channels, epsilon = image_channels(shapes, x), norm.attributes.get_float("epsilon", 1e-5)
    if (
        not channels
        or groups < 1
        or channels % groups
        or not 0 <= epsilon < np.inf
        or len(norm.inputs) != 3
    ):
        return None
    affine: Any = []
    for value in norm.inputs[1:]:
        numbers = finite_constant(shapes, value, channels)
        numbers = finite_constant(shapes, value, groups) if numbers is None else numbers
        if numbers is None:
            return None
        affine.append(np.repeat(numbers, channels // numbers.size))

    def extend(chain: Chain) -> Chain | None:
        normalised = chain.then_norm(groups, epsilon)
        return normalised and normalised.then_stage(Stage(scale=affine[0], shift=affine[1]))

    return Step([x], y, extend, later, is_norm=True)


@_matches("InstanceNormalization", "GroupNormalization")
def _norm(shapes: ShapeAnalysis, node: Any) -> Step | None:
    x = node.inputs[0]
    groups = node.attributes.get_int("num_groups", image_channels(shapes, x) or 0)
    return _norm_step(shapes, node, x, node.outputs[0], groups)


@_matches("Reshape")
def _group_norm(shapes: ShapeAnalysis, node: Any) -> Step | None:
    """Both of PyTorch's exporters write `Reshape(InstanceNormalization(Reshape(x)), x.shape)`."""
    x: ir.Value = node.inputs[0]
    grouped: ir.Value = node.outputs[0]
    norm = only_reader(grouped)
    if (
        norm is None
        or not is_standard(norm, "InstanceNormalization")
        or norm.inputs[0] is not grouped
    ):
        return None
    back = only_reader(norm.outputs[0])
    if (
        back is None
        or not is_standard(back, "Reshape")
        or not shapes.same_shape(back.outputs[0], x)
    ):
        return None
    shape, split = shapes[x].shape or (), shapes[grouped].shape or ()
    if len(split) < 3 or not isinstance(split[1], int) or not shapes.equal(shape[:1], split[:1]):
        return None
    if len(grouped.uses()) > 1 or len(norm.outputs[0].uses()) > 1:
        return None
    return _norm_step(shapes, norm, x, back.outputs[0], split[1], norm, back)


def _is_zeros(shapes: ShapeAnalysis, value: Any) -> bool:
    node = value.producer()
    if is_standard(node, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return fill is None or not fill.numpy().any()
    array = shapes.constant(node.inputs[0] if is_standard(node, "Expand") else value)
    return array is not None and not array.any()


def _zero_channels_step(shapes: ShapeAnalysis, node: Any) -> Step:
    total = image_channels(shapes, node.outputs[0]) or 0
    return Step(node.inputs[:1], node.outputs[0], lambda chain: chain.then_zero_channels(total))


@_matches("Concat")
def _concat(shapes: ShapeAnalysis, node: Any) -> Step | None:
    if not is_fusable_concat(shapes, node) or len(node.inputs) > MOST_PARTS:
        return None
    if len(node.inputs) == 1:
        return _identity(shapes, node)
    if len(node.inputs) == 2 and _is_zeros(shapes, node.inputs[1]):
        return _zero_channels_step(shapes, node)

    def extend(a: Chain, b: Chain, *more: Chain) -> Chain | None:
        return a.then_concat([b, *more], False) or b.then_concat([a, *more], skip_first=True)

    return Step(node.inputs, node.outputs[0], extend)


@_matches("Pad")
def _channel_pad(shapes: ShapeAnalysis, node: Any) -> Step | None:
    info, rank = shapes.node(node), shapes[node.inputs[0]].rank or 0
    pads = (
        pads_of(info, rank)
        if rank > 2 and info.attributes.get("mode", "constant") == "constant"
        else None
    )
    if pads is not None and not any(map(any, pads)):  # U-Nets pad to a size that may fit already.
        return _identity(shapes, node)
    if pads is None or pads[1][0] or pads[1][1] <= 0 or any(map(any, pads[:1] + pads[2:])):
        return None
    if info.attributes.get("value") or (
        info.has_input(2) and not _is_zeros(shapes, node.inputs[2])
    ):
        return None
    return _zero_channels_step(shapes, node)


def channels_first_view(shapes: ShapeAnalysis, node: ir.Node) -> UnpoolNode | None:
    """Return the view of one of our nodes if its tensors are [N, C, spatial...]."""
    view = UnpoolNode.match(node)
    return view if view and view.layout == ((shapes[view.x].rank or 0) - 2, 0) else None


def _picked(view: UnpoolNode, *names: str) -> dict[str, Any]:
    return {name: view.attributes[name] for name in names if name in view.attributes}


def _size_input(view: UnpoolNode) -> dict[str, ir.Value]:
    return {"size": view.inputs["size"]} if "size" in view.inputs else {}


@_matches("ReflectionPad", "BorderPad", domain="ai.unpool")
def _pad(shapes: ShapeAnalysis, node: Any) -> Step | None:
    view = channels_first_view(shapes, node)
    if view is None or len(view.inputs) > 1 or min(view.attributes["pads"]) < 0:
        return None
    return Step([view.x], view.y, lambda chain: chain.then_pad(_picked(view, "pads", "mode")))


@_matches("NearestUpsample", domain="ai.unpool")
def _upsample(shapes: ShapeAnalysis, node: Any) -> Step | None:
    view = channels_first_view(shapes, node)
    if view is None or "pads" in view.attributes:
        return None
    sizing = () if "size" in view.inputs else ("output_size", "scales", "scale_divisors")
    move = Move(
        {"resample": Resample.NEAREST} | _picked(view, *sizing, "ratios", "exact"),
        _size_input(view),
    )
    return Step([view.x], view.y, lambda chain: chain.then_move(move))


@_matches("IndexedUnpool", domain="ai.unpool")
def _unpool(shapes: ShapeAnalysis, node: Any) -> Step | None:
    view = channels_first_view(shapes, node)
    if (
        view is None
        or not view.attributes.get("compact")
        or any(w.dilation > 1 for w in view.windows)
    ):
        return None
    if np.prod([-(-w.kernel // w.stride) for w in view.windows]) > _MOST_COVERING_WINDOWS:
        return None
    window, size = view.window_attributes, (shapes[view.y].shape or ())[2:]
    attributes = {
        "kernel_shape": window["kernel_shape"],
        "strides": window["strides"],
        "window_pads": window["pads"],
    }
    inputs = {"codes": view.inputs["indices"]}
    if is_static(size):
        attributes["output_size"] = list(size)  # type: ignore[arg-type]
    elif "size" in view.inputs:
        inputs |= _size_input(view)
    else:
        return None
    return Step([view.x], view.y, lambda chain: chain.then_move(Move(attributes, inputs)))


@_matches("FusedRemap", domain="ai.unpool")
def _lone_remap(shapes: ShapeAnalysis, node: Any) -> Step | None:
    """The nodes that `UseFusedOperators` and `ReshapeConvolutions` make."""
    view = channels_first_view(shapes, node)
    if view is None or not view.inputs.keys() <= {"x", "size"}:
        return None
    names, channels = (
        view.attributes.keys() - {"spatial_rank", "channels"},
        view.attributes["channels"],
    )
    if names == {"output_channels"} and channels == image_channels(shapes, view.x):
        return _zero_channels_step(shapes, node)
    if names == {"first_channels"}:
        (first,) = view.attributes["first_channels"]
        return Step([view.x], view.y, lambda chain: chain.then_slice(first, channels))
    resample = view.attributes.get("resample")
    if not names <= _MOVE_ATTRIBUTES.get(resample, set()):
        return None
    move = Move(_picked(view, *sorted(names)), _size_input(view)) if names else None
    if move and resample == Resample.LINEAR:
        is_whole = channels == image_channels(shapes, view.x)
        return Step([view.x], view.y, lambda chain: chain.then_move(move)) if is_whole else None

    def extend(chain: Chain) -> Chain | None:
        return (
            Chain(chain.source, chain.rank, channels, True, move=move) if chain.is_source else None
        )

    return Step([view.x], view.y, extend)
