"""Checking that what a file holds is of the kind that its reader expects."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from types import UnionType
from typing import Any, get_args, get_origin

from netkiln.errors import FormatError

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a text",
    list: "a list",
    tuple: "a list",
    dict: "a table",
    type(None): "null",
}


def checked(what: str, value: Any, kind: Any) -> Any:
    """`kind` is a class, or is made of them as `list[int] | None` is. A tuple has any length."""
    if not _fits(value, kind):
        raise FormatError(f"{what} must be {_in_words(kind)}, but is {reprlib.repr(value)}.")
    return value


def by_key(keys: Mapping[Any, str]) -> dict[str, Any]:
    """From the keys of each kind, set apart by spaces, to the kind of each key."""
    return {key: kind for kind, words in keys.items() for key in words.split()}


def _fits(value: Any, kind: Any) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is not None:
        items = value.values() if isinstance(value, dict) else value
        part = parts[origin is dict]
        return isinstance(value, origin) and all(_fits(item, part) for item in items)
    if kind in (int, float):
        return (
            abs(value) < 2**64
            if type(value) is int
            else type(value) is kind and not math.isnan(value)
        )
    return isinstance(value, kind)


def _in_words(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return " or ".join(map(_in_words, parts))
    if origin is not None:
        return f"{_WORDS[origin]} in which each is {_in_words(parts[origin is dict])}"
    return _WORDS.get(kind) or f"a {kind.__name__}"
