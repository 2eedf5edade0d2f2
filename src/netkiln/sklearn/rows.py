"""Examples as scikit-learn has validated them, on their way to a trainer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import StandardScaler

from netkiln.ir.graph import Array


class Scaling(NamedTuple):
    """The mean and the deviation of each column.

    They are applied outside the network, whose code so does not depend on the data: all folds of a
    search share one compiled program.
    """

    mean: Array
    std: Array

    @staticmethod
    def of(values: Array, weights: Array | None) -> Scaling:
        scaler = StandardScaler().fit(values, sample_weight=weights)
        return Scaling(scaler.mean_, scaler.scale_)

    def applied(self, values: Array) -> Array:
        scaled: Array = values - self.mean.astype(values.dtype)
        scaled /= self.std.astype(values.dtype)
        return scaled


@dataclass(frozen=True)
class Rows:
    """`x` is an array or a sparse matrix."""

    x: Any
    y: Array
    weights: Array | None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, chosen: Array) -> Rows:
        weights = None if self.weights is None else self.weights[chosen]
        return Rows(self.x[chosen], self.y[chosen], weights)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.x, np.ndarray)

    @property
    def mass(self) -> float:
        """Their number, in which a row of weight 2 counts twice."""
        return len(self) if self.weights is None else float(self.weights.sum())

    def counting(self) -> Rows:
        """Without the rows of weight zero, which would still take their places in batches."""
        return self if self.weights is None or self.weights.all() else self[self.weights > 0]

    def dense(self) -> Rows:
        return replace(self, x=self.x.toarray()) if self.is_sparse else self

    def arrays(self) -> tuple[Any, Array, Array | None]:
        return self.x, self.y, self.weights


class SparseBatches:
    """Only one batch at a time is made dense. With a generator, each pass has a new order."""

    def __init__(self, rows: Rows, size: int, rng: np.random.Generator | None = None) -> None:
        self._rows, self._size, self._rng = rows, size, rng

    def __len__(self) -> int:
        return math.ceil(len(self._rows) / self._size)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        count = len(self._rows)
        order = self._rng.permutation(count) if self._rng else np.arange(count)
        for start in range(0, count, self._size):
            yield self._rows[order[start : start + self._size]].dense().arrays()
