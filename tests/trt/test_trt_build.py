"""TensorRT's real parser and builder, with whichever plugin this install has."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace as Namespace

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

import backends
import stored_fields
import unpool
from backend_plugins import PLUGIN_TYPES, split_size
from case import assert_same
from cases import CASES
from unpool import UnpoolError, models, native, trt
from unpool.commands import engine_options
from unpool.commands import main as cli
from unpool.native import libraries
from unpool.trt import build, messages, packages, parsing, preparation, profiles
from unpool.trt.plugin import operators
from unpool.trt.settings import Settings

STATUS = trt.status()
pytestmark = pytest.mark.skipif(bool(STATUS.cannot_build), reason=str(STATUS.cannot_build))
needs_cpp = pytest.mark.skipif(
    STATUS.plugin != "C++", reason="libunpool_trt.so was not built: it needs TensorRT's headers"
)
POOL = {"spatial_rank": 2, "kernel_shape": [2, 2], "return_indices": 1}
PAD = {"spatial_rank": 2, "pads": [1, 1, 1, 1]}
X = np.zeros((2, 8, 6, 10), np.float32)
NETWORKS = {
    "segnet": lambda: models.SegNet(widths=(8, 16), depths=(1, 1)),
    "enet": lambda: models.ENet(classes=12, dilations=()),
}
RANGE = {"x": ((1, 3, 32, 32), (1, 3, 64, 96), (1, 3, 128, 160))}


def parsed_shapes(path):
    package = packages.preferred()
    builder = build.create_builder(package)
    preparation.prepare(model := ir.load(path))
    _, network, _parser = parsing.parse(package, builder, model)
    return [tuple(network.get_output(i).shape) for i in range(network.num_outputs)]


def saved(model, folder):
    ir.save(model, path := folder / "a model.onnx")
    return path


def built(path, shapes=None, **options):
    unpool.build_engine(path, engine := path.with_suffix(".engine"), shapes, **options)
    return engine.read_bytes()


def options_of(*flags):
    engine_options.add_arguments(parser := argparse.ArgumentParser())
    return engine_options.keywords(parser.parse_args(flags))


def pool_file(folder, x=X, dynamic=False):
    return saved(backends.single_node_model("IndexedMaxPool", POOL, [x], dynamic), folder)


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def _cases():
    """For each operator the first case of each spatial rank, and of each other shape rule."""
    chosen = {}
    for case in CASES:
        if case.dtype in PLUGIN_TYPES and 0 < np.prod(case.shape) < 20_000:
            sized = case.size_input and split_size(case.op, case.inputs)[1] is not None
            kind = "sized" if sized else case.settings["spatial_rank"]
            chosen.setdefault(
                (case.op, "short" if "partial_window" in case.settings else kind), case
            )
    assert {op for op, _ in chosen} == set(operators())
    return [pytest.param(case, id=case.id) for case in chosen.values()]


@pytest.mark.parametrize("case", _cases())
def test_static_operator(case, tmp_path):
    model = backends.single_node_model(case.op, case.attributes, case.inputs)
    if (size := split_size(case.op, case.inputs)[1]) is not None:
        constant = model.graph.inputs.pop()
        constant.const_value = ir.tensor(size, name=constant.name)
        model.graph.register_initializer(constant)
    path = saved(model, tmp_path)
    assert parsed_shapes(path) == [y.shape for y in case.expected]
    assert case.op.encode() in built(path)


def _build_dynamic(case, shapes, folder):
    """Joins each output to a constant of the given shape, so the builder must find them equal."""
    inputs = case.inputs
    model = backends.single_node_model(case.op, case.attributes, inputs, dynamic=True)
    for y, shape in zip(list(model.graph.outputs), shapes, strict=True):
        zeros = ir.node("Constant", [], {"value": ir.tensor(np.zeros(shape, np.float32))})
        cast = ir.node("Cast", [y], {"to": ir.DataType.FLOAT})
        joins = [
            ir.node("Concat", [*cast.outputs, *zeros.outputs], {"axis": axis}) for axis in (0, -1)
        ]
        model.graph.extend([zeros, cast, *joins])
        for join in joins:
            join.outputs[0].dtype = ir.DataType.FLOAT
            model.graph.outputs.extend(join.outputs)
    ranges = {
        v.name: x.tolist() if v.name == "size" else x.shape
        for v, x in zip(model.graph.inputs, inputs, strict=True)
    }
    return built(saved(model, folder), ranges)


@pytest.mark.parametrize("case", _cases())
def test_dynamic_operator(case, tmp_path):
    assert case.op.encode() in _build_dynamic(case, [y.shape for y in case.expected], tmp_path)


def test_the_dynamic_test_would_notice_a_wrong_shape(tmp_path):
    case = _cases()[0].values[0]
    with pytest.raises(UnpoolError, match="could not build"):
        _build_dynamic(case, [(*y.shape[:-1], y.shape[-1] + 1) for y in case.expected], tmp_path)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Exporting is slow, so the run with the Python plugin is handed this folder."""
    return Path(os.environ.get("UNPOOL_TEST_EXPORTS") or tmp_path_factory.mktemp("a folder"))


