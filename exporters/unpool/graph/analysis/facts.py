"""Facts about a model's values, worked out on demand from its inputs.

A file's own annotations are often stale or guessed, so they count only where inference fails.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.analysis import contents, shapes
from unpool.graph.analysis.fact import Call, Fact, common, is_small, objects
from unpool.graph.analysis.symbols import Size, Symbol, unknown
from unpool.graph.builder import opset_of
from unpool.graph.nodes import attributes_of, is_ours, is_standard
from unpool.io.traversal import all_graphs

_MAX_CALL_DEPTH = 16
_MAX_CALLED_NODES = 50_000  # calls can nest to any number of nodes; later ones are not followed
_FIRST_IR_WITH_OVERRIDES = 4


class Facts:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._known: dict[ir.Value, Fact] = {}
        self._names: dict[Size, int | str] = {}
        self._calls: dict[ir.Function, list[ir.Node]] = defaultdict(list)
        self._owners: dict[Any, ir.Function] = {
            graph: function
            for function in model.functions.values()
            for graph in (function.graph, *function.subgraphs())
        }
        for graph in all_graphs(model) if model.functions else ():
            for node in graph:
                if (function := model.functions.get(node.op_identifier())) is not None:
                    self._calls[function].append(node)
        self._static = all(v.shape is not None and v.shape.is_static() for v in model.graph.inputs)
        self._stack: list[ir.Node] = []  # the calls being followed
        self._budget = _MAX_CALLED_NODES

    def __getitem__(self, value: ir.Value) -> Fact:
        pending, entered = [value], set()
        while pending:
            current = pending[-1]
            if current in self._known:
                pending.pop()
            elif current not in entered:
                entered.add(current)
                pending += [v for v in self._sources(current) if v not in entered]
            else:
                self._work_out(current)
        return self._known[value]

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """Keep what has been shown about `old`, which `new` replaces."""
        if old in self._known:
            self._known[new] = self._known[old]

    def agree(self, a: Sequence[Size] | None, b: Sequence[Size] | None) -> bool:
        """Whether sizes are shown to be equal, or at least the file calls them so."""
        if a is None or b is None or len(a) != len(b):
            return False
        return all(
            self._names.get(m, m) == self._names.get(n, n) for m, n in zip(a, b, strict=True)
        )

    def call(self, node: ir.Node) -> Call:
        """Raises LookupError if callers of the node's function give it different attributes."""
        return self._call(node, [None if v is None else self[v] for v in node.inputs])

    def stored(self, value: ir.Value) -> ir.TensorProtocol | None:
        """The tensor that the file holds for a value, unless a caller can override it."""
        node = value.producer()
        if node is None:
            overridable = self.model.ir_version >= _FIRST_IR_WITH_OVERRIDES
            return None if overridable and value.is_graph_input() else value.const_value
        if is_standard(node, "Constant"):
            with suppress(LookupError, ValueError):
                (attribute,) = self.attributes(node)
                if attribute.type is ir.AttributeType.TENSOR:
                    return attribute.value
                dtype = {"value_int": np.int64, "value_float": np.float32}[
                    attribute.name.rstrip("s")
                ]
                return ir.tensor(np.array(attribute.value, dtype))
        return None

    def array(self, value: ir.Value) -> np.ndarray | None:
        """The elements of a constant of any size."""
        fact, tensor = self[value], self.stored(value)
        if tensor is not None:
            return _read(tensor)
        if fact.numbers is None or fact.dtype is None or fact.content is None:
            return None
        return fact.content.astype(fact.dtype.numpy())

    def attributes(self, node: ir.Node, depth: int = 0) -> list[ir.Attr]:
        """With each reference to a function's attribute resolved."""
        found = []
        for attribute in node.attributes.values():
            if not attribute.is_ref():
                found.append(attribute)
                continue
            function, name = self._owners[node.graph], attribute.ref_attr_name
            if depth > _MAX_CALL_DEPTH:
                raise LookupError(name)
            following = [n for n in self._stack if n.op_identifier() == function.identifier()]
            default = function.attributes.get(name or "")
            values = []
            for caller in following or self._calls[function]:
                given = next(
                    (a for a in self.attributes(caller, depth + 1) if a.name == name), default
                )
                values.append(None if given is None else given.value)
            if not values or any(value != values[0] for value in values):
                raise LookupError(name)
            if values[0] is not None:
                found.append(ir.Attr(attribute.name, attribute.type, values[0]))
        return found

    def _call(self, node: ir.Node, inputs: list[Fact | None]) -> Call:
        attributes = {attribute.name: attribute.value for attribute in self.attributes(node)}
        if is_ours(node):
            attributes = {name: attributes[name] for name in attributes_of(node)}
        return Call(node.op_type, opset_of(self.model, node.graph), inputs, attributes)

    def _sources(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None:
            return self._arguments(value)
        branches = [a.value for a in node.attributes.values()] if is_standard(node, "If") else []
        results = [output for graph in branches if graph is not None for output in graph.outputs]
        return [v for v in (*node.inputs, *results) if v is not None]

    def _arguments(self, value: ir.Value) -> list[ir.Value]:
        """What each call passes for this value, if it is an input of a function."""
        function = self._owners.get(value.graph)
        if function is None or value not in function.inputs:
            return []
        index = function.inputs.index(value)
        passed = [n.inputs[index] for n in self._calls[function] if index < len(n.inputs)]
        return [v for v in passed if v is not None]

    def _work_out(self, value: ir.Value) -> None:
        """Its sources are known by now, unless the graph has a cycle."""
        if (tensor := self.stored(value)) is not None:
            small = tensor.dtype in contents.TYPES and is_small(tensor.shape.numpy())
            array = _read(tensor) if small else None
            content = None if array is None else objects(array.ravel().tolist(), array.shape)
            self._known[value] = Fact(tensor.dtype, tuple(tensor.shape.numpy()), content)
        elif (node := value.producer()) is not None:
            facts: list[Fact] = []
            with suppress(UnpoolError, *shapes.RULE_ERRORS):
                facts = self._infer(node)
            for i, output in enumerate(node.outputs):
                self._learn(output, facts[i] if i < len(facts) else Fact())
        else:
            passed = [self._known.get(v, Fact()) for v in self._arguments(value)]
            self._learn(value, common(passed) if passed else Fact())

    def _infer(self, node: ir.Node) -> list[Fact]:
        inputs = [None if v is None else self._known.get(v, Fact()) for v in node.inputs]
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            return self._follow(node, function, inputs)
        call = self._call(node, inputs)
        if is_ours(node):
            return shapes.of_ours(call)
        if node.domain != "":
            return []
        if node.op_type == "If":
            pairs = zip(*(graph.outputs for graph in call.attributes.values()), strict=True)
            return [_one_of([self._known[v] for v in pair]) for pair in pairs]
        if (body := call.attributes.get("body")) is not None:
            return [Fact(v.dtype) for v in body.outputs[-len(node.outputs) :]]
        facts = shapes.by_onnx(call, self.attributes(node), len(node.outputs))
        with suppress(*shapes.RULE_ERRORS):
            if (shape := shapes.RULES[node.op_type](call)) is not None:
                facts = [Fact(fact.dtype, shape) for fact in facts]
        if facts[0].dtype in contents.TYPES and is_small(facts[0].shape):
            with suppress(*shapes.RULE_ERRORS):
                facts[0] = facts[0]._replace(content=contents.RULES[node.op_type](call, facts[0]))
        return facts

    def _follow(self, node: ir.Node, function: ir.Function, inputs: list[Any]) -> list[Fact]:
        """The results of one call of a function."""
        self._budget -= len(function)
        if self._budget < 0 or len(self._stack) >= _MAX_CALL_DEPTH:
            return []
        outer = self._known
        self._known = {v: Fact() for v in function.inputs}
        self._known.update((v, f) for v, f in zip(function.inputs, inputs, strict=False) if f)
        self._stack.append(node)
        try:
            return [self[output] for output in function.outputs]
        finally:
            self._known = outer
            self._stack.pop()

    def _learn(self, value: ir.Value, fact: Fact) -> None:
        dtype, shape, content = fact
        # A function's annotations can be those of any one call.
        if value.graph not in self._owners:
            dtype = dtype or (value.dtype if isinstance(value.type, ir.TensorType) else None)
            if value.shape is not None and (shape is None or len(shape) == len(value.shape)):
                shape = self._annotated(value, shape or [unknown() for _ in value.shape])
        if content is None and dtype is ir.DataType.INT64 and is_small(shape):
            sizes: Any = shape
            content = objects([unknown() for _ in np.ndindex(sizes)], sizes)
        self._known[value] = Fact(dtype, shape, content)

    def _annotated(self, value: ir.Value, inferred: Sequence[Size]) -> tuple[Size, ...]:
        """Note what the file calls each size, and take its number where that can be believed."""
        assert value.shape is not None
        claims = [n if isinstance(n, int) else n.value for n in value.shape]
        believed = self._static or value.is_graph_input()
        sizes = list(inferred)
        for axis, claim in enumerate(claims):
            if not isinstance(sizes[axis], Symbol) or claim is None:
                continue
            if isinstance(claim, int) and claim >= 0 and believed:
                if not is_standard(value.producer(), "Resize", "Upsample"):
                    sizes[axis] = claim
            elif _is_name(claim) and claims.count(claim) == 1:
                self._names.setdefault(sizes[axis], claim)
        return tuple(sizes)


def _is_name(claim: int | str) -> bool:
    """Whether a dimension is more than a placeholder, such as -1, '?' or 'unk__7'."""
    text = str(claim)
    return any(map(str.isalnum, text)) and not text.startswith(("unk", "None", "-1"))


def _one_of(branches: list[Fact]) -> Fact:
    """Each If chooses for itself, so sizes that differ by branch equal nothing else."""
    fact = common(branches)
    if fact.shape is None:
        return fact
    pairs = zip(fact.shape, branches[0].shape or (), strict=True)
    return fact._replace(shape=tuple(n if n == first else unknown() for n, first in pairs))


def _read(tensor: ir.TensorProtocol) -> np.ndarray | None:
    try:
        return tensor.numpy()
    except (ValueError, TypeError):  # its data does not fit its shape, or is in a linked file
        return None
