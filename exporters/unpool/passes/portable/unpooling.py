"""The operators that read indices: unpooling, its gradient, and the gradients of the pools.

Each finds which element lands on each place, and then gathers. Where the indices come from a pool
of this graph, only the windows over a place need be asked. Other indices can point anywhere.
"""

import itertools
import math
from collections.abc import Iterator

from unpool.passes.portable.call import Call, Pooled, coordinates, position, volume
from unpool.passes.portable.guards import Checked, check_indices
from unpool.passes.portable.tensor import FLOAT, INT32, Size, Tensor, maximum, minimum

_MOST_WINDOWS = 27  # over one place, each asked by nodes of its own


def _overlaps(pooled: Pooled) -> list[int]:
    return [-(-window.reach // window.stride) for window in pooled.windows]


def _nearby(call: Call) -> Pooled | None:
    pooled = call.pooled
    return pooled if pooled and math.prod(_overlaps(pooled)) <= _MOST_WINDOWS else None


def _checked(call: Call, sizes: list[Size], plane: Size) -> Checked:
    """The indices, flat. They have spatial `sizes`, and point into `plane` places."""
    assert call.indices is not None
    indices = call.flat(call.pooled.indices if call.pooled else call.indices, sizes)
    pooled_plane = volume(call.pooled.sizes) if call.pooled else None
    if isinstance(plane, int) and isinstance(pooled_plane, int) and pooled_plane <= plane:
        return Checked(indices, call.emit.tensor(0.0, FLOAT))
    return check_indices(indices, plane, call.x)


def _ask_windows(pooled: Pooled, indices: Tensor, plane: Size) -> Iterator[tuple[Tensor, Tensor]]:
    """For each window over a place, in row-major order: its number, and if it chose that place."""
    places = indices.emit.range(plane)
    choices = []
    for at, window, count, overlap in zip(
        coordinates(places, pooled.sizes),
        pooled.windows,
        pooled.counts,
        _overlaps(pooled),
        strict=True,
    ):
        last = minimum((at + window.before) // window.stride, count - 1)
        choices.append([last - back for back in reversed(range(overlap))])
    wanted = places.cast(INT32)
    for parts in itertools.product(*choices):
        number, asked = position(list(parts), pooled.counts), wanted
        for part, choice in zip(parts, choices, strict=True):
            if part is not choice[-1]:  # there may be no such window
                missing = part < 0
                number, asked = missing.where(0, number), missing.where(-1, asked)
        yield number, indices.gather(-1, number).equals(asked)


def _last_writers(indices: Tensor, count: Size, plane: Size) -> Tensor:
    """For each place, the last of the `count` elements with that index, or -1.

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


def unpool(call: Call) -> list[Tensor]:
    count, plane = volume(call.sizes), volume(call.output_sizes)
    indices, zero = _checked(call, call.sizes, plane)
    writers = absent = call.emit.tensor(count).cast(INT32)
    if pooled := _nearby(call):
        for number, chose in _ask_windows(pooled, indices, plane):
            writers = chose.where(number.cast(INT32), writers)
    else:
        writers = _last_writers(indices, count, plane).slice(-1, 0, -1)
        writers = (writers < 0).where(absent, writers)
    return [call.shaped(call.flat(call.x, call.sizes).append(zero).pick(-1, writers))]


def unpool_grad(call: Call) -> list[Tensor]:
    count, plane = volume(call.output_sizes), volume(call.sizes)
    indices, zero = _checked(call, call.output_sizes, plane)
    if not call.pooled or max(_overlaps(call.pooled)) > 1:
        writers = _last_writers(indices, count, plane).pick(-1, indices)
        is_last = writers.equals(call.emit.range(count).cast(INT32))
        indices = is_last.where(indices, call.emit.tensor(plane).cast(INT32))
    return [call.shaped(call.flat(call.x, call.sizes).append(zero).pick(-1, indices))]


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


def pool_grad(call: Call) -> list[Tensor]:
    count, plane = volume(call.sizes), volume(call.output_sizes)
    checked = _checked(call, call.sizes, plane)
    dy = call.terms()
    if pooled := _nearby(call):
        terms = [
            chose.where(dy.gather(-1, number), 0.0)
            for number, chose in _ask_windows(pooled, checked.indices, plane)
        ]
        # A sum starts from +0. Optimisers would drop the addition of a scalar one.
        total = sum(terms, checked.zero.cast(dy.dtype).apply("Expand", call.emit.vector(plane)))
    else:
        total = _sum_anywhere(dy, checked, count, plane)
    return [call.shaped(total).cast(call.x.dtype)]
