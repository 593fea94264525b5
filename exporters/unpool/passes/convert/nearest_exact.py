"""The gather that PyTorch writes for `nearest-exact` becomes a NearestUpsample.

    before:  y = Transpose(GatherND(Transpose(x), grid))    with the spatial axes first in between
    after:   y = NearestUpsample<exact=1>(x)

The grid is a constant, or stacks one vector per axis: Cast((Range(out) + 0.5) * ratio).
"""

import numpy as np
import onnx_ir as ir

from unpool.graph.nodes import is_standard
from unpool.graph.shapes.symbols import Scaled, Size
from unpool.graph.sizes import nearest_sources
from unpool.native import sampling
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Context, Declined, inputs_of, producer_of, require
from unpool.passes.convert.upsample_node import Length, emit_upsample, length_of, written_factor

_MAX_RATIO = 2.0**20
_NO_MATCH = "its indices are not those of `nearest-exact`"


def _constant_ratio(n: Size, sources: np.ndarray) -> float:
    """Return a ratio under which the outputs have these sources. 0 means that of the sizes."""
    if not isinstance(n, int):
        raise Declined("its indices are constant, but the size of its input is not")
    require(sources.size and 0 <= sources.min() <= sources.max() < n, _NO_MATCH)
    centres = np.arange(sources.size) + 0.5
    least, most = (sources / centres).max(), ((sources + 1) / centres).min()
    for ratio in (0.0, float(np.float32((least + most) / 2))):
        if np.array_equal(nearest_sources(n, sources.size, ratio, exact=True), sources):
            return ratio
    raise Declined(_NO_MATCH)


def _along(grid: np.ndarray, axis: int) -> np.ndarray | None:
    """Return the vector that `grid` repeats along every other axis, if there is one."""
    line = grid[tuple(slice(None) if i == axis else slice(1) for i in range(grid.ndim))]
    return line.reshape(-1) if (grid == line).all() else None


def _vectors(grid: np.ndarray) -> list[np.ndarray | None]:
    return [_along(grid[..., axis], axis) for axis in range(grid.shape[-1])]


def _are_centres(array: np.ndarray) -> bool:
    return np.array_equal(array, np.arange(array.size) + 0.5)


def _count(context: Context, centres: ir.Value) -> tuple[Size, ir.Value] | None:
    """If these are 0.5, 1.5, ..., return their count and a value that holds it at run time."""
    shape = context.shapes[centres].shape
    if context.inspect(centres, _are_centres):
        return context.shape(centres)[0], centres
    terms = context.operands(centres, "Add")
    for steps, half in zip(terms, reversed(terms), strict=True):
        bounds = context.operands(steps, "Range")
        if (
            shape
            and bounds
            and [context.shapes[v].numbers for v in (bounds[0], bounds[2], half)]
            == [[0], [1], [0.5]]
        ):
            if isinstance(shape[0], int):
                return shape[0], centres
            for limit in context.operands(context.views_before(bounds[1])[-1], "Cast"):
                if context.shapes[limit].elements == [shape[0]]:
                    return shape[0], limit
    return None


def _ratio(context: Context, value: ir.Value, n: Size, out: Size) -> float:
    match context.shapes[value].elements:
        case [float(ratio)] if 0 < ratio < _MAX_RATIO:
            return ratio
    quotient = context.operands(context.views_before(value)[-1], "Div")
    match [(context.shapes[v].elements or [None])[0] for v in quotient]:
        case [top, bottom] if top in (n, Scaled(n, 1.0)):
            if bottom in (out, Scaled(out, 1.0)):
                return 0.0
            if isinstance(bottom, Scaled) and bottom.size == n:
                return sampling.scale_attributes([written_factor(bottom.factor)])["ratios"][0]
    raise Declined(_NO_MATCH)


def _axis(context: Context, part: ir.Value, axis: int, rank: int, n: Size) -> tuple[Length, float]:
    """Return the length and ratio of one axis, from its part of the grid."""
    shape = context.shape(part)[:-1]
    source = context.views_before(part)[-1]
    if expanded := context.operands(source, "Expand"):
        require(context.shape(source) == shape, _NO_MATCH)
        part, shape = expanded[0], context.shape(expanded[0])
        source = context.views_before(part)[-1]
    shape = (1,) * (rank - len(shape)) + shape
    if (array := context.shapes.constant(source)) is not None:
        sources = _along(array.reshape(shape), axis)  # type: ignore[arg-type]
        if sources is None:
            raise Declined(_NO_MATCH)
        return Length(sources.size), _constant_ratio(n, sources)
    for positions in context.operands(source, "Cast"):
        factors = context.operands(positions, "Mul")
        for centres, ratio in zip(factors, reversed(factors), strict=True):
            count = _count(context, centres)
            if count is None or context.shapes[positions].dtype is not ir.DataType.FLOAT:
                continue
            out, holder = count
            require(shape == tuple(out if i == axis else 1 for i in range(rank)), _NO_MATCH)
            return length_of(n, out, (holder, 0), any_factor=True), _ratio(context, ratio, n, out)
    raise Declined(_NO_MATCH)


def _permutation(context: Context, node: ir.Node | None) -> list[int] | None:
    return (
        list(context.attributes(node).get("perm", ())) if is_standard(node, "Transpose") else None
    )


class ConvertNearestExact(Conversion):
    family, op_types = "nearest_upsample", ("GatherND",)

    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        (data, grid), gathered = inputs_of(node), node.outputs[0]
        there = _permutation(context, data.producer())
        rank = len(there or ()) - 2
        back = [rank, rank + 1, *range(rank)]
        match gathered.consumers():
            case [last] if (
                there == [*range(2, rank + 2), 0, 1] and _permutation(context, last) == back
            ):
                x = inputs_of(producer_of(data))[0]
            case _:
                return None
        if (
            not 1 <= rank <= 3
            or gathered.is_graph_output()
            or context.attributes(node).get("batch_dims")
        ):
            return None
        shape, grid_shape = context.input_shape(producer_of(data)), context.shape(grid)
        if (len(shape), len(grid_shape)) != (rank + 2, rank + 1) or grid_shape[-1] != rank:
            return None
        if (vectors := context.inspect(grid, _vectors)) is not None:
            require(all(vector is not None for vector in vectors), _NO_MATCH)
            found = [
                (Length(v.size), _constant_ratio(n, v))
                for n, v in zip(shape[2:], vectors, strict=True)
            ]
        else:
            parts = context.operands(grid, "Concat") or [grid]
            require(len(parts) == rank and all(context.shape(p)[-1] == 1 for p in parts), _NO_MATCH)
            require(
                context.pytorch, "its indices are computed at run time, and may round otherwise"
            )
            found = [_axis(context, p, i, rank, shape[2 + i]) for i, p in enumerate(parts)]
            if any(length.factor and not (length.factor * 256).is_integer() for length, _ in found):
                context.change_result("the file rounds its scale factor to float32")
        lengths, ratios = zip(*found, strict=True)
        sizes = [(length.size, n) for length, n in zip(lengths, grid_shape, strict=False)]
        require(all(size in (None, n) or not isinstance(n, int) for size, n in sizes), _NO_MATCH)
        attributes = {
            "spatial_rank": rank,
            "exact": 1,
            **({"ratios": ratios} if any(ratios) else {}),
        }
        axes = range(2, rank + 2)
        return emit_upsample(context, node, last.outputs[0], x, axes, lengths, attributes, shape)
