"""Between variables by name and the arrays of a file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from netkiln.engines.base import Cell
from netkiln.errors import FormatError
from netkiln.ir.graph import Array
from netkiln.module.settings import Setting
from netkiln.module.store import is_private
from netkiln.optim.gating import TERM
from netkiln.optim.settings import OUTSIDE
from netkiln.tensor.variables import Variable

T = TypeVar("T")


def arrays_of(variables: Mapping[str, Variable]) -> dict[str, Array]:
    return {name: variable.numpy() for name, variable in variables.items()}


def prefixed(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {prefix + name: array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """The inverse of `prefixed`. Arrays without the prefix are left out."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def frozen_names(variables: Mapping[str, Variable]) -> list[str]:
    return [name for name, x in variables.items() if x.frozen]


def set_frozen(variables: Mapping[str, Variable], names: Iterable[str]) -> None:
    frozen = set(names)
    for name, x in variables.items():
        if x.frozen != (name in frozen):
            x.frozen = name in frozen


def check_fit(variables: Mapping[str, Variable], arrays: Mapping[str, Array], owner: str) -> None:
    """Insist on one array for each variable, of exactly its shape and dtype, and on no other."""
    wanted = {name: _described(x.cell) for name, x in variables.items()}
    found = {name: _described(array) for name, array in arrays.items()}
    for name in wanted | found:
        if wanted.get(name) != found.get(name) and (name in found or not is_private(name)):
            raise FormatError(
                f"{name!r} is {wanted.get(name, 'missing')} in {owner}, but "
                f"{found.get(name, 'missing')} among the file's arrays."
            )


def with_later_slots(
    state: Mapping[str, Variable], arrays: Mapping[str, Array]
) -> dict[str, Array]:
    """The arrays of an updater, with first values for the slots and settings that a file lacks.

    Settings of layers and of the loss are no part of the chain, and may have gone since.
    """
    held = (key.removesuffix("held") for key in arrays if key.endswith(".held"))
    later = {key: np.zeros(()) for x in held if (key := x + "examples") in state}
    for key, x in state.items():
        if re.search(rf"\.{TERM}(\d+|\d+_examples|_held)$", key):
            later[key] = np.zeros(x.cell.shape, x.dtype)
        is_later = key.startswith(OUTSIDE) or key.endswith((".strength", ".limit"))
        if is_later and isinstance(x, Setting):
            later[key] = np.array(x.initial, "float64")
    return later | {k: x for k, x in arrays.items() if k in state or not k.startswith(OUTSIDE)}


def _described(array: Array | Cell) -> str:
    return f"{array.dtype}{list(array.shape)}"
