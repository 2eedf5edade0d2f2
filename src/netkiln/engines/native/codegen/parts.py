"""A program's functions, dealt out to modules that can be compiled side by side."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from netkiln.engines.native import tuning
from netkiln.engines.native.codegen.builder import METADATA


class Parts:
    """Each module gets its own copy of `support`, and declares what it uses of the others."""

    def __init__(self, hand_over: Callable[[str], None] | None, support: str) -> None:
        self.hand_over, self.support = hand_over, support
        self.heads: dict[str, str] = {}
        self.texts: dict[str, None] = {}
        self.lines = self.lines_before = 0

    def declare(self, head: str) -> None:
        """A function that any module may call."""
        self.heads[head[head.index("@") : head.index("(")]] = head

    def add(self, texts: Iterable[str]) -> None:
        """Definitions that belong in one module."""
        for text in (x for x in texts if x not in self.texts):
            self.texts[text] = None
            self.lines += text.count("\n")
        enough = max(tuning.LINES_A_MODULE, self.lines_before // tuning.MODULE_GROWTH)
        if self.hand_over and self.lines >= enough:
            self.hand_over(self.module())
            self.texts, self.lines, self.lines_before = {}, 0, self.lines_before + self.lines

    def module(self, last: Iterable[str] = ()) -> str:
        """Of what has not been handed over yet."""
        text = "\n".join([self.support, *dict.fromkeys([*self.texts, *last]), METADATA])
        own = set(re.findall(r"^define dso_local [^@]*(@\w+)", text, re.MULTILINE))
        used = dict.fromkeys(re.findall(r"@\w+", text))
        others = (self.heads[name] for name in used if name in self.heads and name not in own)
        return "".join(f"declare dso_local {head}\n" for head in others) + text
