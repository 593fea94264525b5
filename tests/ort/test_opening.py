"""What `session` can open, what it gives ONNX Runtime, and what that costs."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import unpool
from backends import CPU, IS_OLD_RUNTIME
from converting import assert_same, parse, random
from unpool.io import model_files
from unpool.ort import preparation

X = random(1, 1, 4, 4)
FIVES = onnxruntime.OrtValue.ortvalue_from_numpy(np.full((4, 4), 5, np.float32))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A standard model that `session` rewrites. The test runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    model = parse("""g (float[1,1,4,4] x) => (float[1,1,4,4] y) {
        p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  s = Shape(x)
        u = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)  y = Add(u, w) }""")
    model.graph.initializer.append(numpy_helper.from_array(random(4, 4), "w"))
    return model


@pytest.fixture
def opened(monkeypatch):
    """The operators of each model that `session` gives to ONNX Runtime."""
    seen, candidates = [], preparation.candidates

    def recorded(*args):
        for candidate in candidates(*args):
            seen.append({node.op_type for node in model_files.load(candidate.model).graph})
            yield candidate

    monkeypatch.setattr("unpool.ort.inference.candidates", recorded)
    return seen


def save_external(model, path="m.onnx"):
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


def assert_runs_as_in_onnxruntime(source, make_options=onnxruntime.SessionOptions):
    expected = onnxruntime.InferenceSession(source, make_options(), [CPU]).run(["y"], {"x": X})
    assert_same(unpool.session(source, [CPU], make_options()).run(["y"], {"x": X}), expected)


@pytest.mark.parametrize("form", ["path", "external", "bytes", "proto", "ir"])
def test_a_standard_model_is_converted_in_any_form(form, model, opened):
    data = model.SerializeToString()
    Path("m.onnx").write_bytes(data)
    source = {"path": Path("m.onnx"), "bytes": data, "proto": model, "ir": ir.from_proto(model)}
    session = unpool.session(source.get(form) or save_external(onnx.load("m.onnx")), [CPU])
    assert_same(session.run(None, {"x": X}), onnxruntime.InferenceSession(data).run(None, {"x": X}))
    assert len(opened) == 1 and "MaxUnpool" not in opened[0]
    assert model.SerializeToString() == data


def test_without_optimize_the_model_is_left_alone(model, opened):
    unpool.session(model, [CPU], optimize=False)
    assert opened == [{"MaxPool", "Shape", "MaxUnpool", "Add"}]


def test_a_zipmap_output(model):
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    zipmap = helper.make_node("ZipMap", ["f"], ["z"], domain="ai.onnx.ml")
    zipmap.attribute.append(helper.make_attribute("classlabels_int64s", range(16)))
    model.graph.node.extend([helper.make_node("Flatten", ["y"], ["f"]), zipmap])
    scores = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
    model.graph.output.append(helper.make_value_info("z", helper.make_sequence_type_proto(scores)))
    y, (z,) = unpool.session(model, [CPU]).run(None, {"x": X})
    assert list(z.values()) == y.ravel().tolist()


def test_a_sparse_constant(model):
    values, indices = numpy_helper.from_array(np.ones(1, "f"), "c"), np.array([1])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [4])
    model.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    assert_runs_as_in_onnxruntime(model.SerializeToString())


@pytest.mark.parametrize("name", ["saved.ort", "saved.onnx"])
def test_a_model_that_onnxruntime_saved(name, model):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = name, 3
    source = save_external(model)
    for optimize in True, False:
        saving = unpool.session(source, [CPU], options, optimize=optimize)
        assert_same(unpool.session(name, [CPU]).run(None, {"x": X}), saving.run(None, {"x": X}))


@pytest.mark.parametrize("way", ["external", "shared", "file in memory", "folder"])
@pytest.mark.parametrize("has_data_file", [True, False])
def test_weights_in_the_options_are_used(way, has_data_file, model, tmp_path):
    source, fives = save_external(model), FIVES.numpy().tobytes()
    if way == "file in memory" and IS_OLD_RUNTIME:
        pytest.skip("this ONNX Runtime takes no files in memory")
    if way == "folder":
        (tmp_path / "other").mkdir()
        (tmp_path / "other/m.data").write_bytes(fives)
        source = Path(source).read_bytes()
    if not has_data_file and way != "shared":
        Path("m.data").unlink()

    def make_options():
        options = onnxruntime.SessionOptions()
        if way == "external":
            options.add_external_initializers(["w"], [FIVES])
        elif way == "shared":
            options.add_initializer("w", FIVES)
        elif way == "file in memory":
            options.add_external_initializers_from_files_in_memory(["m.data"], [fives], [64])
        else:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(tmp_path / "other"))
        return options

    assert_runs_as_in_onnxruntime(source, make_options)


def test_other_options_do_not_stop_the_rewrites_or_leave_files(model, opened, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    profile = unpool.session(model, [CPU], options).end_profiling()
    assert "MaxUnpool" not in opened[0]
    assert [path.name for path in tmp_path.iterdir()] == [profile]


@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_model_past_protobufs_limit(has_temporary_folder, model, opened, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    if has_temporary_folder:
        scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(model_files, "_PROTOBUF_LIMIT", 1)
    assert_runs_as_in_onnxruntime(save_external(model))
    assert ("MaxUnpool" not in opened[-1]) == has_temporary_folder
    assert not list(scratch.glob("*"))


def test_a_failed_rewrite_is_logged_and_the_original_runs(model, monkeypatch, caplog):
    def rename_operators(model, *_):
        for node in model.graph:
            node.op_type = "Unknown"

    for rewrite in rename_operators, lambda *_: 1 / 0:
        caplog.clear()
        monkeypatch.setattr(preparation, "rewrite_for", rewrite)
        assert_runs_as_in_onnxruntime(model.SerializeToString())
        assert "without unpool's optimizations" in caplog.text


def test_missing_weights_are_named(model):
    source = save_external(model)
    Path("m.data").unlink()
    with pytest.raises(unpool.UnpoolError, match=r"m\.data', which is missing"):
        unpool.session(source, [CPU])


@pytest.mark.parametrize("feed", [{"x": X[0]}, {}])
def test_errors_pickle_with_their_type(feed, model):
    with pytest.raises(unpool.UnpoolError) as raised:
        unpool.session(model, [CPU]).run(None, feed)
    loaded = pickle.loads(pickle.dumps(raised.value))
    assert type(loaded) is type(raised.value) and loaded.args == raised.value.args


def test_a_rewritten_model_takes_the_memory_of_a_plain_one(model):
    size = 128 << 20
    weight = numpy_helper.from_array(np.ones((4, size // 64), np.float32))
    for i in range(4):
        model.graph.initializer.append(weight)
        model.graph.initializer[-1].name = f"m{i}"
        model.graph.node.append(helper.make_node("MatMul", ["y", f"m{i}"], [f"z{i}"]))
        model.graph.output.append(helper.make_tensor_value_info(f"z{i}", 1, None))
    onnx.save(model, "m.onnx")

    def peak_and_kept(opener):
        code = f"""if True:
            import onnxruntime, unpool.ort.inference
            session = {opener}("m.onnx", providers=["{CPU}"])
            status = dict(line.split(":") for line in open("/proc/self/status"))
            print(status["VmHWM"], status["VmRSS"])"""
        return np.array(subprocess.check_output([sys.executable, "-c", code]).split()[::2], float)

    ours, plain = peak_and_kept("unpool.session"), peak_and_kept("onnxruntime.InferenceSession")
    assert all(ours < 1.2 * plain)
