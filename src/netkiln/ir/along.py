"""The primitives that work on each whole row along one axis: sorting, and running totals."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln.ir.build import index_dtype
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, Primitive, Type


@dataclass(frozen=True)
class AlongAxis(Primitive):
    """Its result has the shape of its operand, and any element may depend on its whole row."""

    axis: int
    reverse: bool = False


@dataclass(frozen=True)
class Argsort(AlongAxis):
    """The places of a row's values from the smallest up, or with `reverse` from the largest down.

    Either way, equal values keep their order. NaN counts as larger than infinity.
    """

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        return Type(x.shape, index_dtype(x.shape[self.axis]))


@dataclass(frozen=True)
class Cumsum(AlongAxis):
    """The sum up to each element, or with `reverse` from it on. Floats are added in float64."""

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        assert x.dtype in ("int64", *FLOATS), x
        return x.type
