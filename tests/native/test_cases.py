"""The table of cases on every back end, bit for bit."""

from functools import partial

import pytest

import backend_plugins
import backend_portable
import backends
from backends import CUDA, run_native, run_onnxruntime, run_ops
from cases import CASES
from fused_cases import FUSED_CASES
from unpool import native

ALL_CASES = [*CASES, *FUSED_CASES]


def _kind(case):
    return native.table()[case.op].kind


def _is_unfused(case):
    return _kind(case).has_plugin


def _is_exported(case):
    if case.op == "PadToSize" and case.size_input and backend_portable.needs_static_sizes(case):
        return False
    return _kind(case) is native.OpKind.PLAIN and not case.attributes.keys() & {
        "compact",
        "partial_window",
    }


def _has_plugin_type(case):
    return _is_unfused(case) and case.dtype in backend_plugins.PLUGIN_TYPES


def _backend(name, run, takes=lambda case: True, gpu=False):
    marks = [pytest.mark.gpu] if gpu else []
    return [pytest.param(run, c, id=f"{name}-{c.id}", marks=marks) for c in ALL_CASES if takes(c)]


def _native(device):
    run, gpu = partial(run_native, device=device), device == "cuda"
    return [
        *_backend(f"native_{device}", run, gpu=gpu),
        *_backend(f"native_{device}_misaligned", partial(run, misaligned=True), gpu=gpu),
        *_backend(
            f"native_{device}_hwc", partial(run, channels_last=True), lambda c: c.is_nchw, gpu
        ),
    ]


@pytest.mark.parametrize(
    ("run", "case"),
    [
        *_native("cpu"),
        *_native("cuda"),
        *_backend("ops_numpy", run_ops),
        *_backend("ops_cuda", partial(run_ops, device="cuda"), gpu=True),
        *_backend("ort_cpu", run_onnxruntime),
        *_backend("ort_cuda", partial(run_onnxruntime, provider=CUDA, dynamic=True), gpu=True),
        *_backend("portable", backend_portable.run, _is_exported),
        *_backend("plugin_cpp", backend_plugins.run_cpp, _has_plugin_type, gpu=True),
        *_backend("plugin_python", backend_plugins.run_python, _has_plugin_type, gpu=True),
    ],
)
def test_case(run, case):
    try:
        case.check(run)
    except backends.Unsupported as reason:
        pytest.skip(str(reason))


def test_the_table_covers_every_operator_and_type():
    covered = {(case.op, backends.onnx_type(case)) for case in ALL_CASES}
    # The operators that only a session makes are in test_convolution.py and test_write_channels.py.
    ops = [op for op in native.table().values() if op.kind is not native.OpKind.SESSION]
    assert covered == {(op.name, dtype) for op in ops for dtype in op.dtypes}
