"""Making, cutting, joining, indexing and contracting tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import Axes, axis_names, checked_size
from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import INTEGERS, dtype_name
from netkiln.ir.sizes import Size, ceil_div, substitute, symbol
from netkiln.ops import elementwise as functions
from netkiln.ops.operands import check_fill, on_tensors
from netkiln.tensor.control import check
from netkiln.tensor.core import Tensor, drop_mask, fill_masked, lined_up, masked_by, numbered
from netkiln.tensor.factors import eliminated, missing, partition, union
from netkiln.tensor.named import common_dtype, joint_extents
from netkiln.tensor.rows import (
    RaggedRows,
    concatenated,
    gather,
    has_steps,
    iota,
    larger,
    map_along,
    smaller,
)
from netkiln.tensor.trace import require


def constant(value: Any, axes: Axes = "", dtype: Any = None) -> Tensor:
    """An array with named axes, fixed at tracing. Floats are float32 unless `dtype` says more."""
    array, names = numeric(value, "A constant"), axis_names(axes)
    if array.ndim != len(names) or not array.size:
        raise ShapeError(f"A constant of shape {array.shape} does not fit the axes {names}.")
    dtype = dtype or ("float32" if array.dtype.kind == "f" else None)
    return Tensor(
        p.Constant(clean(array, "A constant", dtype and dtype_name(dtype)).copy())(), names
    )


@on_tensors
def full_like(x: Tensor, value: float) -> Tensor:
    """A tensor of x's type and mask that holds one value everywhere."""
    check_fill(value, x)
    return Tensor(build.full(x.node.shape, value, x.dtype), x.axes, x.factors)


def arange(axis: str, size: Size) -> Tensor:
    """0, 1, ..., size - 1 along a new axis."""
    return Tensor(p.Iota(checked_size(axis, size), "int64")(), axis_names([axis]))


@on_tensors
def positions(x: Tensor, axis: str) -> Tensor:
    """The number of each valid step along an axis of x, from zero."""
    return numbered(x, axis)


@on_tensors
def slice(
    x: Tensor, axis: str, start: int | None = None, stop: int | None = None, step: int = 1
) -> Tensor:
    """Python's [start:stop:step] along an axis. An empty result is an error, unless x is masked."""
    length = x.node.shape[x.index(axis)]
    given = start, stop, step
    if not all(isinstance(number, Integral | None) for number in given) or not step:
        raise ShapeError(
            "The bounds and the step of a slice must be whole numbers, and the step other than 0, "
            f"but are {given}. For places that are tensors, use nk.ops.take."
        )
    step = int(step)
    start, stop = (bound if bound is None else int(bound) for bound in (start, stop))
    if has_steps(x, axis):
        return _slice_rows(RaggedRows(x, axis), start, stop, step)
    first, count = _cut_size(length, start, stop, step)
    require(count - 1, f"The slice [{start}:{stop}:{step}] of {axis}={{n}} is empty.", n=length)
    return map_along(
        x, axis, lambda y, _: Tensor(p.Slice(y.index(axis), first, step, count)(y.node), y.axes)
    )


def _cut(
    length: Any,
    start: int | None,
    stop: int | None,
    step: int,
    maximum: Callable[[Any, Any], Any],
    minimum: Callable[[Any, Any], Any],
) -> tuple[Any, Any]:
    """A slice's first place and its size, which is below one if it is empty.

    The length is a size or a tensor. A bound is clamped only on the side where the slice can
    stay non-empty, so that [1:] and [:-1] get the same formula.
    """
    lowest = 0 if step > 0 else -1
    low, high = (start, stop) if step > 0 else (stop, start)
    bottom = lowest if low is None else maximum(length + low, lowest) if low < 0 else low
    top = length + lowest
    top = top if high is None else length + high if high < 0 else minimum(high, top)
    return (bottom if step > 0 else top), ceil_div(top - bottom, abs(step))


def _cut_size(length: Size, start: int | None, stop: int | None, step: int) -> tuple[Size, Size]:
    """Worked out on a symbol, which is known to be at least one, so that [-1:] has the size 1."""
    first, count = _cut(symbol("length"), start, stop, step, larger, smaller)
    return substitute(first, {"length": length}), substitute(count, {"length": length})


def _slice_rows(rows: RaggedRows, start: int | None, stop: int | None, step: int) -> Tensor:
    first, count = _cut(rows.count, start, stop, step, functions.maximum, functions.minimum)
    if start is None and stop is None and abs(step) == 1:
        return rows.in_place(rows.read(first + step * rows.ranks))
    low, high = (start, stop) if step > 0 else (stop, start)
    if low is not None and high is not None and low < 0 <= high:
        room: Size = ceil_div(-low, abs(step))  # here a shorter row may keep more than a longer one
    else:
        _, room = _cut_size(rows.room, start, stop, step)
    return rows.new_length(rows.read(first + step * iota(rows.axis, larger(room, 1))), count, room)


@on_tensors
def flip(x: Tensor, axis: str) -> Tensor:
    """x reversed along an axis."""
    return slice(x, axis, step=-1)


