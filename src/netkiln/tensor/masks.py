"""Attaching, reading and dropping the mask of a tensor."""

from __future__ import annotations

from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.tensor.core import Operand, Tensor, as_tensor, filled, masked_by, spread
from netkiln.tensor.factors import joined, new_factor, selected
from netkiln.tensor.operands import check_fill, on_tensors


@on_tensors
def mask(x: Tensor, valid: Tensor) -> Tensor:
    """x, masked also wherever `valid` is false. `valid` has some of the axes of x."""
    if not isinstance(valid, Tensor) or valid.dtype != "bool":
        raise ShapeError(f"A mask must be a bool tensor, but is {valid!r}.")
    if not valid.extents.items() <= x.extents.items():
        raise ShapeError(
            f"The mask {valid} does not fit {x}: each of its axes must be an axis of the tensor, "
            "with the same size."
        )
    return masked_by(x, (*valid.factors, new_factor(valid.node, valid.axes)))


@on_tensors
def valid(x: Tensor) -> Tensor:
    """Whether each position of x is valid, over just the axes along which that may vary."""
    if not x.factors:
        return Tensor(build.full((), True, "bool"), ())
    factor = joined(x.factors)
    extents = {axis: size for axis, size in x.extents.items() if axis in factor.axes}
    return Tensor(factor.spread(extents), tuple(extents))


@on_tensors
def unmask(x: Tensor, fill: Operand = 0) -> Tensor:
    """x without its mask, and with `fill`, a number or a tensor, at the masked positions."""
    if not isinstance(fill, Tensor):
        check_fill(fill, x)
        return filled(x, fill)
    if not fill.extents.items() <= x.extents.items():
        raise ShapeError(f"Cannot fill {x} with {fill}, whose axes or sizes it does not have.")
    others = spread(filled(as_tensor(fill, x.dtype)), x.extents)
    return Tensor(selected(x.node, x.axes, x.factors, others.node), x.axes)
