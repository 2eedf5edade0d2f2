"""Layers that measure how far vectors lie from learned centers, or from each other."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.init import Init, uniform
from netkiln.layers.common import as_float, refuse_one_value
from netkiln.layers.dense import OUT
from netkiln.module.layer import Layer, Scope
from netkiln.support.arguments import Count, Finite, Rule, real_number
from netkiln.tensor.core import Tensor, elementwise


@dataclass(frozen=True)
class Centers(Layer):
    """A layer that compares each vector along C with the columns of `centers` (in, count)."""

    count: Count
    _: KW_ONLY
    init: Init | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        bound = 1 / math.sqrt(x.size("C"))
        init = uniform(-bound, bound) if self.init is None else self.init
        centers = scope.weight("centers", init, C=x.size("C"), **{OUT: self.count})
        y = self._compare(scope, as_float(scope, x), centers)
        return y.rename(**{OUT: "C"}).transpose(*x.axes)

    def _compare(self, scope: Scope, x: Tensor, centers: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Euclidean(Centers):
    """The distances to learned `centers` (in, count): sqrt(sum((x - center)^2)) over C.

    Args:
        count, init: The number of centers, and their first values. None is uniform in ±1/sqrt(in).
        squared: Whether to leave out the root, whose gradient at distance zero is zero.
    """

    squared: bool = False

    def _compare(self, scope: Scope, x: Tensor, centers: Tensor) -> Tensor:
        squares = ((x - centers) ** 2).sum("C")
        return squares if self.squared else root(squares)


@dataclass(frozen=True)
class Cosine(Centers):
    """The cosines of the angles to `count` learned centers, drawn by `init` as in `Euclidean`.

    A vector of zeros has the cosine zero, and gets no gradient.
    """

    def _compare(self, scope: Scope, x: Tensor, centers: Tensor) -> Tensor:
        refuse_one_value(scope, x, ["C"], "Give the layer more than one feature.")
        return ops.dot(_direction(x), _direction(centers), "C")


@dataclass(frozen=True, kw_only=True)
class RBF(Centers):
    """exp(-distance^2 / (2 width^2)) to learned centers, each of which learns its `log_width`.

    Args:
        count, init: As for `Euclidean`.
        width: The first width. None is sqrt(in), at which standardized inputs respond.
    """

    width: Finite | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width is not None and self.width <= 0:
            raise UsageError(f"width of RBF must be above 0, but is {self.width}.")

    def _compare(self, scope: Scope, x: Tensor, centers: Tensor) -> Tensor:
        first = math.log(self.width or math.sqrt(x.size("C")))
        log_width = scope.weight("log_width", first, C=self.count).rename(C=OUT)
        return ops.exp(((x - centers) ** 2).sum("C") * (-0.5 * ops.exp(-2 * log_width)))


@dataclass(frozen=True)
class PairwiseDistance(Layer):
    """sum(|a - b|^p)^(1/p) over C, which it removes. The gradient at distance zero is zero."""

    p: Annotated[float, Rule(real_number, least=1)] = 2

    def forward(self, scope: Scope, a: Tensor, b: Tensor) -> Tensor:
        return paired_distance(as_float(scope, a), as_float(scope, b), self.p)


def paired_distance(a: Tensor, b: Tensor, p: float = 2) -> Tensor:
    if a.extents != b.extents:
        raise ShapeError(f"Distances pair up tensors of the same shape, but got {a} and {b}.")
    if p == 1:
        return abs(a - b).sum("C")
    return root(((a - b if p == 2 else abs(a - b)) ** p).sum("C"), p)


def root(x: Tensor, degree: float = 2) -> Tensor:
    """x^(1 / degree), with a gradient of zero at zero in place of an infinite one."""
    if degree == 2:
        return elementwise("root", x)  # its gradient keeps no array but the result
    is_zero = x == 0
    return ops.where(is_zero, 0, ops.where(is_zero, 1, x) ** (1 / degree))


def _direction(x: Tensor) -> Tensor:
    squares = (x**2).sum("C")
    is_zero = squares == 0
    return x * ops.where(is_zero, 0, ops.where(is_zero, 1, squares) ** -0.5)
