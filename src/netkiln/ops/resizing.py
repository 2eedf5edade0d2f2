"""Repeating the steps of an axis, and bringing tensors of different lengths together."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.sizes import Size, evaluate, symbols_of
from netkiln.ops.structure import concat
from netkiln.tensor.control import check
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.factors import new_factor
from netkiln.tensor.rows import RaggedRows, has_steps, iota, larger, map_along
from netkiln.tensor.trace import require

_TRIAL_SIZES = range(1024, 2048)
"""Formulas that agree on none of these agree at most by chance, on a few small inputs."""


def repeated(x: Tensor, axis: str, times: int) -> Tensor:
    """x with each step along an axis standing `times` times in a row."""
    if has_steps(x, axis):
        rows = RaggedRows(x, axis)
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


def matched(tensors: Sequence[Tensor], but: Collection[str] = ()) -> list[Tensor]:
    """The tensors with one size for each variable axis on which they agree for some inputs.

    So T meets 2 * (T // 2), as in a U-Net. An input on which they do not agree is an error.
    """
    results: list[Tensor] = []
    for x in tensors:
        for axis in x.axes:
            first = next((y for y in results if axis in y.axes), x)
            if axis not in but and _may_agree(first.extents[axis], x.extents[axis]):
                x = _as_long_as(first, x, axis)
        results.append(x)
    return results


def _may_agree(a: Size, b: Size) -> bool:
    symbols = symbols_of(a)
    if isinstance(a - b, int) or symbols != symbols_of(b):
        return False
    return any(evaluate(a - b, dict.fromkeys(symbols, size)) == 0 for size in _TRIAL_SIZES)


def _as_long_as(first: Tensor, x: Tensor, axis: str) -> Tensor:
    size, own = first.extents[axis], x.extents[axis]
    message = (
        f"The axis {axis} has the sizes {{a}} and {{b}} in {first} and {x}. Pad or crop the input "
        "to a size that the strides before this layer divide."
    )
    if has_steps(x, axis):
        rows, count = RaggedRows(x, axis), first.count(axis)
        agree = (count == rows.count) | (count == 0) | (rows.count == 0)
        check(agree, message, ShapeError, a=count, b=rows.count)
        return rows.new_length(rows.read(iota(axis, size)), rows.count, size)
    for slack in (size - own, own - size):
        require(slack, message, a=size, b=own)
    return map_along(
        x, axis, lambda y, _: Tensor(p.Slice(y.index(axis), 0, 1, size)(y.node), y.axes)
    )


def _lengthened(x: Tensor, axis: str, size: Size) -> Tensor:
    if x.extents[axis] == size:
        return x
    if not has_steps(x, axis):
        everywhere = build.full((x.extents[BATCH], x.extents[axis]), True, "bool")
        x = masked_by(x, [new_factor(everywhere, (BATCH, axis), packed=axis)])
    return map_along(
        x, axis, lambda y, _: Tensor(p.Pad(y.index(axis), 0, 1, size, 0)(y.node), y.axes)
    )
