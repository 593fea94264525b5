"""The inputs to compare on: the given ones, and seeded ones at other sizes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from unpool.errors import UnpoolError
from unpool.parity.comparison import TOLERANCES
from unpool.parity.reference import Feed

Shapes = dict[str, tuple[int, ...]]
_TURNS = 7
# PyTorch writes a size that is tied to another as `8*h` or `2*h + 1`.
_LINEAR = re.compile(r"(?:([1-9]\d*)\*)?([A-Za-z_]\w*)(?: ([+-] \d+))?")


class Port(NamedTuple):
    """An input of the model. A dynamic size is a name, or None."""

    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None


def _array(given: Any) -> np.ndarray:
    if hasattr(given, "detach"):
        from unpool.parity.torch_reference import to_numpy

        return to_numpy(given)
    on_gpu = hasattr(given, "__cuda_array_interface__")
    try:
        return np.asarray(given.get() if on_gpu else given, order="C")
    except ValueError as error:
        raise UnpoolError(f"an input is not an array: {error}") from error


def given_feed(ports: Mapping[str, Port], given: Mapping[str, Any] | Iterable[Any]) -> Feed:
    """Checked against the model's inputs, and in their order."""
    if not isinstance(given, Mapping):
        if len(given := list(given)) != len(ports):
            raise UnpoolError(f"the model takes {list(ports)}, but {len(given)} inputs were given")
        given = dict(zip(ports, given, strict=True))
    if set(given) != set(ports):
        raise UnpoolError(f"the model takes {list(ports)}, not {list(given)}")
    feed = {name: _array(given[name]) for name in ports}
    for name, (dtype, shape) in ports.items():
        array = feed[name]
        if array.dtype != dtype:
            raise UnpoolError(f"input {name!r} must be {dtype}, not {array.dtype}")
        if shape is not None and (
            len(shape) != array.ndim
            or any(isinstance(d, int) and d != n for d, n in zip(shape, array.shape, strict=True))
        ):
            raise UnpoolError(f"input {name!r} must be {list(shape)}, not {list(array.shape)}")
    return feed


def _varied(size: int, axis: int, unit: int, turn: int) -> int:
    """A size counted in `unit`s: as it is, then odd, then rounder for models that refuse that."""
    if axis == 0:
        return (size, size + 1, 1, size, size, size, size)[turn]
    step = max(32 // unit, 1)
    return size + (0, 2 * axis + 1, step, 8, step, size, 3 * size)[turn]


def _size(dim: str | None, axis: int, usual: int, turn: int, bound: dict[Any, int]) -> int:
    """Axes of one name stay equal, as do unnamed ones of equal position and size."""
    key: Any = dim or (axis, usual)
    unit, offset = 1, 0
    if linear := _LINEAR.fullmatch(dim or ""):
        unit, key, offset = int(linear[1] or 1), linear[2], int((linear[3] or "0").replace(" ", ""))
    bound.setdefault(key, _varied(max((usual - offset) // unit, 1), axis, unit, turn))
    return bound[key] * unit + offset


def shapes_to_try(ports: Mapping[str, Port], given: Feed | None) -> Iterator[Shapes]:
    for turn in range(_TURNS):
        shapes: Shapes = {}
        bound: dict[Any, int] = {}
        for name, (_, dims) in ports.items():
            if given:
                usual = given[name].shape
            elif dims is None:
                raise UnpoolError(f"the model does not give the rank of {name!r}, so give inputs")
            else:
                usual = tuple(32 + 16 * (axis % 2) if axis else 2 for axis in range(len(dims)))
            shapes[name] = tuple(
                dim if isinstance(dim, int) else _size(dim, axis, usual[axis], turn, bound)
                for axis, dim in enumerate(usual if dims is None else dims)
            )
        yield shapes


def feeds(
    ports: Mapping[str, Port], shapes: Iterable[Shapes], given: Feed | None, seed: int
) -> Iterator[Feed]:
    """The given inputs if any, and then one feed for each new set of shapes."""
    rng = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        dtype = ports[name].dtype
        if given and given[name].shape == shape:
            return given[name]
        if given and given[name].size:  # its values are known to be in range
            return rng.choice(given[name].ravel(), shape)
        if dtype.name in TOLERANCES:
            return np.asarray(rng.standard_normal(shape), dtype)
        if dtype.kind not in "iub":
            raise UnpoolError(f"input {name!r} has the type {dtype}, so give inputs")
        # Bytes are likely pixels; wider integers may be indices.
        return np.asarray(rng.integers(0, 128 if dtype.name.endswith("int8") else 2, shape), dtype)

    seen = []
    if given is not None:
        seen.append({name: array.shape for name, array in given.items()})
        yield given
    for each in shapes:
        if each not in seen:
            seen.append(each)
            yield {name: draw(name, shape) for name, shape in each.items()}
