"""The elements of small tensors, as far as shape arithmetic goes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.analysis.fact import Call, Fact, objects
from unpool.graph.analysis.symbols import Scaled, Symbol, result_of, truncated

TYPES = (ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


def _content(call: Call, index: int = 0) -> Any:
    content = (call.input(index) or Fact()).content
    if content is None:
        raise LookupError
    return content


def _each(function: Callable[..., Any], result: Fact, *arrays: np.ndarray) -> np.ndarray:
    """`function` of each element, its constant results rounded to the output's type."""
    assert result.dtype is not None
    to_type = result.dtype.numpy().type
    values = [function(*elements) for elements in np.broadcast(*arrays)]
    with np.errstate(all="raise"):
        values = [to_type(v).item() if isinstance(v, int | float) else v for v in values]
    return objects(values, result.shape)


def _arithmetic(call: Call, result: Fact) -> np.ndarray:
    def of_integers(a: Any, b: Any) -> Any:
        if call.op_type != "Div":
            return _ARITHMETIC[call.op_type](a, b)
        if isinstance(a, int) and isinstance(b, int):
            return abs(a) // abs(b) * (1 if a * b > 0 else -1)
        # Div rounds towards zero. That is down for a size that is divided into parts.
        is_size = isinstance(a, Symbol) and all(n > 0 for atoms, n in a.terms if atoms)
        return a // b if is_size and isinstance(b, int) and b > 0 else result_of("Div", a, b)

    def of_floats(a: Any, b: Any) -> Any:
        if isinstance(a, float) and isinstance(b, float):
            return _ARITHMETIC.get(call.op_type, operator.truediv)(a, b)
        match call.op_type, a, b:
            case ("Mul", Scaled(size, 1.0), float(by)) | ("Mul", float(by), Scaled(size, 1.0)):
                return Scaled(size, by)
        raise LookupError

    function = of_integers if result.dtype is ir.DataType.INT64 else of_floats
    return _each(function, result, _content(call), _content(call, 1))


def _cast(call: Call, result: Fact) -> np.ndarray:
    def cast(element: Any) -> Any:
        if result.dtype is ir.DataType.INT64:
            return truncated(element) if isinstance(element, Scaled) else element
        return Scaled(element, 1.0) if isinstance(element, Symbol) else element

    return _each(cast, result, _content(call))


def _floor(call: Call, result: Fact) -> np.ndarray:
    def floor(element: Any) -> Any:
        if isinstance(element, Scaled) and element.factor > 0:
            return Scaled(truncated(element), 1.0)
        return math.floor(element)

    return _each(floor, result, _content(call))


def _shape(call: Call, result: Fact) -> np.ndarray:
    shape: Any = (call.inputs[0] or Fact()).shape
    return objects(shape[call.attributes.get("start") : call.attributes.get("end")], result.shape)


def slices_of(call: Call, rank: int) -> tuple[slice, ...]:
    """What a Slice takes of each axis. Raises TypeError unless that is constant."""
    starts, ends = call.operand(1, "starts"), call.operand(2, "ends")
    axes = call.operand(3, "axes", range(len(starts)))
    steps = call.operand(4, "steps", [1] * len(starts))
    slices = [slice(None)] * rank
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        slices[axis] = slice(*bounds)
    return tuple(slices)


def _gather(call: Call, result: Fact) -> np.ndarray:
    indices = np.array(call.operand(1, "indices"), np.int64)
    return _content(call).take(indices, call.attributes.get("axis", 0)).reshape(result.shape)


def _fill(call: Call, result: Any) -> np.ndarray:
    value = call.attributes.get("value")
    return np.full(result.shape, 0.0 if value is None else value.numpy().item(), object)


def _reshaped(call: Call, result: Fact) -> np.ndarray:
    return _content(call).reshape(result.shape)


def _range(call: Call, result: Fact) -> np.ndarray:
    (start,), (step,) = call.operand(0, "start"), call.operand(2, "delta")
    count: Any = result.shape
    return _each(lambda i: start + i * step, result, objects(range(*count), count))


RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# Each takes the output's type and shape, which is small, and may fail as a shape rule may.
RULES: dict[str, Callable[[Call, Any], np.ndarray]] = {
    **dict.fromkeys(("Add", "Div", "Mul", "Sub"), _arithmetic),
    **dict.fromkeys(RESHAPES, _reshaped),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": lambda call, _: np.concatenate(
        [_content(call, i) for i in range(len(call.inputs))], call.attributes["axis"]
    ),
    "ConstantOfShape": _fill,
    "Expand": lambda call, result: np.broadcast_to(_content(call), result.shape),
    "Floor": _floor,
    "Gather": _gather,
    "Range": _range,
    "Shape": _shape,
    "Slice": lambda call, _: _content(call)[slices_of(call, _content(call).ndim)],
    "Transpose": lambda call, _: _content(call).transpose(call.attributes.get("perm")),
}
