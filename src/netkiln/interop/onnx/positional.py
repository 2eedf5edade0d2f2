"""Tensors as ONNX sees them, with axes by position, and its constants as plain values.

The axes of a tensor stand in ONNX's order, and an operator's inputs call them Dim0, Dim1, ...
Axes whose names start with `EACH` are hidden from ONNX, and every operator repeats over them.
"""

from __future__ import annotations

import base64
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.errors import FormatError, ShapeError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import dtype_name
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Atom, Formula, Size, maximum, product, symbols_of, total
from netkiln.tensor.core import Tensor, broadcast
from netkiln.tensor.rows import larger
from netkiln.tensor.trace import require

EACH = "Each_"


def dim_names(count: int) -> list[str]:
    return [f"Dim{index}" for index in range(count)]


def dims(x: Tensor) -> list[str]:
    return [axis for axis in x.axes if not axis.startswith(EACH)]


def shape_of(x: Tensor) -> list[Size]:
    return [x.extents[axis] for axis in dims(x)]


def hidden(*tensors: Tensor) -> dict[str, Size]:
    return {a: size for x in tensors for a, size in x.extents.items() if a.startswith(EACH)}


def position(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"There is no axis {axis} among {rank}.")
    return axis % rank


def dim(x: Tensor, axis: int) -> str:
    return dims(x)[position(axis, len(dims(x)))]


def named(x: Tensor, names: Iterable[str]) -> Tensor:
    names = list(names)
    if len(names) != len(dims(x)):
        raise ShapeError(f"Expected {len(names)} axes, but got the shape {shape_of(x)}.")
    return x.rename(**dict(zip(dims(x), names)))


def numbered(x: Tensor) -> Tensor:
    return named(x, dim_names(len(dims(x)))).transpose(*hidden(x), ...)


def scalar(size: Size, dtype: str = "int64") -> Tensor:
    return Tensor(p.SizeOf(size)(), ()).astype(dtype)


def from_array(array: Array) -> Tensor:
    """An array of objects holds sizes, some of them symbolic."""
    if not array.size:
        raise ShapeError(f"Empty tensors are not supported, but one has the shape {array.shape}.")
    if array.dtype != object:
        return ops.constant(array, dim_names(array.ndim), array.dtype)
    sizes = ops.concat([scalar(size).expand(Dim0=1) for size in array.flat], "Dim0")
    return reshaped(sizes, array.shape)


def constant_value(x: Tensor) -> float | None:
    """The number that x holds, if it is one constant number."""
    op = x.node.op
    return op.value.item() if isinstance(op, p.Constant) and np.size(op.value) == 1 else None


def require_equal(a: Size, b: Size, message: str) -> None:
    for slack in (a - b, b - a):
        require(slack, message, a=a, b=b)


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    require_equal(product(shape_of(x)), product(shape), "Cannot reshape {a} values into {b}.")
    outer = hidden(x)
    node = build.reshape(numbered(x).node, (*outer.values(), *shape))
    return Tensor(node, [*outer, *dim_names(len(shape))])


def part(x: Tensor, axis: str, start: Size, size: Size, step: int = 1) -> Tensor:
    """`size` places along an axis, which the caller knows to exist."""
    require(size - 1, "Empty tensors are not supported, but a slice has {size} values.", size=size)
    if (start, size, step) == (0, x.extents[axis], 1):
        return x
    return Tensor(p.Slice(x.index(axis), start, step, size)(x.node), x.axes)


def padded(x: Tensor, axis: str, before: Size, after: Size, fill: float = 0) -> Tensor:
    """A negative margin cuts."""
    length, start = x.extents[axis], larger(before, 0)
    room = length + start + larger(after, 0)
    if room != length:
        x = Tensor(p.Pad(x.index(axis), start, 1, room, fill)(x.node), x.axes)
    return part(x, axis, start - before, length + before + after)


