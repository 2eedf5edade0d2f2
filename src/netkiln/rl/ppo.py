"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from netkiln import ops, optim
from netkiln.ir.graph import Array
from netkiln.rl.on_policy import ActorCritic
from netkiln.tensor.core import Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class PPO(ActorCritic):
    """Proximal policy optimisation, for discrete and continuous actions. See also `Agent`.

    Args:
        epochs, batch_size: The passes over each rollout of 8 environments, and their batches.
        clip: An action's probability gains nothing from moving by more than this.
    """

    epochs: int = 10
    batch_size: int = 256
    clip: float = 0.2
    normalize: bool = True

    def _updater(self) -> optim.Updater:
        self._check(counts="epochs batch_size", positive="clip")
        chain = optim.Optimizer(optim.ClipGlobalNorm(0.5), optim.adam(self.rate, eps=1e-5))
        return self._bind("network", self.network, chain)

    def _policy_loss(self, log_probability: Tensor, before: Tensor, advantage: Tensor) -> Tensor:
        advantage = advantage - advantage.mean()
        advantage = advantage / (ops.sqrt((advantage**2).mean()) + 1e-8)
        ratio = ops.exp(log_probability - before)
        clipped = ops.clip(ratio, 1 - self.clip, 1 + self.clip)
        return -ops.minimum(ratio * advantage, clipped * advantage).mean()

    def _train(self, batch: list[Array]) -> None:
        valid = batch[4]
        count = min(math.ceil(valid.sum() / self.batch_size), len(valid))
        bounds = [len(valid) * part // count for part in range(count + 1)]
        for _ in range(self.epochs):
            order = self._rng.permutation(len(valid))
            for start, stop in itertools.pairwise(bounds):
                rows = order[start:stop]
                self._update(*[x.take(rows, 0) for x in batch])
