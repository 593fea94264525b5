"""Running our nodes channels-last where they sit among convolutions.

    before:  Conv -> FusedRemap -> Conv
    after:   Conv -> Transpose -> FusedRemap<inner_axes=1> -> Transpose -> Conv

With `prefer_nhwc` the CUDA provider wraps each convolution in transposes, and cancels those that
meet. So ours are wrapped in the opposite ones. Where the layout does change, as at the model's
input and output, a `FusedRemap` changes it in its own pass. A 1D convolution becomes a 2D one of
height 1, which is the form that cuDNN is fast on.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from unpool.graph.builder import Builder, import_domain, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_ours, is_standard
from unpool.graph.shapes import ShapeAnalysis, annotation
from unpool.native import OpKind, Port, Role
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import (
    CHANNELS_LAST_KERNELS,
    CONVOLUTIONS,
    FLOAT_TYPES,
    LAYOUT_FREE,
    image_channels,
    to_channels_first,
    to_channels_last,
)

_UNIT_AXIS = {
    "kernel_shape": [1],
    "strides": [1],
    "dilations": [1],
    "output_padding": [0],
    "output_shape": [1],
}


class ChannelsLast(Pass):
    """Turn our nodes to match the CUDA provider's option `prefer_nhwc`."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        if not any(is_standard(n, *CONVOLUTIONS) or is_ours(n, "Convolution") for n in model.graph):
            return 0
        if count := _Walk(model, shapes).run():
            import_domain(model)
        return count


def _permutes(node: ir.Node | None, order: Any) -> bool:
    """Return whether a node is the transpose whose axes `order(rank)` gives."""
    if node is None or not is_standard(node, "Transpose"):
        return False
    perm = list(node.attributes.get_ints("perm", ()))
    return len(perm) > 2 and perm == order(len(perm))


def _holds_codes(view: UnpoolNode, port: Port) -> bool:
    return port.role is Role.CODES or (port.role is Role.INDICES and "compact" in view.attributes)


def _is_turned(view: UnpoolNode, port: Port) -> bool:
    return port.role in (Role.VALUES, Role.INDICES) and not _holds_codes(view, port)


