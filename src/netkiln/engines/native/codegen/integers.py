"""Index arithmetic. It is done on formulas, and becomes instructions only at the last moment."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from netkiln.engines.native.codegen.builder import Builder, Value, Values, constant
from netkiln.ir.sizes import Atom, Formula, Monomial, Size, symbol, terms_of


class IndexBuilder(Builder):
    """A builder in which a symbol names an int64 value that is not negative."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols: dict[str, Value] = {}

    def unbound(self, name: str) -> Value:
        """The value of a symbol that comes from outside the function."""
        raise NotImplementedError(name)

    def named(self, value: Value) -> Formula:
        name = value.text.lstrip("%")
        self.symbols[name] = value
        return symbol(name)

    def fixed(self, size: Size) -> Size:
        """`size`, which is not negative, as one symbol: a formula built on it stays short."""
        if isinstance(size, int) or size.text in size.symbols:
            return size
        return self.named(self.integer(size))

    def rounded_down(self, length: Size, step: int) -> Size:
        rest = length % step
        return length - rest if isinstance(rest, int) else self.fixed(length - rest)

    def integer(self, size: Size) -> Value:
        parts = self.parts(size)
        result = parts[0]
        for part in parts[1:]:
            result = self.arithmetic("add", result, part)
        return result

    def address(self, base: Value, dtype: str, offset: Size) -> Value:
        """Outer loops' terms come first and the constant last, to become a displacement."""
        for part in self.parts(offset):
            base = self.offset(base, dtype, part)
        return base

    def parts(self, size: Size) -> list[Value]:
        terms = [self.term(monomial, factor) for monomial, factor in terms_of(size).items()]
        return sorted(terms, key=lambda x: (not x.text.startswith("%"), x.depth))

    def term(self, monomial: Monomial, factor: int) -> Value:
        if not monomial:
            return constant(factor)
        factors = sorted(map(self.atom, monomial), key=lambda x: x.depth)
        result = factors[0] if factor == 1 else self.arithmetic("mul", factors[0], constant(factor))
        for other in factors[1:]:
            result = self.arithmetic("mul", result, other)
        return result

    def atom(self, atom: Atom) -> Value:
        if atom.kind == "symbol":
            if str(atom) not in self.symbols:
                self.symbols[str(atom)] = self.unbound(str(atom))
            return self.symbols[str(atom)]
        a, b = map(self.integer, atom.operands)
        if atom.kind == "maximum":
            return self.intrinsic("smax", *self.same_width(a, b))
        top, bottom = atom.operands
        if isinstance(bottom, int) and bottom & (bottom - 1) == 0:
            return self.arithmetic("ashr", a, constant(bottom.bit_length() - 1))
        if never_negative(top):
            return self.arithmetic("udiv", a, b)
        # For a negative a, floor(a / b) is ~(~a / b).
        flip = self.arithmetic("ashr", a, constant(63))
        return self.arithmetic(
            "xor", self.arithmetic("udiv", self.arithmetic("xor", a, flip), b), flip
        )

    def same_width(self, *values: Value) -> list[Value]:
        width = max(x.width for x in values)
        return [self.splat(x, width) for x in values]

    def arithmetic(self, opcode: str, a: Value, b: Value) -> Value:
        return self.binary(opcode, *self.same_width(a, b))

    def all_hold(self, conditions: Iterable[Size]) -> Value | None:
        """Whether none is negative; None if that is certain."""
        result = None
        for condition in conditions:
            if not never_negative(condition):
                holds = self.arithmetic("icmp sge", self.integer(condition), constant(0))
                result = holds if result is None else self.arithmetic("and", result, holds)
        return result

    def only_if(
        self, conditions: Iterable[Size], body: Callable[[], Values | None], otherwise: Values = ()
    ) -> Values:
        """What `body()` gives if no condition is negative, else `otherwise`."""
        holds = self.all_hold(conditions)
        return (body() or ()) if holds is None else self.when(holds, body, otherwise)

    def count(
        self,
        start: Size,
        stop: Size,
        body: Callable[[Size, Values], Values | None],
        carried: Values = (),
        step: int = 1,
    ) -> Values:
        """A loop that runs at least once."""
        length = stop - start
        if isinstance(length, int) and length <= step:
            return body(start, carried) or ()
        return self.loop(
            self.integer(start),
            self.integer(stop),
            lambda index, values: body(self.named(index), values),
            carried,
            step,
        )

    def count_if_any(
        self,
        start: Size,
        stop: Size,
        body: Callable[[Size, Values], Values | None],
        carried: Values = (),
        step: int = 1,
    ) -> Values:
        """A loop that may not run at all."""
        spare = stop - start - 1
        if isinstance(spare, int) and spare < 0:
            return carried
        return self.only_if([spare], lambda: self.count(start, stop, body, carried, step), carried)

    def unrolled(
        self, length: Size, copies: int, body: Callable[[Size, Values], Values], carried: Values
    ) -> Values:
        """A loop over several copies of the body, and a plain one over what is left."""

        def several(first: Size, values: Values) -> Values:
            for copy in range(copies):
                values = body(first + copy, values)
            return values

        if length % copies == 0:
            return self.count(0, length, several, carried, copies)
        whole = self.rounded_down(length, copies)
        carried = self.count_if_any(0, whole, several, carried, copies)
        return self.count_if_any(whole, length, body, carried)

    def in_vectors(
        self,
        length: Size,
        width: int,
        body: Callable[[Size, int, Values], Values | None],
        carried: Values = (),
    ) -> Values:
        """Run `body(start, width, carried)` over whole vectors, then over what is left.

        That is one narrower vector if its size is known, else a loop over single elements.
        """
        whole, rest = self.rounded_down(length, width), length % width
        carried = self.count_if_any(0, whole, lambda at, xs: body(at, width, xs), carried, width)
        if isinstance(rest, int):
            return (body(whole, rest, carried) or ()) if rest else carried
        return self.count_if_any(whole, length, lambda at, xs: body(at, 1, xs), carried)


def never_negative(size: Size) -> bool:
    return all(
        factor >= 0 and all(map(_atom_never_negative, monomial))
        for monomial, factor in terms_of(size).items()
    )


def _atom_never_negative(atom: Atom) -> bool:
    if atom.kind == "quotient":
        return never_negative(atom.operands[0])
    return atom.kind == "symbol" or any(map(never_negative, atom.operands))
