"""The type and shape of the common operators' first output.

These rules are much quicker than ONNX's inference, and they keep track of symbolic sizes. A rule
raises one of `RULE_ERRORS` where something that it needs is unknown or malformed.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import onnx_ir as ir

from unpool.graph.shapes.info import NodeInfo, Shape, is_static, product
from unpool.graph.shapes.symbols import Size, broadcast, origin_of, result_of, unknown

RULE_ERRORS = (TypeError, ValueError, LookupError, ArithmeticError)
WHOLE_AXIS = 2**31 - 1  # A Slice that ends here or later is written to mean "to the end".
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where"),
    *("And", "Or", "Xor", *COMPARISONS),
)
_KEEPING_SHAPE = (
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Swish", "Softplus"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Clip", "Softmax", "LogSoftmax", "Dropout"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization"),
    *("Abs", "Neg", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Reciprocal", "Floor", "Ceil"),
    *("Identity", "Cast", "CastLike", "Not", "IsNaN", "ScatterND", "ScatterElements"),
)


def output_dtype(node: NodeInfo) -> ir.DataType | None:
    """Return the first output's element type, for an operator in `RULES`."""
    match node.op_type:
        case "Cast":
            return ir.DataType(node.attributes["to"])
        case "CastLike" | "Where":
            return node.input(1).dtype
        case "Shape":
            return ir.DataType.INT64
        case "ConstantOfShape":
            fill = node.attributes.get("value")
            return ir.DataType.FLOAT if fill is None else fill.dtype
        case name if name in COMPARISONS or name == "IsNaN":
            return ir.DataType.BOOL
        case "Conv" | "ConvTranspose" | "Add" | "Sub" | "Mul" | "Div" | "InstanceNormalization":
            return node.input().dtype or node.input(1).dtype
    return node.input().dtype


def _shape(node: NodeInfo, index: int = 0) -> Any:
    return node.input(index).shape


def _elements(node: NodeInfo, index: int) -> Any:
    return node.input(index).elements


def input_shape(node: NodeInfo) -> Shape | None:
    """Return the first input's shape. Its rank may follow from the weights, pads or scales."""
    if (shape := _shape(node)) is not None:
        return shape
    get, rank = node.attributes.get, None
    if get("kernel_shape"):
        rank = len(get("kernel_shape", ())) + 2
    elif node.op_type in ("Conv", "ConvTranspose"):
        rank = node.input(1).rank
    elif node.op_type == "Transpose" and get("perm"):
        rank = len(get("perm", ()))
    elif node.op_type == "Pad" and not node.has_input(3):
        rank = len(get("pads") or _elements(node, 1) or ()) // 2
    elif node.op_type in ("Resize", "Upsample") and not get("axes"):
        lengths = [len(_elements(node, i) or ()) for i in ((1,) if _is_old(node) else (2, 3))]
        rank = max(len(get("scales", ())), *lengths)
    return tuple(unknown() for _ in range(rank)) if rank else None


