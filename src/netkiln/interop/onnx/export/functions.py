"""Elementwise functions and casts as ONNX nodes, with the meaning that they have in the IR."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from netkiln.interop.onnx.export.graph import Graph
from netkiln.ir.dtypes import FLOATS, INTEGERS
from netkiln.ir.primitives import COMPARISONS

Function = Callable[..., str]
"""It takes the graph, the operands' dtype, and the operands."""

LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not", "maximum": "Or", "minimum": "And"}
ERF_TERMS, ERF_LIMIT = 110, 6.0
"""Beyond the limit erf is 1 in float64, and up to it this many terms of its series converge."""


def widened(dtype: str) -> str:
    """A dtype that holds the same values, and for which runtimes have every operator."""
    return {"bool": "int32", "uint8": "int32", "uint32": "int64"}.get(dtype, dtype)


def apply(g: Graph, function: str, dtype: str, *operands: str) -> str:
    if dtype == "bool" and function in LOGIC:
        return g.op(LOGIC[function], *operands)
    wide, first = widened(dtype), int(function == "where")
    values = [*operands[:first], *(g.cast(x, dtype, wide) for x in operands[first:])]
    if function.startswith("shift"):
        values[1] = g.op("Mod", values[1], g.constant(8 * np.dtype(dtype).itemsize, wide))
    result = FUNCTIONS[function](g, wide, *values)
    return result if function in COMPARISONS else g.cast(result, wide, dtype)


def cast(g: Graph, x: str, old: str, new: str) -> str:
    if old not in FLOATS or new not in INTEGERS:
        return g.cast(x, old, new)
    # ONNX leaves NaN and values out of range undefined.
    low, high, wide = np.iinfo(new).min, np.iinfo(new).max, widened(new)
    finite = g.op("Where", g.op("Equal", x, x), x, g.constant(0, old))
    inside = g.cast(g.op("Max", finite, g.constant(low, old)), old, wide)
    fits = g.op("Less", finite, g.constant(high, old))
    return g.cast(g.op("Where", fits, inside, g.constant(high, wide)), wide, new)


def _own(kind: str) -> Function:
    return lambda g, dtype, *operands: g.op(kind, *operands)


def _extreme(kind: str, comparison: str, g: Graph, dtype: str, a: str, b: str) -> str:
    """ONNX Runtime's Max and Min misjudge int64 beyond 2**31."""
    return g.op("Where", g.op(comparison, a, b), a, b) if dtype == "int64" else g.op(kind, a, b)


def _sign(g: Graph, dtype: str, x: str) -> str:
    if dtype != "int64":
        return g.op("Sign", x)
    above, below = (g.op(kind, x, g.constant(0)) for kind in ("Greater", "Less"))
    return g.op("Sub", g.cast(above, "bool", dtype), g.cast(below, "bool", dtype))


def _root(g: Graph, dtype: str, x: str) -> str:
    """Guarded, so that whoever trains the file gets the same gradient at zero."""
    zero, one = (g.constant(number, dtype) for number in (0, 1))
    is_zero = g.op("Equal", x, zero)
    return g.op("Where", is_zero, zero, g.op("Sqrt", g.op("Where", is_zero, one, x)))


def _twice_sign(g: Graph, dtype: str, x: str) -> str:
    zero, two, minus_two = (g.constant(number, dtype) for number in (0, 2, -2))
    signed = g.op("Where", g.op("Less", x, zero), minus_two, two)
    return g.op("Where", g.op("Equal", x, zero), zero, signed)


