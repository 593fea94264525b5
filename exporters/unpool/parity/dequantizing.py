"""Finding the floating-point model of which a Q/DQ model is the quantized form.

    before:  y = Conv(DQ(Q(x)), DQ(integers))
    after:   y = Conv(x, w), where w is the weight of the reference that rounds to `integers`

The noise of int8 can hide a fault. This model has the same faults, and none of that noise.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.shapes import ShapeAnalysis
from unpool.io import model_files
from unpool.parity import graphs

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
# Even a weight that rounds to the same integers may differ by this share, as it does when a batch
# norm that was never trained is folded into it.
_LEAST_DOUBT = 2**-16


class Dequantized(NamedTuple):
    model: ir.Model
    # For each quantized weight: its number of elements, and how far it may still be from its
    # unrounded values, as a share of its largest element.
    doubts: list[tuple[int, float]]


class _Scale(NamedTuple):
    """The parameters of a Q or DQ node."""

    step: np.ndarray
    zero_point: np.ndarray


def dequantize(
    quantized: ir.Model, weights: Iterable[np.ndarray], *, saturates: bool = False
) -> Dequantized | None:
    """Return a copy of a model without its Q/DQ nodes, or None if it computes on the integers.

    Args:
        quantized: The model.
        weights: The floating-point weights of the reference.
        saturates: Whether values stay within the range of each asymmetric Q/DQ pair.
    """
    model = model_files.load(quantized)
    shapes, result = ShapeAnalysis(model), Dequantized(model, [])
    by_shape: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
    for weight in map(np.squeeze, weights):
        for view in [weight, weight.T] if weight.ndim == 2 else [weight]:
            by_shape[view.shape].append(view)
    for node in [node for node in model.graph.all_nodes() if node.op_type == _DQ]:
        source, scale, build = node.inputs[0], _scale_of(shapes, node), Builder(model, node)
        if source is None or scale is None:
            return None
        if (integers := shapes.constant(source)) is not None:
            axis = node.attributes.get_int("axis", 1)
            value, step = _dequantized(integers, scale, axis)
            weight, doubt = _unrounded(value, step, by_shape[value.squeeze().shape])
            result.doubts.append((value.size, doubt))
            new: ir.Value | None = build.constant(weight.astype(scale.step.dtype))
        elif (quantizer := source.producer()) is not None and quantizer.op_type == _Q:
            new = _without_pair(build, quantizer, _scale_of(shapes, quantizer), scale, saturates)
        else:
            return None
        if new is None:
            return None
        replace_value(node.outputs[0], new)
        remove_dead([node])
    return None if "int8" in graphs.computes_in(model) else result


def _scale_of(shapes: ShapeAnalysis, node: ir.Node) -> _Scale | None:
    """Return the parameters if they are constant, and for integers of at least 8 bits."""
    step, zero_point = (shapes.constant(value) for value in (*node.inputs, None)[1:3])
    dtype = shapes[
        node.outputs[0] if node.op_type == _Q else node.inputs[0] or node.outputs[0]
    ].dtype
    if dtype is None and zero_point is not None:
        dtype = ir.DataType.from_numpy(zero_point.dtype)
    if step is None or dtype is None or dtype.numpy().kind not in "iu":
        return None
    if node.attributes.get_int("block_size") or (zero_point is None and any(node.inputs[2:])):
        return None
    return _Scale(step, np.zeros(step.shape, dtype.numpy()) if zero_point is None else zero_point)


def _dequantized(integers: np.ndarray, scale: _Scale, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a weight's values, and its steps in a shape that broadcasts to them."""
    shape = [1] * integers.ndim
    if scale.step.size > 1:
        shape[axis] = -1
    step, zero_point = (each.astype(np.float32).reshape(shape) for each in scale)
    return np.asarray((integers - zero_point) * step), step


