"""`verify`, on files that are right, files with a planted fault, and a planted near-tie."""

import copy
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.nn import functional

import unpool
from backends import CPU, CUDA
from onnx_text import parse, proto
from unpool import UnpoolError, models
from unpool.commands.main import main
from unpool.graph.builder import Builder
from unpool.io import model_files
from unpool.ort import passes
from unpool.passes.base import Pass
from unpool.passes.convert import convert_model
from unpool.passes.portable import lower
from unpool.passes.report import Report

FREE = torch.export.Dim.DYNAMIC
PROVIDERS = [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)]


def verify(*arguments, providers=(CPU,), **keywords):
    return unpool.verify(*arguments, providers=providers, **keywords)


def write(path, text):
    onnx.save(proto(text), path)
    return path


def edited(source, path, *edits):
    model = model_files.load(source)
    for edit in edits:
        edit(model)
    model_files.save(model, path)
    return path


def each_model(function):
    """An optimisation pass that calls `function` with the model."""

    class Calls(Pass):
        def rewrite(self, model, shapes):
            function(model)
            return 1

    return Calls()


def portable(model):
    lower(model, Report())


def find(model, op_type, number=0):
    return [node for node in model.graph if node.op_type == op_type][number]


def verdicts(result):
    return [output.verdict for check in result.checks for output in check.outputs]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(4))

    def forward(self, x):
        a, b, c, d = self.convolutions
        x = a(x).relu()
        y, indices = functional.max_pool2d(x, 2, return_indices=True)
        x = c(functional.max_unpool2d(b(y), indices, 2, output_size=x.shape))
        x = functional.interpolate(functional.pad(x, (2, 0, 1, 1), "reflect"), size=(31, 37))
        return d(x)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    torch.manual_seed(0)
    module, x = Mixed().eval(), torch.randn(2, 3, 13, 18)
    path = tmp_path_factory.mktemp("mixed") / "a model.onnx"
    unpool.export(module, (x,), path, dynamic_shapes=({0: FREE, 2: FREE, 3: FREE},))
    return SimpleNamespace(module=module, x=x, path=path)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("edits", [(), (portable,)], ids=["default", "portable"])
def test_a_right_file_passes_at_several_sizes(mixed, edits, provider, tmp_path):
    path = edited(mixed.path, tmp_path / "m.onnx", *edits)
    for reference, inputs in (mixed.module, mixed.x), (mixed.module, None), (mixed.path, None):
        result = verify(reference, path, inputs, providers=[provider])
        assert result, str(result)
        assert len({check.shapes for check in result.checks}) == 3
        assert ("use_tf32=0" in str(result)) == (provider == CUDA)


def indices_off_by_one(model):
    reader = find(model, "IndexedUnpool")
    builder = Builder(model, reader)
    reader.replace_input_with(1, builder.op("Abs", builder.op("Sub", reader.inputs[1], 1)))
    return reader.inputs[1].producer().inputs[0].producer()


def wrong_pad_side(model):
    (node := find(model, "ReflectionPad")).attributes.add(ir.AttrInt64s("pads", [1, 0, 1, 2]))
    return node


def wrong_weight(model, number=2):
    weight = (node := find(model, "Conv", number)).inputs[1]
    changed = weight.const_value.numpy().copy()
    changed[0, 0, 1, 1] += 0.05
    weight.const_value = ir.tensor(changed, name=weight.name)
    return node


def nearest_exact(model):
    (node := find(model, "NearestUpsample")).attributes.add(ir.AttrInt64("exact", 1))
    return node


@pytest.mark.parametrize("reference", ["module", "path"])
@pytest.mark.parametrize("edits", [(), (portable,)], ids=["default", "portable"])
@pytest.mark.parametrize("plant", [indices_off_by_one, wrong_pad_side, wrong_weight, nearest_exact])
def test_a_fault_is_caught_and_its_node_named(mixed, plant, edits, reference, tmp_path):
    planted = []
    path = edited(mixed.path, tmp_path / "m.onnx", lambda m: planted.append(plant(m).name), *edits)
    result = verify(getattr(mixed, reference), path, mixed.x, sizes=1)
    assert not result and verdicts(result) == ["MISMATCH"]
    assert result.checks[0].node.partition("/")[0] == planted[0], str(result)
    assert f"first node that diverges: '{planted[0]}" in str(result)


