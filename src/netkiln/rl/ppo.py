"""Proximal policy optimisation (Schulman et al., 2017)."""

from dataclasses import dataclass

from netkiln import ops, optim
from netkiln.rl.on_policy import OnPolicy
from netkiln.rl.rollouts import Rollout
from netkiln.rl.settings import Flag, Scheduled
from netkiln.rl.transitions import masked, zeros
from netkiln.support.arguments import Count, NonNegative


@dataclass(eq=False, repr=False, kw_only=True)
class PPO(OnPolicy):
    """Proximal policy optimisation, for discrete and continuous actions. See also `OnPolicy`.

    It usually has 8 environments, rollouts of 125 steps, and Adam at a rate of 0.001.

    Args:
        epochs, batch_size: The passes over each rollout, and their batches.
        clip: An action's probability gains nothing from moving by more than this factor. It may
            be a pair (first, last), which spans the run.
        entropy_weight: None is 0 for a Box, and else 0.01, lest the policy settle too soon.
        target_kl: The updates on a rollout end once the policy has moved 1.5 times so far.

    >>> agent = nk.rl.PPO(nk.rl.envs.CartPole(), seed=0)
    >>> curve = agent.learn(20_000, progress=False)
    >>> bool(agent.evaluate().mean() > 100)
    True
    """

    epochs: Count = 10
    batch_size: Count = 256
    clip: Scheduled = 0.2
    target_kl: NonNegative | None = None
    entropy_weight: Scheduled | None = None
    normalize: Flag = True

    def update(self, rollout: Rollout) -> None:
        def epoch(*_: object) -> None:
            rollout.for_batches(self.batch_size, step)

        def step(batch: Rollout) -> None:
            if self.target_kl is None:
                self._step(batch)
            else:
                ops.cond(self._is_near, lambda: self._step(batch))

        self._is_near.set(True)
        ops.fori_loop(0, self.epochs, epoch)

    def _step(self, batch: Rollout) -> None:
        policy, value = self.assess(batch)
        log_ratio = policy.log_probability(batch.action) - batch.old_log_probability
        ratio, clip = ops.exp(log_ratio), self.scheduled(self.clip)
        advantage = masked(batch.advantage, batch.valid)
        advantage = advantage - advantage.mean()
        advantage = advantage / (ops.sqrt((advantage**2).mean()) + 1e-8)

        clipped = ops.clip(ratio, 1 - clip, 1 + clip)
        policy_loss = -ops.minimum(ratio * advantage, clipped * advantage).mean()
        value_loss = ((value - batch.value_target) ** 2).mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + self.value_weight * value_loss
        if self.entropy_weight:
            loss -= self.scheduled(self.entropy_weight) * entropy

        kl = (ratio - 1 - log_ratio).mean()
        self.report(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, kl=kl)
        self.report(clip_fraction=abs(ratio - 1) > clip)
        if self.target_kl is None:
            self.minimize("network", loss)
        else:
            with ops.only_if(self._is_near.set(kl <= 1.5 * self.target_kl)):
                self.minimize("network", loss)

    def _prepare(self) -> None:
        super()._prepare()
        self._is_near = zeros("bool")
        if self.entropy_weight is None:
            self.entropy_weight = 0.01 if self._actions.is_discrete else 0.0

    def _usual_optimizer(self) -> optim.Optimizer:
        return optim.Optimizer(optim.ClipGlobalNorm(0.5), optim.adam(eps=1e-5))
