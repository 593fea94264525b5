"""Putting standard operators into forms that run channels last, and that `FuseStages` can take.

    before                       after
    Resize<mode="linear">(x)     FusedRemap<resample=3>(x)
    DepthToSpace(x)              FusedRemap<resample=2>(x)
    Split or Slice of channels   FusedRemap<first_channels>(x) for each output
    GlobalAveragePool(x)         ChannelMeans(x), and so does a ReduceMean of whole planes
    Concat(a, ..., j)            Concat(Concat(a, ..., h), i, j)

The CUDA provider resizes only channels first, so it would transpose on both sides. For a mean of
channels-last planes it takes four or five slow kernels.
"""

from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder, import_domain, is_used, remove_dead, replace_value
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import ShapeAnalysis, is_static
from unpool.graph.shapes.rules import resize_request
from unpool.passes.base import Pass
from unpool.passes.optimize.chains import MOST_PARTS, Resample
from unpool.passes.optimize.edits import (
    image_channels,
    is_fusable_concat,
    near_convolutions,
    only_reader,
)

# Numbered as in the attribute `coordinates`.
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_MOST_SCALE = 1 << 15
_Operands = tuple[dict[str, Any], dict[str, Any]]


class UseFusedOperators(Pass):
    """Rewrite linear resizes, pixel shuffles, channel slices, means and long concatenations."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        region, count = near_convolutions(model.graph), 0
        prefixes: dict[tuple[ir.Value | None, ...], ir.Value] = {}
        for node in [node for node in model.graph if node in region and node.inputs]:
            build = Builder(model, node)
            if _averages_planes(shapes, node):
                _replace_mean(build, shapes, node)
                count += 1
            elif not all(image_channels(shapes, v) for v in (node.inputs[0], *node.outputs)):
                continue
            elif is_standard(node, "Resize", "Upsample", "DepthToSpace"):
                plan = _depth_to_space if node.op_type == "DepthToSpace" else _linear_resize
                if operands := plan(build, shapes, node):
                    _replace(build, shapes, [operands])
                    count += 1
            elif is_standard(node, "Split", "Slice"):
                if firsts := _first_channels(shapes, node):
                    x = {"x": node.inputs[0]}
                    _replace(build, shapes, [(x, {"first_channels": [n]}) for n in firsts])
                    count += 1
            elif is_fusable_concat(shapes, node) and len(node.inputs) > MOST_PARTS:
                _nest(build, node, prefixes)
                count += 1
        if count:
            import_domain(model)
        return count


def _replace(build: Builder, shapes: ShapeAnalysis, operands: list[_Operands]) -> None:
    """Put a `FusedRemap` in place of each output of the node that `build` stands before."""
    for old, (inputs, attributes) in zip(build.before.outputs, operands, strict=True):
        if is_used(old):
            rank, channels = shapes[old].rank or 0, image_channels(shapes, old)
            attributes |= {"spatial_rank": rank - 2, "channels": channels}
            new = build.ours("FusedRemap", inputs, attributes).outputs[0]
            shapes.inherit(new, old)
            replace_value(old, new)
    remove_dead([build.before])


def _averages_planes(shapes: ShapeAnalysis, node: Any) -> bool:
    x = node.inputs[0]
    if not is_standard(node, "GlobalAveragePool", "ReduceMean") or not image_channels(shapes, x):
        return False
    rank = shapes[x].rank or 0
    spatial = list(range(2, rank))
    axes = shapes.node(node).operand(1, "axes") if node.op_type == "ReduceMean" else spatial
    return sorted(axis + rank * (axis < 0) for axis in axes or ()) == spatial


def _replace_mean(build: Builder, shapes: ShapeAnalysis, node: Any) -> None:
    x, rank = node.inputs[0], shapes[node.inputs[0]].rank or 0
    attributes: dict[str, Any] = {"spatial_rank": rank - 2, "channels": image_channels(shapes, x)}
    means = build.ours("ChannelMeans", [x], attributes).outputs[0]
    if not node.attributes.get_int("keepdims", 1):
        means = build.squeeze(means, range(2, rank))
    shapes.inherit(means, node.outputs[0])
    replace_value(node.outputs[0], means)
    remove_dead([node])


def _first_channels(shapes: ShapeAnalysis, node: Any) -> list[int] | None:
    """Return where each output begins, if the node only takes runs of its input's channels."""
    info, rank = shapes.node(node), shapes[node.inputs[0]].rank or 0
    total, *counts = (image_channels(shapes, v) or 0 for v in (node.inputs[0], *node.outputs))
    if node.op_type == "Split":
        fits = info.attributes.get("axis", 0) % rank == 1 and sum(counts) == total
        return [0, *accumulate(counts[:-1])] if fits else None
    starts, axes = info.operand(1, "starts"), info.operand(3, "axes", [0])
    if not is_static(starts) or list(axes or ()) not in ([1], [1 - rank]):
        return None
    return (
        [slice(starts[0], None).indices(total)[0]]
        if list(info.operand(4, "steps", [1]) or ()) == [1]
        else None
    )


