"""`unpool.accelerate`: the same model and gradients, on our kernels."""

import copy
import io
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import unpool
from exported import Function, check_file, sample
from unpool.native import direct

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FORWARD = Counter(
    ReflectionPad=2, IndexedMaxPool=1, IndexedUnpool=1, NearestUpsample=1, AdaptiveMaxPool=1
)


class Model(nn.Module):
    """Layers and functional calls. The pool's windows overlap, so its indices repeat."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")
        self.pool = nn.MaxPool2d(3, 2, 1, return_indices=True)
        self.last = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 2, 1))

    def forward(self, image):
        x = self.first(image)
        y, indices = self.pool(x)
        y = F.max_unpool2d(y, indices, 3, 2, 1, output_size=x.size())
        y = F.pad(F.pad(y, (1, 0)), (1, 2, 0, 1), mode="reflect")
        return F.adaptive_max_pool2d(self.last(y), (3, 5))


@pytest.fixture
def kernels(monkeypatch):
    """Counts the kernels that run, by operator."""
    counts, run = Counter(), direct.Plan.run

    def counted(plan, *words):
        counts[plan.node.op.name] += 1
        run(plan, *words)

    monkeypatch.setattr(direct.Plan, "run", counted)
    return counts


def gradients(model, x, penalty=False):
    x = x.detach().requires_grad_()
    y = model(x)
    loss = y.float().square().sum()
    if penalty:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return y, torch.autograd.grad(loss, [x, *model.parameters()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_results_and_gradients_are_pytorchs(kernels, memory_format, penalty, device):
    model = Model().to(device, torch.float64, memory_format=memory_format)
    x = sample((2, 3, 9, 8), torch.float64).to(device, memory_format=memory_format)
    expected = gradients(model, x, penalty)
    assert unpool.accelerate(unpool.accelerate(model)) is model
    for _ in range(2):  # the second time takes the cached path
        kernels.clear()
        torch.testing.assert_close(gradients(model, x, penalty), expected)
        assert kernels >= FORWARD and kernels["IndexedMaxPoolGrad"]


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), "IndexedMaxPool"),
        (nn.AdaptiveMaxPool2d((3, None)), "AdaptiveMaxPool"),
        (nn.AdaptiveAvgPool2d(3), "AdaptiveAvgPool"),
        (nn.UpsamplingNearest2d(scale_factor=2), "NearestUpsample"),
        (nn.ReflectionPad2d((1, 2, 0, 1)), "ReflectionPad"),
        (nn.ReplicationPad2d(1), "BorderPad"),
        (nn.CircularPad2d(1), "BorderPad"),
        (nn.ZeroPad2d(1), None),
        (nn.AvgPool2d(2), None),
        (nn.LPPool2d(2, 2), None),
        (nn.InstanceNorm2d(2), None),
    ],
    ids=str,
)
def test_pytorchs_layers_alone_and_inside_a_model(kernels, layer, op):
    x = sample((1, 2, 7, 8))
    expected = gradients(layer, x)
    for model in copy.deepcopy(layer), Function(copy.deepcopy(layer)):
        kernels.clear()
        torch.testing.assert_close(gradients(unpool.accelerate(model), x), expected)
        assert kernels == ({op: 1, op + "Grad": 1} if op else {})


def test_a_hook_and_the_calls_after_a_failed_layer_are_covered(kernels):
    norm = nn.BatchNorm2d(2)
    norm.register_forward_hook(lambda module, inputs, y: F.max_pool2d(y, 2))

    def forward(x):
        with pytest.raises(ValueError, match="4D"):
            norm(x[0])
        return F.adaptive_avg_pool2d(norm(x), 3)

    model = Function(forward)
    model.norm = norm
    unpool.accelerate(model)(sample((1, 2, 8, 8)))
    assert kernels == {"IndexedMaxPool": 1, "AdaptiveAvgPool": 1}


def test_unpool_layers_and_gradients_in_another_memory_format(kernels):
    x = sample((2, 3, 6, 6)).requires_grad_()
    layers = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2), nn.ReflectionPad2d(1)

    def gradient(pool, unpool_layer, pad, dy):
        return torch.autograd.grad(pad(unpool_layer(*pool(x))), x, dy)

    ours = [unpool.accelerate(copy.deepcopy(layer)) for layer in layers]
    dy = sample((2, 3, 8, 8))
    for each in dy, dy.to(memory_format=torch.channels_last), dy[:1].expand_as(dy), dy:
        torch.testing.assert_close(gradient(*ours, each), gradient(*layers, each))
    assert kernels["IndexedUnpool"] == kernels["ReflectionPadGrad"] == 4


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_gives_pytorchs_types(kernels, device):
    def function(x):
        return [F.interpolate(x, scale_factor=2), F.max_pool2d(x, 2), F.pad(x, [1] * 4, "reflect")]

    x = sample((1, 2, 4, 4), torch.bfloat16).to(device)
    for enabled in False, True, True:
        with torch.autocast(device, torch.bfloat16, enabled):
            torch.testing.assert_close(unpool.accelerate(function)(x), function(x))
    assert kernels.total() == 9


def test_copies_and_pickles_stay_accelerated_and_independent(kernels):
    model, x = unpool.accelerate(Model()), sample((1, 3, 6, 6))
    assert list(model.state_dict()) == list(Model().state_dict()) and type(model) is Model
    expected, buffer = model(x), io.BytesIO()
    torch.save(model.last, buffer)
    copied, loaded = (
        copy.deepcopy(model),
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
    )
    nn.init.zeros_(model.first.weight)
    copied.last = loaded
    kernels.clear()
    assert torch.equal(copied(x), expected) and kernels == FORWARD
    kernels.clear()
    loaded(sample((1, 4, 2, 2)))
    assert kernels == {"NearestUpsample": 1}


def test_calls_that_the_kernels_do_not_take_stay_with_pytorch(kernels):
    def function(x):
        return [
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, size=[torch.tensor(5), torch.tensor(3)]),
            F.pad(x.cfloat(), (1, 1, 1, 1), "reflect"),
            F.max_pool2d(x.to("meta"), 2).shape,
        ]

    x = sample((1, 2, 4, 4))
    torch.testing.assert_close(unpool.accelerate(function)(x), function(x))
    assert not kernels


def test_tensors_given_by_keyword(kernels):
    def function(x):
        y, indices = torch.max_pool1d(x, 2), torch.arange(2).expand(1, 2, 2)
        return F.max_unpool1d(input=y, indices=indices, kernel_size=2)

    x = sample((1, 2, 4))
    assert torch.equal(unpool.accelerate(function)(x), function(x)) and kernels.total() == 2


def test_an_error_is_pytorchs_own_and_leaves_no_mode_behind(kernels):
    model = unpool.accelerate(Function(lambda x: F.max_pool1d(x, 9)))
    with pytest.raises(RuntimeError, match="output size"):
        model(sample((1, 2, 4)))
    F.max_pool1d(sample((1, 2, 4)), 2)
    assert not kernels
    with pytest.raises(unpool.UnpoolError, match="not int"):
        unpool.accelerate(3)


def test_activation_checkpointing():
    model, x = Model(), sample((1, 3, 6, 6))
    expected = gradients(model, x)
    outer = Function(model)
    outer.forward = lambda x: checkpoint(model, x, use_reentrant=False)
    torch.testing.assert_close(gradients(unpool.accelerate(outer), x), expected)
    torch.testing.assert_close(unpool.accelerate(gradients)(outer, x), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_as_one_graph(kernels, device):
    model, x = Model().to(device), sample((2, 3, 9, 8)).to(device)
    expected = gradients(model, x)
    compiled = torch.compile(unpool.accelerate(model), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(compiled, x), expected)
    assert kernels >= FORWARD - Counter(ReflectionPad=2)  # the compiler keeps pads to itself


def test_a_compiled_part_and_a_graph_break(kernels):
    def broken(x):
        x = F.max_pool2d(x, 2)
        torch._dynamo.graph_break()
        return F.adaptive_avg_pool2d(x, 3)

    x = sample((1, 2, 8, 8))
    inside = unpool.accelerate(Function(torch.compile(broken, backend="eager")))
    outside = torch.compile(unpool.accelerate(Function(broken)), backend="eager")
    torch.testing.assert_close([inside(x), outside(x)], [broken(x)] * 2)
    assert kernels == {"IndexedMaxPool": 2, "AdaptiveAvgPool": 2}


def test_exports_as_the_original_does(tmp_path):
    model, x = unpool.accelerate(Model().eval()), sample((1, 3, 6, 6))
    report = unpool.export(
        model, x, tmp_path / "m.onnx", ops=["reflection_pad", "adaptive_max_pool"]
    )
    graph = check_file(tmp_path / "m.onnx", model, [x], tolerance=1e-5)
    assert len(report.replaced) == 3 and graph.inputs[0].name == "image"


def test_torch_export_takes_it():
    model, x = Model().eval(), sample((1, 3, 6, 6))
    model.last.append(nn.ReLU())
    expected = model(x)
    unpool.accelerate(model)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)


@pytest.mark.gpu
def test_a_training_step_never_waits_for_the_gpu_and_repeats_exactly():
    model, x = unpool.accelerate(Model().cuda()), sample((4, 3, 65, 64)).cuda()
    torch.use_deterministic_algorithms(True)
    try:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            expected = gradients(model, x)[1]
        with torch.cuda.graph(graph, stream=stream):  # a capture fails if anything waits
            found = gradients(model, x)[1]
        graph.replay()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, found, expected))