class TwoPools(nn.Module):
    """Each pool sees its input times a gain, so a gain one step larger acts as rounding does."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.full((8, 8), 2.0)) for _ in range(2))
        self.first.data[7, 7] = 3  # the exporters merge equal weights
        self.last = nn.Conv2d(1, 1, 3, padding=1)

    def forward(self, x):
        for gain in self.first, self.second:
            y, indices = functional.max_pool2d(x * gain, 2, return_indices=True)
            x = functional.max_unpool2d(y, indices, 2) + x.flip(-1)
        return self.last(x), indices


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Files of each kind, of a module and of its twin, which breaks a tie in each pool."""
    torch.manual_seed(0)
    module, x = TwoPools().eval(), torch.rand(1, 1, 8, 8)
    x[..., 0, 0:2] = 5  # a tie in the first pool, and by the flip one in the second
    x[..., 0:2, 6:8] = 0
    twin = copy.deepcopy(module)
    twin.first.data[0, 1] = twin.second.data[0, 7] = torch.tensor(2.0).nextafter(torch.tensor(3))
    folder, paths = tmp_path_factory.mktemp("tied"), {}
    for name, each in ("own", module), ("twin", twin):
        paths[name, "default"] = path = folder / f"{name}.onnx"
        unpool.export(each, (x,), path)
        paths[name, "portable"] = edited(path, folder / f"{name}-portable.onnx", portable)
        paths[name, "stock"] = folder / f"{name}-stock.onnx"
        torch.onnx.export(each, (x,), paths[name, "stock"], verbose=False)
    return SimpleNamespace(module=module, x=x, paths=paths)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("reference", ["module", "default", "portable", "stock"])
@pytest.mark.parametrize("kind", ["default", "portable", "stock"])
def test_near_ties_in_two_pools_are_told_from_a_fault(tied, reference, kind, provider):
    reference = tied.paths.get(("own", reference), tied.module)
    result = verify(reference, tied.paths["twin", kind], tied.x, providers=[provider])
    assert result and verdicts(result) == ["near-tie"] * 2, str(result)
    (check,) = result.checks
    assert [(flips.flipped, flips.gap) for flips in check.flips] == [(1, 0), (1, 0)]
    assert check.outputs[0].difference.largest > 0.2
    assert check.outputs[0].settled.largest < 1e-4


def test_near_ties_are_found_in_the_graph_that_cuda_gets(tmp_path, monkeypatch):
    """There the pool is channels-last, gives codes, and adds the convolution's bias itself."""
    seen = set()
    watch = each_model(lambda model: seen.update(node.op_type for node in model.graph))
    monkeypatch.setattr(passes, "cpu_passes", lambda: [*passes.cuda_passes(), watch])
    torch.manual_seed(0)
    module, x = models.SegNet((8, 16), (1, 1), 3).eval(), 1 + 1e-6 * torch.randn(1, 3, 64, 64)
    unpool.export(module, (x,), tmp_path / "m.onnx")
    result = verify(module, tmp_path / "m.onnx", x)
    assert result and verdicts(result) == ["near-tie"], str(result)
    assert "FusedMaxPool" in seen


def test_a_near_tie_hides_no_fault(tied, tmp_path):
    planted = []
    path = tmp_path / "m.onnx"
    edited(tied.paths["twin", "default"], path, lambda m: planted.append(wrong_weight(m, 0).name))
    result = verify(tied.module, path, tied.x)
    assert not result and verdicts(result) == ["MISMATCH", "near-tie"]
    assert result.checks[0].node == planted[0]


POOL = "ai.unpool.IndexedMaxPool<spatial_rank=1, kernel_shape=[2], return_indices=1>"


