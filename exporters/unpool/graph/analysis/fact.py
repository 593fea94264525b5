"""What is known about one value, and about one use of an operator."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from unpool.graph.analysis.symbols import Size, result_of

MAX_CONTENT = 64  # elements

Shape: TypeAlias = tuple[Size, ...]


class Fact(NamedTuple):
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # The elements of a small int64 or float tensor, as objects: numbers, `Symbol`s or `Scaled`s.
    content: np.ndarray | None = None

    @property
    def elements(self) -> list[Any] | None:
        return None if self.content is None else self.content.ravel().tolist()

    @property
    def numbers(self) -> list[Any] | None:
        """The elements, if they are all constants."""
        elements = self.elements
        return elements if elements is not None and is_static(elements) else None


class Call(NamedTuple):
    op_type: str
    opset: int
    inputs: list[Fact | None]  # None for one that is left out
    attributes: dict[str, Any]

    def input(self, index: int) -> Fact | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def operand(self, index: int, name: str, default: Any = None) -> Any:
        """The numbers of a constant input, which older opsets have as the attribute `name`.

        None if the input is not constant; `default` if there is neither.
        """
        if name in self.attributes:
            return list(self.attributes[name])
        fact = self.input(index)
        return default if fact is None else fact.numbers


def annotation(shape: Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([n if isinstance(n, int) else None for n in shape])


def is_static(sizes: Sequence[Any] | None) -> bool:
    return sizes is not None and all(isinstance(n, int | float) for n in sizes)


def is_small(shape: Any) -> bool:
    return (
        is_static(shape)
        and min(shape, default=0) >= 0
        and (max(shape, default=0) <= MAX_CONTENT and math.prod(shape) <= MAX_CONTENT)
    )


def product(sizes: Sequence[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def objects(elements: Sequence[Any], shape: Any) -> np.ndarray:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def common(facts: Sequence[Fact]) -> Fact:
    """What holds for each of several values. Sizes that are equal in each stay equal."""
    first, shapes = facts[0], [fact.shape for fact in facts if fact.shape is not None]
    dtype = first.dtype if all(fact.dtype == first.dtype for fact in facts) else None
    if len(shapes) < len(facts) or len(set(map(len, shapes))) > 1:
        return Fact(dtype)
    shape = tuple(
        sizes[0] if len(set(sizes)) == 1 else result_of("one of", *sizes)
        for sizes in zip(*shapes, strict=True)
    )
    same = all((f.shape, f.elements) == (first.shape, first.elements) for f in facts)
    return Fact(dtype, shape, first.content if same else None)
