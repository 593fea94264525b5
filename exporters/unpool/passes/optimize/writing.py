"""Writing a chain into the graph, as fused operators."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from unpool.graph.builder import Builder
from unpool.passes.optimize.chains import Chain, Gate, Move, Stage

_PLAIN_NAMES = {"codes": "indices", "window_pads": "pads"}  # FusedUnpool's, and IndexedUnpool's


class ChainWriter:
    """Writes chains. Copies of one chain share their coefficients, and so a norm's statistics."""

    def __init__(self) -> None:
        # Codes and sizes that were replaced after a chain took hold of them.
        self.moved: dict[ir.Value, ir.Value] = {}
        self._coefficients: dict[tuple[Any, bytes], ir.Value] = {}

    def write(self, build: Builder, chain: Chain) -> ir.Value:
        """Return a new value that holds the chain's result."""
        if chain.move and chain.move.is_unpool and replace(chain, move=None).is_one_stage:
            return self._plain_unpool(build, chain, chain.move)
        inputs, attributes = self._operands(build, chain)
        attributes |= chain.pad or {}
        if chain.output_channels:
            attributes["output_channels"] = chain.output_channels
        op = "FusedUnpool" if chain.move and chain.move.is_unpool else "FusedRemap"
        return build.ours(op, inputs, attributes).outputs[0]

    def coefficients(self, build: Builder, stage: Stage, channels: int) -> ir.Value:
        """Return a stage's coefficients: a constant, or those of its norm or gate."""
        rows = stage.rows(channels)
        key = stage.norm, rows.tobytes()
        if key not in self._coefficients:
            value = build.constant(rows)
            if norm := stage.norm:
                inputs, attributes = self._operands(build, norm.of)
                op = "GateCoefficients" if isinstance(norm, Gate) else "NormCoefficients"
                if not isinstance(norm, Gate):
                    attributes |= {"groups": norm.groups, "epsilon": [norm.epsilon]}
                    attributes |= {"include_stage": 1} if norm.includes_stage else {}
                value = build.ours(op, inputs | {"affine": value}, attributes).outputs[0]
            self._coefficients[key] = value
        return self._coefficients[key]

    def means(self, build: Builder, chain: Chain) -> ir.Value:
        """Return the mean of each plane of a chain's result, without storing that."""
        return build.ours("ChannelMeans", *self._operands(build, chain)).outputs[0]

    def shape(self, build: Builder, chain: Chain) -> ir.Value | None:
        """Return the shape of a chain's result, computed from that of its source, if it can be."""
        size, move = build.shape(chain.source, 2), chain.move.attributes if chain.move else {}
        if chain.move and "size" in chain.move.inputs:
            size = self._current(chain.move.inputs["size"])
        elif "crops" in move:
            size = build.op("Sub", build.op("Mul", size, move["blocks"]), _totals(move["crops"]))
        elif "output_size" in move:
            return None
        elif "scales" in move:
            size = build.op("Mul", size, move["scales"])
            size = build.op("Div", size, move.get("scale_divisors", 1))
        if chain.pad:
            size = build.op("Add", size, _totals(chain.pad["pads"]))
        channels = [chain.output_channels or chain.total_channels]
        return build.op("Concat", build.shape(chain.source, 0, 1), channels, size, axis=0)

    def _plain_unpool(self, build: Builder, chain: Chain, move: Move) -> ir.Value:
        """With nothing after an unpool, its own kernel and a pass over its input are faster."""
        before = replace(chain, move=None)
        inputs = {"x": chain.source if before.is_source else self.write(build, before)}
        inputs |= {_PLAIN_NAMES.get(k, k): self._current(v) for k, v in move.inputs.items()}
        attributes = {_PLAIN_NAMES.get(k, k): v for k, v in move.attributes.items()}
        attributes |= {"spatial_rank": chain.rank, "compact": 1}
        return build.ours("IndexedUnpool", inputs, attributes).outputs[0]

    def _current(self, value: ir.Value) -> ir.Value:
        return self.moved.get(value, value)

    def _operands(self, build: Builder, chain: Chain) -> tuple[dict[str, ir.Value], dict[str, Any]]:
        """Return the inputs and attributes for everything before the pad."""
        inputs = {"x": chain.source}
        attributes: dict[str, Any] = {"spatial_rank": chain.rank, "channels": chain.channels}
        stages = [("", chain.pre, chain.channels), ("post_", chain.post, chain.total_channels)]
        if chain.move:
            inputs |= {name: self._current(value) for name, value in chain.move.inputs.items()}
            attributes |= chain.move.attributes
        for skip in chain.skips[:1]:
            inputs["skip"] = skip.source
            attributes |= {"skip_channels": skip.channels, "skip_first": int(chain.skip_first)}
            stages.append(("skip_", skip.pre, skip.channels))
        for number, extra in enumerate(chain.skips[1:], 1):
            inputs[f"extra{number}"] = extra.source
            if extra.pre.has_coefficients:
                rows = self.coefficients(build, extra.pre, extra.channels)
                inputs[f"extra{number}_coefficients"] = rows
            attributes.setdefault("extra_channels", []).append(extra.channels)
            attributes.setdefault("extra_activations", []).append(extra.pre.activation)
        if any(firsts := [part.first_channel for part in (chain, *chain.skips)]):
            attributes["first_channels"] = firsts
        for prefix, stage, channels in stages:
            if stage.has_coefficients:
                inputs[f"{prefix}coefficients"] = self.coefficients(build, stage, channels)
            if stage.residual:
                inputs[f"{prefix}residual"] = stage.residual
            if stage.activation:
                attributes[f"{prefix}activation"] = stage.activation
        return inputs, attributes


def _totals(pads: list[int]) -> list[int]:
    rank = len(pads) // 2
    return [begin + end for begin, end in zip(pads[:rank], pads[rank:], strict=True)]
