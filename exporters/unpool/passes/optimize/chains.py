"""A chain: the work that one fused operator could do, before it is written into the graph.

    y = pad(post(concat(move(pre(source)), skips...)))

`pre` and `post` are stages: activation(x * scale + shift + residual).

Each `then_...` method returns the chain with one more step, or None if one pass cannot do that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir


class Activation(IntEnum):
    """Numbered as in the operators' attributes."""

    NONE = 0
    RELU = 1
    LEAKY_RELU = 2
    ELU = 3
    SILU = 4
    TANH = 5
    SIGMOID = 6
    CAPPED_RELU = 7  # The slope is the cap.
    HARD_SIGMOID = 8
    HARD_SWISH = 9
    GELU = 10


class Resample(IntEnum):
    """Numbered as in the attribute `resample`."""

    NEAREST = 1
    DEPTH_TO_SPACE = 2
    LINEAR = 3


MOST_PARTS = 8  # of a concatenation in one pass


# One number for all channels, or one for each.
PerChannel = float | np.ndarray


@dataclass(frozen=True, eq=False)
class Norm:
    """An instance or group norm of the result of a chain."""

    of: Chain
    groups: int
    epsilon: float
    includes_stage: bool  # whether it takes the place of that chain's first stage


@dataclass(frozen=True, eq=False)
class Gate:
    """A factor for each channel of each sample, as in squeeze-and-excite: the result of a chain."""

    of: Chain


@dataclass(frozen=True, eq=False)
class Stage:
    """`activation(norm(x) * scale + shift + residual)`. A gate takes the place of the norm."""

    norm: Norm | Gate | None = None
    scale: PerChannel | None = None
    shift: PerChannel | None = None
    residual: ir.Value | None = None
    activation: Activation = Activation.NONE
    slope: PerChannel | None = None

    @property
    def has_coefficients(self) -> bool:
        return any(each is not None for each in (self.norm, self.scale, self.shift, self.slope))

    @property
    def is_linear(self) -> bool:
        """Whether it is at most a constant scale and shift."""
        return not (self.norm or self.residual or self.activation)

    @property
    def is_empty(self) -> bool:
        return self.is_linear and not self.has_coefficients

    def rows(self, channels: int) -> np.ndarray:
        """Return the scale, shift and slope as the operators take them."""
        # Adding -0 keeps the sign of every zero.
        pairs = (self.scale, 1.0), (self.shift, -0.0), (self.slope, 1.0)
        rows = [
            np.broadcast_to(neutral if row is None else row, channels) for row, neutral in pairs
        ]
        return np.array([rows], np.float32)

    def of_channels(self, first: int, count: int) -> Stage:
        """Return the stage for a run of its channels. It must have no norm and no residual."""
        rows: dict[str, Any] = {
            name: row[first : first + count]
            for name in ("scale", "shift", "slope")
            if np.size(row := getattr(self, name)) > 1
        }
        return replace(self, **rows)

    def then(self, later: Stage) -> Stage | None:
        """Return one stage that does this and then `later`, which has no norm."""
        if self.activation or (self.residual and (later.residual or later.scale is not None)):
            return None
        scale, shift = self.scale, self.shift
        if later.scale is not None:
            scale = later.scale if scale is None else scale * later.scale
            shift = None if shift is None else shift * later.scale
        if later.shift is not None:
            shift = later.shift if shift is None else shift + later.shift
        residual = self.residual or later.residual
        return Stage(self.norm, scale, shift, residual, later.activation, later.slope)


@dataclass(frozen=True, eq=False)
class Move:
    """A resize, a depth-to-space or an unpool, as the fused operators take it."""

    attributes: dict[str, Any]
    inputs: dict[str, ir.Value] = field(default_factory=dict)

    @property
    def is_unpool(self) -> bool:
        return "codes" in self.inputs

    @property
    def only_copies(self) -> bool:
        """Whether each output is one of the inputs, so that a stage commutes with the move."""
        return not self.is_unpool and self.attributes.get("resample") != Resample.LINEAR


