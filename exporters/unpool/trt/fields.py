"""Converting between a node's attributes and TensorRT's plugin fields, for the Python plugin."""

import ctypes
from typing import Any

import numpy as np

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import Kind

# Far more than any attribute holds. A damaged length is refused before its data is read.
_MAX_LENGTH = 2 * native.MAX_RANK


class CField(ctypes.Structure):
    """`nvinfer1::PluginField`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


def cpp_address(instance: object) -> int:
    """Return the address of the C++ object behind a pybind11 object that has one base class."""
    return ctypes.c_size_t.from_address(id(instance) + object.__basicsize__).value


def read(op: native.Op, fields: Any) -> dict[str, list[float]]:
    """Return the attributes in a PluginFieldCollection. Raises UnpoolError for a damaged field."""
    attributes: dict[str, list[float]] = {}
    for field in fields or ():
        if field.name is None:
            raise UnpoolError(f"{op.name}: an attribute has no name")
        attribute = f"{op.name}: attribute '{field.name}'"
        # Under NumPy 2, `field.data` of TensorRT 10.3 repeats the first number. So read the struct.
        address = CField.from_address(cpp_address(field)).data
        if field.size <= 0 or not address:
            raise UnpoolError(f"{attribute} holds no number")
        if field.size > _MAX_LENGTH:
            raise UnpoolError(f"{attribute} holds too many numbers")
        if field.type.name not in ("INT32", "INT64", "FLOAT32", "FLOAT64"):
            raise UnpoolError(f"{attribute} takes integers or floats of 32 or 64 bits")
        if field.name in attributes:
            raise UnpoolError(f"{attribute} is given twice")
        dtype = np.dtype(field.type.name.lower())
        data = ctypes.string_at(address, field.size * dtype.itemsize)
        attributes[field.name] = np.frombuffer(data, dtype).tolist()
    return attributes


def make(trt: Any, op: native.Op, attributes: dict[str, list[float]]) -> list[Any]:
    """Return PluginFields in the table's order, as int32 or float32. Each keeps its data alive."""
    fields = []
    for name, info in op.attributes.items():
        if name in attributes:
            dtype = "float32" if info.kind is Kind.FLOATS else "int32"
            data = np.array(attributes[name], dtype)
            fields.append(trt.PluginField(name, data, getattr(trt.PluginFieldType, dtype.upper())))
    return fields


def collection(trt: Any, fields: list[Any]) -> Any:
    """Return the C++ form of a list of fields, which is what a callback must hand to TensorRT."""
    return trt.PluginFieldCollection_(trt.PluginFieldCollection(fields))
