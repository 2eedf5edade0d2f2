"""The protocol between an optimizer and its plugins."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.layers.equality import ByValue
from netkiln.tensor.core import Operand, Tensor
from netkiln.tensor.types import Axes, axis_names
from netkiln.tensor.variables import Variable, Weight

COUNT = ":count"


@dataclass(frozen=True)
class Plugin(ByValue):
    """One stage of an optimizer: a frozen dataclass that overrides `delta`, or else `deltas`."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        """Rewrite one weight's delta. After the last plugin, the weight takes `weight -= delta`."""
        raise UsageError(f"{type(self).__name__} must define delta or deltas.")

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        """Rewrite the deltas of all weights at once. Both arguments go by the weights' names."""
        return {name: self.delta(delta, updates[name]) for name, delta in deltas.items()}

    def observe(
        self, scores: Mapping[str, float], settings: Mapping[str, float]
    ) -> Mapping[str, float]:
        """Answer `updater.observe(scores)` with new values for some of this plugin's settings."""
        return {}

    def _walk(self) -> Iterator[Plugin]:
        yield self


class Update:
    """What a plugin knows of the weight that it is updating."""

    name: str
    weight: Tensor
    """The weight's value before this update."""
    step: Tensor
    """The number of this update of this weight, from 1."""

    def __init__(
        self, name: str, weights: Mapping[str, Weight], state: dict[str, Variable]
    ) -> None:
        self.name, self.weight, self.step = name, weights[name].value, state[f"{name}:step"] + 1
        self._weights, self._state = weights, state
        self._place = ""
        """The running plugin's position in the chain, which keeps its slots apart from others'."""
        self._condition: Tensor | None = None
        self._gate: Tensor | None = None
        """The condition as it was when the running plugin began."""
        self._afterwards: list[Callable[[Tensor], object]] = []
        self._rate = ops.constant(1, dtype="float64")

    @property
    def count(self) -> Tensor:
        """The number of updates that the whole chain has made so far, frozen weights or not."""
        if COUNT not in self._state:
            self._state[COUNT] = Variable(0, dtype="int64", name=COUNT)
        return self._state[COUNT].value

    def slot(
        self, name: str, fill: float = 0, *, axes: Axes | None = None, dtype: Any = None
    ) -> Variable:
        """State of this plugin for this weight, with the weight's axes or with some of them."""
        names = self.weight.axes if axes is None else axis_names(axes)
        key = f"{self.name}:{self._place}{name}"
        if key not in self._state:
            start = np.broadcast_to(fill, [self.weight.size(axis) for axis in names])
            self._state[key] = Variable(start, names, dtype=dtype or self.weight.dtype, name=key)
            self._state[key].lock = self._weights[self.name].lock
        slot = self._state[key]
        return slot if self._gate is None else _GatedSlot(slot, self._gate)

    def setting(self, name: str, value: float) -> Tensor:
        """A number, at first `value`, that can be changed without compiling again."""
        key = f":{self._place}{name}"
        if key not in self._state:
            self._state[key] = Variable(value, dtype="float64", name=key)
        return self._state[key].astype(self.weight.dtype)

    def scaled(self, delta: Tensor, factor: Tensor) -> Tensor:
        """delta * factor, for a scalar that `updater.current_rates()` counts into the rate."""
        if not isinstance(factor, Tensor) or factor.axes:
            raise ShapeError(f"A factor on the rate must be a tensor without axes, not {factor!r}.")
        self._rate = self._rate * factor
        return delta * factor.astype(self.weight.dtype)

    def only_if(self, condition: Tensor) -> None:
        """Leave the weight, its step count and later plugins' slots alone unless a scalar holds."""
        if not isinstance(condition, Tensor) or condition.dtype != "bool" or condition.axes:
            raise ShapeError(f"A condition must be a bool tensor without axes, not {condition!r}.")
        self._condition = condition if self._condition is None else self._condition & condition

    def afterwards(self, function: Callable[[Tensor], object]) -> None:
        """Call a function on the weight's new value. What it writes is part of this update."""
        self._afterwards.append(function)

    @contextmanager
    def _stage(self, index: int) -> Iterator[None]:
        """Run one plugin, under the condition that those before it have set."""
        outer = self._place, self._gate
        self._place, self._gate = f"{self._place}{index}.", self._condition
        yield
        self._place, self._gate = outer


class _GatedSlot(Variable):
    """A view of a slot that takes a new value only if a condition holds.

    `set` gives the outcome of that choice, so that the chain stays one pass over the weight.
    """

    def __init__(self, slot: Variable, condition: Tensor) -> None:
        self.name, self.axes, self.cell, self.lock = slot.name, slot.axes, slot.cell, slot.lock
        self._condition = condition

    @property
    def _label(self) -> str:
        return f"The variable {self.name!r}"

    def set(self, value: Operand) -> Tensor:
        return super().set(ops.where(self._condition, value, self.value))
