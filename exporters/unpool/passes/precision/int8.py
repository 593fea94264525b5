"""Quantizing a model with ONNX Runtime's quantizer, in the form that TensorRT also takes.

That form is QuantizeLinear and DequantizeLinear nodes (Q/DQ) with symmetric int8 scales, one per
tensor for activations and one per output channel for weights. Biases stay in float32. The ranges
are measured here, because the quantizer's own calibration cannot run our nodes.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass

from unpool.errors import UnpoolError, import_optional
from unpool.graph import dataflow
from unpool.graph.builder import import_domain
from unpool.graph.nodes import is_ours, is_standard
from unpool.io import model_files
from unpool.io.feeds import Feed
from unpool.passes.precision.opset import raise_opset
from unpool.passes.precision.ranges import Ranges, measure_ranges

_PER_CHANNEL_OPSET = 13
# These are quantized where they lie between two convolutions, so that the data stays in int8 there.
# After the last one they are not: a detector's head joins values of very different scales.
_IN_BETWEEN = (
    *("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Mul"),
    *("Resize", "Sigmoid", "Split"),
)


def quantize(model: ir.Model, feeds: list[Feed], for_engine: bool) -> list[str]:
    """Insert Q/DQ nodes with scales from `feeds`, and return a sentence on what was done."""
    if any(is_standard(node, "QuantizeLinear", "DequantizeLinear") for node in model.graph):
        raise UnpoolError("the model is quantized already; leave the precision out")
    raise_opset(model, _PER_CHANNEL_OPSET, "int8")
    # The quantizer knows weights only as initializers, and nodes only by their names.
    LiftConstantsToInitializersPass(size_limit=2)(model)
    NameFixPass()(model)
    ranges = dict(measure_ranges(model, feeds))
    nodes = _choose_nodes(model, ranges)
    if not (products := sum(node.op_type in dataflow.MATRIX_OPERATORS for node in nodes)):
        raise UnpoolError("the model has no float32 convolution or matrix product to quantize")
    _share_ranges(model.graph, ranges)
    model.graph = _run_quantizer(model, nodes, ranges, for_engine)
    import_domain(model)
    runs = f"{len(feeds)} calibration {'batch' if len(feeds) == 1 else 'batches'}"
    return [f"int8: quantized {len(nodes)} nodes, {products} of them with weights, from {runs}"]


def _choose_nodes(model: ir.Model, ranges: Ranges) -> list[ir.Node]:
    graph = model.graph
    data, sizes = dataflow.data_values(graph), dataflow.size_nodes(graph)

    def can_quantize(node: ir.Node) -> bool:
        values = [value for value in (*node.inputs, *node.outputs) if value in data]
        bounds = [bound for value in values for bound in ranges.get(value.name or "", [math.nan])]
        return node.outputs[0] in data and node not in sizes and all(map(math.isfinite, bounds))

    products = [n for n in graph if is_standard(n, *dataflow.MATRIX_OPERATORS) and can_quantize(n)]
    before_last = dataflow.upstream_nodes(node.inputs[0] for node in products)
    after_first: set[ir.Node | None] = set(products)
    for node in graph:
        if any(value.producer() in after_first for value in dataflow.values_read(node)):
            after_first.add(node)
    between = [node for node in graph if node in before_last and node in after_first]
    return products + [n for n in between if is_standard(n, *_IN_BETWEEN) and can_quantize(n)]


def _share_ranges(graph: ir.Graph, ranges: dict[str, tuple[float, float]]) -> None:
    """Give both sides of a ReLU or of our nodes one scale, so that they can run on int8 values."""
    for node in graph:
        x, y = (node.inputs[0], node.outputs[0]) if node.inputs else (None, None)
        if x is None or y is None or x.name not in ranges or y.name not in ranges:
            continue
        if is_ours(node) and not node.op_type.endswith("Grad"):
            ranges[y.name] = ranges[x.name]
        elif is_standard(node, "Relu") and dataflow.element_readers(x) == [node]:
            ranges[x.name] = ranges[y.name]


def _run_quantizer(
    model: ir.Model, nodes: list[ir.Node], ranges: Ranges, for_engine: bool
) -> ir.Graph:
    ort = import_optional("onnxruntime.quantization", "cpu")
    for value, dtype in dataflow.element_types(model).items():
        value.type = value.type or ir.TensorType(dtype)
    if (data := model_files.to_bytes(model)) is None:
        raise UnpoolError("ONNX Runtime's quantizer takes models of up to 2 GB")
    bounds = {name: tuple(np.array(n, np.float32) for n in both) for name, both in ranges.items()}
    quantizer = ort.qdq_quantizer.QDQQuantizer(
        onnx.load_from_string(data),
        per_channel=True,
        # With larger weights, ONNX Runtime's sums overflow on an x86 processor without VNNI.
        reduce_range=not for_engine,
        weight_qType=ort.QuantType.QInt8,
        activation_qType=ort.QuantType.QInt8,
        tensors_range=ort.calibrate.TensorsData(ort.CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=list({node.op_type for node in nodes}),
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "QDQOpTypePerChannelSupportToAxis": {"MatMul": 1},
        },
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return model_files.load(quantizer.model.model).graph
