"""The table of cases on the CPU kernels of an aarch64 build, under qemu. See docs/building.md."""

import math
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from backends import onnx_type
from cases import CASES
from fused_cases import FUSED_CASES
from unpool import native

ROOT = Path(__file__).parents[2]
BUILD = os.environ.get("UNPOOL_TEST_AARCH64")
pytestmark = pytest.mark.skipif(not BUILD, reason="UNPOOL_TEST_AARCH64 names no cross build")


def _list(count, data):
    return struct.pack("i", count) + data


def _bytes(data):
    return _list(len(data), data)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    library = Path(BUILD).absolute() / "kernels/libunpool.so"
    program = tmp_path_factory.mktemp("aarch64") / "case_runner"
    source, include = ROOT / "tests/helpers/case_runner.cpp", ROOT / "kernels/include"
    flags = ["-O1", "-std=c++17", "-I", include, f"-Wl,-rpath,{library.parent}", "-o", program]
    subprocess.run(["aarch64-linux-gnu-g++", source, library, *flags], check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program]

    def ask(op, attributes, inputs):
        given = [
            native.Tensor() if x is None else native.Tensor.of(x.ctypes.data, onnx_type(x), x.shape)
            for x in inputs
        ]
        outputs = native.Node(op, attributes).infer(given)
        dtypes = [ir.DataType(y.dtype).numpy() for y in outputs]
        sizes = [math.prod(y.shape) * t.itemsize for y, t in zip(outputs, dtypes, strict=True)]
        request = [_bytes(f"{op}\0".encode()), _list(len(attributes), b"")]
        for name, value in attributes.items():
            numbers = np.array(value, np.float64)
            request += [_bytes(f"{name}\0".encode()), _list(numbers.size, numbers.tobytes())]
        request += [_list(len(ts), b"".join(map(bytes, ts))) for ts in (given, outputs)]
        request += [_bytes(b"" if x is None else x.tobytes()) for x in inputs]
        runner.stdin.write(b"".join([*request, *(_list(size, b"") for size in sizes)]))
        runner.stdin.flush()
        return [
            np.frombuffer(runner.stdout.read(size), dtype).reshape(y.shape)
            for y, dtype, size in zip(outputs, dtypes, sizes, strict=True)
        ]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runner:
        yield ask


@pytest.mark.parametrize(
    "op", [name for name, op in native.table().items() if op.kind is not native.OpKind.SESSION]
)
def test_the_table_of_cases(run, op):
    cases = [case for case in CASES + FUSED_CASES if case.op == op]
    assert cases
    for case in cases:
        case.check(run)
