"""The one table of cases that every back end must pass.

Each geometry below is run by every operator that takes it, while types, layouts and data rotate.
"""

import math
import random
from fractions import Fraction

from case import DTYPES, FILLS, LAYOUTS, Case
from unpool import native

# The fused operators have their cases in fused_cases.py.
UNFUSED_OPS = [op.name for op in native.table().values() if op.kind.has_plugin]
FLOATS = ("f32", "f16", "bf16", "f64")


def _per_axis(value, count):
    return list(value) if isinstance(value, tuple) else [value] * count


def pool(rank, kernel, stride=None, pad=0, dilation=1, ceil=0):
    settings = {"spatial_rank": rank, "kernel_shape": _per_axis(kernel, rank)}
    optional = {
        "strides": stride and _per_axis(stride, rank),
        "pads": pad and _per_axis(pad, 2 * rank),
        "dilations": dilation != 1 and _per_axis(dilation, rank),
        "ceil_mode": ceil,
    }
    return settings | {name: value for name, value in optional.items() if value}


def size(*sizes, **more):
    return {"spatial_rank": len(sizes), "output_size": list(sizes), **more}


def scale(*factors, **more):
    fractions = [Fraction(str(factor)) for factor in factors]
    settings = {"spatial_rank": len(factors), "scales": [f.numerator for f in fractions]}
    if any(f.denominator > 1 for f in fractions):
        settings["scale_divisors"] = [f.denominator for f in fractions]
    return {**settings, "ratios": [1 / factor for factor in factors], **more}


