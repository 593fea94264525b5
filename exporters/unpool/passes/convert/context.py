"""What the rewrites share: facts about the model, and the one way in which they change it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool import native
from unpool.errors import UnpoolError
from unpool.graph.builder import Builder, replace_value
from unpool.graph.nodes import is_standard, make_node
from unpool.graph.shapes import NodeInfo, Shape, ShapeAnalysis, TensorInfo, annotation
from unpool.graph.shapes.constants import RESHAPES
from unpool.passes.convert.provenance import from_pytorch

_MAX_CHAIN = 24


class Declined(UnpoolError):
    """Why a node stays as it is."""


class Rewrite(NamedTuple):
    """`apply` gives the node that it put in, or None if this is no pattern of the family."""

    family: str
    op_types: tuple[str, ...]
    apply: Callable[["Context", ir.Node], ir.Node | None]


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Declined(reason)


class Context:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.facts, self.pytorch = model, ShapeAnalysis(model), from_pytorch(model)
        self.replaced: list[ir.Node] = []  # nodes that the rewrite in hand may have left dead
        self.stale = False  # whether a replacement has contradicted an annotation
        self._builders: list[Builder] = []
        self._checked: dict[tuple[ir.Value, Any], Any] = {}

    def begin(self) -> None:
        self.replaced, self._builders = [], []

    def undo(self) -> None:
        """Take out what a rewrite emitted before it declined."""
        for builder in reversed(self._builders):
            builder.graph.remove(builder.emitted, safe=True)

    def attributes(self, node: Any) -> dict[str, Any]:
        try:
            return {attribute.name: attribute.value for attribute in self.facts.attributes(node)}
        except LookupError as error:
            raise Declined(f"the calls of its function do not agree on '{error}'") from error

    def call(self, node: ir.Node) -> NodeInfo:
        self.attributes(node)
        return self.facts.node(node)

    def typed_shape(self, value: ir.Value) -> Shape:
        """The shape of an input of an operator that takes types which the kernels do not."""
        require(self.facts[value].dtype is not None, f"the type of '{value.name}' is unknown")
        require(self.shape(value), "its input is a scalar")
        return self.shape(value)

    def shape(self, value: ir.Value) -> Shape:
        shape = self.facts[value].shape
        if shape is None:
            raise Declined(f"the rank of '{value.name}' is unknown")
        return shape

    def inspect(self, value: ir.Value, function: Callable[[np.ndarray], Any]) -> Any:
        """`function` of a constant, else None. Many patterns can share one large constant."""
        if (value, function) not in self._checked:
            array = self.facts.constant(value)
            self._checked[value, function] = None if array is None else function(array)
        return self._checked[value, function]

    def only_reshapes(self, node: ir.Node | None) -> bool:
        """Whether a node passes on the elements of its first input, in their order."""
        if node is None or node.domain != "" or not node.inputs or node.inputs[0] is None:
            return False
        if node.op_type in RESHAPES or (node.op_type == "Concat" and len(node.inputs) == 1):
            return True
        if node.op_type not in ("Cast", "CastLike", "Expand", "Transpose"):
            return False
        before, after = self.facts[node.inputs[0]], self.facts[node.outputs[0]]
        if node.op_type == "Transpose":
            return before.shape is not None and len(before.shape) == 1
        if node.op_type == "Expand":
            return self.facts.equal(before.shape, after.shape)
        return before.dtype is not None and before.dtype == after.dtype

    def views_before(self, value: Any) -> list[ir.Value]:
        """`value`, and then each value that it is a mere reshaping of."""
        chain = [value]
        while len(chain) < _MAX_CHAIN and self.only_reshapes(node := chain[-1].producer()):
            chain.append(node.inputs[0])
        return chain

    def views_after(self, value: ir.Value) -> list[ir.Value]:
        """`value`, and then each reshaping that is the only reader of the one before."""
        chain = [value]
        while len(chain) < _MAX_CHAIN and not chain[-1].is_graph_output():
            match chain[-1].uses():
                case [(node, 0)] if node.graph is value.graph and self.only_reshapes(node):
                    chain.append(node.outputs[0])
                case _:
                    break
        return chain

    def operands(self, value: ir.Value, *op_types: str) -> Sequence[Any]:
        """The inputs of the node that gives `value`, if that is one of `op_types`."""
        node = value.producer()
        return node.inputs if node and is_standard(node, *op_types) and all(node.inputs) else ()

    def builder(self, before: Any) -> Builder:
        self._builders.append(Builder(self.model, before))
        return self._builders[-1]

    def ours(
        self,
        builder: Builder,
        op: str,
        inputs: Sequence[ir.Value],
        attributes: native.Attributes,
        like: ir.Node,
    ) -> ir.Node:
        """Emit an `ai.unpool` node in the name of `like`, if the kernels accept it."""
        facts = [self.facts[value] for value in inputs]
        dtype = facts[0].dtype
        if dtype is not None and dtype not in native.table()[op].dtypes:
            raise Declined(f"{op} does not take {dtype.name.lower()}")
        node = make_node(op, [_described(fact) for fact in facts], attributes, like.name)
        for i, value in enumerate(inputs):
            node.replace_input_with(i, value)
        node.doc_string = like.doc_string
        node.metadata_props.update(like.metadata_props)
        return builder.insert(node)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        self.facts.inherit(new, old)
        self.stale |= contradicts(old.shape, self.facts[new].shape)
        replace_value(old, new)
        if (producer := old.producer()) is not None:
            self.replaced.append(producer)


def _described(fact: TensorInfo) -> ir.Value:
    return ir.Value(type=fact.dtype and ir.TensorType(fact.dtype), shape=annotation(fact.shape))  # type: ignore[arg-type]


def contradicts(annotated: ir.Shape | None, shown: Shape | None) -> bool:
    pairs = zip(annotated or (), shown or (), strict=False)
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


def spatial_axes(changed: Sequence[bool]) -> tuple[range, dict[str, Any]]:
    """Up to three adjacent axes that take in all the changed ones, and the attributes for them."""
    rank = len(changed)
    first = changed.index(True) if any(changed) else rank - 1
    inner_axes = int(rank > 2 and not changed[-1] and first < max(2, rank - 3))
    end = rank - inner_axes
    start = min(first, max(end - 3, min(2 - inner_axes, end - 1)))
    require(0 < end - start <= 3, "it changes more than three axes, or axes that lie far apart")
    layout = {"inner_axes": 1} if inner_axes else {}
    return range(start, end), {"spatial_rank": end - start, **layout}
