"""Losses for metric learning, which draw like things together and push unlike ones apart."""

from __future__ import annotations

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError
from netkiln.layers.distance import paired_distance, root
from netkiln.losses.meaning import Meaning, declare
from netkiln.losses.targets import class_labels, class_numbers, elementwise_target, expect_tensors
from netkiln.ops.labels import labelled
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor, floating

OTHER = "N_other"


def contrastive(
    distances: Tensor, same: Tensor, *, margin: float = 1.0, reduce: bool = True
) -> Tensor:
    """The mean over pairs of d^2 where `same` is 1, and of max(margin - d, 0)^2 where it is 0.

    It takes the output of `nk.PairwiseDistance`. Without `reduce` it gives each pair's loss.
    """
    with labelled("contrastive"):
        same = elementwise_target(distances, same)
        message = "A pair's label must be 1 (same) or 0 (different), but is {label}."
        ops.check((same == 0) | (same == 1), message, label=same)
        shortfall = ops.relu(real_number("margin", margin, 0) - floating(distances))
        declare(distances, Meaning("distance", multilabel=True, threshold=margin / 2))
        losses = ops.where(same == 1, distances, shortfall) ** 2
        return losses.mean() if reduce else losses


def triplet(
    anchor: Tensor, positive: Tensor, negative: Tensor, *, margin: float = 1.0, reduce: bool = True
) -> Tensor:
    """The mean of max(|anchor - positive| - |anchor - negative| + margin, 0), with |.| over C.

    Without `reduce` it gives each triplet's loss.
    """
    with labelled("triplet"):
        expect_tensors(anchor, positive, negative)
        near, far = (paired_distance(floating(anchor), x) for x in (positive, negative))
        return _hinge(near, far, margin, reduce)


def hard_triplet(
    embeddings: Tensor, labels: Tensor, *, margin: float = 1.0, reduce: bool = True
) -> Tensor:
    """`triplet` for each row, with the batch's farthest row of its label and nearest of another.

    `embeddings` is (N, C) and `labels` is (N). A row that lacks either partner does not count.
    """
    with labelled("hard_triplet"):
        expect_tensors(embeddings, labels)
        declare(embeddings, Meaning("embedding"))
        labels = labels.squeeze("C") if labels.extents.get("C") == 1 else labels
        if set(embeddings.axes) != {BATCH, "C"} or labels.axes != (BATCH,):
            raise ShapeError(
                f"It takes embeddings (N, C) and labels (N), but got {embeddings} and {labels}."
            )
        labels = ops.mask(labels, ops.valid(embeddings.sum("C")))
        ops.check(~ops.isnan(labels), "A label must be a number, but is NaN.")
        x, rows = floating(embeddings), ops.positions(labels, BATCH)
        distances = root(((x - _others(x)) ** 2).sum("C"))
        same = labels == _others(labels)
        near = ops.mask(distances, same & (rows != _others(rows))).max(OTHER)
        far = ops.mask(distances, ~same).min(OTHER)
        return _hinge(near, far, margin, reduce)


def prototype(
    distances: Tensor, labels: Tensor, *, pull: float = 0.0, reduce: bool = True
) -> Tensor:
    """The cross-entropy of softmax(-d^2) over C, plus `pull` times d^2 to the label's prototype.

    It takes the distances to one prototype for each class, as `nk.Euclidean` gives them. Without
    `reduce` it gives each position's loss.
    """
    with labelled("prototype"):
        labels = class_labels(distances, labels)
        declare(distances, Meaning("distance"))
        squares = floating(distances) ** 2
        own = ops.where(labels == class_numbers(squares), squares, 0).sum("C")
        losses = ops.logsumexp(own - squares, "C") + real_number("pull", pull, 0) * own
        return losses.mean() if reduce else losses


def _others(x: Tensor) -> Tensor:
    return x.rename(**{BATCH: OTHER})


def _hinge(near: Tensor, far: Tensor, margin: float, reduce: bool) -> Tensor:
    losses = ops.relu(near - far + real_number("margin", margin, 0))
    return losses.mean() if reduce else losses
