"""`convert`, `verify` and `build`, from a stock file to a checked deployment."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import unpool
from onnx_text import parse
from unpool import native, trt
from unpool.commands.main import main
from unpool.io import model_files

WEIGHTS = ", ".join(f"{w:.3f}" for w in np.random.default_rng(0).standard_normal(4 * 4 * 9) / 6)
STOCK = f"""g (float[1, 4, h, w] x) => (float[1, 4, h, w] y)
  <float[4, 4, 3, 3] k = {{{WEIGHTS}}}> {{
  c = Conv<pads=[1, 1, 1, 1]>(x, k) r = Relu(c) size = Shape(r)
  [pool] p, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
  [unpool] u = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i, size)
  y = Conv<pads=[1, 1, 1, 1]>(u, k) }}"""
# It overflows in float16 on pixels, but not on the random inputs that are measured.
OVERFLOWS = """g (float[1, 8] x) => (float[1, 8] y) <float c = {500}> {
  a = Mul(x, c) y = Div(a, c) }"""
RANGE = ["--minShapes=x:1x4x8x8", "--optShapes=x:1x4x16x24", "--maxShapes=x:1x4x32x32"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in ("m.onnx", STOCK), ("overflows.onnx", OVERFLOWS):
        model = parse(text)
        del model.opset_imports[native.DOMAIN]
        model_files.save(model, name)
    np.save("x.npy", np.random.default_rng(0).standard_normal((8, 4, 16, 24), np.float32))
    np.save("pixels.npy", np.full((1, 8), 255, np.float32))

    def run(*arguments, status=0):
        assert main(arguments) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def builder():
    if reason := trt.status().cannot_build:
        pytest.skip(f"no engine can be built here: {reason}")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("unpool ")


def test_convert_casts_checks_and_says_how_to_open_the_file(command):
    text = command("convert", "m.onnx", "--fp16", "--verify")
    for part in "replaced 2", "float16: cast 5", "passed: ", "unpool.session('m.unpool.onnx')":
        assert part in text
    assert "uninstall" not in text or native.cuda_device()
    assert "unpool.session" not in command("convert", "m.onnx", "--target", "portable")
    arguments = "--int8", "--calibration", "x.npy", "--verify", "--json"
    report = json.loads(command("convert", "m.onnx", *arguments))
    assert report["verification"]["passed"] and report["notes"][0].startswith("int8: ")


def test_a_conversion_that_fails_its_check_writes_nothing(command, tmp_path):
    before = (tmp_path / "overflows.onnx").read_bytes()
    arguments = "convert", "overflows.onnx", "-o", "overflows.onnx", "--fp16", "--verify"
    text = command(*arguments, "--inputs", "pixels.npy", status=1)
    assert "nothing was written" in text and "--calibration" in text
    assert (tmp_path / "overflows.onnx").read_bytes() == before
    assert "passed" in command(*arguments, "--calibration", "pixels.npy")


def test_a_dry_run(command, builder, tmp_path):
    files = set(tmp_path.iterdir())
    text = command("convert", "m.onnx", "--dry-run")
    assert "would replace 'unpool' with IndexedUnpool" in text and "takes the result" in text
    text = command("convert", "m.onnx", "--dry-run", "--ops", "reflection_pad")
    assert "TensorRT refuses the result" in text and "1 MaxUnpool node ('unpool')" in text
    assert set(tmp_path.iterdir()) == files


@pytest.mark.parametrize("flags", [["--fp16"], ["--bf16"], ["--int8", "--calibration", "x.npy"]])
def test_build_is_the_whole_job(command, builder, flags, tmp_path, caplog):
    text = command("build", "m.onnx", *RANGE, *flags, "--verify")
    assert "so it is converted" in caplog.text and " nodes" in caplog.text
    assert "1x4x16x24" in text and "1x4x8x8" in text and "passed: " in text
    assert ("engine itself was not checked" in text) == bool(trt.status().cannot_run)
    assert b"Unpool" in (tmp_path / "m.engine").read_bytes()


@pytest.mark.parametrize("gain", [1, -1])
def test_build_checks_a_mock_of_the_engine(command, builder, gain, monkeypatch):
    session, port = unpool.session("m.onnx"), {"dtype": np.dtype("f"), "on_host": False}
    engine = SimpleNamespace(
        inputs={"x": SimpleNamespace(shape=(1, 4, -1, -1), **port)},
        shape_range=lambda _: [(1, 4, 8, 8), (1, 4, 16, 24), (1, 4, 32, 32)],
        run=lambda feed: {"y": gain * session.run(None, feed)[0]},
    )
    monkeypatch.setattr(trt, "status", lambda: SimpleNamespace(cannot_run=None))
    monkeypatch.setattr(trt, "Engine", lambda *_, **__: engine)
    text = command("build", "m.onnx", *RANGE, "--fp16", "--verify", status=int(gain < 0))
    assert "TensorRT  1x4x32x32" in text and ("but it differs" in text) == (gain < 0)


def test_build_stops_at_a_mismatch(command, builder, tmp_path):
    arguments = "build", "overflows.onnx", "--fp16", "--verify", "--inputs", "pixels.npy"
    assert "no engine was built" in command(*arguments, status=1)
    assert not (tmp_path / "overflows.engine").exists()


def test_verify_at_given_shapes_as_json(command):
    shapes = "--shapes", "x:1x4x5x7", "--shapes=x:1x4x6x6"
    result = json.loads(command("verify", "m.onnx", "m.onnx", "--provider=cpu", "--json", *shapes))
    assert result["passed"] and [c["shapes"] for c in result["checks"]] == ["1x4x5x7", "1x4x6x6"]
    assert result["checks"][0]["outputs"][0]["compared"] == 140
    for spec, message in [
        ("z:1x4x5x7", "by the inputs' names ['x']"),
        ("x:1x3x5x7", "must be [1, 4, 'h', 'w']"),
        ("x=1x4", "--shapes takes NAME:"),
    ]:
        assert message in command("verify", "m.onnx", "m.onnx", "--shapes", spec, status=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--int8"], "--calibration"), (["--inputs", "x.npy"], "only by --verify")],
)
def test_options_that_do_not_fit(command, flags, message):
    assert message in command("convert", "m.onnx", *flags, status=1)
