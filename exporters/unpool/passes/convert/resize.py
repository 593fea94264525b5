"""A nearest Resize or Upsample becomes a NearestUpsample.

    before:  y = Resize<mode="nearest">(x, , scales)        or with sizes
    after:   y = NearestUpsample<scales=[...]>(x)           or with output_size, or a size input

A node from PyTorch or TensorFlow gets that framework's size and pixels, which ONNX's formula does
not always give. Any other is replaced only if the same pixels are picked.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.shapes import NodeInfo, Shape, Size, is_static
from unpool.graph.shapes.rules import resize_request
from unpool.graph.sizes import nearest_sources
from unpool.native import sampling
from unpool.passes.convert import pixels
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import (
    Context,
    Declined,
    inputs_of,
    require,
    spatial_axes,
)
from unpool.passes.convert.provenance import PYTORCH, TENSORFLOW
from unpool.passes.convert.upsample_node import (
    Length,
    as_onnx,
    emit_upsample,
    length_of,
    written_factor,
)

# The forms in which each exporter writes its framework's upsampling, and the `exact` of each.
_FRAMEWORK_FORMS: dict[tuple[str | None, ...], int] = {
    (PYTORCH, "asymmetric", "floor"): 0,
    (TENSORFLOW, "asymmetric", "floor"): 0,
    (TENSORFLOW, "tf_half_pixel_for_nn", "floor"): 1,
}
_Plan = tuple[range, list[Length], dict[str, Any]]  # the axes, their lengths, and the attributes


class ConvertResize(Conversion):
    family, op_types = "nearest_upsample", ("Resize", "Upsample")

    def family_at(self, node: ir.Node) -> str | None:
        mode = node.attributes.get("mode")
        return self.family if mode is None or mode.value in ("nearest", None) else None

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        info = context.node(node)
        if info.attributes.get("mode", "nearest") != "nearest":
            return None
        shape = context.input_shape(node)
        request = resize_request(info, len(shape))
        if request is None:
            raise Declined("its scales are not constant")
        plan = _as_framework(context, node, shape, *request) or _as_onnx(
            context, node, shape, *request
        )
        for axis, length in zip(*plan[:2], strict=True):
            if not isinstance(shape[axis], int) and (length.factor or 1) < 1:
                context.narrow_inputs("a small input may give an empty output")
        return emit_upsample(context, node, node.outputs[0], inputs_of(node)[0], *plan, shape)


def _lengths(
    context: Context,
    node: ir.Node,
    shape: Shape,
    kind: str,
    given: dict[int, Any],
    as_written: bool,
) -> list[Length]:
    """Return each axis's length. `as_written` takes a factor for the double that a user wrote."""
    lengths = [Length(factor=1.0)] * len(shape)
    for i, (axis, number) in enumerate(given.items()):
        if kind == "scales":
            written = written_factor(number)
            lengths[axis] = Length(factor=written if as_written else number)
        elif not context.shapes.equal([number], [shape[axis]]):
            lengths[axis] = length_of(shape[axis], number, (inputs_of(node)[3], i), as_written)
    return lengths


def _as_framework(
    context: Context, node: ir.Node, shape: Shape, kind: str, given: dict[int, Any]
) -> _Plan | None:
    """Plan the node that computes what the framework does, if this is its exporter's form."""
    info, framework = context.node(node), context.settings.framework
    exact = _FRAMEWORK_FORMS.get((framework, *_modes(info)))
    if exact is None or info.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    every = _lengths(context, node, shape, kind, given, context.pytorch)
    axes, attributes = spatial_axes([length.factor != 1 for length in every])
    lengths = [every[axis] for axis in axes]
    if kind == "scales" and not context.pytorch:
        # TensorFlow takes only sizes. tf2onnx divides them by the input's, where it knows those.
        sizes: Any = [shape[axis] for axis in axes]
        if not is_static(sizes):
            return None
        lengths = [Length(round(n * given.get(a, 1))) for a, n in zip(axes, sizes, strict=True)]
    elif kind == "scales":
        attributes |= sampling.scale_attributes([length.factor or 1 for length in lengths])
    ratios = attributes.get("ratios", [0.0] * len(axes))
    for axis, length, ratio in zip(axes, lengths, ratios, strict=True):
        scale = given.get(axis, 1.0) if kind == "scales" else None
        if difference := _difference(info, shape[axis], length, scale, ratio, bool(exact)):
            if context.settings.keep_results:
                return None
            context.change_result(f"ONNX's {node.op_type} {difference} {framework}")
            break
    return axes, lengths, attributes | ({"exact": 1} if exact else {})


