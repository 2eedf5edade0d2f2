"""Advantage actor-critic, the synchronous form of Mnih et al. (2016)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from netkiln import optim
from netkiln.ir.graph import Array
from netkiln.rl.on_policy import ActorCritic
from netkiln.tensor.core import Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class A2C(ActorCritic):
    """Advantage actor-critic: one update after each of 8 environments has taken `rollout` steps.

    The other settings are those of `PPO` and `Agent`.
    """

    _is_concurrent: ClassVar[bool] = False

    rate: float = 7e-4
    rollout: int = 5
    gae_lambda: float = 1.0

    def _updater(self) -> optim.Updater:
        chain = optim.Optimizer(optim.ClipGlobalNorm(0.5), optim.rmsprop(self.rate, eps=1e-5))
        return self._bind("network", self.network, chain, self._is_concurrent)

    def _policy_loss(self, log_probability: Tensor, before: Tensor, advantage: Tensor) -> Tensor:
        return -(log_probability * advantage).mean()

    def _train(self, batch: list[Array]) -> None:
        self._update(*batch)
