"""Merging a fused pass with the next one, so that a tensor is not read twice.

    before:  a = FusedRemap(x)    b = FusedRemap<pads>(a)
    after:   b, a = FusedRemap<pads, return_intermediate=1>(x)

    before:  a = FusedRemap(x)    norm = NormCoefficients(a)
    after:   norm, a = NormCoefficients<return_y=1>(x)

    before:  norm = NormCoefficients(x)    y = FusedRemap(x, norm)
    after:   y = FusedRemap<groups, epsilon>(x)

If `b` is only a padded copy of `a`, and the other readers take `a` as a residual, they read it from
within `b`, and `a` is not stored at all.
"""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass
from unpool.passes.optimize.chains import Resample
from unpool.passes.optimize.edits import NORM_ATTRIBUTES

_COMMON = {"spatial_rank", "channels"}
_PADDING = {"pads", "mode", "output_channels"}
_LAYOUT = {"transpose", "inner_axes", "channel_block"}
_STAGE = {"activation", "residual_pads"}


class MergePasses(Pass):
    """Give a `FusedRemap` a second output or a norm, in place of a second node.

    It follows `FuseStages`.
    """

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        count = 0
        for node in list(model.graph):
            first = node.graph and UnpoolNode.match(node, "FusedRemap", "FusedUnpool")
            if first and len(first.outputs) == 1 and _is_unpadded(first):
                count += _merge_statistics(model, first) or _merge_stage(model, first)
        for node in list(model.graph):
            if statistics := UnpoolNode.match(node, "NormCoefficients"):
                count += _merge_norm(model, statistics)
        return count


def _is_unpadded(view: UnpoolNode) -> bool:
    return not view.attributes.keys() & {*_PADDING, *_LAYOUT, *NORM_ATTRIBUTES}


def _total_channels(view: UnpoolNode) -> int:
    get = view.attributes.get
    return view.attributes["channels"] + get("skip_channels", 0) + sum(get("extra_channels", ()))


def _has_post(view: UnpoolNode) -> bool:
    return any(name.startswith("post_") for name in (*view.inputs, *view.attributes))


def _next_pass(
    first: UnpoolNode, op_type: str, inputs: set[str], names: set[str]
) -> UnpoolNode | None:
    """Return a reader of all of `first.y` that has no other attributes and only constant inputs."""
    channels = _total_channels(first)
    for node, position in first.y.uses():
        view = position == 0 and node.graph is first.node.graph and UnpoolNode.match(node, op_type)
        if (
            view
            and view.attributes.keys() <= _COMMON | names
            and view.attributes["channels"] == channels
        ):
            others = {name: value for name, value in view.inputs.items() if name != "x"}
            if others.keys() <= inputs and all(
                is_standard(v.producer(), "Constant") for v in others.values()
            ):
                return view
    return None


def _moved_up(build: Builder, constants: Mapping[str, ir.Value | None]) -> dict[str, ir.Value]:
    """Copies of constants that may stand later in the graph than the merged node."""
    return {
        name: build.constant(v.const_value.numpy())
        for name, v in constants.items()
        if v and v.const_value
    }


def _merge_statistics(model: ir.Model, first: UnpoolNode) -> bool:
    second = _next_pass(first, "NormCoefficients", {"affine"}, NORM_ATTRIBUTES)
    is_linear = first.attributes.get("resample") == Resample.LINEAR
    if second is None or first.op_type != "FusedRemap" or is_linear or "extra1" in first.inputs:
        return False
    build = Builder(model, first.node)
    inputs = first.inputs | _moved_up(build, {"affine": second.inputs.get("affine")})
    attributes = second.attributes | first.attributes | {"return_y": 1}
    norm, y = build.ours("NormCoefficients", inputs, attributes).outputs
    replace_value(second.y, norm)
    replace_value(first.y, y)
    remove_dead([first.node, second.node])
    return True


