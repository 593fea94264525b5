"""Telling whether PyTorch produced a model, which decides what its nodes mean."""

import re

import onnx_ir as ir

# Tools that rework a model, and may sign it or wipe the signature.
_REWORKERS = re.compile(r"$|onnx|modelopt|olive|polygraphy", re.IGNORECASE)
_LEGACY_GRAPHS = ("torch_jit", "torch-jit-export")
# The graph's name is too common to tell alone: the two exporters name nodes like this too.
_GRAPH, _NODE = "main_graph", re.compile(r"/|node_")


def from_pytorch(model: ir.Model) -> bool:
    producer, graph = model.producer_name or "", model.graph
    if producer.lower().startswith("pytorch"):
        return True
    if not _REWORKERS.match(producer):
        return False
    return graph.name in _LEGACY_GRAPHS or any(
        (graph.name == _GRAPH and _NODE.match(node.name or ""))
        or any(key.startswith("pkg.torch.") for key in node.metadata_props)
        for node in graph
    )
