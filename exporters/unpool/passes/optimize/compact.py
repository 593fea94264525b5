"""Where a pool's indices only go back to the pool's own plane, a byte each replaces eight."""

import math

import onnx_ir as ir

from unpool.graph.analysis.fact import Shape
from unpool.graph.analysis.facts import Facts
from unpool.graph.nodes import attributes_of
from unpool.passes.optimize.edits import inputs_of, is_valid_node, replace

_READERS = {"IndexedUnpool": "CompactUnpool", "IndexedMaxPoolGrad": "CompactMaxPoolGrad"}
_WINDOW = ("kernel_shape", "strides", "pads", "dilations")
_MOST_TAPS = 256


def _window(node: ir.Node) -> dict[str, list[int]]:
    given = attributes_of(node)
    rank, kernel = given["spatial_rank"], given["kernel_shape"]
    defaults = kernel, kernel, [0] * 2 * rank, [1] * rank
    return {name: given.get(name, value) for name, value in zip(_WINDOW, defaults, strict=True)}


def _layout(node: ir.Node) -> tuple[int, int]:
    given = attributes_of(node)
    return given["spatial_rank"], given.get("inner_axes", 0)


def _spatial(facts: Facts, value: ir.Value, rank: int, inner_axes: int) -> Shape | None:
    shape = facts[value].shape
    return shape and shape[: len(shape) - inner_axes][-rank:]


def _takes_codes(facts: Facts, reader: ir.Node, index: int, pool: ir.Node) -> bool:
    if index != 1 or reader.graph is not pool.graph or not is_valid_node(reader, *_READERS):
        return False
    # A size that comes from the reader's own window needs that window to stay.
    keeps_window = reader.op_type == "IndexedMaxPoolGrad" or (
        len(inputs_of(reader)) == 2 and "output_size" not in reader.attributes
    )
    if keeps_window and (
        "kernel_shape" not in reader.attributes or _window(reader) != _window(pool)
    ):
        return False
    ends = inputs_of(pool)[0], reader.outputs[0]
    sizes = [_spatial(facts, value, *_layout(pool)) for value in ends]
    return _layout(reader) == _layout(pool) and facts.agree(*sizes)


def compact_indices(model: ir.Model) -> int:
    count, facts = 0, Facts(model)
    for pool in list(model.graph):
        if not is_valid_node(pool, "IndexedMaxPool") or len(pool.outputs) < 2:
            continue
        (x,), indices, window = inputs_of(pool), pool.outputs[1], _window(pool)
        uses = list(indices.uses())
        if (
            x.shape is None
            or len(x.shape) <= _layout(pool)[0]  # codes are packed along the channel axis
            or math.prod(window["kernel_shape"]) > _MOST_TAPS
            or indices.is_graph_output()
            or not uses
            or not all(_takes_codes(facts, reader, index, pool) for reader, index in uses)
        ):
            continue
        attributes = attributes_of(pool)
        del attributes["return_indices"]
        indices.dtype = ir.DataType.INT64
        replace(model, pool, "CompactMaxPool", [x], attributes)
        for reader, _ in uses:
            op = _READERS[reader.op_type]
            replace(model, reader, op, inputs_of(reader), attributes_of(reader) | window)
        count += 1
    return count
