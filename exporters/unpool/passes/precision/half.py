"""Casting a model to float16 or bfloat16.

    y = Relu(Conv(x, w))    becomes    y = Cast<float32>(Relu(Conv(Cast<float16>(x), w16)))

A Cast stands only where a float32 node meets a cast one. ONNX Runtime's converter would not serve:
it has no bfloat16, and clamps a constant that does not fit, where we keep its reader in float32.
"""

from collections import Counter

import onnx_ir as ir

from unpool.graph import dataflow
from unpool.graph.builder import Builder, is_used, remove_dead
from unpool.graph.nodes import is_standard
from unpool.passes.precision.half_choice import HalfChoice, stored_tensor
from unpool.passes.precision.opset import raise_opset
from unpool.passes.precision.ranges import Ranges

_BFLOAT16_OPSET = 22  # the first in which a convolution takes bfloat16


def cast_to_half(model: ir.Model, half: ir.DataType, ranges: Ranges) -> list[str]:
    """Cast the nodes that can compute in `half`, and return a sentence on what was done."""
    if half is ir.DataType.BFLOAT16:
        raise_opset(model, _BFLOAT16_OPSET, "bfloat16")
    choice = HalfChoice(model, half, ranges)
    operands = {node: list(choice.operands(node)) for node in choice.cast}
    caster = _Caster(model, half)
    for node in choice.cast:
        caster.cast_results(node, [y for y in node.outputs if y.name and y in choice.floats])
    for node, positions in operands.items():
        caster.cast_operands(node, positions)
    caster.remove_unused()
    line = f"{half.numpy()}: cast {len(choice.cast)} node{'s' * (len(choice.cast) != 1)}"
    if kept := Counter(choice.kept.values()):
        line += "; in float32 stay " + ", ".join(f"{n} for {why}" for why, n in kept.items())
    return [line]


class _Caster:
    def __init__(self, model: ir.Model, half: ir.DataType) -> None:
        self._model, self._half = model, half
        self._results: dict[ir.Value, ir.Value] = {}  # the output of a Cast to float32: its input
        self._operands: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def cast_results(self, node: ir.Node, results: list[ir.Value]) -> None:
        """Give the results the half type, and cast them back for all of their readers."""
        for y in results:
            (back,) = dataflow.insert_after(self._model, y, "Cast", to=ir.DataType.FLOAT).outputs
            y.type, back.type = ir.TensorType(self._half), ir.TensorType(ir.DataType.FLOAT)
            self._results[back] = y
            for reader, i in back.uses():
                if is_standard(reader, "Shape", "Size", "ArgMax", "ArgMin", "Cast"):
                    reader.replace_input_with(i, y)

    def cast_operands(self, node: ir.Node, positions: list[int]) -> None:
        for i in positions:
            x = node.inputs[i]
            assert x is not None
            node.replace_input_with(i, self._results.get(x) or self._half_of(x, node))

    def _half_of(self, x: ir.Value, reader: ir.Node) -> ir.Value:
        stored = stored_tensor(x)
        key = x, reader.graph if stored is None else None
        if key not in self._operands:
            builder = Builder(self._model, reader)
            if stored is None:
                value = builder.op("Cast", x, to=self._half)
            else:
                name = builder.name(f"{x.name}_{self._half.numpy()}")
                tensor = ir.tensor(stored.numpy().astype(self._half.numpy()), name=name)
                value = ir.Value(name=name, const_value=tensor)
                self._model.graph.register_initializer(value)
            value.type, value.shape = ir.TensorType(self._half), x.shape
            self._operands[key] = value
        return self._operands[key]

    def remove_unused(self) -> None:
        """Remove the Casts and float32 weights that nothing reads, and restore the names."""
        casts = {back.producer(): y for back, y in self._results.items()}
        for x in {x for x, _ in self._operands}:
            if (graph := x.graph) is not None and x.is_initializer() and not is_used(x):
                del graph.initializers[x.name or ""]
        remove_dead(filter(None, (*casts, *(x.producer() for x, _ in self._operands))))
        for cast, y in casts.items():
            if cast is not None and cast.graph is None:
                y.name = cast.outputs[0].name