def test_a_wrong_rule_for_exact_ties_is_a_fault(tmp_path):
    head = "g (float[1, 1, 4] x) => (int64[1, 1, 2] i)"
    right = write(tmp_path / "a.onnx", f"{head} {{ r = Relu(x) y, i = {POOL}(r) }}")
    last_wins = write(
        tmp_path / "b.onnx",
        f"""{head} <int64[4] p = {{3, 2, 1, 0}}, int64[2] q = {{1, 0}}, int64 n = {{3}}> {{
          r = Relu(x) b = Gather<axis=2>(r, p) y, j = {POOL}(b)
          k = Gather<axis=2>(j, q) i = Sub(n, k) }}""",
    )
    assert verify(right, last_wins, np.float32([[[1, 2, 4, 3]]]))
    assert not verify(right, last_wins, np.float32([[[-1, -2, 4, 3]]]))


def test_a_flip_between_distant_candidates_is_a_fault(tmp_path):
    text = "g (float[1, 1, 2] x) => (int64[1, 1, 1] i) <float[2] w = {1, %s}> {"
    text += f" r = Mul(x, w) y, i = {POOL}(r) }}"
    paths = [write(tmp_path / f"{gain}.onnx", text % gain) for gain in (1, 1.0000002, 1.01)]
    x = np.ones((1, 1, 2), np.float32)
    assert verdicts(verify(paths[0], paths[1], x)) == ["near-tie"]
    assert verdicts(verify(paths[0], paths[2], x)) == ["MISMATCH"]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("name", ["SegNet", "ENet"])
def test_a_network_whose_rounding_flips_indices(name, provider, tmp_path):
    torch.manual_seed(0)
    module = models.SegNet((8, 16), (1, 1), 3) if name == "SegNet" else models.ENet(3, [2])
    # Neighbours in so flat an image differ by little more than rounding.
    x = 1 + 1e-6 * torch.randn(1, 3, 64, 64)
    unpool.export(module.eval(), (x,), tmp_path / "m.onnx")
    result = verify(module, tmp_path / "m.onnx", x, providers=[provider])
    assert result and verdicts(result) == ["near-tie"], str(result)


@pytest.mark.parametrize("target", ["default", "portable"])
def test_a_float16_network(target, tmp_path):
    torch.manual_seed(0)
    module, x = models.SegNet((16, 32), (2, 2)).eval().half(), torch.randn(1, 3, 48, 48).half()
    unpool.export(module, (x,), tmp_path / "m.onnx", target=target)
    assert (result := verify(module, tmp_path / "m.onnx", x)), str(result)


@pytest.mark.parametrize(
    ("output", "nodes", "said"),
    [
        ("float[1, 4]", "y = Mul(x, almost)", "exact"),
        ("float[1, 4]", "y = Add(x, zeros)", "exact"),
        ("float[1, 4]", "y = Sqrt(x)", "NaN on one side"),
        ("float[4, 1]", "y = Transpose(x)", "shape [4, 1], not [1, 4]"),
        ("double[1, 4]", "y = Cast<to=11>(x)", "type float64, not float32"),
        ("float[1, 4] z, float[1, 4]", "y = Identity(x) z = Neg(x)", "2 outputs"),
        ("float[a, b]", "s = Cast<to=7>(x) t = Squeeze(s) y = Reshape(x, t)", "the model fails"),
    ],
)
def test_a_copy_is_held_to_exactness(output, nodes, said, tmp_path):
    constants = "<float almost = {1.0000001}, float[4] zeros = {0, 0, 0, 0}>"
    path = write(tmp_path / "m.onnx", f"g (float[1, 4] x) => ({output} y) {constants} {{{nodes}}}")
    copying = write(tmp_path / "r.onnx", "g (float[1, 4] x) => (float[1, 4] y) { y = Identity(x) }")
    for reference in copying, nn.Sequential(nn.Flatten(), nn.ReflectionPad1d(0)):
        result = verify(reference, path, np.float32([[-3, -0.0, 5, 7]]), tolerance=1)
        assert not result and said in str(result), str(result)


