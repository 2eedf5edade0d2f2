"""Matching a target to an output: the same sizes, the same mask, and values in range."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.data.padding import Argument
from netkiln.errors import ShapeError, UsageError
from netkiln.ops.structure import check_range
from netkiln.tensor.alignment import paired_target
from netkiln.tensor.core import Tensor, floating, masked_by, wrapped
from netkiln.tensor.factors import eliminated
from netkiln.tensor.rows import iota
from netkiln.tensor.trace import require

Score: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""A loss or a metric: (output, target) to a tensor, of which a trainer takes the mean."""

SUM_TOLERANCE = 0.02
"""Probabilities that were stored in few digits still pass."""


def target_axes(axes: str) -> Callable[[Score], Score]:
    """Say that a loss takes a target with axes of its own, which a trainer passes on as it is.

    Args:
        axes: As for `nk.compile`, with N first. "N L?" takes rows of any lengths.

    >>> @nk.losses.target_axes("N L?")
    ... def nearest(output, target):
    ...     return abs(output - target).min("L")
    >>> trainer = nk.Trainer(nk.Sequential(nk.Input(C=1)), nearest)
    >>> trainer.evaluate(np.array([[1.0], [5.0]]), [[0, 4, 9], [7]])
    {'loss': 1.5}
    """
    if Argument.parse("target", axes).axes[:1] != (BATCH,):
        raise UsageError(f'The axes of a target begin with N, as "N L?" does, but are {axes!r}.')

    def decorate(loss: Score) -> Score:
        @functools.wraps(loss)
        def marked(*tensors: Tensor, **options: Any) -> Tensor:
            return loss(*tensors, **options)

        vars(marked)["target_axes"] = axes
        return marked

    return decorate


def resized(target: Tensor, output: Tensor, what: str = "target") -> Tensor:
    """The target with its steps where the output has them, and with the output's sizes."""
    expect_tensors(output, target)
    target = wrapped(paired_target(target, output, what))
    for axis, given in target.extents.items():
        wanted = output.extents.get(axis, given)
        if given != wanted and not (isinstance(given, int) and isinstance(wanted, int)):
            message = (
                f"The output has {{wanted}} along {axis}, but the {what} has {{given}}. Nothing "
                "is broadcast: give it one value for each position of the output."
            )
            for slack in (given - wanted, wanted - given):
                require(slack, message, wanted=wanted, given=given)
            target = target.split(axis, **{axis: wanted})
    return target


def covers_classes(output: Tensor, target: Tensor) -> bool:
    """Whether the target has a value for each class, rather than one class number."""
    return target.extents.get("C", 1) != 1 or output.extents.get("C", 1) == 1


def elementwise_target(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's dtype. Their axes must agree, but for a C of size one."""
    target = resized(target, output)
    if {"C": 1, **output.extents} != {"C": 1, **target.extents}:
        raise ShapeError(
            f"The target must have the shape of the output, {output}, but is {target}. Nothing is "
            "broadcast: reshape the target, or change the size of the last layer."
        )
    if "C" in output.axes and "C" not in target.axes:
        target = target.expand(C=1)
    elif "C" in target.axes and "C" not in output.axes:
        target = target.squeeze("C")
    return masked_by(target.astype(floating(output).dtype), output.factors)


def class_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """One int32 class for each position of `scores`, checked to be in range when the step runs."""
    given = labels = resized(labels, scores)
    classes = scores.node.shape[scores.index("C")]
    labels = labels.squeeze("C") if labels.extents.get("C") == 1 else labels
    if {**labels.extents, "C": classes} != scores.extents or "C" in labels.axes:
        axes = ", ".join(axis for axis in scores.axes if axis != "C")
        raise ShapeError(
            f"The output {scores} needs one class number for each position ({axes}), but the "
            f"labels are {given}."
        )
    labels = masked_by(labels, eliminated(scores.factors, ["C"]))
    check_range(labels, classes, "A label")
    return labels.astype("int32")


def class_numbers(scores: Tensor) -> Tensor:
    return iota("C", scores.node.shape[scores.index("C")])


def distribution(output: Tensor, target: Tensor) -> Tensor:
    """A target that holds a probability for each class."""
    target = elementwise_target(output, target)
    ops.check(target >= 0, "A probability must be from 0 to 1, but is {value}.", value=target)
    total = target.sum("C")
    ops.check(
        abs(total - 1) <= SUM_TOLERANCE,
        "The probabilities of one position must sum to 1, but sum to {total}. For classes that do "
        "not exclude each other, use binary_cross_entropy.",
        total=total,
    )
    return target


def positives(output: Tensor, target: Tensor) -> Tensor:
    """Whether each element of a target of 0 and 1, or of -1 and 1, is positive."""
    target = elementwise_target(output, target)
    message = "A binary label must be 0 or 1, or else -1 or 1, but is {value}."
    ops.check(abs(target) <= 1, message, value=target)
    return target > 0.5


def expect_tensors(*values: object) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise UsageError(
                f"It works on tensors, inside a compiled step, but got a {type(value).__name__}. "
                "For arrays use trainer.evaluate(x, y)."
            )
