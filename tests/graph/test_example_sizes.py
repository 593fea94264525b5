"""Made-up inputs stay small enough for a model that enlarges them."""

import pytest

import unpool
from onnx_text import parse
from unpool.graph.example_sizes import example_halvings
from unpool.passes.precision.ranges import random_feed


def decoder(shape, scales):
    return parse(f"""g (float[{shape}] x) => (float[{",".join("?" * len(scales))}] y) {{
        s = Constant<value_floats={[float(n) for n in scales]}>() y = Resize(x, , s) }}""")


@pytest.mark.parametrize(
    ("shape", "scales", "expected"),
    [
        ("n,64,d,h,w", (1, 1, 8, 8, 8), (2, 64, 4, 6, 4)),
        ("n,d,h,w,64", (1, 8, 8, 8, 1), (2, 6, 4, 6, 64)),
        ("1,512,h,w", (1, 1, 8, 8), (1, 512, 32, 48)),
        ("1,680,h,w", (1, 1, 16, 16), (1, 680, 4, 6)),
        ("n,3,h,w", (1, 1, 8, 8), (2, 3, 32, 48)),
        ("n,1024,d,h,w", (1, 1, 1, 1, 1), (2, 1024, 32, 48, 32)),  # it may be a U-Net
        ("n,64,64,64", (1, 1, 8, 8), (2, 64, 64, 64)),
    ],
)
def test_only_a_model_that_makes_its_input_huge_gets_a_smaller_one(shape, scales, expected):
    assert random_feed(decoder(shape, scales))["x"].shape == expected


def test_verify_varies_the_smaller_sizes(monkeypatch):
    monkeypatch.setattr("unpool.graph.example_sizes._MOST_ELEMENTS", 1)
    monkeypatch.setattr("unpool.graph.example_sizes._WANTED_ELEMENTS", 4096)
    model = decoder("n,1,h,w", (1, 1, 4, 4))
    assert example_halvings(model) == 2
    result = unpool.verify(model, model, providers=["CPUExecutionProvider"])
    assert result
    assert all(label in str(result) for label in ("2x1x8x12", "3x1x9x13", "1x1x16x20"))
