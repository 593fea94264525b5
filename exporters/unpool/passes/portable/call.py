"""One `ai.unpool` node, as its lowering sees it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from unpool.passes.portable.tensor import FLOAT, Emitter, Size, Tensor


class Window(NamedTuple):
    """A sliding window along one axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def span(self, count: Size) -> Size:
        """How many positions `count` windows cover, pads included."""
        return (count - 1) * self.stride + self.reach


class Pooled(NamedTuple):
    """Indices that a sliding pool of this graph gave, so that each lies in its own window."""

    indices: Tensor  # int32, flat
    windows: list[Window]
    sizes: list[Size]
    counts: list[Size]

    def read_by(self, emit: Emitter) -> "Pooled":
        """The same, for expressions whose nodes belong to another operator."""

        def moved(size: Any) -> Any:
            return Tensor(emit, size.value, size.dtype) if isinstance(size, Tensor) else size

        sizes, counts = ([*map(moved, each)] for each in (self.sizes, self.counts))
        return Pooled(moved(self.indices), self.windows, sizes, counts)


@dataclass
class Call:
    """Its tensors are channels-first: the spatial axes come last."""

    emit: Emitter
    attributes: dict[str, Any]
    x: Tensor
    sizes: list[Size]  # of the spatial axes of `x`
    output_sizes: list[Size]
    indices: Tensor | None = None
    pooled: Pooled | None = None  # what is known of the indices that it reads or gives

    @property
    def axes(self) -> range:
        return range(-len(self.sizes), 0)

    def per_axis(self, name: str, default: Any) -> list[Any]:
        return self.attributes.get(name, [default] * len(self.sizes))

    @property
    def pads(self) -> list[tuple[int, int]]:
        rank = len(self.sizes)
        pads = self.attributes.get("pads", [0] * 2 * rank)
        return list(zip(pads[:rank], pads[rank:], strict=True))

    @property
    def windows(self) -> list[Window]:
        kernels = self.attributes["kernel_shape"]
        strides, dilations = self.attributes.get("strides", kernels), self.per_axis("dilations", 1)
        axes = zip(kernels, strides, dilations, self.pads, strict=True)
        return [Window(kernel, stride, dilation, *pads) for kernel, stride, dilation, pads in axes]

    def grid(self, vectors: list[Tensor]) -> list[Tensor]:
        """Each vector along its own spatial axis."""
        return [v.unsqueeze(*range(1, -axis)) for v, axis in zip(vectors, self.axes, strict=True)]

    def flat(self, tensor: Tensor, sizes: list[Size]) -> Tensor:
        """`tensor` with the leading axes of `x`, and one axis for a plane of these sizes."""
        return tensor.reshape(self.x.shape_ending(len(sizes), volume(sizes)))

    def terms(self) -> Tensor:
        """`x`, flat, in the type that it is summed in."""
        flat = self.flat(self.x, self.sizes)
        return flat.cast(FLOAT) if flat.dtype.bitwidth < 32 else flat

    def zeros(self, dtype: ir.DataType) -> Tensor:
        """In the output's shape."""
        return self.emit.tensor(0.0, dtype).apply("Expand", self._output_shape())

    def shaped(self, flat: Tensor) -> Tensor:
        """Flat planes in the output's shape."""
        return flat.reshape(self._output_shape())

    def _output_shape(self) -> Tensor:
        return self.x.shape_ending(len(self.sizes), *self.output_sizes)


def volume(sizes: list[Any]) -> Size:
    return math.prod(sizes)


def coordinates(positions: Tensor, sizes: list[Size]) -> list[Tensor]:
    """Row-major positions, axis by axis. The first coordinate takes whatever is too large."""
    result = []
    for size in sizes[:0:-1]:
        rest = positions // size
        result.append(positions - rest * size)
        positions = rest
    return [positions, *result[::-1]]


def position(parts: list[Tensor], sizes: list[Size]) -> Tensor:
    """The inverse of `coordinates`."""
    result = parts[0]
    for part, size in zip(parts[1:], sizes[1:], strict=True):
        result = result * size + part
    return result
