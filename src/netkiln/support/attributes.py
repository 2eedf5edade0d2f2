"""Objects on which an assignment either takes effect, or is an error that names the way out."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from netkiln.errors import UsageError


class NoSuchAttribute(UsageError, AttributeError):
    """It is an AttributeError, as `hasattr` needs one."""


class Guarded:
    """Private names, methods and properties with a setter can be assigned, and what is listed here.

    Names are set apart by spaces. A subclass adds to the lists of its bases. Reading costs nothing,
    but each assignment is a Python call, so a class that counts its calls should have `__slots__`.
    """

    _settable: ClassVar[str] = ""
    """Attributes that are read again at each use."""
    _fixed: ClassVar[Mapping[str, str]] = {}
    """Attributes that the constructor sets once, with the way to another value."""
    _elsewhere: ClassVar[Mapping[str, str]] = {}
    """Names that users expect and that it does not have, with the way that works."""
    _takes_notes: ClassVar[bool] = False
    """Whether users may attach values under any other name, as they can to a subclass of theirs."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        bases = [vars(base) for base in reversed(cls.__mro__)]
        cls._settable = " ".join(base.get("_settable", "") for base in bases)
        cls._fixed, cls._elsewhere = (
            {
                name: way
                for x in bases
                for key, way in x.get(ways, {}).items()
                for name in key.split()
            }
            for ways in ("_fixed", "_elsewhere")
        )

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __setattr__(self, name, value):
            if name[:1] != "_" and (reason := self._refusal(name)):
                raise NoSuchAttribute(f"Cannot set {name!r} of {type(self).__name__}. {reason}.")
            super().__setattr__(name, value)

    def _refusal(self, name: str) -> str | None:
        """Why the attribute cannot be set, or None if it can."""
        kind = type(self)
        member: Any = getattr(kind, name, None)
        if getattr(member, "fset", None) or inspect.isroutine(member):
            return None
        if name in self._settable.split():
            return None
        if name in self._fixed:
            is_set = name in vars(self) or isinstance(member, property)
            return self._fixed[name] if is_set else None
        if isinstance(member, property):
            return "It can only be read"
        if not kind.__module__.startswith("netkiln."):  # its own code may read it
            return None
        if name in self._elsewhere:
            return self._elsewhere[name]
        setters = [key for key in dir(kind) if getattr(getattr(kind, key, None), "fset", None)]
        settable = sorted({*setters, *self._settable.split()})
        ways = {**self._fixed, **self._elsewhere} | {key: f"Write {key!r}" for key in settable}
        if close := difflib.get_close_matches(name, ways, 1, 0.85):
            return f"Did you mean {close[0]!r}? {ways[close[0]]}"
        if self._takes_notes:
            return None
        return f"Nothing would read it. What can be set is: {', '.join(settable) or 'nothing'}"
