"""A test host that makes TensorRT's calls on a plugin, in the documented order.

It is not TensorRT: it shows that the plugins keep their side of the contract.
"""

import ctypes
import enum
import importlib.util
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import NamedTuple

import numpy as np

from backends import Unsupported
from unpool import UnpoolError, native
from unpool.native import Role, libraries
from unpool.trt import messages, plugin
from unpool.trt.fields import CField, cpp_address

BUILD, RUNTIME = 0, 1
# The numbers of NvInferRuntime.h.
TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "bool": 4, "uint8": 5, "fp8": 6}
TYPES |= {"bfloat16": 7, "int64": 8}
FIELD_TYPES = {"float16": 0, "float32": 1, "float64": 2, "int8": 3, "int32": 5, "int64": 10}
Format = enum.IntEnum("Format", {"LINEAR": 0, "HWC8": 2, "DHWC8": 6, "HWC": 8, "DHWC": 12})


class Spec(NamedTuple):
    """A tensor, without data."""

    dtype: str
    shape: tuple
    format: Format = Format.LINEAR
    bound: tuple | None = None  # the largest shape, if it is not `shape`
    scale: float = 0  # of a quantized tensor, whose format must be linear


class _Dims(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("d", c_int64 * 8))


class _Desc(ctypes.Structure):
    _fields_ = (("dims", _Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float))


class _DynamicDesc(ctypes.Structure):
    _fields_ = (("desc", _Desc), ("min", _Dims), ("max", _Dims), ("opt", _Dims))


class _Fields(ctypes.Structure):
    _fields_ = (("count", c_int32), ("fields", POINTER(CField)))


class _Handle(c_void_p):
    """ctypes leaves a subclass as it is, where it would make a plain pointer an int."""


def _array(kind, items):
    return (kind * len(items))(*items)


def _dims(shape):
    return _Dims(len(shape), tuple(map(int, shape)))


def _desc(spec):
    # A negative scale means nothing to the plugins. `_python_creators` reads the format from it.
    return _Desc(_dims(spec.shape), TYPES[spec.dtype], spec.format, spec.scale or -spec.format)


def _dynamic_descs(specs):
    ranges = [(_desc(s), *map(_dims, (s.shape, s.bound or s.shape, s.shape))) for s in specs]
    return _array(_DynamicDesc, ranges)


def _name_of(number, numbers):
    return next(name for name, known in numbers.items() if known == number)


@cache
def _host():
    path = libraries.path("kernels").with_name("libunpool_trt_host.so")
    if not path.exists():
        raise Unsupported("the test host needs TensorRT's headers and -DUNPOOL_TEST_HOST=ON")
    host = ctypes.CDLL(str(path))
    for name in ("create", "clone", "attach"):
        getattr(host, f"host_{name}").restype = _Handle
    host.host_name.restype = host.host_plugin_name.restype = c_char_p
    host.host_workspace.restype = c_size_t
    host.host_serialize.restype = POINTER(_Fields)
    return host


def _exported_creators(library):
    count = c_int32()
    library.getCreators.restype = POINTER(_Handle)
    handles = library.getCreators(byref(count))[: count.value]
    return {_host().host_name(handle).decode(): handle for handle in handles}


def _python_creators():
    """Made with TensorRT's real bindings, and so called through them."""
    if not importlib.util.find_spec("tensorrt_lean"):
        raise Unsupported("the Python plugin needs TensorRT's bindings: install tensorrt-lean")
    import tensorrt_lean as trt

    if not hasattr(trt, "TensorFormat"):  # the lean bindings cannot convert a tensor's format
        trt.PluginTensorDesc.format = property(lambda desc: Format(max(-int(desc.scale), 0)))
    handles = {}
    for op in plugin.operators().values():
        creator = plugin.creator_class(trt)(op)
        handles[op.name] = _Handle(cpp_address(creator))
        handles[op.name].owner = creator
    return handles


@cache
def _creators(kind):
    host = _host()
    if kind == "python":
        return _python_creators()
    return _exported_creators({"cpp": libraries.load("tensorrt"), "cpp_on_cpu": host}[kind])


