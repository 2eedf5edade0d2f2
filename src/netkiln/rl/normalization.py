"""Running statistics. Those of observations lie in the network, so that a policy carries them."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.rl.layers.ends import EPS, LIMIT


class RewardScale:
    """Divides rewards by the deviation of their discounted sums, so that values stay near 1."""

    def __init__(self, gamma: float) -> None:
        self._gamma, self._lock = gamma, threading.Lock()
        self.statistics: tuple[Any, ...] = 0, 0.0, 1.0

    def __call__(self, rewards: Array, ended: Array, valid: Array, carried: Array) -> Array:
        """Rewards are (step, environment). `carried` holds the sums of running episodes."""
        sums = rewards.astype("float64")
        for row, decay in zip(sums, self._gamma * ~ended):
            row += carried
            np.multiply(row, decay, carried)
        with self._lock:
            self.statistics = *_, variance = _merged(*self.statistics, rows=sums[valid])
        return np.clip(rewards / float(np.sqrt(variance + EPS)), -LIMIT, LIMIT)


def absorb(network: Model, layer: str, rows: Array) -> None:
    """Merge a batch into the statistics of a `Normalize` layer."""
    names = [f"{layer}.{x}" for x in ("count", "mean", "variance")]
    rows = rows.reshape(len(rows), -1).astype("float64")
    merged = _merged(*(network.weights[name] for name in names), rows=rows)
    network.weights.update(dict(zip(names, merged)))


def _merged(*statistics: Any, rows: Array) -> tuple[Any, ...]:
    """The count, mean and variance of the rows so far, and of these."""
    count, mean, variance = statistics
    total = count + len(rows)
    share, shift = len(rows) / total, rows.mean(0) - mean
    variance = (1 - share) * (variance + share * shift**2) + share * rows.var(0)
    return total, mean + share * shift, variance
