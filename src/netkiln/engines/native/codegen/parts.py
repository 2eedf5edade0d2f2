"""A program's kernels, dealt out to modules that can be compiled side by side."""

from __future__ import annotations

from collections.abc import Callable

from netkiln.engines.native import tuning
from netkiln.engines.native.codegen.builder import METADATA
from netkiln.engines.native.codegen.kernel import KernelCode


class Part:
    """The kernels since the last were handed over. Any of them may call what `support` defines."""

    def __init__(self, hand_over: Callable[[str], None] | None, support: str) -> None:
        self.hand_over, self.support = hand_over, support
        self.bodies: dict[str, str] = {}
        self.declarations: set[str] = set()
        self.elsewhere: list[str] = []
        self.lines = self.lines_before = 0

    def add(self, head: str, code: KernelCode) -> None:
        self.bodies[head] = code.body
        self.declarations |= code.declarations
        self.lines += code.body.count("\n")
        enough = max(tuning.LINES_A_MODULE, self.lines_before // tuning.MODULE_GROWTH)
        if self.hand_over and self.lines >= enough:
            self.hand_over("\n".join([self.support, *self.texts(), METADATA]))
            self.elsewhere += [f"declare dso_local {x}" for x in self.bodies]
            self.lines_before += self.lines
            self.bodies, self.lines = {}, 0

    def texts(self) -> list[str]:
        defined = (f"define dso_local {head} {{\n{body}\n}}" for head, body in self.bodies.items())
        return [*sorted(self.declarations), *defined]

    def remaining(self) -> list[str]:
        """What the module that calls all the kernels must hold."""
        return self.elsewhere + self.texts()
