"""Opening and saving .onnx files."""

import copy
import filecmp
import io
import itertools
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from unpool.errors import UnpoolError, printable, quoted
from unpool.io import weights, wire
from unpool.io.atomic import PathLike, atomic_path, pending_file
from unpool.io.traversal import all_graphs
from unpool.native import DOMAIN, OPSET

# What every public function accepts as a model.
ModelSource = PathLike | bytes | onnx.ModelProto | ir.Model

_SOURCE = "unpool.source"
_PROTOBUF_LIMIT = 2**31 - 1
_PAGE = 4096
# When ONNX Runtime saves a model, it gives this version to a custom domain that is not used.
_UNUSED_DOMAIN_VERSION = 1000
_OTHER_FORMATS = {
    b"PK": "a zip archive, such as a PyTorch checkpoint",
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
}


class UnsupportedModelError(UnpoolError):
    """`load` cannot read all of this model, although ONNX Runtime may be able to open it."""


def load(source: ModelSource) -> ir.Model:
    """Open a model. Its external weights are checked, and stay on disk.

    Args:
        source: A path, the bytes of a file, an `onnx.ModelProto` or an `onnx_ir.Model`.

    Returns:
        A new model. Editing it does not change `source`.

    Raises:
        UnpoolError: The model or its weights are missing, damaged or too new.
    """
    if isinstance(source, ir.Model):
        return _copy(source)
    if isinstance(source, bytes):
        model = _parse(io.BytesIO(source), "the model given as bytes")
    elif isinstance(source, onnx.ModelProto):
        model = _deserialize(copy.deepcopy(source), "the ModelProto", [])
    else:
        return _load_file(source)
    if external := external_tensors(model):
        raise UnsupportedModelError(
            f"the model keeps its weights in {quoted(external[0].location)}; "
            "give its path, so that they can be found"
        )
    return model


def _load_file(source: PathLike) -> ir.Model:
    if not isinstance(source, str | os.PathLike):
        raise UnpoolError(
            "a model is a path, bytes, an onnx.ModelProto or an onnx_ir.Model, "
            f"not {type(source).__name__}"
        )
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
    model.meta[_SOURCE] = _normalized(path)
    _attach_external(model, path)
    return model


def _copy(original: ir.Model) -> ir.Model:
    """Return a model that shares only the values of its large weights with `original`."""
    label = "the onnx_ir.Model"
    try:
        clone = original.clone()
        for tensor, put in weights.slots(clone):
            put(weights.alias(tensor))  # Serializing a model renames its tensors.
    except (RuntimeError, ValueError) as error:
        cause = str(_root_cause(error))
        if "outer-scope value" in cause:
            cause = "a node reads a value that is made after it; call model.graph.sort()"
        raise UnpoolError(f"{label} is not a valid ONNX model: {cause}") from error
    # A clone still shares types and attributes with its original; a deserialized model does not.
    proto, payloads = _serialize(clone, _is_large_or_external)
    model = _deserialize(proto, label, payloads)
    for data in {tensor.path for tensor in external_tensors(model)}:
        if not os.path.isfile(data):
            raise UnpoolError(f"{label} keeps its weights in {quoted(data)}, which is missing")
    return model


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    """Return the tensors of a model that are stored in a separate data file."""
    return [t for t, _ in weights.slots(model) if isinstance(t, ir.ExternalTensor)]


def _normalized(path: Path) -> Path:
    """Resolve the links in a path's folder, but not the file, which may itself be a link."""
    return path.parent.resolve() / path.name


def _parse(file: BinaryIO, label: str) -> ir.Model:
    if not (head := file.read(32)):
        raise UnpoolError(f"{label} is empty")
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UnpoolError(f"{label} is not an ONNX model: it is {what}")
    if head[4:8] == b"ORTM":
        raise UnsupportedModelError(f"{label} is in ONNX Runtime's own format, not ONNX")
    # Every writer puts the IR version, field 1, first.
    looks_right = head.startswith(b"\x08")
    try:
        proto, payloads = wire.parse(file)
    except (DecodeError, RecursionError) as error:
        fault = "truncated" if isinstance(error, wire.TruncatedError) else "damaged"
        raise UnpoolError(f"{label} is {fault if looks_right else 'not an ONNX model'}") from error
    return _deserialize(proto, label, payloads)


