"""Checking that what a file holds is of the kind that its reader expects."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

from netkiln.errors import FormatError

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a text",
    list: "a list",
    tuple: "a list",
    Sequence: "a list",
    dict: "a table",
    type(None): "null",
}


def checked(what: str, value: Any, kind: Any) -> Any:
    """`kind` is an annotation such as `list[int] | None`.

    It may also be a form: `[kind]` for any number of items, and `{key: kind}` for a table that has
    at least these keys.
    """
    if isinstance(kind, list):
        for index, item in enumerate(checked(what, value, Sequence)):
            checked(f"{what}[{index}]", item, kind[0])
    elif isinstance(kind, dict):
        for key, part in kind.items():
            if key not in checked(what, value, dict):
                raise FormatError(f"{what} lacks {key!r}.")
            checked(f"{what}[{key!r}]", value[key], part)
    elif not _fits(value, kind):
        raise FormatError(f"{what} must be {_in_words(kind)}, but is {reprlib.repr(value)}.")
    return value


def by_key(keys: Mapping[Any, str]) -> dict[str, Any]:
    """From the keys of each kind, set apart by spaces, to the kind of each key."""
    return {key: kind for kind, words in keys.items() for key in words.split()}


def _fits(value: Any, kind: Any) -> bool:
    if kind in (int, float):
        return (
            abs(value) < 2**64
            if type(value) is int
            else type(value) is kind and not math.isnan(value)
        )
    origin, parts = get_origin(kind), get_args(kind)
    if origin is None:
        return kind is Any or (isinstance(value, kind) and (kind, type(value)) != (Sequence, str))
    if origin in (UnionType, Union):
        return any(_fits(value, part) for part in parts)
    if not _fits(value, origin):
        return False
    if origin is tuple:
        return len(value) == len(parts) and all(map(_fits, value, parts))
    return all(_fits(item, parts[-1]) for item in (value.values() if origin is dict else value))


def _in_words(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):
        return " or ".join(dict.fromkeys(map(_in_words, parts)))
    if origin is tuple:
        return f"a list of {' and '.join(map(_in_words, parts))}"
    if origin is not None:
        return f"{_WORDS[origin]} in which each is {_in_words(parts[-1])}"
    return "anything" if kind is Any else _WORDS.get(kind) or f"a {kind.__name__}"
