"""`Trainer`: a model, a loss and an optimizer, compiled into one step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from netkiln.arguments import look_up, whole_number
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.graph.model import Model
from netkiln.graph.prediction import BATCH_SIZE
from netkiln.ir.graph import Array
from netkiln.layers.base import Run
from netkiln.layers.labels import blaming
from netkiln.optim import recipes
from netkiln.optim.chain import Optimizer
from netkiln.tensor.core import Tensor
from netkiln.tensor.explanation import Explanation
from netkiln.tensor.gradient import grad
from netkiln.tensor.step import Step, checked_seed
from netkiln.tensor.variables import Weight
from netkiln.training.batches import Feed
from netkiln.training.history import History, Means
from netkiln.training.objective import Losses, Metrics, Objective
from netkiln.training.progress import display


class Trainer:
    """Trains a model in place.

    A loss or a metric is a name, or a function of the tensors (output, target). With several
    outputs the losses are summed, and a dict by output name gives each its own. `seed` fixes the
    shuffling and the random draws of the layers.
    """

    def __init__(
        self,
        model: Model,
        loss: Losses,
        optimizer: Optimizer | str = "adam",
        *,
        metrics: Metrics = (),
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise UsageError(f"A trainer needs an nk.Model or nk.Sequential, but got {model!r}.")
        if not isinstance(optimizer, Optimizer | str):
            raise UsageError(
                "optimizer is a chain, such as nk.optim.adam(1e-3) or "
                f"nk.optim.Optimizer(*plugins), but got {optimizer!r}."
            )
        if isinstance(optimizer, str):
            optimizer = look_up("optimizer", optimizer, recipes.NAMED)()
        self.model, self.seed, self.epochs = model, checked_seed(seed), 0
        self._objective = Objective(model._output_types, loss, metrics)
        self._objective.check(model._dry_run(Run(training=True)))
        self._updater = optimizer.bind(model)
        self._feed = Feed(model._ports, self._objective.targets)
        self._train, self._test, self._differentiate = (
            Step(function, self._feed.arguments, self.seed)
            for function in (self._update, self._scores, self._gradients)
        )

    @property
    def rate(self) -> float:
        """The learning rate. Setting it never recompiles."""
        return self._updater.rate

    @rate.setter
    def rate(self, value: float) -> None:
        self._updater.rate = value

    def step(self, x: Any, y: Any) -> float:
        """Make one update on a batch, and give the loss before it."""
        return float(self._train(*self._feed.batch(x, y))[0])

    def gradients(self, x: Any, y: Any) -> dict[str, Array]:
        """The gradient that `step` would use, for each weight not frozen. Changes nothing."""
        self._differentiate.calls = self._train.calls
        return dict(self._differentiate(*self._feed.batch(x, y)))

    def explain(self, x: Any, y: Any) -> Explanation:
        """The kernels that `step` runs on this batch, with the time in each. Changes nothing."""
        return self._train.explain(*self._feed.batch(x, y))

    def evaluate(self, x: Any, y: Any, *, batch_size: int = BATCH_SIZE) -> dict[str, float]:
        """The loss and the metrics over all examples, without dropout. Changes nothing."""
        size = whole_number("batch_size", batch_size)
        return self._means(self._test, self._feed.batches(self._feed.rows(x, y), size))

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        validation: tuple[Any, Any] | None = None,
        shuffle: bool = True,
        progress: bool = True,
    ) -> History:
        """Train for `epochs` more passes over the data, and evaluate `validation` after each.

        An epoch's training scores are means over its examples, each taken before its update.
        """
        epochs, size = whole_number("epochs", epochs, 0), whole_number("batch_size", batch_size)
        arrays, held_out = self._feed.rows(x, y), self._validation(validation)
        count, history = len(arrays[0]), History()
        with display(progress, epochs, math.ceil(count / size)) as shown:
            for epoch in range(epochs):
                # The first epoch sees all of the data, so only there can it prove bad.
                with nullcontext() if epoch else self._undone_on_bad_data():
                    batches = self._feed.batches(arrays, size, self._order(count, shuffle))
                    scores = self._means(self._train, shown.track(epoch, batches))
                    if held_out:
                        scores |= self._validate(held_out)
                self.epochs += 1
                history.record(scores)
                shown.report(epoch, scores)
        return history

    def _validation(self, validation: object) -> list[Array]:
        if validation is None:
            return []
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise UsageError(f"validation is a pair (x, y), but got a {type(validation).__name__}.")
        with blaming("validation"):
            return self._feed.rows(*validation)

    def _validate(self, arrays: Sequence[Array]) -> dict[str, float]:
        with blaming("validation"):
            scores = self._means(self._test, self._feed.batches(arrays, BATCH_SIZE))
        return {f"val_{name}": value for name, value in scores.items()}

    def _order(self, count: int, shuffle: bool) -> Array | None:
        """It depends only on the seed and the epoch, so that one long run equals two short ones."""
        stream = np.random.SeedSequence(self.seed, spawn_key=[self.epochs])
        return np.random.default_rng(stream).permutation(count) if shuffle else None

    def _means(self, step: Callable[..., Any], batches: Iterable[list[Array]]) -> dict[str, float]:
        means = Means(self._objective.names)
        for batch in batches:
            means.add(step(*batch), len(batch[0]))
        return means.result()

    @contextmanager
    def _undone_on_bad_data(self) -> Iterator[None]:
        variables = *self.model.variables.values(), *self._updater.state.values()
        before, calls = [x.numpy() for x in variables], self._train.calls
        try:
            yield
        except (DataError, ShapeError):
            for variable, value in zip(variables, before):
                variable.assign(value)
            self._train.calls = calls
            raise

    # What is traced. Each takes the model's inputs, then the targets.

    def _scores(self, *tensors: Tensor, training: bool = False) -> Sequence[Tensor]:
        count = len(self.model.inputs)
        return self._objective(self.model(*tensors[:count], training=training), tensors[count:])

    def _update(self, *tensors: Tensor) -> Sequence[Tensor]:
        scores = self._scores(*tensors, training=True)
        self._updater.minimize(scores[0])
        return scores

    def _gradients(self, *tensors: Tensor) -> dict[str, Tensor]:
        variables = self.model.variables
        before = [x.value for x in variables.values()]
        trained = {k: x for k, x in variables.items() if isinstance(x, Weight) and not x.frozen}
        gradients = grad(self._scores(*tensors, training=True)[0], trained)
        for variable, value in zip(variables.values(), before):
            variable.set(value)  # takes back what layers wrote to their state
        return gradients
