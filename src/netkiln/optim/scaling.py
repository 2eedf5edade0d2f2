"""Plugins that multiply a whole delta by one number."""

from __future__ import annotations

import math
from dataclasses import dataclass

from netkiln import ops
from netkiln.errors import UsageError
from netkiln.optim import fields
from netkiln.optim.guard import LARGEST_GRADIENT
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.statistics import norm
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class LearningRate(Plugin):
    """rate * delta. `trainer.rate` and `updater.rate` change it later."""

    rate: float

    def __post_init__(self) -> None:
        if isinstance(self.rate, Plugin):
            raise UsageError(
                f"The learning rate is a number, but got {self.rate!r}. A schedule multiplies the "
                "rate: write adam(1e-3, schedule=...), or put it after LearningRate in a chain."
            )
        object.__setattr__(self, "rate", real_number("The learning rate", self.rate, 0))

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return update.scaled(delta, update.setting("rate", self.rate))

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class Scale(Plugin):
    """factor * delta. Under `Only` it gives some layers a multiple of the learning rate."""

    factor: float

    def __post_init__(self) -> None:
        fields.reals(self, "factor", least=-math.inf)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return update.scaled(delta, update.setting("factor", self.factor))

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class TrustRatio(Plugin):
    """delta * coefficient * norm(weight) / norm(delta), as in LAMB and LARS.

    Where either norm is zero the delta passes unchanged.
    """

    coefficient: float = 1.0
    _normalizes = True

    def __post_init__(self) -> None:
        fields.reals(self, "coefficient")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        size, move = norm(update.weight), norm(delta)
        update._premises.append(size <= LARGEST_GRADIENT)
        return delta * ops.where((size == 0) | (move == 0), 1, self.coefficient * size / move)

    def largest_delta(self, largest: float) -> float:
        return self.coefficient * LARGEST_GRADIENT
