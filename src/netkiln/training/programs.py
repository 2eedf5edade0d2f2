"""The compiled steps of a trainer, and the functions on tensors that they are traced from."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.data.blocks import Block
from netkiln.data.feed import Batch, Feed, values_of
from netkiln.data.padding import Argument
from netkiln.data.ports import WeightPort
from netkiln.errors import Diverged
from netkiln.graph.network import run_model
from netkiln.ir.graph import Array
from netkiln.jit.queues import sweep
from netkiln.jit.step import Compiled
from netkiln.jit.traced import Traced
from netkiln.metrics.base import Comparison, Measure
from netkiln.module.augmenting import augmenting
from netkiln.module.layer import Run
from netkiln.module.recurrence import Carrier
from netkiln.module.settings import standing_in
from netkiln.ops.gradient import gradients_or_none
from netkiln.optim.binding import Binding
from netkiln.optim.settings import OUTSIDE
from netkiln.optim.updater import binding_of
from netkiln.support import forks
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable, Weight
from netkiln.training.feeds import ModelFeed, TrainingFeed
from netkiln.training.objective import CLASS, Statistics, augmented, membership, weighted_by_class
from netkiln.training.sharing import Tracer, Variables, build_of, shared_traces
from netkiln.training.state import MetricAccumulator, TrainState

_ADVICE = "Look for NaN or infinity in the data, lower the rate, or clip the gradients."
_NOT_FINITE = (
    f"The loss is {{loss}} at step {{step}}, which was not taken. {_ADVICE} To skip such steps, "
    "put nk.optim.SkipNonFinite() first in the optimizer."
)


class Tensors(NamedTuple):
    """A batch inside a step, and any further arguments of the step."""

    inputs: Sequence[Tensor]
    targets: Sequence[Tensor]
    weights: Sequence[Tensor]
    extra: Sequence[Tensor]


class BatchFunction:
    """A function of `Tensors`, compiled for each rank of sample weights that it meets."""

    def __init__(
        self,
        function: Callable[[Tensors], Any],
        feed: Feed,
        extra: Sequence[Argument],
        compiled: Callable[..., Compiled],
    ) -> None:
        self._function, self._feed, self._extra, self._compiled = function, feed, extra, compiled
        self.unweighted, self._count = self._specialized(()), len(feed.ports)
        self._weighted: dict[tuple[int, ...], Compiled] = {}

    def step_for(self, batch: Batch) -> Compiled:
        """The step that takes this batch, and then an array for each extra argument."""
        if len(batch) == self._count:
            return self.unweighted
        ranks = tuple([values_of(weight).ndim for weight in batch[self._count :]])
        return self._weighted.get(ranks) or self._weighted.setdefault(
            ranks, self._specialized(ranks)
        )

    def _specialized(self, ranks: Sequence[int]) -> Compiled:
        feed, function = self._feed, self._function
        ports = [*feed.ports, *map(WeightPort, feed.weighted, ranks)]
        a, b, c = len(feed.inputs), len(feed.ports), len(ports)

        def traced(*given: Tensor) -> Any:
            return function(Tensors(given[:a], given[a:b], given[b:c], given[c:]))

        return self._compiled(traced, [*(port.argument for port in ports), *self._extra])


class Programs:
    """What a trainer has in this process alone: its feeds and steps, each compiled at first use."""

    def __init__(self, state: TrainState) -> None:
        self.state, self.objective, self.seed = state, state.objective, state.seed
        self.binding = binding_of(state.updater)
        self.feed, self.training_feed = ModelFeed(state), TrainingFeed(state)
        self.carrier: Carrier | None = None
        """That of the recurrent state, once a `fit` has truncated."""
        self.cache: dict[tuple[Any, ...], Any] = {}
        self._class_weights: dict[int, Variable] = {}
        self.weighted_targets: tuple[int, ...] = ()
        self.latest_batch: Batch = ()
        """For callbacks by step: the targets with class weights, and what `fit` has just taken."""
        self._test_scores, self._testing = (
            MetricAccumulator(self.objective.scores),
            forks.new_lock(),
        )
        self._lacks_memory = False
        """Whether a batch has had to be scored in pieces."""
        self.update = self.compiled(Programs._update)

    def compiled(
        self,
        function: Callable[..., Any],
        *settings: Any,
        extra: Sequence[Argument] = (),
        worker: tuple[int, int] = (0, 1),
    ) -> BatchFunction:
        """`function(programs, batch, *settings)` as a step, made once for each set of arguments.

        The count of steps numbers its random draws, which differ for each `worker`: (rank, size).
        """
        if (key := (function, settings, tuple(extra), worker)) not in self.cache:
            (rank, size), steps = worker, self.state.steps.cell.item
            counter = steps if size == 1 else lambda: steps() * size + rank
            tracer = functools.partial(self._trace, key)
            compiled = functools.partial(Compiled, seed=self.seed, counter=counter, tracer=tracer)

            def traced(batch: Tensors) -> Any:
                found = self.feed.network.store.settings_by_name().items()
                with standing_in({x: self.binding.state[OUTSIDE + name] for name, x in found}):
                    return function(self, batch, *settings)

            new = BatchFunction(traced, self.feed, extra, compiled)
            self.cache.setdefault(key, new)
        return self.cache[key]  # type: ignore[no-any-return]

    def _trace(self, key: Any, signature: Any, make: Tracer) -> Traced:
        """In a population, another trainer of the same build may have traced this step."""
        if (shared := shared_traces.get()) is None:
            return make()
        state = self.state
        own = {f"class_weight/{i}": x for i, x in self._class_weights.items()} | state.variables()
        own |= {x.name: x for x in (state.steps, state.steps_in_epoch, self.binding.skipped)}
        cells = {name: x.cell for name, x in own.items()}
        variables = Variables(cells, {"training": state.scores, "test": self._test_scores})
        return shared.trace(lambda: build_of(state, variables, (key, signature)), variables, make)

    def evaluate(
        self, batches: Iterable[Batch], pool: Callable[[MetricAccumulator], None] | None = None
    ) -> dict[str, float]:
        """The scores on these batches. `pool` adds what other workers have seen."""
        function, scores, number = self.compiled(Programs._score), self._test_scores, 0
        with self._testing:
            scores.reset()
            for batch in batches:
                number = self._add_scores(function.step_for(batch), batch, number)
            if pool:
                pool(scores)
            statistics = scores.statistics()
            scores.reset()
        # With loss weights as they are before any schedule, so that epochs can be ranked.
        return self.objective.results(statistics, self.binding.settings)

    def _add_scores(self, step: Compiled, batch: Batch, number: int) -> int:
        """Score a batch or a block by calls that draw from `number` on, and give the next one."""
        if isinstance(batch, Block) and not self._lacks_memory:
            sweep(step, batch, batch.length, number)
            return number + batch.length
        numbers = itertools.count(number)
        for part in batch.batches() if isinstance(batch, Block) else [batch]:
            run, size = functools.partial(_on_rows, step, part, numbers), len(part[0])
            for rows, kept in self.feed.network.predictor.pieces(run, size, size):
                self._lacks_memory |= rows.stop < size
                self._test_scores.keep(kept)
        return next(numbers)

    def class_counts(self, target: int, batches: Iterable[Batch]) -> Array:
        """The valid positions of each class. Of the model, only its masks are computed."""
        function = self.compiled(Programs._count_classes, target)
        return np.asarray(sum(function.step_for(batch).run(batch) for batch in batches))

    def weigh_classes(self, class_weights: Mapping[int, Array]) -> tuple[int, ...]:
        """Put class weights in force, and give the numbers of their targets."""
        for target, table in class_weights.items():
            new = Variable(table, CLASS, dtype="float64", name="class_weight")
            self._class_weights.setdefault(target, new).assign(table)
        self.weighted_targets = tuple(class_weights)
        return self.weighted_targets

    def scores_of_epoch(self) -> dict[str, float]:
        statistics = self.state.scores.statistics()
        masses = (statistics[name]["mass"] for name in self.objective.loss_scores)
        if not any(masses) and self.state.updater.skipped:
            raise Diverged(
                f"No step of this epoch, up to step {self.state.steps.numpy()}, was finite, "
                f"so SkipNonFinite skipped them all. {_ADVICE}"
            )
        return self.objective.results(statistics)

    @functools.cached_property
    def _concurrent_binding(self) -> Binding:
        return self.binding.concurrently()

    # What is traced.

    def fit_step(
        self,
        batch: Tensors,
        weighted: Sequence[int],
        truncates: bool,
        is_concurrent: bool,
        are_alike: bool,
    ) -> Any:
        """An update that also counts in the epoch's scores.

        It gives the loss or, if there are any, also the values to keep and the recurrent states.
        `are_alike` says that all batches differ only in their rows, and in any masks.
        """
        state, carried = self.state, {}
        if truncates and self.carrier:
            rows = batch.inputs[0].extents[BATCH]
            compared, last = self.carrier.run(lambda: self.compare(batch), batch.extra, rows)
            carried = {x.name: value for x, value in zip(self.carrier.arguments, last)}
        else:
            compared = self.compare(batch)
        losses, statistics = self.measure(compared, weighted)
        binding = self._concurrent_binding if is_concurrent else self.binding
        loss, is_made = self._minimize(binding, losses, compared, are_alike)
        state.steps_in_epoch.set(state.steps_in_epoch + 1)
        kept = state.scores.add(statistics, is_made)
        return (loss, kept, carried) if kept or truncates else loss

    def compare(
        self, batch: Tensors, *, training: bool = True, run: Run | None = None
    ) -> list[Comparison]:
        """Run the model. Each trained output gets its target and weights. Added losses follow."""
        run, rows = run or Run(training), batch.inputs[0].extents[BATCH]
        with augmenting() as changes:
            outputs = run_model(self.feed.network.store, run, *batch.inputs)
        found = self.objective.compare(outputs, run.losses, batch.targets, batch.weights, rows)
        count = len(self.objective.targets)
        return [augmented(x, outputs, changes) for x in found[:count]] + found[count:]

    def measure(
        self, compared: Sequence[Comparison], weighted: Sequence[int] = ()
    ) -> tuple[list[Measure], Statistics]:
        """The losses, those of the `weighted` targets by class, and all scores' statistics."""
        by_class = [
            weighted_by_class(x, self._class_weights[target]) if target in weighted else x
            for target, x in enumerate(compared)
        ]
        losses = self.objective.losses(by_class)
        statistics = {name: x.statistics for name, x in losses.items()}
        return list(losses.values()), statistics | self.objective.metrics(compared)

    def gradients(self, batch: Tensors) -> dict[str, Tensor]:
        """Those of the weights that are not frozen, with nothing written."""
        variables = self.state.model.variables
        before = [x.value for x in variables.values()]
        trained = {k: x for k, x in variables.items() if isinstance(x, Weight) and not x.frozen}
        losses = self.objective.losses(self.compare(batch)).values()
        pull = self.objective.total(x.pull for x in losses)
        found = gradients_or_none(pull, list(trained.values()))
        gradients = {
            name: ops.full_like(x, 0) if gradient is None else gradient
            for (name, x), gradient in zip(trained.items(), found)
        }
        for variable, value in zip(variables.values(), before):
            if variable.node is not value.node:
                variable.set(value)  # takes back what a layer wrote to its state
        return gradients

    def _update(self, batch: Tensors) -> Tensor:
        compared = self.compare(batch)
        losses = list(self.objective.losses(compared).values())
        return self._minimize(self.binding, losses, compared)[0]

    def _score(self, batch: Tensors) -> dict[str, Tensor]:
        return self._test_scores.add(self.measure(self.compare(batch, training=False))[1])

    def _count_classes(self, batch: Tensors, target: int) -> Tensor:
        compared = self.compare(batch, training=False)[target]._replace(weight=None)
        return compared.total(membership(compared).astype("float64"), CLASS)

    def checked_loss(self, loss: Tensor, step: Tensor) -> Tensor:
        """The value to differentiate. A loss that is not finite fails a check, or is skipped."""
        if self.binding.skips:  # an infinite loss may well have finite gradients
            return spoiled(loss, ~ops.isfinite(loss))
        ops.check(ops.isfinite(loss), _NOT_FINITE, Diverged, loss=loss, step=step)
        return loss

    def _minimize(
        self,
        binding: Binding,
        losses: Sequence[Measure],
        compared: Sequence[Comparison],
        are_alike: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The loss to report, and whether the update is made, or None if it is never skipped."""
        step = self.state.steps.set(self.state.steps + 1)
        pull = self.checked_loss(self.objective.total(x.pull for x in losses), step)
        positions = sum((x.positions for x in losses[1:]), losses[0].positions)
        may_be_empty = any(x.output.factors or x.target.factors for x in compared)
        loss = self.objective.total(x.mean for x in losses)  # before a schedule moves its weights
        further = []
        if binding.terms and (may_be_empty or not are_alike):  # else the counts keep their ratio
            pulls = self.objective.weighted(x.pull for x in losses)
            further = [(binding.term(own), x.positions) for own, x in zip(pulls[1:], losses[1:])]
        with ops.only_if(positions > 0) if may_be_empty else nullcontext():  # nor by momentum
            is_made = binding.update(binding.gradients(pull), positions, step, further)
        if may_be_empty or any(x.weight is not None for x in compared):
            first, *others = (x.statistics["mass"].astype("float64") for x in losses)
            loss = ops.where(sum(others, first) > 0, loss, math.nan)  # 0 would pass for a fit
        return loss, is_made


def _on_rows(step: Compiled, batch: Batch, numbers: Iterator[int], rows: slice) -> Any:
    part = batch if rows == slice(0, len(batch[0])) else [x[rows] for x in batch]
    return step.run(part, next(numbers))


def spoiled(loss: Tensor, condition: Tensor) -> Tensor:
    """The loss, with NaN for all its gradients if the condition holds."""
    return loss * ops.where(condition, math.nan, 1.0).astype(loss.dtype)
