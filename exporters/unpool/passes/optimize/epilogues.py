"""Moving the pass after a convolution into it.

    before:  y = FusedRemap<ReLU, pad>(Convolution(x, w), coefficients, residual)
    after:   y = Convolution<ReLU, pad>(x, w * scale, shift, residual)

cuDNN then does the stage while the sums are still in registers, and the tensor is not read again.
Its precompiled engines know a bias, a residual and ReLU, so a scale is folded into the weights. For
other activations the node keeps the coefficients, and cuDNN may compile a kernel.

A pass that also gives the result of its first stage hands over only that stage.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass
from unpool.passes.optimize.chains import Activation
from unpool.passes.optimize.edits import NORM_ATTRIBUTES, only_reader, replace_node

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_INPUTS = {"x", "coefficients", "residual", "post_coefficients", "post_residual"}
_LAYOUT_AND_PAD = {"spatial_rank", "inner_axes", "channels", "output_channels", "pads", "mode"}
_ATTRIBUTES = _LAYOUT_AND_PAD | {"activation", "post_activation", "return_intermediate"}
_PRECOMPILED = (Activation.NONE, Activation.RELU)


class _Stage(NamedTuple):
    rows: np.ndarray  # the scale, shift and slope of each of the convolution's channels
    activation: int

    @property
    def suits_cudnn(self) -> bool:
        if self.activation == Activation.LEAKY_RELU:
            return bool((self.rows[2] <= 1).all())
        if self.activation == Activation.ELU:
            return bool((self.rows[2] == 1).all())
        return self.activation in (*_PRECOMPILED, Activation.SILU, Activation.CAPPED_RELU)


@dataclass
class _Match:
    convolution: UnpoolNode
    reshapes: list[ir.Node]  # between the two nodes; they keep the order of the elements
    after: UnpoolNode
    is_swapped: bool  # whether the pass takes the convolution's result as its residual
    stages: list[_Stage]  # the one or two that the convolution takes over
    border: list[int]  # the pads that it takes over

    @property
    def residual(self) -> ir.Value | None:
        return self.after.x if self.is_swapped else _residual(self.after)

    @property
    def shape_is_read(self) -> bool:
        values = (node.outputs[0] for node in (self.convolution.node, *self.reshapes))
        return any(len(value.uses()) > 1 for value in values)


def _is_split(after: UnpoolNode) -> bool:
    return len(after.outputs) > 1


def _residual(after: UnpoolNode) -> ir.Value | None:
    return after.inputs.get("residual", after.inputs.get("post_residual"))


class FuseEpilogues(Pass):
    """Give each `Convolution` the stage and the pad that follow it."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        views = (UnpoolNode.match(node, "Convolution") for node in model.graph)
        # Where a pass adds two convolutions, the later one takes it.
        matches = {m.after.node: m for view in views if view and (m := _match(shapes, view))}
        count, places = 0, {node: i for i, node in enumerate(model.graph)}
        for match in matches.values():
            # A convolution must wait for a residual that is made later, and so must its readers.
            node, residual = match.convolution.node, match.residual
            producer = residual.producer() if residual else None
            moves = producer is not None and places.get(producer, len(places)) > places[node]
            if not (match.shape_is_read and (moves or any(match.border))):
                place = places[match.after.node if moves else node]
                places |= dict.fromkeys(_rewrite(model, shapes, match, moves), place)
                count += 1
        return count


def _match(shapes: ShapeAnalysis, convolution: UnpoolNode) -> _Match | None:
    is_bare = not convolution.attributes.keys() & {"activation", "pads", "residual_stage"}
    if not is_bare or "coefficients" in convolution.inputs:
        return None
    reshapes, value = [], convolution.y
    while is_standard(reader := only_reader(value), *_RESHAPES):
        reshapes.append(reader)
        value = reader.outputs[0]
    after = UnpoolNode.match(reader, "FusedRemap")
    if after is None or not _is_stages_and_pad(shapes, after):
        return None
    border = _border(shapes, convolution, reshapes, after)
    has_post = any(name.startswith("post_") for name in (*after.inputs, *after.attributes))
    prefixes = ("", "post_") if has_post and not _is_split(after) else ("",)
    stages = [stage for p in prefixes if (stage := _stage(shapes, convolution, after, p))]
    if border is None or len(stages) < len(prefixes) or (any(border) and _residual(after)):
        return None
    is_swapped = after.x is not value
    if is_swapped and not (
        after.inputs.get("residual") is value and (stages[0].rows[0] == 1).all()
    ):
        return None
    if _is_split(after):  # Unless cuDNN is sure to do the stage, this would make two passes of one.
        given = convolution.attributes
        if stages[0].activation not in _PRECOMPILED or given["groups"] > 1 or "transposed" in given:
            return None
    return _Match(convolution, reshapes, after, is_swapped, stages, border)


def _is_stages_and_pad(shapes: ShapeAnalysis, after: UnpoolNode) -> bool:
    given, residual = after.attributes, _residual(after)
    stored = [(shapes[value].shape or [None])[-1] for value in (after.x, residual or after.x)]
    return (
        after.inner_axes == 1
        and after.inputs.keys() <= _INPUTS - ({"post_residual"} if _is_split(after) else set())
        and {name for name, value in given.items() if np.any(value)}
        <= _ATTRIBUTES | NORM_ATTRIBUTES
        and (_is_split(after) or "epsilon" not in given)
        and stored == [given.get("output_channels", given["channels"])] * 2
        and (residual is None or stored[0] == given["channels"])
    )