def _floor_divide(g: Graph, dtype: str, a: str, b: str) -> str:
    # The lowest integer divided by -1 traps, as division by 0 does; both are products instead.
    is_product = g.op("Or", *(g.op("Equal", b, g.constant(k, dtype)) for k in (0, -1)))
    divisor = g.op("Where", is_product, g.constant(1, dtype), b)
    truncated = g.op("Div", a, divisor)
    rest = g.op("Sub", a, g.op("Mul", truncated, divisor))
    rounded_up = g.op("Not", g.op("Equal", rest, g.op("Mod", a, divisor)))
    quotient = g.op("Sub", truncated, g.cast(rounded_up, "bool", dtype))
    return g.op("Where", is_product, g.op("Mul", a, b), quotient)


def _shift(direction: str, g: Graph, dtype: str, a: str, count: str) -> str:
    """BitShift is for unsigned integers only."""
    bits, count = g.cast(a, dtype, "uint64"), g.cast(count, dtype, "uint64")
    return g.cast(g.op("BitShift", bits, count, direction=direction), "uint64", dtype)


def _shift_right(g: Graph, dtype: str, a: str, count: str) -> str:
    sign = g.op("Neg", g.cast(g.op("Less", a, g.constant(0, dtype)), "bool", dtype))
    return g.op("BitwiseXor", _shift("RIGHT", g, dtype, g.op("BitwiseXor", a, sign), count), sign)


def _expm1(g: Graph, dtype: str, x: str) -> str:
    """tanh(x / 2) * (exp(x) + 1), which keeps its digits near zero."""
    half = g.op("Tanh", g.op("Mul", x, g.constant(0.5, dtype)))
    return g.op("Mul", half, g.op("Add", g.op("Exp", x), g.constant(1, dtype)))


def _log1p(g: Graph, dtype: str, x: str) -> str:
    """log(1 + x), scaled by how much of x the sum has kept."""
    one = g.constant(1, dtype)
    total = g.op("Add", x, one)
    kept, log = g.op("Sub", total, one), g.op("Log", total)
    scaled = g.op("Where", g.op("Equal", kept, x), log, g.op("Mul", log, g.op("Div", x, kept)))
    return g.op("Where", g.op("Equal", total, one), x, scaled)


def _erf(g: Graph, dtype: str, x: str) -> str:
    """Runtimes have Erf in float32 only, so float64 sums a series whose terms are all positive."""
    if dtype == "float32":
        return g.op("Erf", x)
    number = functools.partial(g.constant, dtype=dtype)
    x = g.op("Min", g.op("Max", x, number(-ERF_LIMIT)), number(ERF_LIMIT))
    square, total = g.op("Mul", x, x), number(1)
    for n in range(ERF_TERMS, 0, -1):
        ratio = g.op("Mul", square, number(2 / (2 * n + 1)))
        total = g.op("Add", g.op("Mul", total, ratio), number(1))
    front = g.op("Mul", g.op("Exp", g.op("Neg", square)), number(2 / math.sqrt(math.pi)))
    return g.op("Mul", g.op("Mul", x, front), total)


_SAME_NAME = "add abs sqrt exp log relu tanh sigmoid sin cos floor round where equal less"
FUNCTIONS: dict[str, Function] = {
    **{name: _own(name.capitalize()) for name in _SAME_NAME.split()},
    **{name: _own(f"Bitwise{name.capitalize()}") for name in ("and", "or", "xor", "not")},
    "subtract": _own("Sub"),
    "multiply": _own("Mul"),
    "divide": _own("Div"),
    "negative": _own("Neg"),
    "power": _own("Pow"),
    "fmod": lambda g, dtype, a, b: g.op("Mod", a, b, fmod=1),
    "less_equal": _own("LessOrEqual"),
    "not_equal": lambda g, dtype, a, b: g.op("Not", g.op("Equal", a, b)),
    "maximum": functools.partial(_extreme, "Max", "Greater"),
    "minimum": functools.partial(_extreme, "Min", "Less"),
    "sign": _sign,
    "root": _root,
    "twice_sign": _twice_sign,
    "floor_divide": _floor_divide,
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right": _shift_right,
    "expm1": _expm1,
    "log1p": _log1p,
    "erf": _erf,
}
