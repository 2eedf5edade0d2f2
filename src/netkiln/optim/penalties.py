"""Plugins that pull weights toward zero."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln import ops
from netkiln.optim import fields
from netkiln.optim.guard import LARGEST_GRADIENT
from netkiln.optim.plugin import Plugin, Update
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class _Penalty(Plugin):
    strength: float

    def __post_init__(self) -> None:
        fields.reals(self, "strength")


@dataclass(frozen=True)
class L1(_Penalty):
    """delta + strength * sign(weight): first in a chain, the penalty strength * sum(abs(w))."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return delta + self.strength * ops.sign(update.weight)

    def largest_delta(self, largest: float) -> float:
        return largest + self.strength


@dataclass(frozen=True)
class L2(_Penalty):
    """delta + strength * weight: first in a chain, the penalty strength / 2 * sum(w^2)."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        update._decay += self.strength
        return delta + self.strength * update.weight

    def largest_delta(self, largest: float) -> float:
        return largest + self.strength * LARGEST_GRADIENT  # a weight that decays stays as small


@dataclass(frozen=True)
class WeightDecay(L2):
    """delta + strength * weight: just before the learning rate, the decoupled decay of AdamW."""
