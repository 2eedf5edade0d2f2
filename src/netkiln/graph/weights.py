"""A model's weights as arrays by name, and taking their values from another model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from netkiln.data.arrays import clean, numeric
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.module.quantized import as_floats_for, refuse_to_train
from netkiln.module.store import is_private
from netkiln.support.arguments import listing, look_up, real_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import is_tracing
from netkiln.tensor.variables import Variable, Weight


class Weights(Mapping[str, Array]):
    """What `model.weights` is. Reading a key gives a read-only copy, and assigning sets it."""

    def __init__(self, variables: Mapping[str, Variable], model: object = None) -> None:
        if is_tracing():
            raise UsageError(
                "model.weights holds arrays, which a step would keep for good. Inside a step, "
                "model.variables gives the weights as tensors."
            )
        self._variables, self._model = variables, model

    def __getitem__(self, name: str) -> Array:
        return look_up("weight", name, self._variables).numpy()

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __contains__(self, name: object) -> bool:
        return name in self._variables

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._variables if not is_private(name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr({name: self._variables[name].type for name in self})

    def update(self, values: Mapping[str, Any]) -> None:
        """Set several weights to `values` by name: all of them, or none if one does not fit."""
        checked = []
        for name, value in values.items():
            variable = look_up("weight", name, self._variables)
            array = clean(value, f"The new value of {name!r}", variable.dtype)
            if array.shape != variable.type.shape:
                raise ShapeError(
                    f"The weight {name!r} has the shape {variable.type.shape}, but got an array of "
                    f"shape {array.shape}. Its axes are ({', '.join(variable.axes)})."
                )
            checked.append((variable, array))
        self._reset_private({name: array for name, (_, array) in zip(values, checked)})
        for variable, array in checked:
            variable.assign(array)

    def _reset_private(self, assigned: Mapping[str, Any]) -> None:
        """Zero a layer's private bookkeeping, which does not hold for state from elsewhere."""
        states = (name for name in assigned if not isinstance(self._variables[name], Weight))
        new = (x for x in states if not np.array_equal(self[x], assigned[x]))
        layers = {name.rpartition(".")[0] for name in new}
        for name, note in self._variables.items() if layers else ():
            if is_private(name) and name not in assigned and name.rpartition(".")[0] in layers:
                note.assign(np.zeros(note.cell.shape))


def model_behind(weights: Weights) -> object:
    return weights._model  # noqa: SLF001


class Transfer(NamedTuple):
    """The names that `load_weights` set, and for every other name on either side, why not."""

    loaded: list[str]
    skipped: dict[str, str]


def load_by_name(
    own: Mapping[str, Variable], source: Mapping[str, Any], strict: bool, by_layer: bool = False
) -> Transfer:
    """Set the variables whose names and shapes fit those of the source's variables or arrays.

    `by_layer` leaves a layer as it is unless all of it fits.
    """
    weights, source = Weights(own), as_floats_for(own, source)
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
    if by_layer and not strict:
        partial = {name.rpartition(".")[0] for name in skipped} - {""}
        for name in [name for name in values if name.rpartition(".")[0] in partial]:
            del values[name]
            skipped[name] = "another weight of its layer does not fit"
    loaded = [name for name in values if not is_private(name)]
    if skipped and (strict or not loaded):
        reasons = listing(f"{name}: {reason}" for name, reason in skipped.items())
        way_out = ", or pass strict=False to take those that fit" if loaded else ""
        raise ShapeError(
            f"load_weights changed nothing, as {'not every' if loaded else 'no'} weight fits: "
            f"{reasons}. Weights go by name, so give the layers the same names in both{way_out}."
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
    if isinstance(rate, Tensor) or rate != 1:  # a blend would mix the scales, and copy the levels
        refuse_to_train(own)
    read: Any = (lambda x: x.value) if is_tracing() else Variable.numpy
    for name, x in own.items():
        other = source[name]
        copies = x.dtype not in FLOATS or (not isinstance(rate, Tensor) and rate == 1)
        if other is not x:
            x.assign(read(other) if copies else (1 - rate) * read(x) + rate * read(other))
