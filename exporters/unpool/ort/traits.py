"""What a model's operators tell about the way to run it on a GPU."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from unpool import native
from unpool.graph.dataflow import fed_inputs
from unpool.graph.nodes import is_ours
from unpool.io.traversal import all_nodes
from unpool.native import Role

# Standard operators whose work on the GPU depends only on the shapes of the model's inputs. Left
# out are control flow, random numbers, outputs whose size depends on values, and whatever else
# has not been checked. A model with any other operator runs without CUDA graphs.
_REPLAYABLE = frozenset(
    """
    Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Clip Concat Constant
    ConstantOfShape Conv ConvTranspose Cos DepthToSpace DequantizeLinear Div Elu Equal Erf Exp
    Expand Flatten Floor Gather GatherElements Gelu Gemm GlobalAveragePool GlobalMaxPool Greater
    GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Identity
    InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LRN MatMul
    Max MaxPool Min Mish Mod Mul Neg Not Or Pad Pow PRelu QuantizeLinear Range Reciprocal ReduceL1
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round Selu
    Shape Sigmoid Sign Sin Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub
    Sum Swish Tanh Tile Transpose Unsqueeze Upsample Where Xor
    """.split()  # noqa: SIM905
)
# The first input from which on these operators read their inputs on the CPU.
_FIRST_HOST_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze"), 1),
    **dict.fromkeys(("Tile", "Unsqueeze", "Upsample"), 1),
    **dict.fromkeys((name for name in _REPLAYABLE if name.startswith("Reduce")), 1),
}


class Traits(NamedTuple):
    """The defaults are those of a model about which nothing is known."""

    # Whether a CUDA graph of one run gives the right result for other inputs of the same shapes.
    replayable: bool = False
    # Whether the provider may move a buffer that graphs refer to when it meets a new shape. Gemm,
    # which it also makes from MatMul, adds its bias with a vector of ones that grows on demand.
    moves_buffers: bool = True
    # Whether one of our nodes can meet an index that is out of range.
    may_fault: bool = True


def _index_readers(model: ir.Model) -> Iterator[bool]:
    """For each of our nodes that reads indices, yield whether those are compact codes."""
    roles = {name: {port.role for port in op.inputs} for name, op in native.table().items()}
    readers = {name for name in roles if roles[name] & {Role.CODES, Role.INDICES}}
    for node in all_nodes(model):
        if node.op_type in readers and is_ours(node):
            compact = node.attributes.get("compact")
            yield Role.CODES in roles[node.op_type] or bool(compact and compact.value)


def reads_codes(model: ir.Model) -> bool:
    """Return whether any node reads compact indices."""
    return any(_index_readers(model))


def traits_of(model: ir.Model, codes_are_proven: bool) -> Traits:
    """Return the traits of a model.

    Args:
        model: The model as ONNX Runtime will get it.
        codes_are_proven: Whether its compact indices all come from our own rewrite, which makes
            them only where they cannot be out of range.
    """
    return Traits(
        replayable=_is_replayable(model),
        moves_buffers=any(node.op_type in ("Gemm", "MatMul") for node in model.graph),
        may_fault=not all(is_code and codes_are_proven for is_code in _index_readers(model)),
    )


def _is_replayable(model: ir.Model) -> bool:
    graph = model.graph
    # The values that can change while the shapes of the inputs stay the same.
    varying = set(fed_inputs(graph))
    for node in graph:
        if not is_ours(node):
            if node.domain != "" or node.op_type not in _REPLAYABLE:
                return False
            host_inputs = node.inputs[_FIRST_HOST_INPUT.get(node.op_type, len(node.inputs)) :]
            if not varying.isdisjoint(host_inputs):
                return False
        inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(inputs):
            varying.update(node.outputs)
    # ONNX Runtime copies any other output outside the stream, where a capture does not see it.
    computed = {value for value in varying if value.producer() is not None}
    return computed.issuperset(graph.outputs)