def _linear_resize(build: Builder, shapes: ShapeAnalysis, node: Any) -> _Operands | None:
    info, x = shapes.node(node), node.inputs[0]
    get, before, after = info.attributes.get, shapes[x].shape or (), shapes[node.outputs[0]].shape
    default = "asymmetric" if node.op_type == "Upsample" or info.opset < 11 else "half_pixel"
    coordinates = get("coordinate_transformation_mode", default)
    if (
        get("mode") != "linear"
        or coordinates not in _COORDINATES
        or get("antialias")
        or get("exclude_outside")
        or get("keep_aspect_ratio_policy", "stretch") != "stretch"
        or (request := resize_request(info, len(before))) is None
        or after is None
        or not shapes.equal(before[:2], after[:2])
    ):
        return None
    attributes = {"resample": Resample.LINEAR, "coordinates": _COORDINATES.index(coordinates)}
    kind, given = request
    if kind == "scales":
        scales = [given.get(axis, 1.0) for axis in range(len(before))]
        sizing = _scaled(scales[2:], before[2:], after[2:]) if scales[:2] == [1, 1] else None
        return None if sizing is None else ({"x": x}, attributes | sizing)
    if is_static(after[2:]):
        return {"x": x}, attributes | {"output_size": list(after[2:])}
    if list(given)[2 - len(before) :] != list(range(2, len(before))):
        return None
    return {"x": x, "size": build.slice(node.inputs[3], 2 - len(before))}, attributes


def _scaled(scales: list[float], before: Any, after: Any) -> dict[str, Any] | None:
    """Return the attributes for a resize by these factors, if runtimes agree on its result."""
    if not all(1 / _MOST_SCALE < scale < _MOST_SCALE for scale in scales):
        return None
    for scale, n, out in zip(scales, before, after, strict=True):
        # Where a factor leaves the size as it is, some runtimes copy and others interpolate.
        if 1 < scale < 2 and (n == out or not is_static([n, out])):
            return None
    attributes: dict[str, Any] = {"ratios": [1 / scale for scale in scales]}
    if is_static(after):
        return attributes | {"output_size": list(after)}
    if not all((scale * 256).is_integer() for scale in scales):
        return None
    numerators, denominators = zip(*(Fraction(s).as_integer_ratio() for s in scales), strict=True)
    return attributes | {"scales": list(numerators), "scale_divisors": list(denominators)}


def _depth_to_space(build: Builder, shapes: ShapeAnalysis, node: Any) -> _Operands | None:
    x, block = node.inputs[0], node.attributes.get_int("blocksize", 0)
    if block < 1 or (image_channels(shapes, x) or 1) % block**2 or shapes[x].rank != 4:
        return None
    mode = node.attributes.get_string("mode", "DCR")
    if mode != "DCR" and not (mode == "CRD" and _put_phases_first(build, shapes, x, block**2)):
        return None
    return {"x": x}, {"resample": Resample.DEPTH_TO_SPACE, "blocks": [block] * 2, "crops": [0] * 4}


def _put_phases_first(build: Builder, shapes: ShapeAnalysis, x: ir.Value, phases: int) -> bool:
    """PyTorch's pixel shuffle has the phases last. Reorder the convolution that makes `x`."""
    conv = x.producer()
    if (
        not (is_standard(conv, "Conv") and only_reader(x))
        or conv.attributes.get_int("group", 1) > 1
    ):
        return False
    arrays: Any = [shapes.constant(value) for value in conv.inputs[1:] if value is not None]
    if any(array is None or array.shape[:1] != (image_channels(shapes, x),) for array in arrays):
        return False
    build, old = Builder(build.model, conv), list(filter(None, conv.inputs[1:]))
    for position, array in enumerate(arrays, 1):
        order = np.arange(len(array)).reshape(-1, phases).T.ravel()
        conv.replace_input_with(position, build.constant(array[order]))
    for value in old:  # Through a reader that goes at once, so that unused weights go too.
        remove_dead([build.node("Identity", value)])
    return True


def _nest(build: Builder, node: ir.Node, prefixes: dict[tuple[Any, ...], ir.Value]) -> None:
    """Concatenations that begin alike, as a DenseNet's do, share the inner ones."""
    parts = list(node.inputs)
    while len(parts) > MOST_PARTS:
        prefix = tuple(parts[:MOST_PARTS])
        if prefix not in prefixes:
            prefixes[prefix] = build.op("Concat", *prefix, axis=1)
        parts[:MOST_PARTS] = [prefixes[prefix]]
    node.resize_inputs(len(parts))
    for position, part in enumerate(parts):
        node.replace_input_with(position, part)
