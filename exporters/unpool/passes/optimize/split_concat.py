"""Convolving the two halves of a U-Net's concatenation apart, where one is a nearest upsample.

    before:  y = Conv(Concat(NearestUpsample(a), b), w, bias)
    after:   y = Conv(NearestUpsample(a), w[:, :A]) + Conv(b, w[:, A:], bias)

`ReshapeConvolutions` then runs the first of these at the low resolution, with 4/9 of the products
in 2D and 8/27 in 3D. The concatenated tensor is never written.
"""

import math

import numpy as np
import onnx_ir as ir

from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_standard
from unpool.graph.shapes import ShapeAnalysis, is_static
from unpool.passes.base import Pass
from unpool.passes.optimize import phases
from unpool.passes.optimize.edits import image_channels, only_reader

# On a GPU, one more launch and one more pass take about as long as this many products.
_LEAST_SAVED_PRODUCTS = 3e9


class SplitUpsampledConcat(Pass):
    """Split the convolutions for which that saves enough work."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        convolutions = [node for node in model.graph if is_standard(node, "Conv")]
        found = [(node, parts) for node in convolutions if (parts := _parts(shapes, node))]
        for node, parts in found:
            _split(model, node, parts)
        return len(found)


def _parts(shapes: ShapeAnalysis, node: ir.Node) -> list[np.ndarray] | None:
    """Return the weights for each input of the concatenation, if the split pays."""
    x = node.inputs[0]
    concat = x.producer() if x else None
    if x is None or not is_standard(concat, "Concat") or len(x.uses()) > 1 or not only_reader(x):
        return None
    channels = [image_channels(shapes, value) for value in concat.inputs]
    given, rank = shapes.node(node).attributes, shapes[x].rank or 0
    if (
        len(channels) != 2
        or not all(channels)
        or concat.attributes.get_int("axis") not in (1, 1 - rank)
    ):
        return None
    is_plain = all(set(given.get(name, ())) <= {1} for name in ("strides", "dilations"))
    if not is_plain or given.get("group", 1) != 1 or given.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    if not any(UnpoolNode.match(v.producer(), "NearestUpsample") for v in concat.inputs if v):
        return None
    weights = shapes.constant(node.inputs[1])
    if weights is None or weights.ndim != rank or weights.shape[1] != shapes[x].shape[1]:  # type: ignore[index]
        return None
    parts = np.split(weights, channels[:1], axis=1)  # type: ignore[arg-type]
    pairs = zip(filter(None, concat.inputs), parts, strict=True)
    saved = sum(_saved_products(shapes, value, part) for value, part in pairs)
    return parts if saved >= _LEAST_SAVED_PRODUCTS else None


def _saved_products(shapes: ShapeAnalysis, x: ir.Value, weights: np.ndarray) -> float:
    """Return how many fewer products a convolution of `x` needs once its upsample is folded in."""
    upsample = UnpoolNode.match(x.producer(), "NearestUpsample")
    factors = upsample and only_reader(x) and phases.exact_factors(shapes, upsample)
    if not factors:
        return 0
    kernels = weights.shape[2:]
    folded = math.prod(-(-(k - 1) // f) + 1 for k, f in zip(kernels, factors, strict=True))
    saved = math.prod(weights.shape[:2]) * (math.prod(kernels) - folded)
    batch, _, *size = shapes[x].shape or ()
    if not is_static(size):  # A volume is large enough at any usual size.
        return math.inf if saved and len(size) == 3 else 0
    return saved * math.prod(n for n in (batch, *size) if isinstance(n, int))


def _split(model: ir.Model, node: ir.Node, parts: list[np.ndarray]) -> None:
    build, concat = Builder(model, node), node.inputs[0].producer()  # type: ignore[union-attr]
    assert concat is not None
    halves = []
    for x, weights, bias in zip(concat.inputs, parts, ((), node.inputs[2:]), strict=True):
        half = build.node("Conv", x, np.ascontiguousarray(weights), *bias)
        half.attributes.update(node.attributes)
        halves.append(half.outputs[0])
    replace_value(node.outputs[0], build.op("Add", *halves))
    remove_dead([node])
