"""The rows of a weight that an update may change: all, those with a gradient, or a batch's.

A sparse table's update is defined by `MaskedRows`: a row whose gradient is all zero keeps its
values and its slots. `PickedRows` gives the same result at the cost of the batch. It also serves
any large table under a chain that would leave the other rows alone anyway, such as plain SGD.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.engines.base import Cell
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.along import Argsort, Cumsum
from netkiln.ir.graph import Node, ordered
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import Size, evaluate, product, symbols_of
from netkiln.tensor.core import Operand, Tensor, as_tensor, broadcast
from netkiln.tensor.rows import gather
from netkiln.tensor.trace import active
from netkiln.tensor.variables import Variable

ENTRIES = "#entries"
"""The number of picked rows, in a dry run."""


class AllRows:
    """The way from a plugin to a weight and its slots. This one leaves nothing out."""

    def read(self, x: Variable) -> Tensor:
        return x.value

    def write(self, x: Variable, value: Operand) -> Tensor:
        return x.set(value)

    def confined(self, delta: Tensor) -> Tensor:
        """A plugin's result, with zeros in the rows that stand still."""
        return delta

    def chosen_by(self, gradient: Tensor) -> AllRows:
        """The rows that go with another gradient for the whole weight."""
        return self


class MaskedRows(AllRows):
    """It computes all rows along an axis, and keeps the results of those with a gradient."""

    def __init__(self, gradient: Tensor, axis: str) -> None:
        others = [name for name in gradient.axes if name != axis]
        self.axis, self.moves = axis, (gradient != 0).any(*others) if others else gradient != 0

    def write(self, x: Variable, value: Operand) -> Tensor:
        return x.set(ops.where(self.moves, value, x) if self.axis in x.axes else value)

    def confined(self, delta: Tensor) -> Tensor:
        return ops.where(broadcast(self.moves, delta.extents), delta, 0)

    def chosen_by(self, gradient: Tensor) -> AllRows:
        return MaskedRows(gradient, self.axis)


class PickedRows(MaskedRows):
    """It computes only the rows at `ids`, among which those with a gradient are distinct."""

    def __init__(self, gradient: Tensor, ids: Tensor, is_sparse: bool) -> None:
        super().__init__(gradient, *ids.axes)
        self.gradient, self.ids, self.is_sparse = gradient, ids, is_sparse
        self.old: dict[Cell, Tensor] = {}
        self.new: dict[Cell, Tensor] = {}
        """The rows of each variable before the update, and of those that it has written."""
        self.deltas: list[Node] = []
        """The result of each plugin."""

    def read(self, x: Variable) -> Tensor:
        if self.axis not in x.axes:
            return x.value
        if x.cell not in self.old:
            self.old[x.cell] = gather(x.value, self.ids, self.axis)
        return self.new.get(x.cell, self.old[x.cell])

    def write(self, x: Variable, value: Operand) -> Tensor:
        if self.axis not in x.axes:
            return x.set(value)
        old, condition = self.read(x), active("An update").condition
        moves = self.moves if condition is None else self.moves & Tensor(condition, ())
        new = ops.where(moves, as_tensor(value, x.dtype), old)
        new = self.new[x.cell] = new.transpose(*x.axes)
        axes = self.axis, *(name for name in x.axes if name != self.axis)
        scatter = p.Scatter("set", 0, tuple(map(x.index, axes)))
        rows = new.transpose(*axes).node
        x.set(Tensor(scatter(x.node, self.ids.node, rows, self.moves.node), x.axes))
        return new

    def confined(self, delta: Tensor) -> Tensor:
        delta = super().confined(delta) if self.is_sparse else delta
        self.deltas.append(delta.node)
        return delta

    def suffice(self, roots: Iterable[Node]) -> bool:
        """Whether, in a dry run, the update has no use for the other rows and does not change them.

        That is so if nothing is done across the rows but to add up what is zero in the others.
        """
        zeros = {self.gradient.node, *(self.deltas if self.is_sparse else ())}
        for node in ordered(roots):
            if _keeps_zeros(node, zeros):
                zeros.add(node)
            is_own = isinstance(node.op, p.Gather | p.Scatter) and node.operands[1] is self.ids.node
            if not is_own and not _is_by_row(node, zeros):
                return False
        return self.is_sparse or (len(self.new) == 1 and self.deltas[-1] in zeros)


