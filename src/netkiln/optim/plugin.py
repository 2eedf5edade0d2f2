"""The protocol between an optimizer and its plugins."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from netkiln import ops
from netkiln.data.axes import Axes, axis_names
from netkiln.engines.base import Cell
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node
from netkiln.optim.guard import LARGEST_GRADIENT, LARGEST_RATE
from netkiln.optim.intervals import Interval, largest_result
from netkiln.serialization.equality import ByValue
from netkiln.tensor.core import Operand, Tensor
from netkiln.tensor.trace import active
from netkiln.tensor.variables import Variable, Weight

COUNT = ":count"


@dataclass(frozen=True)
class Plugin(ByValue):
    """One stage of an optimizer: a frozen dataclass that overrides `delta`, or else `deltas`."""

    _normalizes: ClassVar[bool] = False
    """Whether the size of its result is the same whatever factor its deltas came with."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if vars(cls).keys() & {"delta", "deltas"} and "largest_delta" not in vars(cls):
            cls.largest_delta = Plugin.largest_delta  # type: ignore[method-assign]

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        """Rewrite one weight's delta. After the last plugin, the weight takes `weight -= delta`."""
        raise UsageError(f"{type(self).__name__} must define delta or deltas.")

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        """Rewrite the deltas of all weights at once. Both arguments go by the weights' names."""
        return {name: self.delta(delta, updates[name]) for name, delta in deltas.items()}

    def largest_delta(self, largest: float) -> float:
        """A bound on the result and the slots, if no incoming delta was ever beyond `largest`.

        It saves the NaN guard a look at every new value. Define it only where the bound cannot be
        derived from the formula. Factors that go through `update.scaled` do not count.
        """
        return math.inf

    def observe(
        self, scores: Mapping[str, float], settings: Mapping[str, float]
    ) -> Mapping[str, float]:
        """Answer `updater.observe(scores)` with new values for some of this plugin's settings."""
        return {}

    def _walk(self) -> Iterator[Plugin]:
        yield self

    def _normalized(self, names: Collection[str]) -> Collection[str]:
        """Those of these weights for which it would cancel an earlier learning rate."""
        return names if self._normalizes else ()