def test_every_family_counts_as_copying(tmp_path):
    class Copies(nn.Module):
        def forward(self, x):
            x = functional.max_unpool1d(*functional.max_pool1d(x, 2, return_indices=True), 2)
            x = functional.interpolate(functional.pad(x, (1, 2), "reflect"), scale_factor=2)
            return functional.adaptive_max_pool1d(x, 5)

    unpool.export(Copies().eval(), (torch.randn(1, 2, 8),), path := tmp_path / "m.onnx")
    for reference in Copies(), path, edited(path, tmp_path / "portable.onnx", portable):
        result = verify(reference, path)
        assert result and result.checks[0].outputs[0].tolerance == 0


def test_integers_are_held_to_exactness(tmp_path):
    text = "g (int64[2] x) => (int64[2] y) <int64 c = {%d}> { y = Add(x, c) }"
    a, b = (write(tmp_path / f"{n}.onnx", text % (2**60 + n)) for n in (0, 1))
    assert verify(a, a) and not verify(a, b)


def test_nothing_passes_without_a_comparison(tmp_path):
    path = write(tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { y = Sqrt(x) }")
    for x in np.float32([]), np.float32([-1, -2]):
        assert not verify(path, path, x, sizes=1)
    with pytest.raises(UnpoolError, match="give inputs: the reference refuses all"):
        verify(nn.Linear(1000, 1), path)


def test_sizes_that_the_reference_refuses_are_left_out(tmp_path):
    class Even(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1, 2).flatten(1)

    path = write(tmp_path / "m.onnx", "g (float[1, n] x) => (float[1, n] y) { y = Identity(x) }")
    result = verify(Even(), path)
    assert result and len(result.checks) == 3
    assert result.notes == ["the reference refuses the size 1x51, which was left out"]


def test_a_size_that_was_baked_in_is_caught(tmp_path):
    text = """g (float[1, 1, 4*n] x) => (float[1, 1, m] y) {
      y = MaxPool<kernel_shape=[4], strides=[4]>(x) }"""
    path = write(tmp_path / "m.onnx", text.replace("4*n", '"4*n"'))
    result = verify(nn.AdaptiveMaxPool1d(2), path, torch.randn(1, 1, 8))
    assert [(check.shapes, bool(check)) for check in result.checks] == [
        ("1x1x8", True),
        ("1x1x28", False),
        ("1x1x40", False),
    ]


def test_the_module_and_the_inputs_are_not_harmed(tmp_path):
    path = write(tmp_path / "m.onnx", "g (float[4, 2] x) => (float[4, 2] y) { y = Relu(x) }")
    module, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(2)), torch.randn(4, 2)
    before = x.clone()
    assert verify(module, path, x)
    assert module[1].training and module[1].num_batches_tracked == 0 and x.equal(before)


