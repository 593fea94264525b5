"""Sizes while PyTorch traces: an int where static, and otherwise a `torch.SymInt`.

`onnx_sizes` extends the generic functions here to the ONNX values that translation sees.
"""

from functools import singledispatch
from typing import Any

import torch

from unpool.native import sampling
from unpool.pytorch import private

Size = Any  # an int, a torch.SymInt, or an int64 scalar in an ONNX graph
Operand = Any  # a torch.Tensor, or a tensor in an ONNX graph


@singledispatch
def spatial(x: Operand, rank: int, inner_axes: int = 0) -> list[Size]:
    """Return the sizes of the `rank` axes that come before the last `inner_axes`."""
    return [settled(n) for n in x.shape[-rank - inner_axes :][:rank]]


def settled(n: Size) -> Size:
    """Return an int in place of a symbol that can have only one value."""
    value = private.only_value(n) if isinstance(n, torch.SymInt) else None
    return n if value is None else value


def are_static(values: Any) -> bool:
    """Return whether none of these sizes depends on a dynamic size."""
    return all(n is None or isinstance(n, int | float) for n in values)


@singledispatch
def symbolic(n: Size) -> Size:
    """Return a size in terms of PyTorch's own symbols, never the user's names. None is unknown."""
    return n


def equal(a: Size, b: Size) -> bool:
    """Return whether two sizes are the same for every input."""
    return symbolic(a) is not None and str(symbolic(a)) == str(symbolic(b))


@singledispatch
def scaled(n: Size, factor: float) -> Size:
    """Return floor(n * factor), with the product rounded to a double as in PyTorch."""
    if isinstance(n, torch.SymInt):
        return n * int(factor) if factor.is_integer() else torch.sym_int(n * factor)
    return sampling.output_size(n, factor)
