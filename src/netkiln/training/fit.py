"""`fit`, from top to bottom: the run, an epoch, and the step loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

from netkiln.data.batches import Source
from netkiln.data.feed import Batch
from netkiln.errors import DataError, Diverged, ShapeError, UsageError
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.layers.embedding import Embedding
from netkiln.ops.operands import blaming
from netkiln.optim.chain import Only, Optimizer
from netkiln.optim.plugin import Nested, Plugin
from netkiln.optim.schedules import Plateau
from netkiln.support.arguments import look_up
from netkiln.support.interrupts import holding_interrupts
from netkiln.training.dispatch import Dispatcher
from netkiln.training.history import VALIDATION, History, ProgressBar
from netkiln.training.hooks import Observer, wants_steps
from netkiln.training.norms import Calibration
from netkiln.training.objective import class_tables
from netkiln.training.state import Epoch
from netkiln.training.truncation import Chunks, carrier_for

HUGE_TABLE, BATCH_COST = 2**20, 2**13
"""The elements whose copy is worth avoiding, and those whose copy costs as much as a batch."""


class Fit:
    """One call of `fit`. All that must outlast it is in the `TrainState`.

    Of the `trainer`, which is for the callbacks, it uses only `history`.
    """

    def __init__(self, trainer: Any, dispatcher: Dispatcher) -> None:
        self._trainer, self._dispatcher, self._state = trainer, dispatcher, dispatcher.state
        self._programs = programs = dispatcher.programs
        self._options = options = dispatcher.options
        if programs.binding.lent:
            raise UsageError(
                "fit was called inside updater.averaged(), whose end would undo it. Train after "
                "the block."
            )
        self._source: Source
        self._source, self._validation = dispatcher.sources()
        class_weights = class_tables(options.class_weight, programs.objective, self._class_counts)
        if options.truncate:
            programs.carrier = carrier_for(programs)
            self._source = Chunks(self._source, programs, options.truncate)
        dispatcher.prepare(programs.weigh_classes(class_weights))
        readers = [x for x in options.callbacks if not isinstance(x, Observer)]
        is_watched = bool(self._validation or readers)
        self._calibration = Calibration(dispatcher, self._source, is_watched)
        self._step_callbacks = list(filter(wants_steps, options.callbacks))
        self._reports_scores = _observes(self._state.updater.optimizer)

    def run(self) -> History:
        trainer, dispatcher, options = self._trainer, self._dispatcher, self._options
        names = self._programs.objective.names
        names += [VALIDATION + name for name in names if self._validation]
        trainer.history, self._state.stopping = History({name: [] for name in names}), False
        with blaming("Plateau"):  # it would say so only after the first epoch
            for plugin in self._programs.binding.plugins:
                if isinstance(plugin, Plateau):
                    look_up("score", plugin.monitor, trainer.history)
        with (
            holding_interrupts() as dispatcher.hold,
            ProgressBar(options.progress, options.epochs, self._source.length) as bar,
        ):
            for callback in options.callbacks:
                callback.on_fit_begin(trainer)
            for epoch in range(options.epochs):
                if dispatcher.should_stop():
                    break
                # The first epoch sees all rows of the arrays, so only there can they prove bad.
                may_be_bad = options.has_arrays and not epoch
                with self._undone_on_bad_data() if may_be_bad else nullcontext():
                    scores = self._epoch(epoch, bar)
                if scores is not None:
                    self._close_epoch(scores)
                    bar.report(epoch, scores)
            with dispatcher.hold:
                for callback in options.callbacks:
                    callback.on_fit_end(trainer)
        dispatcher.should_stop()  # workers meet here, so that none returns before the last file
        return cast(History, trainer.history)

    def _epoch(self, epoch: int, bar: ProgressBar) -> dict[str, float] | None:
        """Train and validate. It gives the scores, or None if the run was stopped on the way."""
        done = self._state.begin_epoch(self._source.plan)
        batches = self._dispatcher.grouped(self._calibration.batches(epoch, done))
        batches = self._noted(batches) if self._step_callbacks else batches
        if not self._dispatcher.run(self._steps, iter(bar.track(epoch, batches, done))):
            return None
        self._state.updater.flush()
        self._calibration.end_epoch(epoch)
        scores = self._programs.scores_of_epoch()
        return scores | self._validate(is_first=not epoch)

    def _noted(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._programs.latest_batch = batch or self._programs.latest_batch
            yield batch

    def _validate(self, is_first: bool) -> dict[str, float]:
        if not self._validation:
            return {}
        with blaming("validation"):
            batches = filter(None, self._dispatcher.grouped(self._validation.batches()))
            tested = self._programs.evaluate(batches, self._dispatcher.pool)
            _check_finite(tested["loss"], is_first)
        return {VALIDATION + name: value for name, value in tested.items()}

    def _steps(self, take_step: Callable[[], Any]) -> None:
        """The step loop. The dispatcher says what a step is, and when there are no more."""
        while (loss := take_step()) is not None:
            for callback in self._step_callbacks:
                callback.on_step_end(self._trainer, float(loss))

    def _close_epoch(self, scores: Mapping[str, float]) -> None:
        with self._dispatcher.hold:
            if self._reports_scores:
                self._state.updater.observe(scores)
            self._state.epoch = Epoch(self._state.epoch.finished + 1)
            for name, value in scores.items():
                self._trainer.history[name].append(value)
            for callback in self._options.callbacks:
                callback.on_epoch_end(self._trainer, dict(scores))

    def _class_counts(self, target: int) -> Array:
        if self._source.keeps_position:
            raise UsageError(
                'class_weight="balanced" must first count the classes, which would use up an '
                "iterator. Give the weights as numbers."
            )
        batches = filter(None, self._source.batches())
        return self._dispatcher.total(self._programs.class_counts(target, batches))

    def _has_huge_tables(self) -> bool:
        """Whether scoring all rows is faster than copying the tables that steps barely touch."""
        if self._dispatcher.is_distributed or self._options.truncate:
            return False
        stores = network_of(self._state.model).store.walk()
        tables = {x.declared["table"].variable for _, x in stores if type(x.layer) is Embedding}
        binding, picked, others = self._programs.binding, 0, 0
        for name, x in binding.weights.items():
            if x not in tables:
                others += math.prod(x.cell.shape)
            elif not x.frozen and binding.picks_rows(name, x.axes[0]):
                picked += math.prod(x.cell.shape)
        return picked > HUGE_TABLE + (self._source.length or math.inf) * (BATCH_COST + others)

    @contextmanager
    def _undone_on_bad_data(self) -> Iterator[None]:
        if self._has_huge_tables():  # bad rows then show before anything is written
            self._programs.evaluate(filter(None, self._dispatcher.grouped(self._source.batches())))
            self._validate(is_first=True)
            yield
            return
        roll_back = self._state.mark()
        try:
            yield
        except Diverged:
            raise
        except (DataError, ShapeError):
            with self._dispatcher.hold:
                roll_back()
            raise


def _observes(plugin: Plugin) -> bool:
    """Whether any plugin reads the scores. Telling them costs as much as several small steps."""
    if type(plugin) in (Optimizer, Only):
        return any(map(_observes, cast(Nested, plugin).plugins))
    return type(plugin).observe is not Plugin.observe


def _check_finite(loss: float, is_first: bool) -> None:
    """Rows that gave a finite loss in an earlier epoch are not to blame."""
    if not math.isfinite(loss):
        raise (DataError if is_first else Diverged)(
            f"Its loss is {loss}, by which no epoch can be judged. Look for NaN, infinity or huge "
            "numbers in its rows, and drop or fill them. If there are none, lower the rate."
        )
