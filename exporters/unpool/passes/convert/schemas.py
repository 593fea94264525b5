"""Checking standard nodes against their schemas, once, so that the patterns need not."""

from functools import lru_cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from unpool.errors import UnpoolError, printable


class _Signature(NamedTuple):
    inputs: range
    outputs: range
    optional: tuple[bool, ...]  # per formal input; the last stands for any that follow
    attributes: dict[str, int]


@lru_cache(maxsize=4096)
def _signature(op_type: str, opset: int) -> _Signature | None:
    try:
        schema = onnx.defs.get_schema(op_type, min(max(opset, 0), onnx.defs.onnx_opset_version()))
    except onnx.defs.SchemaError:
        return None
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    attributes: dict[str, Any] = schema.attributes
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        tuple(formal.option == optional for formal in schema.inputs),
        {name: attribute.type.value for name, attribute in attributes.items()},
    )


def check(node: ir.Node, opset: int) -> bool:
    """Return whether ONNX defines this node's operator and all its attributes.

    Raises:
        UnpoolError: It is a standard node, and malformed.
    """
    if node.domain != "" or (signature := _signature(node.op_type, opset)) is None:
        return False

    def malformed(fault: str) -> UnpoolError:
        label = f"{node.op_type} node '{node.name or ''}'"
        return UnpoolError(printable(f"the model is not valid ONNX: {label} {fault}"))

    if len(node.inputs) not in signature.inputs or len(node.outputs) not in signature.outputs:
        raise malformed("has the wrong number of inputs or outputs")
    for i, value in enumerate(node.inputs):
        if value is None and not signature.optional[min(i, len(signature.optional) - 1)]:
            raise malformed(f"lacks input {i}")
    attributes = node.attributes.data
    for name, attribute in attributes.items():
        if signature.attributes.get(name, attribute.type) != attribute.type:
            raise malformed(f"has the wrong type of '{name}'")
    return attributes.keys() <= signature.attributes.keys()
