"""Which rows each member holds out, and what its other rows say about each column."""

from __future__ import annotations

import math

import numpy as np

from netkiln.ir.graph import Array
from netkiln.layers.tabular import FEW_COLUMNS
from netkiln.sklearn.tabular.member import Fold
from netkiln.sklearn.tabular.tasks import Classification, Task, WeightedRows

FEWEST_BATCHES = 8
"""Of an epoch. A small table is repeated, or judging each epoch would take most of the time."""
BINS = 8
SCREENED_ROWS = 20_000


def deal(rows: WeightedRows, task: Task, count: int, rng: np.random.Generator) -> list[Array]:
    """The rows of up to `count` folds, which have like targets.

    Copies of a row stay together, or it would be judged by a network that knows it. A class's
    only row is in no fold.
    """
    originals, y = rows.originals(), rows.y
    order = rng.permutation(np.unique(originals))
    order = order[np.argsort(y[order], kind="stable")]
    if isinstance(task, Classification):
        order = order[np.bincount(y[order])[y[order]] > 1]
    if len(order) < 2:
        return [order[:0]]
    parts = (order[start::count] for start in rng.permutation(min(count, len(order))))
    return [np.flatnonzero(np.isin(originals, part)) for part in parts]


def fold_of(
    rows: WeightedRows, held: Array, task: Task, ids: int, batch_size: int, rng: np.random.Generator
) -> Fold:
    """`ids` is the number of columns with categories. Without held rows, all are judged."""
    others = rng.permutation(np.setdiff1d(np.arange(len(rows)), held, assume_unique=True))
    repeated = np.tile(others, max(FEWEST_BATCHES * batch_size // len(others), 1))
    training = rows[np.resize(repeated, math.ceil(len(repeated) / batch_size) * batch_size)]
    training.weights[len(repeated) :] = 0
    relevance = _relevance(rows[others[:SCREENED_ROWS]], task, ids)
    return Fold(training, rows[held] if len(held) else rows, relevance)


def _relevance(rows: WeightedRows, task: Task, ids: int) -> Array:
    """The share of the targets' variance that each column's bins explain beyond chance."""
    numbers, weights = (rows.x.shape[1] - ids) // 2, rows.weights / rows.weights.sum()
    bins = np.minimum(rows.x[:, :numbers] * BINS, BINS - 1)
    mean = task.totals(np.zeros(len(rows), "int64"), rows.y, weights)
    square = 1 if isinstance(task, Classification) else weights @ rows.y**2
    variance, chance = max(square - np.sum(mean**2), 1e-12), weights @ weights
    # The more columns there are, the more of them look telling by chance.
    crowding = max((numbers + ids) / FEW_COLUMNS, 1)
    doubt, shares = max(2 * math.log(crowding), 1), []
    for column in (*bins.T, *rows.x[:, 2 * numbers :].T):
        groups = column.astype("int64")
        sizes = np.bincount(groups, weights)[:, None]
        between = (task.totals(groups, rows.y, weights) - sizes * mean) ** 2 / (sizes + 1e-30)
        freedom = np.count_nonzero(sizes) - 1
        by_chance = chance * (freedom + math.sqrt(2 * freedom * doubt))
        shares.append(between.sum() / variance - by_chance)
    return np.asarray(np.maximum(shares, 0) + chance / crowding)
