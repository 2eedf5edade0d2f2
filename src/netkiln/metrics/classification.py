"""Metrics of scores against labels.

Scores along C compete for one label, which is a class number or a row of probabilities. A single
score says yes if it is above zero, or above one half if it comes from a sigmoid.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from netkiln import ops
from netkiln.arguments import look_up, whole_number
from netkiln.errors import ShapeError
from netkiln.ir.graph import Array
from netkiln.layers.labels import labelled
from netkiln.losses.logits import is_sigmoid, is_softmax
from netkiln.losses.targets import (
    class_labels,
    class_numbers,
    covers_classes,
    distribution,
    expect_tensors,
    positives,
)
from netkiln.metrics.base import Comparison, Mean, Metric, per_position, ratio
from netkiln.tensor.core import Tensor, floating

AVERAGES = ("binary", "macro", "micro", "weighted")


def accuracy(scores: Tensor, labels: Tensor, *, reduce: bool = True) -> Tensor:
    """The share of positions whose label has the highest score along C, or the sign of the one."""
    with labelled("accuracy"):
        expect_tensors(scores, labels)
        hits = _hits(Comparison(scores, labels, None, multilabel=False))
        return hits.mean() if reduce else hits


class Accuracy(Mean):
    """`accuracy` as a trainer computes it, which knows whether the classes compete."""

    def values(self, batch: Comparison) -> Tensor:
        return _hits(batch)


@dataclass(frozen=True)
class TopK(Metric):
    """The share of labels among the `k` highest scores. At a tie the first class is ahead."""

    k: int = 5

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number("k of TopK", self.k))

    @property
    def name(self) -> str:
        return f"top_{self.k}"

    def statistics(self, batch: Comparison) -> dict[str, Tensor]:
        if _is_binary(batch):
            raise ShapeError(f"It needs two or more classes that compete, but got {batch.output}.")
        scores, labels, classes = batch.output, _labels(batch), class_numbers(batch.output)
        own = ops.where(labels == classes, scores, 0).sum("C")
        behind = (scores < own) | ((scores == own) & (classes > labels)) | (classes == labels)
        hits = (~behind).sum("C") < self.k
        return {"total": batch.total(hits), "mass": batch.mass(hits)}

    def result(self, statistics: Mapping[str, Array]) -> float:
        return float(ratio(statistics["total"], statistics["mass"]))


@dataclass(frozen=True)
class _FromCounts(Metric):
    average: str | None = None

    def __post_init__(self) -> None:
        if self.average is not None:
            look_up("average", self.average, dict.fromkeys(AVERAGES))

    @property
    def name(self) -> str:
        return super().name + (f"_{self.average}" if self.average else "")

    def statistics(self, batch: Comparison) -> dict[str, Tensor]:
        scores, actual = batch.output, _actual(batch)
        classes = scores.size("C") if "C" in scores.axes else 1
        has_positive = classes == 1 or (classes == 2 and not batch.multilabel)
        if self.average == "binary" and not has_positive:
            raise ShapeError(f'average="binary" needs two classes, but the scores are {scores}.')
        if _is_binary(batch):
            said = _says_yes(scores)
        else:
            said = scores.argmax("C") == class_numbers(scores)
        if classes == 1:  # one score stands for two classes
            said, actual = (per_position(x) == ops.arange("C", 2) for x in (said, actual))
        counted = {"hits": said & actual, "said": said & (actual | True), "actual": actual}
        if has_positive and self.average in (None, "binary"):
            counted = {key: ops.slice(x, "C", 1) for key, x in counted.items()}
        return {key: batch.total(x, "C") for key, x in counted.items()}

    def result(self, statistics: Mapping[str, Array]) -> float:
        hits, said, actual = (statistics[key] for key in ("hits", "said", "actual"))
        if self.average == "micro":
            return float(self.formula(hits.sum(), said.sum(), actual.sum()))
        shares = actual if self.average == "weighted" else said + actual > 0
        return float(ratio((self.formula(hits, said, actual) * shares).sum(), shares.sum()))

    def formula(self, hits: Array, said: Array, actual: Array) -> Array:
        raise NotImplementedError


class Precision(_FromCounts):
    """The share of a class's predictions that are right.

    `average` is "binary" (class 1 alone; the default for two classes), "macro" (the mean over the
    classes that occur or are predicted; else the default), "weighted" or "micro".
    """

    def formula(self, hits: Array, said: Array, actual: Array) -> Array:
        return np.asarray(ratio(hits, said))


class Recall(_FromCounts):
    """The share of a class's examples that are found. `average` is as for `Precision`."""

    def formula(self, hits: Array, said: Array, actual: Array) -> Array:
        return np.asarray(ratio(hits, actual))


