"""Losses: functions of a model's output and a target. They never broadcast."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node
from netkiln.layers.labels import labelled
from netkiln.tensor.core import Tensor, floating
from netkiln.tensor.structure import check_range
from netkiln.tensor.trace import require

__all__ = ["cross_entropy", "mse"]

Score: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""A loss or a metric: (output, target) to a tensor, of which a trainer takes the mean."""


def cross_entropy(logits: Tensor, labels: Tensor, *, reduce: bool = True) -> Tensor:
    """The mean of -log softmax(logits)[label] over C; or, without `reduce`, each position's."""
    with labelled("cross_entropy"):
        labels = class_labels(logits, labels)
        check_logits(logits)
        shifted = floating(logits) - ops.stop_gradient(logits).max("C")
        is_label = labels == ops.arange("C", logits.extents["C"])
        losses = ops.log(ops.exp(shifted).sum("C")) - ops.where(is_label, shifted, 0).sum("C")
        return losses.mean() if reduce else losses


def mse(output: Tensor, target: Tensor, *, reduce: bool = True) -> Tensor:
    """The mean of (output - target)^2 over all elements; or, without `reduce`, each element's."""
    with labelled("mse"):
        target = regression_target(output, target)
        squares = (output - target) ** 2
        return squares.mean() if reduce else squares


NAMED: dict[str, Score] = {"cross_entropy": cross_entropy, "mse": mse}


def check_logits(logits: Tensor) -> None:
    logits.index("C")
    if _is_softmax(logits.node):
        raise UsageError(
            "It takes logits, but got the output of a softmax, which it would apply a second time. "
            "Train the model without its softmax, and get probabilities from "
            "nk.Sequential(model, nk.Softmax())."
        )


def class_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """One int32 class for each position of `scores`, checked to be in range when the step runs."""
    _expect_tensors(scores, labels)
    classes = scores.node.shape[scores.index("C")]
    given, labels = labels, labels.squeeze("C") if labels.extents.get("C") == 1 else labels
    labels = sized_like(scores, labels)
    if {**labels.extents, "C": classes} != scores.extents or "C" in labels.axes:
        axes = ", ".join(axis for axis in scores.axes if axis != "C")
        raise ShapeError(
            f"The output {scores} needs one class number for each position ({axes}), but the "
            f"labels are {given}. Turn one-hot labels into numbers with argmax."
        )
    check_range(labels, classes, "A label")
    return labels.astype("int32")


def regression_target(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's dtype. Their axes must agree, but for a C of size one."""
    _expect_tensors(output, target)
    target = sized_like(output, target)
    if {"C": 1, **output.extents} != {"C": 1, **target.extents}:
        raise ShapeError(
            f"The target must have the shape of the output, {output}, but is {target}. Nothing is "
            "broadcast: reshape the target, or change the size of the last layer."
        )
    target = target if "C" in output.axes or "C" not in target.axes else target.squeeze("C")
    return target.astype(floating(output).dtype)


def sized_like(output: Tensor, target: Tensor) -> Tensor:
    """The target with the output's variable sizes, which can only be compared at each call."""
    for axis, given in target.extents.items():
        wanted = output.extents.get(axis, given)
        if not isinstance(wanted - given, int):
            message = f"The output has {{wanted}} along {axis}, but the target has {{given}}."
            for slack in (wanted - given, given - wanted):
                require(slack, message, wanted=wanted, given=given)
            target = target.split(axis, **{axis: wanted})
    return target


def _expect_tensors(*values: object) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise UsageError(
                f"It works on tensors, inside a compiled step, but got a {type(value).__name__}. "
                "For arrays use trainer.evaluate(x, y)."
            )


def _is_softmax(node: Node) -> bool:
    """Whether this is exp(a) scaled by its own sum, whichever layer or function wrote it."""
    node = _source(node)
    if node.op not in (p.Elementwise("multiply"), p.Elementwise("divide")):
        return False
    powers, total = map(_source, node.operands)
    if total.op == p.Elementwise("divide"):
        total = _source(total.operands[1])
    if not isinstance(total.op, p.Reduce):
        return False
    summed = _source(total.operands[0])
    both_exp = powers.op == summed.op == p.Elementwise("exp")
    return both_exp and _source(powers.operands[0]) is _source(summed.operands[0])


def _source(node: Node) -> Node:
    """The node behind views, casts and masking."""
    if isinstance(node.op, p.Broadcast | p.Reshape | p.Cast):
        return _source(node.operands[0])
    if node.op == p.Elementwise("where"):
        kept = [x for x in map(_source, node.operands[1:]) if not isinstance(x.op, p.Constant)]
        return kept[0] if len(kept) == 1 else node
    return node