def _border(
    shapes: ShapeAnalysis, convolution: UnpoolNode, reshapes: list[ir.Node], after: UnpoolNode
) -> list[int] | None:
    """Return the pads in the convolution's own axes, or None if it cannot do them."""
    rank, pads = convolution.spatial_rank, after.pads
    if _is_split(after) or not np.any(pads):
        return [0] * 2 * rank
    # A 1D convolution has been made a 2D one, whose first axis is then squeezed away.
    squeezed = rank - after.spatial_rank
    if np.min(pads) < 0 or [node.op_type for node in reshapes] != ["Squeeze"] * squeezed:
        return None
    if (shapes[convolution.y].shape or ())[1 : 1 + squeezed] != (1,) * squeezed:
        return None
    begins, ends = zip(*[(0, 0)] * squeezed, *pads, strict=True)
    return [*begins, *ends]


def _stage(
    shapes: ShapeAnalysis, convolution: UnpoolNode, after: UnpoolNode, prefix: str
) -> _Stage | None:
    """Return a stage of the pass for the convolution's channels, if cuDNN can do it."""
    channels, total = after.attributes["channels"], convolution.attributes["output_channels"]
    stored = after.attributes.get("output_channels", channels)
    # Channels that are only there to fill a vector stay 0.
    rows = np.zeros((3, stored), np.float32)
    rows[0, :channels] = rows[2] = 1
    if coefficients := after.inputs.get(f"{prefix}coefficients"):
        if (given := shapes.constant(coefficients)) is None or given.shape != (1, 3, channels):
            return None
        rows[:, :channels] = given[0]
    if total % stored:
        return None
    rows = np.tile(rows, total // stored)
    if "bias" in convolution.inputs and not prefix:
        if (bias := shapes.constant(convolution.inputs["bias"])) is None:
            return None
        rows[1] += rows[0] * bias
    stage = _Stage(rows, after.attributes.get(f"{prefix}activation", 0))
    return stage if stage.suits_cudnn else None


def _rounds_well(exact: np.ndarray, rounded: np.ndarray) -> bool:
    """Return whether no row of numbers has overflowed, or lost its digits by underflow."""
    exact, error = (each.reshape(len(each), -1) for each in (exact, rounded - exact))
    steps = np.linalg.norm(exact, axis=1) * np.finfo(rounded.dtype).eps
    return bool((np.linalg.norm(error, axis=1) <= steps).all())


def _with_bias(shapes: ShapeAnalysis, match: _Match) -> dict[str, Any] | None:
    """Return the weights and the bias that do the stage's scale and shift, if there are such."""
    convolution, ((scale, shift, _), activation) = match.convolution, match.stages[0]
    dtype = np.float16 if convolution.attributes["float16"] else np.float32
    if (
        activation not in _PRECOMPILED
        or len(match.stages) > 1
        or "transposed" in convolution.attributes
    ):
        return None
    with np.errstate(all="ignore"):
        inputs = {"bias": shift.astype(dtype)}
        if not _rounds_well(shift[None], inputs["bias"][None]):
            return None
        if (scale == 1).all():
            return inputs
        if (weights := shapes.constant(convolution.inputs["weights"])) is None:
            return None
        exact = (weights.T * scale).T
        inputs["weights"] = np.ascontiguousarray(exact, dtype)
        return inputs if _rounds_well(exact, inputs["weights"]) else None


def _rewrite(model: ir.Model, shapes: ShapeAnalysis, match: _Match, moves: bool) -> list[ir.Node]:
    """Return the nodes that now lead to the stage's result."""
    old, after = match.convolution, match.after
    if moves:
        model.graph.insert_before(after.node, [old.node, *match.reshapes])
    attributes = old.attributes | {"activation": match.stages[0].activation}
    if any(match.border):
        attributes |= {"pads": match.border, "mode": after.attributes.get("mode", 0)}
        for node in old.node, *match.reshapes:
            node.outputs[0].shape = None
    constants = _with_bias(shapes, match) or {"coefficients": match.stages[0].rows[None]}
    for post in match.stages[1:]:
        constants["post_coefficients"], attributes["post_activation"] = (
            post.rows[None],
            post.activation,
        )
    attributes["stage_input"] = 1 if "bias" in constants else 2
    build = Builder(model, old.node)
    inputs = {"x": old.x, "weights": old.inputs["weights"]}
    inputs |= {name: build.constant(array) for name, array in constants.items()}
    if match.residual:
        inputs["residual"] = match.residual
        attributes["residual_stage"] = 1 if "residual" in after.inputs else 2
    new = replace_node(model, old.node, "Convolution", inputs, attributes)
    result = match.reshapes[-1].outputs[0] if match.reshapes else new.y
    if _is_split(after):
        _keep_second_stage(model, after, result)
    else:
        replace_value(after.y, result)
        remove_dead([after.node])
    return [new.node, *match.reshapes]


def _keep_second_stage(model: ir.Model, after: UnpoolNode, result: ir.Value) -> None:
    attributes = {
        k: v for k, v in after.attributes.items() if k in _LAYOUT_AND_PAD | NORM_ATTRIBUTES
    }
    prefix = "post_" if "epsilon" in attributes else ""
    attributes[f"{prefix}activation"] = after.attributes.get("post_activation", 0)
    inputs = {"x": result, f"{prefix}coefficients": after.inputs.get("post_coefficients")}
    y = Builder(model, after.node).ours("FusedRemap", inputs, attributes).outputs[0]
    for old, new in zip(after.node.outputs, (y, result), strict=True):
        replace_value(old, new)
    remove_dead([after.node])
