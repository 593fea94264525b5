"""A MaxPool becomes an IndexedMaxPool, which gives indices within each plane as PyTorch does.

    before:  y, whole = MaxPool(x)
             _, positions = MaxPool<kernel_shape=[1, 1]>(x)
             indices = Sub(whole, Slice(positions))          or  Mod(whole, height * width)
    after:   y, indices = IndexedMaxPool(x)

ONNX's indices count across the whole tensor. PyTorch's exporters subtract each plane's first index,
which they take from a second pool, and tf2onnx takes a remainder. Any other reader of the indices
gets each plane's offset added back.
"""

from typing import Any, NamedTuple

import onnx_ir as ir

from unpool.graph.builder import Builder, is_used
from unpool.graph.nodes import WINDOW_ATTRIBUTES, UnpoolNode, is_standard
from unpool.graph.shapes import NodeInfo, Shape, is_static, product
from unpool.graph.shapes.contents import slices_of
from unpool.graph.shapes.symbols import Size, unknown
from unpool.passes.convert import offsets
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, require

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
    elif context.operands(source, "Sub") and _makes_planar(context, node):
        node = node.inputs[0].producer()
        attributes = _attributes(context, node)
    else:
        return None
    window = {name: attributes[name] for name in WINDOW if name in attributes}
    return Pool(node.inputs[0], node.outputs[0], source, window)


def _indices_of(value: Any) -> Any:
    """Return the MaxPool whose indices these are, if any."""
    return value.producer() if is_standard(value.producer(), "MaxPool") and value.index() else None


def _gives_positions(context: Context, node: ir.Node) -> bool:
    """Return whether a MaxPool's indices are simply the position of each element."""
    get = context.node(node).attributes.get
    steps = (*get("kernel_shape", [0]), *get("strides", ()))
    return set(steps) == {1} and not any(get("pads", ())) and not get("storage_order")


def _makes_planar(context: Context, sub: ir.Node) -> bool:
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
        if (
            helper is None
            or helper.inputs[0] is not pool.inputs[0]
            or not _gives_positions(context, helper)
        ):
            return False
        try:
            taken = slices_of(context.node(firsts.producer()), rank + 2)
        except (TypeError, ValueError, IndexError):
            return False
        return taken == (slice(None),) * 2 + (slice(0, 1, 1),) * rank
    shape, found = context.shapes[pool.inputs[0]].shape, offsets.match(context, firsts, indices)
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


def _attributes(context: Context, node: ir.Node) -> dict[str, Any]:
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
        for i, n in enumerate(_input_shape(info, rank)[-rank:]):
            pads[i], pads[rank + i] = _same_pads(auto_pad, n, extents[i], strides[i])
    require(
        all(pad < extent for pad, extent in zip(pads, extents * 2, strict=True)),
        "a window can lie wholly in the padding",
    )
    attributes = dict(zip(WINDOW, (rank, kernel, strides, pads, dilations), strict=True))
    return attributes | ({"ceil_mode": 1} if get("ceil_mode") else {})


def _input_shape(info: NodeInfo, rank: int) -> Shape:
    return (info.inputs[0] and info.inputs[0].shape) or tuple(unknown() for _ in range(rank + 2))


def _column_major(builder: Builder, indices: ir.Value, sizes: list[Any]) -> ir.Value:
    """Return row-major indices within a plane of these sizes as column-major ones."""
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


def _small_inputs(context: Context, attributes: Any, shape: Shape, plain: bool) -> dict[str, int]:
    """Return the attribute for an input that may be shorter than the window, or decline.

    ONNX Runtime rounds the output size towards zero. So an axis that falls short by less than a
    stride gives one partial window, and a shorter one an empty output. PyTorch refuses both.
    Only a `plain` pool, which TensorRT takes as it is, is worth leaving for that alone.
    """
    rank, pads, extra = attributes["spatial_rank"], attributes["pads"], {}
    may_be_empty = False
    names = ("kernel_shape", "strides", "dilations")
    for i, (n, kernel, stride, dilation) in enumerate(
        zip(shape[-rank:], *map(attributes.get, names), strict=True)
    ):
        if isinstance(n, int):
            continue
        shortfall = (kernel - 1) * dilation - pads[i] - pads[rank + i]  # on an axis of 1
        if shortfall >= stride or (dilation > 1 and pads[i] + pads[rank + i]):
            context.narrow_inputs("an input may be too small for its window")
        may_be_partial = shortfall > 0 and stride > 1 and "ceil_mode" not in attributes
        if may_be_partial and (context.settings.keep_results or not context.pytorch):
            extra["partial_window"] = 1
        may_be_empty |= shortfall >= stride
    # The attribute would also give one output where ONNX Runtime gives none.
    require(not (extra and may_be_empty and plain), "an input may be too small for its window")
    return {} if may_be_empty else extra


