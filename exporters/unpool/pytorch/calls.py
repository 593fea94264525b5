"""One use of one of our operators, on PyTorch tensors or on ONNX values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch

from unpool import native
from unpool.errors import UnpoolError
from unpool.graph.nodes import UnpoolNode, make_node
from unpool.native import Role, arrays, pad_modes
from unpool.pytorch import sizes
from unpool.pytorch.sizes import Operand, Size


class Declined(Exception):
    """Our operators cannot do this call, so it stays with PyTorch. The message says why."""

    family = ""


class Refused(BaseException):
    """No ONNX graph would be right for this call. The message says why.

    This is no `Exception`, because PyTorch catches those and then tries another tracer.
    """


@dataclass(frozen=True)
class Call:
    """An operator with its inputs and attributes."""

    op: str
    inputs: Sequence[Operand]
    attributes: dict[str, Any]
    size: Sequence[Size] = ()  # the output's spatial sizes, where some are known only at run time

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return self.attributes["spatial_rank"]

    @property
    def inner_axes(self) -> int:
        """The number of axes after the spatial ones."""
        return self.attributes.get("inner_axes", 0)

    def input_size(self) -> list[Size]:
        """Return the spatial sizes of the first input."""
        return sizes.spatial(self.inputs[0], self.rank, self.inner_axes)

    def sized(self, size: Sequence[Size]) -> "Call":
        """Return the call with this output size. None keeps an axis as it is in the input."""
        if len(size) != self.rank:
            raise Declined(f"{len(size)} sizes are given for {self.rank} spatial axes")
        if any(isinstance(n, torch.Tensor) for n in size):
            raise Declined("its size is given as a tensor")
        if any(isinstance(n, int) and n < 0 for n in size):
            raise Declined(f"the size {size} is negative")
        if sizes.are_static(size):
            constant = {"output_size": tuple(-1 if n is None else n for n in size)}
            return replace(self, attributes=self.attributes | constant)
        axes = zip(self.input_size(), size, strict=True)
        return replace(self, size=[old if new is None else new for old, new in axes])

    def with_run_time_pads(self) -> "Call":
        """Return a pad whose `pads` depend on a dynamic size as a `PadToSize`."""
        pads = self.attributes["pads"]
        if sizes.are_static(pads):
            return self
        ends = list(zip(pads[: self.rank], pads[self.rank :], strict=True))
        attributes = {name: value for name, value in self.attributes.items() if name != "pads"}
        try:
            symbols = [(sizes.symbolic(begin), sizes.symbolic(end)) for begin, end in ends]
            attributes |= pad_modes.alignment(symbols, sizes.equal)
        except UnpoolError as error:
            raise Declined(str(error)) from error
        size = [n + begin + end for n, (begin, end) in zip(self.input_size(), ends, strict=True)]
        return Call("PadToSize", self.inputs, attributes, size)

    def with_indices(self) -> "Call":
        """Return the call with the output `indices`, if its operator has one."""
        if "return_indices" not in native.table()[self.op].attributes:
            return self
        return replace(self, attributes=self.attributes | {"return_indices": True})

    def node(self) -> UnpoolNode:
        """Return the call as a node on placeholder values, which knows its checks and shapes."""
        values = [ir.Value() for _ in range(len(self.inputs) + bool(self.size))]
        return UnpoolNode(make_node(self.op, values, self.attributes))

    def check(self) -> None:
        """Raise `Declined` for what the kernels would refuse, as far as sizes are static."""
        x = self.inputs[0]
        if len(x.shape) - self.rank not in (1, 2):
            raise Declined(f"a {self.rank}D operator does not take a tensor of rank {len(x.shape)}")
        # Without the leading axes, a dynamic batch does not prevent the check.
        shapes = [list(tensor.shape)[-self.rank :] for tensor in self.inputs]
        try:
            self.node().check_inputs([*map(onnx_type, self.inputs), None], [*shapes, None])
        except UnpoolError as error:
            raise Declined(str(error)) from error


def onnx_type(x: Operand) -> ir.DataType:
    """Return the element type of a PyTorch tensor or an ONNX value."""
    return ir.DataType(arrays.dtype_number(x.dtype)) if isinstance(x, torch.Tensor) else x.dtype


def adjoint(
    op: str, attributes: dict[str, Any], dy: Operand, indices: Operand, size: Sequence[Size]
) -> Call:
    """Return the call that takes the gradient of an output of `op` back to its input.

    That is the operator's `Grad` form or, for a `Grad` form, the operator itself.

    Args:
        op: The operator to differentiate.
        attributes: Its attributes.
        dy: The gradient of its first output.
        indices: The indices that it wrote or read, or None.
        size: The spatial sizes of its first input.
    """
    info = native.table()[op.removesuffix("Grad") if op.endswith("Grad") else op + "Grad"]
    roles = {port.role for port in info.inputs}
    shared = info.attributes.keys() - {"output_size"}
    call = Call(
        info.name,
        [dy, indices] if Role.INDICES in roles else [dy],
        {name: value for name, value in attributes.items() if name in shared},
    )
    return call.sized(size) if Role.SIZE in roles else call
