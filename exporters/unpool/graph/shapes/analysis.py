"""Working out types, shapes and small tensors' elements, on demand, from a model's inputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.builder import opset_of
from unpool.graph.nodes import UnpoolNode, is_ours, is_standard
from unpool.graph.shapes import by_onnx, constants, contents, rules
from unpool.graph.shapes.info import (
    UNKNOWN,
    NodeInfo,
    Shape,
    TensorInfo,
    is_small,
    is_static,
    object_array,
    shared_by,
)
from unpool.graph.shapes.symbols import Equations, Size, result_of, unknown
from unpool.io.traversal import all_nodes
from unpool.native import Role

_MAX_DEPTH = 16  # of function calls and loops within each other
_MAX_FOLLOWED_NODES = 50_000  # Calls and loops can nest to any number of nodes.
_MAX_FOLDED_NODES = 16
_FIRST_IR_WITH_OVERRIDES = 4
_CONSTANT_TYPES = {"value_int": np.int64, "value_float": np.float32}


class ShapeAnalysis:
    """What is proven about the values of a model: `analysis[value]` is a `TensorInfo`.

    Proof starts from the main graph's inputs and from constants, and follows the operators' rules.
    Shapes in `value_info`, a subgraph's declared inputs, the names of axes and a size of -1 are
    never used: files are often edited without them. A declared element type is used where no rule
    gives one, because runtimes refuse to load a model in which that is wrong.

    Results are cached. They stay true while rewrites keep what each existing value holds.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._known: dict[ir.Value, TensorInfo] = {}
        self._calls: dict[ir.Function, list[ir.Node]] = defaultdict(list)
        self._functions: dict[Any, ir.Function] = {
            graph: function
            for function in model.functions.values()
            for graph in (function.graph, *function.subgraphs())
        }
        for node in all_nodes(model) if model.functions else ():
            if (function := model.functions.get(node.op_identifier())) is not None:
                self._calls[function].append(node)
        self._stack: list[ir.Node] = []  # the calls and loops that are being followed
        self._budget = _MAX_FOLLOWED_NODES

    def __getitem__(self, value: ir.Value) -> TensorInfo:
        if (info := self._known.get(value)) is not None:
            return info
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

    def equal(self, a: Sequence[Size] | None, b: Sequence[Size] | None) -> bool:
        """Return whether two lists of sizes are equal in every run that the model completes."""
        if a is None or b is None or len(a) != len(b):
            return False
        return all(m == n or self._required.imply(m, n) for m, n in zip(a, b, strict=True))

    def has_shape(self, value: ir.Value, shape: Sequence[Size] | None) -> bool:
        """Return whether a value is proven to have this shape."""
        return self.equal(self[value].shape, shape)

    def same_shape(self, a: ir.Value, b: ir.Value) -> bool:
        """Return whether two values are proven to have one shape."""
        return self.has_shape(a, self[b].shape)

    def constant(self, value: ir.Value | None, depth: int = 0) -> np.ndarray | None:
        """Return the elements of a constant of any size, or None. Do not write to the array.

        Constants are seen through casts, reshapes, Transpose and Expand, and small ones through
        arithmetic. An initializer that a caller may override is not a constant.
        """
        if value is None:
            return None
        if (tensor := self._stored(value)) is not None:
            return constants.read(tensor)
        info, node = self[value], value.producer()
        if info.numbers is not None and info.dtype is not None and info.content is not None:
            return info.content.astype(info.dtype.numpy())
        if node is None or not is_static(info.shape) or depth > _MAX_FOLDED_NODES:
            return None
        with suppress(*rules.RULE_ERRORS):
            if is_standard(node, "ConstantOfShape"):
                fill = self.node(node).attributes.get("value", ir.tensor(np.float32(0)))
                return constants.fold(self.node(node), fill.numpy(), info)
            if is_standard(node, *constants.FOLDED):
                array = self.constant(node.inputs[0], depth + 1)
                return None if array is None else constants.fold(self.node(node), array, info)
        return None

    def node(self, node: ir.Node) -> NodeInfo:
        """Return a node's attributes, with what is proven about its inputs.

        Raises:
            LookupError: The node is in a function whose calls give it different attributes.
        """
        return self._node_info(node, [None if v is None else self[v] for v in node.inputs])

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """Keep what has been proven about `old` for `new`, which holds the same elements."""
        if old in self._known:
            self._known[new] = self._known[old]

    def forget(self, value: ir.Value) -> None:
        """Work out a value anew, after a change to it that leaves all other values as they are."""
        self._known.pop(value, None)

    def attributes(self, node: ir.Node, depth: int = 0) -> list[ir.Attr]:
        """Return a node's attributes, with each reference to a function's attribute resolved.

        Raises:
            LookupError: The function's calls disagree on one of them.
        """
        if not self._functions:
            return list(node.attributes.data.values())
        found = []
        for attribute in node.attributes.values():
            if not attribute.is_ref():
                found.append(attribute)
                continue
            function, name = self._functions[node.graph], attribute.ref_attr_name
            if depth > _MAX_DEPTH:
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

    @cached_property
    def _required(self) -> Equations:
        """The equalities without which a node of the main graph fails.

        A node in a subgraph may never run, and a runtime may drop one that leads to no output.
        """
        equations, needed = Equations(), set(self.model.graph.outputs)
        for node in reversed(self.model.graph):
            if not needed.isdisjoint(node.outputs):
                needed.update(filter(None, node.inputs))
                with suppress(*rules.RULE_ERRORS):
                    for a, b in self._requirements(node):
                        equations.add(a, b)
        return equations

    def _requirements(self, node: ir.Node) -> Iterator[tuple[Size, Size]]:
        if is_standard(node, "Concat"):
            result: Any = self[node.outputs[0]].shape
            axis = node.attributes["axis"].value % len(result)
            for value in filter(None, node.inputs):
                pairs = enumerate(zip(result, self[value].shape or (), strict=False))
                yield from (pair for i, pair in pairs if i != axis)

    @cached_property
    def _loops(self) -> dict[ir.Graph, ir.Node]:
        """The Loop node of each loop body."""
        loops = (node for node in all_nodes(self.model) if is_standard(node, "Loop"))
        return {n.attributes["body"].value: n for n in loops if "body" in n.attributes}

    def _stored(self, value: ir.Value) -> ir.TensorProtocol | None:
        """Return the tensor that the file holds for a value, unless a caller can override it."""
        node = value.producer()
        if node is None:
            overridable = self.model.ir_version >= _FIRST_IR_WITH_OVERRIDES
            return None if overridable and value.is_graph_input() else value.const_value
        if node.op_type == "Constant" and node.domain == "":
            with suppress(LookupError, ValueError):
                (attribute,) = self.attributes(node)
                if attribute.type is ir.AttributeType.TENSOR:
                    return attribute.value
                dtype = _CONSTANT_TYPES[attribute.name.rstrip("s")]
                return ir.tensor(np.array(attribute.value, dtype))
        return None

    def _node_info(self, node: ir.Node, inputs: list[TensorInfo | None]) -> NodeInfo:
        attributes = {attribute.name: attribute.value for attribute in self.attributes(node)}
        return NodeInfo(node.op_type, opset_of(self.model, node.graph), inputs, attributes)

    def _sources(self, value: ir.Value) -> list[ir.Value]:
        """Return the values that must be worked out before this one."""
        node = value.producer()
        if node is None:
            return self._arguments(value)
        sources = [v for v in node.inputs if v is not None]
        if node.op_type == "If":
            for branch in node.attributes.values():
                sources.extend(getattr(branch.value, "outputs", ()))
        return sources

    def _arguments(self, value: ir.Value) -> list[ir.Value]:
        """Return what each call passes for this value, if it is an input of a function."""
        function = self._functions.get(value.graph)
        if function is None or value not in function.inputs:
            return []
        index = function.inputs.index(value)
        passed = [n.inputs[index] for n in self._calls[function] if index < len(n.inputs)]
        return [v for v in passed if v is not None]

    def _work_out(self, value: ir.Value) -> None:
        """Record what is proven about a value. Its sources are known, unless there is a cycle."""
        if (tensor := self._stored(value)) is not None:
            shape = tuple(tensor.shape.numpy())
            small = len(shape) <= 4 and tensor.dtype in contents.TYPES and is_small(shape)
            array = constants.read(tensor) if small else None
            content = None if array is None else array.astype(object)
            self._known[value] = TensorInfo(tensor.dtype, shape, content)
        elif (node := value.producer()) is not None:
            try:
                infos = self._infer(node)
            except (UnpoolError, *rules.RULE_ERRORS):
                infos = []
            for i, output in enumerate(node.outputs):
                self._record(output, infos[i] if i < len(infos) else UNKNOWN)
        elif value.graph is self.model.graph:
            declared = value.shape if isinstance(value.type, ir.TensorType) else None
            sizes: Any = tuple(n if _is_size(n) else unknown("size") for n in declared or ())
            self._record(value, TensorInfo(None, None if declared is None else sizes), "fed")
        elif passed := self._arguments(value):
            self._record(value, shared_by([self._known.get(v, UNKNOWN) for v in passed]))
        else:
            self._record(value, UNKNOWN)
            if value.graph in self._loops:
                with suppress(*rules.RULE_ERRORS):
                    self._follow_loop(self._loops[value.graph])

    def _record(self, value: ir.Value, info: TensorInfo, origin: str = "unknown") -> None:
        dtype, shape, content = info
        # A function's annotations can be those of any one call.
        if dtype is None and value.graph not in self._functions:
            dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
        if (
            content is None
            and dtype in contents.INTEGERS
            and info.rank in (0, 1)
            and is_small(shape)
        ):
            sizes: Any = shape
            content = object_array([unknown(origin) for _ in np.ndindex(sizes)], sizes)
        self._known[value] = TensorInfo(dtype, shape, content)

    def _infer(self, node: ir.Node) -> list[TensorInfo]:
        inputs = [None if v is None else self._known.get(v, UNKNOWN) for v in node.inputs]
        if self._functions and (function := self.model.functions.get(node.op_identifier())):
            return self._follow_call(node, function, inputs)
        info = self._node_info(node, inputs)
        if node.domain != "":
            return _of_ours(UnpoolNode(node, info.attributes), info) if is_ours(node) else []
        if node.op_type == "If":
            pairs = zip(*(graph.outputs for graph in info.attributes.values()), strict=True)
            return [_either([self._known[v] for v in pair]) for pair in pairs]
        if (body := info.attributes.get("body")) is not None:
            states = zip(inputs[2:], body.inputs[2:], strict=True) if node.op_type == "Loop" else ()
            carried = [_kept(first or UNKNOWN, self[each], set()) for first, each in states]
            results = body.outputs[-len(node.outputs) :]
            return [*carried, *(TensorInfo(v.dtype) for v in results[len(carried) :])]
        infos = self._of_standard(node, info)
        if node.op_type == "Split" and infos and info.input().content is not None:
            with suppress(*rules.RULE_ERRORS):
                return contents.split(info, infos)
        if infos and node.op_type in contents.RULES:
            first = infos[0]
            if first.dtype in contents.TYPES and is_small(first.shape):
                with suppress(*rules.RULE_ERRORS):
                    infos[0] = first._replace(content=contents.RULES[node.op_type](info, first))
        return infos

    def _of_standard(self, node: ir.Node, info: NodeInfo) -> list[TensorInfo]:
        count = len(node.outputs)
        if (rule := rules.RULES.get(node.op_type)) and (count == 1 or node.op_type == "MaxPool"):
            dtype = rules.output_dtype(info)
            try:
                shape = rule(info)
                return [TensorInfo(dtype, shape), TensorInfo(ir.DataType.INT64, shape)][:count]
            except rules.RULE_ERRORS:
                return by_onnx.infer(info, self.attributes(node), count) or [TensorInfo(dtype)]
        return by_onnx.infer(info, self.attributes(node), count)

    def _may_follow(self, graph: ir.Graph | ir.Function) -> bool:
        self._budget -= len(graph)
        return self._budget >= 0 and len(self._stack) < _MAX_DEPTH

    def _follow_call(
        self, node: ir.Node, function: ir.Function, inputs: list[TensorInfo | None]
    ) -> list[TensorInfo]:
        """Return the results of one call of a function."""
        if not self._may_follow(function):
            return []
        outer = self._known
        self._known = dict.fromkeys(function.inputs, UNKNOWN)
        self._known.update((v, f) for v, f in zip(function.inputs, inputs, strict=False) if f)
        self._stack.append(node)
        try:
            return [self[output] for output in function.outputs]
        finally:
            self._known = outer
            self._stack.pop()

    def _follow_loop(self, loop: Any) -> None:
        """Record what holds for a body's inputs in every iteration.

        Each carried value is first assumed to keep its initial shape. Whatever the body then
        changes is given up, until the assumptions reproduce themselves.
        """
        body: ir.Graph = loop.attributes["body"].value
        assumed = [self[v]._replace(content=None) for v in loop.inputs[2:]]
        varying: set[Size] = set()
        inner = [v for node in body.all_nodes() for v in node.outputs]
        inner += [v for graph in body.subgraphs() for v in graph.inputs]
        inner = [v for v in inner if v not in self._known]  # those do not depend on the inputs
        while True:
            if not self._may_follow(body):
                assumed = [TensorInfo(info.dtype) for info in assumed]
            for value in inner:
                self._known.pop(value, None)
            for value, info in zip(body.inputs, [UNKNOWN, UNKNOWN, *assumed], strict=True):
                self._record(value, info)
            if all(info.shape is None for info in assumed):
                return
            self._stack.append(loop)
            try:
                results = [self[v] for v in body.outputs[1 : 1 + len(assumed)]]
            finally:
                self._stack.pop()
            kept = [_kept(a, b, varying) for a, b in zip(assumed, results, strict=True)]
            if kept == assumed:
                return
            assumed = kept


