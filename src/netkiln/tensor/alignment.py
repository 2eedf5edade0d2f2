"""Aligning the valid steps of tensors that are padded differently.

`Tensor`'s operators call this, so it is written on their base class, with `Unmasked` arithmetic.
Masks are compared from the outside in: first the padding that tensors came with, then the padding
that layers marked. Equal computations cost nothing, and packed masks a comparison of lengths.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from netkiln.data.padding import Role
from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import INTEGERS
from netkiln.ir.numbering import Numbering
from netkiln.ir.sizes import Size, product
from netkiln.tensor.control import check
from netkiln.tensor.factors import (
    Factor,
    Factors,
    joined,
    masks_read,
    missing,
    new_factor,
    partition,
    ranks,
    selected,
    union,
)
from netkiln.tensor.named import (
    Named,
    apply_by_position,
    broadcast_node,
    joint_extents,
    where_by_position,
)
from netkiln.tensor.trace import once_per_trace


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
        numbers = broadcast_node(self.ranks, extents)
        order = build.scatter_add(places, numbers, len(extents) - 1, self.size)
        return Unmasked(order, tuple(extents)).gather(steps, self.axis)


_pairs_steps = ContextVar("netkiln.pairs_steps", default=True)


def paired(tensors: Sequence[Named], but: Collection[str] = ()) -> list[Named]:
    """The tensors, each with its steps where those before it have theirs."""
    results: list[Named] = []
    for x in tensors:
        for earlier in results if _pairs_steps.get() else ():
            for axis in x.axes:
                x = _paired_within(earlier, x, axis, but)
            for axis in x.axes:
                while levels := _differing(earlier, x, axis, but):
                    x = _Pair(earlier, x, axis, *levels).as_operand()
        results.append(x)
    return results


def paired_validity(x: Named, other: Named, but: Collection[str]) -> Named:
    """x, which has no mask. If it comes from `ops.valid`, its steps go where the other's lie."""
    source = x.node
    while isinstance(source.op, p.Cast | p.Elementwise) and len(source.operands) == 1:
        (source,) = source.operands
    padding = tuple(f for f in masks_read().get((source, x.axes), ()) if f.role > Role.HOLES)
    padded = Named(x.node, x.axes, padding)
    moved = paired([other, padded], but)[1] if padding else padded
    return x if moved is padded else moved


def _paired_within(a: Named, b: Named, axis: str, but: Collection[str]) -> Named:
    """b with its steps where a has them, if both have merged padded steps into this axis."""
    ours, theirs = _merged_parts(a, axis), _merged_parts(b, axis)
    if axis in but or not ours or list(ours) != list(theirs) or a.factors == b.factors:
        return b
    taken = {*a.axes, *b.axes} - {axis}
    names = [f"{axis}_{part}" if part in taken else part for part in ours]
    ours, theirs = dict(zip(names, ours.values())), dict(zip(names, theirs.values()))
    first, second = _unmerged(a, axis, ours), _unmerged(b, axis, theirs)
    unlike = (part for part in names if ours[part] != theirs[part])
    if not all(padding_of(first, part) or _merged_parts(first, part) for part in unlike):
        return b
    moved = paired([first, second], but)[1]
    if moved is second:
        return b
    others = {name: size for name, size in moved.extents.items() if name not in ours}
    parts = {part: moved.extents[part] for part in names}
    node = build.reshape(
        broadcast_node(moved, others | parts), (*others.values(), product(parts.values()))
    )
    known = dict(zip(first.factors, a.factors))
    factors = tuple(known.get(x) or x.merged(parts, axis) for x in moved.factors)
    order = [*b.axes, *(name for name in others if name not in b.axes)]
    return Named(Unmasked(node, [*others, axis]).transpose(*order).node, order, factors)


def _merged_parts(x: Named, axis: str) -> dict[str, Size]:
    """The axes that were merged into this one, if padding lies within it but not along it."""
    for factor in x.factors:
        fold = factor.fold
        if fold and factor.role > Role.HOLES and factor.axes[-1] == axis not in factor.steps:
            return dict(zip(fold.axes[-len(fold.shape) :], fold.shape))
    return {}


def _unmerged(x: Named, axis: str, parts: Mapping[str, Size]) -> Named:
    sizes = list(x.extents.items())
    extents = dict([*sizes[: x.index(axis)], *parts.items(), *sizes[x.index(axis) + 1 :]])
    factors = tuple(factor.split(axis, parts) for factor in x.factors)
    return Named(build.reshape(x.node, tuple(extents.values())), tuple(extents), factors)


def paired_target(target: Named, output: Named, what: str) -> Named:
    """The target with its steps where the output has them. Its own mask may leave some out."""
    for axis in (axis for axis in target.axes if axis in output.axes):
        if levels := _differing(output, target, axis, ["C"]):
            target = _Pair(output, target, axis, *levels).as_target(what)
        elif listed := tuple(x for x in padding_of(target, axis) if x.role is Role.LIST):
            target = _as_whole_list(target, output, axis, listed, what)
        elif not any(axis in x.steps for x in target.factors):
            _refuse_unknown_places(output, axis, what)
    return target


