"""Taking the values of weights from another model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from netkiln.data.arrays import numeric
from netkiln.errors import ShapeError, UsageError
from netkiln.graph.weights import Weights
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.module.store import is_private
from netkiln.support.arguments import listing, real_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import is_tracing
from netkiln.tensor.variables import Variable


class Transfer(NamedTuple):
    """The names that `load_weights` set, and for every other name on either side, why not."""

    loaded: list[str]
    skipped: dict[str, str]


def load_by_name(own: Mapping[str, Variable], source: Mapping[str, Any], strict: bool) -> Transfer:
    """The source holds variables or arrays."""
    weights = Weights(own)
    values: dict[str, Array] = {}
    skipped: dict[str, str] = {}
    for name, variable in own.items():
        if name not in source:
            skipped[name] = "not in the source"
            continue
        other = source[name]
        is_variable = isinstance(other, Variable)
        array = other.numpy() if is_variable else numeric(other, f"The new value of {name!r}")
        if array.shape == variable.type.shape and (not is_variable or other.axes == variable.axes):
            values[name] = array
        else:
            found = other.type if is_variable else array.shape
            skipped[name] = f"{variable.type} here, but {found} in the source"
    skipped |= {name: "only in the source" for name in source if name not in own}
    skipped = {name: reason for name, reason in skipped.items() if not is_private(name)}
    loaded = [name for name in values if not is_private(name)]
    if skipped and (strict or not loaded):
        reasons = listing(f"{name}: {reason}" for name, reason in skipped.items())
        raise ShapeError(
            f"load_weights changed nothing, as {'not every' if loaded else 'no'} weight fits: "
            f"{reasons}. Weights go by name, so give the layers the same names in both."
        )
    weights.update(values)
    return Transfer(loaded, skipped)


def move_toward(
    own: Mapping[str, Variable], source: Mapping[str, Variable], rate: float | Tensor
) -> None:
    if not isinstance(rate, Tensor) and real_number("rate of move_toward", rate, 0) > 1:
        raise UsageError(f"rate of move_toward must be at most 1, but is {rate}.")
    ours, theirs = ({name: x.type for name, x in side.items()} for side in (own, source))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise ShapeError(
                f"move_toward needs models with the same weights, but {name!r} is "
                f"{ours.get(name, 'missing')} here and {theirs.get(name, 'missing')} in the "
                "source. Make one with the other's copy()."
            )
    read: Any = (lambda x: x.value) if is_tracing() else Variable.numpy
    for name, x in own.items():
        other = source[name]
        copies = x.dtype not in FLOATS or (not isinstance(rate, Tensor) and rate == 1)
        if other is not x:
            x.assign(read(other) if copies else (1 - rate) * read(x) + rate * read(other))
