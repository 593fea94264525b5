"""`UnpoolNode` and `make_node`."""

import onnx_ir as ir
import pytest

from unpool import UnpoolError
from unpool.graph.nodes import UnpoolNode, Window, make_node

POOL = {"spatial_rank": 2, "kernel_shape": [3, 2]}


def tensor(*shape, dtype=ir.DataType.FLOAT):
    return ir.Value(type=ir.TensorType(dtype), shape=ir.Shape(shape))


def test_defaults_are_filled_in():
    node = make_node("IndexedMaxPool", [tensor("n", 9, 8, 3)], POOL | {"inner_axes": 1})
    view = UnpoolNode(node)
    assert view.windows == [Window(3, 3, 1, 0, 0), Window(2, 2, 1, 0, 0)]
    assert view.window_attributes["pads"] == [0, 0, 0, 0]
    assert (view.layout, view.spatial((1, 9, 8, 3))) == ((2, 1), (9, 8))
    assert view.y.shape == ir.Shape(["n", 3, 4, 3])


def test_inputs_may_be_named_and_absent_in_the_middle():
    x = tensor(1, 4, 5, 6)
    inputs = {"x": x, "residual": x}
    node = make_node("FusedRemap", inputs, {"spatial_rank": 2, "channels": 4})
    assert list(node.inputs) == [x, None, None, x]
    assert UnpoolNode(node).inputs == inputs


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("Other", [tensor(1, 4, 4)], "no such operator"),
        ("IndexedUnpool", [tensor(1, 4, 4)], "missing: 'indices'"),
        ("IndexedUnpool", [tensor(1, 4, 4), tensor(1, 4, 4)], "'indices' must be int64"),
        ("IndexedMaxPool", {"image": tensor(1, 4, 4)}, "no input 'image'"),
        ("IndexedMaxPool", [tensor(1, 4, 4, dtype=ir.DataType.BOOL)], "does not take bool"),
        ("IndexedMaxPool", [tensor(1, 2, 4)], "does not fit"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(op, inputs, message):
    with pytest.raises(UnpoolError, match=message):
        make_node(op, inputs, POOL)
    assert not any(value.uses() for value in inputs if isinstance(value, ir.Value))


def test_match_passes_over_other_and_malformed_nodes():
    node = make_node("IndexedMaxPool", [tensor(1, 4, 4)], POOL)
    assert UnpoolNode.match(node, "IndexedMaxPool") and not UnpoolNode.match(node, "BorderPad")
    del node.attributes["kernel_shape"]
    assert UnpoolNode.match(node) is None