class F1(_FromCounts):
    """The harmonic mean of precision and recall. `average` is as for `Precision`."""

    def formula(self, hits: Array, said: Array, actual: Array) -> Array:
        return np.asarray(ratio(2 * hits, said + actual))


@dataclass(frozen=True)
class AUC(Metric):
    """The area under the ROC curve, from all scores, which it keeps for the length of an epoch.

    With several classes it is the mean of each one's area against the rest, over the classes that
    have both kinds of example. It is NaN if none has.
    """

    keeps_all: ClassVar[bool] = True

    def statistics(self, batch: Comparison) -> dict[str, Tensor]:
        scores, actual = floating(batch.output), _actual(batch)
        if not _is_binary(batch) and not is_softmax(scores):
            scores = _log_odds(scores)
        weights = batch.weighted(ops.full_like(actual.astype(scores.dtype), 1))
        kept = {"scores": scores, "actual": actual, "weights": weights}
        others = [axis for axis in scores.axes if axis != "C"]
        flat = (ops.unmask(x if "C" in x.axes else x.expand(C=1)) for x in kept.values())
        return {key: x.merge(Row=others).transpose("Row", "C") for key, x in zip(kept, flat)}

    def result(self, statistics: Mapping[str, Array]) -> float:
        columns = zip(*(statistics[key].T for key in ("scores", "actual", "weights")))
        areas = [area for column in columns if (area := _area(*column)) is not None]
        return float(np.mean(areas)) if areas else math.nan


def _area(scores: Array, actual: Array, weights: Array) -> float | None:
    """The chance that a positive outranks a negative. A tie counts half."""
    if np.isnan(scores).any():
        return math.nan
    _, level = np.unique(scores, return_inverse=True)
    positive, negative = (np.bincount(level, weights * kind) for kind in (actual, ~actual))
    pairs = positive.sum() * negative.sum()
    return float(positive @ (negative.cumsum() - negative / 2) / pairs) if pairs else None


def _log_odds(logits: Tensor) -> Tensor:
    """They rank as the probabilities do, but do not round to a tie where those come close to 1."""
    is_best = logits.argmax("C") == class_numbers(logits)
    others = ops.logsumexp(ops.where(is_best, -math.inf, logits))
    rest = ops.log_softmax(logits)
    return ops.where(is_best, logits - others, rest - ops.log1p(-ops.exp(rest)))


def _is_binary(batch: Comparison) -> bool:
    return batch.multilabel or batch.output.extents.get("C", 1) == 1


def _says_yes(scores: Tensor) -> Tensor:
    return scores > (0.5 if is_sigmoid(scores) else 0)


def _labels(batch: Comparison) -> Tensor:
    if covers_classes(batch.output, batch.target):
        return distribution(batch.output, batch.target).argmax("C")
    return class_labels(batch.output, batch.target)


def _actual(batch: Comparison) -> Tensor:
    """Whether each position belongs to each class."""
    if _is_binary(batch):
        return positives(batch.output, batch.target)
    return _labels(batch) == class_numbers(batch.output)


def _hits(batch: Comparison) -> Tensor:
    if _is_binary(batch):
        return _says_yes(batch.output) == _actual(batch)
    return batch.output.argmax("C") == _labels(batch)
