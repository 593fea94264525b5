"""The inputs to compare on: the given ones, and seeded ones that exercise more of the model."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

import numpy as np

from unpool.errors import UnpoolError
from unpool.io.feeds import Feed, InputSpec, check_shape, example_shape, random_array

# The shape of each input. For an input that holds sizes, an array of its values.
Shapes = Mapping[str, tuple[int, ...] | np.ndarray]
Specs = Mapping[str, InputSpec]
_ATTEMPTS = 7
_FEW = 5
# A single integer may be a loop count or an index, and a single boolean may choose a branch.
_SINGLE_INTEGERS = (3, 2, 1, 0, 1, 1, 0)
# PyTorch writes a size that is tied to another as `8*h` or `2*h + 1`.
_LINEAR = re.compile(r"(?:([1-9]\d*)\*)?([A-Za-z_]\w*)(?: ([+-] \d+))?")


def _varied(size: int, axis: int, unit: int, attempt: int, halvings: int) -> int:
    """Vary a size counted in `unit`s: not at all, then to an odd one, then to rounder ones."""
    if axis == 0:
        return (size, size + 1, 1, size, size, size, size)[attempt]
    odd, step = (2 * axis + 1) >> halvings | 1, max((32 >> halvings) // unit, 1)
    return size + (0, odd, step, 8, step, size, 3 * size)[attempt]


def _size(
    dim: str | None, axis: int, usual: int, attempt: int, halvings: int, chosen: dict[object, int]
) -> int:
    """Axes of one name stay equal here, as do unnamed ones of equal position and size."""
    key: object = dim or (axis, usual)
    unit, offset = 1, 0
    if linear := _LINEAR.fullmatch(dim or ""):
        unit, key, offset = int(linear[1] or 1), linear[2], int((linear[3] or "0").replace(" ", ""))
    size = max((usual - offset) // unit, 1)
    chosen.setdefault(key, _varied(size, axis, unit, attempt, halvings))
    return chosen[key] * unit + offset


def varied_shapes(specs: Specs, given: Feed | None, halvings: int = 0) -> Iterator[Shapes]:
    """Yield shapes for the dynamic axes, starting from those of the given inputs.

    `halvings` is that of `example_shape`, and also makes the steps between the shapes smaller.
    """
    for attempt in range(_ATTEMPTS):
        shapes = {}
        chosen: dict[object, int] = {}
        for name, spec in specs.items():
            usual = given[name].shape if given else example_shape(name, spec, halvings)
            shapes[name] = tuple(
                dim
                if isinstance(dim, int)
                else _size(dim, axis, usual[axis], attempt, halvings, chosen)
                for axis, dim in enumerate(usual if spec.shape is None else spec.shape)
            )
        yield shapes


def unequal_shapes(specs: Specs, base: Feed) -> Iterator[Shapes]:
    """Yield shapes in which axes of one name differ, since no runtime enforces that they agree.

    The first of them changes all such axes but the batch, and the others one name each.
    """
    seen: Counter[object] = Counter()
    repeats: dict[tuple[str, int], object] = {}
    for name, spec in specs.items():
        for axis, dim in enumerate(spec.shape or ()):
            if not isinstance(dim, int):
                seen[key := dim or (axis, base[name].shape[axis])] += 1
                if seen[key] > 1:
                    repeats[name, axis] = key
    groups = [{place for place in repeats if place[1]}]
    groups += [{p for p, key in repeats.items() if key == each} for each in seen if seen[each] > 1]
    for group in filter(None, groups):
        yield {
            name: tuple(size + ((name, axis) in group) for axis, size in enumerate(array.shape))
            for name, array in base.items()
        }


def requested_shapes(
    specs: Specs, given: Feed | None, requests: Iterable[Mapping[str, Sequence[int]]]
) -> Iterator[Shapes]:
    """Check the shapes that a user asked for, and add those of the inputs that they leave out."""
    for request in requests:
        if not isinstance(request, Mapping) or not set(request) <= set(specs):
            raise UnpoolError(f"shapes are given by the inputs' names {list(specs)}, not {request}")
        others = {name: spec for name, spec in specs.items() if name not in request}
        filled = next(varied_shapes(others, given))
        yield {
            name: _requested(name, spec, request[name]) if name in request else filled[name]
            for name, spec in specs.items()
        }


def _requested(name: str, spec: InputSpec, numbers: Sequence[int]) -> tuple[int, ...] | np.ndarray:
    """As in trtexec, the numbers for an input that holds sizes are its values."""
    if np.ndim(numbers) != 1 or not all(
        isinstance(n, int | np.integer) and n >= 0 for n in numbers
    ):
        raise UnpoolError(f"the shape of {name!r} must be whole numbers, not {numbers}")
    if spec.dtype.kind == "i" and spec.shape == (len(numbers),):
        return np.array(numbers, spec.dtype)
    if spec.dtype.kind == "i" and spec.shape == () and len(numbers) == 1:
        return np.array(numbers[0], spec.dtype)
    check_shape(name, spec, numbers)
    return tuple(numbers)


class FeedMaker:
    """Draws feeds from a seed, and never makes the same case twice."""

    def __init__(self, specs: Specs, given: Feed | None, seed: int) -> None:
        self._specs, self._given, self._rng = specs, given, np.random.default_rng(seed)
        self._made = [] if given is None else [label_of(given)]

    def feeds(self, shapes: Iterable[Shapes]) -> Iterator[Feed]:
        for attempt, each in enumerate(shapes):
            feed = {name: self._array(name, shape, attempt) for name, shape in each.items()}
            if label_of(feed) not in self._made:
                self._made.append(label_of(feed))
                yield feed

    def _array(self, name: str, shape: tuple[int, ...] | np.ndarray, attempt: int) -> np.ndarray:
        if isinstance(shape, np.ndarray):
            return shape
        spec = self._specs[name]
        if self._given and (given := self._given[name]).size:
            return _resized(given, shape)
        if prod(shape) == 1 and spec.dtype.kind in "iub":
            number = _SINGLE_INTEGERS[attempt % _ATTEMPTS]
            return np.full(shape, number % 2 if spec.dtype.kind == "b" else number, spec.dtype)
        return random_array(name, spec, shape, self._rng)


def _resized(given: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Crop or repeat an input, which keeps the range and the structure that a model expects."""
    if given.ndim != len(shape):
        return np.resize(given, shape)
    array = given
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    for i in range(len(given), len(array)) if array.ndim > 1 else ():
        array[i] = np.roll(array[i], i, -1)  # equal samples would hide a mix-up within the batch
    return array


def label_of(feed: Feed) -> str:
    """Describe a feed by its shapes, and by the values of a few integers or booleans."""
    return ", ".join(
        f"{name}={','.join(map(str, array.ravel()))}"
        if 0 < array.size <= (_FEW if array.ndim == 1 else 1) and array.dtype.kind in "iub"
        else "x".join(map(str, array.shape)) or "scalar"
        for name, array in feed.items()
    )
