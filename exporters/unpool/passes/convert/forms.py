"""Checking standard nodes against their schemas, once, so that the patterns need not."""

from functools import cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from unpool.errors import UnpoolError, printable


class _Form(NamedTuple):
    inputs: range
    outputs: range
    optional: tuple[bool, ...]  # per formal input; the last stands for any that follow
    attributes: dict[str, int]


@cache
def _form(op_type: str, opset: int) -> _Form:
    schema = onnx.defs.get_schema(op_type, opset)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    attributes: dict[str, Any] = schema.attributes
    return _Form(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        tuple(formal.option == optional for formal in schema.inputs),
        {name: attribute.type.value for name, attribute in attributes.items()},
    )


def check(node: ir.Node, opset: int) -> bool:
    """Whether ONNX defines a standard node and all its attributes. Raises if it is malformed."""
    if not onnx.defs.has(node.op_type):
        return False
    label = printable(f"the model is not valid ONNX: {node.op_type} node '{node.name or ''}'")
    try:
        form = _form(node.op_type, min(max(opset, 0), onnx.defs.onnx_opset_version()))
    except onnx.defs.SchemaError:
        return False
    if len(node.inputs) not in form.inputs or len(node.outputs) not in form.outputs:
        raise UnpoolError(f"{label} has the wrong number of inputs or outputs")
    for i, value in enumerate(node.inputs):
        if value is None and not form.optional[min(i, len(form.optional) - 1)]:
            raise UnpoolError(f"{label} lacks input {i}")
    for name, attribute in node.attributes.items():
        if form.attributes.get(name, attribute.type) != attribute.type:
            raise UnpoolError(f"{label} has the wrong type of '{name}'")
    return node.attributes.keys() <= form.attributes.keys()
