"""Squared distances between all pairs of two sets, and their gradients, as matrix products.

|a - b|^2 = |a|^2 + |b|^2 - 2 a.b takes half the instructions, but cancels where a is close to b. So
both sets are moved to a common center, and the pairs that still cancel, or that are not finite, sum
their true differences instead. Each pair decides that for itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from netkiln.engines.native import tuning
from netkiln.engines.native.expression import RARELY
from netkiln.engines.native.kernels import Bucket
from netkiln.engines.native.lower.storage import laid_out
from netkiln.ir import build, control
from netkiln.ir import primitives as p
from netkiln.ir.build import apply
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, Primitive, Type, next_serial, ordered, rewrite
from netkiln.ir.sizes import Shape, product

Axes: TypeAlias = tuple[int, ...]
"""Axes of the array of all differences."""


class Rarely(p.Elementwise):
    """The second operand where the first holds, which is seldom, and zero elsewhere."""

    def infer(self, *operands: Node) -> Type:
        return operands[1].type


class _Placed(NamedTuple):
    """A node, and which axes it has."""

    node: Node
    axes: Axes

    def on(self, axes: Axes, shape: Shape) -> Node:
        return build.broadcast(self.node, tuple(shape[a] for a in axes), map(axes.index, self.axes))

    def summed(self, axes: Axes) -> _Placed:
        total = build.reduce("add", self.node, map(self.axes.index, axes))
        return _Placed(total, _without(self.axes, axes))


def with_expanded_distances(
    roots: Sequence[Node], given: Sequence[Node], bucket: Bucket
) -> list[Node]:
    """Equal roots, up to rounding."""
    expansions: dict[Node, _Expansion] = {}

    def make(op: Primitive, operands: tuple[Node, ...]) -> Node:
        node = Node(op, operands)
        if found := _large_distances(node, bucket):
            expansions[found[0]] = _Expansion(*found)
            return expansions[found[0]].squares
        factors, summed = _as_sum_of_products(node)
        for gap, weights in zip(factors, reversed(factors)):
            if gap in expansions and isinstance(weights.op, p.Broadcast):
                return expansions[gap].weighted_sum(_source(weights), summed) or node
        return node

    if not any(_large_distances(node, bucket) for node in ordered(roots)):
        return list(roots)
    made = rewrite(roots, dict(zip(given, given)), make)
    return [made[x] for x in roots]


def _as_sum_of_products(node: Node) -> tuple[Sequence[Node], Axes]:
    """Its two factors, of one shape, and the axes that are summed; or nothing."""
    match node.op:
        case p.Reduce("add", axes) if node.operands[0].op == p.FUNCTIONS["multiply"]:
            return node.operands[0].operands, axes
    return (), ()


def _large_distances(node: Node, bucket: Bucket) -> tuple[Node, Axes] | None:
    """The differences whose squares it sums, and over which axes, if a product would pay."""
    factors, features = _as_sum_of_products(node)
    if len(set(factors)) != 1 or node.dtype not in FLOATS:
        return None
    gap = factors[0]
    views = [x.op.axes for x in gap.operands if isinstance(x.op, p.Broadcast)]
    if gap.op != p.FUNCTIONS["subtract"] or len(views) < 2:
        return None
    left, right = views
    if not {*features} <= {*left} & {*right} or len({*left, *right}) < gap.rank:
        return None
    terms, *points = (
        bucket.most(product(gap.shape[axis] for axis in axes))
        for axes in (features, _without(left, right), _without(right, left))
    )
    extra = tuning.TERMS_A_PAIR / terms + sum(tuning.PAIRS_A_POINT / count for count in points)
    is_large = terms * bucket.most(product(node.shape)) >= tuning.WORTH_EXPANDING
    return (gap, features) if extra < 1 and is_large else None


class _Expansion:
    def __init__(self, gap: Node, features: Axes) -> None:
        self.shape, self.features = gap.shape, features
        self.parts: dict[_Placed, list[Node]] = {}
        self.everything = tuple(range(gap.rank))
        self.pairs = _without(self.everything, features)
        self.sides = left, right = [_source(x) for x in gap.operands]
        self.own = [_without(left.axes, right.axes), _without(right.axes, left.axes)]
        # A set of fixed size holds no examples, whose results so stay independent of each other.
        fixed = [all(isinstance(self.shape[axis], int) for axis in own) for own in self.own]
        center = self.mean(0 if fixed == [True, False] else 1)

        def moved(side: _Placed) -> _Placed:
            return self.applied("subtract", side.axes, side, center)

        self.moved = [_finite_or_zero(moved(side)) for side in self.sides]
        norms = (self.dot(x, x, features) for x in map(moved, self.sides))
        scale = self.applied("add", self.pairs, *norms).node
        products = self.dot(self.moved[0], self.moved[1], features).node
        expanded = apply("subtract", scale, apply("multiply", products, 2))
        is_sound = apply("less", apply("multiply", scale, tuning.CANCELLATION), expanded)
        self.is_near = apply("not", is_sound)

        start = next_serial()
        gaps = self.applied("subtract", self.everything, *map(self.with_features_last, self.sides))
        exact = self.rare_sum(self.is_near, apply("multiply", gaps.node, gaps.node), features)
        mended = apply("where", self.is_near, exact, expanded)
        (self.squares,) = control.cond(_any(self.is_near), [mended], [expanded], start)

    def weighted_sum(self, weights: _Placed, summed: Axes) -> Node | None:
        """The differences times a weight for each pair, summed over one set: a gradient."""
        side = next((n for n, own in enumerate(self.own) if {*own} == {*summed}), None)
        if side is None or not {*weights.axes} <= {*self.pairs}:
            return None
        if weights not in self.parts:
            self.parts[weights] = self.parted(weights.on(self.pairs, self.shape))
        kept = _without(self.everything, summed)
        far = _Placed(self.parts[weights][-1], self.pairs)
        terms = [self.applied("multiply", kept, self.moved[1 - side], far.summed(summed))]
        terms.insert(side, self.dot(far, self.moved[side], summed))
        return apply("add", self.applied("subtract", kept, *terms).node, self.parts[weights][side])

    def parted(self, weights: Node) -> list[Node]:
        """What the near pairs add to the sum over each set, and the weights of the other pairs."""
        is_exact = apply("or", self.is_near, apply("not", _is_finite(weights)))
        start, sums = next_serial(), []
        spread = _Placed(weights, self.pairs).on(self.everything, self.shape)
        sides = [*map(self.with_features_last, self.sides)]
        for own in self.own:  # a sum that nothing reads is dropped later
            kept = _without(self.everything, own)
            gaps = self.applied("subtract", self.everything, *sides).node
            total = self.rare_sum(is_exact, apply("multiply", spread, gaps), own)
            sums.append(self.with_features_last(_Placed(total, kept)).on(kept, self.shape))
        then = [*sums, apply("where", is_exact, 0, weights)]
        return control.cond(_any(is_exact), then, [*map(build.zeros_like, sums), weights], start)

    def mean(self, side: int) -> _Placed:
        total, axes = self.sides[side].summed(self.own[side])
        count = p.SizeOf(product(self.shape[axis] for axis in self.own[side]))()
        divisor = build.broadcast(build.cast(count, total.dtype), total.shape, ())
        return _finite_or_zero(_Placed(apply("divide", total, divisor), axes))

    def applied(self, function: str, axes: Axes, *operands: _Placed) -> _Placed:
        return _Placed(apply(function, *(x.on(axes, self.shape) for x in operands)), axes)

    def dot(self, a: _Placed, b: _Placed, summed: Axes) -> _Placed:
        """It is no `Contract`, whose factors a lower precision would round."""
        return self.applied("multiply", tuple(sorted({*a.axes, *b.axes})), a, b).summed(summed)

    def with_features_last(self, x: _Placed) -> _Placed:
        """In memory, so that the work on one pair runs along vectors."""
        if x.axes[-1] in self.features:
            return x
        axes = (*_without(x.axes, self.features), *self.features)
        return _Placed(laid_out(x.on(axes, self.shape)), axes)

    def rare_sum(self, flags: Node, terms: Node, summed: Axes) -> Node:
        spread = _Placed(flags, self.pairs).on(self.everything, self.shape)
        return build.reduce("add", Rarely(RARELY)(spread, terms), summed)


def _source(view: Node) -> _Placed:
    assert isinstance(view.op, p.Broadcast)
    return _Placed(view.operands[0], view.op.axes)


def _without(axes: Axes, others: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in others)


def _is_finite(x: Node) -> Node:
    return apply("less", apply("abs", x), math.inf)


def _finite_or_zero(x: _Placed) -> _Placed:
    return x._replace(node=apply("where", _is_finite(x.node), x.node, 0))


def _any(flags: Node) -> Node:
    return build.reduce("maximum", flags, range(flags.rank))
