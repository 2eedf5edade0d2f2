"""Repeating the steps of an axis, and joining batches of different lengths."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.sizes import Size
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.factors import new_factor
from netkiln.tensor.rows import Rows, has_steps, iota, larger, moved
from netkiln.tensor.structure import concat
from netkiln.tensor.types import BATCH


def repeated(x: Tensor, axis: str, times: int) -> Tensor:
    """x with each step along an axis standing `times` times in a row."""
    if has_steps(x, axis):
        rows = Rows(x, axis)
        room = rows.room * times
        values = rows.read(iota(axis, larger(room, 1)) // times)
        return rows.new_length(values, rows.count * times, room)
    copies = f"{axis}_copy"
    return x.expand(**{copies: times}).merge(**{axis: (axis, copies)})


def stacked(batches: Sequence[Tensor]) -> Tensor:
    """One batch of several. Along T and variable axes, the shorter ones get masked padding."""
    first = batches[0]
    for x in batches:
        if set(x.axes) != {BATCH, *first.axes}:
            raise ShapeError(f"Cannot stack {first} and {x}: they need N, and the same other axes.")
    for axis in first.axes:
        sizes = [x.extents[axis] for x in batches]
        if axis != BATCH and (axis == "T" or not all(isinstance(size, int) for size in sizes)):
            longest = functools.reduce(larger, sizes)
            batches = [_lengthened(x, axis, longest) for x in batches]
    return concat(batches, BATCH)


def _lengthened(x: Tensor, axis: str, size: Size) -> Tensor:
    if x.extents[axis] == size:
        return x
    if not has_steps(x, axis):
        everywhere = build.full((x.extents[BATCH], x.extents[axis]), True, "bool")
        x = masked_by(x, [new_factor(everywhere, (BATCH, axis), packed=axis)])
    return moved(x, axis, lambda y, _: Tensor(p.Pad(y.index(axis), 0, 1, size, 0)(y.node), y.axes))
