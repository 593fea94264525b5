"""The functions that torch.onnx.export calls to write our nodes."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.nodes import make_node
from unpool.passes.report import families, family_of
from unpool.pytorch import dynamic_axes, gradients, indices, library, onnx_sizes, private, sizes
from unpool.pytorch.calls import Call, Declined
from unpool.pytorch.mappings import MAPPINGS, call_for, targets
from unpool.pytorch.onnx_sizes import op

Table = dict[Any, Callable[..., Any]]

# These stay standard, but PyTorch can fix their arguments at the example's values too.
_CHECKED = targets(
    "aten.avg_pool*.default",
    "aten.upsample_linear1d.default",
    "aten._upsample_bilinear2d_aa.default",
    "aten._upsample_bicubic2d_aa.default",
    "aten.upsample_bilinear2d.vec",
    "aten.upsample_bicubic2d.vec",
    "aten.upsample_trilinear3d.vec",
)


def _global_average(x: ir.Value, output_size: list[int], *, rank: int) -> ir.Value:
    return op.ReduceMean(x, op.Constant(value_ints=list(range(-rank, 0))))


# PyTorch has no translation for these, so we also write the global averages that we leave standard.
_MEANS = {
    target: partial(_global_average, rank=rank["rank"])
    for target, rank in (
        targets("aten.adaptive_avg_pool*.default")
        | targets("aten._adaptive_avg_pool*.default", ranks=(2, 3))
    ).items()
}


class Left(NamedTuple):
    """A call that stayed standard."""

    family: str
    node: ir.Node  # PyTorch names it later
    reason: str


def translation_table(ops: Iterable[str] | None = None) -> Table:
    """Return a `custom_translation_table` with which torch.onnx.export writes our operators.

    Args:
        ops: The families to replace, such as "max_unpool". None replaces all.

    Raises:
        UnpoolError: If `ops` names a family that does not exist.
    """
    return Translator(families(ops)).table()


class Translator:
    """Writes the nodes of the chosen families, and collects the calls that stay standard."""

    def __init__(self, families: frozenset[str]) -> None:
        self.families = families
        self.left: list[Left] = []

    def table(self) -> Table:
        """Return the translation function for each PyTorch operator that we handle."""
        # PyTorch sets an attribute on each function, which a bound method would refuse.
        table: Table = {
            library.OPERATOR: lambda *args: _translate_call(library.unpack(*args)),
            gradients.GATHER: lambda *args: self._translate_gather(*args),
            math.trunc: onnx_sizes.translate_trunc,
            math.floor: onnx_sizes.translate_floor,
        }
        for target in (*MAPPINGS, *_CHECKED):
            chosen = any(mapping.family in self.families for mapping in MAPPINGS.get(target, ()))
            if isinstance(target, private.AtenOperator) and (
                chosen or private.stock_translation(target)
            ):
                table[target] = self._aten_translation(target)
        return table

    def _aten_translation(self, target: Any) -> Callable[..., Any]:
        stock = private.stock_translation(target) or _MEANS.get(target)

        def translate(*args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(private.argument_names(target), args, strict=False)) | kwargs
            _check_sizes(args[0], str(target), arguments)
            try:
                call = call_for(target, args, kwargs)
            except Declined as reason:
                if private.stock_translation(target) is None or stock is None:
                    raise UnpoolError(f"{target} has no ONNX form: {reason}") from reason
                return self._leave(reason.family, stock(*args, **kwargs), str(reason))
            if stock and (call is None or family_of(call.op) not in self.families):
                return stock(*args, **kwargs)
            assert call is not None
            outputs = _emit(call)
            return outputs if len(outputs) > 1 else outputs[0]

        return translate

    def _translate_gather(self, dy: Any, where: Any, rank: int, inner_axes: int) -> ir.Value:
        """Write the gradient of an unpool as autograd defines it."""
        layout = {"inner_axes": 1} if inner_axes else {}
        call = Call("IndexedUnpoolGrad", [dy, where], {"spatial_rank": rank} | layout)
        if indices.are_distinct(call):
            return _emit(call)[0]
        first = len(dy.shape) - rank - inner_axes

        def planes(x: ir.Value) -> ir.Value:
            ends = op.Shape(x, end=first), op.Shape(x, start=first + rank)
            length = op.ReduceProd(op.Shape(x, start=first, end=first + rank))
            return op.Reshape(x, op.Concat(ends[0], length, ends[1], axis=0), allowzero=1)

        gathered = op.GatherElements(planes(dy), planes(where), axis=first)
        reason = "its indices may repeat, and autograd then gives every repeat the gradient"
        return self._leave("max_unpool", op.Reshape(gathered, op.Shape(where), allowzero=1), reason)

    def _leave(self, family: str, outputs: Any, reason: str) -> Any:
        first: Any = outputs if isinstance(outputs, ir.Value) else outputs[0]
        if family in self.families:
            self.left.append(Left(family, first.producer(), reason))
        return outputs


def _check_sizes(x: ir.Value, name: str, arguments: dict[str, Any]) -> None:
    if (graph := x.graph) is not None:
        dynamic_axes.declare_fixed_axes(graph)
        dynamic_axes.refuse_fixed_arguments(graph, name, arguments)


def _translate_call(call: Call) -> list[ir.Value]:
    factors = [1 / ratio for ratio in call.attributes.get("ratios", ()) if ratio]
    given = {"output_size": call.size} | call.attributes | {"scale_factors": factors}
    _check_sizes(call.inputs[0], call.op, given)
    return _emit(call)


def _emit(call: Call) -> list[ir.Value]:
    inputs, attributes = list(call.inputs), dict(call.attributes)
    if not call.inner_axes:
        attributes.pop("inner_axes", None)
    if call.op == "IndexedUnpool" and (call.size or "output_size" in attributes):
        attributes |= indices.window(call)
    if call.size:
        inputs.append(_size_input(call))
    node = make_node(call.op, inputs, attributes)
    private.record_nodes([node])
    return [op.Identity(output) for output in node.outputs]  # as the values that onnxscript needs


def _size_input(call: Call) -> ir.Value:
    """Read the size from the pool's input where they are equal, so the indices can be compacted."""
    pooled: Any = indices.pool_input(call)
    if pooled is not None and not call.inner_axes:
        first = len(pooled.shape) - call.rank
        if all(map(sizes.equal, call.size, pooled.shape[first:])):
            return op.Shape(pooled, start=first)
    return onnx_sizes.vector(call.size)
