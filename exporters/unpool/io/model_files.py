"""Opening and saving .onnx files."""

import filecmp
import io
import itertools
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from unpool.errors import UnpoolError, printable, quoted
from unpool.io import weights, wire
from unpool.io.atomic import PathLike, atomic_path
from unpool.io.traversal import all_graphs
from unpool.native import DOMAIN, OPSET

_SOURCE = "unpool.source"
_PROTOBUF_LIMIT = 2**31 - 1
_PAGE = 4096
_OTHER_FORMATS = {
    b"PK": "a zip archive, such as a PyTorch checkpoint",
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
}


class UnreadPartError(UnpoolError):
    """The model may be sound, but loading it here would drop a part."""


def load(source: PathLike | bytes) -> ir.Model:
    """Open a model from a path or its bytes. External weights are checked, and stay on disk."""
    if isinstance(source, bytes):
        model = _parse(io.BytesIO(source), "the model given as bytes")
        if external := external_tensors(model):
            raise UnpoolError(
                f"the model keeps its weights in {quoted(external[0].location)}; "
                "give its path in place of its bytes"
            )
        return model
    if not isinstance(source, str | os.PathLike):
        raise UnpoolError(f"a model is a path or bytes, not {type(source).__name__}")
    path = Path(source)
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a device or pipe"
            raise UnpoolError(f"{quoted(path)} is {kind}, not an .onnx file")
        with path.open("rb") as file:
            model = _parse(file, quoted(path))
    except FileNotFoundError as error:
        raise UnpoolError(f"{quoted(path)} does not exist") from error
    except OSError as error:
        raise UnpoolError(f"cannot read {quoted(path)}: {error.strerror}") from error
    model.meta[_SOURCE] = _entry(path)
    _attach_external(model, path)
    return model


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    return [t for t, _ in weights.slots(model) if isinstance(t, ir.ExternalTensor)]


def _entry(path: Path) -> Path:
    """One spelling for a folder's entry, which may itself be a link."""
    return path.parent.resolve() / path.name


def _parse(file: BinaryIO, label: str) -> ir.Model:
    if not (head := file.read(32)):
        raise UnpoolError(f"{label} is empty")
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UnpoolError(f"{label} is not an ONNX model: it is {what}")
    # Every writer puts the IR version, field 1, first.
    looks_right = head.startswith(b"\x08")
    try:
        proto, payloads = wire.parse(file)
    except (DecodeError, RecursionError) as error:
        fault = "truncated" if isinstance(error, wire.TruncatedError) else "damaged"
        raise UnpoolError(f"{label} is {fault if looks_right else 'not an ONNX model'}") from error
    if not proto.HasField("graph") or not proto.opset_import:
        lack = "opset" if proto.HasField("graph") else "graph"
        raise UnpoolError(f"{label} is truncated or not an ONNX model: it has no {lack}")
    for opset in itertools.chain(proto.opset_import, *(f.opset_import for f in proto.functions)):
        if opset.domain == "ai.onnx":  # the other spelling of the standard domain
            opset.domain = ""
        if opset.domain == DOMAIN and opset.version > OPSET:
            raise UnpoolError(
                f"{label} needs {DOMAIN} opset {opset.version}, and this release has opset "
                f"{OPSET}; upgrade unpool"
            )
    if proto.graph.sparse_initializer or proto.training_info:
        raise UnreadPartError(
            f"{label} has sparse initializers or training steps, which are not read"
        )
    try:
        model = ir.serde.deserialize_model(proto)
        _restore(model, payloads)
        _check_nodes(model)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        raise UnpoolError(f"{label} is not a valid ONNX model: {_root_cause(error)}") from error
    return model


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return printable(str(error).partition("\n")[0][:200])


def _check_nodes(model: ir.Model) -> None:
    """Catch what a parser lets through, such as a name that is not UTF-8."""
    for graph in all_graphs(model):
        names: list[object] = [model.producer_name]
        names += (value.name for value in (*graph.inputs, *graph.initializers.values()))
        for node in graph:
            names += (node.name, node.op_type, *node.attributes, *node.metadata_props)
            names += (value.name for value in node.outputs)
            if any(a.type is ir.AttributeType.UNDEFINED for a in node.attributes.values()):
                raise ValueError(f"an attribute of a {node.op_type} has no type")
            for value in node.inputs:
                if value is not None and value.graph is None:
                    raise ValueError(f"a {node.op_type} reads {value.name!r}, which nothing gives")
        if any(isinstance(name, bytes) for name in names):
            raise ValueError("a name is not UTF-8")


def _restore(model: ir.Model, payloads: list[np.ndarray]) -> None:
    """Give back the bytes that `wire.parse` took out."""
    for tensor, put in weights.slots(model):
        if tensor.dtype is ir.DataType.UNDEFINED or min(tensor.shape.numpy(), default=0) < 0:
            raise ValueError(f"{tensor.name!r} has no type, or a negative size")
        if not isinstance(tensor, ir.serde.TensorProtoTensor):
            continue
        if (number := wire.token_number(tensor.raw.raw_data)) is None:
            continue
        data, description = payloads[number], weights.described_as(tensor)
        if data.nbytes != tensor.nbytes:
            raise ValueError(f"{tensor.name!r} holds {data.nbytes} bytes, not {tensor.nbytes}")
        if tensor.dtype.bitwidth < 8:
            put(ir.PackedTensor(data, tensor.dtype, **description))
        else:
            array = data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
            put(ir.Tensor(array, tensor.dtype, **description))


