"""Attaching, reading and dropping the mask of a tensor."""

from __future__ import annotations

from netkiln.data.padding import Role
from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ops.operands import check_fill, on_tensors
from netkiln.tensor.core import (
    Operand,
    Tensor,
    as_tensor,
    broadcast,
    fill_masked,
    lined_up,
    masked_by,
)
from netkiln.tensor.factors import joined, masks_read, new_factor, selected


@on_tensors
def mask(x: Tensor, valid: Tensor) -> Tensor:
    """x, masked also wherever `valid` is false. `valid` has some of the axes of x."""
    if not isinstance(valid, Tensor) or valid.dtype != "bool":
        raise ShapeError(f"A mask must be a bool tensor, but is {valid!r}.")
    x, valid = lined_up([x, valid])
    if not valid.extents.items() <= x.extents.items():
        raise ShapeError(
            f"The mask {valid} does not fit {x}: each of its axes must be an axis of the tensor, "
            "with the same size."
        )
    read = None if x.factors else masks_read().get((valid.node, valid.axes))
    holes = new_factor(valid.node, valid.axes, role=Role.HOLES)
    return masked_by(x, (*valid.factors, *(read or [holes])))


def mark_padding(x: Tensor, is_step: Tensor) -> Tensor:
    """As `mask`, for places that are padding: x then pairs up with others by its own steps."""
    return masked_by(x, (*is_step.factors, new_factor(is_step.node, is_step.axes, role=Role.MARKS)))


@on_tensors
def valid(x: Tensor) -> Tensor:
    """Whether each position of x is valid, over just the axes along which that may vary."""
    if not x.factors:
        return Tensor(build.full((), True, "bool"), ())
    factor = joined(x.factors)
    extents = {axis: size for axis, size in x.extents.items() if axis in factor.axes}
    node = factor.broadcast(extents)
    masks_read()[node, tuple(extents)] = x.factors
    return Tensor(node, tuple(extents))


@on_tensors
def unmask(x: Tensor, fill: Operand = 0) -> Tensor:
    """x without its mask, and with `fill`, a number or a tensor, at the masked positions."""
    if not isinstance(fill, Tensor):
        check_fill(fill, x)
        return fill_masked(x, fill)
    if not fill.extents.items() <= x.extents.items():
        raise ShapeError(f"Cannot fill {x} with {fill}, whose axes or sizes it does not have.")
    others = broadcast(fill_masked(as_tensor(fill, x.dtype)), x.extents)
    return Tensor(selected(x.node, x.axes, x.factors, others.node), x.axes)
