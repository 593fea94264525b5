"""What is proven about one tensor, and about the operands of one node."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from unpool.graph.shapes.symbols import Size, result_of

MAX_CONTENT = 64  # The elements of tensors up to this size are followed through the graph.

Shape: TypeAlias = tuple[Size, ...]


class TensorInfo(NamedTuple):
    """What is proven about a tensor. None means that nothing is.

    Attributes:
        dtype: The element type.
        shape: One size per axis: an `int`, or a `Symbol` that is only known at run time.
        content: The elements of a small tensor, as an array of numbers, `Symbol`s and `Scaled`s.
    """

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    content: np.ndarray | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def elements(self) -> list[Any] | None:
        """The content as a flat list."""
        return None if self.content is None else self.content.ravel().tolist()

    @property
    def numbers(self) -> list[Any] | None:
        """The elements, if they are all constants."""
        elements = self.elements
        return elements if elements is not None and is_static(elements) else None


UNKNOWN = TensorInfo()


class NodeInfo(NamedTuple):
    """A node's attributes, and what is proven about its inputs. An absent input is None."""

    op_type: str
    opset: int
    inputs: list[TensorInfo | None]
    attributes: dict[str, Any]

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int = 0) -> TensorInfo:
        """Return what is proven about an input, which is nothing if it is absent."""
        return (self.inputs[index] if index < len(self.inputs) else None) or UNKNOWN

    def operand(self, index: int, name: str, default: Any = None) -> Any:
        """Return the numbers of a constant input, which older opsets have as attribute `name`.

        The result is None if the input is not constant, and `default` if there is neither.
        """
        if name in self.attributes:
            return list(self.attributes[name])
        return self.input(index).numbers if self.has_input(index) else default


def annotation(shape: Shape | None) -> ir.Shape | None:
    """Return a proven shape as a model file can hold it."""
    return None if shape is None else ir.Shape([n if isinstance(n, int) else None for n in shape])


def is_static(sizes: Sequence[Any] | None) -> bool:
    """Return whether all of these are known numbers."""
    return sizes is not None and all(isinstance(n, int | float) for n in sizes)


def is_small(shape: Any) -> bool:
    """Return whether the elements of a tensor of this shape are few enough to be followed."""
    return (
        shape is not None
        and all(isinstance(n, int) and 0 <= n <= MAX_CONTENT for n in shape)
        and math.prod(shape) <= MAX_CONTENT
    )


def product(sizes: Sequence[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def whole_ratio(large: Size, small: Size) -> int:
    """Return the positive whole number that `large / small` is proven to be, or else 0."""
    ratio = large // small if small != 0 else 0
    return ratio if isinstance(ratio, int) and ratio > 0 and small * ratio == large else 0


def object_array(elements: Sequence[Any], shape: Any) -> np.ndarray:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def shared_by(infos: Sequence[TensorInfo]) -> TensorInfo:
    """Return what holds for each of several tensors. Sizes that are equal in each stay equal."""
    first, shapes = infos[0], [info.shape for info in infos if info.shape is not None]
    dtype = first.dtype if all(info.dtype == first.dtype for info in infos) else None
    if len(shapes) < len(infos) or len(set(map(len, shapes))) > 1:
        return TensorInfo(dtype)
    shape = tuple(
        sizes[0] if len(set(sizes)) == 1 else result_of("one of", *sizes)
        for sizes in zip(*shapes, strict=True)
    )
    same = all((info.shape, info.elements) == (first.shape, first.elements) for info in infos)
    return TensorInfo(dtype, shape, first.content if same else None)
