"""The operators that read indices: unpooling, its gradient, and the gradients of the pools.

    before:  y = IndexedUnpool(values, indices)
    after:   y = ScatterElements(zeros, indices, values), if a pool of this graph gave the indices

Only the windows over a place can have chosen it then, so a few comparisons find the duplicates.
With other indices a Loop finds which element lands on each place, and a gather fetches it.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from functools import reduce

from unpool.passes.portable.guards import Checked, check_indices
from unpool.passes.portable.operands import Operands, Pooled, coordinates, position, volume
from unpool.passes.portable.tensor import (
    FLOAT,
    INT32,
    STANDARD_TYPES,
    Size,
    Tensor,
    maximum,
    minimum,
)

_MOST_WINDOWS = 27  # over one place, each asked by nodes of its own


def _overlaps(pooled: Pooled) -> list[int]:
    return [-(-window.extent // window.stride) for window in pooled.windows]


def _nearby(node: Operands) -> Pooled | None:
    pooled = node.pooled
    return pooled if pooled and math.prod(_overlaps(pooled)) <= _MOST_WINDOWS else None


def _within_plane(node: Operands, plane: Size) -> bool:
    """Return whether the indices are proven to be less than `plane`."""
    if node.pooled is None or node.has_pool_size:
        return node.pooled is not None
    pooled_plane = volume(node.pooled.sizes)
    return isinstance(plane, int) and isinstance(pooled_plane, int) and pooled_plane <= plane


def _checked(node: Operands, plane: Size, sizes: list[Size] | None = None) -> Checked:
    """Return the indices, flat. They point into `plane` places. `sizes` default to `x`'s."""
    assert node.indices is not None
    flat = node.flat(node.x, node.sizes)
    shape = flat.shape_ending(1, node.emit.vector(volume(sizes))) if sizes else flat.shape()
    indices = (node.pooled.indices if node.pooled else node.indices).reshape(shape)
    if _within_plane(node, plane):
        return Checked(indices, node.emit.tensor(0.0, FLOAT))
    return check_indices(indices, plane, node.x)


def _ask_windows(pooled: Pooled, indices: Tensor, plane: Size) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the number of each window over a place, in order, and whether it chose that place."""
    places = indices.emit.range(plane)
    choices = []
    for at, window, count, overlap in zip(
        coordinates(places, pooled.sizes),
        pooled.windows,
        pooled.counts,
        _overlaps(pooled),
        strict=True,
    ):
        last = minimum((at + window.pad_begin) // window.stride, count - 1)
        choices.append([last - back for back in reversed(range(overlap))])
    wanted = places.cast(INT32)
    for parts in itertools.product(*choices):
        number, asked = position(parts, pooled.counts), wanted
        for part, choice in zip(parts, choices, strict=True):
            if part is not choice[-1]:  # there may be no such window
                missing = part < 0
                number, asked = missing.where(0, number), missing.where(-1, asked)
        yield number, indices.take(-1, number).equals(asked)


def _numbers(indices: Tensor, count: Size) -> Tensor:
    """Return for each of the `count` indices of a plane which one it is."""
    return indices.emit.range(count, dtype=INT32).apply("Expand", indices.shape())


def _last_writers(indices: Tensor, count: Size, plane: Size) -> Tensor:
    """Return for each place the last of the `count` elements with that index, or -1.

    TensorRT has no scatter with a reduction, and a plain one keeps any of the writes to a place.
    So those elements that are later than the one that stayed write again, until there are none.
    Place `plane` takes the writes of all others.
    """
    emit = indices.emit
    numbers, nowhere = _numbers(indices, count), emit.int32(plane)

    def write(writers: Tensor, targets: Tensor) -> list[Tensor]:
        writers = writers.put(targets, numbers)
        again = (numbers > writers.pick(-1, targets)) & (targets < nowhere)
        return [again.any(), writers, again.where(targets, nowhere)]

    start = [indices.full(maximum(plane + 1, count), -1, INT32), indices]
    return emit.loop((indices < nowhere).any(), start, write)[0].slice(-1, 0, plane + 1)


def _distinct(pooled: Pooled, indices: Tensor, plane: Size) -> Tensor:
    """Return a pool's indices, with `plane` for each that a later window has chosen too."""
    shifts = []  # from a window's number to that of each later one that overlaps it
    for steps in itertools.product(*(range(1 - n, n) for n in _overlaps(pooled))):
        if steps > (0,) * len(steps):
            shift = position(steps, pooled.counts)
            # On a short axis a step back can cancel one forward. Comparing too much does no harm.
            shifts.append(maximum(shift, 1) if min(steps) < 0 else shift)
    if not shifts:
        return indices
    count = volume(pooled.counts)
    padded = indices.apply("Concat", indices.full(shifts[-1], -1, INT32), axis=-1)
    same = (padded.slice(-1, shift, shift + count).equals(indices) for shift in shifts)
    return reduce(operator.or_, same).where(indices.emit.int32(plane), indices)


