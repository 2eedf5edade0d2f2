"""Python's operators that no one primitive gives, with NumPy's results for every operand."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from netkiln.ir import build
from netkiln.ir.build import apply
from netkiln.ir.dtypes import FLOATS, SIGNED, itemsize
from netkiln.ir.graph import Node
from netkiln.ir.simplify import literal


def _floor_divide(a: Node, b: Node) -> Node:
    """For floats not floor(a / b), whose rounding may reach the next whole number."""
    if a.dtype not in FLOATS:
        return apply("floor_divide", a, b)
    rest = apply("fmod", a, b)
    near = apply("divide", apply("subtract", a, rest), b)
    near = apply("where", _has_wrong_sign(rest, b), apply("subtract", near, 1), near)
    below = apply("floor", near)
    is_short = apply("less", 0.5, apply("subtract", near, below))
    whole = apply("where", is_short, apply("add", below, 1), below)
    return apply("where", apply("equal", b, 0), apply("floor", apply("divide", a, b)), whole)


def _remainder(a: Node, b: Node) -> Node:
    """It has the sign of the divisor."""
    if a.dtype in FLOATS:
        rest = apply("fmod", a, b)
        return apply("where", _has_wrong_sign(rest, b), apply("add", rest, b), rest)
    rest = apply("subtract", a, apply("multiply", apply("floor_divide", a, b), b))
    return rest if literal(b) else apply("where", apply("equal", b, 0), 0, rest)


def _has_wrong_sign(rest: Node, b: Node) -> Node:
    differs = apply("xor", apply("less", rest, 0), apply("less", b, 0))
    return apply("and", differs, apply("not_equal", rest, 0))


def _power(base: Node, exponent: Node) -> Node:
    """Integers are squared and multiplied, so they stay exact. Their exponent is not negative."""
    if base.dtype in FLOATS:
        return apply("power", base, exponent)
    known, result = literal(exponent), build.full(base.shape, 1, base.dtype)
    for bit in range(int(np.iinfo(base.dtype).max if known is None else known).bit_length()):
        if known is None:
            is_set = apply("not_equal", apply("and", exponent, 1 << bit), 0)
            result = apply("where", is_set, apply("multiply", result, base), result)
        elif int(known) >> bit & 1:
            result = apply("multiply", result, base)
        base = apply("multiply", base, base)
    return result


def _shift(function: str, x: Node, count: Node) -> Node:
    """A count that is negative, or the width or more, shifts every bit out."""
    width, known = 8 * itemsize(x.dtype), literal(count)
    shifted = apply(function, x, count)
    if known is not None and 0 <= known < width:
        return shifted
    fits = apply("and", apply("less_equal", 0, count), apply("less", count, width))
    keeps_sign = function == "shift_right" and x.dtype in SIGNED
    return apply("where", fits, shifted, apply(function, x, width - 1) if keeps_sign else 0)


ARITHMETIC: dict[str, Callable[[Node, Node], Node]] = {
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "power": _power,
}
"""They take integers and floats."""

OPERATORS = ARITHMETIC | {x: functools.partial(_shift, x) for x in ("shift_left", "shift_right")}
