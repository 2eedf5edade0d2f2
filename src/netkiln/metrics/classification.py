"""Metrics of scores against labels.

Scores along C compete for one label, which is a class number or a row of probabilities. A single
score says yes or no. The output's `Meaning` tells how, and a NaN in it makes the metric NaN.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from netkiln import ops
from netkiln.errors import ShapeError
from netkiln.ir.graph import Array
from netkiln.losses.meaning import declared, meaning_of
from netkiln.losses.targets import (
    class_labels,
    class_numbers,
    covers_classes,
    distribution,
    elementwise_target,
    expect_tensors,
    positives,
)
from netkiln.metrics.base import Comparison, MeanMetric, Metric, per_position, ratio
from netkiln.ops.operands import labelled
from netkiln.support.arguments import look_up, whole_number
from netkiln.tensor.core import Tensor, floating

AVERAGES = ("binary", "macro", "micro", "weighted")
SIGNED = "signed_"


def accuracy(scores: Tensor, labels: Tensor, *, reduce: bool = True) -> Tensor:
    """The share of positions whose label is the one that the scores along C, or the one, choose.

    Args:
        scores, labels: In a step of your own, call the loss on them first: it says what they mean.
        reduce: Whether to give the mean, and not the value at each position.
    """
    with labelled("accuracy"):
        expect_tensors(scores, labels)
        batch = Comparison(scores, labels, None, meaning_of(scores, declared(scores)))
        hits = _hits(batch)
        if _may_be_signed(batch):
            hits = ops.where(ops.unmask((labels < 0).any()), _hits(_as_signed(batch)), hits)
        return batch.spoiled(hits.mean()).astype("float32") if reduce else hits


class _Decisions(Metric):
    """An estimate says yes above 0.5 for labels of 0 and 1, but above 0 for labels of -1 and 1.

    Only the whole set tells which it has, so both are counted.
    """

    def statistics(self, batch: Comparison) -> dict[str, Tensor]:
        counts = self.counts(batch)
        if _may_be_signed(batch):
            counts |= {SIGNED + key: x for key, x in self.counts(_as_signed(batch)).items()}
            counts[SIGNED] = ops.unmask((elementwise_target(*batch[:2]) < 0).sum())
        return counts

    def result(self, statistics: Mapping[str, Array]) -> float:
        if SIGNED in statistics and np.any(statistics[SIGNED]):
            statistics = {k.removeprefix(SIGNED): x for k, x in statistics.items() if SIGNED in k}
        return self.score(statistics)

    def counts(self, batch: Comparison) -> dict[str, Tensor]:
        raise NotImplementedError

    def score(self, counts: Mapping[str, Array]) -> float:
        raise NotImplementedError


class Accuracy(_Decisions, MeanMetric):
    """`accuracy` as a trainer computes it."""

    def counts(self, batch: Comparison) -> dict[str, Tensor]:
        return _share(batch, _hits(batch))

    def score(self, counts: Mapping[str, Array]) -> float:
        return MeanMetric.result(self, counts)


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
        if batch.is_binary:
            raise ShapeError(f"It needs two or more classes that compete, but got {batch.output}.")
        scores = batch.meaning.ranks(batch.output)
        labels, classes = _labels(batch), class_numbers(scores)
        own = ops.where(labels == classes, scores, 0).sum("C")
        behind = (scores < own) | ((scores == own) & (classes > labels)) | (classes == labels)
        return _share(batch, (~behind).sum("C") < self.k)

    def result(self, statistics: Mapping[str, Array]) -> float:
        return float(ratio(statistics["total"], statistics["mass"]))


@dataclass(frozen=True)
class _FromCounts(_Decisions):
    average: str | None = None

    def __post_init__(self) -> None:
        if self.average is not None:
            look_up("average", self.average, dict.fromkeys(AVERAGES))

    @property
    def name(self) -> str:
        return super().name + (f"_{self.average}" if self.average else "")

    def counts(self, batch: Comparison) -> dict[str, Tensor]:
        scores, actual = batch.meaning.ranks(batch.output), _actual(batch)
        classes = scores.size("C") if "C" in scores.axes else 1
        has_positive = classes == 1 or (classes == 2 and not batch.is_binary)
        if self.average == "binary" and not has_positive:
            raise ShapeError(f'average="binary" needs two classes, but the scores are {scores}.')
        if batch.is_binary:
            said = batch.meaning.says_yes(batch.output)
        else:
            said = scores.argmax("C") == class_numbers(scores)
        if classes == 1:  # one score stands for two classes
            said, actual = (per_position(x) == ops.arange("C", 2) for x in (said, actual))
        counted = {"hits": said & actual, "said": said & (actual | True), "actual": actual}
        if has_positive and self.average in (None, "binary"):
            counted = {key: ops.slice(x, "C", 1) for key, x in counted.items()}
        totals = {key: batch.total(x, "C") for key, x in counted.items()}
        return totals | {"hits": batch.spoiled(totals["hits"])}

    def score(self, counts: Mapping[str, Array]) -> float:
        hits, said, actual = (counts[key] for key in ("hits", "said", "actual"))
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
        scores, actual = floating(batch.meaning.ranks(batch.output)), _actual(batch)
        if not batch.is_binary and batch.meaning.kind not in ("probability", "estimate"):
            scores = _log_odds(batch.meaning.logits(batch.output))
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


def _may_be_signed(batch: Comparison) -> bool:
    return batch.is_binary and batch.meaning.kind == "estimate"


def _as_signed(batch: Comparison) -> Comparison:
    return batch._replace(meaning=batch.meaning._replace(threshold=0))


def _share(batch: Comparison, hits: Tensor) -> dict[str, Tensor]:
    return {"total": batch.spoiled(batch.total(hits)), "mass": batch.total_weight(hits)}


def _labels(batch: Comparison) -> Tensor:
    if covers_classes(batch.output, batch.target):
        return distribution(batch.output, batch.target).argmax("C")
    return class_labels(batch.output, batch.target)


def _actual(batch: Comparison) -> Tensor:
    """Whether each position belongs to each class."""
    if batch.is_binary:
        return positives(batch.output, batch.target)
    return _labels(batch) == class_numbers(batch.output)


def _hits(batch: Comparison) -> Tensor:
    if batch.is_binary:
        return batch.meaning.says_yes(batch.output) == _actual(batch)
    return batch.meaning.ranks(batch.output).argmax("C") == _labels(batch)
