"""What is chosen on held-out rows: each recipe's share of the ensemble, and its calibration."""

from __future__ import annotations

import numpy as np
from scipy import optimize, special

from netkiln.ir.graph import Array
from netkiln.sklearn.tabular.tasks import Task, WeightedRows, weighted_quantiles

PICKS = 20


def shares_of(outputs: Array, rows: WeightedRows, task: Task) -> Array:
    """Caruana's greedy selection, with repeats, among `outputs` (recipe, row, C).

    It starts from one of each, which is nearly right where the rows cannot tell them apart.
    """
    picks = np.ones(len(outputs))
    for _ in range(PICKS):
        mixes = (np.tensordot(picks, outputs, 1) + outputs) / (picks.sum() + 1)
        picks[np.argmin([task.errors(mix, rows.y) @ rows.weights for mix in mixes])] += 1
    return np.asarray(picks / picks.sum())


def sharpness_of(logits: Array, rows: WeightedRows) -> float:
    """The factor on the logits, one over a temperature, that gives the least cross-entropy."""
    # As in Platt's scaling, rows that are all right do not prove that none can be wrong.
    doubt = 1 / (len(rows) + 2)

    def loss(factor: float) -> float:
        logs = special.log_softmax(factor * logits, 1)
        right = logs[np.arange(len(rows)), rows.y]
        return -float(np.average((1 - doubt) * right + doubt * logs.mean(1), weights=rows.weights))

    return float(optimize.minimize_scalar(loss, bounds=(0.25, 2), method="bounded").x)


def shifts_of(outputs: Array, rows: WeightedRows, levels: tuple[float, ...]) -> Array:
    """What to add to each predicted quantile, so that just its share of the targets lies below."""
    misses = rows.y - outputs.T
    return np.concatenate(
        [weighted_quantiles(x, (q,), rows.weights) for x, q in zip(misses, levels)]
    )
