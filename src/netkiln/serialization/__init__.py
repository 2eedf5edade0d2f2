"""Plain values and frozen dataclasses to JSON and back, as docs/saving.md describes it.

No class needs code for this: its fields are written, and its constructor is called on them. A class
that is more than its fields (a model) has `_saved()`, which gives a class and a dict of values, and
on that class `_from_saved(**values)`.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from netkiln.errors import Error, FileError, FormatError, UsageError
from netkiln.serialization.codec import MAX_DEPTH, Decoder, Encoder, Json

__all__ = [
    "Decoder",
    "Encoder",
    "Json",
    "dumps",
    "explanation",
    "from_json",
    "loads",
    "reading",
    "to_json",
]


MAX_TEXT = 64 * 2**20


def to_json(value: Any) -> str:
    """The value as text. What cannot be saved is a UsageError that says where it stands."""
    return dumps(Encoder().encode(value))


def from_json(text: str | bytes) -> Any:
    """The inverse of `to_json`. Any fault of the text is a FormatError."""
    with reading("the JSON"):
        return Decoder().decode(loads(text))


def dumps(data: Json) -> str:
    text = json.dumps(data, allow_nan=False, separators=(",", ":"))
    if len(text) > MAX_TEXT:
        raise UsageError(
            f"Cannot save settings that take {len(text):,} bytes of JSON: the limit is "
            f"{MAX_TEXT:,}. Assign a large table to model.weights[name], not through init.fixed."
        )
    return text


def loads(text: str | bytes) -> Json:
    if not isinstance(text, str | bytes):
        raise FormatError(f"Expected a string, but got a {type(text).__name__}.")
    if len(text) > MAX_TEXT:
        raise FormatError(f"It has {len(text):,} bytes of JSON, but the limit is {MAX_TEXT:,}.")
    try:
        return json.loads(text)
    except RecursionError:
        raise FormatError(f"Its values are nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise FormatError(f"It is not valid JSON: {error}.") from None


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Turn whatever a block raises on untrusted values into a FormatError that names the source.

    Constructors and `forward` methods, users' too, can fail in any way on values of another kind.
    """
    try:
        yield
    except FileError:
        raise
    except Error as error:
        raise FormatError(f"Cannot load {source}. {error}") from error.__cause__
    except Exception as error:
        raise FormatError(f"Cannot load {source}. {explanation(error)}") from error


def explanation(error: Exception) -> str:
    """The last resort for a fault of a file that no check has foreseen."""
    return f"Its contents do not fit together: {type(error).__name__}: {error}"
