"""Running statistics. Those of observations lie in the network, so that a policy carries them."""

from __future__ import annotations

from netkiln import ops
from netkiln.graph.model import Model
from netkiln.rl.layers.ends import EPS, LIMIT
from netkiln.rl.transitions import masked
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

MOMENTS = "count", "mean", "variance"


class RewardScale:
    """Divides rewards by the deviation of their discounted sums, so that values stay near 1."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self.moments = [Variable(x, dtype="float64") for x in (0, 0, 1)]

    def __call__(
        self, reward: Tensor, first: Tensor, valid: Tensor | None, sums: Variable
    ) -> Tensor:
        """Of rewards along N and T. `sums` carries those of the running episodes."""

        def add(total: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            total = step[0] + ops.where(step[1], 0, self._gamma * total)
            return total, total

        last, totals = ops.scan(add, sums.value, (reward.astype("float64"), first))
        sums.set(last)
        count, mean, variance = self.moments
        _merge(count, mean, variance, masked(totals, valid).merge(N="N T"))
        deviation = ops.sqrt(variance + EPS)
        return ops.clip(reward / deviation, -LIMIT, LIMIT).astype("float32")


def absorb(network: Model, layer: str, rows: Tensor) -> None:
    """Merge a batch into the statistics of a `Normalize` layer."""
    features = rows.axes[1:]
    rows = rows.merge(C=features) if features else rows.expand(C=1)
    count, mean, variance = (network.variables[f"{layer}.{x}"] for x in MOMENTS)
    _merge(count, mean, variance, rows.astype("float64"))


def _merge(count: Variable, mean: Variable, variance: Variable, rows: Tensor) -> None:
    added = rows.count("N")
    share, shift = added.astype("float64") / count.set(count + added), rows.mean("N") - mean
    variance.set((1 - share) * (variance + share * shift**2) + share * rows.var("N"))
    mean.set(mean + share * shift)
