"""Times single operators through ONNX Runtime, beside their peers and the memory floor."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from unpool import native, ops
from unpool.bench.timing import Call, bound, kernel_times, onnx_type
from unpool.bench.workloads import Workload
from unpool.graph.nodes import make_node
from unpool.ort import session as runtime


@dataclass(frozen=True)
class Measurement:
    name: str
    shape: str
    dtype: str
    layout: str
    bytes: int  # of all inputs and outputs
    times: dict[str, float]  # in microseconds, by contestant


def _producers(value: ir.Value | None) -> Iterator[ir.Node]:
    """The nodes that lead to a value, each after those that it reads."""
    if value is not None and (node := value.producer()):
        for operand in node.inputs:
            yield from _producers(operand)
        yield node


def graph_call(
    build: Callable[..., Sequence[ir.Value]], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Call:
    """A run in ONNX Runtime of the nodes that `build(tape, *input values)` makes."""
    tape = ir.tape.Tape()
    values = [ir.val(f"x{i}", onnx_type(t), ir.Shape(t.shape)) for i, t in enumerate(inputs)]
    results = build(tape, *values)
    for result, tensor in zip(results, outputs, strict=True):
        result.dtype = onnx_type(tensor)
    nodes = tape.nodes or list(dict.fromkeys(_producers(results[0])))
    opsets = {"": 18, native.DOMAIN: native.OPSET}
    graph = ir.Graph(values, results, nodes=nodes, opset_imports=opsets, name="bench")
    model = ir.to_proto(ir.Model(graph, ir_version=9)).SerializeToString()
    provider = runtime.PROVIDERS[inputs[0].device.type]
    return bound(runtime.session(model, [provider], optimize=False), inputs, outputs)


def pytorch_calls(
    function: Callable[..., Any], inputs: Sequence[Tensor], peers: Collection[str]
) -> dict[str, Call]:
    calls: dict[str, Call] = {}
    if "pytorch" in peers:
        calls["pytorch"] = lambda: function(*inputs)
    if "torch.compile" in peers:
        torch.compiler.reset()
        compiled = torch.compile(function, dynamic=False)
        calls["torch.compile"] = lambda: compiled(*inputs)
    return calls


def measure(
    workload: Workload, dtype: str, layout: str, device: str, peers: Collection[str]
) -> Measurement:
    """ONNX Runtime's own kernels are timed channels-first, the layout that they all have."""
    torch.manual_seed(0)
    x = torch.randn(workload.shape, dtype=getattr(torch, dtype), device=device)
    planar = inputs = logical = workload.inputs(x)
    last = layout == "channels_last"
    if last:
        inputs = [t.movedim(1, -1).contiguous() for t in planar]
        logical = [t.movedim(-1, 1) for t in inputs]
    attributes = {"spatial_rank": x.ndim - 2, "inner_axes": int(last), **workload.attributes}
    outputs = ops.run(workload.op, attributes, *inputs)

    calls = pytorch_calls(workload.pytorch, logical, peers)
    calls["unpool"] = graph_call(
        lambda _, *values: make_node(workload.op, values, attributes).outputs, inputs, outputs
    )
    if workload.stock and "onnxruntime" in peers:
        stock = [t.view((t.movedim(-1, 1) if last else t).shape) for t in outputs]
        if workload.op == "IndexedUnpool":
            stock = [stock[0].flatten(2)]
        calls["onnxruntime"] = graph_call(workload.stock, planar, stock)
    shape = "x".join(map(str, workload.shape))
    moved = sum(t.nbytes for t in (*inputs, *outputs))
    return Measurement(workload.name, shape, dtype, layout, moved, kernel_times(calls, device))
