"""An average of the values that each weight has had."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln.optim import fields
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.statistics import bias_correction
from netkiln.tensor.core import Tensor

AVERAGE_SLOT = "averaged_weight"


@dataclass(frozen=True)
class Average(Plugin):
    """Keep an unbiased running mean of each weight after its updates, for `updater.averaged()`.

    With a `decay` of None all updates count alike. It changes no delta, and may stand anywhere.
    """

    decay: float | None = 0.999

    def __post_init__(self) -> None:
        if self.decay is not None:
            fields.reals(self, "decay", below=1)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        if self.decay is None:
            share = 1 / update.step.astype(update.weight.dtype)
        else:
            share = (1 - self.decay) / bias_correction(update, self.decay)
        average = update.slot(AVERAGE_SLOT)
        update.afterwards(lambda weight: average.set(average + share * (weight - average)))
        return delta

    def largest_delta(self, largest: float) -> float:
        return largest