class Update:
    """What a plugin knows of the weight that it is updating."""

    name: str
    weight: Tensor
    """The weight's value before this update."""
    step: Tensor
    """The number of this update of this weight, from 1."""

    def __init__(
        self, name: str, weights: Mapping[str, Weight], state: dict[str, Variable], examples: Tensor
    ) -> None:
        self.name, self.weight, self.step = name, weights[name].value, state[f"{name}:step"] + 1
        self._weights, self._state = weights, state
        self._place = ""
        """The running plugin's position in the chain, which keeps its slots apart from others'."""
        self._condition: Tensor | None = None
        self._gate: Tensor | None = None
        """The condition as it was when the running plugin began."""
        self._afterwards: list[Callable[[Tensor], object]] = []
        self._known_afterwards = 0
        self._rate = ops.constant(1, dtype="float64")
        self._is_normalized_later = False
        self._postponed: list[Tensor] = []
        """Factors on the rate that a later plugin would have cancelled. They apply at the end."""
        self._examples = examples
        """The number of examples that the delta is the mean over."""
        self._is_flush = False
        """Whether no gradient has come, and `Accumulate` is to pass on what it holds."""
        self._largest, self._premises = LARGEST_GRADIENT, list[Tensor]()
        """A bound on the delta at this point of the chain, and what else it rests on."""
        self._must_be_finite: list[Tensor] = []
        """The deltas that `SkipNonFinite` has seen. A later clip may hide their NaN."""
        self._slots: dict[Cell, tuple[Node, float]] = {}
        self._settings, self._factors = list[Tensor](), list[Tensor]()
        """What the running plugin has used: each slot with its old value and its first."""
        self._decay = 0.0
        """The multiple of the weight that plugins have added to the delta."""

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
        if slot.dtype in FLOATS:
            self._slots.setdefault(slot.cell, (slot.node, fill))
        return slot if self._gate is None else _GatedSlot(slot, self._gate, self)

    def setting(self, name: str, value: float) -> Tensor:
        """A number, at first `value`, that can be changed without compiling again."""
        key = f":{self._place}{name}"
        if key not in self._state:
            self._state[key] = Variable(value, dtype="float64", name=key)
        self._settings.append(self._state[key].astype(self.weight.dtype))
        return self._settings[-1]

    def scaled(self, delta: Tensor, factor: Tensor) -> Tensor:
        """delta * factor, for a scalar that is part of the rate, as in `updater.current_rates()`.

        Ahead of a plugin that would cancel it, such as `Adam`, it applies at the end of the chain.
        """
        if not isinstance(factor, Tensor) or factor.axes:
            raise ShapeError(f"A factor on the rate must be a tensor without axes, not {factor!r}.")
        self._rate = self._rate * factor
        self._factors.append(factor)
        self._premises.append(abs(self._rate) <= LARGEST_RATE)
        if self._is_normalized_later:
            self._postponed.append(factor.astype(self.weight.dtype))
            return delta
        return delta * factor.astype(self.weight.dtype)

    def only_if(self, condition: Tensor) -> None:
        """Leave the weight, its step count and later plugins' slots alone unless a scalar holds."""
        if not isinstance(condition, Tensor) or condition.dtype != "bool" or condition.axes:
            raise ShapeError(f"A condition must be a bool tensor without axes, not {condition!r}.")
        self._condition = condition if self._condition is None else self._condition & condition

    def afterwards(self, function: Callable[[Tensor], object]) -> None:
        """Call a function on the weight's new value. What it writes is part of this update."""
        self._afterwards.append(function)

    def _bound(self, plugin: Plugin, given: Mapping[Node, Interval], result: Tensor) -> None:
        """Carry the bound on the delta past the plugin that has just run."""
        largest = plugin.largest_delta(self._largest)
        if largest == math.inf > self._largest:
            versions = active("A plugin").versions
            known = dict(given)
            known |= dict.fromkeys((x.node for x in self._settings), (0.0, LARGEST_RATE))
            known |= dict.fromkeys((x.node for x in self._factors), (-1.0, 1.0))
            known |= {old: (fill, fill) for old, fill in self._slots.values()}
            slots = {old: versions[cell][-1] for cell, (old, _) in self._slots.items()}
            if len(self._afterwards) == self._known_afterwards:  # those are yet to be traced
                largest = largest_result([result.node], known, slots)
            self._premises += [(x >= 0) & (x <= LARGEST_RATE) for x in self._settings]
        self._largest = max(self._largest, largest)
        self._slots, self._settings, self._factors = {}, [], []
        self._known_afterwards = len(self._afterwards)

    @contextmanager
    def _stage(self, index: int, is_normalized_later: bool) -> Iterator[None]:
        """Run one plugin, under the condition that those before it have set."""
        outer = self._place, self._gate, self._is_normalized_later
        self._place, self._gate = f"{self._place}{index}.", self._condition
        self._is_normalized_later |= is_normalized_later
        yield
        self._place, self._gate, self._is_normalized_later = outer


class _GatedSlot(Variable):
    """A view of a slot that takes a new value only if a condition holds.

    `set` gives the outcome of that choice, so that the chain stays one pass over the weight.
    """

    def __init__(self, slot: Variable, condition: Tensor, update: Update) -> None:
        self.name, self.axes, self.cell, self.lock = slot.name, slot.axes, slot.cell, slot.lock
        self._condition, self._update = condition, update

    @property
    def _label(self) -> str:
        return f"The variable {self.name!r}"

    def set(self, value: Operand) -> Tensor:
        if not self._update._place:  # in `afterwards`, which has the whole update's condition
            return super().set(value)
        return super().set(ops.where(self._condition, value, self.value))
