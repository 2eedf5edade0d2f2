"""Losses on logits."""

from __future__ import annotations

import math

from netkiln import ops
from netkiln.losses.meaning import (
    BINARY_LOGITS,
    LOGITS,
    Meaning,
    check_binary_logits,
    check_class_logits,
    declare,
)
from netkiln.losses.targets import (
    class_labels,
    class_numbers,
    covers_classes,
    distribution,
    elementwise_target,
    expect_tensors,
    positives,
)
from netkiln.ops.operands import labelled
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor, floating


def cross_entropy(
    logits: Tensor, labels: Tensor, *, smoothing: float = 0, reduce: bool = True
) -> Tensor:
    """-log softmax(logits)[label] over C. `labels` are class numbers, or probabilities along C.

    Args:
        smoothing: The share of each label that is spread evenly over all classes.
        reduce: Whether to give the mean, and not the value at each position.

    >>> loss = nk.compile(logits="N C", labels="N")(nk.losses.cross_entropy)
    >>> print(loss(np.zeros((1, 2)), np.array([1])).round(3))
    0.693
    """
    with labelled("cross_entropy"):
        expect_tensors(logits, labels)
        declare(logits, LOGITS)
        check_class_logits(logits)
        logits = floating(logits)
        peak = ops.stop_gradient(logits).max("C")
        shifted = logits - peak
        log_total = ops.log(ops.exp(shifted).sum("C"))
        if covers_classes(logits, labels):
            losses = _expectation(distribution(logits, labels), -(shifted - log_total))
        else:
            is_label = class_labels(logits, labels) == class_numbers(logits)
            losses = log_total - (ops.where(is_label, logits, 0).sum("C") - peak)
        if real_number("smoothing", smoothing, 0, below=1):
            losses = (1 - smoothing) * losses + smoothing * (log_total - shifted.mean("C"))
        return losses.mean() if reduce else losses


def binary_cross_entropy(
    logits: Tensor, labels: Tensor, *, smoothing: float = 0, reduce: bool = True
) -> Tensor:
    """-y log p - (1 - y) log(1 - p), with p = sigmoid(logits) and `labels` y from 0 to 1.

    Args:
        smoothing: The share of the way that each label moves toward one half.
        reduce: Whether to give the mean, and not the value at each position.
    """
    with labelled("binary_cross_entropy"):
        y = elementwise_target(logits, labels)
        declare(logits, BINARY_LOGITS)
        check_binary_logits(logits)
        ops.check((y >= 0) & (y <= 1), "A label must be from 0 to 1, but is {value}.", value=y)
        if real_number("smoothing", smoothing, 0, below=1):
            y = (1 - smoothing) * y + smoothing / 2
        x = floating(logits)
        losses = ops.maximum(x, 0) - x * y + ops.log1p(ops.exp(-abs(x)))
        return losses.mean() if reduce else losses


def kl_divergence(logits: Tensor, probabilities: Tensor, *, reduce: bool = True) -> Tensor:
    """The sum over C of p log(p / softmax(logits)), for the target's `probabilities` p.

    Args:
        reduce: Whether to give the mean, and not the value at each position.
    """
    with labelled("kl_divergence"):
        p = distribution(logits, probabilities)
        declare(logits, LOGITS)
        check_class_logits(logits)
        losses = _expectation(p, ops.log(ops.where(p > 0, p, 1)) - ops.log_softmax(logits))
        return losses.mean() if reduce else losses


def hinge(scores: Tensor, labels: Tensor, *, reduce: bool = True) -> Tensor:
    """max(0, 1 - margin). For `labels` of the shape of `scores`, the margin is the score times ±1.

    For class numbers, it is the lead of the label's score over the best other one.

    Args:
        reduce: Whether to give the mean, and not the value at each position.
    """
    with labelled("hinge"):
        expect_tensors(scores, labels)
        x = floating(scores)
        declare(x, Meaning("margin", multilabel=covers_classes(x, labels)))
        if covers_classes(x, labels):
            margins = ops.where(positives(x, labels), x, -x)
        else:
            is_label = class_labels(x, labels) == class_numbers(x)
            rival = ops.where(is_label, -math.inf, x).max("C")
            margins = ops.where(is_label, x, 0).sum("C") - rival
        losses = ops.relu(1 - margins)
        return losses.mean() if reduce else losses


def _expectation(p: Tensor, values: Tensor) -> Tensor:
    """A class of probability zero adds nothing, even where its value is infinite."""
    return (ops.where(p > 0, values, 0) * p).sum("C")
