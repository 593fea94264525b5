"""Finding, replacing and writing the tensors of a model: initializers and attributes."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from unpool.errors import UnpoolError, quoted
from unpool.io.traversal import all_graphs

_CHUNK = 1 << 22
_TENSOR_TYPES = (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)

Setter = Callable[[ir.TensorProtocol], None]


def _set_attribute(
    attributes: MutableMapping[str, ir.Attr],
    name: str,
    index: int | None,
    tensor: ir.TensorProtocol,
) -> None:
    old = attributes[name]
    value = tensor if index is None else [*old.value[:index], tensor, *old.value[index + 1 :]]
    attributes[name] = ir.Attr(name, old.type, value, doc_string=old.doc_string)


def slots(model: ir.Model) -> Iterator[tuple[ir.TensorProtocol, Setter]]:
    """Yield each initializer and tensor attribute, with a function that replaces it."""
    owners: list[ir.Function | ir.Node] = list(model.functions.values())
    for graph in all_graphs(model):
        owners += graph
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value, partial(setattr, value, "const_value")
    found = [
        (owner.attributes, attribute)
        for owner in owners
        for attribute in owner.attributes.data.values()
        if attribute.type in _TENSOR_TYPES and attribute.value is not None
    ]
    for attributes, attribute in found:
        setter = partial(_set_attribute, attributes, attribute.name)
        if attribute.type is ir.AttributeType.TENSOR:
            yield attribute.value, partial(setter, None)
        else:
            yield from ((tensor, partial(setter, i)) for i, tensor in enumerate(attribute.value))


@contextmanager
def swapped(
    model: ir.Model, swap: Callable[[ir.TensorProtocol], ir.TensorProtocol | None]
) -> Iterator[None]:
    """Within the block, the model holds `swap(tensor)` for each tensor where that is not None."""
    originals = []
    try:
        for tensor, put in slots(model):
            if (other := swap(tensor)) is not None:
                originals.append((tensor, put))
                put(other)
        yield
    finally:
        for tensor, put in originals:
            put(tensor)


def described_as(tensor: ir.TensorProtocol) -> dict[str, Any]:
    """Return the keywords that give another tensor this one's shape, name and annotations."""
    return {
        "shape": ir.Shape(tensor.shape.numpy()),
        "name": tensor.name or "",
        "doc_string": tensor.doc_string,
        "metadata_props": dict(tensor.metadata_props),
    }


def alias(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a tensor that shares the values of `tensor`, and can be renamed on its own."""
    if isinstance(tensor, ir.ExternalTensor | ir.StringTensor | ir.Tensor):
        return copy.copy(tensor)
    if tensor.dtype is ir.DataType.STRING:
        return ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))
    return ir.LazyTensor(lambda: tensor, tensor.dtype, **described_as(tensor))


def stand_in(tensor: ir.TensorProtocol, raw_data: bytes) -> ir.TensorProtocol:
    """Return a tensor with the name, type and shape of `tensor`, but other bytes."""
    proto = onnx.TensorProto(
        name=tensor.name,
        data_type=int(tensor.dtype),
        dims=tensor.shape.numpy(),
        raw_data=raw_data,
        doc_string=tensor.doc_string,
    )
    result = ir.serde.TensorProtoTensor(proto)
    result.metadata_props.update(tensor.metadata_props)
    return result


def write(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    """Write a tensor's bytes, reading external ones a chunk at a time."""
    if not isinstance(tensor, ir.ExternalTensor):
        if isinstance(tensor, ir.Tensor) and tensor.dtype.bitwidth >= 8:
            # `tobytes` would make a copy, and `tofile` does not say why a write failed.
            file.write(np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data)
        else:
            file.write(tensor.tobytes())
        return
    with open(tensor.path, "rb") as source:
        source.seek(tensor.offset or 0)
        for remaining in range(tensor.nbytes, 0, -_CHUNK):
            wanted = min(remaining, _CHUNK)
            if file.write(source.read(wanted)) < wanted:
                raise UnpoolError(f"the external weights {quoted(tensor.path)} are truncated")
