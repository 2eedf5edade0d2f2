"""What PPO, A2C and A3C share: a policy and a value function that learn from fresh rollouts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from netkiln import init, ops
from netkiln.ir.graph import Array
from netkiln.module.layer import Layer
from netkiln.optim import Updater
from netkiln.rl.agent import Agent
from netkiln.rl.layers import CategoricalHead, DenseMiddleware, GaussianHead, ValueHead
from netkiln.rl.normalization import RewardScale, absorb
from netkiln.rl.rollouts import Collector, Rollout
from netkiln.tensor.core import Tensor

ROWS_AT_A_TIME = 2048


@dataclass(eq=False, repr=False, kw_only=True)
class ActorCritic(Agent):
    """The base of PPO and A2C. A subclass gives the optimizer, the policy's loss and the updates.

    Args:
        rollout, gae_lambda: The steps of each environment before an update, and GAE's decay.
        value_weight, entropy_weight: Those of the value's loss and of the entropy bonus.
        normalize: Standardise observations that are neither images nor categories; scale rewards.
        shared: Whether policy and value have one trunk. With None they have for images.
        sequence_length: The most steps that gradients reach back, with recurrent middleware.
    """

    _usual_envs: ClassVar[int] = 8
    _usual_middleware: ClassVar[Layer] = DenseMiddleware(
        [64, 64], activation="tanh", init=init.orthogonal(math.sqrt(2))
    )

    rollout: int = 128
    gae_lambda: float = 0.95
    value_weight: float = 0.5
    entropy_weight: float = 0.0
    normalize: bool = False
    shared: bool | None = None
    sequence_length: int = 32

    def _updater(self) -> Updater:
        raise NotImplementedError

    def _policy_loss(self, log_probability: Tensor, before: Tensor, advantage: Tensor) -> Tensor:
        raise NotImplementedError

    def _train(self, batch: list[Array]) -> None:
        """Call `_update` on rows of these arrays."""
        raise NotImplementedError

    def _build(self) -> None:
        self._check(
            counts="rollout sequence_length",
            fractions="gae_lambda",
            positive="value_weight entropy_weight",
        )
        actions, plan = self._actions, self._plan
        policy = (
            CategoricalHead(actions.outputs) if actions.is_discrete else GaussianHead(actions.size)
        )
        heads = self._chosen_heads(policy=policy, value=ValueHead())
        shared = self._has_images if self.shared is None else self.shared
        seed = self._next_seed()
        self._adopt(plan.model(heads, shared=shared, seed=seed, normalize=self.normalize))
        self._check_value("value", self.network, "value")
        self._optimizing = self._updater()
        self._reward_scale = RewardScale(self.gamma)
        self._collectors: list[Collector] = []
        rows, seen = plan.batch_axes, self._runner.arguments
        self._assess = self._compile("assess", self._assessment, f"{rows} C", *seen)
        self._update = self._compile("update", self._descend, f"{rows} C", *[rows] * 4, *seen)

    def _assessment(self, action: Tensor, *seen: Tensor) -> tuple[Tensor, Tensor]:
        outputs, _ = self._runner(seen)
        policy = self._actions.distribution(outputs["policy"])
        return policy.log_probability(action), outputs["value"]

    def _descend(
        self,
        action: Tensor,
        before: Tensor,
        advantage: Tensor,
        target: Tensor,
        valid: Tensor,
        *seen: Tensor,
    ) -> None:
        def counted(x: Tensor) -> Tensor:
            return ops.mask(x, valid) if self._plan.is_recurrent else x

        outputs, _ = self._runner(seen, training=True)
        policy = self._actions.distribution(outputs["policy"])
        loss = self._policy_loss(policy.log_probability(action), before, counted(advantage))
        loss = loss + self.value_weight * counted((outputs["value"] - target) ** 2).mean()
        if self.entropy_weight:
            loss = loss - self.entropy_weight * counted(policy.entropy()).mean()
        self._optimizing.minimize(self._check_loss(loss))

    def _advance(self, most: int) -> None:
        (collector,) = self._running_collectors()
        self._finish(self._round(collector, most))

    def _running_collectors(self, workers: int = 1) -> list[Collector]:
        training = self._task.training(workers)
        if [x.environments for x in self._collectors] != training:
            self._collectors = [Collector(x, self._runner, self._actions) for x in training]
        for collector in self._collectors:
            if not collector.environments.is_running:
                collector.restart(self._next_seed())
        return self._collectors

    def _round(self, collector: Collector, most: int) -> Rollout:
        steps = min(self.rollout, math.ceil(most / collector.environments.count))
        rollout = collector.collect(self._choose_any, steps)
        if rollout.valid.any():
            if self.normalize:
                flags, carried = (rollout.ended, rollout.valid), collector.reward_sums
                scaled = self._reward_scale(rollout.rewards, *flags, carried)
                rollout = rollout._replace(rewards=scaled)
            self._train(self._batch(rollout))
        return rollout

    def _finish(self, rollout: Rollout) -> None:
        """The statistics change only now, so that an update sees the policy that acted."""
        taken = rollout.valid.sum(1).cumsum().tolist()
        for step, ends in rollout.ends:
            self._record(ends, self.steps + taken[step])
        self.steps += taken[-1]
        if self.normalize and taken[-1]:
            rows = np.flatnonzero(rollout.valid)
            for place, layer in self._plan.normalizers().items():
                absorb(self.network, layer, rollout.observations[place][rows])

    def _progress(self) -> dict[str, Any]:
        return super()._progress() | {"rewards": np.array(self._reward_scale.statistics)}

    def _resume(self, values: Mapping[str, Any]) -> None:
        super()._resume(values)
        count, mean, variance = map(float, values["rewards"])
        self._reward_scale.statistics = count, mean, variance

    def _batch(self, rollout: Rollout) -> list[Array]:
        """The arguments of `_update`: a row for each step, or for each run of steps with memory."""
        observations, states, actions = rollout.observations, rollout.states, rollout.actions
        size, total = len(actions), len(observations[0])
        padded = np.zeros((total, actions.shape[1]), actions.dtype)
        padded[:size] = actions
        arguments = self._runner.one_step([padded, *observations], states)
        parts = [
            self._assess(*(x[start : start + ROWS_AT_A_TIME] for x in arguments))
            for start in range(0, total, ROWS_AT_A_TIME)
        ]
        before, values = (np.concatenate(column).ravel() for column in zip(*parts))
        columns = [actions, before, *rollout.advantages(values, self.gamma, self.gae_lambda)]
        if states:
            rows, valid = rollout.sequences(self.sequence_length)
            seen = [x[rows] for x in observations] + [x[rows[:, 0]] for x in states]
            return [*(x[rows] for x in columns), valid, *seen]
        kept = slice(size) if rollout.valid.all() else np.flatnonzero(rollout.valid)
        return [x[kept] for x in (*columns, rollout.valid.ravel(), *observations)]
