"""`plugins="needed"`: TensorRT builds the standard nodes, and ONNX Runtime checks their results."""

import numpy as np
import onnx_ir as ir
import pytest

import backends
import unpool
from backend_portable import plain_session
from builtin_cases import KEPT, REPLACED, REPLACED_IF_STATIC
from case import Case, assert_same
from cases import CASES
from unpool import trt
from unpool.graph.nodes import is_ours
from unpool.trt.builtin_layers import _FORMS
from unpool.trt.preparation import prepare


def prepared(case, dynamic=False):
    model = backends.single_node_model(case.op, case.attributes, case.inputs, dynamic)
    prepare(model, prefer_builtin=True)
    return model


def uses_a_plugin(model):
    return any(map(is_ours, model.graph))


def check_result(model, case):
    session = plain_session(ir.to_proto(model).SerializeToString())
    assert_same(case.op, backends.run_session(session, case.inputs), case.expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", [*REPLACED, *REPLACED_IF_STATIC, *KEPT], ids=lambda case: case.id)
def test_which_nodes_are_replaced(case, dynamic):
    model = prepared(case, dynamic)
    replaced = case in REPLACED or (case in REPLACED_IF_STATIC and not dynamic)
    assert uses_a_plugin(model) != replaced
    if replaced:
        check_result(model, case)


def test_whatever_is_replaced_in_the_table_of_cases_keeps_its_result():
    checked = 0
    for row in CASES:
        if row.op in _FORMS and row.is_nchw and 0 < np.prod(row.shape) < 50_000:
            # With ordinary numbers: for NaN or a tie of zeros a standard pool may give other bits.
            settings = {
                k: v for k, v in row.settings.items() if k not in ("return_indices", "compact")
            }
            case = Case(row.op, row.shape, settings)
            if not uses_a_plugin(model := prepared(case)):
                check_result(model, case)
                checked += 1
    assert checked >= 10


def test_indices_that_nothing_reads_need_no_plugin():
    case = KEPT[0]
    model = backends.single_node_model(case.op, case.attributes, case.inputs)
    model.graph.outputs.pop()
    prepare(model, prefer_builtin=True)
    assert [node.op_type for node in model.graph] == ["MaxPool"]


@pytest.mark.parametrize("case", [*REPLACED, *REPLACED_IF_STATIC], ids=lambda case: case.id)
def test_tensorrt_builds_them_without_a_plugin(case, tmp_path):
    if reason := trt.status().cannot_build:
        pytest.skip(reason)
    dynamic = case in REPLACED
    model = backends.single_node_model(case.op, case.attributes, case.inputs, dynamic)
    result = unpool.build_engine(model, tmp_path / "e", {"x": case.shape}, plugins="needed")
    assert not result.needs_library
    assert b"ai.unpool" not in result.path.read_bytes()
