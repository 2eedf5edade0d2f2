"""The built-in plugins."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from netkiln import ops
from netkiln.arguments import real_number
from netkiln.optim.plugin import Plugin, Update
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class LearningRate(Plugin):
    """rate * delta. `trainer.rate` and `updater.rate` change it later."""

    rate: float

    def __post_init__(self) -> None:
        real_number("The learning rate", self.rate, 0)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return delta * update.setting("rate", self.rate)


@dataclass(frozen=True)
class Adam(Plugin):
    """m / (sqrt(v) + eps), for unbiased running means m of the delta and v of its square."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        real_number("beta1 of Adam", self.beta1, 0, below=1)
        real_number("beta2 of Adam", self.beta2, 0, below=1)
        real_number("eps of Adam", self.eps, 0)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        mean = running_mean(update, "mean", delta, self.beta1)
        square = running_mean(update, "square", delta * delta, self.beta2)
        # The corrections stay in scalars, which leaves one root and one division an element.
        root = ops.sqrt(total_share(update, self.beta2))
        scale = root / total_share(update, self.beta1)
        return mean * scale / (ops.sqrt(square) + self.eps * root)


@dataclass(frozen=True)
class ClipGlobalNorm(Plugin):
    """Scale all deltas by one factor, so that their joint Euclidean norm is at most `limit`."""

    limit: float

    def __post_init__(self) -> None:
        real_number("limit of ClipGlobalNorm", self.limit, 0)

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        first, *others = ((delta * delta).sum() for delta in deltas.values())
        norm = ops.sqrt(sum(others, first))
        factor = ops.where(norm > self.limit, self.limit / norm, 1)
        return {name: delta * factor for name, delta in deltas.items()}


def running_mean(update: Update, name: str, value: Tensor, decay: float) -> Tensor:
    slot = update.slot(name)
    return slot.set(decay * slot.value + (1 - decay) * value)


def total_share(update: Update, decay: float) -> Tensor:
    """1 - decay^step: how much of a running mean comes from values, not from its zero start."""
    exponent = math.log(decay) if decay else -1e3  # as good as -inf
    return -ops.expm1(update.step.astype(update.weight.dtype) * exponent)
