"""The rows to learn from, and what differs between predicting classes and numbers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from netkiln import losses, ops
from netkiln.ir.graph import Array
from netkiln.sklearn.rows import Dataset
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class WeightedRows(Dataset):
    """Rows that always have weights, so that one program serves with and without."""

    weights: Array

    def __getitem__(self, chosen: Array) -> WeightedRows:
        return WeightedRows(self.x[chosen], self.y[chosen], self.weights[chosen])


@dataclass(frozen=True)
class Classification:
    """Targets are class numbers, and outputs logits."""

    outputs: int

    def __call__(self, output: Tensor, target: Tensor, *, reduce: bool = True) -> Tensor:
        return losses.cross_entropy(output, target, reduce=reduce)

    def errors(self, output: Array, y: Array) -> Array:
        """The loss of each held-out row."""
        logs = special.log_softmax(output, 1)
        return np.asarray(-logs[np.arange(len(y)), y])

    def start(self, y: Array, weights: Array) -> Array:
        """The best output for a network that has learned nothing."""
        logs = np.log(np.bincount(y, weights, self.outputs) + 0.5)
        return np.asarray(logs - logs.mean())

    def totals(self, groups: Array, y: Array, weights: Array) -> Array:
        """For each group of rows, the weighted sum of the targets as vectors."""
        size = (int(groups.max()) + 1) * self.outputs
        return np.bincount(groups * self.outputs + y, weights, size).reshape(-1, self.outputs)


@dataclass(frozen=True)
class Regression:
    """Targets are standardized. The outputs are their mean, and then each of the quantiles."""

    quantiles: tuple[float, ...] = ()

    @property
    def outputs(self) -> int:
        return 1 + len(self.quantiles)

    def __call__(self, output: Tensor, target: Tensor, *, reduce: bool = True) -> Tensor:
        total = losses.mse(ops.slice(output, "C", 0, 1), target, reduce=reduce)
        if not self.quantiles:
            return total
        rest = ops.slice(output, "C", 1, self.outputs)
        return total + losses.quantile(rest, target, quantiles=self.quantiles, reduce=reduce)

    def errors(self, output: Array, y: Array) -> Array:
        misses, levels = y[:, None] - output, np.array(self.quantiles)
        pinball = np.maximum(levels * misses[:, 1:], (levels - 1) * misses[:, 1:])
        return np.asarray(misses[:, 0] ** 2 + pinball.sum(1) / max(len(levels), 1))

    def start(self, y: Array, weights: Array) -> Array:
        return np.array([0, *weighted_quantiles(y, self.quantiles, weights)])

    def totals(self, groups: Array, y: Array, weights: Array) -> Array:
        return np.bincount(groups, weights * y)[:, None]


Task = Classification | Regression


def weighted_quantiles(values: Array, levels: tuple[float, ...], weights: Array) -> Array:
    return np.asarray(np.quantile(values, levels, weights=weights, method="inverted_cdf"))
