"""Checks of the settings and names that users give."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

import numpy as np

from netkiln.errors import UsageError

T = TypeVar("T")
MAX_LISTED = 20


class UnknownName(UsageError, KeyError):
    """A name that is not among the choices. It is a KeyError, as mappings must raise one."""

    __str__ = UsageError.__str__


def whole_number(what: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{what} must be a whole number from {least} up, but is {value!r}.")
    return int(value)


def real_number(
    what: str, value: object, least: float = -math.inf, *, below: float = math.inf
) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    number = float(value) if is_number else math.nan  # type: ignore[arg-type]
    if not (math.isfinite(number) and least <= number < below):
        start = f" from {least} up" if least > -math.inf else ""
        end = f", below {below}" if below < math.inf else ""
        raise UsageError(f"{what} must be a finite number{start}{end}, but is {value!r}.")
    return number


def true_or_false(what: str, value: object) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise UsageError(f"{what} must be True or False, but is {value!r}.")
    return bool(value)


class Rule:
    """Annotates a field with its check, which is called as `check(what, value, **limits)`."""

    def __init__(self, check: Callable[..., object], **limits: Any) -> None:
        self.check = functools.partial(check, **limits)


Count: TypeAlias = Annotated[int, Rule(whole_number)]
Finite: TypeAlias = Annotated[float, Rule(real_number)]
NonNegative: TypeAlias = Annotated[float, Rule(real_number, least=0)]
Probability: TypeAlias = Annotated[float, Rule(real_number, least=0, below=1)]


def check_rules(settings: object) -> None:
    """Check a dataclass by the rules in its annotations and its bases', unless those are text."""
    for cls in reversed(type(settings).__mro__):
        for name, kind in inspect.get_annotations(cls).items():
            if type(None) in get_args(kind) and getattr(settings, name, None) is not None:
                kind = get_args(kind)[0]  # of `Count | None`
            for rule in getattr(kind, "__metadata__", ()):
                if isinstance(rule, Rule):
                    rule.check(f"{name} of {type(settings).__name__}", getattr(settings, name))


def listing(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join([*quoted[:MAX_LISTED], "..."] if quoted[MAX_LISTED:] else quoted) or "none"


def look_up(kind: str, name: object, choices: Mapping[str, T]) -> T:
    if isinstance(name, str) and name in choices:
        return choices[name]
    close = _meant(str(name), choices)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    raise UnknownName(f"Unknown {kind} {name!r}.{guess} The choices are: {listing(choices)}.")


def _meant(name: str, choices: Iterable[str]) -> list[str]:
    """The only choice that it is short for, else one that it resembles, else one within it."""
    plain = {str(choice).lower().replace("_", ""): choice for choice in choices}
    name = name.lower().replace("_", "")
    longer = [x for x in plain if x.startswith(name)]
    found = longer if len(longer) == 1 else difflib.get_close_matches(name, plain, 1)
    return [plain[x] for x in found or sorted(filter(name.__contains__, plain), key=len)[-1:]]


class Choices(dict[str, T]):
    """Things of one kind by name. A name that it lacks is answered with the choices."""

    def __init__(self, kind: str, items: Mapping[str, T]) -> None:
        super().__init__(items)
        self.kind = kind

    def __missing__(self, name: object) -> T:
        return look_up(self.kind, name, self)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The weights whose name, or whose layer's, fits a shell pattern. There must be some."""
    names = list(names)
    if not isinstance(pattern, str):
        raise UsageError(f'A pattern is a string such as "conv*", not {pattern!r}.')
    found = [name for name in names if f"{name}.".startswith(f"{pattern}.")] or [
        name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]
    if not found:
        raise UnknownName(f"No weight matches {pattern!r}. The weights are: {listing(names)}.")
    return found