class _Walk:
    def __init__(self, model: ir.Model, shapes: ShapeAnalysis) -> None:
        self.model, self.shapes = model, shapes
        self.views = {node: view for node in model.graph if (view := self._image_view(node))}
        self.last: dict[ir.Value, ir.Value] = {}  # a value, and its channels-last form
        self.stored_last: set[ir.Value] = set()  # those that the provider will hold channels-last
        self.turned_codes: set[ir.Value] = set()
        self.wanted_last = self._find_wanted()
        self.replaced: list[ir.Node] = []

    def _image_view(self, node: ir.Node) -> UnpoolNode | None:
        view = UnpoolNode.match(node)
        if view is None or view.op.kind is OpKind.RETIRED or view.attributes.get("transpose"):
            return None
        info = self.shapes[view.x]
        return (
            view if info.dtype in FLOAT_TYPES and view.layout == ((info.rank or 0) - 2, 0) else None
        )

    def _find_wanted(self) -> set[ir.Value]:
        """Return the values that lead to a channels-last kernel through layout-free nodes."""
        wanted: set[ir.Value] = set()
        for node in reversed(self.model.graph):
            if is_standard(node, *CHANNELS_LAST_KERNELS) or _permutes(node, to_channels_last):
                wanted.update(filter(None, node.inputs[:1]))
            elif node in self.views or (
                node.op_type in LAYOUT_FREE and not wanted.isdisjoint(node.outputs)
            ):
                wanted.update(filter(None, node.inputs))
        return wanted

    def run(self) -> int:
        fixed = self._codes_that_stay()
        for node in list(self.model.graph):
            x = node.inputs[0] if node.inputs else None
            if view := self.views.get(node):
                if fixed.isdisjoint([*node.inputs, *node.outputs]):
                    self._turn(view)
            elif x is None:
                continue
            elif (
                _permutes(node, to_channels_last)
                and x in self.last
                and not node.outputs[0].is_graph_output()
            ):
                node.outputs[0].replace_all_uses_with(self.last[x])
                self.replaced.append(node)
            elif _permutes(node, to_channels_first):
                self._note(node.outputs[0], x)
            elif is_standard(node, "Shape") and x in self.last:
                self._shape_of_last(node, self.last[x])
            elif (
                is_standard(node, *CONVOLUTIONS)
                and self.shapes[x].rank == 3
                and self.shapes[x].dtype in FLOAT_TYPES
            ):
                self._add_unit_axis(node)
            elif is_standard(node, *CHANNELS_LAST_KERNELS) or (
                node.op_type in LAYOUT_FREE and not self.stored_last.isdisjoint(node.inputs)
            ):
                self.stored_last.add(node.outputs[0])
        count = len(self.replaced)
        remove_dead([*self.replaced, *filter(None, (value.producer() for value in self.last))])
        return count

    def _codes_that_stay(self) -> set[ir.Value]:
        """Codes cannot be transposed, so a pool turns only if all readers of its codes can."""
        fixed = set()
        for view in self.views.values():
            for port, value in (*view.input_ports(), *view.output_ports()):
                sharers = [value.producer(), *value.consumers()]
                if _holds_codes(view, port) and (
                    value.is_graph_output() or not all(n in self.views for n in sharers)
                ):
                    fixed.add(value)
        return fixed

    def _note(self, value: ir.Value, last: ir.Value) -> None:
        self.last[value] = last
        self.stored_last.add(value)

    def _transposed(self, build: Builder, value: ir.Value, order: Sequence[int]) -> ir.Value:
        result = build.op("Transpose", value, perm=order)
        result.type = value.type
        if value.shape is not None and len(value.shape) == len(order):
            result.shape = ir.Shape([value.shape[axis] for axis in order])
        return result

    def _last_form(self, build: Builder, value: ir.Value, rank: int) -> ir.Value:
        if value in self.last:
            return self.last[value]
        channels = None if value in self.stored_last else image_channels(self.shapes, value)
        if channels is None:
            self.last[value] = self._transposed(build, value, to_channels_last(rank))
        else:  # This transpose will really run, and ours is faster than the provider's.
            attributes = {"spatial_rank": rank - 2, "channels": channels, "transpose": 1}
            self.last[value] = build.ours("FusedRemap", [value], attributes).outputs[0]
        return self.last[value]

    def _put_back(self, build: Builder, old: ir.Value, last: ir.Value, rank: int) -> None:
        """Give the readers of `old` the transpose of `last`."""
        back, info = self._transposed(build, last, to_channels_first(rank)), self.shapes[old]
        self.shapes.inherit(back, old)
        if back.shape is None and info.dtype is not None:
            back.dtype, back.shape = info.dtype, annotation(info.shape)
        replace_value(old, back)
        self._note(back, last)

    def _layouts(self, view: UnpoolNode) -> tuple[bool, bool]:
        """Return whether the node is to read channels-last, and to write `y` channels-last."""
        for port, value in view.input_ports():
            if _holds_codes(view, port):
                reads_last = value in self.turned_codes
                break
        else:
            reads_last = any(
                v in self.stored_last for p, v in view.input_ports() if _is_turned(view, p)
            )
        if "transpose" not in view.op.attributes:
            return reads_last, reads_last
        writes_last = view.y in self.wanted_last
        return reads_last or (
            writes_last and len(view.outputs) > 1 and "codes" not in view.inputs
        ), writes_last

    def _turn(self, view: UnpoolNode) -> None:
        reads_last, writes_last = self._layouts(view)
        if not (reads_last or writes_last):
            return
        build, rank = Builder(self.model, view.node), view.spatial_rank + 2
        inputs = {
            port.name: self._last_form(build, value, rank)
            if reads_last and _is_turned(view, port)
            else value
            for port, value in view.input_ports()
        }
        attributes = view.attributes | {"inner_axes": int(reads_last)}
        if reads_last != writes_last:
            attributes["transpose"] = 1
        new = build.ours(view.op_type, inputs, attributes, view.node.name)
        view.node.name = None
        for (port, old), value in zip(view.output_ports(), new.outputs, strict=True):
            if _is_turned(view, port) and (writes_last if old is view.y else reads_last):
                self._put_back(build, old, value, rank)
            elif _holds_codes(view, port):
                old.replace_all_uses_with(value)
                self.turned_codes.add(value)
            else:
                self.shapes.inherit(value, old)
                replace_value(old, value)
        self.replaced.append(view.node)

    def _shape_of_last(self, node: ir.Node, last: ir.Value) -> None:
        build, rank = Builder(self.model, node), self.shapes[node.inputs[0]].rank  # type: ignore[index]
        if rank is not None:
            order = to_channels_first(rank)[
                node.attributes.get_int("start") : node.attributes.get_int("end")
            ]
            replace_value(node.outputs[0], build.op("Gather", build.shape(last), order))
            self.replaced.append(node)

    def _add_unit_axis(self, node: Any) -> None:
        build, attributes = Builder(self.model, node), self.shapes.node(node).attributes
        attributes = {
            k: [*_UNIT_AXIS[k], *v] if k in _UNIT_AXIS else v for k, v in attributes.items()
        }
        if len(pads := attributes.get("pads", ())) == 2:
            attributes["pads"] = [0, pads[0], 0, pads[1]]
        x = build.op(
            "Transpose",
            build.unsqueeze(self._last_form(build, node.inputs[0], 3), [1]),
            perm=to_channels_first(4),
        )
        array = self.shapes.constant(node.inputs[1])
        weights = build.unsqueeze(node.inputs[1], [2]) if array is None else array[:, :, None]
        new = build.node(node.op_type, x, weights, *node.inputs[2:], **attributes)
        new.name, node.name = node.name or new.name, None
        last = build.squeeze(build.op("Transpose", new.outputs[0], perm=to_channels_last(4)), [1])
        last.dtype = self.shapes[node.inputs[0]].dtype  # type: ignore[assignment]
        self._put_back(build, node.outputs[0], last, 3)
        self.replaced.append(node)
