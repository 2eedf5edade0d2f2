"""The losses that layers add, in the form that a trainer has its other losses in."""

from __future__ import annotations

from collections.abc import Mapping

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError
from netkiln.ir.graph import ordered
from netkiln.ir.sizes import Size, symbols_of
from netkiln.losses.meaning import SCORES
from netkiln.metrics.base import Comparison
from netkiln.module.layer import LossKey
from netkiln.module.watching import batch_first
from netkiln.tensor.core import Tensor


def added_loss(values: Tensor, _: Tensor) -> Tensor:
    """The loss of a comparison whose output is a loss already."""
    return values


def as_comparison(values: Tensor | None, weight: Tensor | None, rows: Size) -> Comparison:
    """Values without N count for every row. None, as in a mode without them, counts for none.

    A weight is averaged along the axes that the values do not share with it.
    """
    if values is None:
        values = ops.mask(ops.constant(0.0).expand(N=rows), ops.constant(False).expand(N=rows))
    if BATCH not in values.axes:
        is_of_rows = any(BATCH in symbols_of(*x.shape) for x in ordered([values.node]))
        if weight is not None and is_of_rows:
            raise ShapeError(
                f"With sample weights it needs a value for each row, but is {values}. Leave the "
                'mean to the trainer, or repeat the value: loss.expand(N=x.extents["N"]).'
            )
        values = values.expand(N=rows)
    if weight is not None:
        others = [x for x in weight.axes[1:] if values.extents.get(x) != weight.extents[x]]
        weight = weight.mean(*others) if others else weight
    return Comparison(values, values, weight, SCORES)


def finest(added: Mapping[LossKey, Tensor]) -> Tensor | None:
    """The loss with the most positions, which sample weights go by if there are no targets."""
    by_row = (batch_first(x) for x in added.values() if BATCH in x.axes)
    return max(by_row, key=lambda x: len(set(x.axes) - {"C"}), default=None)