def exported(folder, name, exporter, dynamic):
    path = folder / f"{name} {exporter.__module__} {dynamic}.onnx"
    if not path.exists():
        torch.manual_seed(0)
        free = {axis: 8 * torch.export.Dim(f"eighth{axis}", min=2) for axis in (2, 3)}
        model, x = NETWORKS[name]().eval(), torch.randn(RANGE["x"][1])
        exporter(model, (x,), path, dynamic_shapes=(free,) if dynamic else None, external_data=True)
    return path


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_exported_network(exports, name, dynamic, capfd, caplog):
    path = exported(exports, name, unpool.export, dynamic)
    capfd.readouterr()
    caplog.clear()
    assert b"Unpool" in built(path, RANGE if dynamic else None)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")  # no warnings of default attributes
    assert parsed_shapes(path) == [(1, 12, -1, -1) if dynamic else (1, 12, 64, 96)]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_stock_network_goes_from_refused_to_built(exports, name, caplog):
    path = exported(exports, name, torch.onnx.export, True)
    before = path.read_bytes()
    flags = [
        f"--{bound}Shapes=x:{'x'.join(map(str, shape))}"
        for bound, shape in zip(("min", "opt", "max"), RANGE["x"], strict=True)
    ]
    assert cli.main(["build", str(path), *flags]) == 0
    assert "as it is, so it is converted" in caplog.text
    assert b"Unpool" in path.with_suffix(".engine").read_bytes()
    assert path.read_bytes() == before


def test_a_network_whose_shape_bounds_are_loose(tmp_path):
    """Padded to a multiple of 8, so TensorRT bounds the indices by 53 and their values by 52."""

    class Padded(torch.nn.Module):
        def forward(self, x):
            x = F.pad(x, (0, (800 - x.shape[2]) % 8))
            y, indices = F.max_pool1d(x, 2, return_indices=True)
            return F.max_unpool1d(F.interpolate(F.max_pool1d(y, 2), scale_factor=2), indices, 2)

    free, path = ({2: torch.export.Dim.AUTO},), tmp_path / "m.onnx"
    unpool.export(Padded().eval(), (torch.randn(1, 2, 50),), path, dynamic_shapes=free)
    assert b"Unpool" in built(path, {"x": ((1, 2, 9), (1, 2, 50), (1, 2, 100))})


@pytest.mark.parametrize(("op", "attributes"), [("IndexedMaxPool", POOL), ("ReflectionPad", PAD)])
def test_a_profile_whose_largest_shape_is_past_the_kernels_limit(op, attributes, tmp_path):
    """ONNX Runtime's TensorRT-RTX provider gives every dynamic axis such a range."""
    model = backends.single_node_model(op, attributes, [X], dynamic=True)
    assert built(saved(model, tmp_path), {"x": ((1, 1, 2, 2), X.shape, (32767,) * 4)})


def test_a_fused_operator_is_refused_with_advice(tmp_path):
    graph = "g (float[1,2,4,4] x) => (float y) { y = ai.unpool.FusedRemap<spatial_rank=2>(x) }"
    with pytest.raises(UnpoolError, match=r"FusedRemap has no TensorRT plugin: .*before that step"):
        built(_text_file(tmp_path, graph))


