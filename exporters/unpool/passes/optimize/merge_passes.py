"""Merging a fused pass with the next one, where the tensor between them must be stored anyway.

    before:  a = FusedRemap(x)    b = FusedRemap<pads>(a)
    after:   b, a = FusedRemap<pads, return_intermediate=1>(x)

    before:  a = FusedRemap(x)    norm = NormCoefficients(a)
    after:   norm, a = NormCoefficients<return_y=1>(x)

If `b` is only a padded copy of `a`, and the other readers take `a` as a residual, they read it from
within `b`, and `a` is not stored at all.
"""

from collections.abc import Mapping

import onnx_ir as ir

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass

_COMMON = {"spatial_rank", "channels"}
_PADDING = {"pads", "mode", "output_channels"}
_NORM = {"groups", "epsilon"}


class MergePasses(Pass):
    """Give a `FusedRemap` a second output in place of a second pass. It follows `FuseStages`."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        count = 0
        for node in list(model.graph):
            first = node.graph and UnpoolNode.match(node, "FusedRemap", "FusedUnpool")
            if first and len(first.outputs) == 1 and _is_unpadded(first):
                count += _merge_statistics(model, first) or _merge_stage(model, first)
        return count


def _is_unpadded(view: UnpoolNode) -> bool:
    return not view.attributes.keys() & {*_PADDING, "transpose", "inner_axes", "channel_block"}


def _next_pass(
    first: UnpoolNode, op_type: str, inputs: set[str], names: set[str]
) -> UnpoolNode | None:
    """Return a reader of all of `first.y` that has no other attributes and only constant inputs."""
    channels = first.attributes["channels"] + first.attributes.get("skip_channels", 0)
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
    second = _next_pass(first, "NormCoefficients", {"affine"}, _NORM)
    if second is None or first.op_type != "FusedRemap":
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
    has_post = any(name.startswith("post_") for name in (*first.inputs, *first.attributes))
    if residual_readers is None and (has_post or "output_channels" in second.attributes):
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
