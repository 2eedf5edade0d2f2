"""The two ways from one common state to the next: sum the gradients, or average the weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from netkiln.data.feed import Batch
from netkiln.engines.base import Guards
from netkiln.ir.graph import Array
from netkiln.metrics.base import ratio
from netkiln.tensor.variables import Variable, Weight
from netkiln.training.parallel.exchange import Exchange
from netkiln.training.parallel.group import Group
from netkiln.training.parallel.replicas import variables_of
from netkiln.training.parallel.shares import IDLE
from netkiln.training.variants import Variants

if TYPE_CHECKING:
    from netkiln.training.trainer import Trainer


class Rounds:
    """All workers take a round, or none does: one that fails or is stopped changes nothing."""

    def __init__(self, trainer: Trainer, group: Group, numbers: int) -> None:
        self._trainer, self._group, self._numbers = trainer, group, numbers
        self._programs, self._position = trainer._programs, trainer._position
        self._changes, self._exchange = -1, Exchange(group, {}, numbers)
        self._written: dict[str, Variable] = {}
        self.is_stopped = False
        """Whether any worker had been told to stop when the latest round began."""

    def take(self, batches: Iterator[Batch]) -> float | None:
        """The loss over all workers, or None if the batches have ended or the run is stopped."""
        if self._changes != Guards.changes:  # something may have been frozen
            self._changes, (shared, self._written) = Guards.changes, self._variables()
            if shared.keys() != self._exchange.variables.keys():
                self._exchange = Exchange(self._group, shared, self._numbers)
        self._before = {name: x.cell.read() for name, x in self._written.items()}
        self._rewind, stopping, loss = self._position.mark(), self._trainer._stopping, None
        try:
            loss = self._take(iter(()) if stopping else batches, stopping)
        finally:
            if loss is None:
                self._undo()
        return loss

    def _undo(self) -> None:
        self._rewind()
        for name, value in self._before.items():
            self._written[name].cell.write(value)

    def _run(self, variants: Variants, batch: Batch, *more: Array) -> Any:
        """No two workers make the same random draws."""
        step = variants.step_for(batch)
        step.calls = self._trainer.steps * self._group.size + self._group.rank
        return step(*batch, *more)

    def _variables(self) -> tuple[dict[str, Variable], dict[str, Variable]]:
        """Those that have a place in the exchange, and those of them that a worker writes alone."""
        raise NotImplementedError

    def _take(self, batches: Iterator[Batch], stopping: bool) -> float | None:
        raise NotImplementedError


class Synchronous(Rounds):
    """A gradient program, an exchange and an update program.

    A worker differentiates the total of its losses, and the update divides by the valid positions
    of all. So it does not matter how the rows are spread. Several outputs have a count of positions
    each, which the workers must sum before they differentiate.
    """

    def __init__(self, trainer: Trainer, group: Group, class_weights: Mapping[int, Array]) -> None:
        self._outputs = len(trainer._objective.targets)
        super().__init__(trainer, group, numbers=2 + 3 * self._outputs)
        self._positions, self._gradients = self._programs.sharing(class_weights)

    def _variables(self) -> tuple[dict[str, Variable], dict[str, Variable]]:
        model, weights = self._trainer.model.variables, self._trainer.updater._weights
        state = {k: x for k, x in model.items() if not isinstance(x, Weight) and not x.frozen}
        return {name: x for name, x in weights.items() if not x.frozen} | state, state

    def _take(self, batches: Iterator[Batch], stopping: bool) -> float | None:
        batch, exchange = next(batches, IDLE), self._exchange
        rows, numbers, divisors = 0, np.zeros((self._outputs, 3)), self._divisors(batch)
        if batch:
            numbers[...], gradients, kept = self._run(self._gradients, batch, *divisors)
            rows = len(batch[0])
            self._position.tally.keep(kept)
            exchange.give(gradients)
            exchange.give_changes(self._before, rows)
        stops, all_rows, *sums = exchange.sum([stopping, rows, *numbers.flat])
        self.is_stopped = bool(stops)
        if stops or not all_rows:
            return None
        positions, totals, masses = np.reshape(sums, numbers.shape).T
        scale = ratio(1.0, positions[0]) if self._outputs == 1 else 1.0
        gradients = {k: x for k, x in exchange.sums().items() if k not in self._written}
        update = self._programs.applying(tuple(gradients))
        update.calls = self._trainer.steps
        if update(np.array(scale), np.array(positions.sum()), *gradients.values()):
            exchange.assign_means(self._before, all_rows)
        else:  # a skipped step counts in no score and no statistic
            self._undo()
            for counter in (self._position.steps, self._position.steps_in_epoch):
                counter.assign(counter.numpy() + 1)
        return float(np.dot(list(self._trainer._objective.factors.values()), ratio(totals, masses)))

    def _divisors(self, batch: Batch) -> list[Array]:
        if self._outputs == 1:
            return [np.ones(())]
        own = self._run(self._positions, batch) if batch else [0] * self._outputs
        self._group.sum(counts := np.array(own, float))
        return [np.array(count) for count in counts]


class Averaging(Rounds):
    """Some ordinary steps, then the mean of the weights and of the optimizer's state.

    Each worker counts by its rows, whatever their weights. Afterwards all trainers are equal
    again, so any one of them is a whole checkpoint.
    """

    def __init__(
        self, trainer: Trainer, group: Group, class_weights: Mapping[int, Array], steps: int
    ) -> None:
        super().__init__(trainer, group, numbers=4 + group.size)
        self._fit = self._programs.fitting(class_weights, None, concurrent=False, resumes=False)
        self._steps = steps

    def _variables(self) -> tuple[dict[str, Variable], dict[str, Variable]]:
        variables = variables_of(self._trainer, frozen=False)
        return variables, variables

    def _take(self, batches: Iterator[Batch], stopping: bool) -> float | None:
        position, tally, exchange = self._position, self._position.tally, self._exchange
        counts = [(x, x.cell.item()) for x in (position.steps, position.steps_in_epoch)]
        taken, rows, total, mass = [0] * self._group.size, 0, 0.0, 0.0
        last = self._mass()
        for number, batch in enumerate(itertools.islice(batches, self._steps), 1):
            taken[self._group.rank] = number
            if batch:
                loss = self._run(self._fit, batch)
                rows += len(batch[0])
                if tally.keeps_values:
                    loss, kept, _ = loss
                    tally.keep(kept)
                if gained := self._mass() - last - mass:
                    total, mass = total + gained * float(loss), mass + gained
        exchange.give_changes(self._before, rows)
        stops, all_rows, total, mass, *steps = exchange.sum([stopping, rows, total, mass, *taken])
        self.is_stopped = bool(stops)
        if stops or not any(steps):
            return None
        exchange.assign_means(self._before, all_rows)
        for counter, count in counts:
            counter.assign(count + max(steps))
        return float(ratio(total, mass))

    def _mass(self) -> float:
        tally = self._position.tally
        return sum(tally.sum_of(f"{name}/mass") for name in self._trainer._objective._losses)