def _attach_external(model: ir.Model, path: Path) -> None:
    folder = path.parent.resolve()
    needed: dict[str, int] = {}
    for tensor in external_tensors(model):
        tensor.base_dir = folder
        location = os.fspath(tensor.location)
        needed[location] = max(needed.get(location, 0), (tensor.offset or 0) + tensor.nbytes)
    for location, size in needed.items():
        data = folder / location
        label = f"{quoted(path)} keeps its weights in {quoted(location)}, which"
        if not os.path.isfile(data):
            raise UnpoolError(f"{label} is missing from its folder")
        # Model caches link a model and its weights into one other folder.
        if not any(map(data.resolve().is_relative_to, (folder, path.resolve().parent))):
            raise UnpoolError(f"{label} is outside its folder")
        if not os.access(data, os.R_OK):
            raise UnpoolError(f"{label} cannot be read")
        if (found := data.stat().st_size) < size:
            raise UnpoolError(f"{label} is truncated: it has {found} bytes of {size}")


def save(model: ir.Model, path: PathLike) -> None:
    """Write a model atomically, streaming its weights.

    External weights stay where they are when a model is saved over the file it came from.
    Otherwise they go to `NAME.data`, as do the weights of a model too large for one file. An
    existing data file may be another model's, so it is never changed: see `_publish`.
    """
    path = Path(path)
    external = external_tensors(model)
    if os.path.realpath(path) in map(os.path.realpath, {tensor.path for tensor in external}):
        raise UnpoolError(f"cannot write {quoted(path)}: it holds the model's own weights")
    with atomic_path(path) as temporary, ExitStack() as stack:
        moving: list[ir.TensorProtocol] = []
        if model.meta.get(_SOURCE) != _entry(path):
            moving += external
        pieces = [] if moving else _pieces(model, _is_large)
        if moving or wire.size(pieces) > _PROTOBUF_LIMIT:
            inline = [t for t, _ in weights.slots(model) if _is_large(t)]
            if sum(tensor.nbytes for tensor in inline) > _PROTOBUF_LIMIT // 2:
                moving += inline
            moved = _write_data(moving, path, stack)
            with weights.swapped(model, lambda tensor: moved.get(id(tensor))):
                pieces = _pieces(model, _is_large)
        with temporary.open("wb") as file:
            _write(pieces, file)
        stack.pop_all()


def to_bytes(model: ir.Model) -> bytes | None:
    """The model with all its weights inside it; None if protobuf cannot hold that much."""
    pieces = _pieces(model, lambda t: isinstance(t, ir.ExternalTensor) or _is_large(t))
    if wire.size(pieces) > _PROTOBUF_LIMIT:
        return None
    _write(pieces, buffer := io.BytesIO())
    return buffer.getvalue()


def _write(pieces: list[wire.Piece], file: BinaryIO) -> None:
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            weights.write(piece, file)


def _is_large(tensor: ir.TensorProtocol) -> bool:
    return (
        not isinstance(tensor, ir.ExternalTensor)
        and tensor.dtype is not ir.DataType.STRING
        and tensor.nbytes >= wire.LARGE
    )


def _pieces(model: ir.Model, streamed: Callable[[ir.TensorProtocol], bool]) -> list[wire.Piece]:
    large: list[ir.TensorProtocol] = []

    def lift(tensor: ir.TensorProtocol) -> ir.TensorProtocol | None:
        if not streamed(tensor):
            return None
        large.append(tensor)
        return weights.stand_in(tensor, wire.token(len(large) - 1))

    with weights.swapped(model, lift):
        try:
            return wire.serialize(ir.serde.serialize_model(model), large)
        except ir.serde.SerdeError as error:
            raise UnpoolError(f"the model is not valid ONNX: {_root_cause(error)}") from error


def _write_data(
    tensors: list[ir.TensorProtocol], path: Path, undo: ExitStack
) -> dict[int, ir.ExternalTensor]:
    """Write a data file for the model at `path`. Gives each tensor's successor, by its id."""
    offsets: dict[object, int] = {}
    places = [
        (t.path, t.offset, t.nbytes) if isinstance(t, ir.ExternalTensor) else id(t) for t in tensors
    ]
    scratch = path.with_name(f".unpool-{os.urandom(16).hex()}.data")
    undo.callback(scratch.unlink, missing_ok=True)
    with scratch.open("xb") as file:
        for tensor, place in zip(tensors, places, strict=True):
            if place not in offsets:  # tied weights stay tied
                # ONNX Runtime maps page-aligned weights in place of copying them.
                file.write(bytes(-file.tell() % (_PAGE if tensor.nbytes >= wire.LARGE else 64)))
                offsets[place] = file.tell()
                weights.write(tensor, file)
        file.flush()
        os.fsync(file.fileno())
    name = _publish(scratch, path, undo)
    return {
        id(t): ir.ExternalTensor(name, offsets[place], t.nbytes, t.dtype, **weights.described_as(t))
        for t, place in zip(tensors, places, strict=True)
    }


def _publish(scratch: Path, path: Path, undo: ExitStack) -> str:
    """Name a data file `NAME.data`, `NAME.1.data`, ...: the first that is free or the same."""
    for n in itertools.count():
        data = path.with_name(f"{path.name}.{n}.data" if n else f"{path.name}.data")
        try:
            data.touch(exist_ok=False)
        except FileExistsError:
            if data.is_symlink() or not filecmp.cmp(scratch, data, shallow=False):
                continue
            scratch.unlink()
        else:
            undo.callback(data.unlink)
            scratch.replace(data)
        break
    return data.name