def _standard_file(folder, op, **attributes):
    x = backends.graph_inputs("ReflectionPad", [X])
    node = ir.node(op, x, attributes, name="odd\none")
    node.outputs[0].name, node.outputs[0].dtype = "y", ir.DataType.FLOAT
    return saved(backends.model_of(x, node.outputs, [node]), folder)


def test_a_stock_file_that_tensorrt_takes_is_left_alone(tmp_path, caplog):
    assert b"ai.unpool" not in built(_standard_file(tmp_path, "MaxPool", kernel_shape=[2, 2]))
    assert caplog.text == ""


def test_a_refusal_names_the_node_and_keeps_the_old_engine(tmp_path):
    path = _standard_file(tmp_path, "Det")
    path.with_suffix(".engine").write_bytes(b"old")
    with pytest.raises(UnpoolError, match=r"TensorRT refuses .*\n  1 Det node \('odd\\none'\)"):
        built(path)
    assert {p.suffix for p in tmp_path.iterdir()} == {".onnx", ".engine"}
    assert path.with_suffix(".engine").read_bytes() == b"old"


def _text_file(folder, graph):
    header = '<ir_version: 8, opset_import: ["": 18, "other": 1, "ai.unpool": 1]>'
    return saved(ir.from_onnx_text(header + graph), folder)


def test_a_refusal_lists_every_node_by_kind(tmp_path):
    path = _text_file(
        tmp_path,
        """g (float[1,8,6,6] x, bool c) => (float y) {
          [pool] a, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
          [unpool] b = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(a, i)
          [first] d = Det(b)
          [custom] e = other.Foo(b)
          w = If(c)<then_branch=t () => (float r) { [inner] r = Det(b) },
                    else_branch=f () => (float s) { s = Identity(d) }>
          scales = Constant<value=float[4] {1, 1, 2, 2}>()
          [smooth] q = Resize<mode="cubic", antialias=1>(b, "", scales)
          y = Sum(e, w, q)
        }""",
    )
    with pytest.raises(UnpoolError) as refusal:
        built(path)
    assert str(refusal.value).splitlines()[1:] == [
        "  2 Det nodes ('first', 'inner'): TensorRT has no such operator",
        "  1 Foo node ('custom'): TensorRT has no such operator",
        "  1 Resize node ('smooth'): Antialiasing is not supported currently",
    ]


def test_a_refusal_for_shapes_gives_tensorrts_reason_without_its_source_code(tmp_path):
    path = _text_file(tmp_path, "g (float[2] x, float[3] z) => (float y) { [sum] y = Add(x, z) }")
    with pytest.raises(UnpoolError, match=r"1 Add node \('sum'\): .*must be conformable\)$"):
        built(path)


def test_a_refusal_by_a_plugin_gives_the_plugins_reason(tmp_path):
    path = _text_file(
        tmp_path,
        """g (float[2,4] x) => (float y) {
          b = Less(x, x)
          [pad] p = ai.unpool.ReflectionPad<spatial_rank=1, pads=[1, 1]>(b)
          y = Cast<to=1>(p)
        }""",
    )
    with pytest.raises(UnpoolError, match=r"'pad'.*ReflectionPad: .*take"):
        built(path)


UNREAD_NODE = """g (float[1,8,6,6] x) => (float[1,8,6,6] y) {
  y = Relu(x)
  unread = ai.unpool.IndexedMaxPool<spatial_rank=2, kernel_shape=[1,1],
                                    plugin_namespace="ai.unpool">(x)
  z = ai.unpool.IndexedMaxPool<spatial_rank=2, kernel_shape=[2,2], plugin_namespace="ai.unpool">(x)
}"""


def test_the_result_says_what_the_host_needs(tmp_path):
    result = unpool.build_engine(pool_file(tmp_path), tmp_path / "e")
    assert result.needs_library and result.plugins == {"IndexedMaxPool": 1}
    assert result.size == (tmp_path / "e").stat().st_size
    assert "The host must load unpool's plugins" in str(result)
    model = ir.load(_text_file(tmp_path, UNREAD_NODE))
    result = unpool.build_engine(model, tmp_path / "e")
    assert not result.needs_library and str(result).endswith("needs nothing of unpool.")
    assert b"ai.unpool" not in (tmp_path / "e").read_bytes()


