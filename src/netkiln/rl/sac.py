"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass

from netkiln import ops
from netkiln.rl.distributions import Gaussian
from netkiln.rl.layers import SquashedGaussianHead
from netkiln.rl.noise import Noise
from netkiln.rl.off_policy import OffPolicy
from netkiln.rl.replay import Sample
from netkiln.rl.settings import Flag, Share, Whole
from netkiln.rl.td3 import cloning_loss, fit_critics
from netkiln.support.arguments import Count, Finite, NonNegative, real_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Weight


@dataclass(eq=False, repr=False, kw_only=True)
class SAC(OffPolicy):
    """Soft actor-critic, for a bounded Box of actions, with Adam at 0.001. See also `OffPolicy`.

    Args:
        tau: How far each update moves the targets of the two critics.
        temperature: The first weight of the entropy, which is then tuned.
        target_entropy: Its aim for actions scaled to [-1, 1]. None is minus their number.
        conservatism: As for `TD3`.
    """

    persistence: Count = 64
    batch_size: Count = 256
    warm_up: Whole = 100
    anneal: Flag = False
    tau: Share = 0.005
    temperature: NonNegative = 1.0
    target_entropy: Finite | None = None
    conservatism: NonNegative = 0.4

    def build(self) -> None:
        self._require_actions(discrete=False)
        self.network = self.make_network(policy=SquashedGaussianHead(self.action_size))
        self.critics = self.make_critics()
        self.targets = self.make_target(self.critics)
        self.log_temperature = Weight(math.log(real_number("temperature", self.temperature, 1e-30)))
        self.bind("actor", self.network)
        self.bind("critics", self.critics)
        self.bind("temperature", self.log_temperature)

    def explore(self, output: Tensor, noise: Noise, steps: Tensor) -> Tensor:
        action = ops.tanh(Gaussian(output).sample(noise))
        return ops.where(steps < self.warm_up, 2 * noise.uniform(action) - 1, action)

    def update(self, batch: Sample) -> Tensor:
        seen, reached = batch.observation.inputs, batch.next_observation.inputs
        temperature = ops.stop_gradient(ops.exp(self.log_temperature))

        next_action, next_log_density = Gaussian(self.network(*reached)).squashed()
        next_value = ops.minimum(*self.targets(*reached, next_action).values())
        soft_value = next_value - temperature * next_log_density
        errors = fit_critics(self, self.critics, batch, batch.reward + batch.discount * soft_value)

        action, log_density = Gaussian(self.network(*seen, training=True)).squashed()
        value = ops.minimum(*self.critics(*seen, action).values())
        loss = (temperature * log_density - value).mean()
        if self.is_offline:
            loss += self.conservatism * cloning_loss(action, batch.action, value)
        self.minimize("actor", loss)

        entropy = -ops.stop_gradient(log_density.mean())
        target_entropy = -self.action_size if self.target_entropy is None else self.target_entropy
        self.minimize("temperature", self.log_temperature * (entropy - target_entropy))

        self.targets.move_toward(self.critics, self.tau)
        self.report(actor_loss=loss, entropy=entropy, temperature=temperature)
        return errors
