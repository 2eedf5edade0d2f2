"""Examples as scikit-learn has validated them, on their way to a trainer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import StandardScaler

from netkiln.data.batches import shuffled
from netkiln.data.keys import entropy, row_keys
from netkiln.graph.prediction import BATCH_SIZE
from netkiln.ir.graph import Array
from netkiln.training.trainer import Trainer

VALUES_AT_ONCE = 2**24
FINAL_AFTER = 100
"""After so many, the scale of a column that has varied is final."""
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Scaling(NamedTuple):
    """The mean and the deviation of each column.

    They are applied outside the network, whose code so does not depend on the data: all folds of a
    search share one compiled program.
    """

    mean: Array
    std: Array
    is_constant: Array
    """Whether a column has had just one value so far. Its deviation is taken as 1."""
    rows: int

    @staticmethod
    def of(values: Any, weights: Array | None) -> Scaling:
        values = values if isinstance(values, np.ndarray) else values.astype("float64")
        with np.errstate(invalid="ignore"):  # with weights, a constant's variance may round below 0
            scaler = StandardScaler(with_mean=False).fit(values, sample_weight=weights)
            is_constant = scaler.scale_ != np.sqrt(scaler.var_)
        return Scaling(scaler.mean_, scaler.scale_, is_constant, values.shape[0])

    def grown(self, values: Any, weights: Array | None) -> Scaling:
        """With more rows, which count only where too little is known for weights to rely on."""
        rows, is_open = self.rows + values.shape[0], self.is_constant | (self.rows < FINAL_AFTER)
        if not is_open.any():
            return self
        new, share = Scaling.of(values, weights), values.shape[0] / rows
        gap = new.mean - self.mean
        is_constant = self.is_constant & new.is_constant & (abs(gap) <= 1e-12 * abs(self.mean))
        before, now = (np.where(x.is_constant, 0, x.std**2) for x in (self, new))
        std = np.sqrt((1 - share) * (before + share * gap**2) + share * now)
        moves = is_open & ~is_constant
        mean = np.where(moves, self.mean + share * gap, self.mean)
        return Scaling(mean, np.where(moves, std, self.std), is_constant, rows)

    def applied(self, values: Array) -> Array:
        """The difference is taken in float64, and rounded only once it is small."""
        scaled: Array = np.subtract(values, self.mean, np.empty_like(values), dtype="float64")
        scaled /= self.std.astype(values.dtype)
        return scaled


@dataclass(frozen=True)
class Dataset:
    """`x` is an array or a sparse matrix."""

    x: Any
    y: Array
    weights: Array | None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, chosen: Array) -> Dataset:
        weights = None if self.weights is None else self.weights[chosen]
        return Dataset(self.x[chosen], self.y[chosen], weights)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.x, np.ndarray)

    @property
    def mass(self) -> float:
        """Their number, in which a row of weight 2 counts twice."""
        return len(self) if self.weights is None else float(self.weights.sum())

    def counting(self) -> Dataset:
        """Without the rows of weight zero, which would still take their places in batches."""
        return self if self.weights is None or self.weights.all() else self[self.weights > 0]

    def dense(self, scaling: Scaling | None) -> tuple[Array, Array, Array | None]:
        """What a trainer takes."""
        return dense(self.x, scaling), self.y, self.weights

    def keys(self) -> Array:
        """A number for each row that tells it from others, also from its copies, in any order."""
        _, sums = self._hashes()
        order = np.argsort(sums)
        copies = np.arange(len(self)) - np.searchsorted(sums[order], sums[order])
        sums[order] += copies.astype("uint64")
        return np.asarray(sums * _ODD >> 32, "uint32")

    def originals(self) -> Array:
        """For each row, the first that it is a copy of. A split must keep such rows together.

        Rows that are equal by chance, as those of a few categories are, are each their own.
        """
        inputs, pairs = self._hashes()
        are_categories = len(np.unique(inputs)) < len(self) / 2
        if are_categories:
            sample = dense(self.x[:: len(self) // rows_at_once(self.x) + 1], None)
            are_categories = entropy(sample) <= math.log2(len(self) / 4)
        keys = row_keys(inputs, pairs, are_categories, len(self))
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        return np.asarray(firsts[places])

    def _hashes(self) -> tuple[Array, Array]:
        """Of each row's features, and of those with its targets."""
        inputs = np.concatenate([_sums(self.x[rows]) for rows in pieces(self.x)])
        return inputs, inputs * _ODD + _sums(self.y.reshape(len(self), -1))


class SparseBatches:
    """Only one batch at a time is made dense. Each pass has the order that an array's would."""

    def __init__(
        self, rows: Dataset, scaling: Scaling | None, size: int, trainer: Trainer | None = None
    ) -> None:
        self._rows, self._scaling, self._size, self._trainer = rows, scaling, size, trainer

    def __len__(self) -> int:
        return math.ceil(len(self._rows) / self._size)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        order = np.arange(len(self._rows))
        if trainer := self._trainer:
            order = shuffled(order, trainer.seed, trainer.epochs)
        for start in range(0, len(order), self._size):
            yield self._rows[order[start : start + self._size]].dense(self._scaling)


def dense(x: Any, scaling: Scaling | None) -> Array:
    values: Array = x if isinstance(x, np.ndarray) else x.toarray()
    return scaling.applied(values) if scaling else values


def rows_at_once(x: Any) -> int:
    """How many rows of a matrix may be made dense."""
    return min(max(VALUES_AT_ONCE // int(x.shape[1]), 1), int(BATCH_SIZE))


def pieces(x: Any) -> Iterator[slice]:
    size = rows_at_once(x)
    return (slice(start, start + size) for start in range(0, x.shape[0], size))


def _sums(x: Any) -> Array:
    """Of the bits of each row, by column. Zeros add nothing, so a sparse matrix has its array's."""
    is_dense = isinstance(x, np.ndarray)
    bits = ((x if is_dense else x.data).astype("float64") + 0.0).view("uint64")
    places = (np.arange(x.shape[1]) if is_dense else x.indices).astype("uint64")
    terms = (bits ^ bits >> 32) * ((2 * places + 1) * _ODD)
    terms ^= terms >> 29
    if is_dense:
        return np.asarray(terms.sum(1))
    totals: Array = np.concatenate([np.zeros(1, "uint64"), terms.cumsum()])[x.indptr]
    return totals[1:] - totals[:-1]
