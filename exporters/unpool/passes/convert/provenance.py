"""Telling which framework a model came from, which decides what its nodes are meant to compute."""

import re

import onnx_ir as ir

PYTORCH, TENSORFLOW = "PyTorch", "TensorFlow"
# Tools that rework a model, and may sign it or wipe the signature.
_REWORKERS = re.compile(r"$|onnx|modelopt|olive|polygraphy", re.IGNORECASE)
_LEGACY_GRAPHS = ("torch_jit", "torch-jit-export")
# The graph's name is too common to tell alone: the two exporters name nodes like this too.
_GRAPH, _NODE = "main_graph", re.compile(r"/|node_")


def framework_of(model: ir.Model) -> str | None:
    """Return `PYTORCH`, `TENSORFLOW`, or None if the model shows signs of neither."""
    producer, graph = model.producer_name or "", model.graph
    if producer.lower().startswith("pytorch"):
        return PYTORCH
    if producer != "tf2onnx" and not _REWORKERS.match(producer):
        return None
    if "tf2onnx" in (producer, graph.name):
        return TENSORFLOW
    is_pytorch = graph.name in _LEGACY_GRAPHS or any(
        (graph.name == _GRAPH and _NODE.match(node.name or ""))
        or any(key.startswith("pkg.torch.") for key in node.metadata_props)
        for node in graph
    )
    return PYTORCH if is_pytorch else None
