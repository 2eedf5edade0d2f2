"""Vectors for tokens and for positions."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.init import Init, normal, resolve
from netkiln.layers.activations import Activation, activate, check_activation
from netkiln.layers.shaping import as_float
from netkiln.module.layer import Layer, Scope
from netkiln.ops.masks import mark_padding
from netkiln.support.arguments import real_number, whole_number
from netkiln.tensor.core import Tensor

STANDARD_NORMAL = normal(0, 1)


@dataclass(frozen=True)
class Embedding(Layer):
    """The row of `table` (count, units) for each id, along a new last axis C.

    An id outside 0..count - 1 is an error. Positions whose id is `padding` are masked. With
    `bias` and `activation` it is a `Dense` layer on one-hot vectors.
    """

    count: int
    units: int
    _: KW_ONLY
    padding: int | None = None
    init: Init = STANDARD_NORMAL
    bias: bool = False
    activation: Activation = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("count of Embedding", self.count)
        whole_number("units of Embedding", self.units)
        resolve(self.init)
        check_activation(self.activation)
        if isinstance(self.padding, bool) or not isinstance(self.padding, Integral | None):
            raise UsageError(f"padding of Embedding is an id or None, not {self.padding!r}.")

    def forward(self, scope: Scope, ids: Tensor) -> Tensor:
        if "C" in ids.axes:
            if ids.extents["C"] != 1:
                raise ShapeError(
                    f"It puts its vectors along C, but the ids are {ids}. Give their axis another "
                    'name, as in Input(T=None, dtype="int32").'
                )
            ids = ids.squeeze("C")
        if self.padding is not None:
            ids = mark_padding(ids, ids != self.padding)
        table = scope.weight("table", self.init, Vocabulary=self.count, C=self.units)
        y = ops.take(table, ids, "Vocabulary")
        y = y + scope.weight("bias", 0, C=self.units) if self.bias else y
        return activate(self.activation, scope, y)


@dataclass(frozen=True)
class LearnedPositions(Layer):
    """Add row t of `table` (length, C) to step t. A longer sequence is an error."""

    length: int
    _: KW_ONLY
    init: Init = STANDARD_NORMAL

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("length of LearnedPositions", self.length)
        resolve(self.init)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        count = x.count("T")
        ops.check(
            count <= self.length,
            f"It has {self.length} positions, but a sequence has {{steps}} steps. Shorten the "
            "sequence, or raise the length.",
            steps=count,
        )
        table = scope.weight("table", self.init, Position=self.length, C=x.size("C"))
        return x + ops.take(table, ops.positions(x, "T"), "Position")


@dataclass(frozen=True)
class SinusoidalPositions(Layer):
    """Add sin(a) to feature 2i of step t, and cos(a) to the next, for a = t / base^(2i / C)."""

    base: float = 10000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("base of SinusoidalPositions", self.base, 1)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, features = as_float(scope, x), ops.arange("C", x.size("C"))
        angles = position_angles(x, features // 2, self.base)
        return x + ops.where(features % 2 == 0, ops.sin(angles), ops.cos(angles))


def position_angles(x: Tensor, pairs: Tensor, base: float) -> Tensor:
    """t / base^(2i / C) for each step t of x, and each number i of a pair of its features."""
    # Late steps multiply the rounding of a rate, so it is rounded only once.
    rates = ops.exp(pairs.astype("float64") * (-2 * math.log(base) / x.size("C")))
    return ops.positions(x, "T") * rates.astype(x.dtype)
