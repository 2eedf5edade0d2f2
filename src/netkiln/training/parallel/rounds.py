"""Steps across workers, in rounds: each sums their gradients, or averages their weights."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.checkpoint.variables import arrays_of, frozen_names, prefixed, set_frozen, under
from netkiln.data.batches import Source
from netkiln.data.feed import Batch
from netkiln.data.padding import Argument
from netkiln.engines.base import Guards
from netkiln.errors import DataError, UsageError
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.jit.step import Compiled
from netkiln.metrics.base import ratio
from netkiln.optim.binding import Binding
from netkiln.optim.guard import all_of, is_sound
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable, Weight
from netkiln.training.dispatch import Dispatcher, Loop
from netkiln.training.hooks import Saver, Writer
from netkiln.training.parallel.exchange import Exchange
from netkiln.training.parallel.group import Group, Message
from netkiln.training.parallel.settings import DataParallel
from netkiln.training.parallel.shares import IDLE, shares_of
from netkiln.training.programs import Programs, Tensors, spoiled
from netkiln.training.sources import FitOptions
from netkiln.training.state import MetricAccumulator, TrainState

_TERM = "#term{}/"
_ONE = [np.ones(())]


def start_alike(
    state: TrainState, options: FitOptions, settings: DataParallel, group: Group
) -> None:
    """Give every worker the first one's state.

    Workers of another build would wait for each other in different places, or add unlike arrays.
    """
    if options.truncate or options.workers > 1:
        raise UsageError(
            f"{'truncate' if options.truncate else 'workers'} does not work across processes. "
            "Leave it out, or pass parallel=False."
        )
    own = {
        "epochs": options.epochs,
        "batch_size": repr(options.batch_size),
        "shuffle": bool(options.shuffle),
        "steps_per_epoch": repr(options.steps_per_epoch),
        "class_weight": repr(options.class_weight),
        "x": "arrays" if options.has_arrays else "an iterable",
        "validation": "left out" if options.validation is None else "given",
        "sharded": bool(settings.sharded),
        "average_every": repr(settings.average_every),
        "the scores": state.objective.names,
    }
    own |= {name: f"{x.dtype} {x.extents}" for name, x in state.variables().items()}
    first, *others = group.values(own)
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise UsageError(
                    f"All workers must build the same trainer and call fit alike, but {key} is "
                    f"{first.get(key)} on worker 0 and {other.get(key)} on worker {rank}."
                )
    state.restore(*group.from_first(lambda: Message(*state.export())))


def rounds_for(
    programs: Programs, options: FitOptions, settings: DataParallel, group: Group
) -> Dispatcher:
    """This worker's dispatcher. Only the first writes files and shows progress."""
    if not group.is_first:
        own = [x for x in options.callbacks if not isinstance(x, Writer)]
        options = options._replace(callbacks=own, progress=False)
    return (Averaging if settings.average_every else Synchronous)(
        programs, options, settings, group
    )


class Rounds(Dispatcher):
    """All workers take a round, or none does: one that fails or is stopped changes nothing.

    Whatever decides the course of the run comes out of an exchange, so that all take the same.
    """

    is_distributed = True
    _numbers: int
    """How many plain numbers the exchange carries."""

    def __init__(
        self, programs: Programs, options: FitOptions, settings: DataParallel, group: Group
    ) -> None:
        super().__init__(programs, options)
        self._settings, self._group, self.worker = settings, group, (group.rank, group.size)
        intervals = [x.steps for x in options.callbacks if isinstance(x, Saver) and x.steps]
        self._checkpoint_intervals: list[int] = group.values(intervals)[0]
        self._is_stopped = False
        """Whether any worker had been told to stop when the latest round began."""

    def sources(self) -> tuple[Source, Source | None]:
        return shares_of(self._group, self.programs, self.options, self._settings.sharded)

    def prepare(self, weighted: tuple[int, ...]) -> None:
        self._changes, (shared, self._written) = Guards.changes, self._variables()
        self._exchange = Exchange(self._group, shared, self._numbers)

    def run(self, loop: Loop, batches: Iterator[Batch]) -> bool:
        self._leave_scores_to_first()
        try:
            super().run(loop, batches)
        finally:
            self.state.stride = 1
        self.pool(self.state.scores)
        if not self._is_stopped and not self.state.steps_in_epoch.numpy():
            raise DataError("There is nothing to train on: no worker has any batches.")
        return not self._is_stopped

    def should_stop(self) -> bool:
        """The first worker's variables count, whatever a callback or another CPU has done."""
        state, variables = self.state, self.state.variables()
        own = Message(frozen_names(state.model.variables), arrays_of(variables))
        stops, checksums = zip(*self._group.values([state.stopping, own.checksum()]))
        if len(set(checksums)) > 1:
            frozen, arrays = self._group.from_first(lambda: own)
            with self.hold:
                for name, array in arrays.items():
                    variables[name].assign(array)
                set_frozen(state.model.variables, frozen)
        return any(stops)

    def total(self, own: Array) -> Array:
        return np.asarray(sum(self._group.arrays(own)))

    def pool(self, scores: MetricAccumulator) -> None:
        parts = self._group.gather(Message(arrays=scores.arrays()))
        scores.reset(scores.merged([part.arrays for part in parts]))

    def _leave_scores_to_first(self) -> None:
        """After a pooling, or else the next one would count its examples once for each worker."""
        if not self._group.is_first:
            self.state.scores.reset()

    def _take(self, batches: Iterator[Batch]) -> float | None:
        """One round. It gives the loss over all workers, or None at the end or after a stop."""
        state, loss = self.state, None
        if self._changes != Guards.changes:  # something may have been frozen
            self._changes, (shared, self._written) = Guards.changes, self._variables()
            if shared.keys() != self._exchange.variables.keys():
                self._exchange = Exchange(self._group, shared, self._numbers)
        with self.hold:
            self._before = {name: x.cell.read() for name, x in self._written.items()}
            self._rewind, stopping = state.mark(with_variables=False), state.stopping
            steps = state.steps.cell.item()
            try:
                loss = self._round(iter(()) if stopping else batches, stopping)
            finally:
                if loss is None:
                    self._undo()
        state.stride = state.steps.cell.item() - steps
        if loss is not None and any(map(state.has_passed, self._checkpoint_intervals)):
            self.pool(state.scores)
            self._leave_scores_to_first()
        return loss

    def _undo(self) -> None:
        self._rewind()
        for name, value in self._before.items():
            self._written[name].cell.write(value)

    def _variables(self) -> tuple[dict[str, Variable], dict[str, Variable]]:
        """Those that have a place in the exchange, and those of them that a worker writes alone."""
        raise NotImplementedError

    def _round(self, batches: Iterator[Batch], stopping: bool) -> float | None:
        raise NotImplementedError


