"""The compiled steps of a trainer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from netkiln import forks, ops
from netkiln.errors import Diverged
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.layers.memory import remembering
from netkiln.metrics.base import Comparison, ratio
from netkiln.optim.gating import SkipNonFinite
from netkiln.optim.updater import Updater
from netkiln.tensor.core import Tensor, spread
from netkiln.tensor.gradient import grad
from netkiln.tensor.step import Argument, Step
from netkiln.tensor.types import BATCH
from netkiln.tensor.variables import Variable, Weight
from netkiln.training.class_weights import CLASS, membership, weighted_by_class
from netkiln.training.feed import Batch, Feed, Tensors, Variants
from netkiln.training.objective import Objective, Statistics
from netkiln.training.position import Position
from netkiln.training.tally import Tally

_ADVICE = "Look for NaN or infinity in the data, lower the rate, or clip the gradients."
_NOT_FINITE = (
    f"The loss is {{loss}} at step {{step}}, which was not taken. {_ADVICE} To skip such steps, "
    "and those whose gradients alone are not finite, put nk.optim.SkipNonFinite() first in the "
    "optimizer."
)


class Programs:
    """Each is traced and compiled when it is first called."""

    def __init__(
        self, model: Model, objective: Objective, updater: Updater, position: Position, seed: int
    ) -> None:
        self._model, self._objective, self._position = model, objective, position
        self.updater, self.feed = updater, Feed(model._ports, objective.targets)
        self._skips = any(isinstance(x, SkipNonFinite) for x in updater.optimizer._walk())
        self._variants = functools.partial(Variants, feed=self.feed, seed=seed)
        self.update = self._variants(self._update)
        self.gradients = self._variants(self._gradients)
        self._test, self._tally = self._variants(self._score), Tally(objective.scores)
        self._testing = forks.new_lock()
        self._fitting: dict[tuple[Any, ...], Variants] = {}
        self._sharing: dict[tuple[int, ...], tuple[Variants, Variants]] = {}
        self._applying: dict[tuple[str, ...], Step] = {}
        self._seed = seed
        self._counting: dict[int, Variants] = {}
        self._class_weights: dict[int, Variable] = {}

    def evaluate(
        self, batches: Iterable[Batch], pool: Callable[[Tally], None] | None = None
    ) -> dict[str, float]:
        """`pool` adds what other workers have seen."""
        with self._testing:
            self._tally.reset()
            for number, batch in enumerate(batches):
                step = self._test.step_for(batch)
                step.calls = number
                self._tally.keep(step(*batch))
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
        """A worker's part of a step: the mass of each loss, and the gradients of their totals.

        The second takes a divisor for each total, and counts in the epoch's tally. It gives the
        sum of the quotients, the first mass, the gradients and the values to keep.
        """
        if (key := self._weighted(class_weights)) not in self._sharing:
            divisors = [Argument(name, (), frozenset()) for name in self._objective._losses]
            self._sharing[key] = (
                self._variants(functools.partial(self._masses, key)),
                self._variants(functools.partial(self._share, key), states=divisors),
            )
        return self._sharing[key]

    def applying(self, names: tuple[str, ...]) -> Step:
        """The rest of such a step. It takes a factor, then the gradients of these weights."""

        def apply(factor: Tensor, *gradients: Tensor) -> None:
            self.updater.apply({k: x * factor.astype(x.dtype) for k, x in zip(names, gradients)})
            for counter in (self._position.steps, self._position.steps_in_epoch):
                counter.set(counter + 1)

        if names not in self._applying:
            axes = [("factor", ()), *((name, self.updater._weights[name].axes) for name in names)]
            arguments = [Argument(name, own, frozenset()) for name, own in axes]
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
        if self._skips and not next(iter(statistics.values()))["mass"]:
            raise Diverged(
                f"No step of this epoch, up to step {self._position.steps.numpy()}, had a finite "
                f"loss, so SkipNonFinite skipped them all. {_ADVICE}"
            )
        return self._objective.results(statistics)

    @functools.cached_property
    def _concurrent_updater(self) -> Updater:
        """It works on the same state, but takes each weight's lock."""
        twin = Updater(self.updater.optimizer, self._model, concurrent=True)
        twin.state.update(self.updater.state)
        return twin

    # What is traced.

    def _compare(self, batch: Tensors, *, training: bool) -> list[Comparison]:
        outputs = self._model(*batch.inputs, training=training)
        return self._objective.compare(outputs, batch.targets, batch.weights, batch.lists)

    def _score(self, batch: Tensors) -> dict[str, Tensor]:
        compared = self._compare(batch, training=False)
        return self._tally.add(
            self._objective.loss(compared)[1] | self._objective.metrics(compared)
        )

    def _gradients(self, batch: Tensors) -> dict[str, Tensor]:
        variables = self._model.variables
        before = [x.value for x in variables.values()]
        trained = {k: x for k, x in variables.items() if isinstance(x, Weight) and not x.frozen}
        gradients = grad(self._objective.loss(self._compare(batch, training=True))[0], trained)
        for variable, value in zip(variables.values(), before):
            variable.set(value)  # takes back what layers wrote to their state
        return gradients

    def _update(self, batch: Tensors) -> Tensor:
        before = self._model_state()
        loss, _ = self._objective.loss(self._compare(batch, training=True))
        self._minimize(self.updater, loss, before)
        return loss

    def _fit(
        self,
        updater: Updater,
        weighted: Sequence[int],
        states: Sequence[Argument] | None,
        batch: Tensors,
    ) -> Any:
        position, before = self._position, self._model_state()
        with nullcontext() if states is None else remembering(batch.states) as memory:
            compared = self._compare(batch, training=True)
        loss, statistics = self._measure(compared, weighted)
        self._minimize(updater, loss, before)
        position.steps_in_epoch.set(position.steps_in_epoch + 1)
        kept = position.tally.add(statistics, ops.isfinite(loss) if self._skips else None)
        if memory is None:
            return (loss, kept, {}) if kept else loss
        rows = {BATCH: batch.inputs[0].extents[BATCH]}
        last = {name: spread(x, rows | x.extents) for name, x in memory.last.items()}
        return loss, kept, {x.name: last[x.name].transpose(*x.axes) for x in states or ()}

    def _measure(
        self, compared: Sequence[Comparison], weighted: Sequence[int]
    ) -> tuple[Tensor, Statistics]:
        by_class = [
            weighted_by_class(x, self._class_weights[target]) if target in weighted else x
            for target, x in enumerate(compared)
        ]
        loss, statistics = self._objective.loss(by_class)
        return loss, statistics | self._objective.metrics(compared)

    def _masses(self, weighted: Sequence[int], batch: Tensors) -> list[Tensor]:
        """Of the model, only its masks are computed."""
        with ops.only_if(ops.constant(False)):  # layers must not write their state twice
            _, statistics = self._measure(self._compare(batch, training=True), weighted)
        return [statistics[name]["mass"] for name in self._objective._losses]

    def _share(self, weighted: Sequence[int], batch: Tensors) -> Any:
        loss, statistics = self._measure(self._compare(batch, training=True), weighted)
        losses = [statistics[name] for name in self._objective._losses]
        terms = [
            ratio(factor * own["total"].astype("float64"), divisor)
            for own, factor, divisor in zip(
                losses, self._objective.factors.values(), batch.states.values()
            )
        ]
        share = self._vetted(sum(terms[1:], terms[0]), loss, self._position.steps + 1)
        kept = self._position.tally.add(statistics)
        return share, losses[0]["mass"], self.updater._gradients(share), kept

    def _vetted(self, value: Tensor, loss: Tensor, step: Tensor) -> Tensor:
        """The value to differentiate. A loss that is not finite fails a check, or makes it NaN."""
        if self._skips:  # an infinite loss may well have finite gradients
            return value * ops.where(ops.isfinite(loss), 1.0, math.nan).astype(value.dtype)
        ops.check(ops.isfinite(loss), _NOT_FINITE, Diverged, loss=loss, step=step)
        return value

    def _model_state(self) -> dict[Variable, Tensor]:
        """What a skipped step must put back, such as running statistics."""
        variables = self._model.variables.values() if self._skips else ()
        return {x: x.value for x in variables if not isinstance(x, Weight)}

    def _minimize(self, updater: Updater, loss: Tensor, before: Mapping[Variable, Tensor]) -> None:
        number, is_finite = self._position.steps.set(self._position.steps + 1), ops.isfinite(loss)
        loss = self._vetted(loss, loss, number)
        for variable, value in before.items():
            variable.set(ops.where(is_finite, variable.value, value))
        updater.minimize(loss)
