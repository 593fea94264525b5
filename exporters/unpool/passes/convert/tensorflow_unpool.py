"""The unpools that people write in TensorFlow with `scatter_nd` become an IndexedUnpool.

    before:  argmax = Transpose(indices) * channels + channel          as tf2onnx writes it
             y = ScatterND(zeros, positions computed from argmax, values), with the channels last
    after:   y = Transpose(IndexedUnpool(Transpose(values), indices))

Their code differs in how it splits a position into columns. So the integer arithmetic is followed
symbolically, to prove that each element lands at its own sample and channel and its index's place.
"""

from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import Size, is_static, product
from unpool.graph.shapes.contents import INTEGERS
from unpool.graph.shapes.info import object_array
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, inputs_of, producer_of, require
from unpool.passes.convert.offsets import ramp_step
from unpool.passes.convert.pool_indices import Pool, trace
from unpool.passes.convert.unpool_node import (
    emit_unpool,
    pool_indices_behind,
    pool_size,
    replace_as_one_plane,
    shaped_like,
    zeros_of,
)

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_MAX_DEPTH = 32


class ConvertTensorFlowUnpool(Conversion):
    family, op_types = "max_unpool", ("ScatterND",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        shapes, (data, positions, updates) = context.shapes, inputs_of(node)
        indices = pool_indices_behind(context, node)
        pool = indices and trace(context, indices)
        if not pool or shapes[pool.x].rank != 4 or not (target := shapes[data].shape):
            return None
        try:
            arithmetic = _Arithmetic(context, pool)
            columns = [arithmetic.of(column) for column in _columns(context, positions)]
        except LookupError:
            return None
        _, height, width, channels = shape = arithmetic.sizes
        flat = sum(column * product(target[i + 1 :]) for i, column in enumerate(columns))
        wanted = _form(0, height * width * channels, width * channels, channels, 1)
        varies = [True, *(n != 1 for n in shape)]  # on an axis of size 1 the coordinate is 0
        if len(columns) != len(target) or any((flat - wanted)[varies]):
            return None
        zeros_of(context, node)
        if not shapes.equal([product(target)], [product(shape)]):
            # Such code takes twice the pooled size, which shifts the rows of an odd-sized input.
            require(
                len(target) == 1, "its result is not proven to have the size of the pool's input"
            )
            builder = context.builder(node)
            total = target if is_static(target) else _shape_of_zeros(context, builder, data)
            return replace_as_one_plane(context, builder, node, updates, positions, total)

        fits = [v for v in context.views_after(node.outputs[0]) if shapes.has_shape(v, shape)]
        result = (fits or node.outputs)[-1]
        builder = context.builder(producer_of(result))
        values = shaped_like(context, builder, updates, arithmetic.turned_indices)
        inputs = [builder.op("Transpose", values, perm=_TO_FIRST), pool.indices]
        size = pool_size(context, builder, pool)
        new = emit_unpool(context, builder, node, inputs, pool.window, size)
        y = builder.op("Transpose", new.outputs[0], perm=_TO_LAST)
        if not fits:
            y = builder.op("Reshape", y, target if is_static(target) else builder.shape(data))
        context.replace(result, y)
        return new


def _shape_of_zeros(context: Context, builder: Builder, zeros: ir.Value) -> ir.Value:
    """Return the shape of `zeros`, if possible without a need to fill that tensor."""
    return next(iter(context.operands(zeros, "ConstantOfShape")), None) or builder.shape(zeros)


def _form(
    constant: Size = 0, sample: Size = 0, row: Size = 0, column: Size = 0, channel: Size = 0
) -> np.ndarray:
    """Return a linear function of a pooled element's sample and channel, and its index's place."""
    return object_array([constant, sample, row, column, channel], 5)


def _source(context: Context, value: ir.Value) -> ir.Value:
    """Return what `value` is a reshaping of, also through casts between int32 and int64."""
    value = context.views_before(value)[-1]
    while (cast := context.operands(value, "Cast")) and context.shapes[cast[0]].dtype in INTEGERS:
        if context.shapes[value].dtype not in INTEGERS:
            break
        value = context.views_before(cast[0])[-1]
    return value


def _columns(context: Context, positions: ir.Value) -> list[Any]:
    """Return the tensors that are stacked along the last axis of a ScatterND's indices."""
    shape, source = context.shapes[positions].shape or (0,), _source(context, positions)
    if shape[-1] == 1:
        return [positions]
    axis = -1
    if (turned := context.operands(source, "Transpose")) and context.shapes[source].rank == 2:
        if list(context.attributes(producer_of(source)).get("perm", [1, 0])) != [1, 0]:
            raise LookupError
        source, axis = _source(context, turned[0]), 0
    parts = context.operands(source, "Concat")
    shapes: list[Any] = [context.shapes[part].shape for part in parts]
    if len(parts) != shape[-1] or not all(shapes) or any(each[axis] != 1 for each in shapes):
        raise LookupError
    if (context.attributes(producer_of(source)).get("axis", 0) - axis) % len(shapes[0]):
        raise LookupError
    return list(parts)


class _Arithmetic:
    """Follows tensors that hold one integer for each pooled element, in channels-last order.

    Each is found as a `_form`. LookupError means that a tensor is not proven to be one.
    """

    def __init__(self, context: Context, pool: Pool) -> None:
        self.context = context
        self.sizes = tuple(context.shape(pool.x)[axis] for axis in _TO_LAST)
        self.grid = tuple(context.shape(pool.y)[axis] for axis in _TO_LAST)
        self._turned = [
            reader.outputs[0]
            for reader in pool.indices.consumers()
            if is_standard(reader, "Transpose")
            and list(context.attributes(reader).get("perm", ())) == _TO_LAST
        ]
        self.turned_indices = self._turned[0]
        self._of_source = cache(self._follow)

    def of(self, value: ir.Value, depth: int = 0) -> np.ndarray:
        if not self._is_full(value) or depth > _MAX_DEPTH:
            raise LookupError
        return self._of_source(_source(self.context, value), depth)

    def _is_full(self, value: ir.Value) -> bool:
        shape = self.context.shapes[value].shape
        return shape is not None and product(shape) == product(self.grid)

    def _follow(self, value: ir.Value, depth: int) -> np.ndarray:
        context, node = self.context, value.producer()
        if value in self._turned:
            return _form(row=self.sizes[2], column=1)
        if (array := context.shapes.constant(value)) is not None:
            return self._fitted(array.reshape(self.grid))  # type: ignore[arg-type]
        if is_standard(node, "ConstantOfShape") and "value" in context.attributes(node):
            return _form(context.attributes(node)["value"].numpy().item())
        if node is None or not is_standard(node, "Add", "Sub", "Mul", "Div", "Mod", "Expand"):
            raise LookupError
        on_grid = context.shapes[value].shape == self.grid
        if node.op_type == "Expand":
            return self._operand(inputs_of(node)[0], on_grid, depth)
        a, b = (self._operand(operand, on_grid, depth) for operand in inputs_of(node))
        if node.op_type in ("Add", "Sub"):
            return a + b if node.op_type == "Add" else a - b
        if node.op_type == "Mul" and not any(a[1:]):
            a, b = b, a
        if any(b[1:]) or (b[0] == 0 and node.op_type != "Mul"):
            raise LookupError
        if node.op_type == "Mul":
            return a * b[0]
        quotient = self._quotient(a, b[0])
        return quotient if node.op_type == "Div" else a - quotient * b[0]

    def _operand(self, value: ir.Value, on_grid: bool, depth: int) -> np.ndarray:
        """Follow an operand, which may be broadcast if the result has the pooled shape."""
        info = self.context.shapes[value]
        if info.elements is not None and len(info.elements) == 1:
            return _form(info.elements[0])
        if self._is_full(value):
            return self.of(value, depth + 1)
        if not on_grid or info.shape is None:
            raise LookupError
        aligned, step = (1,) * (4 - len(info.shape)) + info.shape, ramp_step(self.context, value)
        if step is not None and aligned == (self.grid[0], 1, 1, 1):
            return _form(sample=step)
        if step is not None and aligned == (1, 1, 1, self.grid[3]):
            return _form(channel=step)
        if (array := self.context.shapes.constant(value)) is None:
            raise LookupError
        return self._fitted(array.reshape(aligned))  # type: ignore[arg-type]

    def _fitted(self, array: np.ndarray) -> np.ndarray:
        """Return the form of a constant, which has a size of 1 or the grid's on each axis."""
        first, samples, channels = array.item(0), array[:, 0, 0, 0], array[0, 0, 0]
        steps = [int(line[1] - first) if len(line) > 1 else 0 for line in (samples, channels)]
        ramps = np.arange(len(samples)).reshape(-1, 1, 1, 1), np.arange(len(channels))
        if (array != first + ramps[0] * steps[0] + ramps[1] * steps[1]).any():
            raise LookupError
        return _form(first, sample=steps[0], channel=steps[1])

    def _quotient(self, form: np.ndarray, divisor: Size) -> np.ndarray:
        """Divide the terms that are multiples. The others must add up to less than `divisor`."""
        quotient = object_array(
            [n // divisor if n // divisor * divisor == n else 0 for n in form], 5
        )
        rest = form - quotient * divisor
        largest = rest[0] + sum(
            n * (size - 1) for n, size in zip(rest[1:], self.sizes, strict=True)
        )
        room = divisor - 1 - largest
        if not isinstance(room, int) or room < 0 or any(is_static([n]) and n < 0 for n in form):
            raise LookupError
        return quotient