@dataclass(frozen=True, eq=False)
class Chain:
    source: ir.Value
    rank: int  # the number of spatial axes
    channels: int  # how many of the source's are used
    is_cropped: bool = False  # whether the source has more
    first_channel: int = 0  # the first of the source's that is used
    pre: Stage = Stage()
    move: Move | None = None
    skips: tuple[Chain, ...] = ()  # the other parts of the concatenation
    skip_first: bool = False  # whether the first of those comes before the source
    post: Stage = Stage()
    pad: dict[str, Any] | None = None  # the attributes `pads` and `mode`
    output_channels: int | None = None  # where zeros are appended

    @property
    def total_channels(self) -> int:
        return self.channels + sum(skip.channels for skip in self.skips)

    @property
    def residual(self) -> ir.Value | None:
        return self.pre.residual or self.post.residual

    @property
    def is_one_stage(self) -> bool:
        """Whether it reads one tensor, moves nothing and has no second stage."""
        moves = self.move or self.skips or self.pad or self.output_channels
        return not (moves or self.residual) and self.post.is_empty

    @property
    def is_source(self) -> bool:
        """Whether there is nothing to compute."""
        return self.is_one_stage and self.pre.is_empty and not self.is_cropped

    def then_stage(self, stage: Stage) -> Chain | None:
        """A stage commutes with a pad, and with a move that only copies."""
        if self.output_channels or (stage.residual and (self.pad or self.residual)):
            return None
        is_open = self.post.is_empty and not self.skips and (not self.move or self.move.only_copies)
        if is_open and (pre := self.pre.then(stage)):
            return replace(self, pre=pre)
        if self.skips and (shared := self._with_stage_in_each_part(stage)):
            return shared
        post = self.post.then(stage)
        return None if post is None else replace(self, post=post)

    def _with_stage_in_each_part(self, stage: Stage) -> Chain | None:
        """One stage is less work than two, so each part takes its share where all can."""
        if stage.residual or not self.post.is_empty or (self.move and not self.move.only_copies):
            return None
        parts, first = [self, *self.skips], 0
        for i in [1, 0, *range(2, len(parts))] if self.skip_first else range(len(parts)):
            pre = parts[i].pre.then(stage.of_channels(first, parts[i].channels))
            if pre is None:
                return None
            parts[i], first = replace(parts[i], pre=pre), first + parts[i].channels
        return replace(parts[0], skips=tuple(parts[1:]))

    def then_norm(self, groups: int, epsilon: float) -> Chain | None:
        """The statistics are taken in a pass of their own, which computes the chain once more."""
        if self.pad or self.output_channels or self.residual or not self.post.is_empty:
            return None
        if (self.move and not self.move.only_copies) or len(self.skips) > 1:
            return None
        if self.skips or not self.pre.is_linear:
            return replace(self, post=Stage(Norm(self, groups, epsilon, includes_stage=False)))
        # A shift per channel, such as a bias, makes no difference to an instance norm.
        of = replace(self, pre=replace(self.pre, shift=None)) if groups == self.channels else self
        return replace(self, pre=Stage(Norm(of, groups, epsilon, not of.pre.is_empty)))

    @property
    def has_plain_means(self) -> bool:
        """Whether one node can do the chain and average each plane of its result."""
        return self.is_one_stage and not self.first_channel

    def then_gate(self, gate: Chain) -> Chain | None:
        """A gate commutes with every move and pad, but it must begin a stage."""
        if not gate.has_plain_means or self.output_channels or not self.post.is_empty:
            return None
        stage = Stage(Gate(gate))
        if self.pre.is_empty and not self.skips:
            return replace(self, pre=stage)
        return replace(self, post=stage)

    def then_move(self, move: Move) -> Chain | None:
        if self.move or self.skips or self.pad or self.output_channels or self.residual:
            return None
        if not (move.only_copies or self.is_one_stage) or (move.is_unpool and self.is_cropped):
            return None
        return replace(self, move=move)

    def then_concat(self, skips: Sequence[Chain], skip_first: bool) -> Chain | None:
        if not all(part.is_one_stage for part in (*skips, replace(self, move=None))):
            return None
        if self.move and self.move.is_unpool and (len(skips) > 1 or skips[0].first_channel):
            return None
        return replace(self, skips=tuple(skips), skip_first=skip_first)

    def then_slice(self, first: int, count: int) -> Chain | None:
        """Keep `count` channels, from `first` on."""
        if not self.is_one_stage or self.pre.norm:
            return None
        pre = self.pre.of_channels(first, count)
        return Chain(self.source, self.rank, count, True, self.first_channel + first, pre)

    def then_pad(self, pad: dict[str, Any]) -> Chain | None:
        return None if self.pad else replace(self, pad=pad)

    def then_zero_channels(self, total: int) -> Chain:
        return replace(self, output_channels=total)
