"""The kernels of a compiled program in words, for `explain`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from netkiln.engines.base import KernelProfile
from netkiln.engines.xla.lowering import scope_of
from netkiln.ir.graph import Program, ordered

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = (.+?) ([\w-]+)\((.*)$", re.MULTILINE)
_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "broadcast", "iota"}


def kernels(program: Program, text: str) -> Iterator[KernelProfile]:
    """Each instruction that does work in XLA's optimized `text`. A loop counts as one."""
    origins = {scope_of(x.origin): x.origin for x in ordered(program.roots) if x.origin}
    bodies = {"" if entry else name: body for entry, name, body in _COMPUTATION.findall(text)}
    for result, opcode, rest in _INSTRUCTION.findall(bodies.get("", "")):
        if opcode in _NO_WORK:
            continue
        inner = "".join(bodies.get(name, "") for name in re.findall(r"calls=%([\w.-]+)", rest))
        fused = [x for _, x, _ in _INSTRUCTION.findall(inner) if x not in _NO_WORK]
        work = fused or re.findall(r'custom_call_target="([^"]+)"', rest) or [opcode]
        scopes = dict.fromkeys(re.findall(r"nk_\w+", inner + rest))
        yield KernelProfile(
            " + ".join(origins[scope] for scope in scopes if scope in origins),
            " ".join(dict.fromkeys(work)),
            " ".join(re.findall(r"\w+\[[\d,]*\]", result)[:3]),
            flops=0,
            pieces=1,
            seconds=math.nan,
        )
