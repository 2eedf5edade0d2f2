"""Checks of a plugin's fields. Each leaves a plain Python value, which JSON can hold."""

from __future__ import annotations

import math

from netkiln.support.arguments import real_number, true_or_false, whole_number


def reals(plugin: object, *names: str, least: float = 0, below: float = math.inf) -> None:
    for name in names:
        value = real_number(_label(plugin, name), getattr(plugin, name), least, below=below)
        object.__setattr__(plugin, name, value)


def whole(plugin: object, name: str, least: int = 1) -> None:
    value = whole_number(_label(plugin, name), getattr(plugin, name), least)
    object.__setattr__(plugin, name, value)


def flag(plugin: object, name: str) -> None:
    object.__setattr__(plugin, name, true_or_false(_label(plugin, name), getattr(plugin, name)))


def _label(plugin: object, name: str) -> str:
    return f"{name} of {type(plugin).__name__}"
