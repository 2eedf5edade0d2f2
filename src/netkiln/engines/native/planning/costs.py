"""Rough cycle counts, good enough to rank the ways of running one kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.ir.sizes import Size, coefficient

ARITHMETIC_PORTS = LOAD_PORTS = 2
LATENCY = 4.4
"""Of one accumulation, with some slack: eight accumulators only just keep the ports busy."""
L2_BYTES = 18
"""What the second-level cache delivers in a cycle."""

_INSTRUCTIONS = {
    **dict.fromkeys(["divide", "sqrt"], 10),
    **dict.fromkeys(["exp", "expm1", "log", "log1p"], 24),
    **dict.fromkeys(["tanh", "sigmoid", "erf"], 36),
    **dict.fromkeys(["sin", "cos", "power", "floor_divide"], 300),
    **dict.fromkeys(["maximum", "minimum", "sign"], 3),
}


def instructions(x: Expr) -> int:
    return _INSTRUCTIONS.get(x.detail, 1) if x.op == "apply" else 0


class Access(NamedTuple):
    """A load or store, with the axes that reach its position through a looked-up index."""

    load: Expr
    indirect: frozenset[str]

    def step(self, axis: str | None) -> Size | None:
        """How far it moves with one step along an axis; None where that varies."""
        if axis is None:
            return 0
        return None if axis in self.indirect else coefficient(self.load.indices[0], axis)

    def moves_with(self, axes: Iterable[str | None]) -> bool:
        return any(axis in self.indirect or axis in self.load.symbols for axis in axes)

    def slots(self, axis: str | None, width: int) -> float:
        """The load-port slots that a vector along an axis takes."""
        return 1 if self.step(axis) in (0, 1) else 2.5 * width


def accesses(roots: Sequence[Expr]) -> list[Access]:
    lookups = {x.detail: x.operands[0].symbols for x in e.walk(roots) if x.op == "lookup"}
    return [
        Access(x, frozenset().union(*(lookups.get(name, ()) for name in x.symbols)))
        for x in e.loads(roots)
    ]
