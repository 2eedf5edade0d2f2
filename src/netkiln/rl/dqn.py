"""Deep Q-learning (Mnih et al., 2015), with its usual refinements."""

from dataclasses import dataclass
from typing import ClassVar

from netkiln import losses, ops, optim
from netkiln.module.layer import Layer
from netkiln.rl.distributions import Categorical, chosen
from netkiln.rl.layers import DenseMiddleware, DuelingQHead, QHead
from netkiln.rl.layers.ends import expected
from netkiln.rl.noise import Noise
from netkiln.rl.off_policy import OffPolicy
from netkiln.rl.replay import Sample
from netkiln.rl.settings import Flag, Share
from netkiln.rl.transitions import FORBIDDEN
from netkiln.support.arguments import Count, NonNegative
from netkiln.tensor.core import Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class DQN(OffPolicy):
    """Deep Q-learning, for a Discrete action space, with Adam at 0.0023. See also `OffPolicy`.

    Args:
        n_steps: None is 8, but 3 for images and categories, where long returns learn old detours.
        target_every, tau: Every so many updates, the target network moves so far to the trained.
        epsilon, exploration_steps: The share of random actions falls from 1 to it over so many.
        double: Whether the trained network picks the action that the target network values.
        dueling: Whether the head is a `DuelingQHead`.
        conservatism: On recordings, the weight of the penalty of conservative Q-learning (Kumar
            et al., 2020), which lowers the values of actions that they lack.
    """

    _usual_rate: ClassVar[float] = 2.3e-3
    # Without the norm, values run away.
    _usual_middleware: ClassVar[Layer] = DenseMiddleware([64, 64], layer_norm=True)

    persistence: Count = 64
    train_every: Count = 256
    updates: Count = 128
    target_every: Count = 128
    tau: Share = 1.0
    epsilon: Share = 0.02
    exploration_steps: Count = 16_000
    double: Flag = True
    dueling: Flag = False
    conservatism: NonNegative = 1.0

    def build(self) -> None:
        self._require_actions(discrete=True)
        self.network = self.make_network(q=self._head())
        self.target = self.make_target(self.network)
        self.bind(
            "network", self.network, optim.Optimizer(optim.ClipGlobalNorm(10.0), optim.adam())
        )

    def explore(self, output: Tensor, noise: Noise, steps: Tensor) -> Tensor:
        is_random = noise.uniform(output.max("C")) < self._epsilon(steps)
        at_random = ops.where(output > FORBIDDEN, noise.uniform(output), 0)
        return Categorical(ops.where(is_random, at_random, output)).mode()

    def update(self, batch: Sample) -> Tensor:
        reached = batch.next_observation
        next_values = self.target(*reached.inputs)
        judged = self.network(*reached.inputs) if self.double else next_values
        best = Categorical(reached.allowed(expected(judged))).mode()
        target = ops.stop_gradient(batch.reward + batch.discount * chosen(next_values, best))

        values = self.network(*batch.observation.inputs, training=True)
        value = chosen(values, batch.action)
        loss = (batch.weight * self._losses(value, target)).mean()
        self.report(q_loss=loss, q=value, epsilon=self._epsilon(self._clock.steps))
        if self.is_offline:
            soft_best = ops.logsumexp(batch.observation.allowed(expected(values)))
            loss += self.conservatism * (soft_best - expected(value)).mean()
        self.minimize("network", loss)

        is_due = (self.update_count + 1) % self.target_every == 0
        ops.cond(is_due, lambda: self.target.move_toward(self.network, self.tau))
        return expected(target - value)

    def _usual_n_steps(self) -> int:
        is_table = all(x.counts or x.binary for x in self._plan.fields)
        return 3 if is_table or self._has_images else 8

    def _head(self) -> Layer:
        hidden = 512 if self._has_images else 64
        return DuelingQHead(self.action_size, hidden) if self.dueling else QHead(self.action_size)

    def _losses(self, value: Tensor, target: Tensor) -> Tensor:
        return losses.huber(value, target, reduce=False)

    def _epsilon(self, steps: Tensor) -> Tensor:
        left = ops.relu(1 - steps.astype("float32") / self.exploration_steps)
        return self.epsilon + (1 - self.epsilon) * left