def test_bad_destinations(tmp_path):
    path = pool_file(tmp_path)
    for engine, cause in (path, "overwrite the model"), (tmp_path / "no" / "e", "no folder"):
        with pytest.raises(UnpoolError, match=cause):
            unpool.build_engine(path, engine)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (None, "input 'x' has the dynamic shape .* needs a range"),
        ({"z": X.shape}, "no input 'z'"),
        ({"x": (X.shape, X.shape)}, r"must be \(min, opt, max\)"),
        ({"x": "2x8"}, r"must be \(min, opt, max\)"),
        ({"x": (2, 8, 6)}, "does not fit input 'x'"),
        ({"x": (X.shape, X.shape, (2, 8, 6))}, "differ in rank"),
        ({"x": (X.shape, (1, 8, 6, 10), X.shape)}, "min <= opt <= max"),
        ({"x": (1, 1, 1, 1)}, "IndexedMaxPool: a window that spans 2 does not fit"),
    ],
)
def test_bad_ranges(shapes, cause, tmp_path):
    with pytest.raises(UnpoolError, match=cause):
        built(pool_file(tmp_path, dynamic=True), shapes)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
def test_types_that_plugins_cannot_take(dtype, tmp_path):
    with pytest.raises(UnpoolError, match=f"node 'node': IndexedMaxPool: .* cannot take {dtype}"):
        built(pool_file(tmp_path, X.astype(dtype)))


@pytest.mark.parametrize(
    ("attribute", "cause"),
    [
        (ir.AttrInt64s("strides", [2**32 + 2, 2]), "'strides' takes 32-bit integers"),
        (ir.AttrInt64s("stride", [1, 1]), "no attribute 'stride'"),
        (ir.AttrString("strides", "2"), "'strides' takes numbers"),
        (ir.AttrInt64("return_indices", 0), "has 1 outputs, not 2"),
        (ir.AttrInt64("spatial_rank", 7), "'spatial_rank' must be at most 3"),
    ],
)
def test_bad_attributes(attribute, cause, tmp_path):
    model = backends.single_node_model("IndexedMaxPool", POOL, [X])
    model.graph[0].attributes[attribute.name] = attribute
    with pytest.raises(UnpoolError, match=f"node 'node': IndexedMaxPool: .*{cause}"):
        built(saved(model, tmp_path))
    assert built(pool_file(tmp_path))


@pytest.mark.parametrize("op", stored_fields.OPS)
def test_the_registered_creator_refuses_damaged_stored_fields(op):
    """Unlike test_plugins.py, this needs no headers."""
    unpool.load_plugins()
    package = packages.preferred()
    creator = package.get_plugin_registry().get_creator(op, "1", native.DOMAIN)
    fields, inputs, expected = stored_fields.load(op)
    attributes = {name: data.tolist() for name, data in fields}
    assert_same(op, backends.run_native(op, attributes, inputs), expected)
    damaged = [
        package.PluginField(name, data, getattr(package.PluginFieldType, data.dtype.name.upper()))
        for name, data in (dict(fields) | {"spatial_rank": np.array([9], np.int32)}).items()
    ]
    collection = package.PluginFieldCollection(damaged)
    with contextlib.suppress(UnpoolError):  # called from Python, the Python plugin raises
        assert creator.create_plugin("node", collection, package.TensorRTPhase.RUNTIME) is None
    assert f"{op}: attribute 'spatial_rank' must be at most 3" in str(messages.failure("load"))


@pytest.mark.parametrize("size", [None, ir.val("size", ir.DataType.INT64, [2])])
def test_a_hand_made_node_needs_no_tensorrt_attributes(size, tmp_path):
    (x,) = backends.graph_inputs("AdaptiveMaxPool", [X])
    attributes = {"spatial_rank": 2} | ({} if size else {"output_size": [3, 4]})
    node = ir.node("AdaptiveMaxPool", [x, size], attributes, domain=native.DOMAIN)
    node.outputs[0].name, node.outputs[0].dtype = "y", ir.DataType.FLOAT
    model = backends.model_of([x, size] if size else [x], node.outputs, [node])
    shapes = {"size": ([1, 1], [3, 4], [9, 9])} if size else None
    assert b"AdaptiveMaxPool" in built(saved(model, tmp_path), shapes)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shapes", "'x':2x8x6x10"], None),
        (["--optShapes=x:2x8x6x10"], None),
        (["--shapes=x:2x8x6x10,a:b:1"], "no input 'a:b'"),
        (["--shapes=x:2,8,6,10"], "--shapes takes NAME:"),
        (["--minShapes=x:1x8x6x10", "--maxShapes=x:2x8x6x10"], "needs all of"),
    ],
)
def test_shape_flags(flags, cause, tmp_path, capsys):
    path, engine = pool_file(tmp_path, dynamic=True), tmp_path / "out.plan"
    assert cli.main(["build", str(path), "-o", str(engine), *flags]) == bool(cause)
    assert (cause or "") in capsys.readouterr().err
    assert engine.exists() != bool(cause)


