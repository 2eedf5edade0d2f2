"""Initializers: how a weight gets its first value.

An initializer is any function of a NumPy generator and a shape that gives an array. Where one is
expected, a number stands for `constant(number)` and a name such as "he_normal" for `he_normal()`.
A weight's last axis counts as its outputs, the one before as its inputs, and the rest as a window.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Annotated, Any, TypeAlias

import numpy as np

from netkiln.data.arrays import clean
from netkiln.data.frames import are_places, column_names, labels
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.support.arguments import Rule, look_up, real_number, whole_number

__all__ = [
    "constant",
    "fixed",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kmeans",
    "normal",
    "orthogonal",
    "uniform",
]

Initializer: TypeAlias = Callable[["np.random.Generator", tuple[int, ...]], Array]
Init: TypeAlias = Annotated[Initializer | str | float, Rule(lambda _, init: resolve(init))]


@dataclass(frozen=True)
class constant:
    """One value everywhere."""

    value: float

    def __post_init__(self) -> None:
        real_number("The value of init.constant", self.value)

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class fixed:
    """The values of an array of the weight's shape. They are copied, and saved with the layer.

    Args:
        values: The array.
        columns: For a layer's centers, the column that each row is for. None goes by place.
    """

    values: Any
    columns: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        array = _finite(self.values, "The values of init.fixed")
        object.__setattr__(self, "values", _nested_tuples(array))
        if self.columns is not None:
            object.__setattr__(self, "columns", tuple(self.columns))
            if array.shape[:1] != (len(set(self.columns)),):
                raise ShapeError(
                    f"init.fixed needs a distinct column for each row of the shape {array.shape}."
                )

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.array(self.values)

    def __repr__(self) -> str:
        return f"fixed(<values of shape {np.shape(self.values)}>)"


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
    """Normal with this `mean` and the standard deviation `std`."""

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


def kmeans(examples: Any, count: int, *, iterations: int = 10, seed: int = 0) -> fixed:
    """Centers (features, count) for `Euclidean` and its kin, from (rows, features) of their input.

    They start as distinct rows, spread out as in k-means++. Each iteration then moves every center
    to the mean of the rows that are nearest to it. The centers keep the column names of a frame.

    Args:
        examples, count: The rows, and the number of centers.
        iterations, seed: How often the centers move, and the seed of the first draw.
    """
    rows = _finite(examples, "The examples of init.kmeans")
    if rows.ndim != 2 or not rows.size:
        raise ShapeError(f"init.kmeans takes (rows, features), but got the shape {rows.shape}.")
    rng = np.random.default_rng(whole_number("seed of init.kmeans", seed, 0))
    centers = _spread_out(rows, whole_number("count of init.kmeans", count), rng)
    for _ in range(whole_number("iterations of init.kmeans", iterations, 0)):
        nearest = _nearest(rows, centers)
        for index in np.unique(nearest):
            centers[index] = rows[nearest == index].mean(0)
    names = labels(examples) if column_names(examples) else ()
    return fixed(centers.T, columns=None if are_places(names) else names)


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
    if inspect.isfunction(init):
        try:
            inspect.signature(init).bind("rng", "shape")
        except TypeError:
            raise UsageError(
                f"An initializer is a function of (rng, shape), but {init.__name__} takes "
                f"{inspect.signature(init)}."
            ) from None
    if callable(init):
        return init
    if isinstance(init, Real):
        return constant(float(init))
    if isinstance(init, np.ndarray | list | tuple):
        raise UsageError("Expected an initializer, but got an array. Write nk.init.fixed(array).")
    return look_up("initializer", init, NAMED)


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]


def _finite(values: Any, what: str) -> Array:
    array = clean(values, what, "float64")
    if not np.isfinite(array).all():
        raise DataError(f"{what} must be finite, but hold NaN or infinity.")
    return array


def _nested_tuples(array: Array) -> Any:
    if array.ndim > 1:
        return tuple(map(_nested_tuples, array))
    return tuple(array.tolist()) if array.ndim else array.item()


def _spread_out(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw rows, each with odds of its squared distance to the nearest one drawn so far."""
    chosen, odds = [rng.choice(len(rows))], np.inf
    while len(chosen) < count:
        differences = rows - rows[chosen[-1]]
        odds = np.minimum(odds, np.einsum("ij,ij->i", differences, differences))
        if not odds.any():
            raise DataError(
                f"init.kmeans needs {count} distinct rows for {count} centers, but got only "
                f"{len(chosen)}. Give it more examples, or ask for fewer centers."
            )
        chosen.append(rng.choice(len(rows), p=odds / odds.sum()))
    return rows[chosen]


def _nearest(rows: Array, centers: Array) -> Array:
    """The number of each row's nearest center."""
    middle = centers.mean(0)  # about it, in float64, the expanded square ranks well enough
    centers = centers - middle
    halves = (centers**2).sum(1) / 2
    blocks = np.array_split(rows, math.ceil(len(rows) / 1024))
    return np.concatenate([(halves - (block - middle) @ centers.T).argmin(1) for block in blocks])
