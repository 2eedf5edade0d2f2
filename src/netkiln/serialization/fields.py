"""What writing and reading agree on: the fields of a class, the places of values, the limits."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

from netkiln.errors import FormatError
from netkiln.serialization import tags

Json: TypeAlias = Any


Place: TypeAlias = tuple[type | None, str]
"""The class and the field that hold a value, however deep in tuples, lists and dicts."""


NOWHERE: Place = None, ""


MAX_DEPTH = 200


MAX_OBJECTS = 100_000
"""A shared object counts at each use, or a short text could stand for an endless network."""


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
