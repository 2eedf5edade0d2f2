"""The instructions for an expression, at one point of a kernel's loops."""

from __future__ import annotations

from collections.abc import Mapping

from netkiln.engines.native.codegen import arithmetic
from netkiln.engines.native.codegen.builder import Value, constant
from netkiln.engines.native.codegen.memory import LANE, KernelBuilder
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.schedule import Store
from netkiln.ir.sizes import Size, substitute, symbol


def in_lanes(start: Size) -> Size:
    """The position of an axis along which a vector runs."""
    return start + symbol(LANE)


class Point:
    """`at` gives each axis its position. Values in `given` are used as they are."""

    def __init__(
        self,
        builder: KernelBuilder,
        at: Mapping[str, Size],
        width: int,
        given: Mapping[Expr, Value] | None = None,
        mask: Value | None = None,
    ) -> None:
        self.b, self.at, self.width, self.mask = builder, at, width, mask
        self.known = dict(given or {})

    def value(self, x: Expr) -> Value:
        if x not in self.known:
            self.known[x] = self.compute(x)
        return self.known[x]

    def offset(self, load: Expr) -> Size:
        return substitute(load.indices[0], self.at)

    def store(self, store: Store, value: Value) -> None:
        point = self.looked_up(store.place) if store.place.op == "lookup" else self
        self.b.store(value, self.b.region(store.buffer), point.offset(store.target), self.width)

    def compute(self, x: Expr) -> Value:
        b = self.b
        match x.op:
            case "literal":
                return constant(x.detail, x.dtype)
            case "index":
                return arithmetic.cast(b, b.integer(self.per_lane(x.indices[0])), x.dtype)
            case "load":
                return b.load(b.region(x.buffer), self.offset(x), self.width, self.mask)
            case "apply" if x.detail == "cast":
                return arithmetic.cast(b, self.value(x.operands[0]), x.dtype)
            case "apply" if x.detail == "twice_sign" and x.operands[0].detail == "subtract":
                return arithmetic.twice_sign_between(b, *map(self.value, x.operands[0].operands))
            case "apply":
                return arithmetic.apply(b, x.detail, *map(self.value, x.operands))
            case "lookup":
                return self.looked_up(x).value(x.operands[1])
            case "guard":
                return self.guarded(x)
        raise NotImplementedError(x.op)

    def per_lane(self, index: Size) -> Size:
        return self.b.per_lane(substitute(index, self.at), self.width)

    def looked_up(self, x: Expr) -> Point:
        b, index = self.b, arithmetic.cast(self.b, self.value(x.operands[0]), "int64")
        index = arithmetic.apply(b, "minimum", index, b.integer(x.indices[0] - 1))
        index = arithmetic.apply(b, "maximum", index, constant(0))
        outer = {y: value for y, value in self.known.items() if x.detail not in y.symbols}
        return Point(b, {**self.at, x.detail: b.named(index)}, self.width, outer, self.mask)

    def guarded(self, x: Expr) -> Value:
        """A branch where all lanes hold, and slow masked loads for the vectors at an edge."""
        b, (inside, outside) = self.b, x.operands
        holds = b.all_hold(map(self.per_lane, x.indices))
        if holds is None:
            return self.value(inside)

        def under(mask: Value | None) -> Value:
            value = Point(b, self.at, self.width, self.known, mask).value(inside)
            return b.splat(value, self.width)

        otherwise = b.splat(self.value(outside), self.width)
        if holds.width > 1 and self.mask is not None:
            return b.select(holds, under(b.binary("and", self.mask, holds)), otherwise)
        if holds.width > 1:
            some, mask = b.across("or", holds), holds
            holds = b.across("and", mask)
            (otherwise,) = b.when(
                b.binary("xor", some, holds),
                lambda: [b.select(mask, under(mask), otherwise)],
                [otherwise],
            )
        return b.when(holds, lambda: [under(self.mask)], [otherwise])[0]
