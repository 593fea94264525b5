"""Where in a graph -inf cannot occur, and where the sign of a zero cannot be seen.

ONNX's own pool may get both wrong. What is proven here need not be checked at run time.
"""

from collections.abc import Iterable, Reversible

import onnx_ir as ir

from unpool.graph.dataflow import MATRIX_OPERATORS, element_readers
from unpool.graph.nodes import is_ours, is_standard
from unpool.graph.shapes import ShapeAnalysis

_FLOOR = -1
_WITH_FLOOR = ("Gelu", "HardSwish", "Relu", "Sigmoid", "Softplus", "Tanh")
# The runtime chooses the order of their additions, and with it a zero's sign and a NaN's bits.
_SUMMING = (*MATRIX_OPERATORS, "GlobalAveragePool", "InstanceNormalization", "ReduceMean")
# Another zero or NaN in their input gives at most another zero or NaN in their output.
_HARMLESS = ("Add", "BatchNormalization", "Cast", "LeakyRelu", "Pad", "PRelu", "Relu")


def _selects(node: ir.Node) -> bool:
    """Return whether a node's first output holds only elements of its first input."""
    if is_ours(node):
        return node.op_type.endswith(("MaxPool", "Pad", "PadToSize", "Upsample"))
    return is_standard(node, "Flatten", "Identity", "Reshape", "Transpose")


def _is_sigmoid_of(gate: ir.Value | None, x: ir.Value | None) -> bool:
    node = gate.producer() if gate else None
    return is_standard(node, "Sigmoid") and node.inputs[0] is x


def values_with_floor(nodes: Iterable[ir.Node], shapes: ShapeAnalysis) -> set[ir.Value]:
    """Return float values that lie so little below zero that no sum of their elements is -inf."""
    found: set[ir.Value] = set()
    for node in nodes:
        if is_standard(node, "Clip"):
            bounds = [v and shapes[v].numbers for v in node.inputs[1:]]
            has_floor = bool(bounds) and all(b and b[0] >= _FLOOR for b in bounds)
        elif is_standard(node, "Mul"):  # SiLU
            has_floor = _is_sigmoid_of(*node.inputs) or _is_sigmoid_of(*node.inputs[::-1])
        elif is_standard(node, "Add", "Cast", "Concat"):
            has_floor = found.issuperset(node.inputs)
        elif _selects(node):
            has_floor = not found.isdisjoint(node.inputs[:1])
        else:
            has_floor = is_standard(node, *_WITH_FLOOR)
        if has_floor and (dtype := shapes[node.outputs[0]].dtype) and dtype.is_floating_point():
            found.add(node.outputs[0])
    return found


def values_only_summed(nodes: Reversible[ir.Node]) -> set[ir.Value]:
    """Return values whose elements reach an output only through sums, such as convolutions."""
    found: set[ir.Value] = set()

    def hides_bits(reader: ir.Node | None) -> bool:
        if reader and (_selects(reader) or is_standard(reader, "Concat", *_HARMLESS)):
            return found.issuperset(reader.outputs[:1])
        return is_standard(reader, *_SUMMING)

    for node in reversed(nodes):
        found.update(v for v in node.outputs[:1] if all(map(hides_bits, element_readers(v))))
    return found