def packed(x: Named, padding: Factors, axis: str) -> Named:
    """x with the steps that this padding leaves at the front of each row, and no others."""
    rows = _rows(padding, axis)
    x = paired([Named(rows.factor.node, rows.factor.axes, padding), x])[1]
    front, home = rows.count > rows.positions, rows.factor.home or rows.factor
    factor = replace(new_factor(front.node, front.axes, axis, rows.factor.role), home=home)
    return _rearranged(x, padding, rows.places(rows.positions), factor, axis)


def for_split(x: Named, axis: str, before: Size, after: Size) -> Named:
    """x such that a split into (before, the rest, after) by place splits each row's own steps."""
    padding = padding_of(x, axis)
    if not padding or before * after == 1:
        return x
    rows = _rows(padding, axis)
    if before == 1:
        return x if rows.is_packed else packed(x, padding, axis)
    parts, unit, room = map(Unmasked.of_size, (before, before * after, rows.size))
    message = f"Cannot split an example of {{count}} steps along {axis} by {{unit}}."
    check(rows.count % unit == 0, message, ShapeError, count=rows.count, unit=unit)
    length, stride = rows.count // parts, room // parts
    part, step = rows.positions // stride, rows.positions % stride
    valid = length > step
    factor = new_factor(valid.node, valid.axes, role=rows.factor.role)
    return _rearranged(x, padding, rows.places(length * part + step), factor, axis)


def _rearranged(x: Named, padding: Factors, places: Unmasked, new: Factor, axis: str) -> Named:
    along, across = partition(x.factors, [axis])
    moved = (Unmasked.of(factor).gather(places, axis) for factor in missing(along, padding))
    holes = [new_factor(y.node, y.axes, role=Role.HOLES) for y in moved]
    return Unmasked.of(x).gather(places, axis).transpose(*x.axes).masked([*across, new, *holes])


@contextmanager
def by_place() -> Iterator[None]:
    """Trace as if all tensors were padded alike, to see what a model does with a single row."""
    token = _pairs_steps.set(False)
    try:
        yield
    finally:
        _pairs_steps.reset(token)


@once_per_trace
def _numbering() -> Numbering:
    return Numbering()


def padding_of(x: Named, axis: str, but: Collection[str] = ()) -> Factors:
    """The factors that say which places along the axis are a row's steps."""
    return tuple(
        factor
        for factor in x.factors
        if factor.role > Role.HOLES and factor.steps == {axis} and not set(factor.axes) & set(but)
    )


def _differing(
    a: Named, b: Named, axis: str, but: Collection[str]
) -> tuple[Factors, Factors, Factors] | None:
    """The outermost padding that only a has, that only b has, and all that both have."""
    left, right = padding_of(a, axis, but), padding_of(b, axis, but)
    if not left or not right or left == right:
        return None
    numbers = _numbering()
    keys = {x: (numbers[x.node], x.axes) for x in (*left, *right)}
    common = {keys[x] for x in left} & {keys[x] for x in right}
    shared = tuple(x for x in right if keys[x] in common)
    left, right = (tuple(x for x in own if keys[x] not in common) for own in (left, right))
    outer = [tuple(x for x in own if x.role > Role.MARKS) for own in (left, right)]
    left, right = outer if all(outer) else (left, right)
    return (left, right, shared) if left and right else None


