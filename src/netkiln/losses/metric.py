"""Losses for metric learning, which draw like things together and push unlike ones apart."""

from __future__ import annotations

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError
from netkiln.layers.distance import paired_distance, root
from netkiln.losses.meaning import Meaning, declare
from netkiln.losses.targets import class_labels, class_numbers, elementwise_target, expect_tensors
from netkiln.ops.operands import labelled
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor, floating

OTHER = "N_other"


def contrastive(
    distances: Tensor, same: Tensor, *, margin: float = 1.0, reduce: bool = True
) -> Tensor:
    """d^2 for the `distances` of `nk.PairwiseDistance` where `same` is 1, else relu(margin - d)^2.

    Args:
        margin, reduce: How far unlike pairs should lie apart, and whether to give the mean.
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
    """max(|anchor - positive| - |anchor - negative| + margin, 0), with the length |.| over C.

    Args:
        anchor, positive, negative: Embeddings: of examples, of like ones and of unlike ones.
        margin, reduce: How much farther unlike ones should lie, and whether to give the mean.
    """
    with labelled("triplet"):
        expect_tensors(anchor, positive, negative)
        near, far = (paired_distance(floating(anchor), x) for x in (positive, negative))
        return _hinge(near, far, margin, reduce)


def hard_triplet(
    embeddings: Tensor, labels: Tensor, *, margin: float = 1.0, reduce: bool = True
) -> Tensor:
    """`triplet` for each row, with the batch's farthest row of its label and nearest of another.

    Args:
        embeddings, labels: (N, C) and (N). A row that lacks either partner does not count.
        margin, reduce: As for `triplet`.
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
    """The cross-entropy of softmax(-d^2) over C, for `distances` to one prototype for each class.

    Args:
        labels, reduce: The class numbers, and whether to give the mean.
        pull: The factor of an added term, d^2 to the label's prototype.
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
