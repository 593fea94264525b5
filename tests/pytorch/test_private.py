"""The private parts of PyTorch that we use still do what we rely on."""

import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import DimConstraints
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from exported import Function, sample
from unpool.pytorch import private

aten = torch.ops.aten


def test_no_other_module_of_the_folder_uses_a_private_name_of_pytorch():
    for path in Path(private.__file__).parent.glob("*.py"):
        if path.name != "private.py":
            assert not re.findall(r"\b(?:torch|onnxscript)(?:\.\w+)*\._[^_]\w*", path.read_text())


def test_allocation():
    x = private.empty_on_cpu((2, 3), (1, 2), torch.float16)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.float16)


@pytest.mark.gpu
def test_the_current_gpu_and_stream():
    assert private.empty_on_current_gpu((2,), (1,), torch.int64).is_cuda
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream(private.current_gpu()) == stream.cuda_stream


def test_each_kind_of_observer_is_noticed():
    seen = []

    def look(x):
        seen.append(private.is_observed())
        return x.sum()

    x = sample((2,))
    look(x)
    torch.func.grad(look)(x)
    torch.jit._get_trace_graph(look, x)  # as the TorchScript exporter does
    for context in FlopCounterMode(display=False), forward_ad.dual_level():
        with context:
            look(x)
    assert seen == [False, True, True, True, True]


def test_a_dry_run_follows_autocast():
    x = sample((2, 2))
    assert not private.any_autocast()
    with torch.autocast("cpu"):
        assert private.any_autocast()
        assert private.dry_run(torch.mm, (x, x), {}).dtype == torch.bfloat16


def test_a_layers_function_can_be_replaced():
    layer = torch.nn.ReflectionPad1d(1)
    forward = private.with_functionals(type(layer).forward, {F.pad: lambda *arguments: arguments})
    assert forward(layer, "x") == ("x", (1, 1), "reflect")


def test_a_function_mode_can_be_set_aside():
    with torch.device("meta"):
        mode = private.pop_function_mode()
        assert torch.empty(1).is_cpu and private.innermost_function_mode() is None
        private.push_function_mode(mode)
        assert torch.empty(1).is_meta


def test_bare_apply_records_the_function():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.bare_apply(Double)(x), x)[0] == 2


def test_what_a_trace_knows_of_a_size():
    def function(x):
        assert private.is_exporting()
        return F.avg_pool2d(x, (x.shape[2] // 2, x.shape[3]))

    program = torch.export.export(
        Function(function),
        (sample((1, 1, 10, 7)),),
        dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},),
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    assert not private.is_exporting()
    *_, height, width = next(iter(program.graph.nodes)).meta["val"].shape
    assert (private.example_value(height), private.only_value(height)) == (10, None)
    assert private.assumed_constants(height) - {0} == {5}
    assert width == 7 if isinstance(width, int) else private.only_value(width) == 7


def test_the_exporters_own_translations_are_found():
    assert private.stock_translation(aten.avg_pool2d.default)
    assert private.stock_translation(aten.reflection_pad2d_backward.default) is None
    assert private.argument_names(aten.avg_pool2d.default)[:2] == ["self", "kernel_size"]


def test_the_constraint_solver_is_put_back():
    solve = DimConstraints.solve
    with private.unsolved_constraints_allowed():
        assert DimConstraints.solve is not solve
    assert DimConstraints.solve is solve
