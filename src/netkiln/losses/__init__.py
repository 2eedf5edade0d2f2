"""Losses: functions of a model's output and a target. They never broadcast.

Each gives the mean over the valid positions or, with `reduce=False`, the value at each.
"""

from netkiln.losses.classification import (
    binary_cross_entropy,
    cross_entropy,
    hinge,
    kl_divergence,
)
from netkiln.losses.metric import contrastive, hard_triplet, prototype, triplet
from netkiln.losses.regression import huber, mae, mse
from netkiln.losses.targets import Score

__all__ = [
    "binary_cross_entropy",
    "contrastive",
    "cross_entropy",
    "hard_triplet",
    "hinge",
    "huber",
    "kl_divergence",
    "mae",
    "mse",
    "prototype",
    "triplet",
]

NAMED: dict[str, Score] = {
    "binary_cross_entropy": binary_cross_entropy,
    "contrastive": contrastive,
    "cross_entropy": cross_entropy,
    "hard_triplet": hard_triplet,
    "hinge": hinge,
    "huber": huber,
    "kl_divergence": kl_divergence,
    "mae": mae,
    "mse": mse,
    "prototype": prototype,
}
