"""Running our float32 2D nodes in the blocked layout of the CPU provider's convolutions.

    before:  nchwc.Conv -> ReorderOutput -> IndexedMaxPool -> ReorderInput -> nchwc.Conv
    after:   nchwc.Conv -> Reshape -> IndexedMaxPool<inner_axes=1> -> Reshape -> nchwc.Conv

A blocked tensor has the shape [N, C, H, W], and is stored as [N, C / block, H, W, block]. The fused
operators take it as it is, with `channel_block`. The provider does not cancel reorders that it is
given, so the change is made to a graph that it has already optimised:

1. `mark_outputs` puts a 1x1 MaxPool after each of our nodes. The provider runs that blocked, and so
   it keeps the sums, concatenations and activations that follow in that layout too.
2. The provider optimises the graph.
3. `use_blocks` takes those pools out again, and then the reorders.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from unpool.graph import dataflow
from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_ours, is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.native import OpKind, Role
from unpool.passes.optimize.edits import image_channels, near_convolutions
from unpool.passes.optimize.inner_channels import InnerChannels
from unpool.passes.optimize.steps import channels_first_view

BLOCKED_DOMAIN = "com.microsoft.nchwc"
_IN, _OUT = "ReorderInput", "ReorderOutput"
_TAKE_BLOCKS = ("FusedRemap", "NormCoefficients")


class Marks(NamedTuple):
    """The nodes that are proven to be able to take blocks of `block` channels."""

    block: int
    # The channels of the images that a node gives, by the name of its first output.
    channels: dict[str, int]


def mark_outputs(model: ir.Model, block: int) -> Marks:
    """Prepare a model for the provider. If a node was marked, `use_blocks` must follow."""
    marks = Marks(block, {})
    shapes, nodes = ShapeAnalysis(model), near_convolutions(model.graph) & _varying(model.graph)
    views = (channels_first_view(shapes, n) for n in model.graph if is_ours(n) and n in nodes)
    for view in [view for view in views if view and _takes_blocks(shapes, view, block)]:
        channels = image_channels(shapes, view.x) or 0
        for port, value in view.output_ports():
            if port.role is Role.VALUES:
                channels = image_channels(shapes, value) or 0
                pool = dataflow.insert_after(model, value, "MaxPool")
                pool.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", [1, 1])
        marks.channels[view.y.name or ""] = channels
    return marks


def _varying(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes that the provider cannot fold. Its pool would not keep a constant's NaN."""
    values, nodes = set(dataflow.fed_inputs(graph)), set()
    for node in graph:
        if not is_standard(node, "Shape", "Size") and not values.isdisjoint(node.inputs):
            values.update(node.outputs)
            nodes.add(node)
    return nodes


def _takes_blocks(shapes: ShapeAnalysis, view: UnpoolNode, block: int) -> bool:
    if view.spatial_rank != 2 or shapes[view.x].dtype is not ir.DataType.FLOAT:
        return False
    ports = (*view.input_ports(), *view.output_ports())
    counts = [image_channels(shapes, v) for port, v in ports if port.role is Role.VALUES]
    get = view.attributes.get
    if view.op_type in _TAKE_BLOCKS:
        phase = (counts[0] or 0) // math.prod(get("blocks", []))
        counts += [phase, get("channels"), get("skip_channels") or block]
        is_known = not get("transpose") and "channel_block" not in view.attributes
    elif view.op_type == "FusedMaxPool":  # It needs coefficients for each sample.
        is_known = is_ours(view.inputs["coefficients"].producer(), "NormCoefficients")
    else:
        is_known = view.op.kind is OpKind.PLAIN
    return is_known and all(count and count % block == 0 for count in counts)


def use_blocks(model: ir.Model, marks: Marks) -> int:
    """Finish a marked model, whether or not the provider has optimised it since.

    Returns:
        The number of nodes that now run in the blocked layout.
    """
    channels = {
        node: marks.channels[name]
        for node in filter(is_ours, model.graph)
        if (name := node.outputs[0].name or "") in marks.channels
    }
    for node in [node for node in model.graph if _is_mark(node)]:
        _bypass(model, node, node.inputs[0])
    channels = {node: n for node, n in channels.items() if node.graph}  # Some were never read.
    count = _Blocked(model, channels, marks.block).run()
    for node in list(model.graph):
        if (source := _unreordered(node, marks.block)) is None:
            continue
        if is_standard(node, "Shape"):
            dead = [reorder for v in node.inputs if v and (reorder := v.producer())]
            node.replace_input_with(0, source)
            remove_dead(dead)
        else:
            _bypass(model, node, source)
    return count


