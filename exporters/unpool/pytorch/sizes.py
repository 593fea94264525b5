"""Sizes: an int where static, else a SymInt while tracing and an int64 scalar in ONNX."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from unpool.graph import sizes as graph_sizes
from unpool.native import sampling

op: Any = opset18  # its annotations describe eager use, not the exporter's values


def spatial(x: Any, rank: int) -> list[Any]:
    """The last `rank` sizes of a tensor."""
    if isinstance(x, torch.Tensor):
        return [settled(n) for n in x.shape[-rank:]]
    return [
        n if isinstance(n, int) else op.Gather(op.Shape(x), axis)
        for axis, n in list(enumerate(x.shape))[-rank:]
    ]


def settled(n: Any) -> Any:
    """An int in place of a symbol that can have only one value."""
    return int(n) if isinstance(n, torch.SymInt) and n.node.expr.is_number else n


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or dimensions of ONNX values, are the same for every input."""
    return _expression(a) is not None and _expression(a) == _expression(b)


def _expression(n: Any) -> str | None:
    if isinstance(n, ir.Value):
        n = source(n).meta["val"] if source(n) else None
    if isinstance(n, ir.SymbolicDim):
        n = n.value
    return None if n is None else str(n)


def source(value: ir.Value) -> Any:
    """The traced node that PyTorch's exporter made this value from, if any."""
    producer = value.producer()
    return producer.meta.get("node") if producer else None


def scaled(n: Any, factor: float) -> Any:
    """floor(n * factor), with the product rounded to a double as in PyTorch."""
    if isinstance(n, int):
        return sampling.output_size(n, factor)
    if isinstance(n, torch.SymInt):
        return n * int(factor) if factor.is_integer() else torch.sym_int(n * factor)
    return graph_sizes.scaled(_emit, n, factor)


def _emit(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
    operands = [op.Constant(value_ints=v) if isinstance(v, list) else v for v in inputs]
    return getattr(op, op_type)(*operands, **attributes)


def vector(size: Any) -> ir.Value:
    """A size input."""
    one = op.Constant(value_ints=[1])
    parts = [
        op.Constant(value_ints=[n]) if isinstance(n, int) else op.Reshape(n, one) for n in size
    ]
    return op.Concat(*parts, axis=0)
