"""Putting new nodes into a graph, and taking out what they make dead."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool import native
from unpool.graph.nodes import Inputs, is_ours, make_node
from unpool.io.traversal import all_graphs, with_subgraphs

_NAME = re.compile(r"unpool_(\d{1,18})_")
_NEEDS = (
    "This model holds ai.unpool operators, so it needs the unpool package. Open it with "
    "unpool.session(path), or make a TensorRT engine with `unpool build`."
)
END = np.iinfo(np.int64).max


def opset_of(model: ir.Model, graph: ir.Graph | None) -> int:
    """Return the standard opset in force in a graph."""
    return (graph is not None and graph.opset_imports.get("")) or model.opset_imports.get("", 0)


def _numbers(model: ir.Model) -> Iterator[int]:
    """Return a counter that starts past every number in the model's `unpool_N_...` names."""
    if "unpool.numbers" not in model.meta:
        names = []
        for graph in all_graphs(model):
            names += [value.name for value in (*graph.inputs, *graph.initializers.values())]
            for node in graph:
                names += [node.name, *(value.name for value in node.outputs)]
        used = (int(match[1]) for name in names if (match := _NAME.match(name or "")))
        model.meta["unpool.numbers"] = itertools.count(max(used, default=-1) + 1)
    return model.meta["unpool.numbers"]


class Builder:
    """Adds nodes just before the node `before`, which must stay in its graph meanwhile.

    An operand that is not an `ir.Value` becomes a constant; Python integers become int64. Methods
    named after an operator write it in the form that the model's opset needs.
    """

    def __init__(self, model: ir.Model, before: ir.Node) -> None:
        assert before.graph is not None
        self.model, self.before, self.graph = model, before, before.graph
        self.opset = opset_of(model, self.graph)
        self.emitted: list[ir.Node] = []

    def name(self, hint: str) -> str:
        """Return a name that nothing in the model has."""
        return f"unpool_{next(_numbers(self.model))}_{hint}"

    def insert(self, node: ir.Node) -> ir.Node:
        """Add a node that is in no graph, naming whatever has no name."""
        name = self.name(node.op_type)
        node.name = node.name or name
        for i, output in enumerate(node.outputs):
            output.name = output.name or f"{name}_{i}"
        self.graph.insert_before(self.before, node)
        self.emitted.append(node)
        return node

    def ours(
        self,
        op: str,
        inputs: Inputs,
        attributes: native.Attributes,
        name: str | None = None,
    ) -> ir.Node:
        """Add the result of `make_node`. Call `import_domain` once the model is complete."""
        return self.insert(make_node(op, inputs, attributes, name))

    def node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> ir.Node:
        """Add a standard node. None stands for an absent input."""
        values = [v if v is None or isinstance(v, ir.Value) else self.constant(v) for v in inputs]
        return self.insert(ir.node(op_type, values, attributes, num_outputs=outputs))

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a standard node that has one output, and return that output."""
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        array = np.asarray(data, dtype.numpy() if dtype else None)
        if dtype is None and array.size == 0 and not isinstance(data, np.ndarray):
            array = array.astype(np.int64)
        tensor = ir.Tensor(array)
        value = self.insert(ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)])).outputs[
            0
        ]
        value.dtype, value.shape, value.const_value = tensor.dtype, ir.Shape(array.shape), tensor
        return value

    def squeeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._along("Squeeze", 13, x, axes)

    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._along("Unsqueeze", 13, x, axes)

    def reduce(
        self, op_type: str, x: ir.Value, axes: Sequence[int], keepdims: bool = False
    ) -> ir.Value:
        since = 13 if op_type == "ReduceSum" else 18
        return self._along(op_type, since, x, axes, keepdims=int(keepdims))

    def slice(self, x: ir.Value, start: int, end: int | None = None, axis: int = 0) -> ir.Value:
        starts, ends = [start], [END if end is None else end]
        if self.opset < 10:
            return self.op("Slice", x, starts=starts, ends=ends, axes=[axis])
        return self.op("Slice", x, starts, ends, [axis])

    def shape(self, x: ir.Value, start: int = 0, end: int | None = None) -> ir.Value:
        """Return `x.shape[start:end]`."""
        whole = self.op("Shape", x)
        return whole if (start, end) == (0, None) else self.slice(whole, start, end)

    def _along(
        self, op_type: str, input_since: int, x: ir.Value, axes: Sequence[int], **attributes: Any
    ) -> ir.Value:
        if self.opset >= input_since:
            return self.op(op_type, x, list(axes), **attributes)
        return self.op(op_type, x, axes=list(axes), **attributes)


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Give `new`, a fresh node's output, the readers, name and annotations of `old`."""
    if old.name:
        old.name, new.name = new.name, old.name
    if old.is_graph_output() and old.graph is not None:
        new.type, new.shape = old.type or new.type, old.shape
        for i, output in enumerate(old.graph.outputs):
            if output is old:
                old.graph.outputs[i] = new
    elif new.shape is None:
        new.shape = old.shape
    elif old.shape is not None and len(old.shape) == len(new.shape):
        unnamed = ir.SymbolicDim(None)
        new.shape = ir.Shape(
            [o if n == unnamed else n for o, n in zip(old.shape, new.shape, strict=True)]
        )
    new.type = new.type or old.type
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    for node, index in old.uses():
        node.replace_input_with(index, new)


def is_used(value: ir.Value) -> bool:
    """Return whether a node reads the value, or it is an output of its graph."""
    return bool(value.uses()) or value.is_graph_output()


def remove_dead(nodes: Iterable[ir.Node]) -> None:
    """Remove those of `nodes` that nothing reads, then whatever only they read."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.graph is None or any(map(is_used, node.outputs)):
            continue
        read = list(node.inputs)
        for attribute in node.attributes.data.values():
            if attribute.type is ir.AttributeType.GRAPH and not attribute.is_ref():
                for inner in ir.traversal.RecursiveGraphIterator(attribute.as_graph()):
                    for i, value in enumerate(inner.inputs):
                        read.append(value)
                        inner.replace_input_with(i, None)
        node.graph.remove(node, safe=True)
        for value in read:
            if value is None:
                continue
            if (producer := value.producer()) is not None:
                pending.append(producer)
            elif value.is_initializer() and not value.is_graph_input() and not is_used(value):
                assert value.graph is not None and value.name is not None
                del value.graph.initializers[value.name]


def import_domain(model: ir.Model) -> None:
    """Make the model and each local function import `ai.unpool` if, and only if, they use it.

    The model's doc string, which viewers show, says likewise what is needed to run it.
    """
    needed = False
    for owner in (*(function.graph for function in model.functions.values()), model.graph):
        used = any(is_ours(node) for graph in with_subgraphs(owner) for node in graph)
        needed |= used
        if used or (needed and owner is model.graph):
            owner.opset_imports[native.DOMAIN] = native.OPSET
        else:
            owner.opset_imports.pop(native.DOMAIN, None)
    own_text = (model.doc_string or "").replace(f"\n\n{_NEEDS}", "").replace(_NEEDS, "")
    if needed or own_text != (model.doc_string or ""):
        model.doc_string = "\n\n".join(filter(None, [own_text, _NEEDS * needed])) or None
