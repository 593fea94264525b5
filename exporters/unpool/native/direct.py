"""Runs one operator of the table on arrays."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import Role, Tensor, arrays, faults
from unpool.native.libraries import check

Array = Any  # of NumPy, PyTorch, CuPy or PyCUDA
AttributeItems = tuple[tuple[str, Any], ...]
Signature = tuple[tuple[Any, tuple[int, ...]] | None, ...]  # each input's type and shape, if given

_INT64 = arrays.dtype_number("int64")


class Plan:
    """A checked call of an operator: everything about it but the addresses of its arrays.

    Any number of threads may run one plan at once.

    Attributes:
        node: The operator with its attributes.
        results: The shape of each output, and ONNX's number for its type.
        workspace: The bytes of scratch memory that a run on the GPU needs.
        reads_indices: Whether a run can meet an index that is out of range.
    """

    def __init__(
        self, op: str, attributes: AttributeItems, signature: Signature, size: Sequence[int] | None
    ) -> None:
        node = self.node = native.Node(op, dict(attributes))
        inputs = [
            Tensor.of(None, arrays.dtype_number(each[0]), each[1]) if each else Tensor()
            for each in signature
        ]
        array_count = sum(each is not None for each in signature)
        if size is not None:
            values, position = np.array(size, np.int64), _size_positions()[op]
            inputs[position : position + 1] = [Tensor.of(values.ctypes.data, _INT64, values.shape)]
        outputs = list(node.infer(inputs))
        self.results = [(output.shape, output.dtype) for output in outputs]
        self.workspace = node.workspace_size(inputs, outputs)
        self.reads_indices = any(port.role in (Role.INDICES, Role.CODES) for port in node.op.inputs)
        self._run_at = node.bind(inputs, outputs)
        self._pack = struct.Struct(f"{3 + array_count + len(outputs)}P").pack

    def run(self, *words: int) -> None:
        """Run once.

        Args:
            *words: 1 for the GPU or 0 for the CPU, the CUDA stream and the workspace or else 0, and
                the address of each array among the inputs, and of each output.
        """
        if message := self._run_at(self._pack(*words)):
            check(message)


plan = lru_cache(maxsize=1024)(Plan)


def hashable(attributes: native.Attributes) -> AttributeItems:
    """Return attributes in a form that can be a key."""
    if list not in map(type, attributes.values()):
        return tuple(attributes.items())
    return tuple([(k, tuple(v) if type(v) is list else v) for k, v in attributes.items()])


def split_size(op: str, inputs: Sequence[Array]) -> tuple[Sequence[Array], tuple[int, ...] | None]:
    """Return an operator's inputs without `size`, and the values of `size` if it is given."""
    position = _size_positions().get(op, len(inputs))
    if position >= len(inputs):
        return inputs, None
    given, rest = inputs[position], inputs[position + 1 :]
    others = (*inputs[:position], None, *rest) if rest else inputs[:position]
    if given is None:
        return others, None
    values = np.asarray(given)
    if values.dtype.kind != "i" or values.ndim != 1:
        raise UnpoolError(f"{op}: 'size' must be a list of integers")
    return others, tuple(values.tolist())


@cache
def _size_positions() -> dict[str, int]:
    return {
        name: position
        for name, op in native.table().items()
        for position, port in enumerate(op.inputs)
        if port.role is Role.SIZE
    }


def check_same_place(op: str, inputs: Sequence[Array]) -> None:
    """Raise UnpoolError unless the arrays are of one library and on one device."""
    place = arrays.library_of(inputs[0]).place(inputs[0])
    for other in inputs[1:]:
        if other is not None and arrays.library_of(other).place(other) != place:
            raise UnpoolError(f"{op}: the arrays must be of one library and on one device")


@contextmanager
def checked_indices(stream: int) -> Iterator[None]:
    """Wait for the stream after the block, and raise UnpoolError if a run met a bad index."""
    with faults.thread_watch("kernels"):
        yield
        native.synchronize(stream)


def run(
    op: str, attributes: native.Attributes, *inputs: Array, wait: bool = True
) -> tuple[Array, ...]:
    """Do `unpool.ops.run` without recording anything for autograd. None is an absent input."""
    if not inputs:
        raise UnpoolError(f"{op}: got 0 inputs")
    given, size = split_size(op, inputs)
    check_same_place(op, given)
    x = given[0]
    library = arrays.library_of(x)
    signature = tuple([None if a is None else (a.dtype, a.shape) for a in given])
    planned = plan(op, hashable(attributes), signature, size)
    stream = library.stream(x)
    with library.on_device_of(x):
        dense = [library.dense(a) for a in given if a is not None]
        results = [library.empty(x, shape, dtype) for shape, dtype in planned.results]
        addresses = [library.address(a) for a in dense + results]
        workspace = 0
        if stream is not None and planned.workspace:
            scratch = library.empty(x, (planned.workspace,), arrays.BYTES)
            workspace = library.address(scratch)
        if stream is not None and wait and planned.reads_indices:
            with checked_indices(stream):
                planned.run(1, stream, workspace, *addresses)
        else:
            planned.run(stream is not None, stream or 0, workspace, *addresses)
    return tuple(results)