def test_several_profiles(tmp_path, monkeypatch):
    added, make = [], profiles._make_profile
    monkeypatch.setattr(profiles, "_make_profile", lambda *a: added.append(make(*a)) or added[-1])
    flags = ["--profile=1", "--shapes=x:4x8x20x20", "--profile=0", "--shapes=x:2x8x6x10"]
    built(path := pool_file(tmp_path, dynamic=True), **options_of(*flags))
    assert [tuple(profile.get_shape("x")[2]) for profile in added] == [X.shape, (4, 8, 20, 20)]
    with pytest.raises(UnpoolError, match=r"profile 1: input 'x' .* needs a range"):
        built(path, [{"x": X.shape}, {}])
    with pytest.raises(UnpoolError, match="must count from 0"):
        options_of(*flags[:2])


def test_workspace_and_optimization_level_reach_the_builder(tmp_path, monkeypatch):
    package, configs = packages.preferred(), []
    monkeypatch.setattr(build, "add_profiles", lambda _, config, *rest: configs.append(config))
    flags = ["--workspace=64", "--builderOptimizationLevel=1"]
    built(pool_file(tmp_path), **options_of(*flags))
    assert configs[0].get_memory_pool_limit(package.MemoryPoolType.WORKSPACE) == 64 << 20
    assert configs[0].builder_optimization_level == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workspace": -1}, "a number of bytes"),
        ({"workspace": "1G"}, "a number of bytes"),
        ({"optimization_level": 6}, "from 0 to 5"),
        ({"plugins": "none"}, "'all' or 'needed'"),
        ({"shapes": "x:1x2"}, "shapes must map input names"),
        ({"timing_cache": "a model.onnx"}, "would overwrite the model"),
        ({"timing_cache": "a model.engine"}, "would overwrite the model or the engine"),
    ],
)
def test_bad_options(options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnpoolError, match=cause):
        built(pool_file(tmp_path), **options)


def test_a_timing_cache_is_written_or_said_to_be_ignored(tmp_path, caplog):
    for _ in range(2):
        built(pool_file(tmp_path), timing_cache=tmp_path / "cache")
    ignored = STATUS.package == packages.RTX
    assert (tmp_path / "cache").exists() != ignored
    assert ("ignores the timing cache" in caplog.text) == ignored


def test_a_timing_cache_grows_and_a_refused_one_is_kept(tmp_path):
    """With a stand-in for the builder's config, since TensorRT-RTX keeps no timings."""

    class Config:
        def create_timing_cache(self, stored):
            return Namespace(serialize=lambda: stored + b"+") if stored != b"junk" else None

        def set_timing_cache(self, cache, ignore_mismatch):
            self.get_timing_cache = lambda: cache
            return not ignore_mismatch

    def build_with(path):
        with Settings(path, None, None).applied(Namespace(__name__="tensorrt"), Config()):
            pass

    build_with(path := tmp_path / "cache")
    build_with(path)
    assert path.read_bytes() == b"++"
    path.write_bytes(b"junk")
    with pytest.raises(UnpoolError, match="is not a timing cache"):
        build_with(path)
    assert path.read_bytes() == b"junk"


def test_embedding_the_library(tmp_path):
    if STATUS.plugin != "C++":
        with pytest.raises(UnpoolError, match="needs the C\\+\\+ plugin library"):
            built(pool_file(tmp_path), embed_plugins=True)
        return
    assert libraries.path("tensorrt").read_bytes() in built(pool_file(tmp_path), embed_plugins=True)
    with pytest.raises(UnpoolError, match="allow_host_code"):
        unpool.Engine(tmp_path / "a model.engine")


