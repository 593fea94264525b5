"""The kernels' C API (kernels/include/unpool.h): the operator table, and nodes made from it."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial
from numbers import Real
from typing import Any, NamedTuple

from unpool.errors import UnpoolError
from unpool.native import libraries
from unpool.native.libraries import check

DOMAIN = "ai.unpool"
OPSET = 1
MAX_RANK = 8

Attributes = Mapping[str, float | Sequence[float]]


class Role(IntEnum):
    VALUES = 0
    INDICES = 1
    CODES = 2
    SIZE = 3
    BIAS = 4
    COEFFICIENTS = 5


class OpKind(IntEnum):
    """Who writes an operator into a graph."""

    PLAIN = 0  # `export` and `convert`
    FUSED = 1  # graph optimisation, for ONNX Runtime only
    RETIRED = 2  # nothing any more, but stored graphs and engines hold it
    SESSION = 3  # `session`, in memory only

    @property
    def has_plugin(self) -> bool:
        """Whether TensorRT can run such an operator."""
        return self in (OpKind.PLAIN, OpKind.RETIRED)


class Kind(IntEnum):
    INT = 0
    INTS = 1
    FLOATS = 2


class Port(NamedTuple):
    name: str
    role: Role
    dtype: int  # ONNX's number, or 0 for the type of the first input
    optional: bool


class AttributeInfo(NamedTuple):
    kind: Kind
    doc: str


@dataclass(frozen=True)
class Op:
    name: str
    doc: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attributes: dict[str, AttributeInfo]
    dtypes: tuple[int, ...]
    kind: OpKind


class _Port(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("role", c_int32), ("dtype", c_int32), ("optional", c_int32))


class _AttributeInfo(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kind", c_int32), ("doc", c_char_p))


class _OpInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("doc", c_char_p),
        ("inputs", POINTER(_Port)),
        ("outputs", POINTER(_Port)),
        ("attributes", POINTER(_AttributeInfo)),
        ("dtypes", POINTER(c_int32)),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("attribute_count", c_int32),
        ("dtype_count", c_int32),
        ("kind", c_int32),
    )


class _Attribute(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("values", POINTER(c_double)), ("count", c_int32))


class AxisRule(ctypes.Structure):
    """floor((a * n + b) / c); n is that axis of that input, or that value of a size input."""

    _fields_ = (
        ("input", c_int32),
        ("axis", c_int32),
        ("a", c_int64),
        ("b", c_int64),
        ("c", c_int64),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("dims", c_int64 * MAX_RANK),
    )

    @classmethod
    def of(cls, data: int | None, dtype: int, shape: Sequence[int]) -> "Tensor":
        """A rank past the limit is kept, for the kernels to refuse."""
        return cls(data, dtype, len(shape), tuple(shape)[:MAX_RANK])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dims[: self.rank])


class Context(ctypes.Structure):
    _fields_ = (
        ("cuda", c_int32),
        ("stored_channels_last", c_int32),
        ("ignore_faults", c_int32),
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("parallel_for", c_void_p),
        ("pool", c_void_p),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("node", c_void_p),
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("input_count", c_int32),
    )


@cache
def _api() -> ctypes.CDLL:
    api = libraries.load("kernels")
    api.unpool_op.restype = POINTER(_OpInfo)
    api.unpool_destroy.restype = None
    api.unpool_workspace_bound.restype = c_size_t
    returns_text = ("cuda_architectures", "create", "shape_rules", "infer", "workspace_size")
    for name in (*returns_text, "run", "run_at", "synchronize", "cpu_instructions"):
        getattr(api, f"unpool_{name}").restype = c_char_p
    return api


def _ports(ports: Sequence[_Port]) -> tuple[Port, ...]:
    return tuple(Port(p.name.decode(), Role(p.role), p.dtype, bool(p.optional)) for p in ports)


@cache
def table() -> dict[str, Op]:
    """Every operator, by name."""
    ops: dict[str, Op] = {}
    while pointer := _api().unpool_op(len(ops)):
        info = pointer.contents
        ops[info.name.decode()] = Op(
            info.name.decode(),
            info.doc.decode(),
            _ports(info.inputs[: info.input_count]),
            _ports(info.outputs[: info.output_count]),
            {
                a.name.decode(): AttributeInfo(Kind(a.kind), a.doc.decode())
                for a in info.attributes[: info.attribute_count]
            },
            tuple(info.dtypes[: info.dtype_count]),
            OpKind(info.kind),
        )
    return ops


def is_optimized_form(op: str) -> bool:
    """Whether only graph optimisation puts this operator in."""
    return op in table() and table()[op].kind is not OpKind.PLAIN


def cuda_architectures() -> list[str]:
    """Empty where only the CPU kernels were built."""
    return _api().unpool_cuda_architectures().decode().split()


def cpu_instructions() -> str:
    """The instruction set of the CPU kernels in use: "baseline", "avx2" or "avx512"."""
    return _api().unpool_cpu_instructions().decode()


@cache
def cuda_device() -> str | None:
    """The GPU's name, or None where the kernels can use none."""
    function = _api().unpool_cuda_device
    function.restype = c_char_p
    return name.decode() if (name := function()) else None


