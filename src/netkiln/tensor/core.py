"""`Tensor`: a traced value whose axes have names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias

import numpy as np

from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import FLOATS, Node
from netkiln.ir.sizes import Formula, Size, product, symbol
from netkiln.tensor.trace import require
from netkiln.tensor.types import (
    Axes,
    TensorType,
    axis_names,
    checked_size,
    describe,
    dtype_name,
    promote,
)

Operand: TypeAlias = "Tensor | float"


def _operator(function: str, *, swap: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def apply(self: Tensor, other: Operand) -> Tensor:
        left, right = aligned(self, other)
        return elementwise(function, *((right, left) if swap else (left, right)))

    return apply


class Tensor:
    """A value inside a layer or a compiled step. Operators broadcast by axis name.

    The result of an operator has the left operand's axes, then the right one's new axes.
    """

    node: Node
    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to us

    def __init__(self, node: Node, axes: Sequence[str]) -> None:
        assert node.rank == len(axes), (node, axes)
        self.node, self.axes = node, tuple(axes)

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def extents(self) -> dict[str, Size]:
        """Each axis with its allocated size, which may be symbolic."""
        return dict(zip(self.axes, self.node.shape))

    @property
    def type(self) -> TensorType:
        shape = tuple(size if isinstance(size, int) else None for size in self.extents.values())
        return TensorType(self.axes, shape, self.dtype)

    def __repr__(self) -> str:
        return describe(self.extents, self.dtype)

    def index(self, axis: str) -> int:
        """The position of an axis."""
        if axis not in self.axes:
            axis_names([axis])
            raise ShapeError(f"Expected an axis {axis}, but got {self}.")
        return self.axes.index(axis)

    def size(self, axis: str) -> int:
        """The size of an axis that does not vary."""
        size = self.node.shape[self.index(axis)]
        if not isinstance(size, int):
            raise ShapeError(
                f"The axis {axis} of {self} has no fixed size. Give it one, or use "
                f'x.count("{axis}"), which is a tensor.'
            )
        return size

    def count(self, *axes: str) -> Tensor:
        """The number of valid positions along the axes (all by default), as a tensor."""
        size = product(self.node.shape[index] for index in self._indices(axes))
        return Tensor(build.cast(p.SizeOf(size)(), "int32"), ())

    def astype(self, dtype: Any) -> Tensor:
        """Convert. Floats become integers by truncation."""
        return Tensor(build.cast(self.node, dtype_name(dtype)), self.axes)

    # Reductions take axis names, and reduce all axes when given none.

    def sum(self, *axes: str) -> Tensor:
        """The sum over the axes. Bools and bytes are counted in int32."""
        narrow = self.dtype in ("bool", "uint8")
        return (self.astype("int32") if narrow else self)._reduce("add", axes)

    def mean(self, *axes: str) -> Tensor:
        """The mean over the axes."""
        return floating(self).sum(*axes) / self.count(*axes)

    def max(self, *axes: str) -> Tensor:
        """The largest value over the axes. The first of several gets the gradient."""
        return self._reduce("maximum", axes)

    def min(self, *axes: str) -> Tensor:
        """The smallest value over the axes. The first of several gets the gradient."""
        return self._reduce("minimum", axes)

    def any(self, *axes: str) -> Tensor:
        """Whether a value over the axes is true."""
        return self.astype("bool").max(*axes)

    def all(self, *axes: str) -> Tensor:
        """Whether every value over the axes is true."""
        return self.astype("bool").min(*axes)

    def argmax(self, axis: str) -> Tensor:
        """The position of the first largest value."""
        best = self.max(axis)
        return Tensor(build.first_match(self.node, best.node, [self.index(axis)]), best.axes)

    def _indices(self, axes: Sequence[str]) -> list[int]:
        names = axis_names(" ".join(map(str, axes))) if axes else self.axes
        return [self.index(name) for name in names]

    def _reduce(self, function: str, axes: Sequence[str]) -> Tensor:
        indices = self._indices(axes)
        kept = [axis for index, axis in enumerate(self.axes) if index not in indices]
        return Tensor(build.reduce(function, self.node, indices), kept)

    # Changes of axes.

    def rename(self, **names: str) -> Tensor:
        """`x.rename(K="C")` calls the axis K by the name C."""
        for old in names:
            self.index(old)
        return Tensor(self.node, axis_names(names.get(axis, axis) for axis in self.axes))

    def transpose(self, *axes: str | EllipsisType) -> Tensor:
        """Put the axes in this order. `...` stands for those that are not named."""
        named = axis_names(" ".join(axis for axis in axes if axis is not ...))
        rest = " ".join(axis for axis in self.axes if axis not in named)
        order = axis_names(" ".join(rest if axis is ... else axis for axis in axes))
        indices = [self.index(axis) for axis in order]
        if len(order) != len(self.axes):
            raise ShapeError(f"transpose({', '.join(order)}) must name every axis of {self}.")
        return Tensor(build.transpose(self.node, indices), order)

    def split(self, axis: str, /, **parts: Size | None) -> Tensor:
        """`x.split("C", Head=4, C=None)` replaces one axis by several. One size may be None."""
        index, whole = self.index(axis), self.node.shape[self.index(axis)]
        known = product(checked_size(name, s) for name, s in parts.items() if s is not None)
        unknown = list(parts.values()).count(None)
        if unknown > 1:
            raise ShapeError(f"Only one size may be None when splitting {axis} of {self}.")
        shape = tuple(whole // known if s is None else checked_size(n, s) for n, s in parts.items())
        wanted = ", ".join(f"{name}={size}" for name, size in parts.items())
        for slack in (product(shape) - whole, whole - product(shape)):
            require(slack, f"Cannot split {axis}={{whole}} of {self} into ({wanted}).", whole=whole)
        axes = axis_names([*self.axes[:index], *parts, *self.axes[index + 1 :]])
        shape = (*self.node.shape[:index], *shape, *self.node.shape[index + 1 :])
        return Tensor(build.reshape(self.node, shape), axes)

    def merge(self, **groups: Axes) -> Tensor:
        """`x.merge(C="H W C")` joins axes, the last running fastest, where the first one stood."""
        x = self
        for name, group in groups.items():
            parts = axis_names(group)
            start = min(map(x.index, parts), default=len(x.axes))
            before, after = x.axes[:start], [a for a in x.axes[start:] if a not in parts]
            x = x.transpose(*before, *parts, *after)
            shape, end = x.node.shape, start + len(parts)
            merged = (*shape[:start], product(shape[start:end]), *shape[end:])
            x = Tensor(build.reshape(x.node, merged), axis_names([*before, name, *after]))
        return x

    def squeeze(self, *axes: str) -> Tensor:
        """Drop axes of size one."""
        dropped = [self.axes[index] for index in self._indices(axes)]
        dropped = dropped if axes else [axis for axis in dropped if self.extents[axis] == 1]
        for axis in dropped:
            if self.extents[axis] != 1:
                raise ShapeError(f"Cannot squeeze {axis} of {self}: its size is not 1.")
        kept = {axis: size for axis, size in self.extents.items() if axis not in dropped}
        return Tensor(build.reshape(self.node, tuple(kept.values())), tuple(kept))

    def expand(self, **sizes: Size) -> Tensor:
        """Repeat along new axes, which come last."""
        axes = axis_names([*self.axes, *sizes])
        shape = (*self.node.shape, *(checked_size(axis, size) for axis, size in sizes.items()))
        return spread(self, dict(zip(axes, shape)))

    # Operators.

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __rpow__ = _operator("power", swap=True)
    __hash__ = object.__hash__

    def __floordiv__(self, other: Operand) -> Tensor:
        left, right = aligned(self, other)
        if left.dtype in FLOATS:
            return elementwise("floor", left / right)
        return elementwise("floor_divide", left, right)

    def __mod__(self, other: Operand) -> Tensor:
        return self - self // other * other

    def __pow__(self, exponent: Operand) -> Tensor:
        if isinstance(exponent, Tensor) or exponent not in (0.5, -0.5, -1, -2, 1, 2, 3, 4):
            return elementwise("power", self, exponent)
        if exponent < 0:
            return 1 / floating(self) ** -exponent
        if exponent == 0.5:
            return elementwise("sqrt", self)
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return elementwise("not", self)

    def __bool__(self) -> NoReturn:
        raise UsageError(
            f"Python cannot branch on the tensor {self}: it has no value while the step is traced. "
            "Use nk.ops.where(condition, a, b), and &, | and ~ in place of and, or and not."
        )

    def _has_no_value(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UsageError(
            f"The tensor {self} has no value while the step is traced. Compute with nk.ops, or "
            "return the tensor from the step to get an array."
        )

    __array__ = __float__ = __int__ = __iter__ = _has_no_value

    def __getitem__(self, key: Any) -> NoReturn:
        raise UsageError("Axes go by name, not position. Use nk.ops.slice or nk.ops.take.")


def placeholder(type: TensorType) -> Tensor:
    """A tensor that stands for any value of this type."""
    shape = tuple(symbol(axis) if size is None else size for axis, size in type.sizes.items())
    return Tensor(build.parameter(shape, type.dtype), type.axes)


def floating(x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else x.astype("float32")


def spread(x: Tensor, extents: Mapping[str, Size]) -> Tensor:
    """x in the order of `extents`, repeated along the axes that it lacks."""
    axes = tuple(extents)
    return Tensor(build.broadcast(x.node, tuple(extents.values()), map(axes.index, x.axes)), axes)


def joint_extents(*tensors: Tensor) -> dict[str, Size]:
    """The axes of all, in order of first appearance."""
    extents: dict[str, Size] = {}
    for x in tensors:
        for axis, size in x.extents.items():
            if extents.setdefault(axis, size) != size:
                first = next(other for other in tensors if axis in other.axes)
                symbolic = isinstance(size, Formula) or isinstance(extents[axis], Formula)
                raise ShapeError(
                    f"The axis {axis} has two sizes in one operation: {first} and {x}"
                    + (f", where it is {extents[axis]} and {size}" if symbolic else "")
                    + ". Make them agree, or rename one if they are different axes."
                )
    return extents


def common_dtype(*operands: Operand) -> str:
    """Scalars do not widen an array of their own kind, and Python numbers widen nothing."""
    for x in operands:
        if not isinstance(x, Tensor | int | float | np.integer | np.floating | np.bool_):
            raise UsageError(
                f"Expected a tensor or a number, but got a {type(x).__name__}. Pass an array as "
                "an argument of the step, or name its axes with nk.ops.constant(array, axes)."
            )
    tensors = [x for x in operands if isinstance(x, Tensor)]
    kinds = [np.dtype(x.dtype).kind if isinstance(x, Tensor) else _kind(x) for x in operands]
    kind = max(kinds, key="biuf".index)
    peers = [x for x in tensors if np.dtype(x.dtype).kind in {"f": "f", "b": "b"}.get(kind, "iu")]
    if kind == "f":
        peers = [x for x in peers if x.axes] or peers
    default = {"f": "float32", "b": "bool"}.get(kind, "int32")
    dtype = promote(x.dtype for x in peers) if peers else default
    if kind in "iu":
        numbers = [int(x) for x in operands if not isinstance(x, Tensor)]
        if any(not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max for x in numbers):
            return "int64"
    return dtype


def _kind(number: float) -> str:
    if isinstance(number, bool | np.bool_):
        return "b"
    return "i" if isinstance(number, int | np.integer) else "f"


def as_tensor(x: Operand, dtype: str) -> Tensor:
    return x.astype(dtype) if isinstance(x, Tensor) else Tensor(build.full((), x, dtype), ())


def aligned(*operands: Operand, dtype: str | None = None) -> list[Tensor]:
    """The operands with the same axes and one dtype."""
    dtype = dtype or common_dtype(*operands)
    extents = joint_extents(*(x for x in operands if isinstance(x, Tensor)))
    return [spread(as_tensor(x, dtype), extents) for x in operands]


def elementwise(function: str, *operands: Operand) -> Tensor:
    dtype, takes = common_dtype(*operands), p.ELEMENTWISE[function]
    if dtype not in takes:
        if dtype in FLOATS:
            raise ShapeError(f"{function} takes integers or bools, but got {dtype}. Use astype.")
        dtype = "int32" if "int32" in takes else "float32"
    tensors = aligned(*operands, dtype=dtype)
    return Tensor(p.Elementwise(function)(*(x.node for x in tensors)), tensors[0].axes)