def _keeps_zeros(node: Node, zeros: Collection[Node]) -> bool:
    are_zero = [x in zeros or literal(x) == 0 for x in node.operands]
    match node.op:
        case p.Elementwise("multiply") | p.Contract():
            return any(are_zero) and _entry_axes(node) > 0
        case p.Elementwise("add" | "subtract" | "maximum" | "minimum"):
            return all(are_zero)
        case p.Elementwise("where"):
            return all(are_zero[1:])
        case p.Elementwise("divide" | "negative" | "abs" | "sign" | "sqrt" | "tanh" | "relu"):
            return are_zero[0]
        case p.Cast() | p.Broadcast() | p.StopGradient() | p.Reduce("add"):
            return are_zero[0] and _entry_axes(node) > 0
    return False


def _is_by_row(node: Node, zeros: Collection[Node]) -> bool:
    count = _entry_axes(node)
    match node.op:
        case p.SizeOf(size):
            return ENTRIES not in symbols_of(size)
        case p.Parameter() | p.Elementwise() | p.Cast() | p.Broadcast() | p.StopGradient():
            return count <= 1
        case p.Reduce(function) if _entry_axes(node.operands[0]):
            return count == 1 or (function == "add" and node.operands[0] in zeros)
    return not count and not any(map(_entry_axes, node.operands))


def _entry_axes(node: Node) -> int:
    return sum(ENTRIES in symbols_of(size) for size in node.shape)


class LookUp(NamedTuple):
    """A term of a table's gradient: zeros, with `values` added at `ids` along the first axis."""

    ids: Node
    values: Node
    axes: tuple[str, ...]


def look_ups(gradient: Tensor) -> list[LookUp]:
    """The terms of the gradient of a weight that is read only by `take` along one axis, or none."""
    found, pending = [], [(gradient.node, gradient.axes)]
    while pending:
        node, axes = pending.pop()
        match node.op:
            case p.StopGradient():
                pending.append((node.operands[0], axes))
            case p.Broadcast(_, kept) if len(kept) == node.rank:
                pending.append((node.operands[0], tuple(axes[index] for index in kept)))
            case p.Elementwise("add"):
                pending += [(x, axes) for x in reversed(node.operands)]
            case p.Scatter("add", 0, order) if order == tuple(range(node.rank)):
                base, ids, values, valid = node.operands
                if (literal(base), literal(valid)) != (0, 1):
                    return []
                found.append(LookUp(ids, values, axes))
            case _:
                return []
    return found if len({x.axes[0] for x in found}) == 1 else []


def likely_count(terms: Sequence[LookUp]) -> int:
    """The number of ids in a usual batch. One program serves all sizes, so it must be guessed."""
    counts = [product(x.ids.shape) for x in terms]
    sizes = dict.fromkeys(symbols_of(*counts), 128) | {BATCH: 64}
    return sum(evaluate(count, sizes) for count in counts)


def summed_by_id(terms: Sequence[LookUp], table: Variable) -> tuple[Tensor, Tensor]:
    """The gradient of the rows that were looked up, and their ids.

    There is an entry for each look-up. Where ids repeat, the last entries are left with zeros.
    """
    axis = terms[0].axes[0]
    last = table.size(axis) - 1
    flat = [build.reshape(build.cast(x.ids, "int64"), (product(x.ids.shape),)) for x in terms]
    ids = ops.clip(Tensor(p.Concat(0)(*flat), (axis,)), 0, last).astype(build.index_dtype(last))
    count = ids.extents[axis]
    order, places = Tensor(Argsort(0)(ids.node), (axis,)), Tensor(p.Iota(count, "int64")(), (axis,))
    ascending = gather(ids, order, axis)
    is_new = ascending != gather(ascending, places - 1, axis)
    entries = Cumsum(0)(is_new.astype("int64").node)
    distinct = build.scatter("set", build.zeros_like(ids.node), entries, ascending.node)
    entries = build.scatter("set", build.zeros_like(entries), order.node, entries)
    sums: list[Tensor] = []
    start: Size = 0
    for x, (size,) in zip(terms, (ids.shape for ids in flat)):
        own = build.reshape(p.Slice(0, start, 1, size)(entries), x.ids.shape)
        sums.append(Tensor(build.scatter_add(x.values, own, 0, count), x.axes))
        start += size
    return sum(sums[1:], sums[0]).transpose(*table.axes), Tensor(distinct, (axis,))
