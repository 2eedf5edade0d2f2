"""Operators that rearrange, join, repeat, cut, pad or make tensors. Sizes may be symbolic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from netkiln import ops
from netkiln.errors import FormatError, ShapeError
from netkiln.interop.onnx.operators.table import NodeInfo, one_of, operator, together
from netkiln.interop.onnx.positional import (
    constant_value,
    dim,
    dim_names,
    dims,
    expanded,
    hidden,
    joint_shape,
    joint_size,
    matched,
    named,
    padded,
    part,
    position,
    require_equal,
    reshaped,
    scalar,
    shape_of,
)
from netkiln.ir.sizes import Formula, Size, ceil_div, product, total
from netkiln.tensor.core import Tensor, broadcast
from netkiln.tensor.rows import gather as clamped_gather
from netkiln.tensor.rows import larger, smaller
from netkiln.tensor.trace import require


def _not_empty(shape: Sequence[Size]) -> Sequence[Size]:
    for size in shape:
        require(size - 1, "Empty tensors are not supported, but a size is {size}.", size=size)
    return shape


@operator("Reshape", static="shape")
def reshape(x: Tensor, shape: Sequence[Size], *, allowzero: int = 0) -> Tensor:
    old = shape_of(x)
    new = [
        old[position(index, len(old))] if size == 0 and not allowzero else size
        for index, size in enumerate(shape)
    ]
    if new.count(-1) == 1:
        known = _not_empty([size for size in new if size != -1])
        new[new.index(-1)] = product(old) // product(known)
    return reshaped(x, _not_empty(new))


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshaped(x, [product(shape_of(x)[:axis]), product(shape_of(x)[axis:])])


@operator("Squeeze", static="axes")
def squeeze(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    names = [dim(x, axis) for axis in axes] if axes else [a for a in dims(x) if x.extents[a] == 1]
    return reshaped(x, [x.extents[axis] for axis in dims(x) if axis not in names])


@operator("Unsqueeze", static="axes")
def unsqueeze(x: Tensor, axes: Sequence[int] | int) -> Tensor:
    shape, new = shape_of(x), [axes] if isinstance(axes, int) else axes
    for axis in sorted(position(axis, len(dims(x)) + len(new)) for axis in new):
        shape.insert(axis, 1)
    return reshaped(x, shape)


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(*hidden(x), *([dim(x, axis) for axis in perm] if perm else dims(x)[::-1]))


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    along, joined = dim(parts[0], axis), [named(x, dims(parts[0])) for x in parts]
    for other in dims(parts[0]):
        if other != along:
            size = joint_size(x.extents.get(other, 1) for x in parts)
            joined = [matched(x, other, size) for x in joined]
    return ops.concat([broadcast(x, hidden(*parts) | x.extents) for x in joined], along)


@operator("Split", static="split")
def split(
    x: Tensor,
    split: Sequence[Size] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: NodeInfo,
) -> list[Tensor]:
    one_of("num_outputs", num_outputs, None, node.outputs)
    along, count = dim(x, axis), node.outputs
    length = x.extents[along]
    if not split:
        most = ceil_div(length, count)
        split = [*[most] * (count - 1), length - most * (count - 1)]
    require_equal(length, total(split), "Cannot split {a} values into parts that have {b}.")
    starts = itertools.accumulate([0, *split])
    return [part(x, along, start, size) for start, size in zip(starts, split)]


@operator("Expand", static="shape")
def expand(x: Tensor, shape: Sequence[Size]) -> Tensor:
    tails = zip(reversed(shape_of(x)), reversed(shape))
    if any(a != b and 1 not in (a, b) and isinstance(a - b, int) for a, b in tails):
        raise ShapeError(f"Cannot expand the shape {shape_of(x)} to {shape}.")
    return expanded(x, joint_shape(shape_of(x), _not_empty(shape)))


@operator("Tile", static="repeats")
def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    for axis, count in together("axes and repeats", dims(x), repeats):
        x = x.expand(Copy=count).merge(**{axis: ["Copy", axis]})
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    block: dict[str, int | None] = {"Row": blocksize, "Column": blocksize}
    order = _block_order(mode)
    x = x.split("Dim1", **{axis: block.get(axis) for axis in order})
    x = x.transpose(..., "Dim0", "Dim1", "Dim2", "Row", "Dim3", "Column")
    return x.merge(Dim2="Dim2 Row", Dim3="Dim3 Column")


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = x.split("Dim2", Dim2=None, Row=blocksize).split("Dim3", Dim3=None, Column=blocksize)
    return x.merge(Dim1=_block_order(mode))


def _block_order(mode: str) -> list[str]:
    one_of("mode", mode, "DCR", "CRD")
    return ["Row", "Column", "Dim1"] if mode == "DCR" else ["Dim1", "Row", "Column"]


@operator("ConstantOfShape", static="shape")
def constant_of_shape(shape: Sequence[Size], *, value: tuple[str, Any] = ("float32", 0)) -> Tensor:
    dtype, number = value
    return ops.constant(number, "", dtype).expand(**dict(zip(dim_names(len(shape)), shape)))


@operator("Range", static="start limit delta")
def range_(start: Any, limit: Any, delta: float, *, dtype: str = "int64") -> Tensor:
    """`dtype` is that of the inputs, which their Python values no longer tell."""
    if not delta:
        raise ShapeError("It has a step of 0.")
    if isinstance(delta, float):
        steps = ops.arange("Dim0", math.ceil((limit - start) / delta)).astype("float64")
        return (steps * delta + float(start)).astype(dtype)
    count = ceil_div(limit - start, delta) if delta > 0 else ceil_div(start - limit, -delta)
    steps = ops.arange("Dim0", *_not_empty([count])).astype(dtype)
    return steps * scalar(delta, dtype) + scalar(start, dtype)


ENDLESS = 10**9
"""Exporters write a huge number for "to the end"."""


def _bound(index: Size, length: Size, lowest: int, highest: Size) -> Size:
    """Where a slice starts or ends."""
    if isinstance(index, int):
        if abs(index) >= ENDLESS:
            return highest if index > 0 else lowest
        return larger(index + length, lowest) if index < 0 else smaller(index, highest)
    # A computed bound is required to fit rather than clamped, so that table[:T] has the size T.
    place = index + length if larger(index, 0) == 0 else index
    for slack in (place - lowest, highest - place):
        require(slack, "A slice reaches to {at}, but its axis has {n} places.", at=index, n=length)
    return place


@operator("Slice", static="starts ends axes steps")
def slice_(
    x: Tensor,
    starts: Sequence[Size],
    ends: Sequence[Size],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    columns = starts, ends, axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in together("starts, ends, axes and steps", *columns):
        if not step:
            raise ShapeError("It has a step of 0.")
        length = x.extents[dim(x, axis)]
        top = length if step > 0 else length - 1
        first, last = _bound(start, length, 0, top), _bound(end, length, -(step < 0), top)
        count = ceil_div(last - first if step > 0 else first - last, abs(step))
        x = part(x, dim(x, axis), first, count, step)
    return x


def _take(x: Tensor, indices: Tensor, axis: str) -> Tensor:
    """Negative indices count from the end."""
    length, known = x.extents[axis], constant_value(indices)
    if known is not None and not indices.axes:
        place = int(known) + (length if known < 0 else 0)
        for slack in (place, length - 1 - place):
            require(slack, f"There is no index {int(known)} among {{n}} places.", n=length)
        return part(x, axis, place, 1).squeeze(axis)
    size = scalar(length)
    message = "An index must be in -{size}..{size} - 1, but is {value}."
    ops.check((indices >= -size) & (indices < size), message, value=indices, size=size)
    return clamped_gather(x, ops.where(indices < 0, indices + size, indices), axis)


@operator("Gather", weights={0: "table"})
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _take(x, named(indices, (f"Index{name}" for name in dims(indices))), dim(x, axis))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    along = dim(x, axis)
    for other in dims(x):
        if other != along:
            size, length = indices.extents[other], x.extents[other]
            require(length - size, "There are {a} indices for {b} rows.", a=size, b=length)
            x = part(x, other, 0, size)
    return _take(x.rename(**{along: "Source"}), indices, "Source").transpose(..., *dims(indices))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    shared = dims(x)[:batch_dims]
    own = [f"Index{name}" for name in dims(indices)[batch_dims:-1]]
    indices = named(indices, [*shared, *own, "Coordinate"])
    for axis in shared:
        indices = matched(indices, axis, x.extents[axis])
    end = batch_dims + indices.size("Coordinate")
    indexed, rest = dims(x)[batch_dims:end], dims(x)[end:]
    for number, axis in enumerate(indexed):
        x = _take(x, part(indices, "Coordinate", number, 1).squeeze("Coordinate"), axis)
    return x.transpose(..., *shared, *own, *rest)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch, time = dim(x, batch_axis), dim(x, time_axis)
    lengths, steps = (
        matched(named(lengths, [batch]), batch, x.extents[batch]),
        ops.positions(x, time),
    )
    sources = ops.where(steps < lengths, lengths - 1 - steps, steps)
    return _take(x, sources, time).transpose(..., *dims(x))


@operator("OneHot", static="depth")
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    size = depth[0] if isinstance(depth, list) else depth
    size = int(size) if isinstance(size, float) else size
    order, whole = dims(indices), indices.astype("int64")
    order.insert(position(axis, len(order) + 1), "Class")
    hit = ops.where(whole < 0, whole + scalar(size), whole) == ops.arange("Class", size)
    off, on = (part(values, "Dim0", index, 1).squeeze("Dim0") for index in (0, 1))
    return ops.where(hit, on, off).transpose(..., *order)


@operator("Trilu", static="k")
def trilu(x: Tensor, k: Size | None = None, *, upper: int = 1) -> Tensor:
    offset = ops.positions(x, dim(x, -1)) - ops.positions(x, dim(x, -2)) - scalar(k or 0)
    return ops.where(offset >= 0 if upper else offset <= 0, x, False).transpose(*x.axes)


@operator("Pad", static="pads value axes")
def pad(
    x: Tensor,
    pads: Sequence[Size],
    value: Any = None,
    axes: Sequence[int] | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    one_of("mode", mode, "constant", "edge", "reflect", "wrap")
    names = [dim(x, axis) for axis in axes] if axes else dim_names(len(shape_of(x)))
    fill = (value[0] if value and isinstance(value, list) else value) or 0
    if isinstance(fill, Formula):
        raise FormatError("Its input 'constant_value' follows from a size, but must be a constant.")
    for axis, before, after in together(
        "axes and pads", names, pads[: len(names)], pads[len(names) :]
    ):
        if mode == "constant":
            x = padded(x, axis, before, after, fill)
        elif (before, after) != (0, 0):
            x = padded(x, axis, smaller(before, 0), smaller(after, 0))
            x = _continued(x, axis, larger(before, 0), larger(after, 0), mode)
    return x


def _continued(x: Tensor, axis: str, before: Size, after: Size, mode: str) -> Tensor:
    length = scalar(x.extents[axis])
    places = ops.arange(axis, x.extents[axis] + before + after) - scalar(before)
    if mode == "wrap":
        places = places % length
    elif mode == "reflect":
        places = length - 1 - abs(places % ops.maximum(2 * length - 2, 1) - (length - 1))
    return clamped_gather(x, places, axis)
