"""Layers that make one tensor of several, or several of one."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import UsageError
from netkiln.layers.common import as_float
from netkiln.module.layer import Layer, Scope
from netkiln.ops.structure import matched, stacked
from netkiln.support.arguments import Count
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import require

PIECE = "N_piece"
MAX_PIECES = 1024
"""Each piece is an output of its own, which takes time and memory to trace."""


@dataclass(frozen=True)
class Concat(Layer):
    """Join the inputs along `axis`. Their other axes must agree."""

    axis: str = "C"

    def forward(self, scope: Scope, first: Tensor, *others: Tensor) -> Tensor:
        return ops.concat(matched([first, *others], but=[self.axis]), self.axis)


@dataclass(frozen=True)
class Add(Layer):
    """The sum of the inputs, as floats. One that lacks an axis is repeated along it."""

    def forward(self, scope: Scope, first: Tensor, *others: Tensor) -> Tensor:
        return _merged(operator.add, scope, first, *others)


@dataclass(frozen=True)
class Subtract(Layer):
    """The first input minus the second, as floats. Axes are repeated as in `Add`."""

    def forward(self, scope: Scope, first: Tensor, second: Tensor) -> Tensor:
        return _merged(operator.sub, scope, first, second)


@dataclass(frozen=True)
class Multiply(Layer):
    """The product of the inputs, as floats. Axes are repeated as in `Add`."""

    def forward(self, scope: Scope, first: Tensor, *others: Tensor) -> Tensor:
        return _merged(operator.mul, scope, first, *others)


@dataclass(frozen=True)
class Mean(Layer):
    """The mean of the inputs, place by place. Axes are repeated as in `Add`."""

    def forward(self, scope: Scope, first: Tensor, *others: Tensor) -> Tensor:
        return _merged(operator.add, scope, first, *others) / (1 + len(others))


@dataclass(frozen=True)
class Max(Layer):
    """The largest of the inputs, place by place, as floats. Axes are repeated as in `Add`."""

    def forward(self, scope: Scope, first: Tensor, *others: Tensor) -> Tensor:
        return _merged(ops.maximum, scope, first, *others)


@dataclass(frozen=True)
class Stack(Layer):
    """One batch of the inputs' examples, in order. Shorter sequences get masked padding."""

    def forward(self, scope: Scope, first: Tensor, *others: Tensor) -> Tensor:
        return stacked([first, *others])


@dataclass(frozen=True)
class Unstack(Layer):
    """Cut the batch into `count` equal parts, and give a tuple of them. It undoes `Stack`."""

    count: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count > MAX_PIECES:
            raise UsageError(
                f"count of Unstack must be at most {MAX_PIECES}, but is {self.count}. UnfoldTime "
                "keeps any number of parts in one tensor."
            )

    def forward(self, scope: Scope, x: Tensor) -> tuple[Tensor, ...]:
        rows = x.node.shape[x.index(BATCH)]
        message = f"A batch of {{rows}} examples does not make {self.count} equal parts."
        require(rows // self.count * self.count - rows, message, rows=rows)
        pieces = x.split(BATCH, **{PIECE: self.count, BATCH: None})
        return tuple(ops.slice(pieces, PIECE, i, i + 1).squeeze(PIECE) for i in range(self.count))


def _merged(function: Callable[[Tensor, Tensor], Tensor], scope: Scope, *inputs: Tensor) -> Tensor:
    return functools.reduce(function, matched([as_float(scope, x) for x in inputs]))
