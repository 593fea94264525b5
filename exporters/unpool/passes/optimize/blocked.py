"""Upsamples that go back to the CPU provider's own kernel.

It runs float32 convolutions in a blocked layout of its own, which its Resize takes too, and
reorders the tensors on both sides of any node of ours. Its MaxPool drops NaN, so that cannot
stand in likewise.
"""

import onnx_ir as ir

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import attributes_of
from unpool.passes.optimize.edits import inputs_of, is_valid_node
from unpool.passes.optimize.layout import near_convolutions

_EXACT_FACTORS = (1, 2, 4, 8)  # at which no formula rounds


def _factors(node: ir.Node) -> list[float] | None:
    x, *size = inputs_of(node)
    given = attributes_of(node)
    if size or x.dtype is not ir.DataType.FLOAT or x.shape is None or len(x.shape) != 4:
        return None
    if given["spatial_rank"] != 2 or given.get("inner_axes") or "pads" in given:
        return None
    if "output_size" in given:
        pairs = list(zip(given["output_size"], x.shape[2:], strict=True))
    else:
        pairs = list(
            zip(given.get("scales", [0, 0]), given.get("scale_divisors", [1, 1]), strict=True)
        )
    factors = [a / b if isinstance(b, int) and b else 0 for a, b in pairs]
    ratios = given.get("ratios", [0, 0])
    exact = all(
        f in _EXACT_FACTORS and r in (0, 1 / f) for f, r in zip(factors, ratios, strict=True)
    )
    return factors if exact else None


def keep_blocked_layout(model: ir.Model) -> int:
    count = 0
    near = near_convolutions(model.graph)
    for node in list(model.graph):
        if node not in near or not is_valid_node(node, "NearestUpsample"):
            continue
        build = Builder(model, node)
        if build.opset >= 11 and (factors := _factors(node)):
            roi, scales = (build.constant(v, ir.DataType.FLOAT) for v in ([], [1, 1, *factors]))
            mode = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            replace_value(node.outputs[0], build.op("Resize", node.inputs[0], roi, scales, **mode))
            remove_dead([node])
            count += 1
    return count