def synchronize(stream: int) -> None:
    """Wait for a CUDA stream, and raise if a run of this thread met a bad index."""
    check(_api().unpool_synchronize(c_void_p(stream)))


def _array(tensors: Sequence[Tensor | None]) -> Any:
    """An absent input is a tensor of the type 0."""
    if isinstance(tensors, ctypes.Array):
        return tensors
    return (Tensor * len(tensors))(*(tensor or Tensor() for tensor in tensors))


class Node:
    """An operator with its attributes. Making one checks them."""

    def __init__(self, op: str, attributes: Attributes) -> None:
        self._handle = c_void_p()
        self._api = _api()
        packed = (_Attribute * len(attributes))()
        for slot, (name, value) in zip(packed, attributes.items(), strict=True):
            try:
                values: Any = [value] if isinstance(value, Real) else value
                slot.values, slot.count = (c_double * len(values))(*values), len(values)
            except (TypeError, OverflowError) as error:
                raise UnpoolError(
                    f"{op}: attribute '{name}' takes numbers, not {value!r}"
                ) from error
            slot.name = name.encode()
        check(self._api.unpool_create(op.encode(), packed, len(packed), byref(self._handle)))
        self.op = table()[op]
        self.output_count: int = self._api.unpool_output_count(self._handle)

    def __del__(self) -> None:
        if self._handle:
            self._api.unpool_destroy(self._handle)

    def shape_rules(self, output: int, rank: int, input_count: int) -> list[AxisRule]:
        rules = (AxisRule * MAX_RANK)()
        check(self._api.unpool_shape_rules(self._handle, output, rank, input_count, rules))
        return rules[: self._api.unpool_output_rank(self._handle, output, rank)]

    def infer(self, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Check the inputs; give the outputs, without data. Only a size input needs data."""
        outputs: Any = (Tensor * self.output_count)()
        check(self._api.unpool_infer(self._handle, _array(inputs), len(inputs), outputs))
        return outputs

    def workspace_size(self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> int:
        size = c_size_t()
        check(self._api.unpool_workspace_size(*self._arguments(inputs, outputs), byref(size)))
        return size.value

    def workspace_bound(self, x_count: int, y_count: int) -> int:
        """Scratch bytes that suffice for a first input and output of up to these many elements."""
        counts = (c_int64(min(max(count, 0), 2**62)) for count in (x_count, y_count))
        return self._api.unpool_workspace_bound(self._handle, *counts)

    def run(
        self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], context: Context
    ) -> None:
        check(self._api.unpool_run(*self._arguments(inputs, outputs), byref(context)))

    def bind(
        self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]
    ) -> Callable[[bytes], bytes | None]:
        """Return `unpool_run_at` for these tensors: a function from its words to its message.

        It trusts the number of words, and the node must outlive it.
        """
        handle, given, count, results = self._arguments(inputs, outputs)
        return partial(self._api.unpool_run_at, byref(_Call(handle, given, results, count)))

    def _arguments(
        self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]
    ) -> tuple[Any, ...]:
        if len(outputs) != self.output_count:
            raise UnpoolError(
                f"{self.op.name}: has {self.output_count} outputs, not {len(outputs)}"
            )
        return self._handle, _array(inputs), len(inputs), _array(outputs)
