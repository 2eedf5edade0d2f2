"""From values to what `json` can write."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from netkiln.errors import UsageError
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

_PLAIN = (type(None), bool, int, str)


class Encoder:
    """`objects` lists the dataclasses that it has met."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._written: dict[int, tuple[dict[str, Json], int]] = {}
        self._uses = self._shared = 0
        self._tags = {cls: tag for tag, cls in reversed(tags.built_in_classes().items())}

    def encode(self, value: Any, path: str = "", depth: int = 0, place: Place = NOWHERE) -> Json:
        if depth > MAX_DEPTH:
            _refuse(path[:60], f"its values are nested more than {MAX_DEPTH} deep.")
        value = value.item() if isinstance(value, np.generic) else value
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind in (tuple, list):
            items = [self.encode(x, f"{path}[{i}]", depth + 1, place) for i, x in enumerate(value)]
            return items if kind is tuple else {"$list": items}
        if kind is dict:
            if all(type(key) is str and not key.startswith("$") for key in value):
                return self._fields(value, path, depth, place)
            return {"$dict": self.encode(tuple(value.items()), path, depth, place)}
        if tags.is_frozen_dataclass(kind):
            if not tags.is_built_in(kind) and not tags.may_stand_in(kind, *place):
                _refuse(path, f"{undeclared(kind, place)} Or save dataclasses.asdict of it.")
            return self._object(value, depth)
        if not callable(value):
            _refuse(
                path,
                f"it holds a {kind.__name__}, {reprlib.repr(value)}. Use numbers, strings, tuples "
                "and frozen dataclasses of those, and keep arrays in weights or state.",
            )
        for tag, function in tags.built_in_functions().items():
            if function is value:
                return {"$function": tag}
        _refuse(
            path,
            f"it holds the function {getattr(value, '__qualname__', reprlib.repr(value))}, and a "
            "file holds no code. Write it as a frozen dataclass, such as an nk.Layer of your own.",
        )

    def _fields(
        self, values: Mapping[str, Any], path: str, depth: int, within: type | Place
    ) -> dict[str, Json]:
        start = f"{path}." if path else ""
        return {
            key: self.encode(x, start + key, depth + 1, place_of(within, key))
            for key, x in values.items()
        }

    def _object(self, value: Any, depth: int) -> Json:
        name = getattr(value, "name", None)
        path = type(value).__name__ + (f"(name={name!r})" if name else "")
        if id(value) in self._written:
            data, uses = self._written[id(value)]
            self._count(uses, path)
            if "$id" not in data:
                data["$id"], self._shared = self._shared, self._shared + 1
            return {"$ref": data["$id"]}
        before = self._uses
        self._count(1, path)
        self.objects.append(value)
        cls, values = value._saved() if hasattr(value, "_saved") else _taken_apart(value, path)
        keys = {"$class": self._tags[cls]} if cls in self._tags else _own_keys(cls, path)
        data = keys | self._fields(values, path, depth, cls)
        self._written[id(value)] = data, self._uses - before
        return data

    def _count(self, uses: int, path: str) -> None:
        self._uses += uses
        if self._uses > MAX_OBJECTS:
            _refuse(path, f"it is part of more than {MAX_OBJECTS:,} layers and other objects.")


def _taken_apart(value: Any, path: str) -> tuple[type, dict[str, Any]]:
    """The class and the fields, once it is sure that they give the value back."""
    cls: type = type(value)
    values = {field.name: getattr(value, field.name, None) for field in saved_fields(cls)}
    try:
        twin = constructed(cls, values)
    except Exception as error:
        _refuse(path, f"its class cannot be made again from its fields: {error}")
    for key, original in getattr(value, "__dict__", {}).items():
        is_plain = key not in values and type(original) in (*_PLAIN, float)
        if not hasattr(twin, key) or (is_plain and repr(getattr(twin, key)) != repr(original)):
            _refuse(path, f"{key!r} is no field of it. Declare it in a @dataclass(frozen=True).")
    for key, original in values.items():
        if (again := getattr(twin, key, None)) is not original and not np.all(again == original):
            _refuse(path, f"its constructor changes {key!r}, and would do so again at each load.")
    return cls, values


def _own_keys(cls: type, path: str) -> dict[str, Json]:
    name, module = cls.__qualname__, cls.__module__
    if tags.is_built_in(cls):
        _refuse(path, "it is none of the layers, initializers, plugins or metrics of netkiln.")
    if "<locals>" in name and tags.own_class(name, module) is not cls:
        _refuse(
            path,
            f"{name} has been defined again by another call of its function, and loading would "
            "take the later one. Define the class at the top level of a module.",
        )
    return {"$class": name, "$module": module}


def _refuse(path: str, reason: str) -> NoReturn:
    raise UsageError(f"Cannot save {path or 'the value'}: {reason}") from None
