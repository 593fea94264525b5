"""Making a model ready for TensorRT's parser, which forwards attributes without checking them."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from unpool import native
from unpool.errors import UnpoolError
from unpool.graph.builder import remove_dead
from unpool.graph.nodes import attributes_of, is_ours, make_node
from unpool.passes import optimize as optimization
from unpool.trt.plugin import TYPES


def prepare(model: ir.Model, *, prefer_builtin: bool = False) -> None:
    """Check and optimize the model, in place."""
    if model.functions:  # the parser mixes up a function's overloads
        InlinePass(criteria=lambda function: function.domain != native.DOMAIN)(model)
    for node in filter(is_ours, ir.traversal.RecursiveGraphIterator(model.graph)):
        try:
            _complete(node)
        except UnpoolError as error:
            raise UnpoolError(f"node {node.name or ''!r}: {error}") from error
    remove_dead(list(model.graph.all_nodes()))
    optimization.rewrite(model, "tensorrt")


def _complete(node: ir.Node) -> None:
    """Check a node, and give it what the parser needs and a hand-made one may lack."""
    inputs = [value for value in node.inputs if value is not None]
    if not inputs or inputs != list(node.inputs[: len(inputs)]):
        raise UnpoolError(f"{node.op_type}: an input is missing")
    dtype = inputs[0].dtype
    if dtype is not None and dtype not in TYPES.values():
        raise UnpoolError(
            f"{node.op_type}: TensorRT's plugins cannot take {dtype.numpy()}, only "
            + ", ".join(str(known.numpy()) for known in TYPES.values())
        )
    attributes = attributes_of(node)
    checked = native.Node(node.op_type, attributes)
    if checked.output_count != len(node.outputs):
        raise UnpoolError(
            f"{node.op_type}: has {checked.output_count} outputs, not {len(node.outputs)}"
        )
    if len(inputs) > len(checked.op.inputs):
        raise UnpoolError(f"{node.op_type}: got {len(inputs)} inputs")
    complete = make_node(node.op_type, inputs, attributes)
    complete.resize_inputs(0)
    node.resize_inputs(len(inputs))
    node.attributes.clear()
    node.attributes.update(complete.attributes)
