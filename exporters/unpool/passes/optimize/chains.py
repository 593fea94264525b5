"""A chain: the work that one fused operator could do, before it is written into the graph.

    y = pad(post(concat(move(pre(source)), skip)))

`pre` and `post` are stages: activation(x * scale + shift + residual).

Each `then_...` method returns the chain with one more step, or None if one pass cannot do that.
"""

from __future__ import annotations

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
class Stage:
    """`activation(norm(x) * scale + shift + residual)`."""

    norm: Norm | None = None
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
    """An upsample, a depth-to-space or an unpool, as the fused operators take it."""

    attributes: dict[str, Any]
    inputs: dict[str, ir.Value] = field(default_factory=dict)

    @property
    def is_unpool(self) -> bool:
        return "codes" in self.inputs


@dataclass(frozen=True, eq=False)
class Chain:
    source: ir.Value
    rank: int  # the number of spatial axes
    channels: int  # how many of the source's are used
    is_cropped: bool = False  # whether the source has more
    pre: Stage = Stage()
    move: Move | None = None
    skip: Chain | None = None
    skip_first: bool = False
    post: Stage = Stage()
    pad: dict[str, Any] | None = None  # the attributes `pads` and `mode`
    output_channels: int | None = None  # where zeros are appended

    @property
    def total_channels(self) -> int:
        return self.channels + (self.skip.channels if self.skip else 0)

    @property
    def residual(self) -> ir.Value | None:
        return self.pre.residual or self.post.residual

    @property
    def is_one_stage(self) -> bool:
        """Whether it reads one tensor, moves nothing and has no second stage."""
        moves = self.move or self.skip or self.pad or self.output_channels
        return not (moves or self.residual) and self.post.is_empty

    @property
    def is_source(self) -> bool:
        """Whether there is nothing to compute."""
        return self.is_one_stage and self.pre.is_empty and not self.is_cropped

    def then_stage(self, stage: Stage) -> Chain | None:
        """A stage commutes with a pad and with any move but an unpool, which adds zeros."""
        if self.output_channels or (stage.residual and (self.pad or self.residual)):
            return None
        is_open = self.post.is_empty and not self.skip and not (self.move and self.move.is_unpool)
        if is_open and (pre := self.pre.then(stage)):
            return replace(self, pre=pre)
        post = self.post.then(stage)
        return None if post is None else replace(self, post=post)

    def then_norm(self, groups: int, epsilon: float) -> Chain | None:
        """The statistics are taken in a pass of their own, which computes the chain once more."""
        if self.pad or self.output_channels or self.residual or not self.post.is_empty:
            return None
        if self.move and self.move.is_unpool:
            return None
        if self.skip or not self.pre.is_linear:
            return replace(self, post=Stage(Norm(self, groups, epsilon, includes_stage=False)))
        # A shift per channel, such as a bias, makes no difference to an instance norm.
        of = replace(self, pre=replace(self.pre, shift=None)) if groups == self.channels else self
        return replace(self, pre=Stage(Norm(of, groups, epsilon, not of.pre.is_empty)))

    def then_move(self, move: Move) -> Chain | None:
        if self.move or self.skip or self.pad or self.output_channels or self.residual:
            return None
        if move.is_unpool and not (self.is_one_stage and not self.is_cropped):
            return None
        return replace(self, move=move)

    def then_concat(self, skip: Chain, skip_first: bool) -> Chain | None:
        if not skip.is_one_stage or not replace(self, move=None).is_one_stage:
            return None
        return replace(self, skip=skip, skip_first=skip_first)

    def then_pad(self, pad: dict[str, Any]) -> Chain | None:
        return None if self.pad else replace(self, pad=pad)

    def then_zero_channels(self, total: int) -> Chain:
        return replace(self, output_channels=total)
