"""Letting the CPU provider optimise a model first, so that our nodes can join its blocked layout.

`passes/optimize/channel_blocks.py` describes the change to the graph.
"""

import logging
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from unpool.graph.builder import Builder, is_used, opset_of
from unpool.graph.nodes import is_ours, is_standard
from unpool.io import model_files, weights
from unpool.io.atomic import scratch_folder
from unpool.io.traversal import all_graphs
from unpool.ort.cuda_graph import captures_paused
from unpool.ort.options import config_entry
from unpool.ort.providers import CPU
from unpool.ort.session import register
from unpool.passes.optimize.channel_blocks import BLOCKED_DOMAIN, Marks, mark_outputs, use_blocks
from unpool.passes.optimize.edits import NORMS
from unpool.passes.report import families

# The model is opened twice. Past these sizes that costs more than a few reorders do.
_MOST_NODES = 3000
_MOST_WEIGHT_BYTES = 256 << 20
_FIRST_OPSET = 7
# Session options cannot be copied or listed. These entries hold back or alter an optimisation.
_COPIED_ENTRIES = (
    "optimization.disable_specified_optimizers",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_qdq_constant_folding",
    "session.disable_quant_qdq",
    "session.enable_quant_qdq_cleanup",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdqisint8allowed",
    "session.x64quantprecision",
)
_DATA_FILE = "session.optimized_model_external_initializers_file_name"

_logger = logging.getLogger(__name__)


def _quiet_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return options


def _open(model: str | bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    with captures_paused():
        return onnxruntime.InferenceSession(model, options, [CPU], enable_fallback=0)


@cache
def block_size() -> int:
    """Return the channels in one of the provider's blocks, or 1 if it has no blocked layout."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17, "{BLOCKED_DOMAIN}": 1]>
        probe (float[1, 4, 1, 1] x) => (float[1, c, 1, 1] y) {{
            y = {BLOCKED_DOMAIN}.ReorderInput(x)
        }}"""
    )
    try:
        session = _open(model.SerializeToString(), _quiet_options())
    except Exception:  # The operator exists only on processors that have the layout.
        return 1
    return session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1]


def families_to_convert(model: ir.Model) -> frozenset[str]:
    """Return the families of standard operators that are worth replacing on the CPU provider.

    Its own float32 2D pool is as fast as ours, unless ours gives indices or takes in a norm.
    """
    present = {node.op_type for node in model.graph}
    pools = [node for node in model.graph if is_standard(node, "MaxPool")]
    if (
        "Conv" in present
        and present.isdisjoint((*NORMS, "DequantizeLinear", "QLinearConv", "If", "Loop", "Scan"))
        and all(len(pool.attributes.get_ints("kernel_shape", ())) == 2 for pool in pools)
        and not any(is_used(indices) for pool in pools for indices in pool.outputs[1:])
        and not model.functions
        and block_size() > 1
    ):
        return families(None) - {"max_pool"}
    return families(None)


def mark(model: ir.Model, options: onnxruntime.SessionOptions) -> Marks | None:
    """Prepare a model that is optimised for the CPU, in place, if `finish` can make it faster.

    Returns:
        What to give to `finish`, which must then be called. None if the model is unchanged.
    """
    graph = model.graph
    if (
        int(options.graph_optimization_level)
        <= int(onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
        or len(graph) > _MOST_NODES
        or opset_of(model, graph) < _FIRST_OPSET
        or not any(map(is_ours, graph))
        or not any(is_standard(node, "Conv") for node in graph)
        or sum(tensor.nbytes for tensor, _ in weights.slots(model)) > _MOST_WEIGHT_BYTES
        or block_size() == 1
    ):
        return None
    marks = mark_outputs(model, block_size())
    return marks if marks.channels else None


def finish(
    marked: str | bytes, marks: Marks, options: onnxruntime.SessionOptions, files: ExitStack
) -> ir.Model:
    """Return a marked model with our nodes in the blocked layout, or else just without the marks.

    Args:
        marked: The path or the bytes of the model that `mark` changed.
        marks: What `mark` returned.
        options: The options of the session that will run the result.
        files: The result's weights may be in a temporary file, until this is closed.
    """
    saving = register(_quiet_options())
    saving.graph_optimization_level = options.graph_optimization_level
    for key in _COPIED_ENTRIES:
        if value := config_entry(options, key):
            saving.add_session_config_entry(key, value)
    saving.add_session_config_entry("session.disable_prepacking", "1")
    if isinstance(marked, str):
        saving.add_session_config_entry(_DATA_FILE, "weights.data")
    try:
        path = Path(files.enter_context(scratch_folder()), "model.onnx")
        saving.optimized_model_filepath = str(path)
        _open(marked, saving)
        model = model_files.load(path)
        _rename_in_subgraphs(model)
        use_blocks(model, marks)
    except Exception as error:  # It may need the caller's own operators, or there is no disk space.
        _logger.info("unpool's nodes do not run in the blocked layout: %s", error)
        use_blocks(model := model_files.load(marked), marks)
    return model


def _rename_in_subgraphs(model: ir.Model) -> None:
    """The provider gives the same new names in a graph and its subgraphs, which it then refuses."""
    build = Builder(model, model.graph[0])
    for graph in all_graphs(model):
        if graph is not model.graph:
            for value in [*graph.initializers.values(), *(v for n in graph for v in n.outputs)]:
                value.name = value.name and build.name("inner")
