"""Which weights are sparse tables, in which an optimizer moves only the rows with a gradient."""

from __future__ import annotations

from weakref import WeakSet

from netkiln.engines.base import Cell
from netkiln.tensor.variables import Variable

_sparse: WeakSet[Cell] = WeakSet()


def set_sparse(table: Variable, sparse: bool) -> None:
    """A layer says so whenever it runs. The rows lie along the table's first axis."""
    (_sparse.add if sparse else _sparse.discard)(table.cell)


def is_sparse(weight: Variable) -> bool:
    return weight.cell in _sparse
