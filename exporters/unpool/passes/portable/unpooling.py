"""The operators that read indices: unpooling, its gradient, and the gradients of the pools.

    before:  y = IndexedUnpool(values, indices)
    after:   y = ScatterElements(zeros, indices, values), if the indices are proven distinct

Otherwise each finds which element lands on each place, and then gathers. Where the indices come
from a pool of this graph, only the windows over a place can have chosen it.
"""

import itertools
import math
from collections.abc import Iterator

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


def _checked(node: Operands, sizes: list[Size], plane: Size) -> Checked:
    """Return the indices, flat. They have spatial `sizes`, and point into `plane` places."""
    assert node.indices is not None
    indices = node.flat(node.pooled.indices if node.pooled else node.indices, sizes)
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
        number, asked = position(list(parts), pooled.counts), wanted
        for part, choice in zip(parts, choices, strict=True):
            if part is not choice[-1]:  # there may be no such window
                missing = part < 0
                number, asked = missing.where(0, number), missing.where(-1, asked)
        yield number, indices.take(-1, number).equals(asked)


def _last_writers(indices: Tensor, count: Size, plane: Size) -> Tensor:
    """Return for each place the last of the `count` elements with that index, or -1.

    TensorRT has no scatter with a reduction, and a plain one keeps any of the writes to a place.
    So those elements that are later than the one that stayed write again, until there are none.
    Place `plane` takes the writes of all others.
    """
    emit = indices.emit
    numbers = emit.range(count).cast(INT32).apply("Expand", indices.shape())
    nowhere = emit.tensor(plane).cast(INT32)

    def write(writers: Tensor, targets: Tensor) -> list[Tensor]:
        writers = writers.put(targets, numbers)
        again = (numbers > writers.pick(-1, targets)) & (targets < nowhere)
        return [again.any(), writers, again.where(targets, nowhere)]

    start = [indices.full(maximum(plane + 1, count), -1, INT32), indices]
    return emit.loop((indices < nowhere).any(), start, write)[0].slice(-1, 0, plane + 1)


def unpool(node: Operands) -> list[Tensor]:
    count, plane = volume(node.sizes), volume(node.output_sizes)
    indices, zero = _checked(node, node.sizes, plane)
    distinct = node.pooled and max(_overlaps(node.pooled)) == 1 and _within_plane(node, plane)
    if distinct and node.x.dtype in STANDARD_TYPES:
        zeros = indices.full(plane, 0.0, node.x.dtype)
        return [node.shaped(zeros.put(indices, node.flat(node.x, node.sizes)))]
    writers = absent = node.emit.tensor(count).cast(INT32)
    if pooled := _nearby(node):
        for number, chose in _ask_windows(pooled, indices, plane):
            writers = chose.select(number.cast(INT32), writers)
    else:
        writers = _last_writers(indices, count, plane).slice(-1, 0, -1)
        writers = (writers < 0).where(absent, writers)
    return [node.shaped(node.flat(node.x, node.sizes).append(zero).pick(-1, writers))]


def unpool_grad(node: Operands) -> list[Tensor]:
    count, plane = volume(node.output_sizes), volume(node.sizes)
    indices, zero = _checked(node, node.output_sizes, plane)
    if not node.pooled or max(_overlaps(node.pooled)) > 1:
        writers = _last_writers(indices, count, plane).pick(-1, indices)
        is_last = writers.equals(node.emit.range(count).cast(INT32))
        indices = is_last.where(indices, node.emit.tensor(plane).cast(INT32))
    return [node.shaped(node.flat(node.x, node.sizes).append(zero).pick(-1, indices))]


def _sum_anywhere(dy: Tensor, checked: Checked, count: Size, plane: Size) -> Tensor:
    """Each round adds, for each place, the first element that is still to be added there."""
    emit = dy.emit
    # Reversed, the first element is the last writer. `append` gives the one that -1 stands for.
    backwards = count - 1 - emit.range(count)
    dy, indices = dy.gather(-1, backwards).append(0.0), checked.indices.gather(-1, backwards)
    numbers = emit.range(count).cast(INT32)
    absent, nowhere = (emit.tensor(size).cast(INT32) for size in (count, plane))

    def add(total: Tensor, waiting: Tensor) -> list[Tensor]:
        writers = _last_writers(waiting, count, plane)
        total += dy.pick(-1, (writers < 0).where(absent, writers))
        waiting = writers.pick(-1, waiting).equals(numbers).where(nowhere, waiting)
        return [(waiting < nowhere).any(), total, waiting]

    start = [dy.full(plane + 1, checked.zero.cast(dy.dtype), dy.dtype), indices]
    return emit.loop((indices < nowhere).any(), start, add)[0].slice(-1, 0, -1)


def pool_grad(node: Operands) -> list[Tensor]:
    count, plane = volume(node.sizes), volume(node.output_sizes)
    checked = _checked(node, node.sizes, plane)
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
