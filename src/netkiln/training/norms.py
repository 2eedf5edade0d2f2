"""Recalibrating batch norms, whose running averages are of older weights.

A norm's mass tells its state. At zero its statistics were given, and are never recalibrated. Below
`SETTLED` they are new, or the weights have outrun them lately. Above, a few batches know less than
they do.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netkiln import ops
from netkiln.data.batches import Source, Table
from netkiln.data.feed import Batch
from netkiln.errors import DataError
from netkiln.ir.graph import Array, ordered
from netkiln.layers.normalization import SETTLED
from netkiln.module.augmenting import augmenting
from netkiln.module.norms import OUTRUN, UNSEEN, NormStatistics, norms_among
from netkiln.optim.gating import Average
from netkiln.optim.guard import all_of, is_sound
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Weight
from netkiln.training.dispatch import Dispatcher
from netkiln.training.programs import Programs, Tensors

BATCHES, AMPLE = 32, 19
"""The most that are measured, and what a moving average with the default momentum is worth."""
FEWEST_ROWS = 16
"""A batch of so many rows knows more than an average that was outrun."""


class Measured(NamedTuple):
    """What some batches say of a norm's statistics."""

    norm: NormStatistics
    mean: Array
    variance: Array
    rows: int

    @property
    def gap(self) -> float:
        """How far the running mean is off, in standard deviations."""
        squares = (self.mean - self.norm.mean.numpy()) ** 2 / (self.variance + 1e-30)
        return float(np.sqrt(squares.mean()))

    def adopt(self) -> None:
        self.norm.mean.assign(self.mean)
        self.norm.variance.assign(self.variance)


class Norms:
    """The batch norms of a model. `total` sums an array over the processes that train it."""

    def __init__(self, programs: Programs, total: Callable[[Array], Array] = np.asarray) -> None:
        self.all = norms_among(programs.state.model.variables)
        self._programs, self._total, self._lone_rows = programs, total, 0

    def refuse_lone_rows(self, batch: Batch) -> None:
        """One batch of one value passes, as the last of an epoch must. A second is an error."""
        if len(batch[0]) == self._lone_rows == 1:
            self.of_batch(batch)  # which refuses it, unless a row has several positions
        self._lone_rows = self._lone_rows + 1 if len(batch[0]) == 1 else 0

    def of_batch(self, batch: Batch, number: int = 0) -> dict[int, tuple[Array, ...]]:
        """Each norm's statistics on a batch, NaN if unsound, and whether they follow weights."""
        step = self._programs.compiled(_statistics).step_for(batch)
        found, are_sound = step.run(batch, number)
        factor = 1 if are_sound else np.nan
        return {i: (mean * factor, *rest) for i, (mean, *rest) in found.items()}

    def measure(self, batches: Iterable[Batch]) -> list[Measured]:
        """For those that a layer has yet to estimate, or has estimated behind weights."""
        own = {i: x for i, x in enumerate(self.all) if x.mass.cell.item() and not x.frozen}
        sums = {i: np.zeros((BATCHES, 3, *x.mean.cell.shape)) for i, x in own.items()}
        for number, batch in enumerate(itertools.islice(batches, BATCHES if own else 0)):
            with contextlib.suppress(DataError):  # one value has no statistics
                for i, (*pair, follows) in (self.of_batch(batch, number) if batch else {}).items():
                    if i in own and (follows or own[i].is_new):
                        sums[i][number] = len(batch[0]) * np.array([*pair, np.ones_like(pair[0])])
        found = []
        for norm, pooled in zip(own.values(), map(self._total, sums.values())):
            parts = pooled[np.isfinite(pooled).all((1, 2))]
            means, variances, (rows, *_) = parts.sum(0)
            if rows:
                found.append(Measured(norm, means / rows, variances / rows, int(rows)))
        return found

    def keep_for_averages(self, batches: Sequence[Batch]) -> None:
        """Let `updater.averaged()` measure the statistics of its weights on these batches."""
        binding = self._programs.binding
        if any(isinstance(plugin, Average) for plugin in binding.plugins):
            kept = copy.deepcopy(batches)
            binding.recalibrate = functools.partial(_recalibrate_alone, self._programs, kept)

    def catch_up(self, latest: Sequence[Batch]) -> None:
        """Measure on the latest batches of training, where the weights outrun the average."""
        if not any(x.is_outrun for x in self.all):
            return
        for x in self.measure(latest):
            if x.norm.is_outrun and x.rows >= FEWEST_ROWS:
                if x.gap > 0.5:  # the layer will not see this jump, so it is noted here
                    x.norm.mass.assign(min(x.norm.mass.cell.item(), OUTRUN / 4))
                x.adopt()
        if sum(len(batch[0]) for batch in latest) >= FEWEST_ROWS:
            self.keep_for_averages(latest)