def pad(*pads):
    return {"spatial_rank": len(pads) // 2, "pads": list(pads)}


WINDOWS = [
    ((2, 3, 11), pool(1, 3, 2, 1, ceil=1)),
    ((3, 20), pool(1, 3, 1, (2, 0), dilation=3)),
    ((2, 3, 9, 11), pool(2, 3, 2, 1)),
    ((2, 5, 10, 7), pool(2, (3, 2), (2, 1), (0, 1, 2, 0), ceil=1)),
    ((3, 12, 13), pool(2, 3, 2, 1, dilation=2)),
    ((1, 4, 7, 9), pool(2, 2, 3, ceil=1)),
    ((1, 2, 5, 5), pool(2, 5, 1, 4)),
    ((2, 2, 5, 6, 7), pool(3, (2, 3, 2), (1, 2, 2), (1, 1, 0, 1, 1, 0), dilation=(2, 1, 1))),
    ((0, 3, 6, 6), pool(2, 2)),
    ((2, 64, 32, 48), pool(2, 2)),
    ((2, 8, 64, 96), pool(2, 2)),
    ((3, 20, 45, 61), pool(2, 2)),
    ((2, 3, 121, 163), pool(2, 2, ceil=1)),
    ((2, 64, 28, 32), pool(2, 3, 2, 1)),
    ((1, 8, 113, 111), pool(2, 3, 2, 1)),
    ((1, 1, 300, 402), pool(2, 3, 1, 1)),
    ((2, 20, 41, 50), pool(2, 7, 3, 3, ceil=1)),
    ((2, 3, 96, 100), pool(2, 16, 8)),
    ((2, 8, 12, 24, 32), pool(3, 2)),
    ((1, 3, 19, 33, 37), pool(3, 3, 2, 1)),
    ((1, 3, 100_003), pool(1, 4)),
    ((2, 8, 8192), pool(1, 5, 2, 2, dilation=2)),
]
LARGE_WINDOWS = [
    ((2, 8, 70, 90), pool(2, (70, 90))),
    ((1, 3, 40_000), pool(1, 1000, 700, 300)),
    ((1, 20, 64, 67), pool(2, 21, 5, 10)),
]
ADAPTIVE = [
    ((2, 3, 5, 7), size(8, 9)),
    ((3, 9, 10), size(4, -1)),
    ((2, 3, 4, 4), size(0, 2)),
    ((0, 3, 5, 7), size(2, 2)),
    ((1, 5, 10_007), size(5003)),
    ((2, 8, 16, 28, 28), size(5, 7, 7)),
    ((2, 64, 4, 14, 14), size(1, 1, 1)),
    ((3, 20, 47, 53), size(1, 1)),
    ((4, 300, 7, 7), size(1, 1)),
    ((1, 3, 224, 301), size(7, 6)),
    ((2, 8, 60, 64), size(30, 32)),
    ((2, 20, 37, 50), size(24, 33)),
    ((1, 1, 1_000_003), size(1)),
]
NEAREST = [
    ((2, 3, 2), size(82)),
    ((2, 3, 2), size(41, exact=1)),
    ((1, 2, 7), scale(41)),
    ((3, 10, 10), scale(0.7, 1.5)),
    ((2, 3, 9, 11), size(4, 25, exact=1)),
    ((1, 2, 3, 4, 5), scale(2, 3, 1, exact=1)),
    ((0, 3, 4, 4), scale(2, 2)),
    ((2, 64, 24, 32), scale(2, 2)),
    ((1, 20, 45, 61), scale(2, 2)),
    ((2, 3, 67, 50), scale(3, 3)),
    ((1, 8, 40, 44), scale(4, 4)),
    ((2, 8, 6, 24, 32), scale(1, 2, 2)),
    ((1, 3, 9, 21, 23), scale(2, 2, 2)),
    ((2, 8, 51, 70), scale(1.5, 2.3)),
    ((1, 3, 300, 401), size(97, 130)),
    ((1, 1, 100_003), scale(5)),
    ((2, 64, 1, 1), size(33, 40)),
]
PADS = [
    ((2, 3, 5), pad(-2, 4)),
    ((3, 4, 5), pad(3, 4, 3, 4)),
    ((2, 3, 7, 9), pad(-2, 3, 1, -4)),
    ((1, 2, 6, 1), pad(5, 0, 0, 0)),
    ((1, 2, 4, 5), pad(-2, 1, -2, 1)),
    ((2, 2, 3, 4, 5), pad(1, 0, 2, 2, 3, -1)),
    ((0, 3, 4, 4), pad(1, 1, 1, 1)),
    ((2, 64, 32, 32), pad(1, 1, 1, 1)),
    ((1, 3, 256, 256), pad(3, 3, 3, 3)),
    ((3, 20, 45, 61), pad(2, 1, 0, 4)),
    ((1, 8, 90, 100), pad(40, 77, 89, 50)),
    ((64, 64, 3, 5), pad(1, 1, 1, 1)),
    ((2, 8, 10, 24, 26), pad(1, 1, 1, 1, 1, 1)),
    ((2, 1, 100_003), pad(3, 6)),
    ((1, 8, 16_384), pad(512, -101)),
]
BORDERS = [
    ((2, 3, 5), pad(-2, 9) | {"mode": 1}),
    ((2, 3, 1, 4), pad(3, -3, 2, 2) | {"mode": 1}),
    ((2, 3, 4), pad(9, 14) | {"mode": 2}),
    ((2, 3, 1, 4), pad(1, 4, 1, 4) | {"mode": 3}),
    *((shape, settings | {"mode": 1 + i % 3}) for i, (shape, settings) in enumerate(PADS[6:-1])),
    ((2, 16, 6, 24, 26), pad(2, 1, 1, 0, 1, 1) | {"mode": 1}),
    ((2, 3, 7, 9), pad(-2, 3, 1, -4) | {"mode": 0}),
]
# Longer than their axes, so that the mirror image is mirrored again.
LONG_PADS = [
    ((2, 3, 5), pad(-2, 19)),
    ((3, 3), pad(4, 0)),
    ((2, 3, 1, 2), pad(3, 5, 2, 6)),
    ((1, 8, 7, 40), pad(20, 90, 7, 131)),
]
PADS_TO_SIZE = [
    ((2, 3, 13, 19), size(16, 24)),
    ((2, 3, 5), size(17, margins=[6])),
    ((3, 6, 7), size(11, 4, align=[1, 2], mode=1)),
    ((2, 2, 3, 4, 5), size(-1, 9, 8, align=[0, 3, 2], margins=[0, 2, 0], mode=2)),
    ((1, 8, 45, 61), size(48, 64, align=[1, 1], mode=3)),
    ((1, 2, 9, 8), size(6, 10, align=[1, 3], margins=[0, -1])),
    ((0, 3, 4, 4), size(5, 5)),
    ((2, 16, 250), size(320, margins=[3])),
]
PADDED_NEAREST = [
    ((2, 3, 4, 5), scale(2, 3, pads=[1, -2, 3, 4])),
    ((2, 64, 16, 24), scale(2, 2, pads=[1, 1, 1, 1])),
    ((1, 3, 75, 91), size(150, 182, pads=[3, 3, 3, 3])),
    ((1, 8, 4, 20, 22), scale(1, 2, 2, pads=[1, 1, 1, 1, 1, 1])),
]


def types_of(op):
    if op.startswith("Bias"):
        return FLOATS[:2]
    return FLOATS if op.endswith("Grad") or "Avg" in op else tuple(DTYPES)


def _rotation(choices, rng):
    while True:
        yield from rng.sample(choices, len(choices))


def _varied(op, geometries, **fixed):
    """Small geometries run once. Larger ones run channels-first and in another layout."""
    rng = random.Random(op + repr(fixed))
    types = _rotation(types_of(op) + FLOATS[:2] * 2, rng)
    layouts, fills = _rotation(tuple(LAYOUTS), rng), _rotation(FILLS, rng)
    inner_layouts, flags = _rotation(("nhwc", "nhwc", "chwn"), rng), _rotation((0, 1, 1), rng)
    is_fused = op.startswith(("Bias", "Compact"))
    for shape, settings in geometries:
        twice = math.prod(shape) > 10_000 and not (is_fused or fixed)
        for layout in ("nchw", next(inner_layouts)) if twice else (next(layouts),):
            more = {}
            if op.endswith(("IndexedMaxPool", "AdaptiveMaxPool")):
                more["return_indices"] = next(flags) or settings.get("compact", 0)
            if op.startswith("Bias"):
                more["relu"] = rng.randrange(2)
            sized = rng.random() < 0.3
            rotated = next(types), layout, next(fills)
            yield Case(op, shape, settings | more, *rotated, size_input=sized, **fixed)


def _generated():
    yield from _varied("IndexedMaxPool", WINDOWS + LARGE_WINDOWS)
    yield from _varied("IndexedMaxPoolGrad", WINDOWS + LARGE_WINDOWS[1:])
    yield from _varied("IndexedUnpool", WINDOWS)
    yield from _varied("IndexedUnpool", WINDOWS[2::4], window_attributes=False)
    yield from _varied("IndexedUnpool", WINDOWS[0::5], indices="permuted")
    yield from _varied("IndexedUnpool", WINDOWS[1::4], indices="repeated")
    yield from _varied("IndexedUnpool", WINDOWS[3::6], indices="permuted", window_attributes=False)
    yield from _varied("IndexedUnpool", WINDOWS[4::7], indices="repeated", window_attributes=False)
    for indices in ("pooled", "permuted", "repeated"):  # a few large planes
        few = [((1, 3, 141, 150), pool(2, 3, 2, 1)), ((2, 2, 9001), pool(1, 2))]
        yield from _varied("IndexedUnpool", few, indices=indices, window_attributes=False)
    for shape, window, layout in [  # a second guess at the windows holds their indices, or not
        ((2, 40, 95, 98), pool(2, 3, 2, 1), "nchw"),
        ((2, 40, 95, 98), pool(2, 7, 2, 3), "nchw"),
        ((1, 8, 97, 101), pool(2, 3, 2), "nhwc"),
        ((1, 2, 20, 22, 23), pool(3, 3, 1), "nchw"),
    ]:
        yield Case("IndexedUnpool", shape, window, "f16", layout, window_attributes=False)
    for shape, dtype in ((2, 5, 27, 37), "f16"), ((3, 4, 3), "bf16"), ((1, 3, 38, 70), "bf16"):
        for op in "IndexedUnpool", "IndexedMaxPoolGrad":  # rows that are not whole vectors
            yield Case(op, shape, pool(2, 3, 2, 1), dtype, fill="ties")
            yield Case(op, shape, pool(2, 3, 2, 1) | {"compact": 1}, dtype, fill="special")
        yield Case("IndexedUnpool", shape, pool(2, 3, 2, 1), dtype, indices="permuted")
    yield from _varied("IndexedUnpoolGrad", WINDOWS[2::3])
    yield from _varied("IndexedUnpoolGrad", WINDOWS[0::7], indices="repeated")
    for op in ("CompactMaxPool", "CompactUnpool", "CompactMaxPoolGrad"):
        yield from _varied(op, WINDOWS)
    yield from _varied("BiasIndexedMaxPool", WINDOWS[0::2] + LARGE_WINDOWS[:1])
    yield from _varied("BiasCompactMaxPool", WINDOWS[1::2])
    for op in ("AdaptiveMaxPool", "AdaptiveMaxPoolGrad", "AdaptiveAvgPool", "AdaptiveAvgPoolGrad"):
        yield from _varied(op, ADAPTIVE)
    for dtype in FLOATS[:3]:  # several bands of rows that are not whole vectors
        yield Case("AdaptiveAvgPoolGrad", (2, 3, 3, 75, 37), size(2, 6, 5), dtype)
    for dtype, fill, width in ("f16", "special", 43), ("bf16", "ties", 45), ("f16", "ties", 48):
        shape, windows = (2, 9, 13, 45, width), size(2, 4, 3)  # threads share a window's rows
        yield Case("AdaptiveMaxPool", shape, windows | {"return_indices": 1}, dtype, fill=fill)
        yield Case("AdaptiveAvgPool", shape, windows, dtype)
    for op in ("PadToSize", "PadToSizeGrad"):
        yield from _varied(op, PADS_TO_SIZE)
    yield Case("PadToSize", *PADS_TO_SIZE[0], "i8")
    for op in ("ReflectionPad", "ReflectionPadGrad"):
        yield from _varied(op, LONG_PADS)
    for op in ("BorderPad", "BorderPadGrad"):
        yield from _varied(
            op, [(shape, settings | {"mode": 3}) for shape, settings in LONG_PADS[1:]]
        )
    yield from _varied("NearestUpsample", NEAREST + PADDED_NEAREST)
    yield from _varied("NearestUpsampleGrad", NEAREST)
    yield from _varied("BiasNearestUpsample", NEAREST[1::3] + PADDED_NEAREST)
    for op in ("ReflectionPad", "ReflectionPadGrad"):
        yield from _varied(op, PADS)
    yield from _varied("BiasReflectionPad", PADS[1::2])
    for op in ("BorderPad", "BorderPadGrad"):
        yield from _varied(op, BORDERS)
    compact = [(shape, settings | {"compact": 1}) for shape, settings in WINDOWS[::2]]
    for op in ("IndexedMaxPool", "IndexedUnpool", "IndexedMaxPoolGrad"):
        yield from _varied(op, compact)
    partial = [
        ((2, 3, 2, 7), pool(2, 3, 2)),
        ((1, 8, 1, 1), pool(2, 2)),
        ((2, 3, 9), pool(1, 3, 2)),
    ]
    yield from _varied("IndexedMaxPool", [(s, w | {"partial_window": 1}) for s, w in partial])


def _reported():
    """Cases that stock exporters and runtimes get wrong."""
    indexed = {"return_indices": 1}
    for shape in (2, 3, 10), (2, 3, 8, 10), (2, 3, 4, 6, 8), (2, 3, 8, 8), (2, 3, 9, 11):
        window = pool(len(shape) - 2, 2, 2)
        yield Case("IndexedMaxPool", shape, window | indexed)
        yield Case("IndexedUnpool", shape, window, size_input=shape[-1] == 11)
    yield Case("AdaptiveMaxPool", (2, 3, 100), size(23) | indexed)
    yield Case("AdaptiveMaxPool", (1, 2, 8, 12, 16), size(2, 4, 4))
    yield Case("AdaptiveMaxPool", (1, 2, 15, 4, 5), size(1, -1, -1))
    yield Case("NearestUpsample", (1, 2, 2, 3, 26), size(2, 3, 64))
    # floor(50 * 2.3) is 114 in double precision.
    yield Case("NearestUpsample", (1, 2, 2, 3, 50), size(2, 3, 114, ratios=[1, 1, 1 / 2.3]))
    yield Case("ReflectionPad", (1, 2, 6), pad(-3, 4))
    yield Case("IndexedMaxPool", (1, 1, 4), pool(1, 4) | indexed, data=(1, math.nan, 3, 2))
    yield Case("IndexedMaxPool", (2, 16, 64, 64), pool(2, 3, 2, 1) | indexed, "f16")
    # Summed in its own type, this would stop at 2048 or 256.
    for half in ("f16", "bf16"):
        yield Case("AdaptiveMaxPoolGrad", (1, 1, 1), size(4096), half, data=(1,) * 4096)


CASES = [*_reported(), *_generated()]


def small_case(op, rank=2, **options):
    """One plain case of any operator."""
    if "Adaptive" in op:
        settings = size(*(2, 4, 3)[-rank:])
    elif "Nearest" in op:
        settings = scale(*(1, 2, 1.5)[-rank:])
    elif "ToSize" in op:
        settings = size(*(5, 9, 11)[-rank:], align=[0, 1, 3][-rank:], margins=[1, 0, 2][-rank:])
    elif "Border" in op:
        settings = pad(*(1, 2, 3)[-rank:], *(0, 1, -1)[-rank:]) | {"mode": 1}
    elif "Pad" in op:
        settings = pad(*(1, 2, 3)[-rank:], *(0, 1, -1)[-rank:])
    else:
        settings = pool(rank, 3, 2, 1)
    if op.endswith(("IndexedMaxPool", "AdaptiveMaxPool")):
        settings["return_indices"] = 1
    return Case(op, (2, 3, *(4, 6, 8)[-rank:]), settings, **options)
