"""The loop of `fit`, on one of several workers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netkiln.data.batches import Source
from netkiln.data.feed import Batch
from netkiln.errors import DataError, UsageError
from netkiln.ir.graph import Array
from netkiln.layers.normalization import UNSEEN
from netkiln.training.accumulator import MetricAccumulator
from netkiln.training.callbacks import Callback, Checkpoint
from netkiln.training.fitting import Fit
from netkiln.training.parallel import replicas
from netkiln.training.parallel.group import Group
from netkiln.training.parallel.messages import Message
from netkiln.training.parallel.rounds import Averaging, Rounds, Synchronous
from netkiln.training.parallel.settings import DataParallel
from netkiln.training.parallel.shares import shares_of
from netkiln.training.request import Request

if TYPE_CHECKING:
    from netkiln.training.history import History
    from netkiln.training.trainer import Trainer


def fit_together(
    trainer: Trainer, request: Request, settings: DataParallel, group: Group
) -> History:
    if request.truncate or request.workers > 1:
        raise UsageError(
            f"{'truncate' if request.truncate else 'workers'} does not work across processes. "
            "Leave it out, or pass parallel=False."
        )
    replicas.check_alike(group, trainer, _to_agree_on(request, settings))
    replicas.adopt_run(trainer, group.from_first(lambda: replicas.whole_run(trainer)))
    training, validation = shares_of(group, trainer, request, settings.sharded)
    weights = trainer._class_weights(request.class_weight, training, functools.partial(_sum, group))
    rounds = (
        Averaging(trainer, group, weights, settings.average_every)
        if settings.average_every
        else Synchronous(trainer, group, weights)
    )
    fit = ParallelFit(trainer, training, validation, weights, request.callbacks, group, rounds)
    fit._has_arrays = request.has_arrays
    return fit.run(request.epochs, request.progress and group.is_first)


class ParallelFit(Fit):
    """Whatever decides the course of the run comes out of an exchange, so all take the same."""

    def __init__(
        self,
        trainer: Trainer,
        training: Source,
        validation: Source | None,
        class_weights: Mapping[int, Array],
        callbacks: Sequence[Callback],
        group: Group,
        rounds: Rounds,
    ) -> None:
        own = [x for x in callbacks if group.is_first or not x._writes]
        super().__init__(trainer, training, validation, class_weights, own, None, 1)
        self._group, self._rounds = group, rounds
        intervals = [x.steps for x in own if isinstance(x, Checkpoint) and x.steps]
        self._checkpoint_intervals: list[int] = group.values(intervals)[0]

    def run(self, epochs: int, progress: bool) -> History:
        history = super().run(epochs, progress)
        self._agree_to_stop()  # none returns before the last file is written
        return history

    def _agree_to_stop(self) -> bool:
        """The first worker's variables count, whatever a callback or another CPU has done."""
        trainer, group = self._trainer, self._group
        own = replicas.learned(trainer)
        stops, checksums = zip(*group.values([trainer._stopping, own.checksum()]))
        if len(set(checksums)) > 1:
            first = group.from_first(lambda: own)
            with self._hold:
                replicas.adopt_learned(trainer, first)
        return any(stops)

    def _train(self, batches: Iterator[Batch]) -> bool:
        trainer, tally = self._trainer, self._position.tally
        self._leave_tally_to_first()
        try:
            while self._round(batches):
                pass
        finally:
            trainer._stride = 1
        self._pool(tally)
        if not self._rounds.is_stopped and not self._position.steps_in_epoch.numpy():
            raise DataError("There is nothing to train on: no worker has any batches.")
        return not self._rounds.is_stopped

    def _round(self, batches: Iterator[Batch]) -> bool:
        trainer, before = self._trainer, self._trainer.steps
        with self._hold:
            loss = self._rounds.take(batches)
        if loss is None:
            return False
        trainer._stride = trainer.steps - before
        if any(map(trainer._has_passed, self._checkpoint_intervals)):
            self._pool(self._position.tally)
            self._leave_tally_to_first()
        for callback in self._watchers:
            callback.on_step_end(trainer, loss)
        return True

    def _prepare_norms(self) -> None:
        """A worker with one row goes by the statistics, so the others' rows must have set them."""
        if any(0 < x.mass.cell.item() < 2 * UNSEEN for x in self._programs.norms.all):
            first = next(self._batches(), None)
            if any(self._group.values(bool(first and len(first[0]) == 1))):
                self._settle(self._batches())

    def _needs_settled_norms(self) -> bool:
        return True  # the workers must agree, and differ in their callbacks

    def _pooled(self, own: Array) -> Array:
        return _sum(self._group, own)

    def _evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        return self._programs.evaluate(filter(None, batches), self._pool)

    def _pool(self, tally: MetricAccumulator) -> None:
        parts = self._group.gather(Message(arrays=tally.arrays()))
        tally.reset(tally.merged([part.arrays for part in parts]))

    def _leave_tally_to_first(self) -> None:
        """After a pooling, or else the next one would count its examples once for each worker."""
        if not self._group.is_first:
            self._position.tally.reset()


def _to_agree_on(request: Request, settings: DataParallel) -> dict[str, Any]:
    return {
        "epochs": request.epochs,
        "batch_size": repr(request.batch_size),
        "shuffle": bool(request.shuffle),
        "steps_per_epoch": repr(request.steps_per_epoch),
        "class_weight": repr(request.class_weight),
        "x": "arrays" if request.has_arrays else "an iterable",
        "validation": "left out" if request.validation is None else "given",
        "sharded": bool(settings.sharded),
        "average_every": repr(settings.average_every),
    }


def _sum(group: Group, own: Array) -> Array:
    return np.asarray(sum(x.arrays["own"] for x in group.gather(Message(arrays={"own": own}))))