class Calibration:
    """What one `fit` does for the batch norms. Without any, it does nothing."""

    def __init__(self, dispatcher: Dispatcher, source: Source, is_watched: bool) -> None:
        self._dispatcher, self._source, self._is_watched = dispatcher, source, is_watched
        self._options, self._state = dispatcher.options, dispatcher.state
        self._norms, self._latest = Norms(dispatcher.programs, dispatcher.total), list[Batch]()

    def batches(self, epoch: int, done: int) -> Iterator[Batch]:
        """Begin an epoch of this `fit`, and give its batches but for the first `done`."""
        number = self._state.epoch.finished
        if not self._norms.all:
            return self._source.batches(number, done)
        if not self._options.has_arrays:
            return self._keeping_latest(number, done)
        if not epoch:
            self._prepare_for_lone_rows(number)
            if not done:
                self._spare_if_on_other_rows(number)
        return self._of_arrays(number, done)

    def end_epoch(self, epoch: int) -> None:
        """Bring the statistics up to date, unless they will be before anything reads them."""
        norms, source = self._norms, self._source
        is_plain = isinstance(source, Table) and source.batch_size > 2  # no lone row reads them
        is_read = self._is_watched or not is_plain or epoch == self._options.epochs - 1
        if not norms.all or not is_read:
            return
        with self._dispatcher.hold:
            if self._options.has_arrays:
                self._recalibrate(self._state.epoch.finished)
            else:
                norms.catch_up(self._latest)
                if len(self._latest) >= AMPLE:
                    norms.keep_for_averages(self._latest)

    def _recalibrate(self, epoch: int) -> None:
        sample = self._sample(epoch)
        self._norms.keep_for_averages(sample)
        for measured in self._norms.measure(sample):
            measured.adopt()
            measured.norm.mass.assign(1)

    def _prepare_for_lone_rows(self, epoch: int) -> None:
        """A batch norm has no statistics of one row, and goes by those that it has already."""
        first, dispatcher = next(self._of_arrays(epoch), ()), self._dispatcher
        is_lone = bool(first) and len(first[0]) == 1
        if not dispatcher.is_distributed:
            if is_lone:
                self._norms.of_batch(first)  # which refuses it
        elif any(x.is_new for x in self._norms.all) and dispatcher.total(np.array(int(is_lone))):
            self._recalibrate(epoch)  # by the other workers' rows

    def _spare_if_on_other_rows(self, epoch: int) -> None:
        """A few steps on other rows must not replace statistics, which so become given ones."""
        steps = (self._source.length or BATCHES) * (1 if self._is_watched else self._options.epochs)
        if steps < AMPLE and any(x.mass.cell.item() >= SETTLED for x in self._norms.all):
            found = self._norms.measure(self._sample(max(epoch - 1, 0)))  # as the last epoch did
            if all(x.gap > 0.01 for x in found):
                for measured in found:
                    measured.norm.mass.assign(0)

    def _sample(self, epoch: int) -> list[Batch]:
        """Batches that stand for all rows, also where those are in order."""
        length = self._source.length or 0
        if self._options.shuffle or length <= BATCHES:
            return list(itertools.islice(self._of_arrays(epoch), BATCHES))
        places = ((2 * i + 1) * length // (2 * BATCHES) for i in range(BATCHES))
        return [next(self._of_arrays(epoch, place), ()) for place in places]

    def _of_arrays(self, epoch: int, done: int = 0) -> Iterator[Batch]:
        if isinstance(self._source, Table):
            return _without_lone_row(self._source, epoch, done)
        return self._source.batches(epoch, done)

    def _keeping_latest(self, epoch: int, done: int) -> Iterator[Batch]:
        """An iterable's batches. A resumed epoch must keep the same, so of an iterator just one."""
        source, self._latest = self._source, []
        count, fewest = (1, FEWEST_ROWS) if source.keeps_position else (BATCHES, 2)
        start = done if source.keeps_position else max(done - count, 0)
        first_kept = (source.length or 0) - BATCHES
        for number, batch in enumerate(source.batches(epoch, start), start):
            if not self._dispatcher.is_distributed:
                self._norms.refuse_lone_rows(batch)
            if number >= first_kept and batch and len(batch[0]) >= fewest:
                kept = batch if count == 1 else copy.deepcopy(batch)  # its arrays may be refilled
                self._latest = [*self._latest, kept][-count:]
            if number >= done:
                yield batch


def _recalibrate_alone(programs: Programs, batches: Sequence[Batch]) -> None:
    """Without other processes, which may be elsewhere in their programs."""
    for measured in Norms(programs).measure(batches):
        measured.adopt()


def _without_lone_row(table: Table, epoch: int, done: int) -> Iterator[Batch]:
    """The batches of an epoch, of which the last two share their rows if it would have one."""
    batches, size, whole = table.batches(epoch, done), table.batch_size, table.length - 2
    if table.count % size != 1 or size < 3 or whole < 0:
        return batches
    order = table.order(epoch)
    rows = (np.arange(table.count) if order is None else order)[whole * size :]
    halves = np.array_split(rows, 2)[max(done - whole, 0) :]
    return itertools.chain(itertools.islice(batches, max(whole - done, 0)), map(table.take, halves))


def _statistics(programs: Programs, batch: Tensors) -> tuple[dict[int, tuple[Tensor, ...]], Tensor]:
    """From their start, statistics become those of the batch. All writes are taken back."""
    model = programs.state.model
    before = {x: x.value for x in model.variables.values()}
    weights = {value.node for x, value in before.items() if isinstance(x, Weight)}
    live = {i: x for i, x in enumerate(Norms(programs).all) if not x.frozen}
    for norm in live.values():
        for variable, first in zip(norm, (0, 1, UNSEEN)):
            variable.set(first)
    with augmenting():  # the weights have learned to go by the statistics of augmented examples
        model(*batch.inputs, training=True)
    follows = {i: not weights.isdisjoint(ordered([x.mean.node])) for i, x in live.items()}
    found = {i: (x.mean.value, x.variance.value, ops.constant(follows[i])) for i, x in live.items()}
    written = (x for norm in live.values() for x in norm[:2])
    are_sound = all_of(is_sound(x.value, before[x]).all() for x in written)  # as a step asks
    for variable, value in before.items():
        if variable.node is not value.node:
            variable.set(value)
    return {**found}, are_sound
