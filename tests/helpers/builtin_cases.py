"""Nodes that `plugins="needed"` replaces with TensorRT's own layers, and nodes that it keeps."""

from case import Case
from cases import pad, pool, scale, size

IMAGE, CLIP = (2, 3, 12, 10), (1, 2, 4, 6, 6)
REPLACED = [
    Case("IndexedMaxPool", IMAGE, pool(2, 3, 2, 1)),
    Case("IndexedMaxPool", IMAGE, pool(2, 3, 2, (0, 1, 1, 0), ceil=1), "f16"),
    Case("IndexedMaxPool", (2, 3, 11), pool(1, 2, ceil=1)),
    Case("IndexedMaxPool", CLIP, pool(3, 2)),
    Case("NearestUpsample", IMAGE, scale(2, 3)),
    Case("NearestUpsample", CLIP, scale(1, 2, 2, exact=1), "f16"),
    Case("ReflectionPad", IMAGE, pad(1, 2, 3, 0)),
    Case("BorderPad", IMAGE, pad(1, 2, 13, 0) | {"mode": 1}),
    Case("ReflectionPad", CLIP, pad(1, 1, 1, 1, 1, 1), "f16"),
]
REPLACED_IF_STATIC = [
    Case("AdaptiveMaxPool", IMAGE, size(4, -1)),
    Case("AdaptiveMaxPool", CLIP, size(1, 1, 1)),
    Case("NearestUpsample", IMAGE, size(24, 50)),
    Case("NearestUpsample", (1, 2, 9), scale(4)),
]
KEPT = [
    Case("IndexedMaxPool", IMAGE, pool(2, 2) | {"return_indices": 1}),
    Case("IndexedMaxPool", IMAGE, pool(2, 2, dilation=2)),
    Case("IndexedMaxPool", IMAGE, pool(2, 2, 3, ceil=1)),
    Case("IndexedMaxPool", IMAGE, pool(2, 2), "i32"),
    Case("IndexedMaxPool", IMAGE, pool(2, 2), layout="nhwc"),
    Case("IndexedUnpool", IMAGE, pool(2, 2)),
    Case("AdaptiveMaxPool", IMAGE, size(5, 5)),
    Case("NearestUpsample", IMAGE, scale(1.5, 2)),
    Case("NearestUpsample", IMAGE, scale(41, 1)),  # in float32, 41 * (1 / 41) is less than 1
    Case("NearestUpsample", IMAGE, scale(2, 2, pads=[1, 1, 1, 1])),
    Case("BorderPad", IMAGE, pad(1, 1, 1, 1) | {"mode": 3}),
    Case("ReflectionPad", IMAGE, pad(1, -1, 1, 1)),
]
