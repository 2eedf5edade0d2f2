"""The elementwise functions in JAX."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from netkiln.ir.primitives import ELEMENTWISE


def _floor_divide(a: Array, b: Array) -> Array:
    return lax.select(b == 0, lax.full_like(a, 0), jnp.floor_divide(a, b))


def _is_signed(x: Array) -> bool:
    return x.dtype.kind != "u"


def _places(count: Array) -> Array:
    return count & (8 * count.dtype.itemsize - 1)


def _shift_right(a: Array, b: Array) -> Array:
    return (lax.shift_right_arithmetic if _is_signed(a) else lax.shift_right_logical)(a, _places(b))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "subtract": lax.sub,
    "multiply": lax.mul,
    "divide": lax.div,
    "negative": lax.neg,
    "root": lax.sqrt,
    "twice_sign": lambda x: jnp.where(x == 0, 0, jnp.copysign(2, x)),
    "abs": lambda x: lax.abs(x) if _is_signed(x) else x,
    "floor_divide": _floor_divide,
    "shift_left": lambda a, b: lax.shift_left(a, _places(b)),
    "shift_right": _shift_right,
    "power": lax.pow,
    "fmod": lax.rem,
    "relu": lambda x: lax.max(x, x.dtype.type(0)),
    "sigmoid": lax.logistic,
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "maximum": lax.max,
    "minimum": lax.min,
    "where": lax.select,
    "equal": lax.eq,
    "not_equal": lax.ne,
    "less": lax.lt,
    "less_equal": lax.le,
}
FUNCTIONS |= {name: getattr(lax, name) for name in ELEMENTWISE if name not in FUNCTIONS}
