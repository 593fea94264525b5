"""`convert` of stock files whose pads are computed from the input's size, or are very long."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional as F

import unpool
from exported import Function, check_file, sample


def to_a_multiple_of_8(x):
    height, width = (8 - x.shape[2] % 8) % 8, (8 - x.shape[3] % 8) % 8
    halves = width // 2, width - width // 2, height // 2, height - height // 2
    return F.pad(x, (1, width, 0, height), "reflect"), F.pad(x, halves, "replicate")


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])
def test_pads_from_the_size_become_pad_to_size(tmp_path, dynamo):
    model, stock, path = Function(to_a_multiple_of_8), tmp_path / "stock.onnx", tmp_path / "m.onnx"
    inputs = [sample((1, 2, *size)) for size in [(13, 19), (16, 9), (18, 24)]]
    options = {"input_names": ["x"], "dynamic_axes": {"x": {2: "height", 3: "width"}}}
    torch.onnx.export(model, (inputs[0],), stock, dynamo=dynamo, verbose=False, **options)
    report = unpool.convert(stock, path)
    assert [entry.op_type for entry in report.replaced] == ["PadToSize"] * 2, str(report)
    check_file(path, model, inputs)
    unpool.convert(path, path, target="portable")
    assert [node.op_type for node in check_file(path, model, inputs)].count("Pad") == 2


def test_a_reflection_longer_than_its_axis_follows_numpy(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 18]>
    g (float[3,3] x) => (float[3,10] y) <int64[4] p = {0,7,0,0}>
    { y = Pad<mode="reflect">(x, p) }"""
    unpool.convert(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    x = sample((3, 3)).numpy()
    (y,) = unpool.session(tmp_path / "m.onnx").run(None, {"x": x})
    assert y.tolist() == np.pad(x, ((0, 0), (7, 0)), "reflect").tolist()
