"""Moving weights past protobuf, which would copy each of them several times.

A large tensor's bytes are swapped for a short token before protobuf parses a model, and tokens
are swapped for bytes after it has serialized one.
"""

import io
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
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


def token(number: int) -> bytes:
    return _MARK + number.to_bytes(8, "little")


def token_number(data: bytes) -> int | None:
    return int.from_bytes(data[len(_MARK) :], "little") if data.startswith(_MARK) else None


def size(pieces: list[Piece]) -> int:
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


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """For each field of variable length: its number, its start, and its payload's bounds."""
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
        if wire_type == _BYTES:
            yield number, start, payload, after
        start = after


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _swap(
    file: BinaryIO,
    start: int,
    end: int,
    message: Any,
    matters: Callable[[int, int], bool],
    swap: Callable[[int, int], Piece],
) -> list[Piece]:
    """A serialized message, with `swap` applied to each tensor's payload that `matters`."""
    pieces: list[Piece] = []
    fields = list(_fields(file, start, end))
    payloads = [field for field in fields if message is _TENSOR and field[0] in _PAYLOADS]
    for field in fields:
        number, first, payload, after = field
        if not matters(payload, after):
            continue
        inner = getattr(message.fields_by_number.get(number), "message_type", None)
        if payloads == [field]:
            number, body = _PAYLOADS[0], [swap(payload, after)]
        elif inner is not None and inner is not onnx.SparseTensorProto.DESCRIPTOR:
            body = _swap(file, payload, after, inner, matters, swap)
        else:
            continue
        header = _varint(number * 8 + _BYTES) + _varint(size(body))
        pieces += [_read(file, start, first), header, *body]
        start = after
    return [*pieces, _read(file, start, end)]


def parse(file: BinaryIO) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """A model whose large tensors hold tokens, and the bytes that those number."""
    payloads: list[np.ndarray] = []

    def lift(start: int, end: int) -> bytes:
        file.seek(start)
        payloads.append(np.frombuffer(file.read(end - start), np.uint8))
        return token(len(payloads) - 1)

    end = file.seek(0, os.SEEK_END)
    pieces: Any = _swap(file, 0, end, onnx.ModelProto.DESCRIPTOR, lambda a, b: b - a >= LARGE, lift)
    return onnx.ModelProto.FromString(b"".join(pieces)), payloads


def serialize(proto: onnx.ModelProto, tensors: list[ir.TensorProtocol]) -> list[Piece]:
    """The pieces of a file: `proto`, with each token swapped for the tensor that it numbers."""
    data = proto.SerializeToString()
    return _swap(
        io.BytesIO(data),
        0,
        len(data),
        proto.DESCRIPTOR,
        lambda start, end: data.find(_MARK, start, end) >= 0,
        lambda start, end: tensors[int.from_bytes(data[start + len(_MARK) : end], "little")],
    )