@on_tensors
def pad(x: Tensor, axis: str, before: int, after: int, fill: float = 0) -> Tensor:
    """x with `fill` added at both ends of an axis."""
    if not all(isinstance(margin, Integral) and margin >= 0 for margin in (before, after)):
        raise ShapeError(
            f"Padding of {axis} cannot be negative or fractional, but is ({before}, {after})."
        )
    check_fill(fill, x)
    before, after = int(before), int(after)
    size = x.node.shape[x.index(axis)] + before + after
    if has_steps(x, axis):
        rows = RaggedRows(x, axis)
        room = rows.room + before + after
        values = rows.read(iota(axis, larger(room, 1)) - before, fill)
        return rows.new_length(values, rows.count + before + after, room)

    def padded(y: Tensor, fill: float) -> Tensor:
        return Tensor(p.Pad(y.index(axis), before, 1, size, fill)(y.node), y.axes)

    return map_along(x, axis, padded, fill)


def concat(parts: Sequence[Tensor], axis: str = "C") -> Tensor:
    """Join along an axis. The other axes must agree, in any order: nothing is broadcast."""
    if (
        not isinstance(parts, Sequence)
        or not parts
        or not all(isinstance(x, Tensor) for x in parts)
    ):
        raise ShapeError(f"concat needs a list of at least one tensor, but got {parts!r}.")
    parts = lined_up(parts, but=[axis])
    first, dtype = parts[0], common_dtype(*parts)
    first.index(axis)
    for x in parts:
        if axis not in x.axes or {**x.extents, axis: 1} != {**first.extents, axis: 1}:
            hidden = (
                f" {name} is {first.extents[name]} and {size}."
                for name, size in x.extents.items()
                if name != axis
                and not isinstance(size, int)
                and first.extents.get(name, size) != size
            )
            raise ShapeError(
                f"Cannot join {first} and {x} along {axis}: all other axes must be the same."
                + "".join(hidden)
            )
    return concatenated([x.astype(dtype).transpose(*first.axes) for x in parts], axis)


@on_tensors
def dot(a: Tensor, b: Tensor, over: Axes) -> Tensor:
    """`(a * b).sum(over)` as one product. Both have the axes `over`; other shared axes pair up."""
    summed, dtype = axis_names(over), common_dtype(a, b, 1)
    dtype = "int64" if dtype == "uint8" else dtype  # as `sum` counts bytes
    for axis in summed:
        a.index(axis), b.index(axis)
    a, b = lined_up([a, b])
    labels = list(joint_extents(a, b))
    axes = [axis for axis in labels if axis not in summed]
    op = p.Contract(*(tuple(map(labels.index, names)) for names in (a.axes, b.axes, axes)))
    left, right = (_zeroed(x.astype(dtype), y, summed).node for x, y in ((a, b), (b, a)))
    factors = eliminated(union([*a.factors, *b.factors]), summed)
    return masked_by(Tensor(op(left, right), axes), factors)


def _zeroed(x: Tensor, other: Tensor, summed: Sequence[str]) -> Tensor:
    """x with zeros where it is masked, and where it meets only masked positions of the other."""
    theirs = missing(partition(other.factors, summed)[0], x.factors)
    seen = (factor.any(set(factor.axes) - set(x.axes)) for factor in theirs)
    return fill_masked(x, 0, (*x.factors, *seen))


@on_tensors
def take(x: Tensor, indices: Tensor, axis: str) -> Tensor:
    """Look up `indices` along an axis of x, which their own axes replace.

    Axes that both have pair up. An index out of range is an error when the step runs. Along a
    masked axis, indices count each row's own steps.
    """
    what = f"An index into {axis}"
    x, indices = lined_up([x, indices], but=[axis])
    if not has_steps(x, axis):
        check_range(indices, x.node.shape[x.index(axis)], what)
        found = map_along(x, axis, lambda y, _: gather(y, drop_mask(indices), axis))
        return masked_by(drop_mask(found), [*found.factors, *indices.factors])
    rows = RaggedRows(x, axis)
    has_any = rows.factor.any([axis])
    _check_up_to(indices, masked_by(rows.count - 1, [has_any]), what)
    found = gather(drop_mask(x), rows.places(drop_mask(indices)), axis)
    return masked_by(found, [*eliminated(x.factors, [axis]), has_any, *indices.factors])


@on_tensors
def one_hot(indices: Tensor, size: int, axis: str = "C", dtype: Any = "float32") -> Tensor:
    """1 at each index along a new axis, else 0. An index out of range is an error."""
    axis_names([*indices.axes, axis])
    check_range(indices, size, "An index")
    return (indices == iota(axis, checked_size(axis, size))).astype(dtype)


def check_range(indices: Tensor, size: Size, what: str) -> None:
    """Insist on whole numbers from 0 to size - 1."""
    _check_up_to(indices, size - 1, what)


def _check_up_to(indices: Tensor, last: Size | Tensor, what: str) -> None:
    shown = last if isinstance(last, Tensor) else Tensor(p.SizeOf(last)(), ())
    holds = (indices >= 0) & (indices <= (last if isinstance(last, int) else shown))
    if indices.dtype not in (*INTEGERS, "bool"):
        holds = holds & (functions.floor(indices) == indices)
    text = what.replace("{", "{{").replace("}", "}}")
    message = f"{text} must be a whole number in 0..{{last}}, but is {{value}}."
    check(holds, message, value=indices, last=shown)
