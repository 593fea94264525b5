"""Replacing our nodes with the standard ones for which TensorRT has a layer of its own.

    before:  y = ai.unpool.ReflectionPad(x)
    after:   y = Pad<mode="reflect">(x)

A node is replaced only if a single layer is proven to select the same elements. TensorRT does not
say what its pooling does with a NaN, or which of -0 and +0 it takes; PyTorch's rule is not assured.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder, is_used, opset_of, remove_dead, replace_value
from unpool.graph.nodes import ONNX_PAD_MODES, UnpoolNode, Window
from unpool.graph.shapes import Shape, ShapeAnalysis, Size, whole_ratio
from unpool.graph.sizes import nearest_sources
from unpool.native.pad_modes import REFLECT, REPLICATE
from unpool.passes.base import Pass

# The types that these layers take in every supported version of TensorRT.
_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_MAX_WINDOW_VOLUME = 99_999
# A dynamic axis is checked as if its upsampled size were this. No image is that wide.
_ASSUMED_SIZE = 1 << 16


class UseBuiltinLayers(Pass):
    """Keep only the plugins that TensorRT needs."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        replacements = []
        for node in list(model.graph.all_nodes()):
            view = UnpoolNode.match(node, *_FORMS)
            if view is None or opset_of(model, node.graph) < 11:
                continue
            x, y = shapes[view.x], shapes[view.y]
            is_batch_of_planes = x.rank == view.spatial_rank + 2 and view.inner_axes == 0
            if x.shape and y.shape and is_batch_of_planes and x.dtype in _TYPES:
                form = _FORMS[view.op_type]
                if (new := form(Builder(model, node), view, x.shape[2:], y.shape[2:])) is not None:
                    replacements.append((node, new))
        for node, new in replacements:
            replace_value(node.outputs[0], new)
        remove_dead(node for node, _ in replacements)
        return len(replacements)


def _pooling_layer(
    builder: Builder, view: UnpoolNode, windows: list[Window], ceil_mode: int = 0
) -> ir.Value | None:
    """TensorRT's pooling has neither indices nor dilation."""
    kernels, strides, dilations, begins, ends = map(list, zip(*windows, strict=True))
    has_indices = any(map(is_used, view.node.outputs[1:]))
    if has_indices or max(dilations) > 1 or np.prod(kernels, dtype=float) > _MAX_WINDOW_VOLUME:
        return None
    attributes = {"kernel_shape": kernels, "strides": strides, "pads": begins + ends}
    return builder.op("MaxPool", view.x, ceil_mode=ceil_mode, **attributes)


def _max_pool(builder: Builder, view: UnpoolNode, sizes: Shape, _: Shape) -> ir.Value | None:
    ceil_mode = view.attributes.get("ceil_mode", 0)
    for size, window in zip(sizes, view.windows, strict=True):
        if isinstance(size, int) and size + window.pad_begin + window.pad_end < window.kernel:
            return None
        if max(window.pad_begin, window.pad_end) >= window.kernel:
            return None
        # PyTorch drops a last window that would start in the padding, which this makes possible.
        if ceil_mode and window.pad_end + window.stride > window.kernel:
            return None
    return _pooling_layer(builder, view, view.windows, ceil_mode)


def _adaptive_max_pool(
    builder: Builder, view: UnpoolNode, sizes: Shape, pooled: Shape
) -> ir.Value | None:
    """Adaptive windows are sliding ones where each output size divides its input size."""
    kernels = list(map(whole_ratio, sizes, pooled))
    if not all(kernels):
        return None
    return _pooling_layer(builder, view, [Window(kernel, kernel, 1, 0, 0) for kernel in kernels])


def _nearest_upsample(
    builder: Builder, view: UnpoolNode, sizes: Shape, upsampled: Shape
) -> ir.Value | None:
    factors = list(map(whole_ratio, upsampled, sizes))
    axes = zip(sizes, factors, view.per_axis("ratios", 0.0), strict=True)
    if np.any(view.pads) or not all(factors) or not all(_repeats(view, *axis) for axis in axes):
        return None
    # With whole factors no pixel centre is halfway between two, so rounding errors cannot matter.
    return builder.op(
        "Resize",
        view.x,
        np.zeros(0, np.float32),
        np.array([1, 1, *factors], np.float32),
        mode="nearest",
        coordinate_transformation_mode="half_pixel",
        nearest_mode="round_prefer_floor",
    )


def _repeats(view: UnpoolNode, size: Size, factor: int, ratio: float) -> bool:
    """Whether PyTorch's float32 formula repeats each element `factor` times. For some it fails."""
    if not isinstance(size, int) and view.spatial_rank == 1:  # a signal can have any length
        return False
    size = size if isinstance(size, int) else max(_ASSUMED_SIZE // factor, 1)
    if size * factor > _ASSUMED_SIZE:
        return False
    sources = nearest_sources(size, size * factor, ratio, bool(view.attributes.get("exact")))
    return np.array_equal(sources, np.arange(size).repeat(factor))


def _pad(builder: Builder, view: UnpoolNode, sizes: Shape, _: Shape) -> ir.Value | None:
    mode = view.attributes.get("mode", REFLECT)
    begins, ends = zip(*view.pads, strict=True)
    # Runtimes differ on whether they crop first,
    if mode not in (REFLECT, REPLICATE) or min(*begins, *ends) < 0:
        return None
    axes = zip(sizes, view.pads, strict=True)
    if mode == REFLECT and any(isinstance(n, int) and max(pads) >= n for n, pads in axes):
        return None  # and on whether they mirror more than once.
    return builder.op("Pad", view.x, [0, 0, *begins, 0, 0, *ends], mode=ONNX_PAD_MODES[mode])


# Each takes the spatial sizes of the input and the output, and gives the new output or None.
_FORMS: dict[str, Callable[[Builder, UnpoolNode, Shape, Shape], ir.Value | None]] = {
    "IndexedMaxPool": _max_pool,
    "AdaptiveMaxPool": _adaptive_max_pool,
    "NearestUpsample": _nearest_upsample,
    "ReflectionPad": _pad,
    "BorderPad": _pad,
}
