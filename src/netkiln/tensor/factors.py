"""A mask as a set of bool factors over named axes, and how factors combine and change axes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from netkiln.data.axes import FIXED_AXES
from netkiln.data.padding import Role
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Region
from netkiln.ir.sizes import Shape, Size, product
from netkiln.tensor.trace import once_per_trace

Factors: TypeAlias = "tuple[Factor, ...]"


class Fold(NamedTuple):
    """A factor before a merge: its other axes, then the merged ones, and the sizes of those."""

    factor: Factor
    axes: tuple[str, ...]
    shape: Shape


@dataclass(frozen=True)
class Factor:
    """One condition on positions, over just the axes that it depends on."""

    node: Node
    axes: tuple[str, ...]
    steps: frozenset[str] = field(compare=False)
    """The axes along which a row is its valid positions in order, wherever they lie."""
    packed: str | None = field(default=None, compare=False)
    """An axis along which the valid positions are known to come first."""
    room: Size | None = field(default=None, compare=False)
    """The size that the packed axis would have if sizes could fall below one."""
    home: Factor | None = field(default=None, compare=False)
    """The mask that this one was derived from, which says where the steps first lay."""
    fold: Fold | None = field(default=None, compare=False)
    role: Role = field(default=Role.HOLES, compare=False)
    whole: tuple[Factor, str, tuple[str, ...]] | None = field(default=None, compare=False)
    """The factor before a split, the axis that was split, and its parts."""

    @property
    def extents(self) -> dict[str, Size]:
        return dict(zip(self.axes, self.node.shape))

    def broadcast(self, extents: Mapping[str, Size]) -> Node:
        return build.broadcast(
            self.node, tuple(extents.values()), map(list(extents).index, self.axes)
        )

    def renamed(self, names: Mapping[str, str]) -> Factor:
        return replace(
            self,
            axes=tuple(names.get(axis, axis) for axis in self.axes),
            steps=frozenset(names.get(axis, axis) for axis in self.steps),
            packed=self.packed and names.get(self.packed, self.packed),
            home=self.home and self.home.renamed(names),
            whole=None,
        )

    def remade(self, node: Node, axes: Iterable[str]) -> Factor:
        """This factor after a change that left the order within each row as it was."""
        axes = tuple(axes)
        packed, room = (self.packed, self.room) if self.packed in axes else (None, None)
        return Factor(node, axes, self.steps.intersection(axes), packed, room, role=self.role)

    def any(self, axes: Collection[str]) -> Factor:
        """Whether any position along the axes is valid."""
        indices = tuple(index for index, axis in enumerate(self.axes) if axis in axes)
        if not indices:
            return self
        return self.remade(_any(self.node, indices), (a for a in self.axes if a not in axes))

    def implies(self, other: Factor) -> bool:
        return self.any(set(self.axes) - set(other.axes)) == other

    def merged(self, parts: Mapping[str, Size], name: str) -> Factor:
        if parts.keys().isdisjoint(self.axes):
            return self
        if self.whole and self.whole[1:] == (name, tuple(parts)):
            whole = self.whole[0]
            sizes = whole.extents | {name: product(parts.values())}
            return replace(whole, node=build.reshape(whole.node, tuple(sizes.values())))
        others = {axis: size for axis, size in self.extents.items() if axis not in parts}
        shape = (*others.values(), product(parts.values()))
        node = build.reshape(self.broadcast({**others, **parts}), shape)
        has_steps = name not in FIXED_AXES and self.steps >= parts.keys() & self.axes
        stays_packed = self.packed in others
        return Factor(
            node,
            (*others, name),
            self.steps.intersection(others) | ({name} if has_steps else set()),
            self.packed if stays_packed else None,
            self.room if stays_packed else None,
            self.home.merged(parts, name) if self.home and stays_packed else None,
            Fold(self, (*others, *parts), tuple(parts.values())),
            self.role,
        )

    def is_fold(self, axis: str, shape: Shape) -> bool:
        """Whether the axis was merged from axes of these sizes."""
        return self.fold is not None and self.axes[-1] == axis and self.fold.shape == shape

    def split(self, axis: str, parts: Mapping[str, Size]) -> Factor:
        if axis not in self.axes:
            return self
        if self.fold and self.is_fold(axis, tuple(parts.values())):
            return self.fold.factor.renamed(dict(zip(self.fold.axes, (*self.axes[:-1], *parts))))
        others = {name: size for name, size in self.extents.items() if name != axis}
        extents = {**others, **parts}
        last = self.broadcast({**others, axis: self.extents[axis]})
        steps = parts.keys() - FIXED_AXES if axis in self.steps else parts.keys() & {"T"}
        stays_packed = self.packed in others
        return Factor(
            build.reshape(last, tuple(extents.values())),
            tuple(extents),
            self.steps.intersection(others).union(steps),
            self.packed if stays_packed else None,
            self.room if stays_packed else None,
            self.home.split(axis, parts) if self.home and stays_packed else None,
            role=self.role,
            whole=(self, axis, tuple(parts)),
        )


def new_factor(
    node: Node, axes: Iterable[str], packed: str | None = None, role: Role = Role.PADDING
) -> Factor:
    axes = tuple(axes)
    has_rows = "C" not in axes  # a mask for each feature marks missing values
    return Factor(
        node, axes, frozenset(axes) - FIXED_AXES, packed, role=role if has_rows else Role.HOLES
    )


def joint_role(factors: Iterable[Factor]) -> Role:
    """Padding with holes in it is no longer as long as the row that came in."""
    roles = {factor.role for factor in factors if factor.steps} or {Role.HOLES}
    return max(min(roles), min(max(roles), Role.MARKS))


def union(factors: Iterable[Factor]) -> Factors:
    """The factors, but for those that another is known to imply."""
    kept: list[Factor] = []
    for factor in factors:
        if not any(other.implies(factor) for other in kept):
            kept = [*(other for other in kept if not factor.implies(other)), factor]
    return tuple(kept)


def missing(factors: Iterable[Factor], known: Factors) -> Factors:
    return tuple(factor for factor in factors if not any(x.implies(factor) for x in known))


def partition(factors: Factors, axes: Collection[str]) -> tuple[Factors, Factors]:
    """The factors that vary along any of the axes, and the rest."""
    touching = tuple(factor for factor in factors if any(axis in axes for axis in factor.axes))
    return touching, tuple(factor for factor in factors if factor not in touching)


def joined(factors: Factors) -> Factor:
    """One factor that holds where all of these do."""
    return factors[0] if len(factors) == 1 else _joined(factors)


@once_per_trace
def _joined(factors: Factors) -> Factor:
    extents = {axis: size for factor in factors for axis, size in factor.extents.items()}
    node = functools.reduce(p.Elementwise("and"), (factor.broadcast(extents) for factor in factors))
    steps = frozenset().union(*(factor.steps for factor in factors))
    packed = factors[0].packed if len({factor.packed for factor in factors}) == 1 else None
    room = next((x.room for x in factors if packed and x.room is not None), None)
    homes = tuple(dict.fromkeys(factor.home or factor for factor in factors))
    sizes = {item for home in homes for item in home.extents.items()}
    has_home = homes != factors and len(sizes) == len(dict(sizes))
    home = joined(homes) if has_home else None
    return Factor(node, tuple(extents), steps, packed, room, home, role=joint_role(factors))


def eliminated(factors: Factors, axes: Collection[str]) -> Factors:
    """The mask after a reduction: valid where anything valid went in. A total is always valid."""
    touching, rest = partition(factors, axes)
    if not touching:
        return factors
    remainder = joined(touching).any(axes)
    return union([*rest, remainder]) if remainder.axes else rest


def selected(node: Node, axes: Iterable[str], factors: Factors, fill: Node | float = 0) -> Node:
    """`fill` where a factor fails, and a cotangent of zero. The factors are never joined."""
    extents = dict(zip(axes, node.shape))
    for factor in factors:
        node = build.apply("where", factor.broadcast(extents), node, fill)
    return node


@once_per_trace
def masks_read() -> dict[tuple[Node, tuple[str, ...]], Factors]:
    """What each result of `ops.valid` stands for, so that its padding is still known as such."""
    return {}


@once_per_trace
def _any(node: Node, indices: tuple[int, ...]) -> Node:
    return build.reduce("maximum", node, indices)


@once_per_trace
def ranks(valid: Node, index: int) -> Node:
    """How many valid positions lie before each one along an axis."""
    order = [index, *(axis for axis in range(valid.rank) if axis != index)]
    ones = build.transpose(build.cast(valid, "int32"), order)
    seen, step = (build.parameter(ones.shape[1:], "int32") for _ in range(2))
    body = Region((seen, step), (build.apply("add", seen, step), seen))
    _, stacked = p.Scan(body, ones.shape[0], 1, 1).results(build.zeros_like(seen), ones)
    return build.broadcast(stacked, valid.shape, order)
