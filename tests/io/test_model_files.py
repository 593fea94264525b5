"""Opening and saving files, and the `convert` command."""

import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import unpool
from converting import assert_same, parse, random, run
from unpool import UnpoolError
from unpool.commands import main as cli
from unpool.io import model_files, weights, wire

X = random(1, 4, 64, 64)


def small_model(seed=0):
    """With weights in an initializer, a Constant and a function's Constant."""
    model = parse("""
        g (float[1,4,64,64] x) => (float[1,4,32,32] y) {
            c = Constant<value_float=0.0>()  t = local.Shift(x)  s = Sum(t, w, c)
            [pool] y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)
        }
        <domain: "local", opset_import: ["": 18]>
        Shift (x) => (y) { c = Constant<value_float=0.0>()  y = Add(x, c) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X + seed, "w"))
    for node in (model.graph.node[0], model.functions[0].node[0]):
        tensor = onnx.numpy_helper.from_array(X * 3, "c")
        node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", tensor))
    return model


def save_external(path, seed=0, location="weights.bin"):
    onnx.save(
        small_model(seed),
        path,
        save_as_external_data=True,
        location=location,
        convert_attribute=True,
    )
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_runs(path, seed=0):
    onnx.checker.check_model(path)
    assert_same(run(onnx.load(path), X), run(small_model(seed), X))


def test_weights_of_every_kind_survive(tmp_path):
    model = small_model()
    arrays = [X.astype(t) for t in (np.float16, ml_dtypes.bfloat16, ml_dtypes.int4, bool)]
    tensors = [onnx.numpy_helper.from_array(np.tile(a, 3), f"t{i}") for i, a in enumerate(arrays)]
    tensors += [
        onnx.helper.make_tensor("floats", onnx.TensorProto.FLOAT, X.shape, X.ravel()),
        onnx.helper.make_tensor("ints", onnx.TensorProto.INT64, [20000], range(20000)),
        onnx.helper.make_tensor("words", onnx.TensorProto.STRING, [2], [b"a" * 20000, b"b"]),
    ]
    tensors[0].doc_string = "about"
    model.graph.initializer.extend(tensors)
    model_files.save(model_files.load(model.SerializeToString()), tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    for old, new in zip(model.graph.initializer, saved.graph.initializer, strict=True):
        assert (old.name, old.doc_string) == (new.name, new.doc_string)
        assert_same([onnx.numpy_helper.to_array(new)], [onnx.numpy_helper.to_array(old)])
    assert_runs(tmp_path / "m.onnx")


@pytest.mark.parametrize(("external", "share"), [(False, 1.2), (True, 0.3)])
def test_weights_are_not_copied_in_memory(external, share, tmp_path):
    model, size = small_model(), 32 << 20
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(size, np.uint8), "big"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
    convert = unpool.convert
    tracemalloc.start()
    convert(tmp_path / "m.onnx", tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < share * size


def test_external_weights_go_with_the_output(tmp_path):
    source = save_external(tmp_path / "my model.onnx")
    before = contents(tmp_path)
    (tmp_path / "else where").mkdir()
    for _ in range(2):
        unpool.convert(source, tmp_path / "else where" / "m.onnx")
    assert sorted(os.listdir(tmp_path / "else where")) == ["m.onnx", "m.onnx.data"]
    assert before.items() <= contents(tmp_path).items()
    assert_runs(tmp_path / "else where" / "m.onnx")


def test_save_names_the_data_file_that_it_wrote(tmp_path):
    out = tmp_path / "out.onnx"
    assert model_files.save(model_files.load(small_model()), out) is None
    for seed, name in enumerate(["out.onnx.data", "out.onnx.1.data"]):
        source = save_external(tmp_path / f"{seed}.onnx", seed, f"{seed}.bin")
        assert model_files.save(model_files.load(source), out) == tmp_path / name
        assert_runs(out, seed)


@pytest.mark.parametrize("kind", ["proto", "ir", "ir with external weights"])
def test_a_model_in_memory_is_loaded_as_a_copy(kind, tmp_path):
    source = proto = small_model()
    proto.graph.initializer.append(onnx.helper.make_tensor("words", 8, [1], [b"a"]))
    if kind == "ir":
        source = ir.from_proto(proto)
    elif kind != "proto":
        source = model_files.load(save_external(tmp_path / "m.onnx"))

    def snapshot():
        if kind == "proto":
            return proto.SerializeToString()
        names = [tensor.name for tensor, _ in weights.slots(source)]
        return names, ir.to_proto(source).SerializeToString()

    before, model = snapshot(), model_files.load(source)
    for value in list(model.graph.initializers.values()):
        value.name += "_renamed"
    model_files.save(model, tmp_path / "out.onnx")
    model.graph.inputs[0].dtype = ir.DataType.DOUBLE
    assert snapshot() == before
    assert_runs(tmp_path / "out.onnx")


def test_floats_that_are_partly_packed_are_all_read():
    def field(number, payload):
        return bytes([number * 8 + 2]) + wire._varint(len(payload)) + payload

    values = np.arange(5000, dtype=np.float32)
    tensor = onnx.TensorProto(name="mixed", data_type=1, dims=[5000]).SerializeToString()
    tensor += field(4, values[:-1].tobytes()) + b"\x25" + values[-1].tobytes()
    model = model_files.load(small_model().SerializeToString() + field(7, field(5, tensor)))
    assert_same([model.graph.initializers["mixed"].const_value.numpy()], [values])


def terminate_in_a_thread(code, *arguments, **keywords):
    """Run the `work` that `code` defines in a thread, where `terminate()` ends the process."""
    start = """if True:
        import os, signal, sys, threading, time
        def terminate(*_):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        """
    end = "\nthreading.Thread(target=work).start()"
    process = subprocess.run([sys.executable, "-c", start + code + end, *arguments], **keywords)
    assert process.returncode == -signal.SIGTERM


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize("step", ["_write_data", "_write"])
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_sigterm_leaves_everything_as_it_was(step, has_unnamed_files, tmp_path):
    source = save_external(tmp_path / "m.onnx")
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    before = contents(tmp_path)
    code = f"""
        from unpool.io import model_files
        model_files.{step} = terminate
        os.O_TMPFILE *= {has_unnamed_files}  # Without it, the folder cannot be opened to write.
        def work(): model_files.save(model_files.load(sys.argv[1]), sys.argv[2])"""
    terminate_in_a_thread(code, source, tmp_path / "out.onnx")
    assert eventually(lambda: not list(tmp_path.glob(".*")))
    assert contents(tmp_path) == before


def test_saving_works_on_a_file_system_without_unnamed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", 0)
    unpool.convert(save_external(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "out.onnx", "out.onnx.data", "weights.bin"]
    assert_runs(tmp_path / "out.onnx")


def test_sigterm_leaves_no_temporary_copy_of_a_model_that_is_being_opened(tmp_path):
    (scratch := tmp_path / "a $b").mkdir()
    code = """
        import unpool.ort.inference
        def create(self, candidate, others):
            assert candidate.model.startswith(os.environ["TMPDIR"])
            terminate()
        unpool.ort.inference.Session._create = create
        def work(): unpool.session(sys.argv[1], ["CPUExecutionProvider"])"""
    environment = os.environ | {"TMPDIR": str(scratch)}
    terminate_in_a_thread(code, save_external(tmp_path / "m.onnx"), env=environment)
    assert eventually(lambda: not list(scratch.glob("unpool-*")))


def test_converting_in_place_leaves_external_weights_alone(tmp_path, monkeypatch):
    source = save_external(tmp_path / "m.onnx")
    source.chmod(0o600)
    monkeypatch.chdir(tmp_path)
    assert unpool.convert(source, "m.onnx").replaced
    assert sorted(os.listdir()) == ["m.onnx", "weights.bin"]
    assert source.stat().st_mode & 0o777 == 0o600
    assert_runs(source)


def test_another_models_data_file_is_not_overwritten(tmp_path):
    other = save_external(tmp_path / "other.onnx", seed=1, location="out.onnx.data")
    unpool.convert(save_external(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert_runs(other, seed=1)
    assert_runs(tmp_path / "out.onnx")


def test_weights_past_protobufs_limit_become_external(tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "_PROTOBUF_LIMIT", X.nbytes)
    unpool.convert(small_model().SerializeToString(), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < X.nbytes
    assert_runs(tmp_path / "m.onnx")


@pytest.mark.parametrize("external", [False, True])
def test_a_full_disk_leaves_everything_as_it_was(external, tmp_path, monkeypatch):
    def fail(tensor, file):
        raise OSError(28, "No space left on device")

    onnx.save(small_model(), tmp_path / "m.onnx", save_as_external_data=external)
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    before = contents(tmp_path)
    monkeypatch.setattr(weights, "write", fail)
    with pytest.raises(UnpoolError, match="No space left"):
        unpool.convert(tmp_path / "m.onnx", tmp_path / "out.onnx")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [("no/m.onnx", "no folder"), (".", "is a folder"), ("weights.bin", "own weights")],
)
def test_unwritable_outputs(name, message, tmp_path):
    source = save_external(tmp_path / "m.onnx")
    before = contents(tmp_path)
    with pytest.raises(UnpoolError, match=message):
        unpool.convert(source, tmp_path / name)
    assert contents(tmp_path) == before


def newer():
    model = small_model()
    model.opset_import.add(domain="ai.unpool", version=2)
    return model.SerializeToString()


BAD = {
    "is empty": b"",
    "is truncated": small_model().SerializeToString()[:-30000],
    "not an ONNX model": b"<!DOCTYPE html><html>Not found</html>",
    "PyTorch checkpoint": b"PK\x03\x04",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "no graph": b"\x08\x0a",
    "upgrade unpool": newer(),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_are_named(message, tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(BAD[message])
    assert cli.main(["convert", str(tmp_path / "m.onnx")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "m.onnx" in line
    assert os.listdir(tmp_path) == ["m.onnx"]


def test_bad_paths_are_named(tmp_path):
    for source, message in [
        (tmp_path / "no", "does not exist"),
        (tmp_path, "a folder"),
        (3, "path"),
    ]:
        with pytest.raises(UnpoolError, match=message):
            model_files.load(source)


def test_bad_external_weights_are_named(tmp_path):
    (tmp_path / "models").mkdir()
    source, data = save_external(tmp_path / "models" / "m.onnx"), tmp_path / "models/weights.bin"

    def refused(source, message):
        with pytest.raises(UnpoolError, match=rf"weights\.bin.*{message}"):
            model_files.load(source)

    refused(source.read_bytes(), "give its path")
    moved = data.rename(tmp_path / "moved")
    refused(source, "missing")
    data.symlink_to(moved)
    refused(source, "outside its folder")
    moved.replace(data)
    os.truncate(data, 1000)
    refused(source, "truncated")


def test_damaged_files_convert_or_are_refused(tmp_path):
    model = parse("""g (float[n,3,h,8] x) => (float[?,?,?,?] y)
        <int64[8] pads = {0,0,1,1,0,0,1,1}, float[4] scales = {1,1,2,2}> {
            a = Pad<mode="reflect">(x, pads)  b = Resize(a, , scales)  size = Shape(b)
            c, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
            d = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(c, i, size)  y = GlobalMaxPool(d)
        }""")
    data, rng, refused = (
        np.frombuffer(model.SerializeToString(), np.uint8),
        np.random.default_rng(0),
        0,
    )
    for _ in range(400):
        damaged = data.copy()
        damaged[rng.integers(data.size)] = rng.integers(rng.choice([12, 256]))
        try:
            unpool.convert(damaged.tobytes(), tmp_path / "m.onnx")
        except UnpoolError:
            refused += 1
    assert 0 < refused < 400


def test_command_writes_a_sibling_and_reports(tmp_path, capsys):
    model = small_model()
    model.graph.node[-1].attribute.append(onnx.helper.make_attribute("pads", [2, 0, 0, 0]))
    model.graph.node[-1].name = "pool\n\x1b[2J"
    onnx.save(model, tmp_path / "a b.onnx")
    assert cli.main(["convert", str(tmp_path / "a b.onnx")]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "replaced 0, left 1",
        r"  max_pool: left 'pool\n\x1b[2J': a window can lie wholly in the padding",
        f"wrote '{tmp_path}/a b.unpool.onnx'",
    ]


def test_command_needs_no_pytorch(tmp_path):
    onnx.save(small_model(), tmp_path / "m.onnx")
    code = "import sys; sys.modules['torch'] = None; import unpool.__main__"
    arguments = [
        "convert",
        tmp_path / "m.onnx",
        "--target",
        "portable",
        "--ops",
        "max_pool",
        "--json",
    ]
    output = subprocess.check_output([sys.executable, "-c", code, *arguments])
    assert json.loads(output)["kept"] == 1  # TensorRT takes this pool as it is.
    assert_runs(tmp_path / "m.portable.onnx")


def test_an_unsorted_model_in_memory_is_told_to_be_sorted():
    text = "g (float[2] x) => (float[2] y) { y = Relu(m) m = Abs(x) }"
    model = ir.from_proto(
        onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]>' + text)
    )
    with pytest.raises(UnpoolError, match=r"call model\.graph\.sort\(\)"):
        model_files.load(model)
