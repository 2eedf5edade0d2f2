"""The body of a C function: its blocks, its loops, and its indices and values as text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import RARELY, UNLESS_ZERO, Buffer, Expr
from netkiln.engines.native.kernels import Store
from netkiln.interop.c.functions import Functions, bare
from netkiln.interop.c.syntax import INDENT, c_type, number
from netkiln.ir.sizes import Atom, Size, bounds, substitute, symbol, symbols_of, terms_of

Position: TypeAlias = Mapping[str, Size]

_DECLARATION = re.compile(r"\s*const \w+ (\w+) = ")


class Body:
    """`sizes` are known. Any other symbol is a variable of the type long, and is not negative."""

    def __init__(
        self, functions: Functions, sizes: Mapping[str, int], pointer: Callable[[Buffer], str]
    ) -> None:
        self.functions, self.sizes, self.pointer = functions, sizes, pointer
        self.lines: list[str] = []
        self.depth, self.names = 1, Counter[str]()
        self.outer: dict[str, None] = {}
        """The symbols that it uses but does not define."""
        self.defined: set[str] = set()

    def text(self) -> str:
        """Without the constants that nothing uses, of which a compiler would warn."""
        seen, kept = set[str](), []
        for line in reversed(self.lines):
            if not (declared := _DECLARATION.match(line)) or declared[1] in seen:
                seen.update(words_in(line))
                kept.append(line)
        return "\n".join(reversed(kept))

    def line(self, text: str) -> None:
        self.lines.append(INDENT * self.depth + text)

    def name(self, stem: str) -> str:
        self.names[stem] += 1
        name = stem if self.names[stem] == 1 else f"{stem}_{self.names[stem]}"
        self.defined.add(name)
        return name

    def constant(self, dtype: str, value: str) -> str:
        self.line(f"const {c_type(dtype)} {(name := self.name('value'))} = {bare(value)};")
        return name

    def fixed(self, stem: str, size: Size) -> Size:
        """The size as a number or one symbol."""
        size = substitute(size, self.sizes)
        if isinstance(size, int) or size.text in size.symbols:
            return size
        return self.variable(stem, self.index(size))

    def variable(self, stem: str, value: str) -> Size:
        self.line(f"const long {(name := self.name(stem))} = {value};")
        return symbol(name)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    @contextmanager
    def only_if(self, conditions: Sequence[str]) -> Iterator[None]:
        if conditions:
            with self.block(f"if ({' && '.join(conditions)})"):
                yield
        else:
            yield

    @contextmanager
    def loop(self, stem: str, stop: Size, start: Size = 0, step: int = 1) -> Iterator[Size]:
        """It gives the index. One turn needs no loop."""
        length = substitute(stop - start, self.sizes)
        if isinstance(length, int) and 0 < length <= step:
            yield start
            return
        name = self.name(stem)
        advance = f"{name}++" if step == 1 else f"{name} += {step}"
        head = f"for (long {name} = {self.index(start)}; {name} < {self.index(stop)}; {advance})"
        with self.block(head):
            yield symbol(name)

    @contextmanager
    def loops(self, axes: Mapping[str, Size], at: Position) -> Iterator[Position]:
        if not axes:
            yield at
            return
        (axis, extent), *rest = axes.items()
        with (
            self.loop(axis, substitute(extent, at)) as index,
            self.loops(dict(rest), {**at, axis: index}) as inner,
        ):
            yield inner

    def index(self, size: Size) -> str:
        text = ""
        for monomial, factor in terms_of(substitute(size, self.sizes)).items():
            factors = list(map(self._atom, monomial))
            if factor < 0 and [atom.kind for atom in monomial] == ["maximum"]:
                a, b = (self.index(-x) for x in monomial[0].operands)
                factors, factor = [self.functions.on_indices("smaller", a, b)], -factor
            scale = [str(abs(factor))] if abs(factor) != 1 or not factors else []
            text += f" {'-' if factor < 0 else '+'} {' * '.join(scale + factors)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def not_negative(self, conditions: Sequence[Size], at: Position) -> list[str]:
        """The tests for these conditions, but for those that always hold."""
        tests = []
        for condition in (substitute(substitute(x, at), self.sizes) for x in conditions):
            if not isinstance(condition, int) or condition < 0:
                tests.append(f"{self.index(condition)} >= 0")
        return tests

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "symbol":
            if atom not in self.defined:
                self.outer[str(atom)] = None
            return str(atom)
        top, (a, b) = atom.operands[0], map(self.index, atom.operands)
        if atom.kind == "maximum":
            return self.functions.on_indices("larger", a, b)
        if bounds(top, dict.fromkeys(symbols_of(top), (0, 2**31)))[0] < 0:
            return self.functions.on_indices("quotient", a, b)  # C would round toward zero
        return "({} / {})".format(*(x if " " not in x else f"({x})" for x in (a, b)))


def words_in(*texts: str) -> set[str]:
    return {word for text in texts for word in re.findall(r"\w+", text)}


def shared(roots: Sequence[Expr]) -> set[Expr]:
    """The expressions that are used more than once, and so get a name."""
    uses = Counter([*roots, *(y for x in e.walk(roots) for y in x.operands)])
    return {x for x, count in uses.items() if count > 1 and x.op != "literal"}


class Point:
    """The text of expressions at one position of the loops. Those in `known` have theirs."""

    def __init__(
        self, body: Body, at: Position, named: set[Expr], known: Mapping[Expr, str] | None = None
    ) -> None:
        self.body, self.at, self.named, self.known = body, at, named, dict(known or {})

    def value(self, x: Expr) -> str:
        if x not in self.known:
            text = self._computed(x)
            is_named = x in self.named and not text.isidentifier()
            self.known[x] = self.body.constant(x.dtype, text) if is_named else text
        return self.known[x]

    def store(self, stores: Sequence[Store]) -> None:
        """All values are worked out first, as a store may overwrite what another needs."""
        values = [self.value(store.value) for store in stores]
        if len(stores) > 1:
            values = [self.body.constant(x.value.dtype, text) for x, text in zip(stores, values)]
        for store, value in zip(stores, values):
            point = self._looked_up(store.place) if store.place.op == "lookup" else self
            self.body.line(f"{point.element(store.target)} = {bare(value)};")

    def element(self, load: Expr) -> str:
        offset = self.body.index(substitute(load.indices[0], self.at))
        return f"{self.body.pointer(load.buffer)}[{offset}]"

    def _computed(self, x: Expr) -> str:
        functions, operands = self.body.functions, map(self.value, x.operands)
        match x.op:
            case "literal":
                return number(x.detail, x.dtype)
            case "index":
                return f"({c_type(x.dtype)})({self.body.index(substitute(x.indices[0], self.at))})"
            case "load" if x.dtype == "bool" and x.buffer.home == "array":
                return f"({self.element(x)} != 0)"
            case "load":
                return self.element(x)
            case "apply" if x.detail == "cast":
                return functions.cast(next(operands), x.operands[0].dtype, x.dtype)
            case "apply" if x.detail in (RARELY, UNLESS_ZERO):
                return functions.apply("where", x.dtype, *operands, "0")
            case "apply":
                return functions.apply(x.detail, x.operands[-1].dtype, *operands)
            case "lookup":
                return self._looked_up(x).value(x.operands[1])
            case "guard":
                return self._guarded(x)
        raise NotImplementedError(x.op)

    def _looked_up(self, x: Expr) -> Point:
        body, length = self.body, self.body.index(substitute(x.indices[0], self.at))
        index = body.variable("row", body.functions.clamped(self.value(x.operands[0]), length))
        outer = {y: text for y, text in self.known.items() if x.detail not in y.symbols}
        return Point(body, {**self.at, x.detail: index}, self.named, outer)

    def _guarded(self, x: Expr) -> str:
        body, (inside, outside) = self.body, x.operands
        if not (tests := body.not_negative(x.indices, self.at)):
            return self.value(inside)
        otherwise, name = bare(self.value(outside)), body.name("value")
        body.line(f"{c_type(x.dtype)} {name} = {otherwise};")
        with body.only_if(tests):
            value = Point(body, self.at, self.named, self.known).value(inside)
            body.line(f"{name} = {bare(value)};")
        return name
