"""A fault as small as the noise of int8 is found, and a right model of any quantizer passes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from onnxruntime import quantization
from torch import nn

import unpool
from backends import CPU
from onnx_text import parse, traced
from unpool import models
from unpool.io import model_files
from unpool.passes.precision import apply_precision

FLOAT_FORM = "CPU without Q/DQ"


def verdicts(result):
    return {check.backend: bool(check) for check in result.checks}


def block(activation):
    """A mobile network's layers, with batch norms that an exporter folds into the weights."""
    torch.manual_seed(0)
    layers = []
    for convolution in nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 16, 1):
        norm = nn.BatchNorm2d(16)
        nn.init.uniform_(norm.weight, 2, 4)
        norm.running_var.uniform_(0.5, 2)
        layers += [convolution, norm, activation]
    return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(144, 12)).eval()


def quantized_by_onnx_runtime(model, x, folder, **options):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": x.numpy()}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(ir.to_proto(model), folder / "q.onnx", Reader(), **options)
    return folder / "q.onnx"


@pytest.mark.parametrize("by_file", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.SiLU()], ids=str)
def test_a_right_model_passes_although_its_activations_were_dropped(
    activation, per_channel, by_file, tmp_path
):
    module, x = block(activation), torch.randn(1, 3, 16, 16)
    model = quantized_by_onnx_runtime(traced(module, x), x, tmp_path, per_channel=per_channel)
    result = unpool.verify(traced(module, x) if by_file else module, model, x, providers=[CPU])
    assert verdicts(result) == {"CPU": True, FLOAT_FORM: True}, str(result)


@pytest.mark.parametrize("by_file", [False, True])
def test_a_fault_within_the_noise_is_found_and_its_node_named(by_file):
    def network(slope):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.LeakyReLU(slope), nn.Conv2d(8, 8, 3))

    x = torch.randn(1, 3, 16, 16)
    apply_precision(model := traced(network(0.12), x), "int8", x)
    reference = traced(network(0.1), x) if by_file else network(0.1)
    result = unpool.verify(reference, model, x, providers=[CPU])
    assert verdicts(result) == {"CPU": True, FLOAT_FORM: False}, str(result)
    assert not result and "LeakyRelu" in result.checks[1].node


@pytest.mark.parametrize("wrong", [False, True], ids=["right", "wrong"])
@pytest.mark.parametrize("name", ["ENet", "MelGAN"])
def test_swapped_weights_deep_in_a_network_are_found(name, wrong, tmp_path):
    torch.manual_seed(1)
    if name == "ENet":
        module, x = models.ENet(5, (2, 4)).eval(), torch.randn(1, 3, 32, 32)
        unpool.export(module, (x,), tmp_path / "m.onnx")
        model = model_files.load(tmp_path / "m.onnx")
    else:
        module, x = models.MelGANGenerator(32, (4, 2)).eval(), torch.randn(1, 80, 16)
        model = traced(module, x)
    if wrong:
        weight = [node for node in model.graph if node.op_type == "Conv"][-2].inputs[1]
        weight.const_value = ir.tensor(weight.const_value.numpy()[:, ::-1].copy(), name=weight.name)
    apply_precision(model, "int8", x)
    result = unpool.verify(module, model, x, providers=[CPU])
    assert verdicts(result)[FLOAT_FORM] != wrong and bool(result) != wrong, str(result)


class Product(nn.Module):
    def forward(self, x):
        return x @ x


def quantized_product(middle):
    return parse(f"""g (float[8, 8] x) => (float[8, 8] y)
      <float s = {{0.04}}, float t = {{0.0404}}, int8 z = {{0}}> {{
      q = QuantizeLinear(x, s, z) {middle} y = MatMul(d, d) }}""")


def test_a_pair_with_two_scales_is_a_fault():
    model = quantized_product("d = DequantizeLinear(q, t, z)")
    result = unpool.verify(Product(), model, providers=[CPU])
    assert verdicts(result) == {"CPU": True, FLOAT_FORM: False}, str(result)


def test_a_model_that_computes_on_integers_gets_a_note():
    model = quantized_product("r = Identity(q) d = DequantizeLinear(r, s, z)")
    result = unpool.verify(Product(), model, providers=[CPU])
    assert verdicts(result) == {"CPU": True}
    assert "the check without Q/DQ is left out" in str(result)


def test_a_quantized_constant_that_the_reference_computes_is_allowed_for(tmp_path):
    class Grid(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) + torch.tensor([32.0 * i for i in range(14)])

    torch.manual_seed(0)
    module, x = Grid(3, 8, 3), torch.randn(1, 3, 16, 16)
    LiftConstantsToInitializersPass(size_limit=2)(model := traced(module, x))
    model = quantized_by_onnx_runtime(model, x, tmp_path)
    result = unpool.verify(module, model, x, providers=[CPU])
    assert verdicts(result)[FLOAT_FORM] and result.checks[1].precision == "int8 weights"


def test_a_range_that_ends_at_zero_by_rounding_is_not_taken_for_a_relu(tmp_path):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU()), 150 * torch.randn(1, 3, 16, 16)
    model = quantized_by_onnx_runtime(traced(module, x), x, tmp_path)
    assert verdicts(unpool.verify(module, model, x, providers=[CPU]))[FLOAT_FORM]


def test_a_dropped_clip_is_no_mismatch(tmp_path):
    module, x = block(nn.Hardtanh(-0.7, 2.3)), torch.randn(1, 3, 16, 16)
    model = quantized_by_onnx_runtime(traced(module, x), x, tmp_path)
    assert "Clip" not in {node.op_type for node in onnx.load(model).graph.node}
    result = unpool.verify(module, model, x, providers=[CPU])
    assert result and "dropped Clip" in str(result), str(result)


def test_a_reference_that_simulates_int8_is_no_mismatch():
    class Trained(nn.Conv2d):
        def forward(self, x):
            return super().forward(torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127))

    module, x = Trained(3, 8, 3), np.random.default_rng(0).standard_normal((1, 3, 8, 8), "f")
    result = unpool.verify(module, traced(module, torch.tensor(x)), x, providers=[CPU])
    assert result and "simulate" in str(result), str(result)
