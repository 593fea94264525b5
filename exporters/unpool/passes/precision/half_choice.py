"""Choosing the nodes that can compute in float16 or bfloat16."""

from functools import cache

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from unpool.graph import dataflow
from unpool.graph.builder import opset_of
from unpool.graph.nodes import UnpoolNode, is_standard
from unpool.graph.shapes.rules import COMPARISONS
from unpool.passes.precision.ranges import Ranges

# Other inputs than the measured ones may give larger values.
_HEADROOM = 4
# These need float32 for their coordinates, or have their types fixed by a quantizer.
_FLOAT32_ONLY = (
    "GridSample",
    "NonMaxSuppression",
    "RoiAlign",
    "QuantizeLinear",
    "DequantizeLinear",
)
# The results of these can grow without bound, whatever was measured.
_GROWING = (
    *("CumSum", "Exp", "Pow", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"),
    *("ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
# These bring such a result back to an ordinary size.
_BOUNDING = ("Cos", "Div", "Erf", "Log", "LogSoftmax", "Sigmoid", "Sin", "Softmax", "Tanh")
_WIDE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


class HalfChoice:
    """Decides, in the order of the nodes, which of them stay in float32.

    Attributes:
        floats: The model's float32 values.
        cast: The nodes to cast, in their order.
        kept: The other nodes that compute float32 data, each with the reason why it stays.
    """

    def __init__(self, model: ir.Model, half: ir.DataType, ranges: Ranges) -> None:
        self._model, self._half, self._ranges = model, half, ranges
        self._limits = ml_dtypes.finfo(half.numpy())
        self._types = dataflow.element_types(model)
        self.floats = {value for value, dtype in self._types.items() if dtype is ir.DataType.FLOAT}
        self.cast: dict[ir.Node, None] = {}
        self.kept: dict[ir.Node, str] = {}
        self._at_risk: set[ir.Value] = set()  # computed from something that may not fit
        self._fits = cache(self._check_fit)
        data, sizes = dataflow.data_values(model.graph), dataflow.size_nodes(model.graph)
        for node in model.graph.all_nodes():
            if self.floats.isdisjoint(node.outputs):
                if self._compares_cast_data(node, data):
                    self.cast[node] = None
                continue
            at_risk = self._follow_risk(node)
            if data.isdisjoint(node.outputs) or not self.operands(node):
                continue
            if node in sizes:
                self.kept[node] = "sizes and scales"
            elif at_risk:
                self.kept[node] = "values that may not fit"
            elif not self.takes_half(node):
                self.kept[node] = f"operators without {half.numpy()}"
            else:
                self.cast[node] = None

    def operands(self, node: ir.Node) -> dict[int, ir.Value]:
        """Return a node's float32 inputs by position, but for its sizes and scales."""
        sizes = dataflow.size_inputs(node)
        return {i: x for i, x in enumerate(node.inputs) if x in self.floats and x not in sizes}

    def takes_half(self, node: ir.Node) -> bool:
        """Whether the operands may be of the half type, and then make the float32 results so."""
        if ours := UnpoolNode.match(node):
            return self._half in ours.op.dtypes and not ours.op_type.startswith(("Fused", "Norm"))
        if node.domain or node.op_type in _FLOAT32_ONLY or dataflow.subgraphs(node):
            return False
        if node.op_type == "ConvTranspose" and self._half is ir.DataType.BFLOAT16:
            return False  # TensorRT parses it, but cannot build it
        sources = (x.producer() for x in self.operands(node).values())
        if any(is_standard(source, "DequantizeLinear") for source in sources):
            return False
        try:
            schema = onnx.defs.get_schema(node.op_type, opset_of(self._model, node.graph))
        except onnx.defs.SchemaError:
            return False
        inputs = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in self.operands(node)]
        outputs = [
            schema.outputs[min(i, len(schema.outputs) - 1)]
            for i, y in enumerate(node.outputs)
            if y.name and y in self.floats
        ]
        return all(f"tensor({self._half.numpy()})" in formal.types for formal in inputs) and (
            {formal.type_str for formal in outputs} <= {formal.type_str for formal in inputs}
        )

    def _compares_cast_data(self, node: ir.Node, data: set[ir.Value]) -> bool:
        """Both sides of `x == MaxPool(x)` must be rounded alike, or it finds no peak."""
        operands = self.operands(node).values()
        return (
            is_standard(node, *COMPARISONS)
            and any(x.producer() in self.cast for x in operands)
            and all(x in data and x not in self._at_risk and self._fits(x) for x in operands)
            and self.takes_half(node)
        )

    def _follow_risk(self, node: ir.Node) -> bool:
        """Return whether the half type may be too narrow here, and mark the results that follow."""
        operands = list(self.operands(node).values())
        if is_standard(node, "Cast"):  # a half type cannot tell large counts and indices apart
            starts = any(self._types.get(x) in _WIDE_INTEGERS for x in node.inputs if x)
        else:
            squares = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
            starts = self._half is ir.DataType.FLOAT16 and (squares or node.op_type in _GROWING)
        is_norm = node.op_type.endswith("Normalization")
        # A bias or a mean is only added to the data, so it may be too small to matter.
        addends = node.inputs[2:] if is_norm or node.op_type in dataflow.MATRIX_OPERATORS else ()
        unfit = not all(self._fits(v, v in addends) for v in (*operands, *node.outputs))
        # Convolutions are where a half type saves time, so a mere risk does not keep them.
        if node.op_type in dataflow.MATRIX_OPERATORS:
            return unfit
        at_risk = starts or unfit or not self._at_risk.isdisjoint(operands)
        if at_risk and not (node.op_type in _BOUNDING or is_norm):
            self._at_risk.update(node.outputs)
        return at_risk

    def _check_fit(self, value: ir.Value, may_vanish: bool = False) -> bool:
        """Whether a constant or a measured value neither overflows nor vanishes."""
        if value not in self.floats:
            return True
        limit = float(self._limits.max)
        if (stored := stored_tensor(value)) is not None:
            sizes = np.abs(stored.numpy())
            largest = float(sizes.max(initial=0, where=np.isfinite(sizes)))
        elif value.name and value.name in self._ranges and value.graph is self._model.graph:
            largest, limit = max(map(abs, self._ranges[value.name])), limit / _HEADROOM
        else:
            return True
        vanishes = 0 < largest < float(self._limits.smallest_normal)
        return largest <= limit and (may_vanish or not vanishes)


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor of a weight or Constant, unless a caller can override it."""
    return None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
