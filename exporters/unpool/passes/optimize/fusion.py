"""Work that can ride along in a pass of ours."""

import onnx_ir as ir

from unpool import native
from unpool.graph.builder import Builder
from unpool.graph.nodes import attributes_of, is_standard
from unpool.passes.optimize.edits import inputs_of, is_valid_node, only_reader, replace

CONVOLUTIONS = ("Conv", "ConvTranspose")
# ONNX Runtime folds these into the convolution's weights, or fuses them with it.
_FOLDED = ("BatchNormalization", "QuantizeLinear")


def fuse_pads(model: ir.Model) -> int:
    """An upsample and the reflection pad after it."""
    count = 0
    for upsample in list(model.graph):
        if not is_valid_node(upsample, "NearestUpsample") or "pads" in upsample.attributes:
            continue
        pad = only_reader(upsample.outputs[0])
        if (
            pad is None
            or not is_valid_node(pad, "ReflectionPad")
            or len(upsample.outputs[0].uses()) > 1
        ):
            continue
        first, second = attributes_of(upsample), attributes_of(pad)
        if all(first.get(k, 0) == second.get(k, 0) for k in ("spatial_rank", "inner_axes")):
            replace(model, pad, "NearestUpsample", inputs_of(upsample), first | second)
            count += 1
    return count


def _carrier(value: ir.Value, rank: int) -> ir.Node | None:
    """The node of ours that can add a bias to `value` as it reads it."""
    reader = only_reader(value)
    if reader is None or not is_valid_node(reader) or f"Bias{reader.op_type}" not in native.table():
        return None
    given = attributes_of(reader)
    return reader if (given["spatial_rank"], given.get("inner_axes", 0)) == (rank, 0) else None


def fuse_biases(model: ir.Model) -> int:
    """A convolution's bias and ReLU, for each of which the CUDA provider makes a pass of its own.

    They go into the node of ours that follows, or else together into a pad of zero width.
    """
    count = 0
    for convolution in list(model.graph):
        if not is_standard(convolution, *CONVOLUTIONS) or len(inputs_of(convolution)) != 3:
            continue
        (_, weight, bias), x = inputs_of(convolution), convolution.outputs[0]
        rank = len(weight.shape or ()) - 2
        after = only_reader(x)
        if (
            not 1 <= rank <= 3
            or bias.dtype not in native.table()["BiasReflectionPad"].dtypes
            or is_standard(after, *_FOLDED)
        ):
            continue
        relu = after if is_standard(after, "Relu") else None
        result = relu.outputs[0] if relu else x
        carrier = _carrier(result, rank)
        plain = ir.node(
            convolution.op_type,
            convolution.inputs[:2],
            convolution.attributes,
            name=convolution.name,
        )
        convolution.name = None
        raw = Builder(model, convolution).insert(plain).outputs[0]
        raw.dtype, raw.shape = bias.dtype, x.shape or ir.Shape([None] * (rank + 2))
        for value in {x, result}:
            for node, index in value.uses():
                if is_standard(node, "Shape"):
                    node.replace_input_with(index, raw)
        activation = {"relu": int(relu is not None)}
        if carrier:
            inputs = [raw, bias, *inputs_of(carrier)[1:]]
            replace(
                model,
                carrier,
                f"Bias{carrier.op_type}",
                inputs,
                attributes_of(carrier) | activation,
            )
        else:
            attributes: native.Attributes = {
                "spatial_rank": rank,
                "pads": [0] * 2 * rank,
                "relu": int(relu is not None),
            }
            replace(model, relu or convolution, "BiasReflectionPad", [raw, bias], attributes)
        count += 1
    return count
