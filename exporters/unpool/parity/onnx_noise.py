"""Adding nodes to an ONNX graph that move its values at random, as rounding might.

    y = Conv(x, w)    becomes    y = noisy(Conv(noisy(x), noisy(w)))

An operand gets noise only if it has none yet. Noise on the operands matters where a sum cancels,
since the error of a small result then comes from its large terms.
"""

import numpy as np
import onnx_ir as ir

from unpool.graph import dataflow
from unpool.graph.builder import Builder
from unpool.graph.shapes import ShapeAnalysis
from unpool.io.feeds import FLOAT_TYPES
from unpool.parity import graphs
from unpool.parity.rounding import Rounding

# All operands of these are data or weights. Of any other operator only the first is sure to be:
# the second may be an exponent or a scale, for example.
_ALL_OPERANDS = (
    *dataflow.MATRIX_OPERATORS,
    *("Add", "Div", "Einsum", "GridSample", "GRU", "LSTM", "Mean", "Mul", "RNN", "Sub", "Sum"),
)


def add_noise_nodes(model: ir.Model, rounding: Rounding, seed: int) -> None:
    """Edit `model` so that each run has other noise. Values keep their names."""
    graph, rng = model.graph, np.random.default_rng(seed)
    types = {
        v: t for v, t in dataflow.element_types(model).items() if t.numpy().name in FLOAT_TYPES
    }
    data, sizes = dataflow.data_values(graph), dataflow.size_nodes(graph)
    shapes = ShapeAnalysis(model)
    has_noise = data & graphs.computed_values(graph)

    def noisy(
        builder: Builder, x: ir.Value, kind: Rounding, node: ir.Node, error: float
    ) -> ir.Value:
        is_residual = node.op_type == "Add" and x in node.outputs and data.issuperset(node.inputs)
        quantized = is_residual or node.op_type in dataflow.MATRIX_OPERATORS
        weight = shapes.constant(x) if kind.weight_noise and x not in data else None
        share = kind.share_of_largest(quantized, None if weight is None else weight.size)
        return _noisy(builder, x, types[x], kind, share, error, int(rng.integers(2**23)))

    for node in list(graph.all_nodes()):
        results = [value for value in node.outputs if value.name and value in types]
        computes = graphs.copied_inputs(node) is None and not dataflow.subgraphs(node)
        if not (results and computes) or node in sizes:
            continue
        kind = rounding if results[0] in data else rounding.for_constants
        requantizes = kind.int8 and node.op_type in dataflow.MATRIX_OPERATORS
        takes_all = node.op_type in _ALL_OPERANDS or node.op_type.endswith("Normalization")
        for i, x in enumerate(node.inputs if takes_all else node.inputs[:1]):
            if x is not None and x in types and (requantizes or x not in has_noise):
                node.replace_input_with(i, noisy(Builder(model, node), x, kind, node, 0.0))
        for y in results:
            identity = dataflow.insert_after(model, y, "Identity")
            types[z := identity.outputs[0]] = types[y]
            if y in data:
                data.add(z)
            if y in has_noise:
                has_noise.add(z)
            error = kind.function_error(node.op_type)
            identity.replace_input_with(0, noisy(Builder(model, identity), y, kind, node, error))


def _noisy(
    builder: Builder,
    value: ir.Value,
    dtype: ir.DataType,
    rounding: Rounding,
    share: float,
    error: float,
    seed: int,
) -> ir.Value:
    """Build `rounding.add_noise` from operators that every opset since 7 has."""
    op = builder.op
    wide = ir.DataType.DOUBLE if dtype is ir.DataType.DOUBLE else ir.DataType.FLOAT

    def number(n: float) -> ir.Value:
        return builder.constant(n, wide)

    x = op("Cast", value, to=wide)
    uniform = op("RandomUniformLike", x, low=-1.0, high=1.0, seed=float(seed), dtype=wide)
    size = op("Abs", x)
    small = op("Cast", size, to=ir.DataType.FLOAT)  # older runtimes compare only float32
    limit = builder.constant(rounding.whole_limit, ir.DataType.FLOAT)
    rounds = op("Or", op("Less", op("Floor", small), small), op("Greater", small, limit))
    noise = op("Mul", uniform, op("Cast", rounds, to=wide))
    absolute = number(rounding.absolute)
    if share:
        absolute = op("Mul", op("ReduceMax", size, keepdims=0), number(share))
    factor = op("Add", op("Mul", noise, number(rounding.relative)), number(1))
    y = op("Add", op("Mul", x, factor), op("Mul", noise, absolute))
    if error:
        y = op("Add", y, op("Mul", uniform, number(error)))
    return op("Cast", y, to=dtype)
