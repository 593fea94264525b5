"""Reading and writing large weights without protobuf, which would copy them several times.

A large tensor's bytes are swapped for a short token before protobuf parses a model, and tokens
are swapped for bytes after it has serialized one.
"""

import io
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

LARGE = 16384  # bytes

_MARK = os.urandom(16)
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type
_VARINT, _BYTES = 0, 2
_TENSOR = onnx.TensorProto.DESCRIPTOR
# Packed floats have the same bytes as raw ones.
_PAYLOADS = (onnx.TensorProto.RAW_DATA_FIELD_NUMBER, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER)

Piece = bytes | ir.TensorProtocol


class TruncatedError(DecodeError):
    """A field runs past the end of what holds it."""


class _Field(NamedTuple):
    """One field of a serialized message, as positions in the file."""

    number: int
    start: int
    payload: int  # Equal to `end` unless the field has a length prefix.
    end: int


def token(number: int) -> bytes:
    """Return the placeholder for the tensor with this number."""
    return _MARK + number.to_bytes(8, "little")


def token_number(data: bytes) -> int | None:
    """Return the number in a placeholder, or None if `data` is not one."""
    return int.from_bytes(data[len(_MARK) :], "little") if data.startswith(_MARK) else None


def size(pieces: list[Piece]) -> int:
    """Return the number of bytes that the pieces take in a file."""
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise TruncatedError
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_read_varint(file), 8)
        if number == 0 or wire_type not in (_VARINT, _BYTES, *_FIXED_SIZES):
            raise DecodeError
        length = _FIXED_SIZES.get(wire_type) or _read_varint(file)
        payload = file.tell()
        after = payload + (0 if wire_type == _VARINT else length)
        if after > end:
            raise TruncatedError
        yield _Field(number, start, payload if wire_type == _BYTES else after, after)
        start = after


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _swap(
    file: BinaryIO,
    start: int,
    end: int,
    message: Descriptor,
    is_wanted: Callable[[int, int], bool],
    swap: Callable[[int, int], Piece],
) -> list[Piece]:
    """Return a serialized message with `swap` applied to each wanted tensor payload."""
    pieces: list[Piece] = []
    fields = list(_fields(file, start, end))
    # Protobuf lets one tensor's values be spread over several fields. Those are left to it.
    payloads = [field for field in fields if message is _TENSOR and field.number in _PAYLOADS]
    for field in fields:
        number, first, payload, after = field
        if not is_wanted(payload, after):
            continue
        inner = getattr(message.fields_by_number.get(number), "message_type", None)
        if payloads == [field]:
            number, body = _PAYLOADS[0], [swap(payload, after)]
        elif inner is not None and inner is not onnx.SparseTensorProto.DESCRIPTOR:
            body = _swap(file, payload, after, inner, is_wanted, swap)
        else:
            continue
        header = _varint(number * 8 + _BYTES) + _varint(size(body))
        pieces += [_read(file, start, first), header, *body]
        start = after
    return [*pieces, _read(file, start, end)]


def parse(file: BinaryIO) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """Return a model whose large tensors hold tokens, and the bytes that each token stands for."""
    payloads: list[np.ndarray] = []

    def lift(start: int, end: int) -> bytes:
        file.seek(start)
        payloads.append(np.frombuffer(file.read(end - start), np.uint8))
        return token(len(payloads) - 1)

    end = file.seek(0, os.SEEK_END)
    pieces = _swap(file, 0, end, onnx.ModelProto.DESCRIPTOR, lambda a, b: b - a >= LARGE, lift)
    return onnx.ModelProto.FromString(b"".join(cast(list[bytes], pieces))), payloads


def serialize(proto: onnx.ModelProto, tensors: list[ir.TensorProtocol]) -> list[Piece]:
    """Return the pieces of a file: `proto`, with each token replaced by its tensor."""
    data = proto.SerializeToString()
    return _swap(
        io.BytesIO(data),
        0,
        len(data),
        proto.DESCRIPTOR,
        lambda start, end: data.find(_MARK, start, end) >= 0,
        lambda start, end: tensors[int.from_bytes(data[start + len(_MARK) : end], "little")],
    )
