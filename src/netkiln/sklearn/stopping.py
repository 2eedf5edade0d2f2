"""Early stopping by the running average of the weights, which has less noise than the last ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from netkiln.training.callbacks import EarlyStopping
from netkiln.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class AveragedStopping(EarlyStopping):
    """It scores the averaged weights on `validation`, and the model ends with the best of them."""

    validation: Any
    """Inputs, targets and weights, or an iterable of batches."""
    losses: list[float] = field(default_factory=list)

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        given = self.validation
        x, y, weights = given if isinstance(given, tuple) else (given, None, None)
        with trainer.updater.averaged():
            held = trainer.evaluate(x, y, sample_weight=weights)
            self.losses.append(held[self.monitor])
            super().on_epoch_end(trainer, held)
