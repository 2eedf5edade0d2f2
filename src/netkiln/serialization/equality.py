"""Comparing and hashing layers and plugins by their settings, whatever those hold."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np

from netkiln.tensor.named import Named


class ByValue:
    """The base of frozen dataclasses whose fields may be arrays, dicts, lists or sets."""

    def __init_subclass__(cls) -> None:
        # A dataclass makes these itself, from the bare fields, unless its own class has them.
        for method in ("__eq__", "__hash__"):
            setattr(cls, method, getattr(cls, method))

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self is other or _settings(self) == _settings(other)

    def __hash__(self) -> int:
        return hash(_settings(self))


@dataclass(frozen=True)
class _Unhashed:
    value: Any = field(hash=False)


def comparable(value: Any) -> Any:
    """What is equal, and hashes alike, for equal values."""
    if isinstance(value, list | tuple):
        return tuple(map(comparable, value))
    if isinstance(value, Mapping):
        return Mapping, frozenset((key, comparable(x)) for key, x in value.items())
    if isinstance(value, Set):
        return frozenset(value)
    if isinstance(value, ByValue | np.generic | type):
        return value
    if isinstance(value, Named) or hasattr(value, "detach"):  # a tensor, whose == gives a tensor
        return type(value), id(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        content = comparable(array.tolist()) if array.dtype.hasobject else array.tobytes()
        return array.dtype, array.shape, content
    if is_dataclass(value) and value.__dataclass_params__.eq:  # type: ignore[union-attr]
        return _settings(value)
    return value if isinstance(value, Hashable) else _Unhashed(value)


def _settings(value: Any) -> Any:
    """Its fields, and the attributes of a subclass that is no dataclass itself."""
    declared = [getattr(value, x.name, None) for x in fields(value) if x.compare]
    undeclared = {} if "__dataclass_fields__" in vars(type(value)) else vars(value)
    return type(value), comparable(declared), comparable(undeclared)