def _bypass(model: ir.Model, node: ir.Node, source: ir.Value | None) -> None:
    """Remove a node whose result equals `source`."""
    assert source is not None
    if node.outputs[0].is_graph_output():
        replace_value(node.outputs[0], Builder(model, node).op("Identity", source))
    else:
        node.outputs[0].replace_all_uses_with(source)
    remove_dead([node])


def _is_reorder(node: ir.Node | None, op_type: str) -> bool:
    """Return whether this reorders between channels-first and the blocked layout."""
    if node is None or (node.domain, node.op_type) != (BLOCKED_DOMAIN, op_type):
        return False
    return not node.attributes.get_int("channels_last", 0)


def _source(value: ir.Value | None, op_type: str) -> ir.Value | None:
    """Return what `value` is a reordered copy of, if that operator made it."""
    node = None if value is None else value.producer()
    return node.inputs[0] if node is not None and _is_reorder(node, op_type) else None


def _is_mark(node: ir.Node) -> bool:
    if node.op_type != "MaxPool" or node.domain not in ("", BLOCKED_DOMAIN) or node.outputs[1:]:
        return False
    x, get = _source(node.inputs[0], _IN) or node.inputs[0], node.attributes.get_ints
    copies = {*get("kernel_shape", ()), *get("strides", ())} == {1} and not any(get("pads", ()))
    return copies and x is not None and is_ours(x.producer())


def _unreordered(node: ir.Node, block: int) -> ir.Value | None:
    """If a node has no use for the reorder before it, return that reorder's input."""
    x = node.inputs[0] if node.inputs else None
    if x is None or (before := x.producer()) is None:
        return None
    if _is_reorder(node, _OUT):
        source, counted = _source(x, _IN), node
    elif _is_reorder(node, _IN) or is_standard(node, "Shape"):
        source, counted = _source(x, _OUT), before
    else:
        return None
    # Otherwise the blocked tensor has more channels than the other.
    return source if source and counted.attributes.get_int("channels", 0) % block == 0 else None


class _Blocked(InnerChannels):
    def __init__(self, model: ir.Model, channels: Mapping[ir.Node, int], block: int) -> None:
        super().__init__(model, {node: UnpoolNode(node) for node in channels})
        self._channels, self._block = channels, block
        self._reordered: dict[ir.Value, ir.Value] = {}
        self._with_five_axes: dict[ir.Value, ir.Value] = {}

    def is_stored(self, value: ir.Value) -> bool:
        blocked = _source(value, _OUT)
        # A node of ours that stayed channels-first is followed by two reorders that will cancel.
        plain = _source(blocked, _IN)
        return blocked is not None and (plain is None or self.is_stored(plain))

    def enter(self, build: Builder, view: UnpoolNode, value: ir.Value) -> ir.Value:
        origin = _source(_source(value, _OUT), _IN) or value  # Those two reorders will cancel.
        if view.op_type not in _TAKE_BLOCKS and origin in self._with_five_axes:
            return self._with_five_axes[origin]
        if value not in self._reordered:
            self._reordered[value] = _reorder(build, _IN, value)
        blocked = self._reordered[value]
        if view.op_type in _TAKE_BLOCKS:
            return blocked
        blocks = self._channels[view.node] // self._block
        return _float(build.op("Reshape", blocked, [0, blocks, 0, 0, self._block]))

    def leave(self, build: Builder, view: UnpoolNode, value: ir.Value) -> ir.Value:
        channels = self._channels[view.node]
        if view.op_type in _TAKE_BLOCKS:
            return _reorder(build, _OUT, value, channels=channels)
        blocked = build.op("Reshape", value, [0, channels, 0, 0])
        result = _reorder(build, _OUT, blocked, channels=channels)
        self._with_five_axes[result] = value
        return result

    def operands(
        self, build: Builder, view: UnpoolNode
    ) -> tuple[dict[str, ir.Value], dict[str, int]]:
        if view.op_type in _TAKE_BLOCKS:
            return {}, {"channel_block": self._block}
        inputs, attributes = super().operands(build, view)
        if rows := view.inputs.get("coefficients"):  # Each block counts as a sample.
            blocks = self._channels[view.node] // self._block
            rows = build.op("Reshape", rows, [0, 3, blocks, self._block])
            rows = build.op("Transpose", rows, perm=[0, 2, 1, 3])
            inputs["coefficients"] = build.op("Reshape", rows, [-1, 3, self._block])
        return inputs, attributes


def _float(value: ir.Value) -> ir.Value:
    value.dtype = ir.DataType.FLOAT
    return value


def _reorder(build: Builder, op_type: str, x: ir.Value, **attributes: int) -> ir.Value:
    node = ir.node(op_type, [x], attributes, domain=BLOCKED_DOMAIN)
    return _float(build.insert(node).outputs[0])
