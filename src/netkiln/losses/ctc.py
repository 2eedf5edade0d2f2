"""Connectionist temporal classification: a loss for labels that are not aligned with the steps."""

from __future__ import annotations

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError, UsageError
from netkiln.losses.meaning import Meaning, check_class_logits, declare
from netkiln.losses.targets import expect_tensors
from netkiln.ops.operands import labelled
from netkiln.ops.structure import check_range
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor, fill_masked, floating, masked_by
from netkiln.tensor.factors import eliminated
from netkiln.tensor.rows import RaggedRows, gather, has_steps, iota

LABEL = "Label"
NEVER = -1e30
"""The logarithm of a chance of zero. At minus infinity, gradients would be NaN."""


def ctc(logits: Tensor, labels: Tensor, *, blank: int = 0, reduce: bool = True) -> Tensor:
    """-log of the chance that each row's steps spell its labels, once repeats and blanks are gone.

    Args:
        logits: (N, T, C), with a logit for the blank among those along C.
        labels: Class numbers along N and one more axis, such as L. Rows may differ in length.
        blank: The class that stands for no label. -1 is the last.
        reduce: Whether to give the mean, and not the value of each row.

    >>> loss = nk.compile(logits="N T C", labels="N L?")(nk.losses.ctc)
    >>> print(np.exp(-loss(np.zeros((1, 2, 2)), [[1]])).round(3))  # 01, 10 and 11, but not 00
    0.75
    """
    with labelled("ctc"):
        expect_tensors(logits, labels)
        declare(logits, Meaning("unaligned logit"))
        if set(logits.axes) != {BATCH, "T", "C"} or len(labels.axes) != 2 or "C" in labels.axes:
            raise ShapeError(
                f"It takes logits (N, T, C) and labels (N, L), but got {logits} and {labels}."
            )
        check_class_logits(logits)
        classes = logits.size("C")
        if whole_number("blank", blank, -classes) >= classes:
            raise UsageError(f"blank must be one of the {classes} classes, but is {blank}.")
        blank %= classes
        labels = labels.rename(**{labels.axes[1 - labels.index(BATCH)]: LABEL})
        check_range(labels, classes, "A label")
        ops.check(
            labels != blank,
            f"A label is {blank}, the blank. Number the labels around it, and give rows of several "
            "lengths as a list or an nk.Masked.",
        )
        losses = -_log_chance(ops.log_softmax(floating(logits)), labels, blank)
        losses = masked_by(losses, [x for x in labels.factors if LABEL not in x.axes])
        return losses.mean() if reduce else losses


def _log_chance(log_p: Tensor, labels: Tensor, blank: int) -> Tensor:
    """The forward algorithm. Place k stands for the paths that have spelled the first k labels."""
    count, labels = ops.unmask(labels.count(LABEL)), labels.astype("int32")
    packed = RaggedRows(labels, LABEL).at_front(blank) if has_steps(labels, LABEL) else labels
    own = ops.pad(fill_masked(packed, blank), LABEL, 1, 0, blank)
    following = ops.pad(ops.slice(own, LABEL, 1), LABEL, 0, 1, blank)
    is_doubled = (own == following) & (following != blank)
    steps, needed = log_p.any("C").count("T"), count + is_doubled.sum(LABEL)
    ops.check(
        steps >= needed,
        "A row has {steps} steps, but its labels need {needed}: one each, and a blank between two "
        "that are equal. Stride or pool less along T, or leave such rows out.",
        steps=steps,
        needed=needed,
    )

    def step(ends: tuple[Tensor, Tensor], now: tuple[Tensor, Tensor]) -> tuple[object, None]:
        on_blank, on_label = ends
        either = _log_add(on_blank, on_label)
        leaving = ops.where(is_doubled, on_blank, either)
        arriving = ops.pad(ops.slice(leaving, LABEL, stop=-1), LABEL, 1, 0, NEVER)
        return (either + now[0], _log_add(on_label, arriving) + now[1]), None

    values, masks = ops.clip(fill_masked(log_p), NEVER), eliminated(log_p.factors, ["C"])
    of_blank = ops.slice(values, "C", blank, blank + 1).squeeze("C")
    emitted = masked_by(of_blank, masks), masked_by(gather(values, own, "C"), masks)
    nowhere = ops.full_like(own.astype(log_p.dtype), NEVER)
    start = ops.where(iota(LABEL, own.extents[LABEL]) == 0, 0, nowhere)
    ends, _ = ops.scan(step, (start, nowhere), emitted)
    return ops.take(_log_add(*ends), count, LABEL)


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    peak = ops.stop_gradient(ops.maximum(a, b))
    return peak + ops.log(ops.exp(a - peak) + ops.exp(b - peak))