def _check(succeeded):
    if not succeeded:
        raise UnpoolError(messages.take(messages.plugin_libraries())[0])


def parser_fields(attributes):
    """The fields that TensorRT's parser makes of a node's attributes."""
    values = {name: np.atleast_1d(value) for name, value in attributes.items()}
    return [(n, v.astype("f4" if v.dtype.kind == "f" else "i4")) for n, v in values.items()]


class Plugin:
    """`kind` is "cpp", "python", or "cpp_on_cpu" for the host's copy that runs the CPU kernels.

    Fields are pairs of a name and an array; a third item overrides the length.
    """

    _handle = None

    def __init__(self, kind, op, fields, phase):
        self.op, self._host = native.table()[op], _host()
        packed = [
            CField(name and name.encode(), data.ctypes.data, FIELD_TYPES[data.dtype.name], *length)
            for name, data, *length in ((*field, field[1].size)[:3] for field in fields)
        ]
        collection = _Fields(len(packed), _array(CField, packed))
        created = self._host.host_create(_creators(kind)[op], byref(collection), phase)
        _check(created)
        # TensorRT works on copies, which must not depend on the original.
        self._handle = (self._host.host_clone if phase == BUILD else self._host.host_attach)(
            created
        )
        for handle in created, self._handle:
            assert self._host.host_plugin_name(handle) == op.encode()
        self._host.host_delete(created)

    def __del__(self):
        if self._handle:
            self._host.host_delete(self._handle)

    def outputs(self, inputs, size=None):
        """The outputs' types and shapes, in the formats that go with the first input's."""
        count = self._host.host_output_count(self._handle)
        types, shapes = (c_int32 * count)(), (_Dims * count)()
        given = _array(c_int32, [TYPES[spec.dtype] for spec in inputs])
        _check(self._host.host_output_types(self._handle, given, len(given), types, count) == 0)
        given = _array(_Dims, [_dims(spec.shape) for spec in inputs])
        sizes = _array(_Dims, [] if size is None else [_dims(size)])
        arguments = given, len(given), sizes, len(sizes), shapes, count
        _check(self._host.host_output_shapes(self._handle, *arguments) == 0)
        return [
            Spec(
                _name_of(dtype, TYPES),
                tuple(dims.d[: dims.rank]),
                inputs[0].format if port.role is Role.VALUES else Format.LINEAR,
            )
            for port, dtype, dims in zip(self.op.outputs, types, shapes, strict=False)
        ]

    def supports(self, inputs, outputs):
        descs, counts = _dynamic_descs([*inputs, *outputs]), (len(inputs), len(outputs))
        return all(
            self._host.host_supports(self._handle, i, descs, *counts) for i in range(len(descs))
        )

    def configure(self, inputs, outputs):
        """Gives the size of the workspace."""
        arguments = self._handle, _dynamic_descs([*inputs, *outputs]), len(inputs), len(outputs)
        _check(self._host.host_configure(*arguments) == 0)
        return self._host.host_workspace(*arguments)

    def serialize(self):
        collection = self._host.host_serialize(self._handle).contents
        fields = []
        for field in collection.fields[: collection.count]:
            dtype = np.dtype(_name_of(field.type, FIELD_TYPES))
            data = ctypes.string_at(field.data, field.length * dtype.itemsize)
            fields.append((field.name.decode(), np.frombuffer(data, dtype)))
        return fields

    def try_enqueue(self, inputs, outputs, addresses, workspace, stream):
        descs = _array(_Desc, [_desc(spec) for spec in (*inputs, *outputs)])
        memory = _array(c_void_p, addresses), c_void_p(workspace), c_void_p(stream)
        return not self._host.host_enqueue(self._handle, descs, len(inputs), len(outputs), *memory)

    def enqueue(self, *arguments):
        _check(self.try_enqueue(*arguments))


@contextmanager
def python_plugin_on_cpu():
    """Sends the Python plugin's runs to the CPU kernels."""
    real = native.Context
    native.Context = lambda **fields: real(**{**fields, "cuda": 0})
    try:
        yield
    finally:
        native.Context = real
