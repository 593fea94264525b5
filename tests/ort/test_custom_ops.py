"""Our nodes as parts of an ONNX graph: shape inference, optional inputs, and stored files.

tests/stored/ holds what opset 1 means, so its files never change. Running this module adds the
files of an operator that has none.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import fused_cases
import stored_fields
import unpool
from backends import PROVIDERS, open_session, run_native, run_session, single_node_model
from case import assert_same
from cases import UNFUSED_OPS, small_case
from unpool import native

STORED = Path(__file__).parents[1] / "stored"
STORED_OPS = sorted(path.stem for path in STORED.glob("*.onnx"))
STORABLE = {name for name, op in native.table().items() if op.kind is not native.OpKind.SESSION}
SIZED = [op for op in UNFUSED_OPS if native.table()[op].inputs[-1].optional]


@pytest.mark.parametrize("size_input", [False, True])
@pytest.mark.parametrize("op", UNFUSED_OPS)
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
    assert set(STORED_OPS) == STORABLE
    assert set(stored_fields.OPS) == set(UNFUSED_OPS)


@pytest.mark.parametrize("op", STORED_OPS)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_stored_graph_keeps_its_result(provider, op):
    session = unpool.session(STORED / f"{op}.onnx", [provider])
    with np.load(STORED / f"{op}.npz") as arrays:
        inputs = [arrays[port.name] for port in session.get_inputs()]
        expected = [arrays[port.name] for port in session.get_outputs()]
    if op not in fused_cases.OPS:
        return assert_same(op, run_session(session, inputs), expected)
    for actual, stored in zip(run_session(session, inputs), expected, strict=True):
        np.testing.assert_allclose(actual, stored, rtol=2e-3, atol=1e-5, strict=True)


def _store(op):
    if op in fused_cases.OPS:  # of some small cases, the one with the most inputs and attributes
        choices = (fused_cases.random_case(op, seed, (2, 3, 4, 5)) for seed in range(50))
        case = max(choices, key=lambda case: len(case.shapes) + len(case.attributes))
        case.check_outputs(expected := run_native(op, case.attributes, case.inputs))
    else:
        case = small_case(op, fill="normal" if "Avg" in op else "special", size_input="Grad" in op)
        expected = case.expected
    model = single_node_model(op, case.attributes, case.inputs)
    ir.save(model, STORED / f"{op}.onnx")
    names = [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
    given = [array for array in case.inputs if array is not None]
    arrays = dict(zip(names, given + expected, strict=True))
    np.savez_compressed(STORED / f"{op}.npz", **arrays)


if __name__ == "__main__":
    for name in STORABLE:
        if not (STORED / f"{name}.onnx").exists():
            _store(name)
