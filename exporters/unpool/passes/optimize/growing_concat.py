"""Letting the concatenation of a dense block grow in place.

    before:  b = Convolution(concat(x, a));  c = Convolution(concat(x, a, b));  concat(x, a, b, c)
    after:   all = concat(x, a, room for b and c);  b = Convolution(first channels of all)
             all = WriteChannels(all, b);  c = Convolution(first channels of all);  ...

Each part is then copied once, and not once for each later layer. Only a kernel that cuDNN compiles
reads some channels of a tensor as fast as all of them, so this needs static shapes.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph.nodes import UnpoolNode
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass
from unpool.passes.optimize.edits import replace_node

_ATTRIBUTES = {"spatial_rank", "inner_axes", "channels", "skip_channels", "extra_channels"}
_ATTRIBUTES |= {"activation", "skip_activation", "extra_activations"}
_VECTOR = 8  # channels


class _Part(NamedTuple):
    channels: int
    activation: int
    coefficients: ir.Value | None


class _Concat(NamedTuple):
    view: UnpoolNode
    parts: list[_Part]
    key: tuple[Hashable, ...]  # for each part; equal for parts that give the same values

    @property
    def channels(self) -> int:
        return sum(part.channels for part in self.parts)


class GrowConcatInPlace(Pass):
    """Rewrite each chain of concatenations in which the next has one more part."""

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        chains: dict[Hashable, list[_Concat]] = {}  # by the key of the last so far
        for node in model.graph:
            if (view := UnpoolNode.match(node, "FusedRemap")) and (concat := _read(shapes, view)):
                before = chains.get(concat.key[:-1])
                chain = chains.pop(concat.key[:-1]) if before and _has_room(before[-1]) else []
                chains.setdefault(concat.key, [*chain, concat])
        # The first node also writes zeros into the room, which two concatenations do not repay.
        found = [chain for chain in chains.values() if len(chain) > 2]
        for chain in found:
            _rewrite(model, chain)
        return len(found)


def _read(shapes: ShapeAnalysis, view: UnpoolNode) -> _Concat | None:
    """Return the parts of a node that only concatenates whole tensors, each with its stage."""
    given, inputs = view.attributes, view.inputs
    is_plain = {name for name, value in given.items() if np.any(value)} <= _ATTRIBUTES
    if not is_plain or view.inner_axes != 1 or "skip" not in inputs:
        return None
    extras = list(given.get("extra_channels", []))
    names = ["x", "skip", *(f"extra{i + 1}" for i in range(len(extras)))]
    rows = ["coefficients", *(f"{name}_coefficients" for name in names[1:])]
    counts = [given["channels"], given["skip_channels"], *extras]
    activations = [given.get("activation", 0), given.get("skip_activation", 0)]
    activations += given.get("extra_activations", [0] * len(extras))
    if not inputs.keys() <= {*names, *rows}:
        return None
    parts, keys = [], []
    for name, count, activation, row in zip(names, counts, activations, rows, strict=True):
        constant = shapes.constant(inputs[row]) if row in inputs else np.empty(0)
        stored = (shapes[inputs[name]].shape or [None])[-1]
        if constant is None or stored != count or count % _VECTOR:
            return None
        parts.append(_Part(count, activation, inputs.get(row)))
        keys.append((inputs[name], activation, constant.tobytes()))
    return _Concat(view, parts, tuple(keys))


def _has_room(concat: _Concat) -> bool:
    """Return whether all that reads a concatenation would be as fast with more channels in it."""

    def takes_more(node: ir.Node, position: int) -> bool:
        reader = UnpoolNode.match(node, "Convolution")
        if reader is None or position > 0:
            return False
        given = reader.attributes
        is_compiled = given["timed"] and "expected_size" in given and "transposed" not in given
        return is_compiled and given["groups"] == 1 and (given["float16"] or given["tf32"])

    y = concat.view.y
    return not y.is_graph_output() and all(takes_more(*use) for use in y.uses())


def _rewrite(model: ir.Model, chain: list[_Concat]) -> None:
    first, total = chain[0].view, chain[-1].channels
    for concat in chain[:-1]:
        concat.view.y.shape = None
        for reader in concat.view.y.consumers():
            reader.attributes.add(ir.AttrInt64("stored_channels", total))
    first.node.attributes.add(ir.AttrInt64("output_channels", total))
    whole, layout = first.y, {"spatial_rank": first.spatial_rank, "inner_axes": 1}
    for concat in chain[1:]:
        # An earlier chain may have replaced the part's value, so it is read from the node again.
        part, view = concat.parts[-1], UnpoolNode(concat.view.node)
        inputs = {"x": whole, "part": view.inputs[f"extra{len(concat.parts) - 2}"]}
        attributes = {
            "first_channel": concat.channels - part.channels,
            "activation": part.activation,
        }
        whole = replace_node(
            model,
            view.node,
            "WriteChannels",
            inputs | {"coefficients": part.coefficients},
            layout | attributes,
        ).y
