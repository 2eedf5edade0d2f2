"""Deep Q-learning (Mnih et al., 2015), with its usual refinements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln import losses, ops, optim
from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.rl.distributions import chosen
from netkiln.rl.layers import DuelingQHead, QHead
from netkiln.rl.off_policy import Replaying
from netkiln.rl.priorities import Priorities
from netkiln.rl.replay import Replay
from netkiln.tensor.core import Tensor

LEAST_ERROR = 1e-6  # so that every transition can be drawn again


@dataclass(eq=False, repr=False, kw_only=True)
class DQN(Replaying):
    """Deep Q-learning, for a Discrete action space. See also `Agent`.

    Args:
        target_every, tau: Every so many updates, the target network moves so far to the trained.
        epsilon, exploration_steps: The share of random actions falls from 1 to it over so many.
        double: Whether the trained network picks the action that the target network values.
        dueling: Whether the head is a `DuelingQHead`.
        prioritized, alpha, beta: Draw by |error| ** alpha, and weight by probability ** -beta.
    """

    rate: float = 2.3e-3
    train_every: int = 256
    updates: int = 128
    n_steps: int = 10
    target_every: int = 128
    tau: float = 1.0
    epsilon: float = 0.04
    exploration_steps: int = 16_000
    double: bool = True
    dueling: bool = False
    prioritized: bool = False
    alpha: float = 0.6
    beta: float = 0.5

    def _build(self) -> None:
        self._check(counts="target_every exploration_steps", fractions="tau epsilon alpha beta")
        if not self._actions.is_discrete or self._actions.size != 1:
            raise UsageError(
                "DQN needs a Discrete action space. Use SAC or PPO for a Box, and PPO for "
                "MultiDiscrete or MultiBinary."
            )
        super()._build()
        size, hidden = self._actions.outputs, 512 if self._has_images else 64
        head = self._chosen_heads(q=DuelingQHead(size, hidden) if self.dueling else QHead(size))
        self._adopt(self._plan.model(head["q"], shared=True, seed=self._next_seed()))
        self._target = self.network.copy()
        chain = optim.Optimizer(optim.ClipGlobalNorm(10.0), optim.adam(self.rate))
        self._updater = self._bind("network", self.network, chain)
        self._update = self._compile("update", self._descend, "", "N", *self._batch_axes)
        self._choose = self._compile("explore", self._epsilon_greedy, "", *self._plan.arguments)
        self._equal_weights = np.ones(self.batch_size, "float32")

    def _new_replay(self) -> Replay:
        replay = super()._new_replay()
        replay.priorities = Priorities(self.replay_size) if self.prioritized else None
        return replay

    def _descend(
        self,
        move: Tensor,
        weight: Tensor,
        action: Tensor,
        reward: Tensor,
        discount: Tensor,
        *seen: Tensor,
    ) -> Tensor:
        """One update and the target's move. It gives each transition's error before it."""
        now, later = seen[: len(seen) // 2], seen[len(seen) // 2 :]
        values = self._target(*later)
        if self.double:
            best = chosen(values, self._action(self.network(*later), explore=False))
        else:
            best = values.max("C")
        target = ops.stop_gradient(reward + discount * best)
        value = chosen(self.network(*now, training=True), action)
        loss = (weight * losses.huber(value, target, reduce=False)).mean()
        self._updater.minimize(self._check_loss(loss))
        with ops.only_if(move):
            self._target.move_toward(self.network, self.tau)
        return target - value

    def _train(self, slots: Array, batch: list[Array]) -> None:
        if not self._updates:  # the user may have loaded weights since it was copied
            self._target.load_weights(self.network)
        move = np.array((self._updates + 1) % self.target_every == 0)
        if priorities := self._replay.priorities:
            drawn = priorities.values()[slots]
            errors = self._update(move, np.float32((drawn.min() / drawn) ** self.beta), *batch)
            priorities.update(slots, (np.abs(errors) + LEAST_ERROR) ** self.alpha)
        else:
            self._update(move, self._equal_weights, *batch)

    def _explore(self, observations: list[Array]) -> Array:
        left = max(1 - self.steps / self.exploration_steps, 0)
        epsilon = np.array(self.epsilon + (1 - self.epsilon) * left, "float32")
        actions: Array = self._choose(epsilon, *observations)
        return actions

    def _epsilon_greedy(self, epsilon: Tensor, *observations: Tensor) -> Tensor:
        return self._sometimes_random(self.network(*observations), epsilon)

    def _action(self, output: Tensor, explore: bool) -> Tensor:
        if explore:
            return self._sometimes_random(output, self.epsilon)
        return super()._action(output, explore)

    def _sometimes_random(self, values: Tensor, epsilon: Tensor | float) -> Tensor:
        is_random = ops.uniform(values.max("C")) < epsilon
        return self._action(ops.where(is_random, ops.uniform(values), values), explore=False)

    def _objects(self) -> dict[str, Any]:
        return super()._objects() | {"target": self._target}
