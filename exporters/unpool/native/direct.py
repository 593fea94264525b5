"""Runs one operator of the table on arrays."""

from ctypes import Array
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import Role, Tensor, arrays

_INT64 = arrays.dtype_number("int64")


class _Plan(NamedTuple):
    """All that does not depend on the arrays' addresses."""

    node: native.Node
    inputs: Array[Tensor]
    outputs: Array[Tensor]
    results: list[tuple[tuple[int, ...], int]]  # shape and type
    workspace: int
    reads_indices: bool


@lru_cache(maxsize=1024)
def _plan(
    op: str,
    attributes: tuple[tuple[str, Any], ...],
    signature: tuple[tuple[Any, tuple[int, ...]], ...],
    size: tuple[int, ...] | None,
) -> _Plan:
    node = native.Node(op, dict(attributes))
    described = [Tensor.of(None, arrays.dtype_number(d), shape) for d, shape in signature]
    inputs: Any = (Tensor * len(described))(*described)
    if size is not None:
        values = np.array(size, np.int64)
        described.append(Tensor.of(values.ctypes.data, _INT64, values.shape))
    outputs: Any = node.infer(described)
    return _Plan(
        node,
        inputs,
        outputs,
        [(output.shape, output.dtype) for output in outputs],
        node.workspace_size(inputs, outputs),
        any(port.role in (Role.INDICES, Role.CODES) for port in node.op.inputs),
    )


def _addressed(tensors: Array[Tensor], library: arrays.NumPy, data: list[Any]) -> Any:
    copy = type(tensors).from_buffer_copy(tensors)
    for i, array in enumerate(data):
        copy[i].data = library.address(array)
    return copy


def run(op: str, attributes: native.Attributes, *inputs: Any, wait: bool = True) -> tuple[Any, ...]:
    """Run any operator of the table, with its attributes and inputs as in a graph.

    On a GPU the work goes on the array library's current stream. An operator that reads indices
    then waits for it, to raise if one was out of range. With `wait=False` it returns at once, and
    this thread's next call raises instead.
    """
    if not inputs:
        raise UnpoolError(f"{op}: got 0 inputs")
    size = None
    if len(inputs) > 1 and (known := native.table().get(op)):
        last = known.inputs[-1]
        if last.role is Role.SIZE and len(inputs) == len(known.inputs):
            values, inputs = np.asarray(inputs[-1]), inputs[:-1]
            if values.dtype.kind != "i" or values.ndim != 1:
                raise UnpoolError(f"{op}: 'size' must be a list of integers")
            size = tuple(values.tolist())
    x = inputs[0]
    library = arrays.library_of(x)
    for other in inputs[1:]:
        if arrays.library_of(other).place(other) != library.place(x):
            raise UnpoolError(f"{op}: the arrays must be of one library and on one device")
    plan = _plan(
        op,
        tuple([(k, tuple(v) if isinstance(v, list) else v) for k, v in attributes.items()]),
        tuple([(array.dtype, array.shape) for array in inputs]),
        size,
    )
    stream = library.stream(x)
    context = native.Context(cuda=stream is not None, stream=stream)
    with library.on_device_of(x):
        dense = [library.dense(array) for array in inputs]
        results = [library.empty(x, shape, dtype) for shape, dtype in plan.results]
        if stream is not None and plan.workspace:
            workspace = library.empty(x, (plan.workspace,), arrays.BYTES)
            context.workspace = library.address(workspace)
        plan.node.run(
            _addressed(plan.inputs, library, dense),
            _addressed(plan.outputs, library, results),
            context,
        )
        if stream is not None and wait and plan.reads_indices:
            native.synchronize(stream)
    return tuple(results)
