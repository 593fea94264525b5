"""Which standard nodes TensorRT takes as they are. The portable target leaves those alone."""

import onnx_ir as ir

from unpool.passes.convert.context import Context

_TYPES = (None, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_TRANSFORMATIONS = ("asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel")


def tensorrt_accepts(context: Context, node: ir.Node) -> bool:
    """Return whether TensorRT parses a node at which one of the conversion passes starts."""
    if node.op_type in ("ATen", "Compress", "MaxUnpool"):
        return False
    if node.op_type not in ("GlobalMaxPool", "MaxPool", "Pad", "Resize", "Upsample"):
        return True
    info = context.node(node)
    get = info.attributes.get
    if node.op_type == "Pad":
        return info.input().dtype is not ir.DataType.UINT8
    if info.input().dtype not in _TYPES:
        return False
    if node.op_type == "MaxPool":
        return len(node.outputs) == 1 and set(get("dilations", ())) <= {1}
    transformation = get("coordinate_transformation_mode", "half_pixel")
    if transformation == "tf_half_pixel_for_nn":
        return get("nearest_mode", "round_prefer_floor") == "round_prefer_floor"
    stretches = get("keep_aspect_ratio_policy", "stretch") == "stretch"
    return stretches and transformation in _TRANSFORMATIONS
