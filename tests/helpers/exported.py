"""Exporting a function of tensors, and comparing the file with it."""

import numpy as np
import onnx
import onnx_ir as ir
import torch

import unpool
from unpool.graph.nodes import is_ours


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


def sample(shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def varying(*shapes):
    """The `dynamic_shapes` under which one input takes all these shapes."""
    axes = enumerate(zip(*shapes, strict=True))
    return ({axis: torch.export.Dim.DYNAMIC for axis, n in axes if len(set(n)) > 1},)


def check_file(path, model, inputs, tolerance=0.0):
    """The file is valid, our nodes are typed and shaped, and it computes what `model` does."""
    onnx.checker.check_model(path, full_check=True)
    graph = ir.load(path).graph
    for node in filter(is_ours, graph):
        assert all(value.dtype and value.shape is not None for value in node.outputs)
    session = unpool.session(path, ["CPUExecutionProvider"], optimize=False)
    for x in inputs:
        expected = model(x)
        expected = [expected] if isinstance(expected, torch.Tensor) else expected
        found = session.run(None, {graph.inputs[0].name: x.numpy()})
        for ours, theirs in zip(found, expected, strict=True):
            theirs = theirs.detach().numpy()
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    return graph


def check_export(folder, function, *shapes, tolerance=0.0, dtype=torch.float32, **keywords):
    """Export at the first shape, and check at all of them. Gives the graph and the report."""
    model, path = Function(function), folder / "model.onnx"
    inputs = [sample(shape, dtype) for shape in shapes]
    report = unpool.export(model, inputs[0], path, dynamic_shapes=varying(*shapes), **keywords)
    return check_file(path, model, inputs, tolerance), report


def op_types(graph):
    return [node.op_type for node in graph]


def only(graph, op_type):
    (node,) = (node for node in graph if node.op_type == op_type)
    return node
