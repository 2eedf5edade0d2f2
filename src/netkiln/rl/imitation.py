"""Behaviour cloning: fitting a policy to recorded actions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from netkiln import ops, optim
from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.rl.actors import Actor
from netkiln.rl.distributions import Categorical
from netkiln.rl.layers.ends import expected
from netkiln.rl.recordings import rows_of
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor
from netkiln.training.history import History
from netkiln.training.trainer import Trainer

USUAL_UPDATES, LEAST_EPOCHS = 5000, 10
LEAST_DEVIATION = 0.1  # so that a clone can still explore


class Demonstrations:
    """Checked observations and actions: of steps, or for a recurrent actor of episodes."""

    def __init__(self, actor: Actor, observations: Any, actions: Any) -> None:
        self._actor, self._is_recurrent = actor, actor.plan.is_recurrent
        if not self._is_recurrent:
            observations, actions = [observations], [actions]
        elif not all(isinstance(x, list | tuple) and x for x in (observations, actions)):
            raise UsageError("A recurrent agent imitates episodes. Pass two lists of them.")
        if len(observations) != len(actions):
            raise UsageError(f"{len(observations)} episodes have {len(actions)} lists of actions.")
        episodes = [rows_of(actor.plan.fields, episode) for episode in observations]
        self._inputs = list(map(list, zip(*episodes)))
        self._actions = [
            actor.actions.as_rows(own, len(episode[0])).astype("float32")
            for own, episode in zip(actions, episodes)
        ]

    def rows(self) -> list[Array]:
        """For each input, all steps."""
        return list(map(np.concatenate, self._inputs))

    def fitting(
        self, epochs: int | None, rate: float, batch_size: int, seed: int
    ) -> Callable[..., History]:
        """A trainer's `fit` on them, with all arguments checked."""
        *inputs, actions = (
            x if self._is_recurrent else x[0] for x in (*self._inputs, self._actions)
        )
        batches = math.ceil(len(actions) / whole_number("batch_size", batch_size))
        usual = max(math.ceil(USUAL_UPDATES / batches), LEAST_EPOCHS)
        epochs = usual if epochs is None else whole_number("epochs", epochs)
        chain = optim.Optimizer(optim.adam(rate), optim.Linear(epochs * batches))
        trainer = Trainer(self._actor.model(), self._loss, chain, seed=seed)
        named = {field.name: x for field, x in zip(self._actor.plan.fields, inputs)}
        return functools.partial(trainer.fit, named, actions, epochs=epochs, batch_size=batch_size)

    def _loss(self, output: Tensor, action: Tensor) -> Tensor:
        best, size = self._actor.actions.best, self._actor.actions.size
        # The trainer names a target's axes after the output's, and takes one number as a class.
        parts = [axis for axis in action.axes if axis not in ("N", "T")]
        action = action.merge(C=parts) if parts else action.expand(C=1)
        if best.is_discrete:
            return -Categorical(expected(output), best.counts).log_probability(action)
        squares = (best.best(output) - action) ** 2
        if output.size("C") == size:
            return squares.sum("C")
        # A Gaussian's deviations learn apart, or they would hide the errors of its means.
        log_std = ops.slice(output, "C", size)
        variance = ops.stop_gradient(squares) + LEAST_DEVIATION**2
        return (squares + 0.01 * (log_std + variance * ops.exp(-2 * log_std) / 2)).sum("C")
