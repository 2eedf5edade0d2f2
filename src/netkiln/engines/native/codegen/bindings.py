"""The words that a caller binds to compiled code, and the function that completes them.

    i64 place(ptr bindings)

works out the offsets from the sizes, and gives the bytes of workspace that a run then needs.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence

from netkiln.engines.native.codegen.builder import Value, constant
from netkiln.engines.native.codegen.integers import IndexBuilder
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.interface import SCRATCH_BYTES, in_binding_order
from netkiln.engines.native.planning.arena import Arena

GIVE_WAY = "give way"


class Slots:
    """Where things lie in `bindings`."""

    def __init__(self, sizes: Sequence[str], arena: Arena, states: int) -> None:
        state, constants = [("state", n) for n in range(states)], [("constant", 0)]
        bound: list[Hashable] = in_binding_order(GIVE_WAY, sizes, arena, state, constants)
        self.numbers = {x: number for number, x in enumerate(bound)}

    def of(self, x: str | Buffer) -> int:
        if isinstance(x, Buffer) and x.home != "arena":
            return self.numbers[x.home, 0] + x.slot
        return self.numbers[x]


class BoundBuilder(IndexBuilder):
    """A function that has `%bindings`."""

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self.slots = slots

    def word(self, x: str | Buffer) -> Value:
        return self.offset(Value("%bindings", "pointer"), "int64", constant(self.slots.of(x)))

    def unbound(self, name: str) -> Value:
        return self.pure(f"load i64, {self.word(name)}", "int64", 1)


def generate_place(arena: Arena, slots: Slots) -> str:
    b = BoundBuilder(slots)

    def highest(values: Iterable[Value]) -> Value:
        higher = functools.partial(b.intrinsic, "smax")
        return functools.reduce(higher, [*values] or [constant(SCRATCH_BYTES)])

    ends: dict[Buffer, Value] = {}
    for buffer, (size, below) in arena.items():
        start = highest(ends[other] for other in below)
        b.do(f"store {start}, {b.word(buffer)}")
        ends[buffer] = b.binary("add", start, b.integer(size))
    covered = {other for _, below in arena.values() for other in below}
    top = highest(end for buffer, end in ends.items() if buffer not in covered)
    return f"define i64 @place(ptr %bindings) noinline optnone {{\n{b.text()}\nret {top}\n}}"
