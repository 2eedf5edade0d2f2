"""Copies of a run in memory, to go back to when it has gone wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING

from netkiln.errors import Diverged
from netkiln.tensor.variables import Variable, Weight

if TYPE_CHECKING:
    from netkiln.training.trainer import Trainer

STEPS_BETWEEN_LOOKS = 100
"""A look with its copy costs about as much as a small step."""


class Snapshot:
    """The model, the optimizer and the position, as they are now."""

    def __init__(self, trainer: Trainer) -> None:
        self.steps, self._rewind = trainer.steps, trainer._position.mark()
        self._values = [(x.cell, x.cell.remember()) for x in _changing(trainer).values()]

    def restore(self) -> None:
        for cell, value in self._values:
            cell.write(value())
        self._rewind()


class Lookout:
    """Watches the variables that are finite at first. Others, such as a mask, are so on purpose.

    A step cannot check its gradients, since it stores none: each goes straight into its weight.
    """

    def __init__(self, trainer: Trainer) -> None:
        variables = _variables(trainer).values()
        self._trainer, self._exempt = trainer, {x.cell for x in variables if not x.cell.is_finite()}

    def culprit(self) -> str | None:
        watched = (
            (k, x) for k, x in _changing(self._trainer).items() if x.cell not in self._exempt
        )
        return next((name for name, x in watched if not x.cell.is_finite()), None)

    def check(self) -> None:
        if culprit := self.culprit():
            raise Diverged(f"{culprit!r} has become NaN or infinite.")


def _variables(trainer: Trainer) -> dict[str, Variable]:
    return {**trainer.model.variables, **trainer.updater.state}


def _changing(trainer: Trainer) -> dict[str, Variable]:
    """All but frozen weights, which may be huge, and their slots, which share their lock."""
    variables = _variables(trainer)
    frozen = {x.lock for x in variables.values() if isinstance(x, Weight) and x.frozen}
    return {name: x for name, x in variables.items() if x.lock not in frozen}
