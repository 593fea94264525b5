"""Running int8 nodes channels-last, which is how the CPU provider runs int8 convolutions.

    before:  Conv -> Q -> IndexedMaxPool -> DQ -> Conv
    after:   Conv -> Q -> Transpose -> IndexedMaxPool<inner_axes=1> -> Transpose -> DQ -> Conv

The provider wraps each quantized convolution in the opposite transposes, and cancels those that
meet. `InnerChannels`, which makes this change to one node, also serves the blocked layout.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import onnx_ir as ir

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_ours, is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.native import OpKind, Role
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import LAYOUT_FREE
from unpool.passes.optimize.steps import channels_first_view

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_KEEP_LAYOUT = (*LAYOUT_FREE, "QuantizeLinear", "DequantizeLinear", "MaxPool", "Resize")


class InnerChannels(ABC):
    """Rewrites nodes for a layout that has channels innermost, between two changes of layout.

    Indices are left in that layout, so a pool and the readers of its indices change together.
    """

    def __init__(self, model: ir.Model, views: Mapping[ir.Node, UnpoolNode]) -> None:
        """`views` holds the nodes that can take the layout, in the order of the graph."""
        self.model, self.views = model, views
        self._indices: dict[ir.Value, ir.Value] = {}

    @abstractmethod
    def is_stored(self, value: ir.Value) -> bool:
        """Return whether the provider holds this value in the layout."""

    @abstractmethod
    def enter(self, build: Builder, view: UnpoolNode, value: ir.Value) -> ir.Value:
        """Return one of a node's inputs in the layout."""

    @abstractmethod
    def leave(self, build: Builder, view: UnpoolNode, value: ir.Value) -> ir.Value:
        """Return one of the new node's outputs channels-first."""

    def operands(
        self, build: Builder, view: UnpoolNode
    ) -> tuple[dict[str, ir.Value], dict[str, int]]:
        """Return any further inputs and the attributes that change."""
        return {}, {"inner_axes": 1}

    def run(self) -> int:
        """Rewrite each node whose first input is stored in the layout. Return how many."""
        replaced = []
        for view in self.views.values():
            indices = [v for port, v in view.input_ports() if port.role is Role.INDICES]
            if indices[0] in self._indices if indices else self._pays(view):
                self._rewrite(view)
                replaced.append(view.node)
        remove_dead(replaced)
        return len(replaced)

    def _pays(self, view: UnpoolNode) -> bool:
        indices = view.outputs.get("indices")
        if indices is not None and (
            indices.is_graph_output() or not all(n in self.views for n in indices.consumers())
        ):
            return False
        return self.is_stored(view.x)

    def _rewrite(self, view: UnpoolNode) -> None:
        build, inputs = Builder(self.model, view.node), view.inputs
        for port, value in view.input_ports():
            if port.role is Role.VALUES:
                inputs[port.name] = self.enter(build, view, value)
            elif port.role is Role.INDICES:
                inputs[port.name] = self._indices[value]
        others, attributes = self.operands(build, view)
        name, view.node.name = view.node.name, None
        new = build.ours(view.op_type, inputs | others, view.attributes | attributes, name)
        for (port, old), value in zip(view.output_ports(), new.outputs, strict=True):
            if port.role is Role.INDICES:
                self._indices[old] = value
            else:
                is_image = port.role is Role.VALUES
                replace_value(old, self.leave(build, view, value) if is_image else value)


class ChannelsLastInt8(Pass):
    """Transpose our int8 nodes that follow a quantized convolution."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        views = {
            node: view
            for node in filter(is_ours, model.graph)
            if (view := channels_first_view(shapes, node)) and view.op.kind is OpKind.PLAIN
            if shapes[view.x].dtype in _BYTES
        }
        return _Transposed(model, views, shapes).run() if views else 0


def _is_quantized_convolution(node: ir.Node) -> bool:
    if not is_standard(node, "Conv"):
        return is_standard(node, "QLinearConv")
    return all(
        v is not None and is_standard(v.producer(), "DequantizeLinear") for v in node.inputs[:2]
    )


class _Transposed(InnerChannels):
    def __init__(
        self, model: ir.Model, views: Mapping[ir.Node, UnpoolNode], shapes: ShapeAnalysis
    ) -> None:
        super().__init__(model, views)
        self._dtypes = {node: shapes[view.x].dtype for node, view in views.items()}
        self._stored: set[ir.Value | None] = set()
        for node in model.graph:
            keeps_layout = node in views or is_standard(node, *_KEEP_LAYOUT)
            if _is_quantized_convolution(node) or (
                keeps_layout and not self._stored.isdisjoint(node.inputs)
            ):
                self._stored.add(node.outputs[0])

    def is_stored(self, value: ir.Value) -> bool:
        return value in self._stored

    def enter(self, build: Builder, view: UnpoolNode, value: ir.Value) -> ir.Value:
        last = build.op("Transpose", value, perm=[0, *range(2, view.spatial_rank + 2), 1])
        last.type = ir.TensorType(self._dtypes[view.node] or ir.DataType.UINT8)
        return last

    def leave(self, build: Builder, view: UnpoolNode, value: ir.Value) -> ir.Value:
        channel_axis = view.spatial_rank + 1
        first = build.op("Transpose", value, perm=[0, channel_axis, *range(1, channel_axis)])
        self._stored.add(first)
        return first
