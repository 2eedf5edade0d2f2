"""Values to what `json` can write, and back."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from netkiln.errors import FormatError, UsageError
from netkiln.serialization import tags
from netkiln.serialization.kinds import checked

Json: TypeAlias = Any
Place: TypeAlias = tuple[type | None, str]
"""The class and the field that hold a value, however deep in tuples, lists and dicts."""
NOWHERE: Place = None, ""
MAX_DEPTH = 200
MAX_OBJECTS = 100_000
"""A shared object counts at each use, or a short text could stand for an endless network."""
MAX_INTEGER = 2**1000
"""Any that is smaller can be a float."""
_PLAIN = (type(None), bool, int, str)


def saved_fields(cls: type) -> list[dataclasses.Field[Any]]:
    """The fields that a file holds. The constructor works out the others."""
    return [field for field in dataclasses.fields(cls) if field.init]


def place_of(within: type | Place, key: str) -> Place:
    """The keys of an object are its fields, while those of a dict lie within one field."""
    return (within, key) if isinstance(within, type) else within


def undeclared(cls: type, place: Place) -> str:
    owner, field = place
    is_own = owner is not None and not tags.is_built_in(owner)
    return (
        f"{cls.__qualname__} is no layer, plugin, initializer or loss, and a file holds another "
        "class only in a field of yours that is declared as such: "
        f"`{field if is_own else 'settings'}: {cls.__name__}`."
    )


def constructed(cls: type, values: Mapping[str, Any]) -> Any:
    """Call the constructor if it takes the fields, also as `*parts` or `**pairs`; else set them."""
    fields = {field.name: field for field in saved_fields(cls)}
    for name in values:
        if name not in fields:
            raise FormatError(
                f"{cls.__name__} has no field {name!r}. It was saved by a newer netkiln, or with "
                "another definition of the class."
            )
    values = {
        name: values[name] if name in values else _default(cls, x) for name, x in fields.items()
    }
    signature = inspect.signature(cls)
    if not fields.keys() <= signature.parameters.keys():
        value: Any = object.__new__(cls)
        for name, setting in values.items():
            object.__setattr__(value, name, setting)
        getattr(value, "__post_init__", lambda: None)()
        return value
    bound = signature.bind_partial()
    for name, setting in values.items():
        is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        bound.arguments[name] = dict(setting) if is_keywords else setting
    return cls(*bound.args, **bound.kwargs)


def _default(cls: type, field: dataclasses.Field[Any]) -> Any:
    """For a field that the class has gained since the value was saved."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is dataclasses.MISSING:
        raise FormatError(f"{cls.__name__} needs the field {field.name!r}, which was not saved.")
    return field.default


class Encoder:
    """Turns values into what `json` can write. `objects` lists the dataclasses that it has met."""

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
        is_custom = hasattr(value, "_saved")
        cls, values = value._saved() if is_custom else _taken_apart(value, path)  # noqa: SLF001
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
        data = None if key in values else _as_data(original)
        if not hasattr(twin, key) or (data is not None and _as_data(getattr(twin, key)) != data):
            _refuse(path, f"{key!r} is no field of it. Declare it in a @dataclass(frozen=True).")
    for key, original in values.items():
        if (again := getattr(twin, key, None)) is not original and not np.all(again == original):
            _refuse(path, f"its constructor changes {key!r}, and would do so again at each load.")
    return cls, values


def _as_data(value: Any) -> Any:
    """What tells numbers, strings, arrays and collections of them apart. None for all else."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    if type(value) in (tuple, list, dict):
        return list(map(_as_data, value.items() if type(value) is dict else value))
    return repr(value) if type(value) in (*_PLAIN, float) else None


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
            cls = self._built_in.get(tag) or _known("class", tag, tags.built_in_classes(tag))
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
