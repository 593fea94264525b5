"""`session` and `register`."""

import threading

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import unpool
from backends import CPU, CUDA, PROVIDERS, single_node_model
from unpool.ort.session import PROVIDERS as PROVIDER_OF
from unpool.ort.session import best_device, cuda_unavailable_reason

X = np.array([[[1, 2]]], np.float32)
GOOD, BAD = ({"x": X, "indices": np.array([[[0, last]]])} for last in (3, 4))
MODEL = ir.to_proto(
    single_node_model(
        "IndexedUnpool", {"spatial_rank": 1, "kernel_shape": [2]}, list(GOOD.values())
    )
).SerializeToString()
RESULT = [[[1, 0, 0, 2]]]


def test_a_session_is_onnx_runtimes_on_the_best_provider():
    session = unpool.session(MODEL)
    assert isinstance(session, onnxruntime.InferenceSession)
    assert session.get_providers()[0] == PROVIDER_OF[best_device()]
    assert session.run(None, GOOD)[0].tolist() == RESULT


def test_a_converted_file_keeps_its_description():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18], doc_string: "two classes">
        pad (float[1, 1, 3] x) => (float[1, 1, 5] y) <int64[6] pads = {0, 0, 1, 0, 0, 1}> {
            y = Pad<mode="reflect">(x, pads)
        }""")
    assert unpool.session(model).get_modelmeta().description == "two classes"


def test_options_can_be_registered_twice_and_reused():
    options = unpool.register(unpool.register(onnxruntime.SessionOptions()))
    for session in (
        onnxruntime.InferenceSession(MODEL, options, [CPU]),
        unpool.session(MODEL, [CPU], options),
    ):
        assert session.run(None, GOOD)[0].tolist() == RESULT


def test_a_missing_provider_is_an_error_unless_a_fallback_is_named():
    with pytest.raises(unpool.UnpoolError, match="not NoSuchProvider"):
        unpool.session(MODEL, ["NoSuchProvider"])
    assert unpool.session(MODEL, [CUDA, CPU]).run(None, GOOD)[0].tolist() == RESULT
    if reason := cuda_unavailable_reason():
        with pytest.raises(unpool.UnpoolError) as error:
            unpool.session(MODEL, [CUDA])
        assert str(error.value) == reason


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_a_bad_index_fails_its_own_run(provider, mode):
    options = onnxruntime.SessionOptions()
    options.execution_mode = getattr(onnxruntime.ExecutionMode, mode)
    session = unpool.session(MODEL, [provider], options)
    with pytest.raises(unpool.UnpoolError, match=r"IndexedUnpool.*out of range"):
        session.run(None, BAD)
    assert session.run(None, GOOD)[0].tolist() == RESULT


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_bad_index_reaches_an_asynchronous_callback(provider):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session, messages, done = unpool.session(MODEL, [provider], options), [], threading.Event()

    def callback(results, data, message):
        messages.append(message)
        done.set()

    session.run_async(["y"], BAD, callback, None)
    assert done.wait(60)
    assert "out of range" in messages[0]


def test_a_model_that_cannot_be_rewritten_still_runs():
    model = onnx.load_from_string(MODEL)
    values, indices = (
        onnx.numpy_helper.from_array(np.array(v), n) for v, n in (([3], "indices"), ([1], ""))
    )
    model.graph.sparse_initializer.append(
        onnx.helper.make_sparse_tensor(values, indices, [1, 1, 2])
    )
    del model.graph.input[1]
    assert (
        unpool.session(model.SerializeToString(), [CPU]).run(None, {"x": X})[0].tolist() == RESULT
    )