def _remainders(context: Context, reader: ir.Node, plane: Size) -> list[ir.Node]:
    """Return the Mod nodes by the plane's size, if they are all that `reader` is or leads to."""
    nodes, result = [reader], reader.outputs[0]
    if is_standard(reader, "Transpose") and not result.is_graph_output():
        nodes = list(result.consumers())

    def is_remainder(node: Any) -> bool:
        if not is_standard(node, "Mod"):
            return False
        divisor = context.shapes[node.inputs[1]]
        return divisor.elements == [plane] and (divisor.rank or 0) <= 3

    return nodes if all(map(is_remainder, nodes)) else []


class ConvertMaxPool(Conversion):
    family, op_types = "max_pool", ("MaxPool",)

    def replace(self, context: Context, node: Any) -> ir.Node | None:
        x, y = node.inputs[0], node.outputs[0]
        indices = node.outputs[1] if len(node.outputs) > 1 and is_used(node.outputs[1]) else None
        readers = indices.consumers() if indices else ()
        sliced_only = all(is_standard(reader, "Slice") for reader in readers)
        if readers and sliced_only and not is_used(y) and _gives_positions(context, node):
            subs = [sub for reader in readers for sub in reader.outputs[0].consumers()]
            if subs and all(_makes_planar(context, sub) for sub in subs):
                return None  # The helper pool is removed only if the main pool is replaced.
        attributes, info = _attributes(context, node), context.node(node)
        rank = attributes["spatial_rank"]
        shape = _input_shape(info, rank)
        plain = len(node.outputs) == 1 and not self.settings.portable
        attributes |= _small_inputs(context, attributes, shape, plain)
        by_columns = info.attributes.get("storage_order")
        planar_readers: list[ir.Node] = []  # the nodes that give indices within planes
        whole_is_read = indices is not None and indices.is_graph_output()
        for reader in readers:
            found = [] if by_columns else _remainders(context, reader, product(shape[2:]))
            if reader.inputs[0] is indices and _makes_planar(context, reader):
                found = [reader]
            planar_readers += found
            whole_is_read |= not found
        if whole_is_read and info.opset < 11:
            static = is_static(shape) and info.opset > 8
            require(static, "its indices need a static shape before opset 11")

        builder = context.builder(node)
        wanted = {"return_indices": 1} if indices else {}
        new = context.emit(builder, "IndexedMaxPool", [x], attributes | wanted, node)
        context.replace(y, new.outputs[0])
        if indices is None:
            return new
        planar = new.outputs[1]
        _bypass(context, planar_readers, planar)
        if whole_is_read:
            if by_columns:
                sizes = [offsets.size(builder, x, shape, axis) for axis in range(2, len(shape))]
                planar = _column_major(builder, planar, sizes)
            whole = builder.op("Add", planar, offsets.emit(builder, x, shape, rank))
            context.replace(indices, whole)
        return new


def _bypass(context: Context, nodes: list[Any], planar: ir.Value) -> None:
    """Give the readers of `nodes`, which compute indices within planes, the pool's own."""
    named = False  # `planar` can take the name of one result, unless that is in a subgraph.
    for node in nodes:
        old, source = node.outputs[0], node.inputs[0].producer()
        if is_standard(source, "Transpose"):
            order = context.attributes(source).get("perm")
            context.replace(old, context.builder(node).op("Transpose", planar, perm=order))
        elif node.graph is planar.graph and not named:
            context.replace(old, planar)
            named = True
        elif old.is_graph_output():
            context.replace(old, context.builder(node).op("Identity", planar))
        else:
            old.replace_all_uses_with(planar)
            context.maybe_dead.append(node)
