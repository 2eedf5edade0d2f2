"""Numbers of a formula that can change without compiling again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from netkiln.tensor.variables import Variable


class Setting(Variable):
    """A rate, strength or limit that programs read when they run, rather than hold as a constant.

    So programs that differ only in such numbers are the same, and share their compiled code.

    Args:
        value, name: The number that was written in the layer or plugin, and a name for messages.
        least, below: The range of the numbers that a user may give it.
    """

    _settable = "name lock cell initial least below"

    def __init__(self, value: float, name: str, least: float = 0, below: float = math.inf) -> None:
        super().__init__(value, dtype="float64", name=name)
        self.initial, self.least, self.below = value, least, below

    def fresh(self) -> Setting:
        """Another one, which holds the number that this one began with."""
        return Setting(self.initial, self.name, self.least, self.below)

    def in_force(self) -> Variable:
        """What a step that is being traced reads for it."""
        return (_stand_ins.get() or {}).get(self, self)


_stand_ins: ContextVar[Mapping[Setting, Variable] | None] = ContextVar("stand_ins", default=None)


@contextmanager
def standing_in(own: Mapping[Setting, Variable]) -> Iterator[None]:
    """Let layers read a trainer's own settings, so that no trainer changes those of another."""
    token = _stand_ins.set(own)
    try:
        yield
    finally:
        _stand_ins.reset(token)
