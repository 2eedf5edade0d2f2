"""Running statistics. Those of observations lie in the network, so that a policy carries them."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from netkiln import ops
from netkiln.arguments import real_number
from netkiln.ir.graph import Array
from netkiln.layers.base import Layer, Scope
from netkiln.layers.shaping import as_float
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

EPS, LIMIT = 1e-8, 10.0


@dataclass(frozen=True)
class Normalize(Layer):
    """(x - mean) / sqrt(variance) along C, held within `limit`. An agent sets the statistics."""

    limit: float = LIMIT

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("limit of Normalize", self.limit, 0)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        scope.state("count", 0, dtype="int64")
        mean = scope.state("mean", 0, C=x.size("C"))
        variance = scope.state("variance", 1, C=x.size("C"))
        y = (as_float(scope, x) - mean) / ops.sqrt(variance + EPS)
        return ops.clip(y, -self.limit, self.limit)


class RewardScale:
    """Divides rewards by the deviation of their discounted sums, so that values stay near 1."""

    def __init__(self, gamma: float) -> None:
        self._gamma, self._lock = gamma, threading.Lock()
        self.variables = {
            "sums.count": Variable(0, dtype="int64"),
            "sums.mean": Variable([0.0], "C", dtype="float64"),
            "sums.variance": Variable([1.0], "C", dtype="float64"),
        }

    def __call__(self, rewards: Array, ended: Array, carried: Array) -> Array:
        """Rewards are (step, environment). `carried` holds the sums of running episodes."""
        sums = rewards.astype("float64")
        for row, decay in zip(sums, self._gamma * ~ended):
            row += carried
            np.multiply(row, decay, carried)
        with self._lock:
            absorb(self.variables, "sums", sums.ravel())
            deviation = float(np.sqrt(self.variables["sums.variance"].numpy()[0] + EPS))
        return np.clip(rewards / deviation, -LIMIT, LIMIT)


def absorb(variables: Mapping[str, Variable], layer: str, rows: Array) -> None:
    """Merge a batch into the statistics whose names start with `layer`."""
    count, mean, variance = (variables[f"{layer}.{x}"] for x in ("count", "mean", "variance"))
    rows = rows.reshape(len(rows), -1).astype("float64")
    total = count.numpy() + len(rows)
    share, shift = len(rows) / total, rows.mean(0) - mean.numpy()
    variance.assign((1 - share) * (variance.numpy() + share * shift**2) + share * rows.var(0))
    mean.assign(mean.numpy() + share * shift)
    count.assign(total)
