"""Distributional Q-learning with quantile regression (Dabney et al., 2018)."""

from dataclasses import dataclass

from netkiln import ops
from netkiln.errors import UsageError
from netkiln.module.layer import Layer
from netkiln.rl.dqn import DQN
from netkiln.rl.layers import QuantileHead
from netkiln.support.arguments import Count
from netkiln.tensor.core import Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class QRDQN(DQN):
    """A `DQN` that learns so many `quantiles` of each action's return, and acts by their mean."""

    quantiles: Count = 32

    def _head(self) -> Layer:
        if self.dueling:
            raise UsageError("QRDQN has no dueling head. Leave out dueling, or use DQN.")
        return QuantileHead(self.action_size, self.quantiles)

    def _losses(self, value: Tensor, target: Tensor) -> Tensor:
        count = value.size("Quantile")
        levels = (ops.arange("Quantile", count).astype("float32") + 0.5) / count
        error = target.rename(Quantile="Target") - value
        held = ops.minimum(abs(error), 1)
        huber = held * (abs(error) - held / 2)
        return (ops.where(error < 0, 1 - levels, levels) * huber).mean("Quantile", "Target")
