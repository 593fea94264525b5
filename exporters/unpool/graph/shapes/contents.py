"""Following the elements of small tensors through the operators that compute shapes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.shapes.constants import RESHAPES
from unpool.graph.shapes.info import NodeInfo, TensorInfo, is_static, object_array, product
from unpool.graph.shapes.symbols import Scaled, Symbol, origin_of, result_of, truncated

INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
TYPES = (*INTEGERS, ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


def _content(node: NodeInfo, index: int = 0) -> Any:
    content = node.input(index).content
    if content is None:
        raise LookupError
    return content


def _each(function: Callable[..., Any], result: TensorInfo, *arrays: np.ndarray) -> np.ndarray:
    """Return `function` of each element, its constant results rounded to the output's type."""
    assert result.dtype is not None
    to_type = result.dtype.numpy().type
    values = [function(*elements) for elements in np.broadcast(*arrays)]
    with np.errstate(all="raise"):
        values = [to_type(v).item() if isinstance(v, int | float) else v for v in values]
    return object_array(values, result.shape)


def _arithmetic(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    def of_integers(a: Any, b: Any) -> Any:
        if node.op_type != "Div":
            return _ARITHMETIC[node.op_type](a, b)
        if isinstance(a, int) and isinstance(b, int):
            return abs(a) // abs(b) * (1 if a * b > 0 else -1)
        # Div rounds towards zero. That is down for a size that is divided into parts.
        is_size = isinstance(a, Symbol) and all(n > 0 for atoms, n in a.terms if atoms)
        return a // b if is_size and isinstance(b, int) and b > 0 else result_of("Div", a, b)

    def of_floats(a: Any, b: Any) -> Any:
        if isinstance(a, float) and isinstance(b, float):
            return _ARITHMETIC.get(node.op_type, operator.truediv)(a, b)
        match node.op_type, a, b:
            case ("Mul", Scaled(size, 1.0), float(by)) | ("Mul", float(by), Scaled(size, 1.0)):
                return Scaled(size, by)
        raise LookupError

    function = of_integers if result.dtype in INTEGERS else of_floats
    return _each(function, result, _content(node), _content(node, 1))


def _cast(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    def cast(element: Any) -> Any:
        if result.dtype in INTEGERS:
            return truncated(element) if isinstance(element, Scaled) else element
        if isinstance(element, int | float):
            return element
        if result.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            raise LookupError  # the type cannot hold every size
        return Scaled(element, 1.0) if isinstance(element, Symbol) else element

    return _each(cast, result, _content(node))


def _floor(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    def floor(element: Any) -> Any:
        if isinstance(element, Scaled) and element.factor > 0:
            return Scaled(truncated(element), 1.0)
        return math.floor(element)

    return _each(floor, result, _content(node))


def _equal(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    def equal(a: Any, b: Any) -> bool:
        if a == b or is_static([a, b]):
            return bool(a == b)
        if any(n == -1 and origin_of(size) == ("size",) for size, n in ((a, b), (b, a))):
            return False  # the test with which exporters look for the -1 in a shape
        raise LookupError

    return _each(equal, result, _content(node), _content(node, 1))


def _where(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    condition, yes, no = (_content(node, i) for i in range(3))
    return np.where(condition.astype(bool), yes, no)


def _of_numbers(function: Callable[..., Any]) -> Callable[[NodeInfo, TensorInfo], np.ndarray]:
    """Return the rule of an elementwise operator that is only followed on constants."""

    def rule(node: NodeInfo, result: TensorInfo) -> np.ndarray:
        if any(node.input(i).numbers is None for i in range(len(node.inputs))):
            raise LookupError
        return _each(function, result, *(_content(node, i) for i in range(len(node.inputs))))

    return rule


def _modulo(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    function = math.fmod if node.attributes.get("fmod") else operator.mod
    return _of_numbers(function)(node, result)


def _product(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    if result.dtype not in INTEGERS or node.attributes.get("noop_with_empty_axes"):
        raise LookupError
    return object_array([product(_content(node).ravel().tolist())], result.shape)


def _shape(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    shape: Any = node.input().shape
    return object_array(
        shape[node.attributes.get("start") : node.attributes.get("end")], result.shape
    )


def slices_of(node: NodeInfo, rank: int) -> tuple[slice, ...]:
    """Return what a Slice takes of each axis. Raises TypeError unless that is constant."""
    starts, ends = node.operand(1, "starts"), node.operand(2, "ends")
    axes = node.operand(3, "axes", range(len(starts)))
    steps = node.operand(4, "steps", [1] * len(starts))
    slices = [slice(None)] * rank
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        slices[axis] = slice(*bounds)
    return tuple(slices)


def split(node: NodeInfo, results: list[Any]) -> list[TensorInfo]:
    """Return the outputs of a Split, given without their content, with it."""
    axis = node.attributes.get("axis", 0)
    ends = np.cumsum([result.shape[axis] for result in results])
    parts = np.split(_content(node), ends[:-1], axis)
    return [result._replace(content=part) for result, part in zip(results, parts, strict=True)]


def _gather(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    indices = np.array(node.operand(1, "indices"), np.int64)
    return _content(node).take(indices, node.attributes.get("axis", 0)).reshape(result.shape)


def _fill(node: NodeInfo, result: Any) -> np.ndarray:
    value = node.attributes.get("value")
    return np.full(result.shape, 0.0 if value is None else value.numpy().item(), object)


def _reshaped(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    return _content(node).reshape(result.shape)


def _range(node: NodeInfo, result: TensorInfo) -> np.ndarray:
    (start,), (step,) = node.operand(0, "start"), node.operand(2, "delta")
    count: Any = result.shape
    return _each(lambda i: start + i * step, result, object_array(range(*count), count))


# Each takes the output's type and shape, which is small, and may fail as a shape rule may.
RULES: dict[str, Callable[[NodeInfo, Any], np.ndarray]] = {
    **dict.fromkeys(("Add", "Div", "Mul", "Sub"), _arithmetic),
    **dict.fromkeys(RESHAPES, _reshaped),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": lambda node, _: np.concatenate(
        [_content(node, i) for i in range(len(node.inputs))], node.attributes["axis"]
    ),
    "ConstantOfShape": _fill,
    "Equal": _equal,
    "Where": _where,
    "Mod": _modulo,
    "ReduceProd": _product,
    "Size": lambda node, _: object_array([product(node.input().shape)], ()),  # type: ignore[arg-type]
    "Abs": _of_numbers(abs),
    "Ceil": _of_numbers(math.ceil),
    "Greater": _of_numbers(operator.gt),
    "Less": _of_numbers(operator.lt),
    "Max": _of_numbers(lambda *numbers: max(numbers)),
    "Min": _of_numbers(lambda *numbers: min(numbers)),
    "Neg": _of_numbers(operator.neg),
    "Not": _of_numbers(operator.not_),
    "Expand": lambda node, result: np.broadcast_to(_content(node), result.shape),
    "Floor": _floor,
    "Gather": _gather,
    "Range": _range,
    "Shape": _shape,
    "Slice": lambda node, _: _content(node)[slices_of(node, _content(node).ndim)],
    "Transpose": lambda node, _: _content(node).transpose(node.attributes.get("perm")),
}
