"""Sorting along an axis, and running totals."""

from __future__ import annotations

from netkiln.data.padding import Role
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.along import Argsort, Cumsum
from netkiln.ir.dtypes import DTYPE_TABLE
from netkiln.ops.operands import on_tensors
from netkiln.ops.structure import slice
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor, drop_mask, fill_masked, masked_by, numbered
from netkiln.tensor.factors import joined, new_factor, partition
from netkiln.tensor.rows import RaggedRows, gather, has_steps, holds, iota


@on_tensors
def cumsum(x: Tensor, axis: str, *, reverse: bool = False) -> Tensor:
    """The sum of x up to each position along an axis. Bools and integers are added up in int64.

    Args:
        reverse: Whether to sum from each position to the end instead.

    >>> nk.compile(x="N T?")(lambda x: nk.ops.cumsum(x, "T"))([[1, 2, 3], [4]]).tolist()
    [[1, 3, 6], [4, 0, 0]]
    """
    op = Cumsum(x.index(axis), _flag("reverse", reverse))
    terms = fill_masked(x.astype(DTYPE_TABLE[x.dtype].accumulator))
    return masked_by(Tensor(op(terms.node), x.axes), x.factors)


@on_tensors
def sort(x: Tensor, axis: str = "C", *, descending: bool = False) -> Tensor:
    """The values of x in rising order along an axis. NaN counts as the largest, and so comes last.

    Args:
        descending: Whether the largest come first instead.

    >>> nk.compile(x="C")(nk.ops.sort)(np.array([3.0, np.nan, 1.0]))
    array([ 1.,  3., nan])
    """
    return _sorted(x, axis, descending)[0]


@on_tensors
def argsort(x: Tensor, axis: str = "C", *, descending: bool = False) -> Tensor:
    """The positions that sort x along an axis, for `take`. Equal values keep their order.

    Args:
        descending: Whether the largest come first. Equal values keep their order then too.
    """
    return _sorted(x, axis, descending)[1]


@on_tensors
def top_k(x: Tensor, k: int, axis: str = "C") -> tuple[Tensor, Tensor]:
    """The k largest values along an axis, largest first, and their positions, as `argmax` has them.

    Args:
        k: How many. A masked row, or a variable axis, that has fewer gives all that it has.

    >>> nk.compile(x="C")(lambda x: nk.ops.top_k(x, 2))(np.array([5.0, 1.0, 7.0, 5.0]))
    (array([7., 5.]), array([2, 0]))
    """
    whole_number("k of top_k", k, 1)
    size = x.node.shape[x.index(axis)]
    if isinstance(size, int) and k > size:
        raise ShapeError(f"top_k cannot find {k} values along {axis} of {x}.")
    values, positions = _sorted(x, axis, descending=True)
    return slice(values, axis, stop=k), slice(positions, axis, stop=k)


def _sorted(x: Tensor, axis: str, descending: bool) -> tuple[Tensor, Tensor]:
    """The sorted values and their positions. Masked features go last, and steps where x has its."""
    index = x.index(axis)
    places = Tensor(Argsort(index, _flag("descending", descending))(x.node), x.axes)
    along, across = partition(x.factors, [axis])
    if along:  # a second stable sort moves what is masked behind all else, be that NaN
        is_valid = gather(holds(joined(along)), places, axis).transpose(*x.axes)
        places = gather(places, Tensor(Argsort(index, True)(is_valid.node), x.axes), axis)
    values = gather(drop_mask(x), places, axis).transpose(*x.axes)
    if has_steps(x, axis):
        rows, steps = RaggedRows(x, axis), gather(drop_mask(numbered(x, axis)), places, axis)
        values, steps = (rows.same_length(y).transpose(*x.axes) for y in (values, steps))
        return values, steps
    if along:
        front = x.count(axis) > iota(axis, x.extents[axis])
        across += (new_factor(front.node, front.axes, role=Role.HOLES),)
    return masked_by(values, across), masked_by(places.astype("int64").transpose(*x.axes), across)


def _flag(name: str, value: bool) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)