def test_nested_arguments_and_a_returned_gradient(tmp_path):
    class Slope(nn.Module):
        def forward(self, parts, power):
            x = parts["x"].requires_grad_()
            return {"slope": torch.autograd.grad((x**power).sum(), x)[0]}

    path = write(tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { y = Add(x, x) }")
    assert verify(Slope(), path, ({"x": torch.randn(5)}, 2))
    assert not verify(Slope(), path, ({"x": torch.randn(5)}, 3))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types(dtype, tmp_path):
    text = (
        f"g ({dtype}[1, 2, 9] x) => ({dtype}[1, 2, 4] y, int64[1, 2, 4] i) {{ y, i = {POOL}(x) }}"
    )
    result = verify(nn.MaxPool1d(2, return_indices=True), write(tmp_path / "m.onnx", text))
    assert result and [output.tolerance for output in result.checks[0].outputs] == [0, 0]


def test_a_fault_of_the_optimiser_is_caught(mixed, monkeypatch):
    monkeypatch.setattr(passes, "cpu_passes", lambda: [each_model(wrong_weight)])
    result = verify(mixed.module, mixed.path, mixed.x, sizes=1)
    assert not result and "the session's optimisations differ" in str(result)


def test_the_command(mixed, tmp_path, capsys):
    def plant(model):
        wrong_pad_side(model).name = "pad\x1b[2J"

    right, wrong = str(mixed.path), str(edited(mixed.path, tmp_path / "m.onnx", plant))
    np.savez(tmp_path / "x.npz", x=mixed.x.numpy())
    assert main(["verify", right, right, "--provider", "cpu", "--inputs", f"{tmp_path}/x.npz"]) == 0
    assert "2x3x13x18" in capsys.readouterr().out
    assert main(["verify", right, wrong, "--sizes", "1"]) == 1
    assert r"diverges: 'pad\x1b[2J' (ReflectionPad)" in capsys.readouterr().out
    shutil.copy(right, tmp_path / "x.npy")
    np.save(tmp_path / "double.npy", mixed.x.double().numpy())
    for arguments, message in [
        ([right, "missing.onnx"], "does not exist"),
        ([f"{tmp_path}/x.npz", right], "not an ONNX model"),
        ([right, right, "--inputs", f"{tmp_path}/x.npy"], "not a whole .npy"),
        ([right, right, "--inputs", f"{tmp_path}/double.npy"], "must be float32"),
        ([right, right, "--sizes", "0"], "at least 1"),
        ([right, right, "--provider", "abacus"], "not abacus"),
    ]:
        assert main(["verify", *arguments]) == 1
        assert message in capsys.readouterr().err


def test_a_mock_of_an_engine_that_shows_its_pools_input():
    class Pool(nn.Module):
        def forward(self, x):
            return x * 2, functional.max_pool1d(x * 2, 2, return_indices=True)[1]

    def engine(gain):
        port = SimpleNamespace(shape=(1, 1, 2), dtype=np.dtype("float32"), on_host=False)
        y = np.float32([[[2, gain]]])
        return SimpleNamespace(
            inputs={"x": port},
            shape_range=lambda _: [port.shape] * 3,
            run=lambda _: {"y": y, "i": np.int64([[[1]]])},
        )

    x = np.ones((1, 1, 2), np.float32)
    assert verdicts(unpool.verify(Pool(), engine(2.0000003), x)) == ["ok", "near-tie"]
    assert verdicts(unpool.verify(Pool(), engine(2), x)) == ["ok", "MISMATCH"]


def test_an_engine(mixed, tmp_path):
    from unpool import trt

    status = trt.status()
    if reason := status.cannot_build or status.cannot_run:
        pytest.skip(f"no engine can run here: {reason}")
    shapes = {"x": ((1, 3, 8, 8), (2, 3, 13, 18), (3, 3, 32, 33))}
    wrong = edited(mixed.path, tmp_path / "wrong.onnx", wrong_pad_side)
    for source, right in (mixed.path, True), (wrong, False):
        unpool.build_engine(source, tmp_path / "m.engine", shapes=shapes)
        result = unpool.verify(mixed.module, tmp_path / "m.engine")
        assert bool(result) == right and len(result.checks) == 3, str(result)


def test_a_loop_runs_more_than_once_and_both_branches_run():
    loop = """g (float[2] x, int64 n) => (float[2] y) {
      y = Loop(n, , x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] u) {
        d = Identity(c) u = Add(%s, x) }> }"""
    branch = """g (float[2] x, bool c) => (float[2] y) {
      y = If(c) <then_branch = t () => (float[2] a) { a = %s(x) },
                 else_branch = e () => (float[2] b) { b = %s(x) }> }"""
    for text, right, wrongs in (
        (loop, "v", ["x"]),
        (branch, ("Neg", "Abs"), [("Neg",) * 2, ("Abs",) * 2]),
    ):
        assert verify(parse(text % right), parse(text % right))
        assert not any(verify(parse(text % right), parse(text % wrong)) for wrong in wrongs)


def test_axes_of_one_name_are_also_checked_at_unequal_sizes():
    text = "g (float[b, n] x, float[b, n] z) => (int64[2] y) { s = Add(x, %s) y = Shape(%s) }"
    result = verify(parse(text % ("x", "z")), parse(text % ("x", "x")))
    assert [check.shapes for check in result.checks if not check] == ["2x48, 2x49", "2x48, 3x48"]
    needs_equal = parse(text % ("z", "s"))
    assert verify(needs_equal, parse(text % ("x", "x")))


def test_a_model_may_take_and_give_float16_where_the_reference_has_float32():
    text = "g (%s[2, 9] x) => (%s[2, 9] y) { t = Tanh(x) y = %s(t) }"
    reference, x = parse(text % ("float", "float", "Identity")), torch.randn(2, 9)
    half = parse(text % ("float16", "float16", "Identity"))
    assert verify(reference, half) and verify(reference, half, x) and verify(nn.Tanh(), half, x)
    assert not verify(reference, parse(text % ("float16", "float16", "Neg")))
    assert not verify(reference, parse(text % ("float", "float16", "Cast<to=10>")))


def test_a_model_in_memory_is_taken_and_not_changed(mixed):
    message, model = onnx.load(mixed.path), ir.load(mixed.path)
    assert verify(message, model, sizes=1) and verify(model, message.SerializeToString(), sizes=1)
    assert message == onnx.load(mixed.path) and ir.to_proto(model) == ir.to_proto(
        ir.load(mixed.path)
    )


def test_a_repair_is_blamed_on_the_original_and_hides_no_fault():
    """PyTorch's indices count within a plane, and ONNX's MaxUnpool reads them across the tensor."""
    text = """g (float[2, 3, 6, 8] x) => (float[2, 3, 6, 8] y)
      <int64[2] zeros = {0, 0}, int64[2] ones = {1, 1}, int64[2] axes = {2, 3}> {
      p, flat = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
      same, all = MaxPool<kernel_shape=[1, 1], strides=[1, 1]>(x)
      first = Slice(all, zeros, ones, axes) i = Sub(flat, first)
      [unpool] u = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i) [last] y = %s(u) }"""
    stock, right, wrong = (parse(text % last) for last in ("Tanh", "Tanh", "Sin"))
    for model in stock, right, wrong:
        model.producer_name = "pytorch"
    assert convert_model(right).changed and convert_model(wrong).changed
    result = verify(stock, right)
    assert not result and result.original_at_fault and result.checks[0].node is None
    assert "the original is at fault: at 'unpool'" in str(result) and "plane" in str(result)
    result = verify(stock, wrong)
    assert not result.original_at_fault and result.checks[0].node == "last"


def test_a_near_tie_inside_a_subgraph_or_an_argmax_is_no_fault():
    text = """g (float[1, 1, 2] x, bool c) => (int64[1, 1, 1] i, int64[1, 1, 1] k)
      <float[2] w = {1, %s}> {
      r = Mul(x, w) k = ArgMax<axis=2>(r)
      i = If(c) <then_branch = t () => (int64[1, 1, 1] a) { y, a = %s(r) },
                 else_branch = e () => (int64[1, 1, 1] b) { b = Identity(k) }> }"""
    reference, near, far = (parse(text % (gain, POOL)) for gain in (1, 1.0000002, 1.01))
    assert verify(reference, near, (np.float32([[[0.3, 0.3]]]), np.array(True)))
    assert not verify(reference, far, (np.float32([[[0.3, 0.299]]]), np.array(True)))


def test_a_float16_overflow_is_found_without_a_gpu():
    text = """g (float[8] x) => (float[8] y) { h = Cast<to=%d>(x) a = Mul(h, h) b = Div(a, h)
      y = Cast<to=1>(b) }"""
    assert unpool.verify(parse(text % 1), parse(text % 10), np.full(8, 30.5, np.float32))
    assert not unpool.verify(parse(text % 1), parse(text % 10), np.full(8, 300.5, np.float32))


def test_nodes_may_come_in_any_order():
    text = "g (float[3] x) => (float[3] y) { %s }"
    unsorted = text % "y = Neg(t) t = Tanh(x)"
    assert verify(proto(text % "t = Tanh(x) y = Neg(t)"), proto(unsorted))


def test_a_reference_with_operators_of_onnx_runtimes_own():
    text = """g (float[50, 50] x) => (float[50, 50] y) <float k = {%s}> {
      %s m = MatMul(a, a) y = Neg(m) }"""
    reference = proto(text % (0, "a = com.microsoft.QuickGelu<alpha=1.7>(x)"))
    reference.opset_import.add(domain="com.microsoft", version=1)
    plain = "b = Mul(x, k) s = Sigmoid(b) a = Mul(s, x)"
    assert verify(reference, parse(text % (1.7000003, plain)))
    assert not verify(reference, parse(text % (1.71, plain)))
