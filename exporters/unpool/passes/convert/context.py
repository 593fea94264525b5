"""What the conversion passes share: ways to look at the graph, and one way to change it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir

from unpool import native
from unpool.errors import UnpoolError
from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import is_standard, make_node
from unpool.graph.shapes import NodeInfo, Shape, ShapeAnalysis
from unpool.graph.shapes.constants import RESHAPES
from unpool.graph.shapes.rules import input_shape
from unpool.passes.convert.provenance import PYTORCH

_MAX_CHAIN = 24
_CALLS_DISAGREE = "the calls of its function do not agree on '{}'"


class Declined(UnpoolError):
    """A node stays as it is. The message is the reason that the report gives."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def inputs_of(node: ir.Node) -> Sequence[ir.Value]:
    """Return a node's inputs. `schemas.check` has made sure that the required ones are present."""
    return cast(Sequence[ir.Value], node.inputs)


def producer_of(value: ir.Value) -> ir.Node:
    """Return the node that gives a value which is known to be a node's output."""
    node = value.producer()
    assert node is not None
    return node


class Settings(NamedTuple):
    """The options of one conversion; `convert_model` describes them."""

    framework: str | None
    families: frozenset[str]
    keep_results: bool
    portable: bool


class Context:
    """A model under conversion, and the edits of the replacement that is being attempted."""

    def __init__(self, model: ir.Model, shapes: ShapeAnalysis, settings: Settings) -> None:
        self.model, self.shapes, self.settings = model, shapes, settings
        self.pytorch = settings.framework == PYTORCH
        self.maybe_dead: list[ir.Node] = []
        self.also_replaced: list[tuple[str, ir.Node]] = []  # an old node's name, and the new node
        self._builders: list[Builder] = []
        self._changes: list[str] = []
        self._inspected: dict[tuple[ir.Value, Any], Any] = {}

    def attributes(self, node: ir.Node) -> dict[str, Any]:
        try:
            return {attribute.name: attribute.value for attribute in self.shapes.attributes(node)}
        except LookupError as error:
            raise Declined(_CALLS_DISAGREE.format(error)) from error

    def node(self, node: ir.Node) -> NodeInfo:
        try:
            return self.shapes.node(node)
        except LookupError as error:
            raise Declined(_CALLS_DISAGREE.format(error)) from error

    def shape(self, value: ir.Value) -> Shape:
        shape = self.shapes[value].shape
        if shape is None:
            raise Declined(f"the rank of '{value.name}' cannot be worked out")
        return shape

    def input_shape(self, node: ir.Node) -> Shape:
        """Return the shape of the first input of a node that also takes types which we do not."""
        x = inputs_of(node)[0]
        require(self.shapes[x].dtype is not None, f"the type of '{x.name}' cannot be worked out")
        shape = input_shape(self.node(node)) or self.shape(x)
        require(shape, "its input is a scalar")
        return shape

    def inspect(self, value: ir.Value, function: Callable[[np.ndarray], Any]) -> Any:
        """Return `function` of a constant, else None. Many patterns can share a large one."""
        if (value, function) not in self._inspected:
            array = self.shapes.constant(value)
            self._inspected[value, function] = None if array is None else function(array)
        return self._inspected[value, function]

    def only_reshapes(self, node: ir.Node | None) -> bool:
        """Return whether a node passes on the elements of its first input, in their order."""
        if node is None or node.domain != "" or not node.inputs or node.inputs[0] is None:
            return False
        if node.op_type in RESHAPES or (node.op_type == "Concat" and len(inputs_of(node)) == 1):
            return True
        if node.op_type not in ("Cast", "CastLike", "Expand", "Transpose"):
            return False
        before, after = self.shapes[inputs_of(node)[0]], self.shapes[node.outputs[0]]
        if node.op_type == "Transpose":
            return before.shape is not None and len(before.shape) == 1
        if node.op_type == "Expand":
            return self.shapes.equal(before.shape, after.shape)
        return before.dtype is not None and before.dtype == after.dtype

    def views_before(self, value: ir.Value) -> list[ir.Value]:
        """Return `value`, and then each earlier value of which it is only a reshaping."""
        chain = [value]
        while len(chain) < _MAX_CHAIN and self.only_reshapes(chain[-1].producer()):
            chain.append(inputs_of(producer_of(chain[-1]))[0])
        return chain

    def views_after(self, value: ir.Value) -> list[ir.Value]:
        """Return `value`, and then each reshaping that is the only reader of the one before."""
        chain = [value]
        while len(chain) < _MAX_CHAIN and not chain[-1].is_graph_output():
            match chain[-1].uses():
                case [(node, 0)] if node.graph is value.graph and self.only_reshapes(node):
                    chain.append(node.outputs[0])
                case _:
                    break
        return chain

    def operands(self, value: ir.Value, *op_types: str) -> Sequence[ir.Value]:
        """Return the inputs of the node that gives `value`, if that is one of `op_types`."""
        node = value.producer()
        return inputs_of(node) if is_standard(node, *op_types) and all(node.inputs) else ()

    def change_result(self, reason: str) -> None:
        """Declare that the replacement repairs what the exporter wrote, so results will differ."""
        require(not self.settings.keep_results, reason)
        self._changes.append(f"{reason}; the new node follows {self.settings.framework or PYTORCH}")

    def narrow_inputs(self, reason: str) -> None:
        """Declare that the replacement raises an error for some input that the original takes."""
        require(not self.settings.keep_results, reason)

    def builder(self, before: ir.Node) -> Builder:
        self._builders.append(Builder(self.model, before))
        return self._builders[-1]

    def emit(
        self,
        builder: Builder,
        op: str,
        inputs: Sequence[ir.Value],
        attributes: native.Attributes,
        like: ir.Node,
    ) -> ir.Node:
        """Add an `ai.unpool` node with the name of `like`, if the kernels accept it."""
        node = make_node(op, inputs, attributes, like.name, lambda value: self.shapes[value][:2])
        node.doc_string = like.doc_string
        node.metadata_props.update(like.metadata_props)
        return builder.insert(node)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        if not self._changes:
            self.shapes.inherit(new, old)
        replace_value(old, new)
        if (producer := old.producer()) is not None:
            self.maybe_dead.append(producer)

    def commit(self) -> list[str]:
        """End an attempt: remove what it left dead, and return how it changed the result."""
        remove_dead(self.maybe_dead)
        changes = self._changes
        self.maybe_dead, self._builders, self._changes = [], [], []
        return changes

    def undo(self) -> None:
        """End an attempt that was declined, by taking out what it added."""
        for builder in reversed(self._builders):
            builder.graph.remove(builder.emitted, safe=True)
        self.commit()


def spatial_axes(changed: Sequence[bool]) -> tuple[range, dict[str, Any]]:
    """Return up to three adjacent axes that include the changed ones, and their attributes."""
    rank = len(changed)
    first = changed.index(True) if any(changed) else rank - 1
    inner_axes = int(rank > 2 and not changed[-1] and first < max(2, rank - 3))
    end = rank - inner_axes
    start = min(first, max(end - 3, min(2 - inner_axes, end - 1)))
    require(0 < end - start <= 3, "it changes more than three axes, or axes that lie far apart")
    layout = {"inner_axes": 1} if inner_axes else {}
    return range(start, end), {"spatial_rank": end - start, **layout}
