"""A use of one of our operators, on traced tensors or on ONNX values."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import Role
from unpool.pytorch import sizes


class Declined(Exception):
    """The call stays with PyTorch's own exporter, for this reason."""


class Refused(BaseException):
    """No graph would be right. PyTorch catches any `Exception`, and then tries another tracer."""


@dataclass(frozen=True)
class Call:
    op: str
    inputs: Sequence[Any]
    attributes: dict[str, Any]
    size: Sequence[Any] = ()  # the output's spatial sizes, where some are known only at run time

    @property
    def rank(self) -> int:
        return self.attributes["spatial_rank"]

    def sized(self, size: Sequence[Any]) -> "Call":
        """With this output size. None keeps an axis of the input."""
        if len(size) != self.rank:
            raise Declined(f"{len(size)} sizes are given for {self.rank} spatial axes")
        if any(isinstance(n, int) and n < 0 for n in size):
            raise Declined(f"the size {size} is negative")
        if all(n is None or isinstance(n, int) for n in size):
            constant = {"output_size": [-1 if n is None else n for n in size]}
            return Call(self.op, self.inputs, self.attributes | constant)
        kept = sizes.spatial(self.inputs[0], self.rank)
        size = [old if new is None else new for old, new in zip(kept, size, strict=True)]
        return Call(self.op, self.inputs, self.attributes, size)

    def check(self) -> None:
        """Raise `Declined` for what the kernels would refuse, as far as sizes are static."""
        x = self.inputs[0]
        if len(x.shape) - self.rank not in (1, 2):
            raise Declined(f"a {self.rank}D operator does not take a tensor of rank {len(x.shape)}")
        try:
            node = native.Node(self.op, self.attributes)
            if _dtype(x) not in node.op.dtypes:
                raise Declined(f"{self.op} does not take {x.dtype}")
            shapes = [list(tensor.shape)[-self.rank :] for tensor in self.inputs]
            if not self.size and all(isinstance(n, int) for shape in shapes for n in shape):
                types = map(_dtype, self.inputs)
                node.infer([*map(native.Tensor.of, repeat(None), types, shapes)])
        except UnpoolError as error:
            raise Declined(str(error)) from error


def _dtype(x: Any) -> int:
    return from_torch_dtype(x.dtype) if isinstance(x, torch.Tensor) else x.dtype


def gradient(op: str, attributes: dict[str, Any], dy: Any, indices: Any, size: Any) -> Call:
    """The gradient of a call of `op` whose input had these spatial sizes."""
    info = native.table()[op + "Grad"]
    roles = {port.role for port in info.inputs}
    shared = info.attributes.keys() - {"output_size"}
    call = Call(
        info.name,
        [dy, indices] if Role.INDICES in roles else [dy],
        {name: value for name, value in attributes.items() if name in shared},
    )
    return call.sized(size) if Role.SIZE in roles else call
