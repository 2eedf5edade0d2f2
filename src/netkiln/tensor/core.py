"""`Tensor`: a traced value whose axes have names."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

from netkiln.data.axes import Axes, TensorType, axis_names, checked_size
from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import DTYPE_TABLE, FLOATS, dtype_name, extreme
from netkiln.ir.graph import Region
from netkiln.ir.sizes import Size, product, symbol
from netkiln.support.arguments import real_number
from netkiln.tensor.alignment import for_split, paired, paired_validity
from netkiln.tensor.control import check
from netkiln.tensor.factors import (
    Factor,
    Factors,
    eliminated,
    joined,
    missing,
    partition,
    ranks,
    selected,
    union,
)
from netkiln.tensor.named import (
    Named,
    apply_by_position,
    broadcast_node,
    common_dtype,
    where_by_position,
)
from netkiln.tensor.rounding import rounded, unrounded
from netkiln.tensor.trace import is_tracing, require

Operand: TypeAlias = "Tensor | float"
AnyOperand = TypeVar("AnyOperand", bound=Operand)


def _operator(function: str, *, swap: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def apply(self: Tensor, other: Operand) -> Tensor:
        return elementwise(function, self, other, swap=swap)

    return apply


class Tensor(Named):
    """A value inside a layer or a compiled step. Operators broadcast by axis name.

    The result of an operator has the left operand's axes, then the right one's new axes. Each
    row's steps pair up wherever its padding lies, and reductions skip masked positions.

    Args:
        node, axes, factors, zeroed: Internal. Tensors come from steps, weights and `nk.ops`.

    >>> nk.compile(x="N C")(lambda x: x - x.mean("C"))(np.array([[1.0, 3.0]]))
    array([[-1.,  1.]])
    """

    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to us

    def count(self, *axes: str) -> Tensor:
        """The number of valid positions along the axes (all by default), as an int64 tensor."""
        names = self._chosen(axes)
        touching, _ = partition(self.factors, names)
        varying = [axis for axis in names if any(axis in factor.axes for factor in touching)]
        size = product(self.extents[axis] for axis in names if axis not in varying)
        count = Tensor(p.SizeOf(size)(), ())
        if not touching:
            return count
        factor = joined(touching)
        counts = Tensor(factor.node, factor.axes).sum(*varying)
        counts = counts.transpose(*(axis for axis in self.axes if axis in counts.axes))
        return counts if size == 1 else counts * count

    def astype(self, dtype: Any) -> Tensor:
        """Convert to `dtype`. Floats become integers by truncation."""
        dtype = dtype_name(dtype)
        node = build.cast(self.node if dtype == self.dtype else unrounded(self.node), dtype)
        return Tensor(node, self.axes, self.factors, self.zeroed)

    # Reductions take axis names, and reduce all axes when given none.

    def sum(self, *axes: str) -> Tensor:
        """The sum over the axes. Bools and integers are added up in int64."""
        wide = DTYPE_TABLE[self.dtype].accumulator
        return self._reduce("add", axes) if wide == self.dtype else self.astype(wide).sum(*axes)

    def mean(self, *axes: str) -> Tensor:
        """The mean over the axes."""
        terms = self.astype("float64") if self.dtype == "int64" else self  # whose sum may wrap
        total, count = terms.sum(*axes), self.count(*axes)
        mean = total / (elementwise("maximum", count, 1) if self.factors else count)
        return mean if terms is self else Tensor(rounded(mean.node), mean.axes, mean.factors)

    def var(self, *axes: str, ddof: float = 0) -> Tensor:
        """The variance over the axes. It is NaN where there are no more values than `ddof`.

        Args:
            ddof: What is taken off the count that divides: 0 as in NumPy, 1 for a sample's.
        """
        real_number("ddof", ddof, 0)
        centered = self - self.mean(*axes)
        centered -= centered.mean(*axes)  # what rounding the mean has left
        count = self.count(*axes)
        total = (centered * centered).sum(*axes)
        divisor = where(count > ddof, count.astype(total.dtype) - ddof, math.nan)
        return total / (where(count > 0, divisor, 1) if self.factors else divisor)

    def std(self, *axes: str, ddof: float = 0) -> Tensor:
        """The standard deviation over the axes. Where it is zero, so is its gradient.

        Args:
            ddof: As for `var`.
        """
        return elementwise("root", self.var(*axes, ddof=ddof))

    def prod(self, *axes: str) -> Tensor:
        """The product over the axes. Bools and integers are multiplied in int64."""
        names, dtype = self._chosen(axes), DTYPE_TABLE[self.dtype].accumulator
        x = fill_masked(self.astype(dtype), 1, partition(self.factors, names)[0])
        for axis in names:  # as a loop, whose gradient divides by nothing and so is right at zeros
            terms = x.transpose(axis, ...)
            so_far, term = (build.parameter(terms.node.shape[1:], dtype) for _ in range(2))
            body = Region((so_far, term), (build.apply("multiply", so_far, term),))
            ones = build.full(so_far.shape, 1, dtype)
            (last,) = p.Scan(body, x.extents[axis], 1, 1).results(ones, terms.node)
            x = Tensor(last, terms.axes[1:])
        return Tensor(x.node, x.axes, eliminated(self.factors, names))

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
        """The position of the first largest value along `axis`, as `nk.ops.positions` counts."""
        return self._position_of(self.max(axis), axis)

    def argmin(self, axis: str) -> Tensor:
        """The position of the first smallest value along `axis`, as `nk.ops.positions` counts."""
        return self._position_of(self.min(axis), axis)

    def _position_of(self, best: Tensor, axis: str) -> Tensor:
        size = self.extents[axis]
        if not partition(self.factors, [axis])[0]:
            dtype = build.index_dtype(size) if isinstance(size, int) else "int64"
            node = build.first_match(self.node, best.node, [self.index(axis)], dtype)
            return Tensor(build.cast(node, "int64"), best.axes, self.factors)
        beaten = (self != best) & (self == self)
        last = extreme("int64", highest=True)
        return elementwise("maximum", beaten * last, numbered(self, axis)).min(axis)

    def _reduce(self, function: str, axes: Sequence[str]) -> Tensor:
        names = self._chosen(axes)
        touching, _ = partition(self.factors, names)
        values = fill_masked(self, p.identity(function, self.dtype), touching)
        node = build.reduce(function, values.node, map(self.index, names))
        kept = [axis for axis in self.axes if axis not in names]
        if touching and function != "add" and self.dtype != "bool":
            anything = joined(touching).any(names)
            node = node if anything.axes else selected(node, kept, (anything,))
        return Tensor(node, kept, eliminated(self.factors, names))

    # Changes of axes.

    def rename(self, **names: str) -> Tensor:
        """Give axes new `names`: `x.rename(K="C")` calls K by the name C."""
        for old in names:
            self.index(old)
        axes = axis_names(names.get(axis, axis) for axis in self.axes)
        return Tensor(self.node, axes, tuple(x.renamed(names) for x in self.factors), self.zeroed)

    def transpose(self, *axes: str | EllipsisType) -> Tensor:
        """Put the axes in this order. `...` stands for those that are not named."""
        named = axis_names(" ".join(axis for axis in axes if axis is not ...))
        rest = " ".join(axis for axis in self.axes if axis not in named)
        order = axis_names(" ".join(rest if axis is ... else axis for axis in axes))
        indices = [self.index(axis) for axis in order]
        if len(order) != len(self.axes):
            raise ShapeError(f"transpose({', '.join(order)}) must name every axis of {self}.")
        return Tensor(build.transpose(self.node, indices), order, self.factors, self.zeroed)

    def split(self, axis: str, /, **parts: Size | None) -> Tensor:
        """Replace an axis by `parts`, of which one may be None: `x.split("C", Head=4, C=None)`."""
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
        x = self
        if unknown and any(axis in f.steps and not f.is_fold(axis, shape) for f in x.factors):
            free = list(parts.values()).index(None)
            x = wrapped(for_split(x, axis, product(shape[:free]), product(shape[free + 1 :])))
        factors = tuple(f.split(axis, dict(zip(parts, shape))) for f in x.factors)
        shape = (*x.node.shape[:index], *shape, *x.node.shape[index + 1 :])
        return Tensor(build.reshape(x.node, shape), axes, factors, x.zeroed)

    def merge(self, **groups: Axes) -> Tensor:
        """Join `groups` of axes where the first stood, the last fastest: `x.merge(C="H W C")`."""
        x = self
        for name, group in groups.items():
            parts = axis_names(group)
            start = min(map(x.index, parts), default=len(x.axes))
            before, after = x.axes[:start], [a for a in x.axes[start:] if a not in parts]
            x = x.transpose(*before, *parts, *after)
            shape, end = x.node.shape, start + len(parts)
            merged = (*shape[:start], product(shape[start:end]), *shape[end:])
            axes = axis_names([*before, name, *after])
            factors = tuple(f.merged(dict(zip(parts, shape[start:end])), name) for f in x.factors)
            x = Tensor(build.reshape(x.node, merged), axes, factors, x.zeroed)
        return x

    def squeeze(self, *axes: str) -> Tensor:
        """Drop axes of size one."""
        dropped = [axis for axis in self._chosen(axes) if axes or self.extents[axis] == 1]
        for axis in dropped:
            if self.extents[axis] != 1:
                raise ShapeError(f"Cannot squeeze {axis} of {self}: its size is not 1.")
        kept = {axis: size for axis, size in self.extents.items() if axis not in dropped}
        node = build.reshape(self.node, tuple(kept.values()))
        return Tensor(node, tuple(kept), union(x.any(dropped) for x in self.factors), self.zeroed)

    def expand(self, **sizes: Size) -> Tensor:
        """Repeat along new axes of these `sizes`, which come last: `x.expand(K=3)`."""
        axes = axis_names([*self.axes, *sizes])
        shape = (*self.node.shape, *(checked_size(axis, size) for axis, size in sizes.items()))
        return broadcast(self, dict(zip(axes, shape)))

    # Operators.

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", swap=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swap=True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", swap=True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __divmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: float) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __pow__(self, exponent: Operand) -> Tensor:
        is_whole = common_dtype(self, exponent) not in FLOATS
        if isinstance(exponent, Tensor):
            return elementwise("power", self, _natural(exponent) if is_whole else exponent)
        if is_whole and exponent >= 0:
            return elementwise("power", self, exponent)
        if exponent not in (0.5, -0.5, -1, -2, 1, 2, 3, 4):
            return elementwise("power", self, float(exponent))
        x = floating(self)
        if exponent < 0:
            return 1 / x**-exponent
        if exponent == 0.5:
            return elementwise("sqrt", x)
        return x if exponent == 1 else x * x ** (exponent - 1)

    def __rpow__(self, base: float) -> Tensor:
        is_whole = common_dtype(self, base) not in FLOATS
        return elementwise("power", base, _natural(self) if is_whole else self)

    def __pos__(self) -> Tensor:
        return Tensor(self.node, self.axes, self.factors, self.zeroed)

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return elementwise("not", self)

    def __str__(self) -> str:
        """What `print` shows. Messages format a tensor, and so get its type alone."""
        hint = ", with no value while it is traced: nk.ops.print(x) shows that when the step runs"
        return repr(self) + hint if is_tracing() else repr(self)

    def __format__(self, spec: str) -> str:
        return self._has_no_value() if spec else repr(self)

    def __bool__(self) -> NoReturn:
        raise UsageError(
            f"Python cannot branch on the tensor {self}: it has no value while the step is traced. "
            "Use nk.ops.where(condition, a, b) or nk.ops.cond, and &, | and ~ in place of and, or "
            "and not."
        )

    def _has_no_value(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UsageError(
            f"The tensor {self} has no value while the step is traced. Compute with nk.ops, show "
            "it with nk.ops.print, or return the tensor from the step to get an array."
        )

    __array__ = __float__ = __int__ = __iter__ = _has_no_value

    def __matmul__(self, other: Any) -> NoReturn:
        raise UsageError('A product names the axes that it sums over: nk.ops.dot(a, b, "C").')

    def __getitem__(self, key: Any) -> NoReturn:
        raise UsageError("Axes go by name, not position. Use nk.ops.slice or nk.ops.take.")


def _natural(exponent: Tensor) -> Tensor:
    message = "An integer has no whole power of {value}. Make the base a float, as in 2.0 ** n."
    check(exponent >= 0, message, value=exponent)
    return exponent


def placeholder(type: TensorType) -> Tensor:
    """A tensor that stands for any value of this type."""
    shape = tuple(symbol(axis) if size is None else size for axis, size in type.sizes.items())
    return Tensor(build.parameter(shape, type.dtype), type.axes)


def wrapped(x: Named) -> Tensor:
    """A result of `alignment` as a tensor."""
    return x if isinstance(x, Tensor) else Tensor(x.node, x.axes, x.factors, x.zeroed)


def floating(x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else x.astype("float32")


def broadcast(x: Tensor, extents: Mapping[str, Size]) -> Tensor:
    """x in the order of `extents`, repeated along the axes that it lacks."""
    return Tensor(broadcast_node(x, extents), tuple(extents), x.factors, x.zeroed)


def drop_mask(x: Tensor) -> Tensor:
    """x without its mask, with anything at the positions that were masked."""
    return Tensor(x.node, x.axes)


def fill_masked(x: Tensor, fill: float = 0, factors: Factors | None = None) -> Tensor:
    """x without its mask, and with `fill` where the factors (by default its own) fail."""
    factors = x.factors if factors is None else factors
    if x.zeroed and fill == 0:
        factors = missing(factors, x.factors)
    return Tensor(selected(x.node, x.axes, factors, fill), x.axes)


def masked_by(x: Tensor, factors: Iterable[Factor]) -> Tensor:
    """x with more factors. Selecting keeps what lies behind them out of the gradient of x."""
    new = missing(union(factors), x.factors)
    if not new:
        return x
    zeroed = x.zeroed or not x.factors
    return Tensor(selected(x.node, x.axes, new), x.axes, union([*x.factors, *new]), zeroed)


def numbered(x: Tensor, axis: str) -> Tensor:
    """The number of each step of x along an axis, in int64."""
    touching, _ = partition(x.factors, [axis])
    if not any(axis in factor.steps for factor in touching):
        return Tensor(p.Iota(x.node.shape[x.index(axis)], "int64")(), (axis,))
    factor = joined(touching)
    extents = {name: size for name, size in x.extents.items() if name in factor.axes}
    if factor.packed == axis:
        numbers = Tensor(p.Iota(extents[axis], "int64")(), (axis,))
    else:
        numbers = Tensor(ranks(factor.node, factor.axes.index(axis)), factor.axes).astype("int64")
    return Tensor(broadcast(numbers, extents).node, tuple(extents), touching)


def as_tensor(x: Operand, dtype: str) -> Tensor:
    return x.astype(dtype) if isinstance(x, Tensor) else Tensor(build.full((), x, dtype), ())


def lined_up(operands: Sequence[AnyOperand], but: Collection[str] = ()) -> Sequence[AnyOperand]:
    """The operands with each row's steps in the same places. Masks along `but` take no part."""
    masked = [x for x in operands if isinstance(x, Tensor) and x.factors]
    if masked:
        operands = [
            cast(AnyOperand, wrapped(paired_validity(x, masked[0], but)))
            if isinstance(x, Tensor) and x.axes and not x.factors
            else x
            for x in operands
        ]
        masked = [x for x in operands if isinstance(x, Tensor) and x.factors]
    if all(x.factors == masked[0].factors for x in masked[1:]):
        return operands
    moved: Iterator[Any] = map(wrapped, paired(masked, but))
    return [next(moved) if isinstance(x, Tensor) and x.factors else x for x in operands]


def elementwise(function: str, *operands: Operand, swap: bool = False) -> Tensor:
    """An elementwise primitive by name. `swap` reverses its operands, but not the result's axes."""
    return Tensor(*apply_by_position(function, lined_up(operands), swap))


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """a or b, element by element. The result has the axes of a, of b, then of the condition.

    Args:
        condition: A bool tensor, which is true where a is taken.
    """
    if not isinstance(condition, Tensor) or condition.dtype != "bool":
        raise ShapeError(f"The condition of where must be a bool tensor, but is {condition!r}.")
    a, b, lined = lined_up([a, b, condition])
    return Tensor(*where_by_position(as_tensor(lined, "bool"), a, b))