def unpool(node: Operands) -> list[Tensor]:
    count, plane = volume(node.sizes), volume(node.output_sizes)
    indices, zero = _checked(node, plane)
    values, pooled, absent = node.flat(node.x, node.sizes), _nearby(node), node.emit.int32(count)

    def scattered(pooled: Pooled, updates: Tensor, fill: Tensor) -> Tensor:
        """Place `plane` takes the writes that are not to count."""
        places = indices.full(maximum(plane + 1, count), fill, fill.dtype)
        return places.put(_distinct(pooled, indices, plane), updates).slice(-1, 0, plane)

    if pooled and values.dtype in STANDARD_TYPES:
        if max(_overlaps(pooled)) > 1 or not _within_plane(node, plane):
            return [node.shaped(scattered(pooled, values, zero.cast(values.dtype)))]
        zeros = node.flat(node.zeros(values.dtype), node.output_sizes)
        return [node.shaped(zeros.put(indices, values))]
    if pooled:
        writers = scattered(pooled, _numbers(indices, count), absent)
    else:
        writers = _last_writers(indices, count, plane).slice(-1, 0, -1)
        writers = (writers < 0).where(absent, writers)
    return [node.shaped(values.append(zero).pick(-1, writers))]


def unpool_grad(node: Operands) -> list[Tensor]:
    count, plane = volume(node.output_sizes), volume(node.sizes)
    indices, zero = _checked(node, plane, node.output_sizes)
    if pooled := _nearby(node):
        indices = _distinct(pooled, indices, plane)
    else:
        writers = _last_writers(indices, count, plane).pick(-1, indices)
        indices = writers.equals(_numbers(indices, count)).where(indices, node.emit.int32(plane))
    return [node.shaped(node.flat(node.x, node.sizes).append(zero).pick(-1, indices))]


def _sum_anywhere(dy: Tensor, checked: Checked, count: Size, plane: Size) -> Tensor:
    """Each round adds, for each place, the first element that is still to be added there."""
    emit = dy.emit
    # Reversed, the first element is the last writer. `append` gives the one that -1 stands for.
    backwards = count - 1 - emit.range(count)
    dy, indices = dy.gather(-1, backwards).append(0.0), checked.indices.gather(-1, backwards)
    numbers, absent, nowhere = emit.range(count, dtype=INT32), emit.int32(count), emit.int32(plane)

    def add(total: Tensor, waiting: Tensor) -> list[Tensor]:
        writers = _last_writers(waiting, count, plane)
        total += dy.pick(-1, (writers < 0).where(absent, writers))
        waiting = writers.pick(-1, waiting).equals(numbers).where(nowhere, waiting)
        return [(waiting < nowhere).any(), total, waiting]

    start = [dy.full(plane + 1, checked.zero.cast(dy.dtype), dy.dtype), indices]
    return emit.loop((indices < nowhere).any(), start, add)[0].slice(-1, 0, -1)


def pool_grad(node: Operands) -> list[Tensor]:
    count, plane = volume(node.sizes), volume(node.output_sizes)
    checked = _checked(node, plane)
    dy = node.terms()
    if pooled := _nearby(node):
        terms = [
            chose.where(dy.take(-1, number), 0.0)
            for number, chose in _ask_windows(pooled, checked.indices, plane)
        ]
        # A sum starts from +0. Optimisers would drop the addition of a scalar one.
        total = sum(terms, checked.zero.cast(dy.dtype).apply("Expand", node.emit.vector(plane)))
    else:
        total = _sum_anywhere(dy, checked, count, plane)
    return [node.shaped(total).cast(node.x.dtype)]