def _merge_stage(model: ir.Model, first: UnpoolNode) -> bool:
    second = _next_pass(first, "FusedRemap", {"coefficients"}, _PADDING | {"activation"})
    if second is None or min(second.attributes.get("pads", [0])) < 0:
        return False
    has_stage = "coefficients" in second.inputs or "activation" in second.attributes
    residual_readers = None if has_stage else _residual_readers(first, second)
    if residual_readers is None and (_has_post(first) or "output_channels" in second.attributes):
        return False
    build = Builder(model, first.node)
    inputs = first.inputs | _moved_up(
        build, {"post_coefficients": second.inputs.get("coefficients")}
    )
    attributes = first.attributes | {k: v for k, v in second.attributes.items() if k in _PADDING}
    if "activation" in second.attributes:
        attributes["post_activation"] = second.attributes["activation"]
    if residual_readers is None:
        attributes["return_intermediate"] = 1
    merged = build.ours(first.op_type, inputs, attributes)
    replace_value(second.y, merged.outputs[0])
    if residual_readers is None:
        replace_value(first.y, merged.outputs[1])
    for reader, position in residual_readers or ():
        reader.replace_input_with(position, merged.outputs[0])
        if "pads" in second.attributes:
            reader.attributes["residual_pads"] = ir.AttrInt64s(
                "residual_pads", second.attributes["pads"]
            )
    remove_dead([second.node, first.node])
    return True


def _merge_norm(model: ir.Model, first: UnpoolNode) -> bool:
    """Merge a norm's statistics with the one pass that applies them."""
    uses, stored = list(first.y.uses()), first.outputs.get("y")
    second = UnpoolNode.match(uses[0].node, "FusedRemap") if len(uses) == 1 else None
    if (
        second is None
        or second.node.graph is not model.graph
        or second.inputs.get("coefficients") is not first.y
        or first.y.is_graph_output()
        or _has_post(first)
        or not _reads_the_same(first, second)
    ):
        return False
    inputs: dict[str, Any] = first.inputs | {"post_residual": second.inputs.get("residual")}
    inputs["post_coefficients"] = inputs.pop("affine", None)
    attributes = _without(first.attributes, {"include_stage", "return_y"})
    for name in second.attributes.keys() & (_PADDING | _STAGE):
        attributes["post_activation" if name == "activation" else name] = second.attributes[name]
    if stored:  # Its other readers may come before the second node.
        attributes["return_intermediate"] = 1
    build = Builder(model, first.node if stored else second.node)
    merged = build.ours("FusedRemap", inputs, dict(sorted(attributes.items())))
    for old, new in zip((second.y, stored), merged.outputs, strict=False):
        replace_value(old, new)  # type: ignore[arg-type]
    remove_dead([second.node, first.node])
    return True


def _without(attributes: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


def _reads_the_same(statistics: UnpoolNode, apply: UnpoolNode) -> bool:
    """Return whether a pass is one stage and a pad, on the very tensor of these statistics."""
    inputs = _without(apply.inputs, {"coefficients"})
    attributes = _without(apply.attributes, _PADDING | _STAGE)
    if min(apply.attributes.get("pads", [0])) < 0 or statistics.attributes.keys() & _LAYOUT:
        return False
    if stored := statistics.outputs.get("y"):
        whole = {"spatial_rank": apply.spatial_rank, "channels": _total_channels(statistics)}
        has_more = apply.attributes.keys() & {"output_channels", "residual_pads"}
        return inputs == {"x": stored} and attributes == whole and not has_more
    included = {"coefficients"} if statistics.attributes.get("include_stage") else set()
    return (
        _without(inputs, {"residual"}) == _without(statistics.inputs, {"affine", *included})
        and attributes == _without(statistics.attributes, {"include_stage", *NORM_ATTRIBUTES})
        and "skip" not in inputs
    )


def _residual_readers(first: UnpoolNode, second: UnpoolNode) -> list[tuple[ir.Node, int]] | None:
    """Return the other uses of `first.y` if all of them are as a residual."""
    uses = [(node, position) for node, position in first.y.uses() if node is not second.node]
    for node, position in uses:
        view = UnpoolNode.match(node)
        if (
            not view
            or not view.op.inputs[position].name.endswith("residual")
            or "residual_pads" in view.attributes
        ):
            return None
    return None if first.y.is_graph_output() else uses
