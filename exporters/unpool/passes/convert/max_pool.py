"""A MaxPool becomes an IndexedMaxPool, which gives indices within each plane as PyTorch does.

    before:  y, whole = MaxPool(x)
             _, positions = MaxPool<kernel_shape=[1, 1]>(x)
             indices = Sub(whole, Slice(positions))          or  Mod(whole, height * width)
    after:   y, indices = IndexedMaxPool(x)

ONNX's indices count across the whole tensor. PyTorch's exporters subtract each plane's first index,
which they take from a second pool, and tf2onnx takes a remainder. Any other reader of the indices
gets each plane's offset added back, except that a MaxUnpool to the pool's own input shape is
replaced together with the pool.
"""

from typing import Any

import onnx_ir as ir

from unpool.graph.builder import Builder, is_used, remove_dead
from unpool.graph.nodes import is_standard
from unpool.graph.shapes import Shape, is_static, product
from unpool.graph.shapes.symbols import Size
from unpool.passes.convert import offsets
from unpool.passes.convert.base import Conversion, name_of
from unpool.passes.convert.context import Context, inputs_of, require
from unpool.passes.convert.pool_indices import (
    WINDOW,
    Pool,
    gives_positions,
    makes_planar,
    pool_attributes,
    pool_input_shape,
)
from unpool.passes.convert.unpool_node import emit_unpool, pool_size

_WINDOW_NAMES = ("kernel_shape", "strides", "dilations")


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


def _small_inputs(
    context: Context, attributes: dict[str, Any], shape: Shape, plain: bool
) -> dict[str, int]:
    """Return the attribute for an input that may be shorter than the window, or decline.

    ONNX Runtime rounds the output size towards zero. So an axis that falls short by less than a
    stride gives one partial window, and a shorter one an empty output. PyTorch refuses both.
    Only a `plain` pool, which TensorRT takes as it is, is worth leaving for that alone.
    """
    rank, pads = attributes["spatial_rank"], attributes["pads"]
    may_be_partial = may_be_empty = False
    for i, n in enumerate(shape[-rank:]):
        kernel, stride, dilation = (attributes[name][i] for name in _WINDOW_NAMES)
        if isinstance(n, int):
            continue
        shortfall = (kernel - 1) * dilation - pads[i] - pads[rank + i]  # on an axis of 1
        if shortfall >= stride or (dilation > 1 and pads[i] + pads[rank + i]):
            context.narrow_inputs("an input may be too small for its window")
        may_be_partial |= shortfall > 0 and stride > 1 and "ceil_mode" not in attributes
        may_be_empty |= shortfall >= stride
    if not may_be_partial or (context.pytorch and not context.settings.keep_results):
        return {}
    # The attribute would also give one output where ONNX Runtime gives none.
    require(not (may_be_empty and plain), "an input may be too small for its window")
    return {} if may_be_empty else {"partial_window": 1}


def _remainders(context: Context, reader: ir.Node, plane: Size) -> list[ir.Node]:
    """Return the Mod nodes by the plane's size, if they are all that `reader` is or leads to."""
    nodes, result = [reader], reader.outputs[0]
    if is_standard(reader, "Transpose") and not result.is_graph_output():
        nodes = list(result.consumers())

    def is_remainder(node: ir.Node) -> bool:
        if not is_standard(node, "Mod"):
            return False
        divisor = context.shapes[inputs_of(node)[1]]
        return divisor.elements == [plane] and (divisor.rank or 0) <= 3

    return nodes if all(map(is_remainder, nodes)) else []


class ConvertMaxPool(Conversion):
    family, op_types = "max_pool", ("MaxPool",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        x, y = inputs_of(node)[0], node.outputs[0]
        quantizers = [n for n in y.consumers() if is_standard(n, "QuantizeLinear")]
        if quantizers and gives_positions(context, node):
            # Quantizers also wrap a helper pool's values, which nothing reads.
            remove_dead([*quantizers, *(n for q in quantizers for n in q.outputs[0].consumers())])
            if node.graph is None:
                return None
        indices = node.outputs[1] if len(node.outputs) > 1 and is_used(node.outputs[1]) else None
        readers = indices.consumers() if indices else ()
        sliced_only = all(is_standard(reader, "Slice") for reader in readers)
        if readers and sliced_only and not is_used(y) and gives_positions(context, node):
            subs = [sub for reader in readers for sub in reader.outputs[0].consumers()]
            if subs and all(makes_planar(context, sub) for sub in subs):
                return None  # The helper pool is removed only if the main pool is replaced.
        attributes, info = pool_attributes(context, node), context.node(node)
        rank = attributes["spatial_rank"]
        shape = pool_input_shape(info, rank)
        plain = len(node.outputs) == 1 and not self.settings.portable
        attributes |= _small_inputs(context, attributes, shape, plain)
        by_columns = info.attributes.get("storage_order")
        planar_readers: list[ir.Node] = []  # the nodes that give indices within planes
        whole_is_read = indices is not None and indices.is_graph_output()
        unpools = [] if by_columns else [r for r in readers if self._undoes(context, r, node)]
        for reader in (reader for reader in readers if reader not in unpools):
            found = [] if by_columns else _remainders(context, reader, product(shape[2:]))
            if inputs_of(reader)[0] is indices and makes_planar(context, reader):
                found = [reader]
            planar_readers += found
            whole_is_read |= not found
        if whole_is_read and info.opset < 11:
            static = is_static(shape) and info.opset > 8
            require(static, "its indices need a static shape before opset 11")

        builder = context.builder(node)
        wanted = {"return_indices": 1} if indices else {}
        new = context.emit(builder, "IndexedMaxPool", [x], attributes | wanted, node)
        planar = new.outputs[-1]
        pool = Pool(x, new.outputs[0], planar, {name: attributes[name] for name in WINDOW})
        unpooled = [_unpool(context, unpool, pool) for unpool in unpools]
        context.replace(y, new.outputs[0])
        for old, unpool in zip(unpools, unpooled, strict=True):
            context.also_replaced.append((name_of(old), unpool))
            context.replace(old.outputs[0], unpool.outputs[0])
        if indices is None:
            return new
        _bypass(context, planar_readers, planar)
        if whole_is_read:
            if by_columns:
                sizes = [offsets.size(builder, x, shape, axis) for axis in range(2, len(shape))]
                planar = _column_major(builder, planar, sizes)
            whole = builder.op("Add", planar, offsets.emit(builder, x, shape, rank))
            context.replace(indices, whole)
        return new

    def _undoes(self, context: Context, node: ir.Node, pool: ir.Node) -> bool:
        """Return whether this is a MaxUnpool of a pool's indices, back to its input's shape."""
        return (
            is_standard(node, "MaxUnpool")
            and "max_unpool" in self.settings.families
            and inputs_of(node)[1] is pool.outputs[1]
            and context.shapes.same_shape(node.outputs[0], inputs_of(pool)[0])
        )


def _unpool(context: Context, node: ir.Node, pool: Pool) -> ir.Node:
    builder = context.builder(node)
    size = pool_size(context, builder, pool)
    return emit_unpool(
        context, builder, node, [inputs_of(node)[0], pool.indices], pool.window, size
    )


def _bypass(context: Context, nodes: list[ir.Node], planar: ir.Value) -> None:
    """Give the readers of `nodes`, which compute indices within planes, the pool's own."""
    named = False  # `planar` can take the name of one result, unless that is in a subgraph.
    for node in nodes:
        old, source = node.outputs[0], inputs_of(node)[0].producer()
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
