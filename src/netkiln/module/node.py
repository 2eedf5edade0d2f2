"""The graph that calling layers builds, before a model gives it weights."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from netkiln.data.axes import TensorType
from netkiln.errors import UsageError
from netkiln.ir import build
from netkiln.ir.sizes import Shape, Size
from netkiln.tensor.core import Tensor, placeholder

if TYPE_CHECKING:
    from netkiln.module.layer import Layer

_serials = itertools.count()

Folds: TypeAlias = dict[tuple[Size, bool], dict[str, Size]]
"""The sizes of N and T that went into a batch, by its size and by whether T runs slowest."""


class Node:
    """A place in a graph: an input, or an output of a layer. `type` has its axes and sizes."""

    def __init__(
        self, type: TensorType, call: Call | None = None, index: int = 0, shape: Shape | None = None
    ) -> None:
        self.type, self.call, self.index, self._shape = type, call, index, shape

    def __repr__(self) -> str:
        return f"Node({self.type})"

    def _has_no_operators(self, *operands: Any) -> NoReturn:
        raise UsageError(
            f"{self} is a place in a graph, which only layers take. Write nk.Add()(a, b), or "
            "compute on tensors: nk.Lambda(lambda x: 2 * x)(a)."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _has_no_operators
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __neg__ = __abs__ = _has_no_operators

    def _placeholder(self) -> Tensor:
        """A tensor of its type, whose variable sizes are formulas of those of the inputs."""
        if self._shape is None:
            return placeholder(self.type)
        return Tensor(build.parameter(self._shape, self.type.dtype), self.type.axes)


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a layer. Inputs exist before it, so `serial` is an order to run calls in."""

    layer: Layer
    inputs: tuple[Node, ...]
    folds: Folds = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials))
