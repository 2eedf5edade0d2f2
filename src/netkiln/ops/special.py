"""`atan2` and `lgamma`, from series in the basic functions, so that every engine has them.

Each branch of a `where` gets an argument at which it is finite, or its gradient would be NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from netkiln.ir.dtypes import FLOATS
from netkiln.ops.elementwise import log, round, sin
from netkiln.ops.operands import on_tensors
from netkiln.tensor.core import Operand, Tensor, as_tensor, floating, lined_up, where
from netkiln.tensor.named import common_dtype

_STIRLING = (
    1 / 12,
    -1 / 360,
    1 / 1260,
    -1 / 1680,
    1 / 1188,
    -691 / 360360,
    1 / 156,
    -3617 / 122400,
)
_STIRLING_FROM = 8
_EULER_GAMMA = 0.5772156649015329


def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y), from -pi to pi. At the origin its gradient is zero.

    >>> nk.compile(y="C", x="C")(nk.ops.atan2)(np.array([1.0, 0.0]), np.array([1.0, -1.0]))
    array([0.78539816, 3.14159265])
    """
    dtype = common_dtype(y, x)
    dtype = dtype if dtype in FLOATS else "float32"
    y, x = lined_up([as_tensor(y, dtype), as_tensor(x, dtype)])
    is_below, is_left = _has_sign_bit(y), _has_sign_bit(x)
    height, width = where(is_below, -y, y), where(is_left, -x, x)
    is_steep, is_origin = height > width, (height == 0) & (width == 0)
    is_corner = (height == math.inf) & (width == math.inf)
    small = where(is_origin | is_corner, is_corner.astype(dtype), where(is_steep, width, height))
    large = where(is_origin | is_corner, 1, where(is_steep, height, width))
    ratio = small / large
    is_wide = ratio > math.tan(math.pi / 8)
    t = where(is_wide, (ratio - 1) / (ratio + 1), ratio)
    terms = [(-1) ** n / (2 * n + 1) for n in range(1, 11 if dtype == "float32" else 22)]
    angle = t + t * (t * t * _polynomial(terms, t * t))
    angle = where(is_wide, math.pi / 4 + angle, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(is_left, math.pi - angle, angle)
    return where(is_below, -angle, angle).transpose(*y.axes, ...)


def _has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


@on_tensors
def lgamma(x: Tensor) -> Tensor:
    """The logarithm of the absolute value of the gamma function: log((x - 1)!) for whole x.

    >>> nk.compile(x="C")(nk.ops.lgamma)(np.array([1.0, 4.0, 0.0]))
    array([0.        , 1.79175947,        inf])
    """
    dtype, x = floating(x).dtype, x.astype("float64")
    is_mirrored = x < -0.5
    size = where(is_mirrored, -x, x)
    is_large = size > _STIRLING_FROM
    large, small = where(is_large, size, _STIRLING_FROM), where(is_large, 2, size)
    inverse = 1 / large
    stirling = (large - 0.5) * (log(large) - 1) + (math.log(2 * math.pi) - 1) / 2
    stirling += inverse * _polynomial(_STIRLING, inverse * inverse)
    result = where(is_large, stirling, _small_lgamma(small, 16 if dtype == "float32" else 30))

    # gamma(x) * gamma(-x) = -pi / (x * sin(pi * x))
    negative = where(is_mirrored, x, -0.5)
    sine = sin(math.pi * (negative - round(negative)))
    result = where(is_mirrored, -log(abs(negative * sine) / math.pi) - result, result)
    return where(abs(x) == math.inf, math.inf, result).astype(dtype)


def _small_lgamma(x: Tensor, terms: int) -> Tensor:
    """A series about 2, moved to x by gamma(x + 1) = x * gamma(x). It is exact at 1 and 2."""
    whole = round(x)
    offset = x - whole
    factor = where(whole < 1, abs(x) * (1 + x), where(whole < 2, x, 1))
    for step in range(2, _STIRLING_FROM):
        factor *= where(whole > step, offset + step, 1)
    moved = log(factor)
    series = offset * _polynomial(_series_about_two()[:terms], offset)
    return series + where(whole < 2, -moved, moved)


@functools.cache
def _series_about_two() -> list[float]:
    """The Taylor coefficients of lgamma(2 + z) / z."""
    return [1 - _EULER_GAMMA, *((-1) ** k * _zeta_less_one(k) / k for k in range(2, 31))]


def _zeta_less_one(k: int, last: float = 1000.0) -> float:
    """The sum of n ** -k from 2 on, with its tail by the formula of Euler and Maclaurin."""
    tail = last ** (1 - k) / (k - 1) + last**-k / 2 + k * last ** (-k - 1) / 12
    tail -= k * (k + 1) * (k + 2) * last ** (-k - 3) / 720
    return math.fsum([tail, *(float(n) ** -k for n in range(2, int(last)))])


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """The lowest power comes first."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]
