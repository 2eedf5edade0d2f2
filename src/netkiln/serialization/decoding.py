"""From what `json` has read to values."""

from __future__ import annotations

import functools
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from netkiln.errors import FormatError
from netkiln.serialization import tags
from netkiln.serialization.fields import (
    MAX_DEPTH,
    MAX_OBJECTS,
    NOWHERE,
    Json,
    Place,
    constructed,
    place_of,
    saved_fields,
    undeclared,
)
from netkiln.serialization.kinds import checked

MAX_INTEGER = 2**1000
"""Any that is smaller can be a float."""


class Decoder:
    """The inverse of `Encoder`. Use it inside `reading`."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._shared: dict[Any, tuple[Any, int]] = {}
        self._uses = 0
        self._built_in = tags.built_in_classes()
        self._own_class = functools.cache(tags.own_class)

    def decode(self, data: Json, depth: int = 0, place: Place = NOWHERE) -> Any:
        if depth > MAX_DEPTH:
            raise FormatError(f"Its values are nested more than {MAX_DEPTH} deep.")
        match data:
            case list():
                return tuple([self.decode(x, depth + 1, place) for x in data])
            case {"$class": str(tag)}:
                return self._object(tag, data, depth, place)
            case {"$ref": int(number)} if number in self._shared:
                value, uses = self._shared[number]
                self._count(uses)
                return value
            case {"$float": "inf" | "-inf" | "nan" as word}:
                return float(word)
            case {"$list": list(items)}:
                return list(self.decode(items, depth, place))
            case {"$dict": list(pairs)}:
                return dict(self.decode(pairs, depth, place))
            case {"$function": str(tag)}:
                return _known("function", tag, tags.built_in_functions())
            case dict():
                return self._fields(data, depth, place)
        if type(data) is int and abs(data) >= MAX_INTEGER:
            raise FormatError(f"It holds a number of {len(str(data))} digits.")
        return data

    def _fields(self, data: Mapping[str, Json], depth: int, within: type | Place) -> dict[str, Any]:
        if any(key.startswith("$") for key in data):
            raise FormatError(f"{reprlib.repr(data)} stands for no value.")
        return {key: self.decode(x, depth + 1, place_of(within, key)) for key, x in data.items()}

    def _object(self, tag: str, data: dict[str, Json], depth: int, place: Place) -> Any:
        before = self._uses
        self._count(1)
        if "$module" in data:
            cls = self._own_class(tag, data["$module"])
            if not tags.may_stand_in(cls, *place):
                raise FormatError(undeclared(cls, place))
        else:
            cls = _known("class", tag, self._built_in)
        fields = {k: x for k, x in data.items() if k not in ("$class", "$module", "$id")}
        values = self._fields(fields, depth, cls)
        restore = getattr(cls, "_from_saved", None)
        for field in () if restore or "$module" in data else saved_fields(cls):
            if re.fullmatch(r"tuple\[.*\]", str(field.type)):  # constructors take that for granted
                checked(f"The field {field.name!r} of {tag}", values.get(field.name, ()), Sequence)
        value = restore(**values) if restore else constructed(cls, values)
        self.objects.append(value)
        if "$id" in data:
            self._shared[data["$id"]] = value, self._uses - before
        return value

    def _count(self, uses: int) -> None:
        self._uses += uses
        if self._uses > MAX_OBJECTS:
            raise FormatError(f"It has more than {MAX_OBJECTS:,} layers and other objects.")


def _known(kind: str, tag: str, choices: Mapping[str, Any]) -> Any:
    if tag not in choices:
        raise FormatError(f"This netkiln has no {kind} {tag!r}. A newer one may have it.")
    return choices[tag]
