"""Operations that move positions along a masked axis, by each row's own steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.sizes import Size, bounds, maximum, symbols_of
from netkiln.tensor.alignment import RowLayout, Unmasked, packed
from netkiln.tensor.core import (
    Tensor,
    as_tensor,
    drop_mask,
    fill_masked,
    masked_by,
    where,
    wrapped,
)
from netkiln.tensor.factors import Factor, Factors, joined, joint_role, partition, union

_LARGEST_SIZE = 2**31


def larger(a: Size, b: Size) -> Size:
    """The maximum, given that every symbol is at least one, in one form for equal differences."""
    if isinstance(a, int):
        a, b = b, a
    low, high = bounds(a - b, dict.fromkeys(symbols_of(a, b), (1, _LARGEST_SIZE)))
    return a if low >= 0 else b if high <= 0 else b + maximum(a - b, 0)


def smaller(a: Size, b: Size) -> Size:
    return a + b - larger(a, b)


def iota(axis: str, size: Size) -> Tensor:
    """As `arange`, but in int32 where that will do: to compare or look up, not to compute with."""
    return Tensor(p.Iota(size, build.index_dtype(size))(), (axis,))


def holds(factor: Factor) -> Tensor:
    return Tensor(factor.node, factor.axes)


def has_steps(x: Tensor, axis: str) -> bool:
    """Whether the rows of x may differ in their steps along the axis."""
    return any(axis in factor.steps for factor in x.factors)


def gather(x: Tensor, indices: Tensor, axis: str) -> Tensor:
    """Look up places, clamped, along an axis. It knows nothing of masks."""
    return wrapped(Unmasked.of(x).gather(Unmasked.of(indices), axis))


def at_front(x: Tensor, padding: Factors, axis: str) -> Tensor:
    """x with the steps that this padding leaves at the front of each row, and no others."""
    return wrapped(packed(x, padding, axis))


def map_along(
    x: Tensor, axis: str, move: Callable[[Tensor, float], Tensor], fill: float = 0
) -> Tensor:
    """Apply `move(tensor, fill)`, which goes by place along an axis, to x and its mask alike."""

    def follow(factor: Factor) -> Factor:
        if axis not in factor.axes:
            return factor
        new = move(holds(factor), True)
        return replace(factor.remade(new.node, new.axes), home=factor.home and follow(factor.home))

    values = move(drop_mask(x), fill)
    return Tensor(values.node, values.axes, tuple(map(follow, x.factors)))


class RaggedRows:
    """A tensor as rows, each of which is its valid steps along one axis, in order."""

    def __init__(self, x: Tensor, axis: str) -> None:
        self.x, self.axis, self.size = x, axis, x.extents[axis]
        self._own, self._others = partition(x.factors, [axis])
        self.factor = joined(self._own)
        self._layout = RowLayout(self.factor, axis, x.axes)
        self.is_packed, self.count = self._layout.is_packed, wrapped(self._layout.count)
        """The number of steps in each row."""
        room = self.factor.room if self.is_packed else None
        self.room = self.size if room is None else room
        """No row has more steps. A formula that falls below one means that all are empty."""

    @property
    def ranks(self) -> Tensor:
        """At each valid position, the number of its step."""
        return wrapped(self._layout.ranks)

    def places(self, steps: Tensor) -> Tensor:
        """Where the steps of these numbers lie."""
        return wrapped(self._layout.places(Unmasked.of(steps)))

    def read(self, steps: Tensor, fill: float = 0) -> Tensor:
        """The values at the steps of these numbers, and `fill` beyond the ends of a row."""
        found = gather(drop_mask(self.x), self.places(steps), self.axis)
        return where((steps >= 0) & (steps < self.count), found, as_tensor(fill, found.dtype))

    def at_front(self, fill: float = 0) -> Tensor:
        """The values with each row's steps first, and `fill` after them."""
        if self.is_packed:
            return fill_masked(self.x, fill, self._own)
        return self.read(iota(self.axis, self.size), fill)

    def in_place(self, values: Tensor) -> Tensor:
        """Give the mask of x to values that already lie where its steps do."""
        return masked_by(values, self.x.factors)

    def same_length(self, values: Tensor) -> Tensor:
        """Put the steps of values, which come first, back where those of x lie."""
        return self.in_place(values if self.is_packed else gather(values, self.ranks, self.axis))

    def new_length(self, values: Tensor, count: Tensor, room: Size) -> Tensor:
        """Mask values that have `count` steps at the front of each row. An empty row stays so.

        Once an axis is back at its first size, the steps return to their first places, so that
        they line up with the tensors that never left them.
        """
        axis, steps, role = self.axis, self.factor.steps, self.factor.role
        front = iota(axis, values.extents[axis])
        count, home = where(self.count > 0, count, 0), self.factor.home or self.factor
        is_back = axis in home.axes and home.extents.items() <= values.extents.items()
        if is_back and home.packed != axis:
            fits = count <= holds(home).sum(axis)
            numbers = where(fits, wrapped(RowLayout(home, axis).ranks), front)
            valid = (count > numbers) & (holds(home) | ~fits)
            values = gather(values, numbers, axis)
            factor = Factor(valid.node, valid.axes, steps, home=home, role=role)
        else:
            valid = count > front
            factor = Factor(valid.node, valid.axes, steps, axis, room, home, role=role)
        return masked_by(values, union([*self._others, factor]))


def concatenated(parts: list[Tensor], axis: str) -> Tensor:
    """Join tensors of one dtype and one order of axes, and their masks."""
    first = parts[0]
    values = Tensor(p.Concat(first.index(axis))(*(x.node for x in parts)), first.axes)
    along, across = zip(*(partition(x.factors, [axis]) for x in parts))
    others = union(factor for factors in across for factor in factors)
    if not any(along):
        return masked_by(values, others)

    wholes = [joined(factors) for factors in along if factors]
    axes = [name for name in first.axes if any(name in factor.axes for factor in wholes)]
    pieces = []
    for x, factors in zip(parts, along):
        extents = {name: x.extents[name] for name in axes}
        everywhere = build.full(tuple(extents.values()), True, "bool")
        pieces.append(joined(factors).broadcast(extents) if factors else everywhere)
    node = p.Concat(axes.index(axis))(*pieces)
    steps = frozenset().union(*(factor.steps for factor in wholes))
    role = joint_role(wholes)
    if axis not in steps:
        packed = wholes[0].packed if len({factor.packed for factor in wholes}) == 1 else None
        factor = Factor(node, tuple(axes), steps, packed, role=role)
        return masked_by(values, union([*others, factor]))

    # Side by side, the steps are in order already. Closing the gaps lines them up with others.
    factor = Factor(node, tuple(axes), steps, home=wholes[0].home or wholes[0], role=role)
    rows = RaggedRows(Tensor(values.node, values.axes, (*others, factor)), axis)
    room: Size = 0
    for x in parts:
        room += larger(RaggedRows(x, axis).room, 0) if has_steps(x, axis) else x.extents[axis]
    return rows.new_length(rows.read(iota(axis, larger(room, 1))), rows.count, room)
