"""Making the CPU provider round to a half type after every node, as a GPU does.

It has hardly any bfloat16 kernels. It runs float16 nodes in float32 and leaves out the casts
between them, which hides a value that overflows.
"""

import onnx_ir as ir

from unpool.graph import dataflow
from unpool.graph.builder import Builder
from unpool.graph.nodes import is_ours
from unpool.io import model_files


def emulate(original: ir.Model, half: ir.DataType) -> ir.Model:
    """Return a copy whose standard nodes compute in float32, and round each result to `half`."""
    model = model_files.load(original)
    narrow = {value for value, dtype in dataflow.element_types(model).items() if dtype is half}
    for node in list(model.graph.all_nodes()):
        runs_as_it_is = is_ours(node) or node.op_type in ("Cast", "CastLike")
        if runs_as_it_is or dataflow.subgraphs(node) or narrow.isdisjoint(node.inputs):
            continue
        for i, x in enumerate(node.inputs):
            if x in narrow:
                node.replace_input_with(i, Builder(model, node).op("Cast", x, to=ir.DataType.FLOAT))
        for y in narrow.intersection(node.outputs):
            narrow.update(dataflow.insert_after(model, y, "Cast", to=half).outputs)
            y.type = ir.TensorType(ir.DataType.FLOAT)
    return model
