"""Plugins that carry earlier deltas forward."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln import ops
from netkiln.optim import fields
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.statistics import running_mean
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Momentum(Plugin):
    """v = decay * v + delta. It gives v, or with `nesterov`, delta + decay * v."""

    decay: float = 0.9
    nesterov: bool = False

    def __post_init__(self) -> None:
        fields.reals(self, "decay", below=1)
        fields.flag(self, "nesterov")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        slot = update.slot("velocity")
        velocity = slot.set(self.decay * slot.value + delta)
        return delta + self.decay * velocity if self.nesterov else velocity

    def largest_delta(self, largest: float) -> float:
        return largest / (1 - self.decay)


@dataclass(frozen=True)
class Lion(Plugin):
    """sign(beta1 * m + (1 - beta1) * delta), for a running mean m that decays by beta2."""

    beta1: float = 0.9
    beta2: float = 0.99
    _normalizes = True

    def __post_init__(self) -> None:
        fields.reals(self, "beta1", "beta2", below=1)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        before = update.slot("mean").value
        running_mean(update, "mean", delta, self.beta2)
        return ops.sign(self.beta1 * before + (1 - self.beta1) * delta)

    def largest_delta(self, largest: float) -> float:
        return largest
