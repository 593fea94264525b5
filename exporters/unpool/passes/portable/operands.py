"""The operands of one `ai.unpool` node, as its lowering sees them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from unpool.graph.nodes import UnpoolNode, Window
from unpool.passes.portable.tensor import FLOAT, Emitter, Size, Tensor


def span(window: Window, count: Size) -> Size:
    """Return how many positions `count` windows cover, pads included."""
    return (count - 1) * window.stride + window.extent


class Pooled(NamedTuple):
    """Indices that a sliding pool of this graph gave, so that each lies in its own window."""

    indices: Tensor  # int32, flat
    windows: list[Window]
    sizes: list[Size]
    counts: list[Size]

    def read_by(self, emit: Emitter) -> "Pooled":
        """Return the same, for expressions whose nodes belong to another operator."""
        sizes, counts = ([*map(emit.adopt, each)] for each in (self.sizes, self.counts))
        return Pooled(emit.adopt(self.indices), self.windows, sizes, counts)


@dataclass
class Operands:
    """What a lowering works from. The tensors are channels-first: the spatial axes come last."""

    emit: Emitter
    view: UnpoolNode
    x: Tensor
    rank: int | None  # of `x`, if it is proven
    dtype: ir.DataType  # of the node's own input; `x` may have been widened
    sizes: list[Size]  # of the spatial axes of `x`
    output_sizes: list[Size]
    indices: Tensor | None = None
    size: Tensor | None = None  # `output_sizes` as a vector, if an input holds them
    pooled: Pooled | None = None  # what is known of the indices that it reads or gives
    has_pool_size: bool = False  # whether the planes that its indices point into are that pool's
    has_elements: bool = False  # whether `x` is proven not to be empty
    has_floor: bool = False  # whether no sum of the elements of `x` can be -inf
    is_only_summed: bool = False  # whether the output's readers hide a zero's sign and a NaN's bits
    is_ordinary: Tensor | None = None  # whether ONNX's own pool is exact for `x`, and its output
    factors: tuple[int, ...] = ()  # each output size over its input size, if proven whole; else 0

    @property
    def axes(self) -> range:
        return range(-len(self.sizes), 0)

    @property
    def is_image(self) -> bool:
        """Whether `x` is [N, C, spatial...], the only form that ONNX's pools take."""
        return self.rank == len(self.sizes) + 2

    def equal_windows(self) -> list[int]:
        """Return the lengths of an adaptive pool's windows if they are static and all alike."""
        lengths = [
            n // count
            for n, count in zip(self.sizes, self.output_sizes, strict=True)
            if isinstance(n, int) and isinstance(count, int) and count and n % count == 0
        ]
        return lengths if len(lengths) == len(self.sizes) else []

    def grid(self, vectors: list[Tensor]) -> list[Tensor]:
        """Return each vector laid along its own spatial axis."""
        return [v.along(axis) for v, axis in zip(vectors, self.axes, strict=True)]

    def flat(self, tensor: Tensor, sizes: list[Size]) -> Tensor:
        """Return `tensor`, which has the planes of `x`, with one axis for these spatial sizes."""
        if self.emit.builder.opset >= 14:  # or `shaped` could not bring back an empty outer axis
            return tensor.apply("Flatten", axis=-len(sizes))
        return tensor.reshape(self.x.shape_ending(len(sizes), self.emit.vector(volume(sizes))))

    def terms(self) -> Tensor:
        """Return `x` with flat planes, in the type that it is summed in."""
        flat = self.flat(self.x, self.sizes)
        return flat.cast(FLOAT) if flat.dtype.bitwidth < 32 else flat

    def zeros(self, dtype: ir.DataType) -> Tensor:
        """Return zeros in the output's shape."""
        return self.emit.tensor(0.0, dtype).apply("Expand", self._output_shape())

    def shaped(self, flat: Tensor) -> Tensor:
        """Return flat planes in the output's shape."""
        return flat.reshape(self._output_shape())

    def _output_shape(self) -> Tensor:
        sizes = self.emit.vector(*self.output_sizes) if self.size is None else self.size
        return self.x.shape_ending(len(self.sizes), sizes)


def volume(sizes: list[Any]) -> Size:
    return math.prod(sizes)


def coordinates(positions: Tensor, sizes: list[Size]) -> list[Tensor]:
    """Split row-major positions by axis. The first coordinate takes whatever is too large."""
    result = []
    for size in sizes[:0:-1]:
        rest = positions // size
        result.append(positions - rest * size)
        positions = rest
    return [positions, *result[::-1]]


def position(parts: Sequence[Any], sizes: list[Size]) -> Any:
    """The inverse of `coordinates`. The result is a number if all operands are."""
    result = parts[0]
    for part, size in zip(parts[1:], sizes[1:], strict=True):
        result = result * size + part
    return result
