"""A builder of LLVM IR text that numbers values and hoists them out of loops as it goes.

No LLVM optimisation pass runs afterwards, which halves the compile time.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from netkiln.ir.dtypes import FLOATS

TYPES = {
    "bool": "i1",
    "uint8": "i8",
    "int32": "i32",
    "uint32": "i32",
    "int64": "i64",
    "float32": "float",
    "float64": "double",
    "pointer": "ptr",
}

# Without the weights, LLVM would take a more deeply nested epilogue for hotter, and spill
# accumulators for its sake.
_HOT_LOOP = ", !prof !0, !llvm.loop !1"
METADATA = """
!0 = !{!"branch_weights", i32 100000, i32 1}
!1 = distinct !{!1, !{!"llvm.loop.align", i32 64}} ; a short loop pays for each line that it spans
"""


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
        return f"{self.type} {self.text}"


Values: TypeAlias = Sequence[Value]


def constant(number: float, dtype: str = "int64", width: int = 1) -> Value:
    if dtype in FLOATS:
        if dtype == "float32":
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', number).hex()}"
    else:
        text = str(int(number))
    return Value(text if width == 1 else f"splat ({TYPES[dtype]} {text})", dtype, width)


@dataclass
class _Scope:
    is_conditional: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Builder:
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
        depth = max([floor, *(x.depth for x in operands)])
        scope = self.scopes[depth]
        if instruction not in scope.known:
            value = scope.known[instruction] = Value(self.name(), dtype, width, depth)
            scope.lines.append(f"{value.text} = {instruction}")
        return scope.known[instruction]

    def read(self, instruction: str, dtype: str, width: int, *operands: Value) -> Value:
        """A load of memory that the function does not change. It leaves loops, but no condition."""
        floor = max((d for d, scope in enumerate(self.scopes) if scope.is_conditional), default=0)
        return self.pure(instruction, dtype, width, *operands, floor=floor)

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
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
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
        self.scopes.append(_Scope())
        self.block = label
        index, *phis = (Value(self.name(), x.dtype, x.width, self.depth) for x in (start, *carried))
        results = body(index, phis) or ()
        following = self.effect(f"add nsw {index}, {step}", "int64")
        is_hot = bool(carried) and self.block == label  # the innermost loop of a reduction
        if not is_hot:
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

    def when(
        self, condition: Value, body: Callable[[], Values | None], otherwise: Values = ()
    ) -> Values:
        """What `body()` gives if the condition holds, else `otherwise`."""
        before, label = self.block, self.name("then")
        self.scopes.append(_Scope(is_conditional=True))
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