def _broadcast_shapes(a: Shape, b: Shape) -> Shape:
    if a == b:
        return a
    rank = max(len(a), len(b))
    return tuple(map(broadcast, (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b))


def _elementwise(node: NodeInfo) -> Shape | None:
    shapes = [_shape(node, i) for i in range(len(node.inputs))]
    if node.opset < 7:  # broadcasting went one way, along an attribute's axis
        return shapes[0]
    return None if None in shapes else reduce(_broadcast_shapes, shapes)


def _sliding_window(node: NodeInfo) -> Shape:
    x: Any = input_shape(node)
    get = node.attributes.get
    kernel = get("kernel_shape") or _shape(node, 1)[2:]
    rank = len(kernel)
    pads, auto_pad = get("pads", [0] * 2 * rank), get("auto_pad", "NOTSET")
    strides, dilations = get("strides", [1] * rank), get("dilations", [1] * rank)
    sizes = list(x[:-rank])
    if node.op_type in ("Conv", "ConvTranspose"):
        weights = _shape(node, 1) or (unknown(), unknown())
        sizes[1] = weights[0] if node.op_type == "Conv" else weights[1] * get("group", 1)
    for i, n in enumerate(x[-rank:]):
        stride = strides[i]
        slack = pads[i] + pads[rank + i] - (kernel[i] - 1) * dilations[i] - 1
        if node.op_type == "ConvTranspose":
            if get("output_shape") or auto_pad.startswith("SAME"):
                sizes.append(get("output_shape", [unknown()] * rank)[i - rank])
            else:
                sizes.append(n * stride + (get("output_padding", [0] * rank)[i] - stride - slack))
            continue
        if auto_pad.startswith("SAME"):
            slack = -1
        elif get("ceil_mode"):
            # Runtimes drop a last window that starts in the padding. ONNX's inference keeps it.
            slack = min(slack + stride - 1, pads[i] - 1)
        # Runtimes disagree on the result where the window is larger than the input.
        too_small = isinstance(n + slack, int) and n + slack < 0
        sizes.append(unknown() if too_small else (n + (slack + stride)) // stride)
    return tuple(sizes)


def _max_unpool(node: NodeInfo) -> Shape:
    x: Any = input_shape(node)
    if node.has_input(2):
        sizes = tuple(_elements(node, 2))
        return sizes if len(sizes) == len(x) else tuple(unknown() for _ in x)
    kernel, get = node.attributes["kernel_shape"], node.attributes.get
    rank = len(kernel)
    strides, pads = get("strides", [1] * rank), get("pads", [0] * 2 * rank)
    axes = zip(x[2:], kernel, strides, pads[:rank], pads[rank:], strict=True)
    return x[:2] + tuple((n - 1) * s + k - begin - end for n, k, s, begin, end in axes)


def _reshape(node: NodeInfo) -> Shape:
    x = _shape(node)
    # A number that the caller feeds may be a 0 or a -1, which do not stand for themselves.
    sizes = [unknown() if origin_of(n) == ("fed",) else n for n in _elements(node, 1)]
    if not node.attributes.get("allowzero"):
        sizes = [n if n != 0 else unknown() if x is None else x[i] for i, n in enumerate(sizes)]
    if -1 in sizes:
        i = sizes.index(-1)
        sizes[i] = unknown() if x is None else product(x) // product(sizes[:i] + sizes[i + 1 :])
    return tuple(sizes)


def _flatten(node: NodeInfo) -> Shape:
    x, axis = _shape(node), node.attributes.get("axis", 1)
    return product(x[:axis]), product(x[axis:])


def _unsqueeze(node: NodeInfo) -> Shape:
    sizes, axes = list(_shape(node)), node.operand(1, "axes")
    for axis in sorted(axis % (len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return tuple(sizes)


def _squeeze(node: NodeInfo) -> Shape | None:
    x, axes = _shape(node), node.operand(1, "axes", [])
    if axes == []:
        return tuple(n for n in x if n != 1) if is_static(x) else None
    dropped = {axis % len(x) for axis in axes}
    return tuple(n for axis, n in enumerate(x) if axis not in dropped)


def _transpose(node: NodeInfo) -> Shape:
    x: Any = input_shape(node)
    return tuple(x[axis] for axis in node.attributes.get("perm") or reversed(range(len(x))))


def _gather(node: NodeInfo) -> Shape:
    x = _shape(node)
    axis = node.attributes.get("axis", 0) % len(x)
    return x[:axis] + _shape(node, 1) + x[axis + 1 :]


def _slice(node: NodeInfo) -> Shape:
    sizes = list(_shape(node))
    starts = node.attributes.get("starts") or _elements(node, 1)
    ends = node.attributes.get("ends") or _elements(node, 2)
    axes = node.operand(3, "axes", range(len(starts)))
    steps = node.operand(4, "steps", [1] * len(starts))
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        n, (start, end, step) = sizes[axis], bounds
        if is_static([n, *bounds]) and (step > 0 or start >= -n):
            sizes[axis] = len(range(n)[start:end:step])
        elif (start, step) != (0, 1) or not (end == n or (is_static([end]) and end >= WHOLE_AXIS)):
            sizes[axis] = result_of("slice", n, *bounds)
    return tuple(sizes)


def _depth_to_space(node: NodeInfo) -> Shape:
    (batch, channels, height, width), block = _shape(node), node.attributes["blocksize"]
    return batch, channels // (block * block), height * block, width * block


def _range(node: NodeInfo) -> Shape:
    (start,), (limit,), (step,) = (_elements(node, i) for i in range(3))
    if is_static([start, limit, step]):
        if isinstance(step, int):
            return (len(range(start, limit, step)),)
        raise LookupError  # ONNX's inference knows how floats round
    size, factor = limit if isinstance(limit, tuple) else (limit, 1)
    return (size if (start, step, factor) == (0, 1, 1) else unknown(),)


def _concat(node: NodeInfo) -> Shape:
    axis, shapes = node.attributes["axis"], [_shape(node, i) for i in range(len(node.inputs))]
    known = [shape for shape in shapes if shape is not None]
    # The inputs must agree off the axis, so any one's size will do.
    sizes = [next((n for n in ns if isinstance(n, int)), ns[0]) for ns in zip(*known, strict=True)]
    sizes[axis] = sum(shape[axis] for shape in known) if known == shapes else unknown()
    return tuple(sizes)


def pads_of(node: NodeInfo, rank: int) -> list[tuple[int, int]] | None:
    """Return what a Pad adds before and after each axis, if that is constant."""
    pads = symbolic_pads_of(node, rank)
    return pads if pads is not None and all(map(is_static, pads)) else None


def symbolic_pads_of(node: NodeInfo, rank: int) -> list[tuple[Any, Any]] | None:
    """Return the same as `pads_of`, but also where the pads follow from sizes at run time."""
    pads = node.attributes.get("pads") or _elements(node, 1)
    axes = node.operand(3, "axes", range(rank))
    if pads is None or axes is None or len(pads) != 2 * len(axes):
        return None
    by_axis = {axis % rank: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]


def _pad(node: NodeInfo) -> Shape:
    x: Any = input_shape(node)
    pads = symbolic_pads_of(node, len(x)) or [(unknown(), 0) for _ in x]
    return tuple(n + (begin + end) for n, (begin, end) in zip(x, pads, strict=True))


def _is_old(resize: NodeInfo) -> bool:
    return resize.op_type == "Upsample" or resize.opset < 11


def resize_request(node: NodeInfo, rank: int) -> tuple[str, dict[int, Any]] | None:
    """Return "scales" or "sizes", and that number by axis; None if scales come at run time."""
    if not _is_old(node) and node.has_input(3) and _shape(node, 3) != (0,):
        kind, given = "sizes", _elements(node, 3)
    else:
        kind, given = "scales", node.operand(1 if _is_old(node) else 2, "scales")
    axes = node.attributes.get("axes", range(rank))
    if given is None or len(given) != len(axes):
        return None
    return kind, {axis % rank: n for axis, n in zip(axes, given, strict=True)}


def _resize(node: NodeInfo) -> Shape:
    """A size stays unknown where runtimes round its product in ways of their own."""
    sizes: list[Size] = list(input_shape(node))  # type: ignore[arg-type]
    request, get = resize_request(node, len(sizes)), node.attributes.get
    stretches = get("keep_aspect_ratio_policy", "stretch") == "stretch"
    crops = get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not request or not stretches or crops:
        return tuple(unknown() for _ in sizes)
    for axis, given in request[1].items():
        n = sizes[axis]
        if request[0] == "sizes":
            sizes[axis] = given
        elif (given * 256).is_integer():
            sizes[axis] = n * int(given * 256) // 256
        elif isinstance(n, int) and abs(n * given - round(n * given)) > n * given * 1e-6:
            sizes[axis] = math.floor(n * given)
        else:
            sizes[axis] = result_of("resized", n, given)
    return tuple(sizes)


RULES: dict[str, Callable[[NodeInfo], Shape | None]] = {
    **dict.fromkeys(_KEEPING_SHAPE, _shape),
    **dict.fromkeys(_BROADCASTING, _elementwise),
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"), _sliding_window),
    **dict.fromkeys(
        ("GlobalAveragePool", "GlobalMaxPool"),
        lambda node: _shape(node)[:2] + (1,) * (len(_shape(node)) - 2),
    ),
    "Concat": _concat,
    "ConstantOfShape": lambda node: tuple(_elements(node, 0)),
    "DepthToSpace": _depth_to_space,
    "Expand": lambda node: _broadcast_shapes(_shape(node), tuple(_elements(node, 1))),
    "Flatten": _flatten,
    "Gather": _gather,
    "MaxUnpool": _max_unpool,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda node: (
        len(_shape(node)[node.attributes.get("start") : node.attributes.get("end")]),
    ),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": lambda node: tuple(
        n * times for n, times in zip(_shape(node), _elements(node, 1), strict=True)
    ),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
