"""Scalar expressions over loop indices: what a kernel computes for one element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from netkiln.ir import sizes
from netkiln.ir.dtypes import itemsize
from netkiln.ir.primitives import COMPARISONS
from netkiln.ir.sizes import Shape, Size

Home: TypeAlias = Literal["arena", "array", "state", "constant"]

UNLESS_ZERO = "unless_zero"
"""A function of a flag and a product, which is zero where the flag is not set."""
RARELY = "rarely"
"""The function `where(flag, x, 0)`, of a flag that seldom holds."""


@dataclass(eq=False)
class Buffer:
    """An array in memory. `slot` finds one that lives outside the arena."""

    shape: Shape
    dtype: str
    home: Home = "arena"
    slot: int = 0
    strides: Shape | None = None
    """In elements. None leaves the layout to the kernel that writes it."""
    carried: bool = False
    """Holds a loop's carry for several steps: one is read while the next is written."""
    is_overwritten: bool = False
    """Holds one value after another, as state does. A write waits for the readers of the last."""

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def span_bytes(self) -> Size:
        """From its first element to the end of its last, once it is laid out."""
        assert self.strides is not None
        last = sizes.total((size - 1) * step for size, step in zip(self.shape, self.strides))
        return (last + 1) * self.itemsize


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


class Expr:
    """An interned expression, so that equal ones are identical.

    op         detail     indices        operands
    literal    the value
    index                 the value
    load       a buffer   its position
    apply      a function                its arguments
    guard                 conditions     the value if no condition is negative, else another
    lookup     a name     a length       an index; the value, in which the name is that index
    reduced                              (the result of the kernel's reduction)
    """

    __slots__ = ("__weakref__", "depth", "detail", "dtype", "indices", "op", "operands", "symbols")

    op: str
    dtype: str
    detail: Any
    indices: Shape
    operands: tuple[Expr, ...]
    symbols: frozenset[str]
    depth: int

    def __new__(
        cls, op: str, dtype: str, detail: Any = None, indices: Shape = (), *operands: Expr
    ) -> Expr:
        sign = math.copysign(1, detail) if op == "literal" else None  # -0.0 == 0.0
        key = op, dtype, detail, sign, indices, operands
        self = _interned.get(key)
        if self is None:
            self = _interned[key] = super().__new__(cls)
            self.op, self.dtype, self.detail = op, dtype, detail
            self.indices, self.operands = indices, operands
            self.symbols = sizes.symbols_of(*indices).union(*(x.symbols for x in operands))
            self.depth = 1 + max((x.depth for x in operands), default=0)
        return self

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.detail, Buffer)
        return self.detail

    def rebuilt(self, indices: Iterable[Size], operands: Iterable[Expr]) -> Expr:
        return Expr(self.op, self.dtype, self.detail, tuple(indices), *operands)


def literal(value: float, dtype: str) -> Expr:
    with np.errstate(over="ignore"):
        return Expr("literal", dtype, np.array(value, dtype).item())


def load(buffer: Buffer, position: Iterable[Size]) -> Expr:
    return Expr("load", buffer.dtype, buffer, tuple(position))


def apply(function: str, *operands: Expr) -> Expr:
    dtype = "bool" if function in COMPARISONS else operands[-1].dtype
    return Expr("apply", dtype, function, (), *operands)


def guard(conditions: Iterable[Size], inside: Expr, outside: Expr) -> Expr:
    """Unlike `where`, it does not evaluate `inside`, whose loads may be out of bounds."""
    undecided = [x for x in dict.fromkeys(conditions) if not isinstance(x, int) or x < 0]
    if any(isinstance(x, int) for x in undecided):
        return outside
    if inside.op == "guard" and inside.operands[1] is outside:
        return guard([*undecided, *inside.indices], inside.operands[0], outside)
    return (
        Expr("guard", inside.dtype, None, tuple(undecided), inside, outside)
        if undecided
        else inside
    )


_INSTRUCTIONS = {
    **dict.fromkeys(["divide", "sqrt", "root"], 10),
    **dict.fromkeys(["exp", "expm1", "log", "log1p"], 24),
    **dict.fromkeys(["tanh", "sigmoid", "erf"], 36),
    **dict.fromkeys(["sin", "cos", "power", "fmod", "floor_divide"], 300),
    **dict.fromkeys(["maximum", "minimum", "sign"], 3),
}


def instructions(x: Expr) -> int:
    return _INSTRUCTIONS.get(x.detail, 1) if x.op == "apply" else 0


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Each expression once, operands first."""
    seen: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        if x not in seen:
            for operand in x.operands:
                visit(operand)
            seen[x] = None

    for root in roots:
        visit(root)
    return list(seen)


def loads(roots: Iterable[Expr]) -> list[Expr]:
    return [x for x in walk(roots) if x.op == "load"]


def transformed(roots: Iterable[Expr], change: Callable[[Expr], Expr]) -> dict[Expr, Expr]:
    """Each expression with `change` applied to it, after its operands."""
    done: dict[Expr, Expr] = {}
    for x in walk(roots):
        operands = tuple(done[operand] for operand in x.operands)
        done[x] = change(x if operands == x.operands else x.rebuilt(x.indices, operands))
    return done


def substitution(values: Mapping[str, Size]) -> Callable[[Expr], Expr]:
    """The change that puts values in place of symbols."""

    def change(x: Expr) -> Expr:
        if not x.indices:
            return x
        indices = [sizes.substitute(index, values) for index in x.indices]
        return guard(indices, *x.operands) if x.op == "guard" else x.rebuilt(indices, x.operands)

    return change


def substituted(x: Expr, values: Mapping[str, Size]) -> Expr:
    return transformed([x], substitution(values))[x]
