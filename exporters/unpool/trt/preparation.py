"""Making a model ready for TensorRT's parser, which forwards attributes without checking them."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from unpool import native
from unpool.errors import UnpoolError
from unpool.graph.builder import import_domain, remove_dead
from unpool.graph.nodes import UnpoolNode, is_ours
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.annotations import DropUnprovenShapes
from unpool.passes.base import Pass, run_passes
from unpool.passes.optimize import CompactIndices, FuseUpsampleAndPad
from unpool.passes.precision.int8_operators import RunOnInt8
from unpool.trt.builtin_layers import UseBuiltinLayers
from unpool.trt.plugin import TYPES, operators


def prepare(model: ir.Model, *, prefer_builtin: bool = False) -> None:
    """Check and optimize a model's `ai.unpool` nodes for TensorRT, in place.

    Args:
        model: The model. One without such nodes only has its local functions inlined.
        prefer_builtin: Use TensorRT's own layer wherever that gives the same result.

    Raises:
        UnpoolError: A node is malformed, or no plugin can run it. The message names the node.
    """
    if model.functions:  # the parser mixes up a function's overloads
        InlinePass(criteria=lambda function: function.domain != native.DOMAIN)(model)
    if not any(map(is_ours, model.graph.all_nodes())):
        return
    remove_dead(list(model.graph.all_nodes()))
    passes: list[Pass] = [CheckPluginNodes(), DropUnprovenShapes()]
    if prefer_builtin:
        passes.append(UseBuiltinLayers())
    run_passes(model, [*passes, RunOnInt8("tensorrt")])
    run_passes(model, [CompactIndices(), FuseUpsampleAndPad()])
    import_domain(model)


class CheckPluginNodes(Pass):
    """Refuse nodes that no plugin can run, and give hand-made ones the parser's attributes."""

    keeps_analysis = True

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        nodes = list(filter(is_ours, model.graph.all_nodes()))
        for node in nodes:
            try:
                _checked(node, shapes).normalize()
            except UnpoolError as error:
                raise UnpoolError(f"node {node.name or ''!r}: {error}") from error
        return len(nodes)


def _checked(node: ir.Node, shapes: ShapeAnalysis) -> UnpoolNode:
    if node.op_type in native.table().keys() - operators().keys():
        raise UnpoolError(
            f"{node.op_type} has no TensorRT plugin: `unpool optimize` put it in for ONNX Runtime. "
            "Use the file from before that step"
        )
    view = UnpoolNode(node)
    dtype = shapes[view.x].dtype
    if dtype is not None and dtype not in TYPES.values():
        raise UnpoolError(
            f"{view.op_type}: TensorRT's plugins cannot take {dtype.numpy()}, only "
            + ", ".join(str(known.numpy()) for known in TYPES.values())
        )
    return view
