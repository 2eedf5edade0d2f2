"""Vectors for tokens and for positions."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Annotated

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.init import Init, normal
from netkiln.layers import past
from netkiln.layers.activations import Activation, activate
from netkiln.layers.common import as_float
from netkiln.module.layer import Layer, Scope
from netkiln.module.tables import set_sparse
from netkiln.ops.masks import mark_padding
from netkiln.support.arguments import Count, Rule, real_number
from netkiln.tensor.core import Tensor

STANDARD_NORMAL = normal(0, 1)


@dataclass(frozen=True)
class Embedding(Layer):
    """The row of `table` (count, units) for each id, along a new last axis C.

    Args:
        count, units: The number of ids and the size of C. An id outside 0..count - 1 is an error.
        padding: The id whose positions are masked. None masks nothing.
        init, bias, activation: As for a `Dense` layer on one-hot vectors.
        sparse: Whether the optimizer leaves alone the rows without a gradient, and their slots.

    >>> nk.Embedding(1000, 16, padding=0)(nk.Input(T=None, dtype="int32")).type
    float32(N, T, C=16)
    """

    count: Count
    units: Count
    _: KW_ONLY
    padding: int | None = None
    init: Init = STANDARD_NORMAL
    bias: bool = False
    activation: Activation = None
    sparse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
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
        set_sparse(table, self.sparse)
        y = ops.take(table, ids, "Vocabulary")
        y = y + scope.weight("bias", 0, C=self.units) if self.bias else y
        return activate(self.activation, scope, y)


@dataclass(frozen=True)
class LearnedPositions(Layer):
    """Add row t of `table` (length, C), drawn by `init`, to step t. More steps are an error."""

    length: Count
    _: KW_ONLY
    init: Init = STANDARD_NORMAL

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        positions = past.positions(scope, x)
        count = positions.max("T") + 1
        ops.check(
            count <= self.length,
            f"It has {self.length} positions, but a sequence has {{steps}} steps. Shorten the "
            "sequence, or raise the length.",
            steps=count,
        )
        table = scope.weight("table", self.init, Position=self.length, C=x.size("C"))
        return x + ops.take(table, positions, "Position")


@dataclass(frozen=True)
class SinusoidalPositions(Layer):
    """Add sin(a) to feature 2i of step t, and cos(a) to the next, for a = t / base^(2i / C)."""

    base: Annotated[float, Rule(real_number, least=1)] = 10000.0

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, features = as_float(scope, x), ops.arange("C", x.size("C"))
        angles = position_angles(x, past.positions(scope, x), features // 2, self.base)
        return x + ops.where(features % 2 == 0, ops.sin(angles), ops.cos(angles))


def position_angles(x: Tensor, positions: Tensor, pairs: Tensor, base: float) -> Tensor:
    """t / base^(2i / C) for the position t of each step of x, and each pair i of its features."""
    # Late steps multiply the rounding of a rate, so it is rounded only once.
    rates = ops.exp(pairs.astype("float64") * (-2 * math.log(base) / x.size("C")))
    return positions * rates.astype(x.dtype)
