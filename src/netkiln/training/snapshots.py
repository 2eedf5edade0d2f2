"""Copies of a run in memory, to go back to when it has gone wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING

from netkiln.tensor.variables import Variable, Weight

if TYPE_CHECKING:
    from netkiln.training.trainer import Trainer


class Snapshot:
    """The model, the optimizer and the position, as they are now."""

    def __init__(self, trainer: Trainer) -> None:
        self._rewind = trainer._position.mark()
        self._values = [(x.cell, x.cell.remember()) for x in _changing(trainer).values()]

    def restore(self) -> None:
        for cell, value in self._values:
            cell.write(value())
        self._rewind()


def _changing(trainer: Trainer) -> dict[str, Variable]:
    """All but frozen weights, which may be huge, and their slots, which share their lock."""
    variables = {**trainer.model.variables, **trainer.updater.state}
    frozen = {x.lock for x in variables.values() if isinstance(x, Weight) and x.frozen}
    return {name: x for name, x in variables.items() if x.lock not in frozen}
