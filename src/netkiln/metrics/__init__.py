"""Metrics: scores of a model's outputs that are only reported, each exact over the whole set."""

from netkiln.losses.targets import Score
from netkiln.metrics.base import Metric
from netkiln.metrics.classification import AUC, F1, Precision, Recall, TopK, accuracy
from netkiln.metrics.regression import R2

__all__ = ["AUC", "F1", "R2", "Precision", "Recall", "TopK", "accuracy"]

NAMED: dict[str, Score | Metric] = {
    "accuracy": accuracy,
    "auc": AUC(),
    "f1": F1(),
    "precision": Precision(),
    "r2": R2(),
    "recall": Recall(),
    "top_5": TopK(5),
}
