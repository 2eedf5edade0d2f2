"""Initializers: how a weight gets its first value.

An initializer is any function of a NumPy generator and a shape that gives an array. Where one is
expected, a number stands for `constant(number)` and a name such as "he_normal" for `he_normal()`.
A weight's last axis counts as its outputs, the one before as its inputs, and the rest as a window.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

import numpy as np

from netkiln.arguments import look_up, real_number
from netkiln.errors import UsageError
from netkiln.ir.graph import Array

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "normal",
    "orthogonal",
    "uniform",
]

Initializer: TypeAlias = Callable[["np.random.Generator", tuple[int, ...]], Array]
Init: TypeAlias = Initializer | str | float


@dataclass(frozen=True)
class constant:
    """One value everywhere."""

    value: float

    def __post_init__(self) -> None:
        real_number("The value of init.constant", self.value)

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class uniform:
    """Uniform between `low` and `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        real_number("high of init.uniform", self.high, real_number("low of init.uniform", self.low))

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class normal:
    """Normal with this mean and standard deviation."""

    mean: float
    std: float

    def __post_init__(self) -> None:
        real_number("mean of init.normal", self.mean)
        real_number("std of init.normal", self.std, 0)

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class _Scaled:
    gain: float = 1.0

    def __post_init__(self) -> None:
        real_number(f"gain of init.{type(self).__name__}", self.gain, 0)


class glorot_uniform(_Scaled):
    """Uniform with the variance gain^2 * 2 / (fan in + fan out)."""

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.gain * math.sqrt(6 / sum(_fans(shape))) * rng.uniform(-1, 1, shape)


class glorot_normal(_Scaled):
    """Normal with the variance gain^2 * 2 / (fan in + fan out)."""

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.normal(0, self.gain * math.sqrt(2 / sum(_fans(shape))), shape)


class he_uniform(_Scaled):
    """Uniform with the variance gain^2 * 2 / fan in."""

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.gain * math.sqrt(6 / _fans(shape)[0]) * rng.uniform(-1, 1, shape)


class he_normal(_Scaled):
    """Normal with the variance gain^2 * 2 / fan in."""

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.normal(0, self.gain * math.sqrt(2 / _fans(shape)[0]), shape)


class orthogonal(_Scaled):
    """`gain` times a (fan in, outputs) matrix with orthonormal columns, or rows if it is wide."""

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
        q, r = np.linalg.qr(rng.normal(size=(max(rows, columns), min(rows, columns))))
        q *= self.gain * np.sign(np.diag(r))  # the signs that QR picks would bias the draw
        return (q if rows >= columns else q.T).reshape(shape)


NAMED: dict[str, Initializer] = {
    "glorot_uniform": glorot_uniform(),
    "glorot_normal": glorot_normal(),
    "he_uniform": he_uniform(),
    "he_normal": he_normal(),
    "orthogonal": orthogonal(),
    "zeros": constant(0),
    "ones": constant(1),
}


def resolve(init: Init) -> Initializer:
    if isinstance(init, type):
        raise UsageError(f"Expected an initializer, but got its class. Write {init.__name__}(...).")
    if callable(init):
        return init
    if isinstance(init, Real):
        return constant(float(init))
    return look_up("initializer", init, NAMED)


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