def _is_size(declared: int | ir.SymbolicDim) -> bool:
    return isinstance(declared, int) and declared >= 0


def _kept(before: TensorInfo, after: TensorInfo, varying: set[Size]) -> TensorInfo:
    """Return what an iteration keeps of a carried value. Other sizes are added to `varying`."""
    if before.shape is None or after.shape is None or before.rank != after.rank:
        return TensorInfo(before.dtype)
    sizes = []
    for size, later in zip(before.shape, after.shape, strict=True):
        if size != later and size not in varying:
            varying.add(size := unknown())
        sizes.append(size)
    return TensorInfo(before.dtype, tuple(sizes))


def _either(branches: list[TensorInfo]) -> TensorInfo:
    """Each If chooses for itself, so sizes that differ by branch equal nothing else."""
    info = shared_by(branches)
    if info.shape is None:
        return info
    pairs = zip(info.shape, branches[0].shape or (), strict=True)
    return info._replace(shape=tuple(n if n == first else unknown() for n, first in pairs))


def _of_ours(view: UnpoolNode, node: NodeInfo) -> list[TensorInfo]:
    def size_of(i: int, axis: int) -> Size:
        source = node.input(i)
        sizes = source.elements if view.op.inputs[i].role is Role.SIZE else source.shape
        return sizes[axis] if sizes else unknown()

    def shape_of(output: int, rank: int) -> Shape:
        partial = view.partial_axes(rank)
        return tuple(
            result_of("at least 1", n) if axis in partial and not isinstance(n, int) else n
            for axis, n in enumerate(view.output_shape(output, rank, size_of))
        )

    x = node.input()
    return [
        TensorInfo(view.output_dtype(i, x.dtype), shape_of(i, x.rank) if x.rank else None)
        for i in range(len(view.node.outputs))
    ]
