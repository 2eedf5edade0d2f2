"""Elementwise functions, and those that normalise along an axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS, INTEGERS
from netkiln.ops.operands import on_tensors
from netkiln.tensor.core import (
    Operand,
    Tensor,
    elementwise,
    floating,
    where,
)
from netkiln.tensor.named import common_dtype


def _unary(
    function: str, doc: str, on_integers: Callable[[Tensor], Tensor] | None = None
) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        if on_integers and common_dtype(x) in INTEGERS and isinstance(x, Tensor):
            return on_integers(x)
        return elementwise(function, x)

    apply.__name__ = apply.__qualname__ = function
    apply.__doc__ = doc
    return apply


exp = _unary("exp", "e to the power of x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near zero.")
log = _unary("log", "The natural logarithm of x.")
log1p = _unary("log1p", "log(1 + x), accurate near zero.")
sqrt = _unary("sqrt", "The square root of x.")
sin = _unary("sin", "The sine of an angle x in radians.")
cos = _unary("cos", "The cosine of an angle x in radians.")
tanh = _unary("tanh", "The hyperbolic tangent of x.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
erf = _unary("erf", "The error function of x.")
relu = _unary("relu", "max(x, 0), with a gradient of zero at zero.", lambda x: maximum(x, 0))
sign = _unary("sign", "The sign of x: -1, 0 or 1.")
floor = _unary("floor", "The largest whole number that is not above x.", operator.pos)
round = _unary("round", "The whole number nearest to x; halves go to the even one.", operator.pos)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of a and b. At a tie each gets half of the gradient."""
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of a and b. At a tie each gets half of the gradient."""
    return elementwise("minimum", a, b)


@on_tensors
def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """x held between two bounds. A value on a bound keeps its gradient.

    Args:
        low, high: Numbers or tensors. None is no bound.
    """
    x = x if low is None else where(~(x < low), x, low)  # negated, so that NaN passes
    return x if high is None else where(~(x > high), x, high)


@on_tensors
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return maximum(x, 0.0) + log1p(exp(-abs(floating(x))))


@on_tensors
def isnan(x: Tensor) -> Tensor:
    """Whether each value of x is NaN."""
    return x != x


@on_tensors
def isfinite(x: Tensor) -> Tensor:
    """Whether each value of x is neither infinite nor NaN."""
    return abs(x) < math.inf if x.dtype in FLOATS else x == x


@on_tensors
def stop_gradient(x: Tensor) -> Tensor:
    """x, as a constant for differentiation."""
    return Tensor(p.StopGradient()(x.node), x.axes, x.factors, x.zeroed)


@on_tensors
def logsumexp(x: Tensor, axis: str = "C") -> Tensor:
    """log(sum(exp(x))) over an axis, without overflow."""
    peak = _finite_peak(x, axis)
    return log(exp(x - peak).sum(axis)) + peak


@on_tensors
def log_softmax(x: Tensor, axis: str = "C") -> Tensor:
    """The logarithm of `softmax(x, axis)`, exact where that would round to zero."""
    shifted = x - _finite_peak(x, axis)
    return shifted - log(exp(shifted).sum(axis))


@on_tensors
def softmax(x: Tensor, axis: str = "C") -> Tensor:
    """exp(x), scaled to sum to one over an axis."""
    powers = relative_exp(x, axis)
    return powers * (1 / powers.sum(axis))


def relative_exp(x: Tensor, axis: str) -> Tensor:
    """exp(x), scaled so that the largest along an axis is one."""
    return exp(x - _finite_peak(x, axis))


def _finite_peak(x: Tensor, axis: str) -> Tensor:
    peak = stop_gradient(floating(x)).max(axis)
    return where(isfinite(peak), peak, 0)
