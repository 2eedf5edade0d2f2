"""Operators that rearrange, join, repeat or make tensors. Shapes may hold symbolic sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from netkiln import ops
from netkiln.errors import ShapeError
from netkiln.interop.onnx.operators.table import Context, one_of, operator, together
from netkiln.interop.onnx.positional import (
    dim,
    dim_names,
    dims,
    expanded,
    hidden,
    joint_shape,
    joint_size,
    matched,
    named,
    part,
    position,
    require_equal,
    reshaped,
    scalar,
    shape_of,
)
from netkiln.ir.sizes import Size, ceil_div, product, total
from netkiln.tensor.core import Tensor, broadcast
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
    node: Context,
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
    if any(a != b and 1 not in (a, b) and isinstance(a - b, int) for a, b in _tails(x, shape)):
        raise ShapeError(f"Cannot expand the shape {shape_of(x)} to {shape}.")
    return expanded(x, joint_shape(shape_of(x), _not_empty(shape)))


def _tails(x: Tensor, shape: Sequence[Size]) -> list[tuple[Size, Size]]:
    return list(zip(reversed(shape_of(x)), reversed(shape)))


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
