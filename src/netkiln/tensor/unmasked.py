"""Index arithmetic on named axes without masks, in which the alignment of masks is written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import INTEGERS
from netkiln.ir.sizes import Size
from netkiln.tensor.factors import Factor, ranks, selected, union
from netkiln.tensor.named import (
    Named,
    apply_by_position,
    broadcast_node,
    joint_extents,
    where_by_position,
)


def _operator(function: str, swap: bool = False) -> Callable[..., Unmasked]:
    return lambda *operands: Unmasked(*apply_by_position(function, operands, swap))


class Unmasked(Named):
    """A value without a mask. Its operators need no alignment, so they lie below `Tensor`'s."""

    __add__, __sub__, __mul__ = _operator("add"), _operator("subtract"), _operator("multiply")
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __and__, __or__, __invert__ = _operator("and"), _operator("or"), _operator("not")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__ = _operator("less", swap=True)
    __eq__ = _operator("equal")  # type: ignore[assignment]

    @classmethod
    def of(cls, x: Named | Factor) -> Unmasked:
        return cls(x.node, x.axes)

    @classmethod
    def of_size(cls, size: Size) -> Unmasked:
        return cls(p.SizeOf(size)(), ())

    def astype(self, dtype: str) -> Unmasked:
        return Unmasked(build.cast(self.node, dtype), self.axes)

    def reduce(self, function: str, *axes: str) -> Unmasked:
        names = self._chosen(axes)
        node = build.reduce(function, self.node, map(self.index, names))
        return Unmasked(node, [axis for axis in self.axes if axis not in names])

    def any(self, *axes: str) -> Unmasked:
        return self.reduce("maximum", *axes)

    def all(self, *axes: str) -> Unmasked:
        return self.reduce("minimum", *axes)

    def where(self, a: Unmasked, b: Unmasked | float) -> Unmasked:
        """a where this holds, else b."""
        return Unmasked(*where_by_position(self, a, b))

    def transpose(self, *axes: str) -> Unmasked:
        return Unmasked(build.transpose(self.node, list(map(self.index, axes))), axes)

    def broadcast(self, extents: Mapping[str, Size]) -> Unmasked:
        return Unmasked(broadcast_node(self, extents), tuple(extents))

    def gather(self, indices: Unmasked, axis: str) -> Unmasked:
        """Look up positions, clamped, along an axis. Other axes that both have pair up."""
        index = self.index(axis)
        shared = [name for name in self.axes if name in indices.axes and name != axis]
        own = [name for name in indices.axes if name not in shared]
        rest = [name for name in self.axes if name not in shared and name != axis]
        joint_extents(self.reduce("maximum", axis), indices)  # raises if shared sizes differ
        whole = indices if indices.dtype in INTEGERS else indices.astype("int64")
        operands = self.transpose(*shared, axis, *rest).node, whole.transpose(*shared, *own).node
        found = Unmasked(p.Gather(len(shared))(*operands), [*shared, *own, *rest])
        return found.transpose(*self.axes[:index], *own, *self.axes[index + 1 :])

    def masked(self, factors: Iterable[Factor]) -> Named:
        mask = union(factors)
        return Named(selected(self.node, self.axes, mask), self.axes, mask, zeroed=bool(mask))


class RowLayout:
    """Where a mask puts the valid steps of each row along one axis."""

    def __init__(self, factor: Factor, axis: str, order: Sequence[str] = ()) -> None:
        self.factor, self.axis, self.size = factor, axis, factor.extents[axis]
        self.valid, self.is_packed = Unmasked.of(factor), factor.packed == axis
        count = self.valid.astype("int64").reduce("add", axis)
        count = count.transpose(*(name for name in order or count.axes if name in count.axes))
        self.count = count.astype(build.index_dtype(self.size))
        """The number of steps in each row, with its axes in the given order."""

    @property
    def positions(self) -> Unmasked:
        return Unmasked(p.Iota(self.size, build.index_dtype(self.size))(), (self.axis,))

    @property
    def ranks(self) -> Unmasked:
        """At each valid position, the number of its step."""
        if self.is_packed:
            return self.positions
        return Unmasked(ranks(self.valid.node, self.valid.index(self.axis)), self.valid.axes)

    def places(self, steps: Unmasked) -> Unmasked:
        """The positions of the steps of these numbers."""
        if self.is_packed:
            return steps
        extents = {**self.count.extents, self.axis: self.size}
        places = broadcast_node(self.valid.where(self.positions, 0), extents)
        scatter = p.ScatterAdd(len(extents) - 1, self.size)
        order = scatter(places, broadcast_node(self.ranks, extents))
        return Unmasked(order, tuple(extents)).gather(steps, self.axis)
