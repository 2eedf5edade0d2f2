"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable

import numpy as np

from netkiln import ops
from netkiln.interop.onnx.dtypes import dtype_of
from netkiln.interop.onnx.operators.table import operator
from netkiln.interop.onnx.positional import broadcast_together, constant_value
from netkiln.ir.dtypes import FLOATS
from netkiln.tensor.core import Tensor


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.dtype in FLOATS else _truncated_quotient(a, b)


def _truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    whole = abs(a) // abs(b)
    return ops.where((a < 0) ^ (b < 0), -whole, whole)


def _sinh(x: Tensor) -> Tensor:
    """It overflows before sinh does, so it is given half of the argument."""
    return (ops.expm1(x) - ops.expm1(-x)) / 2


UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": abs,
    "Ceil": lambda x: -ops.floor(-x),
    "Cos": ops.cos,
    "Cosh": lambda x: 2 * _sinh(x / 2) ** 2 + 1,
    "Erf": ops.erf,
    "Erfc": lambda x: 1 - ops.erf(x),  # not in the standard, but Keras writes its GELU with it
    "Exp": ops.exp,
    "Floor": ops.floor,
    "Identity": lambda x: x,
    "IsNaN": ops.isnan,
    "Log": ops.log,
    "Neg": python.neg,
    "Not": python.invert,
    "BitwiseNot": python.invert,
    "Reciprocal": lambda x: 1 / x,
    "Round": ops.round,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": lambda x: _sinh(x / 2) * (ops.exp(x / 2) + ops.exp(-x / 2)),
    "Sqrt": ops.sqrt,
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
}

COMBINING: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": python.add,
    "Sub": python.sub,
    "Mul": python.mul,
    "Div": _divide,
    "Sum": python.add,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Equal": python.eq,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "And": python.and_,
    "Or": python.or_,
    "Xor": python.xor,
    "BitwiseAnd": python.and_,
    "BitwiseOr": python.or_,
    "BitwiseXor": python.xor,
}


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _combining(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(function, broadcast_together(*operands))


for _name, _function in UNARY.items():
    operator(_name)(_unary(_function))
for _name, _pairwise in COMBINING.items():
    operator(_name)(_combining(_pairwise))


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(Tensor.__add__, broadcast_together(*operands)) / len(operands)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    known = constant_value(exponent)
    base, exponent = broadcast_together(x, exponent)
    if x.dtype in FLOATS:
        return base ** (exponent.astype(x.dtype) if known is None else known)
    if exponent.dtype not in FLOATS:
        whole = (base ** abs(exponent)).astype(x.dtype)
        return ops.where((exponent < 0) & (abs(base) != 1), 0, whole)
    exact = base.astype("float64") ** exponent.astype("float64")
    # A power that is a whole number may come out a rounding error short of it.
    is_whole = abs(ops.round(exact) - exact) <= abs(exact) * 2**-48
    return ops.where(is_whole, ops.round(exact), exact).astype(x.dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    a, b = broadcast_together(a, b)
    if not fmod:
        return a % b
    rest = abs(a) % abs(b)
    return ops.where(a < 0, -rest, rest)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(*broadcast_together(condition, a, b))


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if x.dtype in FLOATS:  # a bound that is left out is the largest finite number
        largest = float(np.finfo(x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    return ops.clip(x, *(b.squeeze() if isinstance(b, Tensor) else b for b in (min, max)))


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x == math.inf) & bool(detect_positive) | (x == -math.inf) & bool(detect_negative)


# `saturate` and `round_mode` concern only 8-bit floats, which are refused.


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(dtype_of(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(like.dtype)