OWN_PARSER = """
import sys, unpool
unpool.load_plugins(), unpool.load_plugins()
trt = __import__(sys.argv[1])
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(sys.argv[2])
assert builder.build_serialized_network(network, builder.create_builder_config())
"""


def test_load_plugins_is_enough_for_users_of_the_parser(tmp_path):
    assert python("-c", OWN_PARSER, STATUS.package, pool_file(tmp_path), PATH="") == ""


def test_a_node_that_nothing_reads_does_not_abort_a_users_own_parser(tmp_path):
    graph = UNREAD_NODE.replace("(float[1,8,6,6] y)", "(float[1,8,6,6] y, float z)")
    assert python("-c", OWN_PARSER, STATUS.package, _text_file(tmp_path, graph)) == ""


def skip_unless_it_registers_itself(package):
    version = 10 if packages.load(package).__version__.startswith("10.") else 11
    if f"libnvinfer.so.{version}".encode() not in libraries.path("tensorrt").read_bytes():
        pytest.skip(f"the library was built with another major version's headers than {package}'s")


REGISTRY = """
import ctypes, sys, tensorrt_lean as trt
registry = trt.get_plugin_registry()
for step in sys.argv[2:]:
    assert {"dlopen": ctypes.CDLL, "loadLibrary": registry.load_library}[step](sys.argv[1])
print(*sorted(c.name for c in registry.all_creators if c.plugin_namespace == "ai.unpool"))
"""


@needs_cpp
@pytest.mark.parametrize("steps", ["loadLibrary", "dlopen", "dlopen loadLibrary"])
def test_the_library_loads_in_the_lean_registry(steps):
    if not importlib.util.find_spec("tensorrt_lean"):
        pytest.skip("tensorrt-lean is not installed")
    if steps == "dlopen":
        skip_unless_it_registers_itself("tensorrt_lean")
    names = python("-c", REGISTRY, libraries.path("tensorrt"), *steps.split())
    assert names.split() == sorted(operators())


BUILDERS_REGISTRY = """
import ctypes, sys
trt = __import__(sys.argv[1])
ctypes.CDLL(sys.argv[2])
builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
assert builder.get_plugin_registry().load_library(sys.argv[2])
assert trt.get_plugin_registry().get_creator("IndexedMaxPool", "1", "ai.unpool")
network = builder.create_network(0)
assert trt.OnnxParser(network, logger).parse_from_file(sys.argv[3])
"""


@needs_cpp
def test_loading_into_a_builders_registry_leaves_the_global_one_alone(tmp_path):
    skip_unless_it_registers_itself(STATUS.package)
    python("-c", BUILDERS_REGISTRY, STATUS.package, libraries.path("tensorrt"), pool_file(tmp_path))


@needs_cpp
def test_polygraphy_builds_with_a_plain_dlopen(tmp_path):
    pytest.importorskip("polygraphy")
    skip_unless_it_registers_itself(STATUS.package)
    # As pip lays them out: Polygraphy opens our library before it imports TensorRT.
    folder = shutil.copytree(libraries.path("tensorrt").parent, tmp_path / "unpool" / "lib")
    if found := importlib.util.find_spec(f"{STATUS.package}_libs"):
        (tmp_path / found.name).symlink_to(Path(found.origin).parent)
    python(
        *("-c", "import sys, polygraphy.tools as m; sys.exit(m.main())"),
        *("convert", pool_file(tmp_path), "-o", tmp_path / "m.engine"),
        *("--plugins", folder / "libunpool_trt.so"),
        POLYGRAPHY_USE_TENSORRT_RTX=int(STATUS.package == packages.RTX),
    )
    assert b"IndexedMaxPool" in (tmp_path / "m.engine").read_bytes()


@needs_cpp
def test_the_same_with_the_python_plugin(exports, tmp_path):
    """Runs this file again, in an install that lacks the C++ library."""
    without = shutil.ignore_patterns("libunpool_trt*")
    folder = shutil.copytree(libraries.path("tensorrt").parent, tmp_path / "lib", ignore=without)
    environment = {"UNPOOL_LIBRARY_DIR": folder, "UNPOOL_TEST_EXPORTS": exports}
    assert " passed" in python(
        "-m", "pytest", __file__, "--basetemp", tmp_path / "t", **environment
    )
