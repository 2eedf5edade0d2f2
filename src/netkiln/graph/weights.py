"""A model's weights as arrays by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from netkiln.data.arrays import clean
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.module.store import is_private
from netkiln.support.arguments import look_up
from netkiln.tensor.trace import is_tracing
from netkiln.tensor.variables import Variable, Weight


class Weights(Mapping[str, Array]):
    """Reading a key gives a read-only copy, and assigning to it sets the weight."""

    def __init__(self, variables: Mapping[str, Variable], owner: object = None) -> None:
        if is_tracing():
            raise UsageError(
                "model.weights holds arrays, which a step would keep for good. Inside a step, "
                "model.variables gives the weights as tensors."
            )
        self._variables, self._owner = variables, owner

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
        """Set several weights: all of them, or none if one does not fit."""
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
        self._drop_notes({name: array for name, (_, array) in zip(values, checked)})
        for variable, array in checked:
            variable.assign(array)

    def _drop_notes(self, assigned: Mapping[str, Any]) -> None:
        """A layer's private notes on its state do not hold for values from elsewhere."""
        states = (name for name in assigned if not isinstance(self._variables[name], Weight))
        new = (x for x in states if not np.array_equal(self[x], assigned[x]))
        layers = {name.rpartition(".")[0] for name in new}
        for name, note in self._variables.items() if layers else ():
            if is_private(name) and name not in assigned and name.rpartition(".")[0] in layers:
                note.assign(np.zeros(note.cell.shape))
