"""The training of one network on one fold, which ends at its best on the held-out rows."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from netkiln import optim
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model, Sequential
from netkiln.ir.graph import Array
from netkiln.layers.tabular import TabularNetwork
from netkiln.sklearn.tabular.plan import Plan, Recipe
from netkiln.sklearn.tabular.tasks import Task, WeightedRows
from netkiln.training.hooks import Callback
from netkiln.training.trainer import Trainer, state_of

NAME = "network"
WARM_UP = 20
DECAYING = 2 / 3
"""The last share of the epochs, in which the rate falls to zero."""
PATIENCE, LEAST_PATIENCE = 0.75, 0.1
"""A member waits for a better score: these shares of the epochs up to its best, and of all."""
AVERAGING = 0.7
"""What each epoch keeps of the running mean of the weights."""
LINES = f"{NAME}.slope"
SCALES = {"gain_rate": "*.gain", "step_rate": "*.steps", "line_rate": LINES}
"""The weights whose rate a field of the recipe multiplies."""


class Fold(NamedTuple):
    training: WeightedRows
    """In whole batches, as a shorter last one would need code of its own."""
    held_out: WeightedRows
    relevance: Array
    """Of each column, by the training rows alone."""


class Member(NamedTuple):
    weights: Mapping[str, Array]
    outputs: Array
    """For the rows that it held out."""


class Workbench(Callback):
    """A trainer that makes one member after another, so that its step is traced only once."""

    def __init__(self, network: TabularNetwork, columns: int, task: Task, plan: Plan) -> None:
        self._task, self._plan, self._model = task, plan, Sequential(Input(C=columns), network)
        self._scales = {k: x for k, x in SCALES.items() if fnmatch.filter(self._model.weights, x)}
        chain = optim.Optimizer(
            optim.Adam(beta2=0.95),
            optim.Only("*.gain", optim.L1(1.0)),
            optim.Only("*.kernel", optim.WeightDecay(1.0)),
            *(optim.Only(pattern, optim.Scale(1.0)) for pattern in self._scales.values()),
            optim.LearningRate(1.0),
            optim.WarmUp(WARM_UP),
        )
        self.trainer = Trainer(self._model, task, chain, seed=0)
        self._least, self._best_epoch = math.inf, 0
        self._rewind = state_of(self.trainer).mark()

    def prepare(self, recipe: Recipe, fold: Fold, seed: int) -> dict[str, Any]:
        """Start a new member, and give the arguments of its `fit`."""
        self._rewind()
        self._model.reset(seed)
        rows, size, weights = fold.training, self._plan.batch_size, self._model.weights
        start = self._task.start(rows.y, rows.weights)
        weights.update(_first_weights(weights, recipe, fold.relevance, start))
        self._apply(recipe)
        self._held_out, self._mean, self._least = fold.held_out, dict(weights), math.inf
        self._epochs = math.ceil(recipe.length * self._plan.steps * size / len(rows))
        self._judge(np.tile(start, (len(fold.held_out), 1)), 0)
        data = {"x": rows.x, "y": rows.y, "sample_weight": rows.weights}
        return data | {"epochs": self._epochs, "batch_size": size, "callbacks": [self]}

    def on_epoch_end(self, trainer: Any, scores: Mapping[str, float]) -> None:
        """Judge the averaged weights, and lower the rate or stop."""
        epoch, variables = trainer.epochs, self._model.variables
        now = {name: x.numpy() for name, x in variables.items()}
        kept = min(AVERAGING, (epoch - 1) / (epoch + 2))
        self._mean = {name: kept * self._mean[name] + (1 - kept) * now[name] for name in now}
        for name, x in variables.items():
            x.assign(self._mean[name])
        self._judge(in_batches(self._model, self._held_out.x, self._plan.batch_size), epoch)
        for name, x in variables.items():
            x.assign(now[name])
        trainer.rate = self._plan.rate * min((1 - epoch / self._epochs) / DECAYING, 1)
        if epoch > (1 + PATIENCE) * self._best_epoch + LEAST_PATIENCE * self._epochs + 1:
            trainer.stop()

    def _apply(self, recipe: Recipe) -> None:
        settings = self.trainer.settings
        settings["L1.strength"], settings["WeightDecay.strength"] = recipe.sparsity, recipe.decay
        for name in (x for x in settings if x.endswith(".dropout")):
            settings[name] = recipe.dropout
        for name, field in zip((x for x in settings if x.startswith("Scale")), self._scales):
            settings[name] = getattr(recipe, field)
        self.trainer.rate = self._plan.rate

    def _judge(self, outputs: Array, epoch: int) -> None:
        rows = self._held_out
        error = float(np.average(self._task.errors(outputs, rows.y), weights=rows.weights))
        if error < self._least:
            self.best, self._least, self._best_epoch = Member(self._mean, outputs), error, epoch


def _first_weights(
    drawn: Mapping[str, Array], recipe: Recipe, relevance: Array, start: Array
) -> dict[str, Array]:
    gains = relevance**recipe.screening
    gains /= np.sqrt(np.mean(gains**2))
    weights = {f"{NAME}.gain": gains, f"{NAME}.output.bias": start}
    if LINES in drawn and not recipe.line_rate:
        weights[LINES] = 0 * drawn[LINES]
    return weights


def in_batches(model: Model, x: Array, size: int) -> Array:
    """Predict in batches of one size. That needs one program, which gives a row the same bits."""
    whole = len(x) - len(x) % size
    parts = x[:whole], np.resize(x[whole:], (size, x.shape[1]))[: size * (whole < len(x))]
    outputs = [model.predict(part, batch_size=size) for part in parts if len(part) or not len(x)]
    return np.concatenate(outputs)[: len(x)]
