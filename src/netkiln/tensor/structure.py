"""Making, cutting, joining, indexing and contracting tensors."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import INTEGERS
from netkiln.ir.sizes import Size, ceil_div, maximum, minimum
from netkiln.tensor.arrays import clean, numeric
from netkiln.tensor.control import check
from netkiln.tensor.core import Tensor, common_dtype, joint_extents, spread
from netkiln.tensor.trace import require
from netkiln.tensor.types import Axes, axis_names, checked_size, dtype_name


def constant(value: Any, axes: Axes = "", dtype: Any = None) -> Tensor:
    """An array with named axes, fixed at tracing. Floats are float32 unless `dtype` says more."""
    array, names = numeric(value, "A constant"), axis_names(axes)
    if array.ndim != len(names) or not array.size:
        raise ShapeError(f"A constant of shape {array.shape} does not fit the axes {names}.")
    dtype = dtype or ("float32" if array.dtype.kind == "f" else None)
    return Tensor(
        p.Constant(clean(array, "A constant", dtype and dtype_name(dtype)).copy())(), names
    )


def full_like(x: Tensor, value: float) -> Tensor:
    """A tensor of x's type that holds one value everywhere."""
    return Tensor(build.full(x.node.shape, value, x.dtype), x.axes)


def arange(axis: str, size: Size) -> Tensor:
    """0, 1, ..., size - 1 along a new axis."""
    return Tensor(p.Iota(checked_size(axis, size))(), axis_names([axis]))


def positions(x: Tensor, axis: str) -> Tensor:
    """The number of each valid step along an axis of x, from zero."""
    return arange(axis, x.node.shape[x.index(axis)])


def slice(
    x: Tensor, axis: str, start: int | None = None, stop: int | None = None, step: int = 1
) -> Tensor:
    """Python's [start:stop:step] along an axis. An empty result is an error."""
    index = x.index(axis)
    length = x.node.shape[index]
    if not isinstance(step, int) or step == 0:
        raise ShapeError(f"The step of a slice must be a whole number other than 0, not {step!r}.")
    lowest = 0 if step > 0 else -1

    def place(given: int | None, default: Size) -> Size:
        if given is None:
            return default
        return maximum(length + given, lowest) if given < 0 else minimum(given, length + lowest)

    ends: list[Size] = [lowest, length + lowest]
    first, end = builtins.map(place, (start, stop), ends if step > 0 else ends[::-1])
    count = ceil_div(end - first if step > 0 else first - end, abs(step))
    require(count - 1, f"The slice [{start}:{stop}:{step}] of {axis}={{n}} is empty.", n=length)
    return Tensor(p.Slice(index, first, step, count)(x.node), x.axes)


def flip(x: Tensor, axis: str) -> Tensor:
    """x reversed along an axis."""
    return slice(x, axis, step=-1)


def pad(x: Tensor, axis: str, before: int, after: int, fill: float = 0) -> Tensor:
    """x with `fill` added at both ends of an axis."""
    if before < 0 or after < 0:
        raise ShapeError(f"Padding of {axis} cannot be negative, but is ({before}, {after}).")
    index = x.index(axis)
    size = x.node.shape[index] + before + after
    return Tensor(p.Pad(index, before, 1, size, fill)(x.node), x.axes)


def concat(parts: Sequence[Tensor], axis: str = "C") -> Tensor:
    """Join along an axis. The other axes must agree, in any order: nothing is broadcast."""
    if not parts:
        raise ShapeError("concat needs at least one tensor.")
    first, dtype = parts[0], common_dtype(*parts)
    index = first.index(axis)
    for x in parts:
        if axis not in x.axes or {**x.extents, axis: 1} != {**first.extents, axis: 1}:
            raise ShapeError(
                f"Cannot join {first} and {x} along {axis}: all other axes must be the same."
            )
    nodes = (x.astype(dtype).transpose(*first.axes).node for x in parts)
    return Tensor(p.Concat(index)(*nodes), first.axes)


def dot(a: Tensor, b: Tensor, over: Axes) -> Tensor:
    """`(a * b).sum(over)` as one product. Both have the axes `over`; other shared axes pair up."""
    summed, dtype = axis_names(over), common_dtype(a, b, 1)
    for axis in summed:
        a.index(axis), b.index(axis)
    labels = list(joint_extents(a, b))
    axes = [axis for axis in labels if axis not in summed]
    op = p.Contract(*(tuple(map(labels.index, names)) for names in (a.axes, b.axes, axes)))
    return Tensor(op(a.astype(dtype).node, b.astype(dtype).node), axes)


def take(x: Tensor, indices: Tensor, axis: str) -> Tensor:
    """Look up `indices` along an axis of x, which their own axes replace.

    Axes that both have pair up. An index out of range is an error when the step runs.
    """
    check_range(indices, x.node.shape[x.index(axis)], f"An index into {axis}")
    return take_clamped(x, indices, axis)


def take_clamped(x: Tensor, indices: Tensor, axis: str) -> Tensor:
    """`take`, for indices that are known to be in range."""
    index = x.index(axis)
    shared = [name for name in x.axes if name in indices.axes and name != axis]
    own = [name for name in indices.axes if name not in shared]
    rest = [name for name in x.axes if name not in shared and name != axis]
    joint_extents(Tensor(p.Slice(index, 0, 1, 1)(x.node), x.axes).squeeze(axis), indices)
    whole = indices if indices.dtype in INTEGERS else indices.astype("int64")
    operands = x.transpose(*shared, axis, *rest).node, whole.transpose(*shared, *own).node
    found = Tensor(p.Gather(len(shared))(*operands), [*shared, *own, *rest])
    return found.transpose(*x.axes[:index], *own, *x.axes[index + 1 :])


def one_hot(indices: Tensor, size: int, axis: str = "C", dtype: Any = "float32") -> Tensor:
    """1 at each index along a new axis, else 0. An index out of range is an error."""
    axis_names([*indices.axes, axis])
    check_range(indices, size, "An index")
    return (indices == arange(axis, size)).astype(dtype)


def check_range(indices: Tensor, size: Size, what: str) -> None:
    """Insist on whole numbers from 0 to size - 1."""
    last = Tensor(p.SizeOf(size - 1)(), ())
    holds = (indices >= 0) & (indices <= (size - 1 if isinstance(size, int) else last))
    if indices.dtype not in (*INTEGERS, "bool"):
        holds = holds & (indices // 1 == indices)
    text = what.replace("{", "{{").replace("}", "}}")
    message = f"{text} must be a whole number in 0..{{last}}, but is {{value}}."
    check(holds, message, value=indices, last=spread(last, indices.extents))
