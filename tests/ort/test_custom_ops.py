"""Our nodes as parts of an ONNX graph: shape inference, optional inputs, and stored files.

tests/stored/ holds what opset 1 means, so its files never change. Running this module adds the
files of an operator that has none.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import stored_fields
import unpool
from backends import PROVIDERS, open_session, run_session, single_node_model
from case import assert_same
from cases import small_case
from unpool import native

STORED = Path(__file__).parents[1] / "stored"
STORED_OPS = sorted(path.stem for path in STORED.glob("*.onnx"))
SIZED = [op.name for op in native.table().values() if op.inputs[-1].optional]


@pytest.mark.parametrize("size_input", [False, True])
@pytest.mark.parametrize("op", native.table())
@pytest.mark.parametrize("provider", PROVIDERS)
def test_shape_after_our_node_is_the_real_one(provider, op, size_input):
    case = small_case(op, size_input=size_input)
    graph = single_node_model(op, case.attributes, case.inputs).graph
    for value in graph.inputs:
        if len(value.shape) == 4:
            value.shape = ir.Shape(["batch", value.shape[1], None, None])
    for value in graph.outputs:
        value.shape = None
    shapes = [ir.node("Shape", [value]) for value in graph.outputs]
    graph.extend(shapes)
    graph.outputs[:] = [node.outputs[0] for node in shapes]
    for value in graph.outputs:
        value.dtype = ir.DataType.INT64
    actual = run_session(open_session(ir.Model(graph, ir_version=10), provider), case.inputs)
    assert [tuple(shape) for shape in actual] == [array.shape for array in case.expected]


@pytest.mark.parametrize("op", SIZED)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_optional_input_may_have_an_empty_name(provider, op):
    case = small_case(op)
    model = single_node_model(op, case.attributes, case.inputs)
    node = model.graph[0]
    node.resize_inputs(len(node.inputs) + 1)
    assert_same(op, run_session(open_session(model, provider), case.inputs), case.expected)


def test_every_operator_has_a_stored_graph_and_stored_plugin_fields():
    assert set(STORED_OPS) == set(stored_fields.OPS) >= native.table().keys()


@pytest.mark.parametrize("op", STORED_OPS)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_stored_graph_keeps_its_result(provider, op):
    session = unpool.session(STORED / f"{op}.onnx", [provider])
    with np.load(STORED / f"{op}.npz") as arrays:
        inputs = [arrays[port.name] for port in session.get_inputs()]
        expected = [arrays[port.name] for port in session.get_outputs()]
    assert_same(op, run_session(session, inputs), expected)


def _store(op):
    case = small_case(op, fill="special", size_input="Grad" in op)
    model = single_node_model(op, case.attributes, case.inputs)
    ir.save(model, STORED / f"{op}.onnx")
    names = [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
    arrays = dict(zip(names, case.inputs + case.expected, strict=True))
    np.savez_compressed(STORED / f"{op}.npz", **arrays)


if __name__ == "__main__":
    for name in native.table():
        if not (STORED / f"{name}.onnx").exists():
            _store(name)
