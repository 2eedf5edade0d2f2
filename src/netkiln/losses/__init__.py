"""Losses: functions of a model's output and a target. They never broadcast.

Each gives the mean over the valid positions or, with `reduce=False`, the value at each.
"""

from netkiln.losses.classification import (
    binary_cross_entropy,
    cross_entropy,
    hinge,
    kl_divergence,
)
from netkiln.losses.ctc import ctc
from netkiln.losses.metric import contrastive, hard_triplet, prototype, triplet
from netkiln.losses.regression import gaussian, huber, mae, mse, poisson, quantile
from netkiln.losses.targets import Score, target_axes

__all__ = [
    "binary_cross_entropy",
    "contrastive",
    "cross_entropy",
    "ctc",
    "gaussian",
    "hard_triplet",
    "hinge",
    "huber",
    "kl_divergence",
    "mae",
    "mse",
    "poisson",
    "prototype",
    "quantile",
    "target_axes",
    "triplet",
]

NAMED: dict[str, Score] = {
    name: globals()[name] for name in __all__ if name not in ("target_axes", "triplet")
}
"""Those that take an output and a target, which a trainer knows by name."""
