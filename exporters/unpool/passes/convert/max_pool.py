"""MaxPool, alone or as PyTorch writes one with indices.

ONNX's indices count across the whole tensor. PyTorch's exporters make them count within a plane by
subtracting each plane's first index, which they take from a second pool with a kernel of 1.
"""

from typing import Any, NamedTuple

import onnx_ir as ir

from unpool.graph.builder import Builder, is_used
from unpool.graph.nodes import attributes_of, is_ours, is_standard
from unpool.graph.shapes import NodeInfo, Shape, is_static, product
from unpool.graph.shapes.contents import slices_of
from unpool.graph.shapes.symbols import Size, unknown
from unpool.passes.convert import offsets
from unpool.passes.convert.context import Context, Rewrite, require

WINDOW = ("spatial_rank", "kernel_shape", "strides", "pads", "dilations")


class Pool(NamedTuple):
    """A pool, standard or ours, with its indices within planes."""

    x: ir.Value
    y: ir.Value
    indices: ir.Value
    window: dict[str, Any]


def trace(context: Context, indices: ir.Value) -> Pool | None:
    """The pool whose indices within planes these are, however reshaped."""
    source = context.views_before(indices)[-1]
    node: Any = source.producer()
    if is_ours(node, "IndexedMaxPool", "AdaptiveMaxPool") and source.index() == 1:
        attributes = attributes_of(node)
        if attributes.get("inner_axes"):
            return None
    elif context.operands(source, "Sub") and _makes_planar(context, node):
        node = node.inputs[0].producer()
        attributes = _attributes(context, node)
    else:
        return None
    window = {name: attributes[name] for name in WINDOW if name in attributes}
    return Pool(node.inputs[0], node.outputs[0], source, window)


def _indices_of(value: Any) -> Any:
    """The MaxPool whose indices these are, if any."""
    return value.producer() if is_standard(value.producer(), "MaxPool") and value.index() else None


def _is_probe(context: Context, node: ir.Node) -> bool:
    """Whether a MaxPool's indices are simply the position of each element."""
    get = context.call(node).attributes.get
    steps = (*get("kernel_shape", [0]), *get("strides", ()))
    return set(steps) == {1} and not any(get("pads", ())) and not get("storage_order")


def _makes_planar(context: Context, sub: ir.Node) -> bool:
    """Whether this Sub takes from a MaxPool's indices the first index of each plane."""
    indices, firsts = context.operands(sub.outputs[0], "Sub") or (None, None)
    if indices is None or firsts is None or (pool := _indices_of(indices)) is None:
        return False
    attributes = context.call(pool).attributes
    rank = len(attributes.get("kernel_shape", ()))
    if attributes.get("storage_order") or not rank:
        return False
    if sliced := context.operands(firsts, "Slice"):
        probe = _indices_of(sliced[0])
        if probe is None or probe.inputs[0] is not pool.inputs[0] or not _is_probe(context, probe):
            return False
        try:
            taken = slices_of(context.call(firsts.producer()), rank + 2)
        except (TypeError, ValueError, IndexError):
            return False
        return taken == (slice(None),) * 2 + (slice(0, 1, 1),) * rank
    shape, found = context.facts[pool.inputs[0]].shape, offsets.match(context, firsts, indices)
    return shape is not None and found == (2, product(shape[2:]))


