"""Standard nodes, written as expressions.

A size is a Python integer where it is known and a scalar `Tensor` where it is not, so one formula
serves static and dynamic shapes. Everything here exists in opset 11 and in TensorRT's parser.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from unpool.graph.builder import END, Builder

BOOL, FLOAT = ir.DataType.BOOL, ir.DataType.FLOAT
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
STANDARD_TYPES = (FLOAT, ir.DataType.FLOAT16)  # which every runtime pools, resizes and pads


class Emitter:
    """Emits the nodes that replace `node`, just before it, and names them after it."""

    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        self.builder = Builder(model, node)
        self._prefix = node.name or node.op_type
        self._constants: dict[tuple[str, ir.DataType], Tensor] = {}

    def wrap(self, value: ir.Value, dtype: ir.DataType) -> Tensor:
        """Name the node of a value that `builder` has just made, and wrap the value."""
        node = value.producer()
        assert node is not None
        node.name = f"{self._prefix}/{node.name}"
        return Tensor(self, value, dtype)

    def op(self, op_type: str, dtype: ir.DataType, *inputs: Any, **attributes: Any) -> Tensor:
        values = [self.tensor(operand).value for operand in inputs]
        return self.wrap(self.builder.op(op_type, *values, **attributes), dtype)

    def tensor(self, operand: Any, dtype: ir.DataType = INT64) -> Tensor:
        """Return `operand` if it is a tensor, else a constant."""
        if isinstance(operand, Tensor):
            return operand
        key = (repr(operand), dtype)
        if key not in self._constants:
            self._constants[key] = Tensor(self, self.builder.constant(operand, dtype), dtype)
        return self._constants[key]

    def vector(self, *sizes: Size) -> Tensor:
        if not any(isinstance(size, Tensor) for size in sizes):
            return self.tensor(list(sizes))
        parts = [s.reshape([1]) if isinstance(s, Tensor) else [s] for s in sizes]
        return self.op("Concat", INT64, *parts, axis=0)

    def range(self, count: Size) -> Tensor:
        return self.op("Range", INT64, 0, count, 1)

    def loop(
        self, go: Tensor, state: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
    ) -> list[Tensor]:
        """`while go: go, *state = step(*state)`. The state keeps its shapes."""
        outer = self.builder
        types = [INT64, BOOL, *(tensor.dtype for tensor in state)]
        inputs = [ir.Value(name=outer.name("state"), type=ir.TensorType(t)) for t in types]
        inputs[0].shape = inputs[1].shape = ir.Shape([])
        _, _, *carried = (Tensor(self, v, t) for v, t in zip(inputs, types, strict=True))
        body = self._subgraph(inputs, lambda: step(*carried))
        values = [tensor.value for tensor in state]
        node = outer.node("Loop", None, go.value, *values, outputs=len(state), body=body)
        node.name = f"{self._prefix}/{node.name}"
        return [Tensor(self, v, t.dtype) for v, t in zip(node.outputs, state, strict=True)]

    def choose(
        self, condition: Tensor, yes: Callable[[], Tensor], no: Callable[[], Tensor]
    ) -> Tensor:
        """`yes() if condition else no()`. Only the chosen branch runs."""
        first, second = (self._subgraph([], lambda f=f: [f()]) for f in (yes, no))  # type: ignore[misc]
        dtype = first.outputs[0].dtype
        assert dtype is not None
        return self.op("If", dtype, condition, then_branch=first, else_branch=second)

    def _subgraph(self, inputs: list[ir.Value], make: Callable[[], Sequence[Tensor]]) -> ir.Graph:
        """Return a graph of the nodes that `make` emits, with its results as the outputs."""
        outer, constants = self.builder, self._constants
        end = ir.node("Identity", [])
        graph = ir.Graph(inputs, [], nodes=[end], name=outer.name("body"))
        self.builder, self._constants = Builder(outer.model, end), {}
        self.builder.opset = outer.opset
        for result in make():
            result.value.dtype = result.dtype
            graph.outputs.append(result.value)
        graph.remove(end)
        self.builder, self._constants = outer, constants
        return graph


def _operator(
    op_type: str, dtype: ir.DataType | None = None, *, swap: bool = False, unit: int | None = None
) -> Callable[[Tensor, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, int) and other == unit:
            return self
        operands = [self, self.emit.tensor(other, self.dtype)]
        return self.emit.op(op_type, dtype or self.dtype, *(operands[::-1] if swap else operands))

    return apply


class Tensor:
    """A value of the graph. Axes count from the end, so that no rank need be known."""

    def __init__(self, emit: Emitter, value: ir.Value, dtype: ir.DataType) -> None:
        self.emit, self.value, self.dtype = emit, value, dtype

    __add__ = __radd__ = _operator("Add", unit=0)
    __mul__ = __rmul__ = _operator("Mul", unit=1)
    __sub__, __rsub__ = _operator("Sub", unit=0), _operator("Sub", swap=True)
    # ONNX rounds an integer quotient towards zero, so these two need operands of one sign.
    __floordiv__, __rfloordiv__ = _operator("Div", unit=1), _operator("Div", swap=True)
    __truediv__ = _operator("Div")
    __lt__, __gt__ = _operator("Less", BOOL), _operator("Greater", BOOL)
    __and__, __or__ = _operator("And"), _operator("Or")
    equals = _operator("Equal", BOOL)

    def __mod__(self, other: Size) -> Tensor:
        return self - self // other * other

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value until the graph runs")

    def apply(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Emit an operator that keeps the type."""
        return self.emit.op(op_type, self.dtype, self, *inputs, **attributes)

    def cast(self, dtype: ir.DataType) -> Tensor:
        return self if dtype == self.dtype else self.emit.op("Cast", dtype, self, to=int(dtype))

    def is_nan(self) -> Tensor:
        return self.emit.op("IsNaN", BOOL, self)

    def where(self, yes: Any, no: Any) -> Tensor:
        """Do not use it for a result's own values: ONNX Runtime's `Where` turns -0 into +0."""
        dtype = next((v.dtype for v in (yes, no) if isinstance(v, Tensor)), INT64)
        return self.emit.op("Where", dtype, self, *(self.emit.tensor(v, dtype) for v in (yes, no)))

    def select(self, yes: Any, no: Any) -> Tensor:
        """`where` for int32, as arithmetic. A CPU mispredicts `Where` on a mask made from data."""
        yes, no = (self.emit.tensor(v, INT32) for v in (yes, no))
        return self.cast(INT32) * (yes - no) + no

    def clamp(self, least: Size, most: Size) -> Tensor:
        return minimum(maximum(self, least), most)

    def largest(self, axis: int) -> Tensor:
        return self.emit.wrap(self.emit.builder.reduce("ReduceMax", self.value, [axis]), self.dtype)

    def any(self) -> Tensor:
        # In some runtimes a reduction of an empty tensor is empty, hence the extra element.
        found = self.cast(FLOAT).apply("ReduceMax").reshape([-1])
        return found.apply("Concat", self.emit.tensor([0], FLOAT), axis=0).largest(0) > 0.0

    def shape(self) -> Tensor:
        return self.emit.op("Shape", INT64, self)

    def shape_ending(self, dropped: int, *sizes: Size) -> Tensor:
        """Return this tensor's shape, with `sizes` in place of the last `dropped` axes."""
        leading = self.shape().slice(0, 0, -dropped)
        return leading.apply("Concat", self.emit.vector(*sizes), axis=0)

    def reshape(self, shape: Any) -> Tensor:
        """Before opset 14 a size of 0 means "as it was", which is right for an empty batch."""
        return self.apply("Reshape", shape, allowzero=1 if self.emit.builder.opset >= 14 else None)

    def unsqueeze(self, *axes: int) -> Tensor:
        if not axes:
            return self
        return self.emit.wrap(self.emit.builder.unsqueeze(self.value, axes), self.dtype)

    def slice(self, axis: int, start: int, end: Size = END, step: int = 1) -> Tensor:
        return self.apply("Slice", [start], self.emit.vector(end), [axis], [step])

    def gather(self, axis: int, positions: Any) -> Tensor:
        return self.apply("Gather", positions, axis=axis)

    def take(self, axis: int, positions: Tensor) -> Tensor:
        """Gather by a vector. On the last axis ONNX Runtime's `Gather` is five times slower."""
        if axis != -1:
            return self.gather(axis, positions)
        shape = self.shape().slice(0, 0, -1).apply("Concat", positions.shape(), axis=0)
        return self.pick(-1, positions.cast(INT32).apply("Expand", shape))

    def pick(self, axis: int, positions: Tensor) -> Tensor:
        """A gather whose positions differ from plane to plane."""
        return self.apply("GatherElements", positions, axis=axis)

    def put(self, positions: Tensor, values: Tensor) -> Tensor:
        """A scatter along the last axis. Which of several writes to one place stays is open.

        TensorRT wants that axis to be no shorter than that of `positions`.
        """
        return self.apply("ScatterElements", positions, values, axis=-1)

    def full(self, size: Size, fill: Any, dtype: ir.DataType) -> Tensor:
        """Return `fill` in this tensor's shape, but with `size` elements on the last axis."""
        return self.emit.tensor(fill, dtype).apply("Expand", self.shape_ending(1, size))

    def append(self, fill: Any) -> Tensor:
        """Add one element to the last axis. `fill` is float32: `Expand` takes no bfloat16."""
        return self.apply("Concat", self.full(1, fill, FLOAT).cast(self.dtype), axis=-1)


Size = int | Tensor


def minimum(a: Any, b: Any) -> Any:
    less = a < b
    return less.where(a, b) if isinstance(less, Tensor) else min(a, b)


def maximum(a: Any, b: Any) -> Any:
    less = a < b
    return less.where(b, a) if isinstance(less, Tensor) else max(a, b)