def _unrounded(
    value: np.ndarray, step: np.ndarray, weights: list[np.ndarray]
) -> tuple[np.ndarray, float]:
    """Return the best guess of a weight before its rounding, and the doubt about that."""
    if not value.size or np.ptp(value) == 0:  # A single number sets its own scale.
        return value, _LEAST_DOUBT
    reach = np.abs(step) * 0.5001 + np.abs(value) * 2**-20
    candidates = [weight.reshape(value.shape) for weight in weights]
    # Each is the least and the most that the weight can be, if it comes from that candidate.
    ranges = [(each, each) for each in candidates if _within(each, value, reach)]
    if not ranges and value.ndim > 1:
        pairs = itertools.product(candidates, (0, 1))
        ranges = [*filter(None, (_rescaled(each, value, reach, axis) for each, axis in pairs))]
    ends = [end for both in ranges for end in both] or [value - reach, value + reach]
    least, most = np.min(ends, 0).astype(float), np.max(ends, 0).astype(float)
    doubt = float((most - least).max() / 2 / np.abs(value).max())
    return (least + most) / 2, max(doubt, _LEAST_DOUBT)


def _within(weight: np.ndarray, value: np.ndarray, reach: np.ndarray) -> bool:
    # Most candidates fail on their first few elements, which are quick to try.
    parts = slice(16), slice(None)
    return all((np.abs(weight.flat[p] - value.flat[p]) <= reach.flat[p]).all() for p in parts)


def _rescaled(
    weight: np.ndarray, value: np.ndarray, reach: np.ndarray, axis: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Multiply each channel of a weight by the least and the most that bring it within reach.

    Exporters and quantizers fold a batch norm into a weight as such a factor for each channel.
    """
    others = tuple(other for other in range(value.ndim) if other != axis)
    for part in (slice(None),) * axis + (slice(1),), ...:  # again, the first channel comes first
        divisor = np.where(weight[part] == 0, np.finfo(np.float32).tiny, weight[part].astype(float))
        middle, half = value[part] / divisor, np.abs(reach[part] / divisor)
        least = (middle - half).max(others, keepdims=True)
        most = (middle + half).min(others, keepdims=True)
        if not (least <= most).all():
            return None
    return weight * least, weight * most


def _without_pair(
    build: Builder, quantizer: ir.Node, first: _Scale | None, second: _Scale, saturates: bool
) -> ir.Value | None:
    """Return what a Q and a DQ node would give if they did not round."""
    if first is None:
        return None
    x, dtype = build.op("Identity", quantizer.inputs[0]), second.step.dtype
    if first.step.size > 1 or second.step.size > 1:
        return x if all(map(np.array_equal, first, second)) else None
    (step, zero), (new_step, new_zero) = ([each.item() for each in s] for s in (first, second))
    limits = np.iinfo(first.zero_point.dtype)
    if zero or not limits.min:
        # A quantizer drops a ReLU or ReLU6 whose work the ends of an asymmetric range can do.
        for op_type, end, outwards in ("Max", limits.min, -step), ("Min", limits.max, step):
            bound = (end - zero) * step
            if bound == 0:
                x = build.op(op_type, x, _zero_if_passed(build, x, np.array(outwards, dtype)))
            elif abs(bound - round(bound)) <= abs(bound) * 1e-6:
                x = build.op(op_type, x, np.array(round(bound), dtype))
            elif saturates:
                x = build.op(op_type, x, np.array(bound + outwards / 2, dtype))
    if (step, zero) != (new_step, new_zero):  # This is a fault, which must still show.
        x = build.op("Mul", x, np.array(np.divide(new_step, step), dtype))
        x = build.op("Add", x, np.array((zero - new_zero) * new_step, dtype))
    return x


def _zero_if_passed(build: Builder, x: ir.Value, step: np.ndarray) -> ir.Value:
    """Return 0 if `x` goes over half a `step` past it, and else `step`, which clips nothing.

    A range also ends at 0 if its values pass that only slightly, as those of a GELU may.
    """
    furthest = build.op("ReduceMax", build.op("Div", x, step), keepdims=0)
    is_passed = build.op("Greater", furthest, np.array(0.51, step.dtype))
    return build.op("Where", is_passed, np.zeros_like(step), step)