class _Pair:
    """Two tensors whose padding along an axis may differ. b moves, and a stays."""

    def __init__(
        self, a: Named, b: Named, axis: str, left: Factors, right: Factors, shared: Factors
    ) -> None:
        self.a, self.b, self.axis = a, b, axis
        self.left, self.right, self.shared = left, right, shared
        self.ours, self.theirs = (_rows((*own, *shared), axis) for own in (left, right))
        self.agree = self.ours.count == self.theirs.count
        for rows, own in ((self.ours, left), (self.theirs, right)):
            if any(x.home for x in own):  # a row that is too short for a window is no error
                self.agree |= rows.count == 0

    def as_operand(self) -> Named:
        message = (
            f"An example has {{a}} steps along {self.axis} in {self.a}, but {{b}} in {self.b}. "
            "Steps pair up in order, so their numbers must agree. To go by place, drop one mask "
            "with nk.ops.unmask."
        )
        roles = joined(self.left).role, joined(self.right).role
        if min(roles) > Role.MARKS or max(roles) == Role.MARKS:
            self._check(self.agree, message)
            return self._moved()
        # A layer may have marked the other's padding, or some of the steps within it.
        extra, lacking = self._surplus()
        self._check(self.agree | ~(lacking if roles[0] == Role.MARKS else extra), message)
        return self._moved(~self.agree)

    def as_target(self, what: str) -> Named:
        message, (extra, lacking) = _mismatch(self.axis, what), self._surplus()
        if joined(self.right).role is Role.LIST:
            if joined(self.left).role > Role.MARKS:
                self._check(self.ours.count == self.theirs.count, message)
                return self._moved()
            self._check(self.agree | ~lacking, message)
            return self._moved(~self.agree)
        stays, fits = ~self.agree, self.agree | ~extra | ~lacking
        if self.ours.is_packed and not self.theirs.is_packed:
            # Gaps and other counts together show a mask that chooses among the output's places.
            chooses = (stays & (self.theirs.count > 0)).any() & _has_gaps(self.theirs).any()
            chooses &= self._same_room()
            stays, fits = stays | chooses, fits | chooses
        self._check(fits, message)
        return self._moved(stays)

    def _same_room(self) -> Unmasked:
        return Unmasked.of_size(self.ours.size - self.theirs.size) == 0

    def _surplus(self) -> tuple[Unmasked, Unmasked]:
        """For each row, whether b has a step where a has none, and whether it lacks one of a's."""
        ours, theirs = self.ours.valid, self._at(self.theirs.valid, None)
        unlike = ~self._same_room()
        return (theirs & ~ours).any(self.axis) | unlike, (ours & ~theirs).any(self.axis) | unlike

    def _check(self, fits: Unmasked, message: str) -> None:
        others = (x for y in (self.a, self.b) for x in y.factors if set(x.axes) <= set(fits.axes))
        check(fits.masked(others), message, ShapeError, a=self.ours.count, b=self.theirs.count)

    def _at(self, x: Unmasked, places: Unmasked | None) -> Unmasked:
        """x, which lies as b does, at these places, or else at the first ones."""
        if places is None and self.ours.size == self.theirs.size:
            return x
        return x.gather(self.ours.positions if places is None else places, self.axis)

    def _moved(self, stays: Unmasked | None = None) -> Named:
        """b with the padding of a. Rows that stay keep their own as holes within it."""
        ours, theirs, places = self.ours, self.theirs, None
        if not (ours.is_packed and theirs.is_packed) and not self._share_a_home():
            places = theirs.places(ours.ranks)
            if stays is not None:
                places = stays.where(ours.positions, places)

        def follow(factor: Factor) -> Factor:
            valid = self._at(Unmasked.of(factor), places)
            role = Role.HOLES if factor in self.right else factor.role
            if valid.node is factor.node:
                return replace(factor, role=role)
            return Factor(valid.node, valid.axes, factor.steps, role=role)

        along, across = partition(self.b.factors, [self.axis])
        done = (*self.shared, *self.right) if stays is None else self.shared
        kept = [follow(x) for x in along if x not in done]
        if any(x.home for x in self.right):
            kept.append(theirs.factor.any([self.axis]))
        values = self._at(Unmasked.of(self.b), places)
        rows = {k: size for k, size in ours.factor.extents.items() if k not in values.axes}
        values = values.broadcast(values.extents | rows)
        return values.masked([*across, *self.shared, *self.left, *kept])

    def _share_a_home(self) -> bool:
        """Whether the steps of both have gone back to the places that they first had."""
        a, b = self.ours.factor, self.theirs.factor
        return not a.packed and not b.packed and (a.home or a) == (b.home or b)


def _rows(factors: Factors, axis: str) -> RowLayout:
    return RowLayout(joined(factors), axis)


def _has_gaps(rows: RowLayout) -> Unmasked:
    last = rows.valid.where(rows.positions, -1).reduce("maximum", rows.axis)
    return (rows.valid & (rows.positions <= last - rows.count)).any(rows.axis)


def _mismatch(axis: str, what: str) -> str:
    return (
        f"An example has an output of {{a}} along {axis}, but a {what} of {{b}}. Give each step "
        "its value, or leave steps out with an nk.Masked that is padded as the output is."
    )


def _as_whole_list(target: Named, output: Named, axis: str, own: Factors, what: str) -> Named:
    """A list for an output without padding: a value for each place, or for each valid one."""
    holes = tuple(x for x in output.factors if x.steps == {axis} and "C" not in x.axes)
    if holes:
        marks = tuple(replace(x, role=Role.MARKS) for x in holes)
        return _Pair(output, target, axis, marks, own, ()).as_target(what)
    wanted, given = Unmasked.of_size(output.extents[axis]), _rows(own, axis).count
    check(wanted == given, _mismatch(axis, what), ShapeError, a=wanted, b=given)
    return Named(target.node, target.axes, tuple(x for x in target.factors if x not in own))


def _refuse_unknown_places(output: Named, axis: str, what: str) -> None:
    """Without a mask, a target may be padded as the output is, or as the input was."""
    for factor in padding_of(output, axis):
        home = factor.home
        if factor.packed == axis and home and home.packed != axis and axis in home.steps:
            first, valid = RowLayout(home, axis), Unmasked.of(factor)
            is_right_padded = (first.valid == (first.positions < first.count)).all(axis)
            is_full, is_empty = valid.all(axis), ~valid.any(axis)
            message = (
                f"The input has padding before some of its steps, and the model changes their "
                f"number along {axis}, so it is unknown where those of the {what} lie. Pass it as "
                "a list, or as an nk.Masked."
            )
            check(is_right_padded | is_full | is_empty, message, ShapeError)