def matched(x: Tensor, axis: str, size: Size) -> Tensor:
    """x with `size` along an axis. Two formulas that differ are compared before each call."""
    require_equal(x.extents[axis], size, "Two axes must agree, but have the sizes {a} and {b}.")
    return part(x, axis, 0, size)


def joint_size(sizes: Iterable[Size]) -> Size:
    """The size that these broadcast to, in its plainest form."""
    wide = [size for size in sizes if size != 1]
    return min(wide, key=lambda size: (not isinstance(size, int), len(str(size))), default=1)


def joint_shape(*shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    return [joint_size(s[at] for s in shapes if len(s) >= -at) for at in range(-rank, 0)]


def fitted(x: Tensor, extents: dict[str, Size]) -> Tensor:
    """x without the axes of size one that `extents` make longer, and agreeing on the others."""
    for axis in [axis for axis in dims(x) if axis in extents]:
        if x.extents[axis] != extents[axis]:
            x = x.squeeze(axis) if x.extents[axis] == 1 else matched(x, axis, extents[axis])
    return x


def expanded(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """x broadcast to a shape, as NumPy does."""
    extents = dict(zip(dim_names(len(shape)), shape))
    x = fitted(named(x, list(extents)[len(shape) - len(dims(x)) :]), extents)
    return broadcast(x, hidden(x) | extents)


def broadcast_together(*tensors: Tensor) -> list[Tensor]:
    shape = joint_shape(*map(shape_of, tensors))
    return [expanded(x, shape) for x in tensors]


SIZES = "sizes"
MOST_SPELLED_OUT = 16


def encode(array: Array) -> tuple[str, tuple[int, ...], Any]:
    """A constant as the dtype, shape and plain values that a layer holds and is saved with.

    An array of objects holds sizes. A symbolic one is written as a sum of (factor, atoms...), where
    an atom is the name of a variable axis, or ("quotient" or "maximum", size, size).
    """
    if array.dtype == object:
        return SIZES, array.shape, tuple(map(_written, array.flat))
    if array.size <= MOST_SPELLED_OUT:
        return array.dtype.name, array.shape, tuple(array.ravel().tolist())
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return array.dtype.name, array.shape, base64.b64encode(data).decode()


def decode(dtype: str, shape: tuple[int, ...], values: Any, sizes: Mapping[str, Size]) -> Array:
    try:
        if dtype == SIZES:
            return settled(np.array([_read(x, sizes) for x in values], object).reshape(shape))
        if isinstance(values, str):
            values = np.frombuffer(base64.b64decode(values), np.dtype(dtype).newbyteorder("<"))
        return np.asarray(values, dtype_name(dtype)).reshape(shape)
    except (TypeError, ValueError, LookupError, ArithmeticError):
        raise FormatError(
            f"{reprlib.repr(values)} is no constant of {dtype}{list(shape)}."
        ) from None


def settled(array: Any) -> Array:
    """An array of objects only if it holds a symbolic size."""
    found = np.asarray(array)
    if found.dtype != object:
        return found
    if symbols_in(found):
        sizes = [x if isinstance(x, Formula) else int(x) for x in found.flat]
        return np.array(sizes, object).reshape(found.shape)
    return found.astype("int64")


def symbols_in(array: Array) -> frozenset[str]:
    return symbols_of(*array.flat) if array.dtype == object else frozenset()


def _written(size: Size) -> Any:
    if not isinstance(size, Formula):
        return int(size)
    return tuple((factor, *map(_atom, atoms)) for atoms, factor in size.terms.items())


def _atom(atom: Atom) -> Any:
    return str(atom) if atom.kind == "symbol" else (atom.kind, *map(_written, atom.operands))


def _read(written: Any, sizes: Mapping[str, Size]) -> Size:
    def value(atom: Any) -> Size:
        if isinstance(atom, str):
            return sizes[atom]
        a, b = (_read(operand, sizes) for operand in atom[1:])
        return a // b if atom[0] == "quotient" else maximum(a, b)

    if isinstance(written, int):
        return written
    return total(factor * product(map(value, atoms)) for factor, *atoms in written)
