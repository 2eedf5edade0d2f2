"""Making, cutting, joining, resizing, indexing and contracting tensors."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import BATCH, Axes, axis_names, checked_size
from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import DTYPE_TABLE, FLOATS, INTEGERS, dtype_name, itemsize
from netkiln.ir.quantization import contract
from netkiln.ir.sizes import Size, ceil_div, evaluate, substitute, symbol, symbols_of
from netkiln.ops import elementwise as functions
from netkiln.ops.operands import check_fill, on_tensors
from netkiln.tensor.control import check
from netkiln.tensor.core import Tensor, drop_mask, fill_masked, lined_up, masked_by, numbered
from netkiln.tensor.factors import eliminated, missing, new_factor, partition, union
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
    """An array as a tensor, fixed when the step is traced.

    Args:
        value, axes, dtype: The array, its axes' names, and its dtype. None makes floats float32.
    """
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
    """A part of x along an axis. An empty result is an error, unless x is masked.

    Args:
        start, stop, step: As in Python's [start:stop:step].
    """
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


def _cut(length: Any, start: int | None, stop: int | None, step: int) -> tuple[Any, Any]:
    """A slice's first place and its size, which is below one if it is empty.

    The length is a size or a tensor. A bound is clamped only on the side where the slice can
    stay non-empty, so that [1:] and [:-1] get the same formula.
    """
    maximum: Any = functions.maximum if isinstance(length, Tensor) else larger
    minimum: Any = functions.minimum if isinstance(length, Tensor) else smaller
    lowest = 0 if step > 0 else -1
    low, high = (start, stop) if step > 0 else (stop, start)
    bottom = lowest if low is None else maximum(length + low, lowest) if low < 0 else low
    top = length + lowest
    top = top if high is None else length + high if high < 0 else minimum(high, top)
    return (bottom if step > 0 else top), ceil_div(top - bottom, abs(step))


def _cut_size(length: Size, start: int | None, stop: int | None, step: int) -> tuple[Size, Size]:
    """Worked out on a symbol, which is known to be at least one, so that [-1:] has the size 1."""
    first, count = _cut(symbol("length"), start, stop, step)
    return substitute(first, {"length": length}), substitute(count, {"length": length})


def _slice_rows(rows: RaggedRows, start: int | None, stop: int | None, step: int) -> Tensor:
    first, count = _cut(rows.count, start, stop, step)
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
    """x, lengthened at both ends of an axis.

    Args:
        before, after, fill: The number of new places at each end, and their value.
    """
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
    """Join `parts` along an axis. The other axes must agree, in any order: nothing is broadcast."""
    _check_parts("concat", parts)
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


def stack(parts: Sequence[Tensor], axis: str) -> Tensor:
    """Join `parts`, which have the same axes and sizes, along a new axis, which comes last.

    >>> nk.compile(x="N")(lambda x: nk.ops.stack([x, 10 * x], "C"))(np.array([1, 2])).tolist()
    [[1, 10], [2, 20]]
    """
    _check_parts("stack", parts)
    axis_names([axis])
    if any(axis in x.axes for x in parts):
        raise ShapeError(f"stack makes a new axis, but {parts} have {axis}. Use concat for that.")
    return concat([x.expand(**{axis: 1}) for x in parts], axis)


def _check_parts(function: str, parts: Sequence[Tensor]) -> None:
    if (
        not isinstance(parts, Sequence)
        or not parts
        or not all(isinstance(x, Tensor) for x in parts)
    ):
        raise ShapeError(f"{function} needs a list of at least one tensor, but got {parts!r}.")


@on_tensors
def dot(a: Tensor, b: Tensor, over: Axes) -> Tensor:
    """`(a * b).sum(over)` as one product.

    Args:
        over: Axes that both have, such as "C". Other shared axes pair up.
    """
    summed, dtype = axis_names(over), common_dtype(a, b, 1)
    dtype = (
        DTYPE_TABLE[dtype].accumulator if itemsize(dtype) == 1 else dtype
    )  # as `sum` counts bytes
    for axis in summed:
        a.index(axis), b.index(axis)
    if a is b and summed and a.dtype in FLOATS:  # the form in which engines know distances
        return (a * a).sum(*summed)
    a, b = lined_up([a, b])
    labels = list(joint_extents(a, b))
    axes = [axis for axis in labels if axis not in summed]
    op = p.Contract(*(tuple(map(labels.index, names)) for names in (a.axes, b.axes, axes)))
    left, right = (_zeroed(x.astype(dtype), y, summed).node for x, y in ((a, b), (b, a)))
    factors = eliminated(union([*a.factors, *b.factors]), summed)
    return masked_by(Tensor(contract(op, left, right), axes), factors)


def _zeroed(x: Tensor, other: Tensor, summed: Sequence[str]) -> Tensor:
    """x with zeros where it is masked, and where it meets only masked positions of the other."""
    theirs = missing(partition(other.factors, summed)[0], x.factors)
    seen = (factor.any(set(factor.axes) - set(x.axes)) for factor in theirs)
    return fill_masked(x, 0, (*x.factors, *seen))


@on_tensors
def take(x: Tensor, indices: Tensor, axis: str) -> Tensor:
    """Look up positions along an axis of x. One out of range is an error when the step runs.

    Args:
        indices: Their axes replace `axis`, or pair up. They count a masked row's own steps.
    """
    what = f"An index into {axis}"
    x, indices = lined_up([x, indices], but=[axis])
    if not has_steps(x, axis):
        check_range(indices, x.node.shape[x.index(axis)], what)
        found = map_along(x, axis, lambda y, _: gather(y, drop_mask(indices), axis))
        return masked_by(drop_mask(found), [*found.factors, *indices.factors])
    rows = RaggedRows(x, axis)
    has_any = rows.factor.any([axis])
    check_range(indices, masked_by(rows.count, [has_any]), what)
    found = gather(drop_mask(x), rows.places(drop_mask(indices)), axis)
    return masked_by(found, [*eliminated(x.factors, [axis]), has_any, *indices.factors])


@on_tensors
def one_hot(indices: Tensor, size: int, axis: str = "C", dtype: Any = "float32") -> Tensor:
    """1 at each of the `indices` along a new axis, else 0. An index out of range is an error.

    Args:
        size, axis, dtype: The size and the name of the new axis, and the result's dtype.
    """
    axis_names([*indices.axes, axis])
    check_range(indices, size, "An index")
    return (indices == iota(axis, checked_size(axis, size))).astype(dtype)


def check_range(indices: Tensor, size: Size | Tensor, what: str) -> None:
    """Insist on whole numbers from 0 to size - 1."""
    last = size - 1
    shown = last if isinstance(last, Tensor) else Tensor(p.SizeOf(last)(), ())
    holds = (indices >= 0) & (indices <= (last if isinstance(last, int) else shown))
    if indices.dtype not in (*INTEGERS, "bool"):
        holds = holds & (functions.floor(indices) == indices)
    text = what.replace("{", "{{").replace("}", "}}")
    message = f"{text} must be a whole number in 0..{{last}}, but is {{value}}."
    check(holds, message, value=indices, last=shown)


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
