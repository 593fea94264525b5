"""A MaxUnpool becomes an IndexedUnpool, as do the invalid nodes that workarounds write for one.

    before:  y = MaxUnpool(values, indices, output_shape)
         or  y = MaxUnpool(values, indices, spatial size), or with no attributes
         or  y = ATen<operator="max_unpool2d">(values, indices, spatial size)
    after:   y = IndexedUnpool(values, indices within planes, spatial size)

ONNX reads a MaxUnpool's indices across the whole tensor. Where they come straight from a pool of
the same size, the pool's own indices are used. Otherwise the tensor is unpooled as one plane.
"""

import re
from typing import Any

import onnx_ir as ir

from unpool.graph.nodes import is_standard
from unpool.graph.shapes import ShapeAnalysis, is_static, product
from unpool.passes.convert import offsets
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, inputs_of, require
from unpool.passes.convert.pool_indices import Pool, trace
from unpool.passes.convert.unpool_node import (
    emit_unpool,
    has_pool_size,
    pool_size,
    replace_as_one_plane,
    size_from,
)

_ATEN_DOMAIN = "org.pytorch.aten"
_ATEN_FAMILIES = {
    "max_unpool": "max_unpool",
    "max_pool": "max_pool",
    "adaptive_max_pool": "adaptive_max_pool",
    "upsample_nearest": "nearest_upsample",
    "reflection_pad": "reflection_pad",
    "replication_pad": "border_pad",
}


class ConvertMaxUnpool(Conversion):
    family, op_types = "max_unpool", ("MaxUnpool",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        if _is_invalid(context, node):
            return None
        values, indices = inputs_of(node)[:2]
        output_shape: Any = inputs_of(node)[2] if len(inputs_of(node)) > 2 else None
        get = context.attributes(node).get
        kernel = list(get("kernel_shape", ()))
        rank = len(kernel)
        require(1 <= rank <= 3, f"it has {rank} spatial axes")
        strides, pads = list(get("strides", [1] * rank)), list(get("pads", [0] * 2 * rank))
        source = context.input_shape(node)
        lengths = (len(source), len(strides), len(pads))
        require(lengths == (rank + 2, rank, 2 * rank), "its attributes do not fit its input")
        window = {"spatial_rank": rank, "kernel_shape": kernel, "strides": strides, "pads": pads}
        growth = [
            k - s - pads[i] - pads[rank + i]
            for i, (k, s) in enumerate(zip(kernel, strides, strict=True))
        ]
        if output_shape is not None:
            count = len(context.shapes[output_shape].elements or ())
            require(count == rank + 2, "its output_shape does not have one size per axis")
        shape = context.shape(node.outputs[0])
        size, builder = shape[2:], context.builder(node)

        planar, found = offsets.split(context, indices) or (indices, None)
        pool = trace(context, planar)
        if pool is not None and not context.shapes.same_shape(pool.indices, indices):
            pool = None
        same = has_pool_size(context, pool, size)
        if source[:2] != (1, 1) or shape[:2] != (1, 1):
            kept = (
                same and found == (2, product(size)) and context.shapes.equal(shape[:2], source[:2])
            )
            if not kept and _counts_across(context, indices, found, pool):
                if is_static(shape):
                    return replace_as_one_plane(context, builder, node, values, indices, shape)
                if output_shape is None:
                    scaled = builder.op("Mul", builder.shape(values), [1, 1, *strides])
                    output_shape = builder.op("Add", scaled, [0, 0, *growth])
                return replace_as_one_plane(context, builder, node, values, indices, output_shape)
        if pool is not None and (found is None or found.step in (None, product(size))):
            indices = pool.indices
        if same and pool is not None:
            given = pool_size(context, builder, pool)
        elif is_static(size) or output_shape is not None:
            given = size_from(context, builder, size, [output_shape])
        else:
            scaled = builder.op("Mul", builder.shape(values, 2), strides)
            given = builder.op("Add", scaled, growth)
        window = pool.window if pool else window
        new = emit_unpool(context, builder, node, [values, indices], window, given)
        context.replace(node.outputs[0], new.outputs[0])
        return new


class ConvertInvalidUnpool(Conversion):
    """No runtime takes these nodes. They hold the arguments of PyTorch's own operator."""

    op_types, domains = ("MaxUnpool", "ATen"), ("", _ATEN_DOMAIN)

    def family_at(self, node: ir.Node) -> str | None:
        if node.op_type != "ATen":
            return "max_unpool"
        operator = node.attributes.get("operator")
        return _ATEN_FAMILIES.get(re.sub(r"[123]d.*", "", str(operator and operator.value)))

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        count = super().rewrite(model, shapes)
        if count and all(node.domain != _ATEN_DOMAIN for node in model.graph.all_nodes()):
            model.opset_imports.pop(_ATEN_DOMAIN, None)
        return count

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        if node.op_type == "MaxUnpool" and not _is_invalid(context, node):
            return None
        require(self.family_at(node) == "max_unpool", "only unpooling is read from an ATen node")
        require(
            len(inputs_of(node)) >= 3 and all(inputs_of(node)[:3]), "it is given no output size"
        )
        values, indices, size = inputs_of(node)[:3]
        pool, sizes = trace(context, indices), tuple(context.shapes[size].elements or ())
        require(
            pool or context.pytorch or node.op_type == "ATen",
            "it is not valid ONNX, and nothing tells how its indices count",
        )
        require(not is_standard(indices.producer(), "MaxPool"), "its indices count across planes")
        if len(sizes) > 3 or len(sizes) == context.shapes[values].rank:
            sizes = sizes[2:]
        require(1 <= len(sizes) <= 3, "the length of its output size cannot be worked out")
        context.change_result(f"no runtime can run this {node.op_type} node as it was written")
        builder, window = context.builder(node), {"spatial_rank": len(sizes)}
        if pool is not None and pool.window["spatial_rank"] == len(sizes):
            window = pool.window
        given = size_from(context, builder, sizes, [size])
        new = emit_unpool(context, builder, node, [values, indices], window, given)
        context.replace(node.outputs[0], new.outputs[0])
        return new


def _is_invalid(context: Context, node: ir.Node) -> bool:
    """Return whether a MaxUnpool has no kernel, or an output_shape of only the spatial sizes."""
    info = context.node(node)
    kernel = info.attributes.get("kernel_shape")
    return not kernel or info.input(2).shape == (len(kernel),)


def _counts_across(
    context: Context, indices: ir.Value, found: offsets.Offsets | None, pool: Pool | None
) -> bool:
    """Return whether a MaxUnpool's indices are meant to count across the tensor, not a plane."""
    if found is not None:
        return True
    if pool is not None:
        reason = "its indices count within a plane, but ONNX reads them across the whole tensor"
        require(context.pytorch, reason)
        context.change_result(reason)
        return False
    require(
        not context.pytorch or is_standard(indices.producer(), "MaxPool"),
        "its indices may count within a plane, as PyTorch's do, or across the whole tensor",
    )
    return True
