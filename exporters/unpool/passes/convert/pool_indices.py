"""Reading a standard MaxPool, and tracing indices within planes back to their pool."""

from typing import Any, NamedTuple

import onnx_ir as ir

from unpool.graph.nodes import WINDOW_ATTRIBUTES, UnpoolNode, is_standard
from unpool.graph.shapes import NodeInfo, Shape, product
from unpool.graph.shapes.contents import slices_of
from unpool.graph.shapes.symbols import Size, unknown
from unpool.passes.convert import offsets
from unpool.passes.convert.context import Context, inputs_of, producer_of, require

WINDOW = ("spatial_rank", *WINDOW_ATTRIBUTES)


class Pool(NamedTuple):
    """A pool, standard or ours, with its indices within planes."""

    x: ir.Value
    y: ir.Value
    indices: ir.Value
    window: dict[str, Any]


def trace(context: Context, indices: ir.Value) -> Pool | None:
    """Return the pool that gave these indices within planes, however they were reshaped since."""
    source = context.views_before(indices)[-1]
    node: Any = source.producer()
    if (ours := UnpoolNode.match(node, "IndexedMaxPool", "AdaptiveMaxPool")) and source.index():
        if ours.inner_axes:
            return None
        attributes = {"spatial_rank": ours.spatial_rank, **ours.window_attributes}
    elif context.operands(source, "Sub") and makes_planar(context, node):
        node = inputs_of(node)[0].producer()
        attributes = pool_attributes(context, node)
    else:
        return None
    window = {name: attributes[name] for name in WINDOW if name in attributes}
    return Pool(inputs_of(node)[0], node.outputs[0], source, window)


def _indices_of(value: ir.Value) -> Any:
    """Return the MaxPool whose indices these are, if any."""
    return value.producer() if is_standard(value.producer(), "MaxPool") and value.index() else None


def gives_positions(context: Context, node: ir.Node) -> bool:
    """Return whether a MaxPool's indices are simply the position of each element."""
    get = context.node(node).attributes.get
    steps = (*get("kernel_shape", [0]), *get("strides", ()))
    return set(steps) == {1} and not any(get("pads", ())) and not get("storage_order")


def makes_planar(context: Context, sub: ir.Node) -> bool:
    """Return whether this Sub takes from a MaxPool's indices the first index of each plane."""
    indices, firsts = context.operands(sub.outputs[0], "Sub") or (None, None)
    if indices is None or firsts is None or (pool := _indices_of(indices)) is None:
        return False
    attributes = context.node(pool).attributes
    rank = len(attributes.get("kernel_shape", ()))
    if attributes.get("storage_order") or not rank:
        return False
    if sliced := context.operands(firsts, "Slice"):
        helper = _indices_of(sliced[0])
        if helper is None or not gives_positions(context, helper):
            return False
        # Float16 and int8 tools give each pool a cast of its own. Only the shape matters.
        inputs = inputs_of(helper)[0], inputs_of(pool)[0]
        if inputs[0] is not inputs[1] and not context.shapes.same_shape(*inputs):
            return False
        try:
            taken = slices_of(context.node(producer_of(firsts)), rank + 2)
        except (TypeError, ValueError, IndexError):
            return False
        return taken == (slice(None),) * 2 + (slice(0, 1, 1),) * rank
    shape, found = context.shapes[inputs_of(pool)[0]].shape, offsets.match(context, firsts, indices)
    return shape is not None and found == (2, product(shape[2:]))


def _same_pads(auto_pad: str, n: Size, extent: int, stride: int) -> tuple[int, int]:
    """Return the pads of one axis that do what auto_pad's SAME does at every input size."""
    remainders = [(n - 1) % stride + 1] if isinstance(n, int) else [1, stride]
    totals = [extent - remainder for remainder in remainders]
    require(min(totals) >= 0, "runtimes disagree on auto_pad with a stride over the kernel")
    begins = {(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals}
    require(len(begins) == 1, "auto_pad gives pads that change with the input's size")
    begin = begins.pop()
    # Padding at the end past the last window changes nothing.
    return begin, max(totals) - begin


def pool_attributes(context: Context, node: ir.Node) -> dict[str, Any]:
    """Return a MaxPool's attributes as IndexedMaxPool takes them."""
    info = context.node(node)
    get = info.attributes.get
    kernel = list(get("kernel_shape", ()))
    rank = len(kernel)
    require(1 <= rank <= 3, f"it has {rank} spatial axes")
    strides, dilations = list(get("strides", [1] * rank)), list(get("dilations", [1] * rank))
    pads, auto_pad = list(get("pads", [0] * 2 * rank)), get("auto_pad", "NOTSET")
    lengths = (len(strides), len(dilations), len(pads))
    require(lengths == (rank, rank, 2 * rank) and min(strides) > 0, "its attributes are malformed")
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    if auto_pad != "NOTSET":
        require(not get("ceil_mode"), "runtimes disagree on auto_pad with ceil_mode")
        pads = [0] * 2 * rank
    if auto_pad.startswith("SAME"):
        require(extents == kernel, "runtimes disagree on auto_pad with dilation")
        for i, n in enumerate(pool_input_shape(info, rank)[-rank:]):
            pads[i], pads[rank + i] = _same_pads(auto_pad, n, extents[i], strides[i])
    require(
        all(pad < extent for pad, extent in zip(pads, extents * 2, strict=True)),
        "a window can lie wholly in the padding",
    )
    attributes = dict(zip(WINDOW, (rank, kernel, strides, pads, dilations), strict=True))
    return attributes | ({"ceil_mode": 1} if get("ceil_mode") else {})


def pool_input_shape(info: NodeInfo, rank: int) -> Shape:
    return (info.inputs[0] and info.inputs[0].shape) or tuple(unknown() for _ in range(rank + 2))
