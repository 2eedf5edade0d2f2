"""Types, numbers and names in C. Whatever users call things, it stays text."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array

WIDTH, INDENT = 100, "    "

_SPECIAL = {"bool": "uint8_t", "float32": "float", "float64": "double"}
# Not ? for its trigraphs, nor * for its comments.
_PLAIN = frozenset(range(32, 127)) - set(b'"\\?*')


def c_type(dtype: str) -> str:
    return _SPECIAL.get(dtype, f"{dtype}_t")


def number(value: Any, dtype: str) -> str:
    """The shortest literal that gives just this value."""
    if dtype not in FLOATS:
        whole = int(value)
        if dtype in ("int32", "int64") and whole == np.iinfo(dtype).min:
            return f"{dtype.upper()}_MIN"
        return f"{whole}u" if dtype == "uint32" else str(whole)
    if math.isfinite(value):
        return f"{np.float32(value)!s}f" if dtype == "float32" else repr(float(value))
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def array(name: str, values: Array, dtype: str) -> str:
    """The definition of a constant."""
    with np.printoptions(legacy=False):  # an old style would drop digits
        numbers = [number(x, dtype) for x in values.ravel()]
    head = f"static const {c_type(dtype)} {name}[{len(numbers)}] = {{"
    if len(numbers) < 4:
        return f"{head}{', '.join(numbers)}}};"
    count = (WIDTH - len(INDENT)) // (2 + max(map(len, numbers)))
    rows = (", ".join(numbers[start : start + count]) for start in range(0, len(numbers), count))
    return "".join([f"{head}\n", *(f"{INDENT}{row},\n" for row in rows), "};"])


def encoded(text: object) -> bytes:
    return str(text).encode("utf-8", "surrogatepass")


def string(text: object) -> str:
    """A literal in UTF-8, which is also safe inside a comment."""
    return '"' + "".join(chr(x) if x in _PLAIN else f"\\{x:03o}" for x in encoded(text)) + '"'


def strings(macro: str, texts: Iterable[object]) -> str:
    """A macro for the initializer of an array of strings. It takes no memory unless it is used."""
    lines = [f"#define {macro} {{"]
    for literal in map(string, texts):
        if len(lines[-1]) + len(literal) + 4 > WIDTH:
            lines.append(INDENT)
        lines[-1] += f"{literal}, "
    return "\\\n".join(lines).removesuffix(", ") + "}"


def comment(text: str) -> str:
    """Users' names in it must have gone through `string`."""
    lines = textwrap.wrap(text, WIDTH - 6, break_long_words=False, break_on_hyphens=False)
    return "/* " + "\n   ".join(lines) + " */"


def indented(texts: Iterable[str]) -> str:
    return textwrap.indent("\n".join(texts), INDENT)


def word(name: str) -> str:
    """The letters and digits of a name, as a part of an identifier."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