def _same_pads(auto_pad: str, n: Size, reach: int, stride: int) -> tuple[int, int]:
    remainders = [(n - 1) % stride + 1] if isinstance(n, int) else [1, stride]
    totals = [reach - remainder for remainder in remainders]
    require(min(totals) >= 0, "runtimes disagree on auto_pad with a stride over the kernel")
    begins = {(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals}
    require(len(begins) == 1, "auto_pad gives pads that change with the input's size")
    begin = begins.pop()
    # Padding at the end past the last window changes nothing.
    return begin, max(totals) - begin


def _attributes(context: Context, node: ir.Node) -> dict[str, Any]:
    """A MaxPool's attributes as IndexedMaxPool takes them."""
    call = context.call(node)
    get = call.attributes.get
    kernel = list(get("kernel_shape", ()))
    rank = len(kernel)
    require(1 <= rank <= 3, f"it has {rank} spatial axes")
    strides, dilations = list(get("strides", [1] * rank)), list(get("dilations", [1] * rank))
    pads, auto_pad = list(get("pads", [0] * 2 * rank)), get("auto_pad", "NOTSET")
    lengths = (len(strides), len(dilations), len(pads))
    require(lengths == (rank, rank, 2 * rank) and min(strides) > 0, "its attributes are malformed")
    reaches = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    if auto_pad != "NOTSET":
        require(not get("ceil_mode"), "runtimes disagree on auto_pad with ceil_mode")
        pads = [0] * 2 * rank
    if auto_pad.startswith("SAME"):
        require(reaches == kernel, "runtimes disagree on auto_pad with dilation")
        for i, n in enumerate(_input_shape(call, rank)[-rank:]):
            pads[i], pads[rank + i] = _same_pads(auto_pad, n, reaches[i], strides[i])
    require(
        all(pad < reach for pad, reach in zip(pads, reaches * 2, strict=True)),
        "a window can lie wholly in the padding",
    )
    attributes = dict(zip(WINDOW, (rank, kernel, strides, pads, dilations), strict=True))
    return attributes | ({"ceil_mode": 1} if get("ceil_mode") else {})


def _input_shape(call: NodeInfo, rank: int) -> Shape:
    return (call.inputs[0] and call.inputs[0].shape) or tuple(unknown() for _ in range(rank + 2))


def _column_major(builder: Builder, indices: ir.Value, sizes: list[Any]) -> ir.Value:
    result = None
    for size in reversed(sizes[1:]):
        rest = builder.op("Div", indices, size)
        digit = builder.op("Sub", indices, builder.op("Mul", rest, size))
        result = (
            digit if result is None else builder.op("Add", builder.op("Mul", result, size), digit)
        )
        indices = rest
    if result is None:
        return indices
    return builder.op("Add", builder.op("Mul", result, sizes[0]), indices)


def _apply(context: Context, node: Any) -> ir.Node | None:
    x, y = node.inputs[0], node.outputs[0]
    indices = node.outputs[1] if len(node.outputs) > 1 and is_used(node.outputs[1]) else None
    readers = indices.consumers() if indices else ()
    sliced_only = all(is_standard(reader, "Slice") for reader in readers)
    if readers and sliced_only and not is_used(y) and _is_probe(context, node):
        subs = [sub for reader in readers for sub in reader.outputs[0].consumers()]
        if subs and all(_makes_planar(context, sub) for sub in subs):
            return None  # it goes, or stays, with the pool that it serves
    attributes, call = _attributes(context, node), context.call(node)
    rank = attributes["spatial_rank"]
    shape = _input_shape(call, rank)
    subs = [sub for sub in readers if sub.inputs[0] is indices and _makes_planar(context, sub)]
    if indices and call.opset < 11 and (len(subs) < len(readers) or indices.is_graph_output()):
        require(
            is_static(shape) and call.opset > 8, "its indices need a static shape before opset 11"
        )
    builder = context.builder(node)
    wanted = {"return_indices": 1} if indices else {}
    new = context.ours(builder, "IndexedMaxPool", [x], attributes | wanted, node)
    context.replace(y, new.outputs[0])
    if indices is None:
        return new
    planar = new.outputs[1]
    # The new value can take the name of one Sub's result, unless that is a name in a subgraph.
    heir = next((sub for sub in subs if sub.graph is node.graph), None)
    for sub in subs:
        old = sub.outputs[0]
        if sub is heir:
            context.replace(old, planar)
        elif old.is_graph_output():
            context.replace(old, context.builder(sub).op("Identity", planar))
        else:
            old.replace_all_uses_with(planar)
            context.replaced.append(sub)
    if len(subs) < len(readers) or indices.is_graph_output():
        if call.attributes.get("storage_order"):
            sizes = [offsets.size(builder, x, shape, axis) for axis in range(2, len(shape))]
            planar = _column_major(builder, planar, sizes)
        context.replace(indices, builder.op("Add", planar, offsets.emit(builder, x, shape, rank)))
    return new


REWRITE = Rewrite("max_pool", ("MaxPool",), _apply)
