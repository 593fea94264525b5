"""Spatial sizes as terms that are equal only where the sizes are."""

from collections.abc import Hashable

import onnx_ir as ir

from unpool.graph.nodes import attributes_of
from unpool.optimization.edits import inputs_of, is_standard

Terms = list[Hashable]
_DEPTH = 8


def _dimensions(x: ir.Value) -> Terms:
    terms: Terms = []
    for axis, n in enumerate(x.shape or ()):
        named = not isinstance(n, int) and n.value not in (None, "", "?")
        terms.append(n if isinstance(n, int) else str(n.value) if named else (x, axis))
    return terms


def spatial_size(x: ir.Value, rank: int, inner_axes: int) -> Terms:
    dimensions = _dimensions(x)
    return dimensions[: len(dimensions) - inner_axes][-rank:]


def _constant(value: ir.Value) -> list[int] | None:
    tensor = ir.convenience.get_const_tensor(value)
    known = tensor is not None and tensor.size <= _DEPTH and not value.is_graph_input()
    return tensor.numpy().reshape(-1).tolist() if tensor is not None and known else None


def _elements(value: ir.Value, depth: int = _DEPTH) -> Terms | None:
    """The elements of a small tensor that is put together from shapes."""
    if (constant := _constant(value)) is not None:
        return list(constant)
    node = value.producer()
    if node is None or node.domain or not node.inputs or depth == 0:
        return None
    first, *rest = inputs_of(node)
    if is_standard(node, "Shape"):
        start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
        return _dimensions(first)[start:end] if first.shape is not None else None
    terms = _elements(first, depth - 1)
    # Only vectors and scalars: of a matrix, the operators below would pick other elements.
    if terms is None or (first.shape is not None and len(first.shape) > 1):
        return None
    if is_standard(node, "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return terms
    if is_standard(node, "Concat"):
        parts = [_elements(part, depth - 1) for part in rest]
        return None if None in parts else terms + [t for part in parts for t in part or ()]
    arguments = [_constant(argument) or [] for argument in rest]
    if not arguments or not all(arguments):
        return None
    if is_standard(node, "Gather") and all(-len(terms) <= i < len(terms) for i in arguments[0]):
        return [terms[i] for i in arguments[0]]
    if (
        is_standard(node, "Slice")
        and len(rest) == len(node.inputs) - 1
        and arguments[3:] in ([], [[1]])
    ):
        return terms[arguments[0][0] : arguments[1][0]]
    return None


def output_size(node: ir.Node, rank: int, inner_axes: int) -> Terms:
    """Of an unpool or a pool gradient."""
    inputs = inputs_of(node)
    if len(inputs) > 2:
        terms = _elements(inputs[2])
    else:
        terms = attributes_of(node).get("output_size")
    return terms or spatial_size(node.outputs[0], rank, inner_axes)
