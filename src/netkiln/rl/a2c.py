"""Advantage actor-critic, the synchronous form of Mnih et al. (2016)."""

from dataclasses import dataclass
from typing import ClassVar

from netkiln import optim
from netkiln.rl.on_policy import OnPolicy
from netkiln.rl.rollouts import Rollout
from netkiln.rl.settings import Share


@dataclass(eq=False, repr=False, kw_only=True)
class A2C(OnPolicy):
    """Advantage actor-critic: one update on each rollout. Its settings are those of `OnPolicy`.

    It usually has 8 environments, rollouts of 5 steps, and RMSProp at a rate of 0.0007.
    """

    _usual_rate: ClassVar[float] = 7e-4
    _usual_rollout: ClassVar[int] = 5

    gae_lambda: Share = 1.0

    def update(self, rollout: Rollout) -> None:
        policy, value = self.assess(rollout)
        policy_loss = -(policy.log_probability(rollout.action) * rollout.advantage).mean()
        value_loss = ((value - rollout.value_target) ** 2).mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + self.value_weight * value_loss
        if self.entropy_weight:
            loss -= self.scheduled(self.entropy_weight) * entropy
        self.report(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        self.minimize("network", loss)

    def _usual_optimizer(self) -> optim.Optimizer:
        return optim.Optimizer(optim.ClipGlobalNorm(0.5), optim.rmsprop(eps=1e-5))
