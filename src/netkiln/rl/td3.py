"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

from dataclasses import dataclass

from netkiln import ops
from netkiln.graph.model import Model
from netkiln.rl.layers import DeterministicHead
from netkiln.rl.noise import Noise
from netkiln.rl.off_policy import OffPolicy
from netkiln.rl.replay import Sample
from netkiln.rl.settings import Flag, Share
from netkiln.support.arguments import Count, NonNegative
from netkiln.tensor.core import Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class TD3(OffPolicy):
    """TD3, for a bounded Box of actions, with Adam at 0.001. See also `OffPolicy`.

    Args:
        tau, delay: Every `delay` updates the actor learns, and the targets move by `tau`.
        noise: The deviation of exploration, for actions scaled to [-1, 1].
        target_noise, target_noise_clip: The deviation and the bound of the target action's noise.
        conservatism: On recordings, the weight of the squared distance to their actions, beside
            values that are scaled to 1 (Fujimoto and Gu, 2021).
    """

    persistence: Count = 64
    batch_size: Count = 256
    anneal: Flag = False
    tau: Share = 0.005
    delay: Count = 2
    noise: NonNegative = 0.1
    target_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5
    conservatism: NonNegative = 0.4

    def build(self) -> None:
        self._require_actions(discrete=False)
        self.network = self.make_network(policy=DeterministicHead(self.action_size))
        self.critics = self.make_critics()
        self.target, self.targets = self.make_target(self.network), self.make_target(self.critics)
        self.bind("actor", self.network)
        self.bind("critics", self.critics)

    def explore(self, output: Tensor, noise: Noise, steps: Tensor) -> Tensor:
        action = ops.clip(ops.tanh(output) + self.noise * noise.normal(output), -1, 1)
        return ops.where(steps < self.warm_up, 2 * noise.uniform(action) - 1, action)

    def update(self, batch: Sample) -> Tensor:
        seen, reached = batch.observation.inputs, batch.next_observation.inputs

        bound = self.target_noise_clip
        smoothing = ops.clip(self.target_noise * ops.normal(batch.action), -bound, bound)
        next_action = ops.clip(ops.tanh(self.target(*reached)) + smoothing, -1, 1)
        next_value = ops.minimum(*self.targets(*reached, next_action).values())
        errors = fit_critics(self, self.critics, batch, batch.reward + batch.discount * next_value)

        def improve_policy() -> None:
            action = ops.tanh(self.network(*seen, training=True))
            value = self.critics(*seen, action)["q1"]
            loss = -value.mean()
            if self.is_offline:
                loss += self.conservatism * cloning_loss(action, batch.action, value)
            self.minimize("actor", loss)
            self.report(actor_loss=loss)
            self.target.move_toward(self.network, self.tau)
            self.targets.move_toward(self.critics, self.tau)

        ops.cond((self.update_count + 1) % self.delay == 0, improve_policy)
        return errors


def fit_critics(agent: OffPolicy, critics: Model, batch: Sample, target: Tensor) -> Tensor:
    """One update of twin critics toward a target. It gives each transition's mean error."""
    values = critics(*batch.observation.inputs, batch.action, training=True).values()
    first, second = (value - ops.stop_gradient(target) for value in values)
    loss = 0.5 * (batch.weight * (first**2 + second**2)).mean()
    agent.minimize("critics", loss)
    agent.report(q_loss=loss, q=next(iter(values)))
    errors: Tensor = (abs(first) + abs(second)) / 2
    return errors


def cloning_loss(action: Tensor, recorded: Tensor, value: Tensor) -> Tensor:
    """The squared distance to the recorded actions, in the units of the values."""
    return ops.stop_gradient(abs(value).mean()) * ((action - recorded) ** 2).mean()