def _difference(
    info: NodeInfo, n: Size, length: Length, scale: float | None, ratio: float, exact: bool
) -> str | None:
    """Return how the file's result differs from the framework's on one axis, if it can."""
    size, factor = length.size, length.factor
    if factor and pixels.is_power_of_two(factor) and (factor >= 1 or (scale and info.opset >= 11)):
        return None
    if isinstance(n, int) and factor:
        size = sampling.output_size(n, factor)
    if isinstance(n, int) and scale and size != (in_file := int(np.float32(n) * np.float32(scale))):
        return f"makes {n} pixels into {in_file}, and not {size} as in"
    if not isinstance(n, int) or not size or not n or size > pixels.MAX_LENGTH:
        return "can, at some input sizes, give another size or other pixels than"
    axis = pixels.Axis(*_modes(info), n, size, scale or size / n)
    same = np.array_equal(pixels.in_runtime(axis), nearest_sources(n, size, ratio, exact))
    return None if same and (info.opset >= 11 or size >= n) else "picks other pixels than"


def _as_onnx(
    context: Context, node: ir.Node, shape: Shape, kind: str, given: dict[int, Any]
) -> _Plan:
    """Plan a node that picks the pixels which ONNX defines."""
    info = context.node(node)
    scales: dict[int, float] = {}
    policy = info.attributes.get("keep_aspect_ratio_policy", "stretch")
    if kind == "sizes" and policy != "stretch":
        lengths = [Length(factor=1.0)] * len(shape)
        for axis, (size, scales[axis]) in _keeping_aspect(policy, shape, given).items():
            lengths[axis] = Length(size)
    else:
        lengths = _lengths(context, node, shape, kind, given, as_written=False)
    axes, attributes = spatial_axes([length.factor != 1 for length in lengths])
    described = [_onnx_axis(info, shape[a], lengths[a], scales.get(a)) for a in axes]
    attributes |= pixels.sampling(described, [not isinstance(shape[a], int) for a in axes])
    return axes, [as_onnx(lengths[a], shape[a]) for a in axes], attributes


def _modes(info: NodeInfo) -> tuple[str, str]:
    if info.op_type == "Upsample" or info.opset < 11:
        return "asymmetric", "floor"
    get = info.attributes.get
    return get("coordinate_transformation_mode", "half_pixel"), get(
        "nearest_mode", "round_prefer_floor"
    )


def _keeping_aspect(
    policy: str, shape: Shape, sizes: dict[int, Any]
) -> dict[int, tuple[int, float]]:
    """Return the size and scale of each axis under a keep_aspect_ratio_policy."""
    given: Any = [shape[axis] for axis in sizes]
    require(is_static([*given, *sizes.values()]) and all(given), f"{policy} needs static sizes")
    scale = (min if policy == "not_larger" else max)(
        a / b for a, b in zip(sizes.values(), given, strict=True)
    )
    return {
        axis: (math.floor(n * scale + 0.5), scale) for axis, n in zip(sizes, given, strict=True)
    }


def _onnx_axis(info: NodeInfo, n: Size, length: Length, scale: float | None) -> pixels.Axis:
    modes = _modes(info)
    size, factor = length.size, scale or length.factor
    if info.opset < 11:
        require((factor or 1) >= 1, "before opset 11, runtimes disagree on how to downsample")
    if not isinstance(n, int):
        if factor is None:
            raise Declined("the pixels that it picks cannot be shown to be the same at every size")
        return pixels.probe(*modes, factor)
    if size is None:
        if factor is None:
            raise Declined("its sizes are not constant, so the pixels cannot be compared")
        size = math.floor(n * factor)
        require(
            size == math.floor(np.float32(n) * np.float32(factor)),
            "its output size depends on the runtime",
        )
    require(n > 0, "its input is empty")
    return pixels.Axis(*modes, n, size, factor or size / n)
