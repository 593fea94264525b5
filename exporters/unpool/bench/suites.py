"""Which workloads each table holds."""

import math
import random
from collections.abc import Iterator

from unpool.bench.workloads import (
    Shape,
    Workload,
    adaptive,
    average,
    gradient,
    nearest,
    pool,
    reflect,
    reflect_to_multiple,
    unpool,
)

Row = tuple[Workload, str]  # with its type


def gpu_rows() -> Iterator[Row]:
    for forward in (
        pool((8, 64, 360, 480), 2, 2),
        unpool((8, 64, 360, 480), 2, 2),
        pool((64, 64, 112, 112), 3, 2, 1),
        pool((2, 32, 64, 128, 128), 2, 2),
        unpool((2, 32, 64, 128, 128), 2, 2),
        adaptive((8, 64, 32, 56, 56), (5, 7, 7)),
        adaptive((16, 512, 8, 28, 28), (1, 1, 1)),
        average((32, 512, 64, 64), (6, 6)),
        nearest((2, 64, 16, 96, 96), (1, 2, 2)),
        nearest((2, 64, 16, 96, 96), (2, 2, 2)),
        reflect((32, 256, 64, 64), 1),
        reflect((4, 64, 512, 512), 3),
        reflect((16, 64, 65536), 3),
        reflect((2, 64, 32, 96, 96), 1),
        reflect_to_multiple((4, 64, 509, 507), 8),
    ):
        has_gradient_row = forward.op not in ("IndexedUnpool", "PadToSize")
        for workload in [forward, gradient(forward)] if has_gradient_row else [forward]:
            yield from ((workload, "float16"), (workload, "float32"))


def cpu_rows() -> Iterator[Row]:
    for workload in (
        pool((1, 64, 360, 480), 2, 2),
        pool((8, 64, 112, 112), 3, 2, 1),
        unpool((1, 64, 360, 480), 2, 2),
        adaptive((1, 64, 32, 56, 56), (5, 7, 7)),
        average((1, 512, 64, 64), (6, 6)),
        nearest((1, 16, 16, 64, 64), (2, 2, 2)),
        reflect((1, 32, 512, 512), 3),
        reflect((1, 32, 32, 96, 96), 1),
    ):
        yield workload, "float32"


def _random_shape(draw: random.Random, rank: int, elements: float) -> Shape:
    while True:
        channels = draw.choice([3, 3, 16, 19, 32, 64, 67, 96, 128, 256, 512, 1021, 2048])
        batch = draw.choice([1, 1, 2, 3, 8, 17, 32])
        side = (elements / batch / channels) ** (1 / rank)
        spatial = [round(side * draw.uniform(0.8, 1.25)) for _ in range(rank)]
        if min(spatial) >= 7 or (batch, channels) == (1, 3):
            return (batch, channels, *(max(n, 7) for n in spatial))


def random_rows(seed: int, count: int, cuda: bool) -> Iterator[Row]:
    """Forward calls whose larger tensor has from 10 kB to 1 GB, or 100 MB on the CPU."""
    most_bytes = 1e9 if cuda else 1e8
    draw = random.Random(seed)
    for _ in range(count):
        dtype, itemsize = draw.choice([("float16", 2), ("float32", 4)][not cuda :])
        elements = 1e4 * (most_bytes / 1e4) ** draw.random() / itemsize
        rank = draw.choice([1, 2, 2, 2, 3])
        shape = _random_shape(draw, rank, elements)
        k = draw.choice([2, 2, 3, 3, 4, 5, 7][: 5 if rank == 3 else 7])
        s, p = draw.choice([1, 2, 2, k, k]), draw.choice([0, k // 2])
        family = draw.choice([pool, pool, unpool, adaptive, nearest, reflect])
        if family is pool:
            d = draw.choice([1, 1, 1, 2]) if k <= 4 else 1
            workload = pool(shape, k, s, p, d, indices=draw.random() < 0.6)
        elif family is unpool:
            workload = unpool(shape, k, max(s, 2), p)
        elif family is adaptive:
            sizes = [draw.choice([2, 3, 7, max(n // 3, 1)]) for n in shape[2:]]
            is_global = draw.random() < 0.5
            workload = adaptive(shape, (1,) * rank if is_global else tuple(sizes), not is_global)
        elif family is nearest:
            factors = (draw.choice([2, 2, 3, 4, 1.5, 2.3]),) * rank
            workload = nearest(_random_shape(draw, rank, elements / math.prod(factors)), factors)
        else:
            workload = reflect(shape, draw.choice([1, 1, 2, 3, 4]))
        yield workload, dtype
