"""The loop of `fit`."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from netkiln import engines
from netkiln.data.batches import Source, Table
from netkiln.data.feed import Batch
from netkiln.errors import DataError, Diverged, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.jit.queues import BatchedCalls, DeviceQueue
from netkiln.jit.step import Step
from netkiln.ops.labels import blaming
from netkiln.optim.schedules import Plateau
from netkiln.support.arguments import look_up
from netkiln.support.interrupts import Hold, holding_interrupts
from netkiln.training.callbacks import Callback
from netkiln.training.history import VALIDATION, History
from netkiln.training.norms import without_lone_row
from netkiln.training.progress import Display, display
from netkiln.training.snapshots import Snapshot
from netkiln.training.truncation import Chunk, Chunks, carried_states
from netkiln.training.workers import share_out

if TYPE_CHECKING:
    from netkiln.training.trainer import Trainer


class Fit:
    """One call of `fit`. All that must outlast it, or be saved, is in the trainer."""

    def __init__(
        self,
        trainer: Trainer,
        training: Source,
        validation: Source | None,
        class_weights: Mapping[int, Array],
        callbacks: Sequence[Callback],
        truncate: int | None,
        workers: int,
    ) -> None:
        self._trainer, self._position = trainer, trainer._position
        self._programs = trainer._programs
        self._validation, self._workers, self._hold = validation, workers, Hold()
        self._callbacks, self._watchers = callbacks, [x for x in callbacks if x._wants_steps()]
        if workers > 1 and (truncate or self._watchers):
            culprit = "truncate" if truncate else f"{type(self._watchers[0]).__name__} by step"
            raise UsageError(
                f"With workers={workers} the steps have no order, which {culprit} needs. Use one "
                "worker."
            )
        if trainer.updater._lent:
            raise UsageError(
                "fit was called inside updater.averaged(), whose end would undo it. Train after "
                "the block."
            )
        self._has_arrays = isinstance(training, Table)
        states = carried_states(trainer.model, trainer._objective) if truncate else None
        self._source: Source | Chunks = training
        if truncate:
            feed = self._programs.feed
            self._source = Chunks(training, feed, truncate, trainer.model, trainer._objective)
        self._carried = [state.name for state in states or ()]
        self._gives_more = states is not None or self._position.tally.keeps_values
        fitting = functools.partial(self._programs.fitting, class_weights, states, workers > 1)
        self._fresh, self._resumed = fitting(resumes=False), fitting(resumes=True)

    def run(self, epochs: int, progress: bool) -> History:
        trainer, names = self._trainer, self._trainer._objective.names
        names += [VALIDATION + name for name in names if self._validation]
        trainer.history, trainer._stopping = History({name: [] for name in names}), False
        with blaming("Plateau"):  # it would say so only after the first epoch
            for plugin in trainer.updater.optimizer._walk():
                if isinstance(plugin, Plateau):
                    look_up("score", plugin.monitor, trainer.history)
        with (
            holding_interrupts() as self._hold,
            display(progress, epochs, self._source.length) as shown,
        ):
            for callback in self._callbacks:
                callback.on_fit_begin(trainer)
            for epoch in range(epochs):
                if self._agree_to_stop():
                    break
                # The first epoch sees all rows of the arrays, so only there can they prove bad.
                may_be_bad = self._has_arrays and not epoch
                with self._undone_on_bad_data() if may_be_bad else nullcontext():
                    scores = self._epoch(shown, epoch, is_last=epoch == epochs - 1)
                if scores is not None:
                    self._close_epoch(scores)
                    shown.report(epoch, scores)
            with self._hold:
                for callback in self._callbacks:
                    callback.on_fit_end(trainer)
        return trainer.history

    def _agree_to_stop(self) -> bool:
        return self._trainer._stopping

    def _evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        return self._programs.evaluate(batches)

    def _epoch(self, shown: Display, epoch: int, is_last: bool) -> dict[str, float] | None:
        """The scores, or None if the run was stopped on the way."""
        position = self._position
        done = position.begin(self._source.plan)
        batches = shown.track(epoch, self._batches(done), done)
        latest: list[Batch] = []
        has_norms = bool(self._programs.norms.all)
        if has_norms and not self._has_arrays:
            batches = _noting_last(batches, latest)
        elif has_norms and not epoch:
            self._prepare_norms()
        if not self._train(iter(batches)):
            return None
        self._trainer.updater.flush()
        if has_norms and (is_last or self._needs_settled_norms()):
            self._settle(self._batches() if self._has_arrays else latest)
        scores = self._programs.scores_of_epoch()
        if self._validation:
            with blaming("validation"):
                tested = self._evaluate(self._validation.batches())
                _check_finite(tested["loss"], is_first=not epoch)
            scores |= {VALIDATION + name: value for name, value in tested.items()}
        return scores

    def _batches(self, done: int = 0) -> Iterator[Batch]:
        source, epoch = self._source, self._position.epoch.finished
        if self._programs.norms.all and isinstance(source, Table):
            return without_lone_row(source, epoch, done)
        return source.batches(epoch, done)

    def _prepare_norms(self) -> None:
        """A batch norm refuses one value as its first batch, which here it is made to be."""
        if len((first := next(self._batches()))[0]) == 1:
            self._programs.norms.measure(first)

    def _needs_settled_norms(self) -> bool:
        """Whether anything reads the statistics before they are next measured from scratch."""
        is_plain = isinstance(self._source, Table) and self._source.batch_size > 2  # no lone row
        return bool(self._validation or self._callbacks or not is_plain)

    def _settle(self, batches: Iterable[Batch]) -> None:
        with self._hold:
            self._programs.norms.settle(batches, self._pooled, is_ample=self._has_arrays)

    def _pooled(self, own: Array) -> Array:
        return own

    def _train(self, batches: Iterator[Batch]) -> bool:
        """Whether all steps of the epoch were taken."""
        if self._workers == 1:
            self._consume(batches)
        else:
            if not self._has_arrays:  # an iterable may fill the same arrays for each batch
                batches = map(copy.deepcopy, batches)
            share_out(batches, self._consume_concurrently, self._workers, self._hold)
        return not self._trainer._stopping

    def _consume(self, batches: Iterable[Batch]) -> None:
        trainer, steps, step_for = self._trainer, self._trainer._steps, self._fresh.step_for
        if engines.is_on_device() and not self._gives_more and not self._watchers:
            self._consume_ahead(batches)
            return
        for batch in batches:
            if self._gives_more:
                loss = self._step_and_keep(batch)
            else:
                step = step_for(batch)
                step.calls = steps.item()
                loss = step(*batch)
            for callback in self._watchers:
                callback.on_step_end(trainer, float(loss))
            if trainer._stopping:
                break

    def _consume_ahead(self, batches: Iterable[Batch]) -> None:
        """Nobody reads the loss, so the device works while the next batches are sent to it."""
        with DeviceQueue() as backlog:
            for number, batch in enumerate(batches, self._trainer.steps):
                step = self._fresh.step_for(batch)
                step.calls = number
                backlog.add(step, batch)
                if self._trainer._stopping:
                    break

    def _step_and_keep(self, batch: Batch) -> Any:
        position = self._position
        resumes = isinstance(batch, Chunk) and bool(position.carried)
        step = (self._resumed if resumes else self._fresh).step_for(batch)
        step.calls = self._trainer.steps
        states = [position.carried[name] for name in self._carried if resumes]
        with self._hold:
            loss, kept, position.carried = step(*batch, *states)
            position.tally.keep(kept)
        return loss

    def _consume_concurrently(self, batches: Iterable[Batch]) -> None:
        first, series = self._trainer.steps, BatchedCalls()
        for batch in batches:
            step: Step = self._fresh.step_for(batch)
            if step.calls < first:
                step.calls = first
            if self._gives_more:
                self._position.tally.keep(step(*batch)[1])
            else:
                series.add(step, batch)
            if self._trainer._stopping:
                break
        series.flush()

    def _close_epoch(self, scores: Mapping[str, float]) -> None:
        trainer = self._trainer
        with self._hold:
            trainer.updater.observe(scores)
            self._position.finish()
            trainer.history._record(scores)
            for callback in self._callbacks:
                callback.on_epoch_end(trainer, dict(scores))

    @contextmanager
    def _undone_on_bad_data(self) -> Iterator[None]:
        before = Snapshot(self._trainer)
        try:
            yield
        except Diverged:
            raise
        except (DataError, ShapeError):
            with self._hold:
                before.restore()
            raise


def _noting_last(batches: Iterable[Batch], latest: list[Batch]) -> Iterator[Batch]:
    """An iterable may not serve again, and of a resumed epoch only the last batch is sure."""
    for batch in batches:
        if batch and (len(batch[0]) > 1 or not latest):
            latest[:] = [batch]
        yield batch


def _check_finite(loss: float, is_first: bool) -> None:
    """Rows that gave a finite loss in an earlier epoch are not to blame."""
    if not math.isfinite(loss):
        raise (DataError if is_first else Diverged)(
            f"Its loss is {loss}, by which no epoch can be judged. Look for NaN, infinity or huge "
            "numbers in its rows, and drop or fill them. If there are none, lower the rate."
        )
