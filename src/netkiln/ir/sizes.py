"""Sizes that may be symbols: integer polynomials, kept in a form in which equal means equal."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

Size: TypeAlias = "int | Formula"
Shape: TypeAlias = "tuple[Size, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Range: TypeAlias = tuple[int, int]

_NONE: frozenset[str] = frozenset()


class Atom(str):
    """A factor of a monomial: a symbol, or the quotient or maximum of two sizes.

    It is its own text, so that monomials hash and sort at the speed of strings.
    """

    kind: str
    operands: Shape
    symbols: frozenset[str]

    def __new__(cls, kind: str, text: str, operands: Shape = ()) -> Atom:
        self = super().__new__(cls, text)
        self.kind, self.operands = kind, operands
        self.symbols = frozenset([text]) if kind == "symbol" else symbols_of(*operands)
        return self

    def __reduce__(self) -> tuple[type[Atom], tuple[str, str, Shape]]:
        return Atom, (self.kind, str(self), self.operands)


class Formula:
    """A sum of monomials with integer coefficients. Arithmetic gives an `int` where it can."""

    __slots__ = ("symbols", "terms", "text")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        ordered = sorted(terms.items())
        self.terms = dict([*ordered[1:], ordered[0]] if () in terms else ordered)  # constant last
        self.symbols = _NONE.union(*[atom.symbols for monomial in terms for atom in monomial])
        self.text = "+".join(map(_term_text, self.terms.items())).replace("+-", "-")

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _times(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _quotient(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self


@functools.lru_cache(4096)
def symbol(name: str) -> Formula:
    return Formula({(Atom("symbol", name),): 1})


def maximum(a: Size, b: Size) -> Size:
    gap = a - b
    if isinstance(gap, int):
        return a if gap >= 0 else b
    return Formula({(Atom("maximum", f"max({a},{b})", (a, b)),): 1})


def minimum(a: Size, b: Size) -> Size:
    return -maximum(-a, -b)


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms_of(size).items())


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous array."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Formula) else {(): size}


def symbols_of(*sizes: Size) -> frozenset[str]:
    return _NONE.union(*[size.symbols for size in sizes if isinstance(size, Formula)])


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    if not isinstance(size, Formula) or size.symbols.isdisjoint(values):
        return size
    return _substituted(size, *[(name, values[name]) for name in size.symbols if name in values])


@functools.lru_cache(4096)
def _substituted(size: Formula, *pairs: tuple[str, Size]) -> Size:
    values = dict(pairs)

    def replace(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return values[atom] if atom in values else symbol(str(atom))
        a, b = (substitute(operand, values) for operand in atom.operands)
        return a // b if atom.kind == "quotient" else maximum(a, b)

    terms: list[tuple[Monomial, int]] = []
    for monomial, factor in size.terms.items():
        new = terms_of(product(map(replace, monomial)))
        terms += [(atoms, factor * inner) for atoms, inner in new.items()]
    return _collect(terms)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    result = substitute(size, values)
    assert isinstance(result, int), f"{result} has no value"
    return result


@functools.lru_cache(4096)
def coefficient(size: Size, name: str) -> Size | None:
    """How far `size` moves when the symbol grows by one; None where that is not a fixed step."""
    if not isinstance(size, Formula) or name not in size.symbols:
        return 0
    found = []
    for monomial, factor in size.terms.items():
        holders = [atom for atom in monomial if name in atom.symbols]
        if len(holders) > 1 or any(atom.kind != "symbol" for atom in holders):
            return None
        if holders:
            found.append((tuple(atom for atom in monomial if atom not in holders), factor))
    return _collect(found)


def bounds(size: Size, ranges: Mapping[str, Range]) -> Range:
    """Values that `size` stays within while each symbol stays within its range."""
    if not isinstance(size, Formula):
        return size, size
    low = high = 0
    for monomial, factor in size.terms.items():
        corners = [factor]
        for atom in monomial:
            corners = [corner * end for end in _atom_bounds(atom, ranges) for corner in corners]
        low, high = low + min(corners), high + max(corners)
    return low, high


def _atom_bounds(atom: Atom, ranges: Mapping[str, Range]) -> Range:
    if atom.kind == "symbol":
        return ranges[atom]
    a, b = (bounds(operand, ranges) for operand in atom.operands)
    if atom.kind == "maximum":
        return max(a[0], b[0]), max(a[1], b[1])
    corners = [top // max(bottom, 1) for top in a for bottom in b]
    return min(corners), max(corners)


@functools.lru_cache(4096, typed=True)
def _sum(a: Formula, b: Size) -> Size:
    return _collect([*a.terms.items(), *terms_of(b).items()])


@functools.lru_cache(4096, typed=True)
def _times(first: Formula, second: Size) -> Size:
    return _collect(
        (tuple(sorted(left + right)), a * b)
        for left, a in first.terms.items()
        for right, b in terms_of(second).items()
    )


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    summed: dict[Monomial, int] = {}
    for monomial, factor in terms:
        summed[monomial] = summed.get(monomial, 0) + factor
    kept = {monomial: factor for monomial, factor in summed.items() if factor}
    return Formula(kept) if any(kept) else kept.get((), 0)


def _quotient(numerator: Size, denominator: Size) -> Size:
    """Floor division by a positive size, with the terms that divide exactly taken out."""
    if denominator == 1:
        return numerator
    if len(terms_of(denominator)) > 1 and (exact := _divided(numerator, denominator)) is not None:
        return exact
    whole, rest = [], dict(terms_of(numerator))
    if len(terms_of(denominator)) == 1:
        ((divisor, scale),) = terms_of(denominator).items()
        for monomial, factor in terms_of(numerator).items():
            remaining = _without(monomial, divisor)
            if remaining is not None and (factor % scale == 0 or not monomial):
                whole.append((remaining, factor // scale))
                rest[monomial] = factor % scale
    remainder = _collect(rest.items())
    if isinstance(denominator, int):
        if isinstance(remainder, int):
            return _collect(whole)
        common = math.gcd(denominator, *remainder.terms.values())
        remainder, denominator = remainder // common, denominator // common
    if remainder != 0:
        text = f"(({remainder})//({denominator}))"
        whole.append(((Atom("quotient", text, (remainder, denominator)),), 1))
    return _collect(whole)


def _divided(numerator: Size, denominator: Size) -> Size | None:
    """Long division, or None where it leaves a remainder."""

    def leading(size: Size) -> tuple[Monomial, int]:
        return max(terms_of(size).items(), key=lambda term: (len(term[0]), term[0]))

    (divisor, scale), quotient = leading(denominator), []
    while numerator != 0:
        monomial, factor = leading(numerator)
        remaining = _without(monomial, divisor)
        if remaining is None or factor % scale:
            return None
        quotient.append((remaining, factor // scale))
        numerator = numerator - _collect(quotient[-1:]) * denominator
    return _collect(quotient)


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for atom in divisor:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


def _term_text(term: tuple[Monomial, int]) -> str:
    monomial, factor = term
    if monomial and abs(factor) == 1:
        return "-" * (factor < 0) + "*".join(monomial)
    return "*".join([str(factor), *monomial])