def _deserialize(
    proto: onnx.ModelProto, label: str, payloads: Sequence[np.ndarray | ir.TensorProtocol]
) -> ir.Model:
    if not proto.HasField("graph") or not proto.opset_import:
        missing = "opset" if proto.HasField("graph") else "graph"
        raise UnpoolError(f"{label} is truncated or not an ONNX model: it has no {missing}")
    for opset in itertools.chain(proto.opset_import, *(f.opset_import for f in proto.functions)):
        if opset.domain == "ai.onnx":  # the other spelling of the standard domain
            opset.domain = ""
        if opset.domain == DOMAIN and opset.version == _UNUSED_DOMAIN_VERSION:
            opset.version = OPSET
        if opset.domain == DOMAIN and opset.version > OPSET:
            raise UnpoolError(
                f"{label} needs {DOMAIN} opset {opset.version}, and this release has opset "
                f"{OPSET}; upgrade unpool"
            )
    if proto.graph.sparse_initializer or proto.training_info:
        raise UnsupportedModelError(
            f"{label} has sparse initializers or training steps, which unpool cannot read"
        )
    try:
        model = ir.serde.deserialize_model(proto)
        _restore(model, payloads)
        _check_nodes(model)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        raise UnsupportedModelError(
            f"{label} is not an ONNX model that unpool can read: {_root_cause(error)}"
        ) from error
    return model


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return printable(str(error).partition("\n")[0][:200])


def _check_nodes(model: ir.Model) -> None:
    """Raise ValueError for errors that the parser accepts, such as a name that is not UTF-8."""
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
                    raise ValueError(f"a {node.op_type} reads {value.name!r}, which is undefined")
        if any(isinstance(name, bytes) for name in names):
            raise ValueError("a name is not UTF-8")


def _restore(model: ir.Model, payloads: Sequence[np.ndarray | ir.TensorProtocol]) -> None:
    """Replace each placeholder token in the model with the weights that it stands for."""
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
        if not isinstance(data, np.ndarray):
            data.name = tensor.name
            put(data)
        elif tensor.dtype.bitwidth < 8:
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
            raise UnsupportedModelError(f"{label} is missing from its folder")
        # Model caches link a model and its weights into one other folder.
        if not any(map(data.resolve().is_relative_to, (folder, path.resolve().parent))):
            raise UnpoolError(f"{label} is outside its folder")
        if not os.access(data, os.R_OK):
            raise UnpoolError(f"{label} cannot be read")
        if (found := data.stat().st_size) < size:
            raise UnpoolError(f"{label} is truncated: it has {found} bytes of {size}")


def save(model: ir.Model, path: PathLike) -> Path | None:
    """Write a model atomically, without copying its weights in memory.

    External weights stay where they are when a model is saved over the file it came from.
    Otherwise they go to `NAME.data`, as do the weights of a model too large for one file. An
    existing data file may belong to another model, so it is never changed: the weights then go
    to `NAME.1.data`, `NAME.2.data` and so on.

    Returns:
        The data file that was written for the model, or None if none was needed.

    Raises:
        UnpoolError: A file cannot be written. Nothing has then been changed.
    """
    path, data = Path(path), None
    external = external_tensors(model)
    if os.path.realpath(path) in map(os.path.realpath, {tensor.path for tensor in external}):
        raise UnpoolError(f"cannot write {quoted(path)}: it holds the model's own weights")
    with atomic_path(path) as temporary, ExitStack() as stack:
        moving: list[ir.TensorProtocol] = []
        if model.meta.get(_SOURCE) != _normalized(path):
            moving += external
        pieces = [] if moving else _pieces(model, _is_large)
        if moving or wire.size(pieces) > _PROTOBUF_LIMIT:
            moving += _overflowing(model)
            pending = stack.enter_context(pending_file(path.parent))
            with pending.path.open("wb") as file:
                offsets = _write_data(moving, file)
            data, is_new = _data_file_for(path, pending.path)
            pieces = _pieces_referring_to(model, data.name, offsets)
        with temporary.open("wb") as file:
            _write(pieces, file)
            file.flush()
            os.fsync(file.fileno())  # The slow steps come before either file has its name.
        if data is not None and is_new:
            pending.publish(data, replace=False)
    return data


