"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from netkiln import ops, optim
from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.rl.distributions import Gaussian
from netkiln.rl.layers import SquashedGaussianHead, ValueHead
from netkiln.rl.off_policy import Replaying
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Weight


@dataclass(eq=False, repr=False, kw_only=True)
class SAC(Replaying):
    """Soft actor-critic, for a Box of actions with finite bounds. It warms up at random.

    Args:
        tau: How far each update moves the targets of the two critics.
        temperature: The first weight of the entropy, which is then tuned.
        target_entropy: Its aim for actions scaled to [-1, 1]. None is minus their number.
    """

    _squashes: ClassVar[bool] = True

    batch_size: int = 256
    warm_up: int = 100
    anneal: bool = False
    tau: float = 0.005
    temperature: float = 1.0
    target_entropy: float | None = None

    def _build(self) -> None:
        self._check(fractions="tau")
        actions, plan = self._actions, self._plan
        if actions.is_discrete or not np.isfinite([actions.best.low, actions.best.high]).all():
            raise UsageError(
                "SAC needs a Box of actions with finite bounds. Use DQN or PPO for discrete "
                "actions, and PPO for unbounded ones."
            )
        super()._build()
        entropy = -actions.size if self.target_entropy is None else self.target_entropy
        self._entropy = real_number("target_entropy", entropy)
        heads = self._chosen_heads(policy=SquashedGaussianHead(actions.size), q=ValueHead())
        self._adopt(plan.model(heads["policy"], shared=True, seed=self._next_seed()))
        with_action = plan.with_action(actions.size)
        twins = {"q1": heads["q"], "q2": heads["q"]}
        self._critics = with_action.model(twins, shared=False, seed=self._next_seed())
        self._check_value("q", self._critics, "q1")
        self._targets = self._critics.copy()
        self._log_temperature = Weight(
            math.log(real_number("temperature", self.temperature, 1e-30))
        )
        self._bind("actor", self.network, optim.adam(self.rate))
        self._bind("critics", self._critics, optim.adam(self.rate))
        self._bind("temperature", self._log_temperature, optim.adam(self.rate))
        self._update = self._compile("update", self._descend, *self._batch_axes)

    def _descend(self, action: Tensor, reward: Tensor, discount: Tensor, *seen: Tensor) -> None:
        now, later = seen[: len(seen) // 2], seen[len(seen) // 2 :]
        temperature, updaters = ops.stop_gradient(ops.exp(self._log_temperature)), self._updaters

        def soft_value(
            critics: Model, seen: Sequence[Tensor], train: bool
        ) -> tuple[Tensor, Tensor]:
            policy = Gaussian(self.network(*seen, training=train))
            drawn, log_density = policy.squashed(ops.normal(policy.mean))
            value = ops.minimum(*critics(*seen, drawn).values())
            return value - temperature * log_density, log_density

        target = ops.stop_gradient(reward + discount * soft_value(self._targets, later, False)[0])
        first, second = self._critics(*now, action, training=True).values()
        errors = (first - target) ** 2 + (second - target) ** 2
        updaters["critics"].minimize(self._check_loss(0.5 * errors.mean()))

        value, log_density = soft_value(self._critics, now, True)
        updaters["actor"].minimize(self._check_loss(-value.mean()))

        shortfall = ops.stop_gradient(log_density.mean()) + self._entropy
        updaters["temperature"].minimize(-self._log_temperature * shortfall)
        self._targets.move_toward(self._critics, self.tau)

    def _train(self, slots: Array, batch: list[Array]) -> None:
        self._update(*batch)

    def _explore(self, observations: list[Array]) -> Array:
        if self.steps < self.warm_up:
            return self._rng.uniform(-1, 1, (len(observations[0]), self._actions.size))
        actions: Array = self._choose_any(*observations)[0]
        return actions

    def _action(self, output: Tensor, explore: bool) -> Tensor:
        return ops.tanh(super()._action(output, explore))

    def _objects(self) -> dict[str, Any]:
        own = {"critics": self._critics, "targets": self._targets}
        return super()._objects() | own | {"log_temperature": self._log_temperature}
