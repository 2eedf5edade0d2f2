"""The compiled steps of a trainer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.data.feed import Batch, Feed
from netkiln.data.padding import Argument
from netkiln.errors import Diverged
from netkiln.graph.model import Model
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.metrics.base import Comparison, Measure, ratio
from netkiln.module.recurrence import remembering
from netkiln.ops.gradient import gradients_or_none
from netkiln.optim.guard import all_of, is_sound
from netkiln.optim.updater import Updater
from netkiln.support import forks
from netkiln.tensor.core import Tensor, broadcast
from netkiln.tensor.variables import Variable, Weight
from netkiln.training.accumulator import MetricAccumulator
from netkiln.training.class_weights import CLASS, membership, weighted_by_class
from netkiln.training.norms import Norms
from netkiln.training.objective import Objective, Statistics
from netkiln.training.position import Position
from netkiln.training.variants import Tensors, Variants

_ADVICE = "Look for NaN or infinity in the data, lower the rate, or clip the gradients."
_NOT_FINITE = (
    f"The loss is {{loss}} at step {{step}}, which was not taken. {_ADVICE} To skip such steps, "
    "put nk.optim.SkipNonFinite() first in the optimizer."
)


class Programs:
    """Each is traced and compiled when it is first called."""

    def __init__(
        self, model: Model, objective: Objective, updater: Updater, position: Position, seed: int
    ) -> None:
        self._model, self._objective, self._position = model, objective, position
        self.updater, self.feed = updater, Feed(model._ports, objective.targets)
        self._variants = functools.partial(Variants, feed=self.feed, seed=seed)
        self.update = self._variants(self._update)
        self.gradients = self._variants(self._gradients)
        self.norms = Norms(model, self._variants)
        self._test, self._tally = self._variants(self._score), MetricAccumulator(objective.scores)
        self._testing = forks.new_lock()
        self._fitting: dict[tuple[Any, ...], Variants] = {}
        self._sharing: dict[tuple[int, ...], tuple[Variants, Variants]] = {}
        self._applying: dict[tuple[str, ...], Step] = {}
        self._seed = seed
        self._counting: dict[int, Variants] = {}
        self._class_weights: dict[int, Variable] = {}

    def evaluate(
        self, batches: Iterable[Batch], pool: Callable[[MetricAccumulator], None] | None = None
    ) -> dict[str, float]:
        """`pool` adds what other workers have seen."""
        with self._testing:
            self._tally.reset()
            for number, batch in enumerate(batches):
                step = self._test.step_for(batch)
                step.calls = number
                run, count = functools.partial(_on_rows, step, batch), len(batch[0])
                for _, kept in self._model._predictor.pieces(run, count, count):
                    self._tally.keep(kept)
            if pool:
                pool(self._tally)
            statistics = self._tally.statistics()
            self._tally.reset()
        return self._objective.results(statistics)

    def class_counts(self, target: int, batches: Iterable[Batch]) -> Array:
        """The valid positions of each class. Of the model, only its masks are computed."""

        def count(batch: Tensors) -> Tensor:
            compared = self._compare(batch, training=False)[target]._replace(weight=None)
            return compared.total(membership(compared).astype("float64"), CLASS)

        variants = self._counting.setdefault(target, self._variants(count))
        return np.asarray(sum(variants.step_for(batch)(*batch) for batch in batches))

    def fitting(
        self,
        class_weights: Mapping[int, Array],
        states: Sequence[Argument] | None,
        concurrent: bool,
        resumes: bool,
    ) -> Variants:
        """An update that also counts in the epoch's tally.

        It gives the loss or, if there are any, also the values to keep and the recurrent `states`.
        One that `resumes` takes those of the chunk before.
        """
        key = self._weighted(class_weights), states is None, concurrent, resumes
        if key not in self._fitting:
            updater = self._concurrent_updater if concurrent else self.updater
            function = functools.partial(self._fit, updater, tuple(class_weights), states)
            self._fitting[key] = self._variants(function, states=(states or ()) if resumes else ())
        return self._fitting[key]

    def sharing(self, class_weights: Mapping[int, Array]) -> tuple[Variants, Variants]:
        """A worker's part of a step: the positions of each loss, and the gradients of the totals.

        The second takes a divisor for each total, and counts in the epoch's tally. It gives the
        positions, the total and the mass of each loss, then the gradients and the values to keep.
        """
        if (key := self._weighted(class_weights)) not in self._sharing:
            divisors = [Argument(name, (), frozenset()) for name in self._objective._losses]
            self._sharing[key] = (
                self._variants(functools.partial(self._positions, key)),
                self._variants(functools.partial(self._share, key), states=divisors),
            )
        return self._sharing[key]

    def applying(self, names: tuple[str, ...]) -> Step:
        """The rest of such a step, which gives whether it was made rather than skipped.

        It takes a factor, the number of positions, then the gradients of these weights.
        """

        def apply(factor: Tensor, positions: Tensor, *gradients: Tensor) -> Tensor:
            scaled = {k: x * factor.astype(x.dtype) for k, x in zip(names, gradients)}
            with ops.only_if(positions > 0):
                is_made = self.updater._update(scaled, positions, self._position.steps + 1)
            for counter in (self._position.steps, self._position.steps_in_epoch):
                counter.set(counter + 1)
            return ops.constant(True) if is_made is None else is_made

        if names not in self._applying:
            axes = {"factor": (), "positions": ()}.items()
            weights = [(name, self.updater._weights[name].axes) for name in names]
            arguments = [Argument(name, own, frozenset()) for name, own in [*axes, *weights]]
            self._applying[names] = Step(apply, arguments, self._seed ^ 1)  # not dropout's draws
        return self._applying[names]

    def _weighted(self, class_weights: Mapping[int, Array]) -> tuple[int, ...]:
        """Put class weights in force, and give the numbers of their targets."""
        for target, table in class_weights.items():
            new = Variable(table, CLASS, dtype="float64", name="class_weight")
            self._class_weights.setdefault(target, new).assign(table)
        return tuple(class_weights)

    def scores_of_epoch(self) -> dict[str, float]:
        statistics = self._position.tally.statistics()
        masses = (statistics[name]["mass"] for name in self._objective._losses)
        if self.updater.skipped and not any(masses):
            raise Diverged(
                f"No step of this epoch, up to step {self._position.steps.numpy()}, was finite, "
                f"so SkipNonFinite skipped them all. {_ADVICE}"
            )
        return self._objective.results(statistics)

    @functools.cached_property
    def _concurrent_updater(self) -> Updater:
        """It works on the same state, but takes each weight's lock."""
        twin = Updater(self.updater.optimizer, self._model, concurrent=True)
        twin.state.update(self.updater.state)
        twin._skipped = self.updater._skipped
        return twin

    # What is traced.

    def _compare(self, batch: Tensors, *, training: bool) -> list[Comparison]:
        outputs = self._model(*batch.inputs, training=training)
        return self._objective.compare(outputs, batch.targets, batch.weights)

    def _score(self, batch: Tensors) -> dict[str, Tensor]:
        return self._tally.add(self._measure(self._compare(batch, training=False))[1])

    def _gradients(self, batch: Tensors) -> dict[str, Tensor]:
        variables = self._model.variables
        before = [x.value for x in variables.values()]
        trained = {k: x for k, x in variables.items() if isinstance(x, Weight) and not x.frozen}
        losses = self._objective.losses(self._compare(batch, training=True)).values()
        pull = self._objective.total(x.pull for x in losses)
        found = gradients_or_none(pull, list(trained.values()))
        gradients = {
            name: ops.full_like(x, 0) if gradient is None else gradient
            for (name, x), gradient in zip(trained.items(), found)
        }
        for variable, value in zip(variables.values(), before):
            variable.set(value)  # takes back what layers wrote to their state
        return gradients

    def _update(self, batch: Tensors) -> Tensor:
        compared = self._compare(batch, training=True)
        losses = list(self._objective.losses(compared).values())
        return self._minimize(self.updater, losses, compared)[0]

    def _fit(
        self,
        updater: Updater,
        weighted: Sequence[int],
        states: Sequence[Argument] | None,
        batch: Tensors,
    ) -> Any:
        position = self._position
        with nullcontext() if states is None else remembering(batch.states) as memory:
            compared = self._compare(batch, training=True)
        losses, statistics = self._measure(compared, weighted)
        loss, is_made = self._minimize(updater, losses, compared)
        position.steps_in_epoch.set(position.steps_in_epoch + 1)
        kept = position.tally.add(statistics, is_made)
        if memory is None:
            return (loss, kept, {}) if kept else loss
        rows = {BATCH: batch.inputs[0].extents[BATCH]}
        last = {name: broadcast(x, rows | x.extents) for name, x in memory.last.items()}
        return loss, kept, {x.name: last[x.name].transpose(*x.axes) for x in states or ()}

    def _measure(
        self, compared: Sequence[Comparison], weighted: Sequence[int] = ()
    ) -> tuple[list[Measure], Statistics]:
        by_class = [
            weighted_by_class(x, self._class_weights[target]) if target in weighted else x
            for target, x in enumerate(compared)
        ]
        losses = self._objective.losses(by_class)
        statistics = {name: x.statistics for name, x in losses.items()}
        return list(losses.values()), statistics | self._objective.metrics(compared)

    def _positions(self, weighted: Sequence[int], batch: Tensors) -> list[Tensor]:
        """Of the model, only its masks are computed."""
        with ops.only_if(ops.constant(False)):  # layers must not write their state twice
            losses, _ = self._measure(self._compare(batch, training=True), weighted)
        return [x.positions for x in losses]

    def _share(self, weighted: Sequence[int], batch: Tensors) -> Any:
        state = [x for x in self.updater._statistics.values() if x.dtype in FLOATS]
        before = [x.value for x in state]
        losses, statistics = self._measure(self._compare(batch, training=True), weighted)
        totals = (x.statistics["total"].astype("float64") for x in losses)
        share = self._objective.total(map(ratio, totals, batch.states.values()))
        is_state_sound = all_of(is_sound(new, old).all() for new, old in zip(state, before))
        share = _spoiled(self._vetted(share, self._position.steps + 1), ~is_state_sound)
        numbers = [(x.positions, x.statistics["total"], x.statistics["mass"]) for x in losses]
        return numbers, self.updater._gradients(share), self._position.tally.add(statistics)

    def _vetted(self, loss: Tensor, step: Tensor) -> Tensor:
        """The value to differentiate. A loss that is not finite fails a check, or is skipped."""
        if self.updater._skips:  # an infinite loss may well have finite gradients
            return _spoiled(loss, ~ops.isfinite(loss))
        ops.check(ops.isfinite(loss), _NOT_FINITE, Diverged, loss=loss, step=step)
        return loss

    def _minimize(
        self, updater: Updater, losses: Sequence[Measure], compared: Sequence[Comparison]
    ) -> tuple[Tensor, Tensor | None]:
        """The loss to report, and whether the update is made, or None if it is never skipped."""
        step = self._position.steps.set(self._position.steps + 1)
        pull = self._vetted(self._objective.total(x.pull for x in losses), step)
        positions = sum((x.positions for x in losses[1:]), losses[0].positions)
        may_be_empty = any(x.output.factors or x.target.factors for x in compared)
        with ops.only_if(positions > 0) if may_be_empty else nullcontext():  # nor by momentum
            is_made = updater._update(updater._gradients(pull), positions, step)
        return self._objective.total(x.mean for x in losses), is_made


def _on_rows(step: Step, batch: Batch, rows: slice) -> Any:
    return step(*(batch if rows == slice(0, len(batch[0])) else [x[rows] for x in batch]))


def _spoiled(loss: Tensor, condition: Tensor) -> Tensor:
    """The loss, with NaN for all its gradients if the condition holds."""
    return loss * ops.where(condition, math.nan, 1.0).astype(loss.dtype)
