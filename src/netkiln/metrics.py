"""Metrics: functions of a model's output and a target, as losses are, that are only reported."""

from __future__ import annotations

from netkiln.errors import ShapeError
from netkiln.layers.labels import labelled
from netkiln.losses import Score, class_labels
from netkiln.tensor.core import Tensor

__all__ = ["accuracy"]


def accuracy(scores: Tensor, labels: Tensor) -> Tensor:
    """The share of positions whose label has the highest score along C."""
    with labelled("accuracy"):
        labels = class_labels(scores, labels)
        if scores.size("C") == 1:
            raise ShapeError(f"It needs a score for each of two or more classes, but got {scores}.")
        # In float64, a share times the batch size is a whole count again.
        return (scores.argmax("C") == labels).sum().astype("float64") / labels.count()


NAMED: dict[str, Score] = {"accuracy": accuracy}