def save_temporary(model: ir.Model, path: Path) -> None:
    """Write a model and its data file into an empty scratch folder, without waiting for the disk.

    Raises:
        OSError: The folder cannot hold the model.
    """
    data = path.with_name(f"{os.urandom(16).hex()}.data")
    with data.open("xb") as file:
        offsets = _write_data([*external_tensors(model), *_overflowing(model)], file)
    with path.open("xb") as file:
        _write(_pieces_referring_to(model, data.name, offsets), file)


def to_bytes(model: ir.Model) -> bytes | None:
    """Serialize a model with all its weights inside it. Return None if it would pass 2 GB."""
    pieces = _pieces(model, _is_large_or_external)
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


def _is_large_or_external(tensor: ir.TensorProtocol) -> bool:
    return isinstance(tensor, ir.ExternalTensor) or _is_large(tensor)


def _overflowing(model: ir.Model) -> list[ir.TensorProtocol]:
    """Return the large in-memory tensors if they come near protobuf's limit, or else none."""
    inline = [tensor for tensor, _ in weights.slots(model) if _is_large(tensor)]
    return inline if sum(tensor.nbytes for tensor in inline) > _PROTOBUF_LIMIT // 2 else []


def _serialize(
    model: ir.Model, bypasses: Callable[[ir.TensorProtocol], bool]
) -> tuple[onnx.ModelProto, list[ir.TensorProtocol]]:
    """Return a proto in which the chosen tensors hold placeholder tokens, and those tensors."""
    chosen: list[ir.TensorProtocol] = []

    def placeholder(tensor: ir.TensorProtocol) -> ir.TensorProtocol | None:
        if not bypasses(tensor):
            return None
        chosen.append(tensor)
        return weights.stand_in(tensor, wire.token(len(chosen) - 1))

    with weights.swapped(model, placeholder):
        try:
            return ir.serde.serialize_model(model), chosen
        except ir.serde.SerdeError as error:
            raise UnpoolError(f"the model is not valid ONNX: {_root_cause(error)}") from error


def _pieces(model: ir.Model, streamed: Callable[[ir.TensorProtocol], bool]) -> list[wire.Piece]:
    return wire.serialize(*_serialize(model, streamed))


def _pieces_referring_to(
    model: ir.Model, data_name: str, offsets: dict[int, int]
) -> list[wire.Piece]:
    """Serialize a model whose tensors in `offsets` have been written to the named data file."""

    def reference(tensor: ir.TensorProtocol) -> ir.ExternalTensor | None:
        if (offset := offsets.get(id(tensor))) is None:
            return None
        description = weights.described_as(tensor)
        return ir.ExternalTensor(data_name, offset, tensor.nbytes, tensor.dtype, **description)

    with weights.swapped(model, reference):
        return _pieces(model, _is_large)


def _write_data(tensors: list[ir.TensorProtocol], file: BinaryIO) -> dict[int, int]:
    """Write tensors to a data file. Return each one's offset, by the tensor's id."""
    offsets: dict[object, int] = {}
    places = [
        (t.path, t.offset, t.nbytes) if isinstance(t, ir.ExternalTensor) else id(t) for t in tensors
    ]
    for tensor, place in zip(tensors, places, strict=True):
        if place not in offsets:  # Tied weights are written once.
            # ONNX Runtime maps page-aligned weights instead of copying them.
            file.write(bytes(-file.tell() % (_PAGE if tensor.nbytes >= wire.LARGE else 64)))
            offsets[place] = file.tell()
            weights.write(tensor, file)
    return {id(tensor): offsets[place] for tensor, place in zip(tensors, places, strict=True)}


def _data_file_for(path: Path, written: Path) -> tuple[Path, bool]:
    """Return the first of `NAME.data`, `NAME.1.data`, ... that is free (True) or equal (False)."""
    for n in itertools.count():
        data = path.with_name(f"{path.name}.{n}.data" if n else f"{path.name}.data")
        if not os.path.lexists(data):
            return data, True
        if not data.is_symlink() and filecmp.cmp(written, data, shallow=False):
            break
    return data, False
