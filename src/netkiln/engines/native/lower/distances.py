"""Squared distances between all pairs of two sets, and their gradients, as matrix products.

|a - b|^2 = |a|^2 + |b|^2 - 2 a.b takes half the instructions, but cancels where a is close to b. So
both sets are moved to a common center, and the pairs that still cancel, or that are not finite, sum
their true differences instead. Each pair decides that for itself. Mending a pair is slow, so where
a sample of one set shows that many will be near, all pairs sum their differences at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from netkiln.engines.native import tuning
from netkiln.engines.native.expression import RARELY
from netkiln.engines.native.kernels import Bucket
from netkiln.engines.native.lower.storage import Merge, laid_out
from netkiln.ir import build, control
from netkiln.ir import primitives as p
from netkiln.ir.build import apply
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, Primitive, Type, next_serial, ordered, rewrite
from netkiln.ir.sizes import Shape, Size, product

Axes: TypeAlias = tuple[int, ...]
"""Axes of the array of all differences."""


class Rarely(p.Elementwise):
    """The second operand where the first holds, which is seldom, and zero elsewhere."""

    def infer(self, *operands: Node) -> Type:
        return operands[1].type


class _Gaps(p.Elementwise):
    """Differences that stay so, when the branch that holds them is lowered in its turn."""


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
    if {*features} != {*left} & {*right} or len({*left, *right}) < gap.rank:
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
        self.sums: dict[_Placed, list[Node]] = {}
        self.everything = tuple(range(gap.rank))
        self.pairs = _without(self.everything, features)
        self.sides = left, right = [_source(x) for x in gap.operands]
        self.own = [_without(left.axes, right.axes), _without(right.axes, left.axes)]
        self.counts = [product(self.shape[axis] for axis in own) for own in self.own]
        # A set of fixed size holds no examples, whose results so stay independent of each other.
        steady = 0 if [isinstance(count, int) for count in self.counts] == [True, False] else 1
        center = self.mean(steady)

        def moved(side: _Placed) -> _Placed:
            return self.applied("subtract", side.axes, side, center)

        self.moved = [_finite_or_zero(moved(side)) for side in self.sides]
        norms = [self.dot(x, x, features) for x in map(moved, self.sides)]
        self.is_crowded = self.crowds(steady)

        start = next_serial()
        products = self.dot(self.moved[0], self.moved[1], features).node
        expanded = _from_products(self.applied("add", self.pairs, *norms).node, products)
        gaps = self.gaps(self.sides)
        plain = build.reduce("add", apply("multiply", gaps, gaps), features)
        none_near = build.zeros_like(expanded[1])
        squares, self.is_near = control.cond(self.is_crowded, [plain, none_near], expanded, start)

        start = next_serial()
        gaps = self.gaps([*map(self.with_features_last, self.sides)])
        exact = self.rare_sum(self.is_near, apply("multiply", gaps, gaps), features)
        mended = apply("where", self.is_near, exact, squares)
        (self.squares,) = control.cond(_any(self.is_near), [mended], [squares], start)

    def crowds(self, side: int) -> Node:
        """Whether many pairs are near among some points from all over this set."""
        size, rest = tuning.SAMPLED_POINTS, tuple(self.shape[axis] for axis in self.features)
        rows = self.moved[side].on((*self.own[side], *self.features), self.shape)
        picks = _scattered(size, self.counts[side])
        points = p.Gather(0)(Merge((self.counts[side], *rest))(rows), picks)
        inner = range(2, 2 + len(rest))
        a, b = (build.broadcast(points, (size, size, *rest), (axis, *inner)) for axis in (0, 1))
        products = build.reduce("add", apply("multiply", a, b), inner)
        norms = build.reduce("add", apply("multiply", points, points), range(1, points.rank))

        def for_pairs(function: str, x: Node) -> Node:
            return apply(function, *(build.broadcast(x, (size, size), [axis]) for axis in (0, 1)))

        _, is_near = _from_products(for_pairs("add", norms), products)
        counts = build.cast(apply("and", is_near, for_pairs("not_equal", picks)), "float32")
        return apply("less", tuning.CROWDED * size**2, build.reduce("add", counts, (0, 1)))

    def weighted_sum(self, weights: _Placed, summed: Axes) -> Node | None:
        """The differences times a weight for each pair, summed over one set: a gradient."""
        side = next((n for n, own in enumerate(self.own) if {*own} == {*summed}), None)
        if side is None or not {*weights.axes} <= {*self.pairs}:
            return None
        if weights not in self.sums:  # one that nothing reads is dropped later
            *near, far = self.parted(weights.on(self.pairs, self.shape))
            start, spread = next_serial(), _Placed(far, self.pairs).on(self.everything, self.shape)
            terms = (apply("multiply", spread, self.gaps(self.sides)) for _ in self.own)
            plain = [build.reduce("add", x, own) for x, own in zip(terms, self.own)]
            expanded = [self.far_sum(far, n) for n in (0, 1)]
            sums = control.cond(self.is_crowded, plain, expanded, start)
            self.sums[weights] = [apply("add", *parts) for parts in zip(sums, near)]
        return self.sums[weights][side]

    def far_sum(self, weights: Node, side: int) -> Node:
        far, summed = _Placed(weights, self.pairs), self.own[side]
        kept = _without(self.everything, summed)
        terms = [self.applied("multiply", kept, self.moved[1 - side], far.summed(summed))]
        terms.insert(side, self.dot(far, self.moved[side], summed))
        return self.applied("subtract", kept, *terms).node

    def parted(self, weights: Node) -> list[Node]:
        """What the near pairs add to the sum over each set, and the weights of the other pairs."""
        is_exact = apply("or", self.is_near, apply("not", _is_finite(weights)))
        start, sums = next_serial(), []
        spread = _Placed(weights, self.pairs).on(self.everything, self.shape)
        sides = [*map(self.with_features_last, self.sides)]
        for own in self.own:
            kept = _without(self.everything, own)
            total = self.rare_sum(is_exact, apply("multiply", spread, self.gaps(sides)), own)
            sums.append(self.with_features_last(_Placed(total, kept)).on(kept, self.shape))
        then = [*sums, apply("where", is_exact, 0, weights)]
        return control.cond(_any(is_exact), then, [*map(build.zeros_like, sums), weights], start)

    def gaps(self, sides: Sequence[_Placed]) -> Node:
        return _Gaps("subtract")(*(x.on(self.everything, self.shape) for x in sides))

    def mean(self, side: int) -> _Placed:
        total, axes = self.sides[side].summed(self.own[side])
        count = p.SizeOf(self.counts[side])()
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


def _scattered(size: int, count: Size) -> Node:
    """Indices below `count`, by a hash: even strides might fall into step with the data's order."""
    number = p.Iota(size, "int64")()
    cubes = apply("multiply", apply("multiply", number, number), number)
    fraction = apply("and", apply("multiply", cubes, 40503), 2**16 - 1)
    counts = build.broadcast(p.SizeOf(count)(), (size,), ())
    return apply("shift_right", apply("multiply", fraction, counts), 16)


def _from_products(scale: Node, products: Node) -> tuple[Node, Node]:
    """Squared distances from the sums of squared norms, and where they cannot be trusted."""
    squares = apply("subtract", scale, apply("multiply", products, 2))
    is_sound = apply("less", apply("multiply", scale, tuning.CANCELLATION), squares)
    return squares, apply("not", is_sound)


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