class Synchronous(Rounds):
    """A gradient program, an exchange and an update program.

    A worker differentiates the total of its losses, and the update divides by the valid positions
    of all. So it does not matter how the rows are spread. Several outputs have a count of positions
    each, which the workers must sum before they differentiate.
    """

    def prepare(self, weighted: tuple[int, ...]) -> None:
        divisors = [Argument(name, (), frozenset()) for name in self.programs.objective.loss_scores]
        compiled = functools.partial(self.programs.compiled, worker=self.worker)
        self._outputs, self._positions = len(divisors), compiled(_positions, weighted)
        self._gradients = compiled(_gradients, weighted, extra=divisors)
        self._numbers = 2 + 3 * self._outputs
        if self._outputs > 1:
            self._counts = self._group.repeated_sum(self._outputs, "float64")
        super().prepare(weighted)

    def _variables(self) -> tuple[dict[str, Variable], dict[str, Variable]]:
        model, weights = self.state.model.variables, _with_terms(self.programs.binding)
        state = {k: x for k, x in model.items() if not isinstance(x, Weight) and not x.frozen}
        return {name: x for name, x in weights.items() if not x.frozen} | state, state

    def _round(self, batches: Iterator[Batch], stopping: bool) -> float | None:
        batch, exchange = next(batches, IDLE), self._exchange
        rows, numbers, divisors = 0, [0.0] * 3 * self._outputs, self._divisors(batch)
        if batch:
            numbers, gradients, kept = self._gradients.step_for(batch).run([*batch, *divisors])
            rows = len(batch[0])
            self.state.scores.keep(kept)
            exchange.give(gradients)
            exchange.give_changes(self._before, rows)
        stops, all_rows, *sums = exchange.sum([stopping, rows, *numbers])
        self._is_stopped = bool(stops)
        if stops or not all_rows:
            return None
        positions, totals, masses = sums[::3], sums[1::3], sums[2::3]
        scale = ratio(1.0, positions[0]) if self._outputs == 1 else 1.0
        gradients = {k: x for k, x in exchange.sums().items() if k not in self._written}
        update = _update(self.programs, tuple(gradients), is_empty=not any(positions))
        factors = self.state.objective.term_factors  # before a schedule moves them
        if update.run([np.array(scale), *map(np.array, positions), *gradients.values()]):
            exchange.assign_means(self._before, all_rows)
        else:  # a skipped step counts in no score and no statistic
            self._undo()
            for counter in (self.state.steps, self.state.steps_in_epoch):
                counter.assign(counter.numpy() + 1)
        loss = sum(k * ratio(total, mass) for k, total, mass in zip(factors, totals, masses))
        return float(loss) if any(masses) else math.nan

    def _divisors(self, batch: Batch) -> list[Array]:
        if self._outputs == 1:
            return _ONE
        self._counts.own[...] = self._positions.step_for(batch).run(batch) if batch else 0
        self._counts.add()
        return [np.array(count) for count in self._counts.total]


def _positions(programs: Programs, batch: Tensors, weighted: Sequence[int]) -> list[Tensor]:
    """The valid positions of each loss. Of the model, only its masks are computed."""
    with ops.only_if(ops.constant(False)):  # layers must not write their state twice
        losses, _ = programs.measure(programs.compare(batch), weighted)
    return [x.positions for x in losses]


