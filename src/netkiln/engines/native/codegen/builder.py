"""A builder of LLVM IR text that numbers values and hoists them out of loops as it goes.

No LLVM optimisation pass runs afterwards, which halves the compile time.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from netkiln.engines.native import tuning
from netkiln.ir.dtypes import DTYPE_TABLE, FLOATS
from netkiln.ir.sizes import Atom, Formula, Monomial, Size, symbol, terms_of

TYPES = {name: x.llvm for name, x in DTYPE_TABLE.items()} | {"pointer": "ptr"}
TYPES |= {name: name for name in ("i8", "i16", "bfloat")}  # the parts of words

# Without the weights, LLVM would take a more deeply nested epilogue for hotter, and spill
# accumulators for its sake.
_HOT_LOOP = ", !prof !0, !llvm.loop !1"
METADATA = """
!0 = !{!"branch_weights", i32 100000, i32 1}
!1 = distinct !{!1, !{!"llvm.loop.align", i32 64}} ; a short loop pays for each line that it spans
"""


@functools.cache
def type_text(dtype: str, width: int = 1) -> str:
    return TYPES[dtype] if width == 1 else f"<{width} x {TYPES[dtype]}>"


class Value(NamedTuple):
    """`depth` is that of the scope which defines it. Constants have none, and stand as text."""

    text: str
    dtype: str
    width: int = 1
    depth: int = 0

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{type_text(self.dtype, self.width)} {self.text}"


Values: TypeAlias = Sequence[Value]
Body: TypeAlias = Callable[[Size, Values], Values | None]
"""One turn of a loop: from its index and the carried values to their next ones."""


def constant(number: float, dtype: str = "int64", width: int = 1) -> Value:
    if dtype in FLOATS:
        if dtype == "float32":
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', number).hex()}"
    else:
        text = str(int(number))
    return Value(text if width == 1 else f"splat ({TYPES[dtype]} {text})", dtype, width)


@functools.lru_cache(256)
def _mask_text(picks: tuple[int, ...]) -> str:
    return f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"


@dataclass
class _Scope:
    floor: int = 0
    """The depth of the innermost condition, which no load may leave."""
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class FunctionBuilder:
    """The body of one function."""

    def __init__(self) -> None:
        self.scopes = [_Scope()]
        self.block, self.names = "entry", itertools.count()
        self.declarations: set[str] = set()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def text(self) -> str:
        return "\n".join(["entry:", *self.scopes[0].lines])

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self.names)}"

    def do(self, instruction: str) -> None:
        self.scopes[-1].lines.append(instruction)

    def effect(self, instruction: str, dtype: str, width: int = 1) -> Value:
        """An instruction that runs just where it stands."""
        value = Value(self.name(), dtype, width, self.depth)
        self.do(f"{value.text} = {instruction}")
        return value

    def pure(
        self, instruction: str, dtype: str, width: int, *operands: Value, floor: int = 0
    ) -> Value:
        """An instruction that runs once, in the outermost scope that has its operands."""
        depth = floor
        for x in operands:
            if x.depth > depth:
                depth = x.depth
        scope = self.scopes[depth]
        value = scope.known.get(instruction)
        if value is None:
            value = scope.known[instruction] = Value(self.name(), dtype, width, depth)
            scope.lines.append(f"{value.text} = {instruction}")
        return value

    def read(self, instruction: str, dtype: str, width: int, *operands: Value) -> Value:
        """A load of memory that the function does not change. It leaves loops, but no condition."""
        return self.pure(instruction, dtype, width, *operands, floor=self.scopes[-1].floor)

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        dtype = "bool" if opcode[1:4] == "cmp" else a.dtype
        return self.pure(f"{opcode} {a}, {b.text}", dtype, a.width, a, b)

    def convert(self, opcode: str, x: Value, dtype: str) -> Value:
        return self.pure(f"{opcode} {x} to {type_text(dtype, x.width)}", dtype, x.width, x)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.pure(f"select {condition}, {a}, {b}", a.dtype, a.width, condition, a, b)

    def intrinsic(self, name: str, *operands: Value, dtype: str | None = None) -> Value:
        """LLVM declares its own intrinsics, and works out their overloads."""
        first = operands[0]
        call = f"call {type_text(dtype or first.dtype, first.width)} @llvm.{name}"
        arguments = ", ".join(map(str, operands))
        return self.pure(f"{call}({arguments})", dtype or first.dtype, first.width, *operands)

    def across(self, opcode: str, mask: Value) -> Value:
        """The "and" or the "or" of all lanes."""
        return self.pure(f"call i1 @llvm.vector.reduce.{opcode}({mask})", "bool", 1, mask)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        if len(picks) == 1:
            return self.pure(f"extractelement {a}, i32 {picks[0]}", a.dtype, 1, a)
        mask = _mask_text(tuple(picks))
        return self.pure(f"shufflevector {a}, {b}, {mask}", a.dtype, len(picks), a, b)

    def insert(self, vector: Value, x: Value, lane: int) -> Value:
        instruction = f"insertelement {vector}, {x}, i32 {lane}"
        return self.pure(instruction, x.dtype, vector.width, vector, x)

    def splat(self, x: Value, width: int) -> Value:
        if x.width == width:
            return x
        if not x.text.startswith("%"):
            return Value(f"splat ({x})", x.dtype, width)
        nothing = Value("poison", x.dtype, width)
        return self.shuffle(self.insert(nothing, x, 0), nothing, [0] * width)

    def offset(self, pointer: Value, dtype: str, count: Value) -> Value:
        """The pointer `count` elements on."""
        if count.text == "0":
            return pointer
        instruction = f"getelementptr {TYPES[dtype]}, {pointer}, {count}"
        return self.pure(instruction, "pointer", 1, pointer, count)

    def byte(self, base: Value, offset: int) -> Value:
        return self.effect(f"getelementptr i8, {base}, i64 {offset}", "pointer")

    def field(self, base: Value, offset: int, dtype: str = "pointer") -> Value:
        """Load what lies this many bytes on."""
        return self.effect(f"load {TYPES[dtype]}, {self.byte(base, offset)}", dtype)

    def loop(
        self,
        start: Value,
        stop: Value,
        body: Callable[[Value, Values], Values | None],
        carried: Values = (),
        step: int = 1,
    ) -> Values:
        """Runs at least once. `body(index, carried)` gives the next carried values."""
        before, label = self.block, self.name("loop")
        self.scopes.append(_Scope(self.scopes[-1].floor))
        self.block = label
        index, *phis = (Value(self.name(), x.dtype, x.width, self.depth) for x in (start, *carried))
        results = body(index, phis) or ()
        following = self.effect(f"add nsw {index}, {step}", "int64")
        is_hot = bool(carried) and self.block == label  # the innermost loop of a reduction
        if not is_hot or len(self.scopes[-1].lines) > tuning.LONG_BODY:
            # This hides the counter from LLVM's strength reduction, which doubles the compile time.
            following = self.effect(f"xor {following}, 0", "int64")
        more = self.effect(f"icmp slt {following}, {stop.text}", "bool")
        inner = self.scopes.pop()
        self.scopes[-1].lines += [
            f"br label %{label}\n{label}:",
            *(
                f"{x.text} = phi {x.type} [{first.text}, %{before}], [{then.text}, %{self.block}]"
                for x, first, then in zip((index, *phis), (start, *carried), (following, *results))
            ),
            *inner.lines,
            f"br {more}, label %{label}, label %{label}.end{_HOT_LOOP * is_hot}",
            f"{label}.end:",
        ]
        self.block = f"{label}.end"
        return [x._replace(depth=self.depth) for x in results]

    def repeat(self, test: Callable[[], Value], body: Callable[[], None]) -> None:
        """Run `body()` as long as `test()` holds."""
        self.block = head = self.name("while")
        self.do(f"br label %{head}\n{head}:")

        def turn() -> None:
            body()
            self.block = self.name("unreached")
            self.do(f"br label %{head}\n{self.block}:")

        self.when(test(), turn)

    def return_if(self, condition: Value, result: Value) -> None:
        def leave() -> None:
            self.block = self.name("unreached")
            self.do(f"ret {result}\n{self.block}:")

        self.when(condition, leave)

    def when(
        self, condition: Value, body: Callable[[], Values | None], otherwise: Values = ()
    ) -> Values:
        """What `body()` gives if the condition holds, else `otherwise`."""
        before, label = self.block, self.name("then")
        self.scopes.append(_Scope(self.depth + 1))
        self.block = label
        results = body() or ()
        inner, last = self.scopes.pop(), self.block
        self.scopes[-1].lines += [
            f"br {condition}, label %{label}, label %{label}.end\n{label}:",
            *inner.lines,
            f"br label %{label}.end\n{label}.end:",
        ]
        self.block = f"{label}.end"
        return [
            self.effect(
                f"phi {a.type} [{a.text}, %{last}], [{b.text}, %{before}]", a.dtype, a.width
            )
            for a, b in zip(results, otherwise, strict=True)
        ]


class IndexBuilder(FunctionBuilder):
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
        quotient = self.arithmetic("udiv", self.arithmetic("xor", a, flip), b)
        return self.arithmetic("xor", quotient, flip)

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
        self, start: Size, stop: Size, body: Body, carried: Values = (), step: int = 1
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
        self, start: Size, stop: Size, body: Body, carried: Values = (), step: int = 1
    ) -> Values:
        """A loop that may not run at all."""
        spare = stop - start - 1
        if isinstance(spare, int) and spare < 0:
            return carried
        return self.only_if([spare], lambda: self.count(start, stop, body, carried, step), carried)

    def strip_mined(
        self, length: Size, step: int, whole: Body, single: Body, carried: Values = ()
    ) -> Values:
        """A loop of `whole` turns, of `step` indices each, then one of `single` over the rest."""
        rest = length % step
        end = length - rest if isinstance(rest, int) else self.fixed(length - rest)
        carried = self.count_if_any(0, end, whole, carried, step)
        return self.count_if_any(end, length, single, carried)

    def unrolled(self, length: Size, copies: int, body: Body, carried: Values = ()) -> Values:
        """A loop over several copies of the body, and a plain one over what is left."""

        def several(first: Size, values: Values) -> Values:
            for copy in range(copies):
                values = body(first + copy, values) or ()
            return values

        if length % copies == 0:
            return self.count(0, length, several, carried, copies)
        return self.strip_mined(length, copies, several, body, carried)

    def in_vectors(
        self, length: Size, width: int, body: Callable[[int], Body], carried: Values = ()
    ) -> Values:
        """Run `body(width)` over whole vectors, then over what is left.

        That is one narrower vector if its size is known, else a loop over single elements.
        """
        rest = length % width
        if not isinstance(rest, int):
            return self.strip_mined(length, width, body(width), body(1), carried)
        carried = self.count_if_any(0, length - rest, body(width), carried, width)
        return (body(rest)(length - rest, carried) or ()) if rest else carried

    def where_set(
        self, length: Size, flags: Callable[[Size, int], Value], body: Body, carried: Values = ()
    ) -> Values:
        """A loop over just the indices whose flag is set. `flags(first, width)` gives a vector."""

        def some(width: int, first: Size, values: Values) -> Values:
            mask = self.splat(flags(first, width), width)
            word = self.pure(f"bitcast {mask} to i{width}", "int64", 1, mask)
            word = self.pure(f"zext i{width} {word.text} to i64", "int64", 1, word)

            def one(_: Value, values: Values) -> Values:
                bits, *others = values
                index = self.named(self.intrinsic("cttz", bits, constant(1, "bool")))
                rest = self.binary("and", bits, self.binary("sub", bits, constant(1)))
                return [rest, *(body(first + index, others) or ())]

            def each() -> Values:
                count = self.intrinsic("ctpop", word)
                return self.loop(constant(0), count, one, [word, *values])[1:]

            return self.when(self.binary("icmp ne", word, constant(0)), each, values)

        return self.in_vectors(length, 32, lambda width: functools.partial(some, width), carried)


def never_negative(size: Size) -> bool:
    return all(
        factor >= 0 and all(map(_atom_never_negative, monomial))
        for monomial, factor in terms_of(size).items()
    )


def _atom_never_negative(atom: Atom) -> bool:
    if atom.kind == "quotient":
        return never_negative(atom.operands[0])
    return atom.kind == "symbol" or any(map(never_negative, atom.operands))
