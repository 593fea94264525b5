"""Removing the declared shapes that cannot be confirmed.

    before:  input x[1, 3, h, w]    a = Relu(x), declared [1, 3, 8, 8]
    after:   input x[1, 3, h, w]    a = Relu(x), declared [1, 3, ?, ?]

Runtimes believe declared shapes. ONNX Runtime replaces a `Shape` node by the declared numbers, and
shares a buffer between tensors whose axes have the same names. A stale declaration that was
harmless in the original file would make the size arithmetic that we add give wrong results.
"""

from collections import Counter

import onnx_ir as ir

from unpool.graph.builder import Builder, opset_of
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import ShapeAnalysis, Size
from unpool.io.traversal import all_graphs
from unpool.passes.base import Pass

_FIRST_RESHAPE_BY_INPUT = 5


class DropUnprovenShapes(Pass):
    """Leave only declared shapes that are proven. Run it on any model that we change.

    The model's interface stays as declared, where that can mislead no node: the inputs, except that
    a size of -1 becomes an unnamed axis, and the outputs that no node reads.
    """

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        changes = 0
        named: dict[str, Size] = {}  # the size that each name stands for
        for graph in all_graphs(model):
            is_main = graph is model.graph
            for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
                if value.shape is None or not isinstance(value.type, ir.TensorType):
                    continue
                if (shape := _confirmed(value, shapes, named, is_main)) != value.shape:
                    value.shape = shape
                    changes += 1
        return changes + SeparateAxisNames().rewrite(model, shapes)


class SeparateAxisNames(Pass):
    """Keep an axis name that several inputs share from spreading through the graph.

        before:  inputs x[n, height], z[n, height]    b = Relu(z), inferred as [n, height]
        after:   inputs x[n, height], z[n, height]    b = Relu(z), declared [b_0, b_1]

    Files often use one name for axes that differ, and ONNX Runtime would fail on trying to share
    their buffers. `DropUnprovenShapes` includes this pass. Run it again after adding nodes.

    The runtime also makes copies of inputs, to cast or reorder them, and gives those the input's
    names. An input whose copy could be taken for another tensor is read through a `Reshape` that
    changes nothing. Renaming its axes instead would break a caller who sets their sizes by name.
    """

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        owners: dict[str, Size] = {}  # the first axis that has each name
        shared: set[str] = set()
        readers: set[ir.Node] = set()
        for value in model.graph.inputs:
            for name, size in zip(_names(value), shapes[value].shape or (), strict=False):
                if name and owners.setdefault(name, size) != size:
                    shared.add(name)
                    readers.update(value.consumers())
        names, changes = {size: name for name, size in owners.items()}, 0
        for value in _mistakable_inputs(model, shapes, owners) if shared else ():
            readers.add(_read_through_reshape(model, value))
            changes += 1
        for node in model.graph.all_nodes() if shared else ():
            for value in node.outputs:
                is_final = value.is_graph_output() and not value.uses()
                if is_final or (node not in readers and shared.isdisjoint(_names(value))):
                    continue
                dtype, proven, _ = shapes[value]
                if dtype is not None and proven is not None:
                    shape = ir.Shape(
                        n if isinstance(n, int) else names.setdefault(n, f"{value.name}_{axis}")
                        for axis, n in enumerate(proven)
                    )
                    changes += value.shape != shape
                    value.dtype, value.shape = dtype, shape
        return changes


def _mistakable_inputs(
    model: ir.Model, shapes: ShapeAnalysis, owners: dict[str, Size]
) -> list[ir.Value]:
    """Return the float inputs whose axis names claim the shape of a tensor that may differ."""
    claims = {}
    for value in model.graph.inputs:
        dtype, proven, _ = shapes[value]
        if dtype is not None and dtype.is_floating_point() and proven and value.uses():
            pairs = zip(_names(value), proven, strict=True)
            claims[value] = tuple(owners[name] if name else size for name, size in pairs)
    taken = Counter(claims.values())
    taken.update(shapes[value].shape or () for node in model.graph for value in node.outputs)
    return [
        value
        for value, claim in claims.items()
        if claim != shapes[value].shape
        and taken[claim] > 1
        and not all(is_standard(reader, "Reshape", "Shape") for reader in value.consumers())
        and opset_of(model, model.graph) >= _FIRST_RESHAPE_BY_INPUT
    ]


def _read_through_reshape(model: ir.Model, value: ir.Value) -> ir.Node:
    uses = value.uses()
    reshape = Builder(model, model.graph[0]).node("Reshape", value, [0] * len(_names(value)))
    for reader, i in uses:
        reader.replace_input_with(i, reshape.outputs[0])
    return reshape


def _names(value: ir.Value) -> list[str | None]:
    return [None if isinstance(n, int) else n.value for n in value.shape or ()]


def _confirmed(
    value: ir.Value, shapes: ShapeAnalysis, named: dict[str, Size], in_main_graph: bool
) -> ir.Shape | None:
    assert value.shape is not None
    declared = [n if isinstance(n, int) else n.value for n in value.shape]
    proven = shapes[value].shape
    if proven is not None and declared == list(proven):
        return value.shape
    is_port = value.is_graph_input() or value.is_graph_output()
    if proven is None and not is_port:
        return None
    if proven is None and value.is_graph_input() and declared == [1] and _is_loop_control(value):
        return value.shape
    if proven is not None and len(proven) != len(declared):
        declared = [None] * len(proven)
    is_input = in_main_graph and value.is_graph_input()
    is_harmless = in_main_graph and is_port and not value.uses()
    sizes: list[int | str | None] = []
    for axis, claim in enumerate(declared):
        size = None if proven is None else proven[axis]
        if isinstance(claim, str):
            is_true = size is not None and named.setdefault(claim, size) == size
            sizes.append(claim if is_true or is_harmless or is_input else None)
        elif claim is None or claim < 0:
            sizes.append(None)
        else:
            sizes.append(size if isinstance(size, int) else claim if is_harmless else None)
    return value.shape if sizes == declared and len(sizes) == len(value.shape) else ir.Shape(sizes)


def _is_loop_control(value: ir.Value) -> bool:
    """ONNX Runtime gives a body's counter and condition the shape that they declare."""
    return value.graph is not None and value in value.graph.inputs[:2]
