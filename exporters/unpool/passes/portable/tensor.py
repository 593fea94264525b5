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
        """Return a number or list as a constant, and a tensor as it is."""
        if isinstance(operand, Tensor):
            return operand
        key = (repr(operand), dtype)
        if key not in self._constants:
            self._constants[key] = Tensor(self, self.builder.constant(operand, dtype), dtype)
        return self._constants[key]

    def adopt(self, operand: Any) -> Any:
        """Return a tensor or size of another emitter, so that this one emits its readers."""
        return (
            Tensor(self, operand.value, operand.dtype) if isinstance(operand, Tensor) else operand
        )

    def int32(self, size: Size) -> Tensor:
        """Return a size in the type of the indices within a plane."""
        return self.tensor(size, INT32).cast(INT32)

    def vector(self, *sizes: Size) -> Tensor:
        if not any(isinstance(size, Tensor) for size in sizes):
            return self.tensor(list(sizes))
        parts = [s.reshape([1]) if isinstance(s, Tensor) else self.tensor([s]) for s in sizes]
        return parts[0].apply("Concat", *parts[1:], axis=0) if parts[1:] else parts[0]

    def range(self, count: Size, step: Size = 1, dtype: ir.DataType = INT64) -> Tensor:
        """Return the first `count` multiples of `step`."""
        return self.op(
            "Range", dtype, *(self.tensor(n, dtype).cast(dtype) for n in (0, count * step, step))
        )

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
        operands = [self, self.emit.tensor(other, self.dtype).cast(self.dtype)]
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

    def at_least(self, other: Size) -> Tensor:
        """`maximum` of an int32 tensor, in one node if the opset's `Max` takes integers."""
        bound = self.emit.int32(other)
        return self.apply("Max", bound) if self.emit.builder.opset >= 12 else maximum(self, bound)

    def at_most(self, other: Size) -> Tensor:
        """`minimum`, likewise."""
        bound = self.emit.int32(other)
        return self.apply("Min", bound) if self.emit.builder.opset >= 12 else minimum(self, bound)

    def clamp(self, least: Size, most: Size) -> Tensor:
        return minimum(maximum(self, least), most)

    def largest(self, axis: int) -> Tensor:
        return self.emit.wrap(self.emit.builder.reduce("ReduceMax", self.value, [axis]), self.dtype)

    def or_zero(self) -> Tensor:
        """Return a sum over all axes as a scalar. In some runtimes that of nothing is empty."""
        zero = self.emit.tensor([0], self.dtype)
        return self.reshape([-1]).apply("Concat", zero, axis=0).gather(0, 0)

    def any(self) -> Tensor:
        return self.cast(FLOAT).apply("ReduceSum").or_zero() > 0.0

    def shape(self) -> Tensor:
        return self.emit.op("Shape", INT64, self)

    def shape_ending(self, dropped: int, ending: Tensor) -> Tensor:
        """Return this tensor's shape, with the vector `ending` in place of its last axes."""
        return self.shape().slice(0, 0, -dropped).apply("Concat", ending, axis=0)

    def reshape(self, shape: Any) -> Tensor:
        """Before opset 14 a size of 0 means "as it was", which is right for an empty batch."""
        return self.apply("Reshape", shape, allowzero=1 if self.emit.builder.opset >= 14 else None)

    def unsqueeze(self, *axes: int) -> Tensor:
        if not axes:
            return self
        return self.emit.wrap(self.emit.builder.unsqueeze(self.value, axes), self.dtype)

    def along(self, axis: int) -> Tensor:
        """Return a vector laid along an axis, which counts from the end."""
        return self.unsqueeze(*range(1, -axis))

    def slice(self, axis: int, start: Size, end: Size = END, step: int = 1) -> Tensor:
        return self.apply("Slice", self.emit.vector(start), self.emit.vector(end), [axis], [step])

    def gather(self, axis: int, positions: Any) -> Tensor:
        return self.apply("Gather", positions, axis=axis)

    def take(self, axis: int, positions: Tensor) -> Tensor:
        """Gather by a vector. On the last axis ONNX Runtime's `Gather` is five times slower."""
        if axis != -1:
            return self.gather(axis, positions)
        shape = self.shape_ending(1, positions.shape())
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
        return self.emit.tensor(fill, dtype).apply(
            "Expand", self.shape_ending(1, self.emit.vector(size))
        )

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