def _gradients(programs: Programs, batch: Tensors, weighted: Sequence[int]) -> Any:
    """A worker's half of a step, which takes a divisor for the total of each loss.

    It gives each loss's positions, total and mass, then the gradients and the values to keep.
    """
    written = [x for x in programs.binding.statistics.values() if x.dtype in FLOATS]
    before = [x.value for x in written]
    losses, statistics = programs.measure(programs.compare(batch), weighted)
    totals = (x.statistics["total"].astype("float64") for x in losses)
    first, *others = programs.objective.weighted(map(ratio, totals, batch.extra))
    loss, binding = sum(others, first), programs.binding
    are_sound = all_of(is_sound(new, old).all() for new, old in zip(written, before))
    loss = spoiled(programs.checked_loss(loss, programs.state.steps + 1), ~are_sound)
    numbers = [
        n for x in losses for n in (x.positions, x.statistics["total"], x.statistics["mass"])
    ]
    gradients = binding.gradients(loss)
    for index, term in enumerate(others[: binding.terms]):
        gradients |= prefixed(_TERM.format(index), binding.term(term))
    return numbers, gradients, programs.state.scores.add(statistics)


def _with_terms(binding: Binding) -> dict[str, Variable]:
    """The weights by name, and again for each further output whose gradients travel apart."""
    starts = "", *map(_TERM.format, range(binding.terms))
    return {start + name: x for start in starts for name, x in binding.weights.items()}


def _update(programs: Programs, names: tuple[str, ...], *, is_empty: bool) -> Any:
    """The other half, which gives whether the update was made rather than skipped.

    It takes a factor, the positions of each loss, then the summed gradients of these weights.
    A step without positions has its own program, as a condition on each write is slow.
    """
    state, binding, losses = programs.state, programs.binding, programs.objective.loss_scores

    def apply(factor: Tensor, *rest: Tensor) -> Tensor:
        (first, *others), gradients = rest[: len(losses)], rest[len(losses) :]
        scaled = {k: x * factor.astype(x.dtype) for k, x in zip(names, gradients)}
        further = [(under(_TERM.format(i), scaled), others[i]) for i in range(binding.terms)]
        positions = sum(others, first)
        with ops.only_if(positions > 0) if is_empty else nullcontext():
            is_made = binding.update(scaled, positions, state.steps + 1, further)
        for counter in (state.steps, state.steps_in_epoch):
            counter.set(counter + 1)
        return ops.constant(True) if is_made is None else is_made

    if (key := (_update, names, is_empty)) not in programs.cache:
        weights = _with_terms(binding)
        axes = [*((x, ()) for x in ("factor", *losses)), *((x, weights[x].axes) for x in names)]
        arguments = [Argument(name, own, frozenset()) for name, own in axes]
        seed = programs.seed ^ 1  # not dropout's draws
        programs.cache[key] = Compiled(apply, arguments, seed, state.steps.cell.item)
    return programs.cache[key]


class Averaging(Rounds):
    """Some ordinary steps, then the mean of the weights and of the optimizer's state.

    Each worker counts by its rows, whatever their weights. Afterwards all trainers are equal
    again, so any one of them is a whole checkpoint.
    """

    def prepare(self, weighted: tuple[int, ...]) -> None:
        Dispatcher.prepare(self, weighted)
        self._numbers = 4 + self._group.size
        super().prepare(weighted)

    def _variables(self) -> tuple[dict[str, Variable], dict[str, Variable]]:
        variables = self.state.variables(frozen=False)
        return variables, variables

    def _round(self, batches: Iterator[Batch], stopping: bool) -> float | None:
        state, exchange = self.state, self._exchange
        counts = [(x, x.cell.item()) for x in (state.steps, state.steps_in_epoch)]
        taken, rows, total, mass = [0] * self._group.size, 0, 0.0, 0.0
        last = self._mass()
        for number, batch in enumerate(itertools.islice(batches, self._settings.average_every), 1):
            taken[self._group.rank] = number
            if batch:
                step = self._fresh.step_for(batch)
                loss = self._step_and_keep(batch) if self._gives_more else step.run(batch)
                rows += len(batch[0])
                if (gained := self._mass() - last - mass) and not math.isnan(loss):
                    total, mass = total + gained * float(loss), mass + gained
        exchange.give_changes(self._before, rows)
        stops, all_rows, total, mass, *steps = exchange.sum([stopping, rows, total, mass, *taken])
        self._is_stopped = bool(stops)
        if stops or not any(steps):
            return None
        exchange.assign_means(self._before, all_rows)
        for counter, count in counts:
            counter.assign(count + max(steps))
        return float(total / mass) if mass else math.nan

    def _mass(self) -> float:
        scores = self.state.scores
        return sum(scores.sum_of(f"{name}/mass") for name in self.state.objective.loss_scores)
