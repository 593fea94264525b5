"""Output types and shapes: ONNX's inference, and rules where that loses track of a size."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from unpool import native
from unpool.graph.analysis.fact import Call, Fact, Shape, is_static, product
from unpool.graph.analysis.symbols import Size, result_of, unknown

_schema = cache(onnx.defs.get_schema)


def by_onnx(call: Call, attributes: Sequence[ir.Attr], output_count: int) -> list[Fact]:
    """Each symbol goes in under a name, so that those which come out can be recognised."""
    names: dict[Size, str] = {}
    types, data = {}, {}
    node = onnx.NodeProto(op_type=call.op_type, output=[f"y{i}" for i in range(output_count)])
    for i, fact in enumerate(call.inputs):
        node.input.append(name := "" if fact is None else f"x{i}")
        if fact is None:
            continue
        if fact.dtype is None:
            return [Fact()] * output_count
        dims: Any = fact.shape and [
            n if isinstance(n, int) else names.setdefault(n, f"n{len(names)}") for n in fact.shape
        ]
        types[name] = onnx.helper.make_tensor_type_proto(fact.dtype, dims)
        if (numbers := fact.numbers) is not None:
            array = np.array(numbers, fact.dtype.numpy()).reshape(dims or ())
            data[name] = onnx.numpy_helper.from_array(array)
    for attribute in attributes:
        ir.serde.serialize_attribute_into(node.attribute.add(), attribute)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            _schema(call.op_type, call.opset),
            node,
            types,
            data,
            opset_imports=[onnx.helper.make_opsetid("", call.opset)],
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        RuntimeError,
    ):
        return [Fact()] * output_count
    sizes = {name: size for size, name in names.items()}
    return [_fact(inferred.get(name, onnx.TypeProto()).tensor_type, sizes) for name in node.output]


def _fact(tensor: Any, sizes: dict[str, Size]) -> Fact:
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param) or unknown()
        for dim in tensor.shape.dim
    )
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    return Fact(dtype, shape if tensor.HasField("shape") else None)


def of_ours(call: Call) -> list[Fact]:
    """The outputs of an `ai.unpool` node, by the kernels' own shape rules."""
    node, inputs = native.Node(call.op_type, call.attributes), [f or Fact() for f in call.inputs]
    facts = []
    for output, port in enumerate(node.op.outputs[: node.output_count]):
        sizes = []
        rank = len(inputs[0].shape or ())
        for rule in node.shape_rules(output, rank, len(inputs)) if rank else ():
            source = inputs[rule.input]
            is_size = node.op.inputs[rule.input].role is native.Role.SIZE
            known = source.elements if is_size else source.shape
            n = known[rule.axis] if known else unknown()
            sizes.append((n * rule.a + rule.b) // rule.c)
        dtype = ir.DataType(port.dtype) if port.dtype else inputs[0].dtype
        facts.append(Fact(dtype, tuple(sizes) or None))
    return facts


def _shape(call: Call, index: int = 0) -> Any:
    return (call.input(index) or Fact()).shape


def _elements(call: Call, index: int) -> Any:
    return (call.input(index) or Fact()).elements


def _windows(call: Call) -> Shape | None:
    x, get = _shape(call), call.attributes.get
    kernel = get("kernel_shape") or _shape(call, 1)[2:]
    rank = len(kernel)
    pads, auto_pad = get("pads", [0] * 2 * rank), get("auto_pad", "NOTSET")
    sizes = list(x[:-rank])
    if call.op_type == "Conv":
        sizes[1] = _shape(call, 1)[0]
    elif call.op_type == "ConvTranspose":
        if get("output_shape") or auto_pad != "NOTSET":
            return None
        sizes[1] = _shape(call, 1)[1] * get("group", 1)
    for i, n in enumerate(x[-rank:]):
        stride = get("strides", [1] * rank)[i]
        slack = pads[i] + pads[rank + i] - (kernel[i] - 1) * get("dilations", [1] * rank)[i] - 1
        if call.op_type == "ConvTranspose":
            sizes.append((n - 1) * stride - slack + get("output_padding", [0] * rank)[i])
            continue
        if auto_pad.startswith("SAME"):
            slack = -1
        elif get(
            "ceil_mode"
        ):  # before opset 22, ONNX's inference keeps a window that runtimes drop
            slack = min(slack + stride - 1, pads[i] - 1)
        sizes.append((n + slack) // stride + 1)
    return tuple(sizes)


def _reshape(call: Call) -> Shape:
    x, sizes = _shape(call), _elements(call, 1)
    if not call.attributes.get("allowzero"):
        sizes = [x[i] if n == 0 else n for i, n in enumerate(sizes)]
    if -1 in sizes:
        i = sizes.index(-1)
        sizes[i] = unknown() if x is None else product(x) // product(sizes[:i] + sizes[i + 1 :])
    return tuple(sizes)


def _expand(call: Call) -> Shape:
    x, wanted = _shape(call), tuple(_elements(call, 1))
    rank = max(len(x), len(wanted))
    pairs = zip((1,) * (rank - len(x)) + x, (1,) * (rank - len(wanted)) + wanted, strict=True)
    return tuple(a if b in (1, a) else b if a == 1 else result_of("max", a, b) for a, b in pairs)


def _range(call: Call) -> Shape | None:
    (start,), (limit,), (step,) = (_elements(call, i) for i in range(3))
    if (start, step) != (0, 1) or is_static([limit]):
        return None
    size, factor = limit if isinstance(limit, tuple) else (limit, 1)
    return (size,) if factor == 1 else None


def _concat(call: Call) -> Shape:
    axis, shapes = call.attributes["axis"], [_shape(call, i) for i in range(len(call.inputs))]
    # The inputs must agree off the axis, so any one's size will do.
    sizes = [next((n for n in ns if isinstance(n, int)), ns[0]) for ns in zip(*shapes, strict=True)]
    sizes[axis] = sum(shape[axis] for shape in shapes)
    return tuple(sizes)


def pads_of(call: Call, rank: int) -> list[tuple[Any, Any]] | None:
    """A Pad's beginning and end per axis, if they are constant."""
    pads, axes = call.operand(1, "pads"), call.operand(3, "axes", range(rank))
    if pads is None or axes is None or len(pads) != 2 * len(axes):
        return None
    by_axis = {axis % rank: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]


def _pad(call: Call) -> Shape | None:
    x = _shape(call)
    pads = pads_of(call, len(x))
    return None if pads is None else tuple(n + a + b for n, (a, b) in zip(x, pads, strict=True))


def resize_request(call: Call, rank: int) -> tuple[str, dict[int, Any]] | None:
    """("scales" or "sizes", that number by axis), unless it is given at run time."""
    old = call.op_type == "Upsample" or call.opset < 11
    sizes = None if old else call.input(3)
    if sizes is not None and sizes.shape != (0,):
        kind, given = "sizes", sizes.elements
    else:
        kind, given = "scales", call.operand(1 if old else 2, "scales")
    axes = call.attributes.get("axes", range(rank))
    if given is None or len(given) != len(axes):
        return None
    return kind, {axis % rank: n for axis, n in zip(axes, given, strict=True)}


def _resize(call: Call) -> Shape:
    """Runtimes round other products in ways of their own, so those stay unknown."""
    sizes, request = list(_shape(call)), resize_request(call, len(_shape(call)))
    stretches = call.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    crops = call.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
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


# A rule may fail with one of `RULE_ERRORS` where something that it needs is unknown or malformed.
RULE_ERRORS = (TypeError, ValueError, LookupError, ArithmeticError)
RULES: dict[str, Callable[[Call], Shape | None]] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"), _windows),
    "Concat": _concat,
    "ConstantOfShape": lambda call: tuple(_elements(call, 0)),
    "Expand": _expand,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Upsample": _resize,
}
