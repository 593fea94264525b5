"""The functions that torch.onnx.export calls to write our nodes."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnxscript import evaluator
from onnxscript.function_libs.torch_lib import ops as _stock_operators  # noqa: F401  (registers)
from onnxscript.function_libs.torch_lib.registration import default_registry

from unpool.errors import UnpoolError
from unpool.graph.nodes import make_node
from unpool.passes.report import families
from unpool.pytorch import indices, opaque, sizes
from unpool.pytorch.calls import Call, Declined
from unpool.pytorch.mappings import MAPPINGS
from unpool.pytorch.sizes import op

Table = dict[Any, Callable[..., Any]]


class Left(NamedTuple):
    family: str
    node: ir.Node  # PyTorch names it later
    reason: str


def translation_table(ops: Iterable[str] | None = None) -> Table:
    """For the `custom_translation_table` of torch.onnx.export. `ops` selects families."""
    return Translator(families(ops)).table()


class Translator:
    def __init__(self, families: frozenset[str]) -> None:
        self.families = families
        self.left: list[Left] = []

    def table(self) -> Table:
        # PyTorch sets an attribute on each function, which a bound method would refuse.
        table: Table = {opaque.OPERATOR: lambda *args: self._opaque(*args), math.trunc: _trunc}
        for mapping in MAPPINGS:
            if mapping.family in self.families and isinstance(
                mapping.target, torch._ops.OpOverload
            ):
                table[mapping.target] = self._aten(mapping.target)
        return table

    def _aten(self, target: Any) -> Callable[..., Any]:
        def translate(*args: Any, **kwargs: Any) -> Any:
            for mapping in MAPPINGS:
                if mapping.target is not target or mapping.family not in self.families:
                    continue
                try:
                    if call := mapping.mapper(*args, **kwargs):
                        call.check()
                        outputs = _emit(call)
                        return outputs if len(outputs) > 1 else outputs[0]
                except Declined as reason:
                    if target.name() not in default_registry:
                        raise UnpoolError(f"{target} has no ONNX form: {reason}") from reason
                    return self._leave(mapping.family, _stock(target, args, kwargs), str(reason))
            return _stock(target, args, kwargs)

        return translate

    def _opaque(self, name: str, inputs: Any, attributes: str, size: Any) -> Any:
        call = opaque.unpack(name, inputs, attributes, size)
        if name == "IndexedUnpoolGrad" and not indices.are_distinct(inputs[1], call.rank):
            reason = "its indices may repeat, and autograd then gives every repeat the gradient"
            return [self._leave("max_unpool", _gather(call), reason)]
        return _emit(call)

    def _leave(self, family: str, outputs: Any, reason: str) -> Any:
        first: Any = outputs if isinstance(outputs, ir.Value) else outputs[0]
        self.left.append(Left(family, first.producer(), reason))
        return outputs


def _stock(target: Any, args: Any, kwargs: Any) -> Any:
    return default_registry[target.name()].overloads[0](*args, **kwargs)


def _emit(call: Call) -> list[ir.Value]:
    inputs, attributes = list(call.inputs), call.attributes
    if call.op == "IndexedUnpool":
        attributes = attributes | indices.window(inputs[1], call.rank)
    if call.size:
        pooled = indices.pool_input(inputs[1], call.rank) if len(inputs) > 1 else None
        inputs.append(_size_input(call, pooled))
    node = make_node(call.op, inputs, attributes)
    recorder: Any = evaluator.default()
    recorder.nodes.append(node)
    return [op.Identity(output) for output in node.outputs]  # as the values that onnxscript needs


def _size_input(call: Call, pooled: Any) -> ir.Value:
    """Shows it where the size is that of the pool's input: the indices can then be compacted."""
    if pooled is not None and all(map(sizes.equal, call.size, pooled.shape[-call.rank :])):
        return op.Shape(pooled, start=len(pooled.shape) - call.rank)
    return sizes.vector(call.size)


def _gather(call: Call) -> ir.Value:
    dy, where = call.inputs
    planes = partial(op.Flatten, axis=len(dy.shape) - call.rank)
    gathered = op.GatherElements(planes(dy), planes(where), axis=1)
    return op.Reshape(gathered, op.Shape(where), allowzero=1)


def _trunc(product: Any) -> Any:
    """`int(size * factor)`, which PyTorch would export in float32: one too long at 50 * 2.3."""
    traced = sizes.source(product)
    if traced and traced.target is operator.mul:
        for size, factor in zip(product.producer().inputs, reversed(traced.args), strict=True):
            cast = size.producer()
            is_size = cast and cast.op_type == "Cast" and cast.inputs[0].dtype == ir.DataType.INT64
            if is_size and isinstance(factor, float) and 2**-31 < factor < 2**31:
                return sizes.scaled(cast.inputs[0], factor)
    return op.Cast(product, to=ir.DataType.INT64)
