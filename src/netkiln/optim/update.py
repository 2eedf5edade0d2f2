"""One weight's update, on its way through a chain of plugins."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.data.axes import Axes, axis_names
from netkiln.errors import ShapeError
from netkiln.ir.graph import Node
from netkiln.ir.sizes import Size
from netkiln.module.settings import Setting
from netkiln.optim.guard import LARGEST_RATE, Bound
from netkiln.optim.rows import AllRows
from netkiln.tensor.core import Operand, Tensor
from netkiln.tensor.variables import Variable, Weight

COUNT = ":count"


class Term(NamedTuple):
    """The part of a delta that comes from a further mean in the loss, and that mean's count."""

    delta: Operand
    examples: Tensor


@dataclass
class ChainState:
    """What the plugins so far have decided for one weight, apart from its delta."""

    weights: Mapping[str, Weight]
    """All that the optimizer is bound to, frozen ones too."""
    variables: dict[str, Variable]
    """The optimizer's state, to which plugins add their slots."""
    examples: Tensor
    """The number of examples that the delta is the mean over."""
    rows: AllRows
    """Those of the weight and of its slots that the update may change."""
    terms: list[Term] = field(default_factory=list)
    """With several outputs, the parts of the delta and of `examples` from all but the first."""
    has_terms: Operand = False
    """Whether those are known. Otherwise they are zero."""
    is_flush: bool = False
    """Whether no gradient has come, and `Accumulate` is to pass on what it holds."""
    place: str = ""
    """The running plugin's position in the chain, which keeps its slots apart from others'."""
    condition: Tensor | None = None
    gate: Tensor | None = None
    """The condition as it was when the running plugin began."""
    rate: Tensor = field(default_factory=lambda: ops.constant(1, dtype="float64"))
    is_normalized_later: bool = False
    postponed: list[Tensor] = field(default_factory=list)
    """Factors on the rate that a later plugin would have cancelled. They apply at the end."""
    afterwards: list[Callable[[Tensor], object]] = field(default_factory=list)
    bound: Bound = field(default_factory=Bound)

    @contextmanager
    def stage(self, index: int, is_normalized_later: bool) -> Iterator[None]:
        """Run one plugin, under the condition that those before it have set."""
        outer = self.place, self.gate, self.is_normalized_later
        self.place, self.gate = f"{self.place}{index}.", self.condition
        self.is_normalized_later |= is_normalized_later
        yield
        self.place, self.gate, self.is_normalized_later = outer


class Update:
    """What a plugin knows of the weight that it is updating.

    It has the weight's `name`, its value `weight` before this update, and `step`, the number of
    this update of this weight, from 1. The optimizer makes one from the state of its `chain`.
    """

    def __init__(self, name: str, chain: ChainState) -> None:
        self.name, self._chain = name, chain
        self.weight = chain.rows.read(chain.weights[name])
        self.step = chain.variables[f"{name}:step"] + 1

    @property
    def count(self) -> Tensor:
        """The number of updates that the whole chain has made so far, frozen weights or not."""
        variables = self._chain.variables
        if COUNT not in variables:
            variables[COUNT] = Variable(0, dtype="int64", name=COUNT)
        return variables[COUNT].value

    def slot(
        self, name: str, fill: float = 0, *, axes: Axes | None = None, dtype: Any = None
    ) -> Variable:
        """State of this plugin for this weight, such as a running mean.

        Args:
            name, fill: Its name within the plugin, and its first value.
            axes, dtype: The weight's by default. It may have just some of the weight's axes.
        """
        chain, names = self._chain, self.weight.axes if axes is None else axis_names(axes)
        key = f"{self.name}:{chain.place}{name}"
        if key not in chain.variables:
            start = np.broadcast_to(fill, [chain.weights[self.name].size(axis) for axis in names])
            chain.variables[key] = Variable(
                start, names, dtype=dtype or self.weight.dtype, name=key
            )
            chain.variables[key].lock = chain.weights[self.name].lock
        slot = _SlotView(chain.variables[key], chain)
        chain.bound.slots.setdefault(slot.cell, (slot, slot.node, fill))
        return slot

    def setting(self, name: str, value: float, *, least: float = -math.inf) -> Tensor:
        """A number that `updater.settings` can change without compiling again.

        Args:
            name, value, least: Its name within the plugin, its first value, and its lowest.
        """
        chain, key = self._chain, f":{self._chain.place}{name}"
        if key not in chain.variables:
            chain.variables[key] = Setting(value, key, least)
        chain.bound.settings.append(chain.variables[key].astype(self.weight.dtype))
        return chain.bound.settings[-1]

    def scaled(self, delta: Tensor, factor: Tensor) -> Tensor:
        """delta * factor, for a scalar that is part of the rate, as in `updater.current_rates()`.

        Ahead of a plugin that would cancel it, such as `Adam`, it applies at the end of the chain.
        """
        if not isinstance(factor, Tensor) or factor.axes:
            raise ShapeError(f"A factor on the rate must be a tensor without axes, not {factor!r}.")
        chain = self._chain
        chain.rate = chain.rate * factor
        chain.bound.factors.append(factor)
        chain.bound.premises.append(abs(chain.rate) <= LARGEST_RATE)
        if chain.is_normalized_later:
            chain.postponed.append(factor.astype(self.weight.dtype))
            return delta
        return delta * factor.astype(self.weight.dtype)

    def only_if(self, condition: Tensor) -> None:
        """Leave the weight, its step count and later slots alone unless the condition holds."""
        if not isinstance(condition, Tensor) or condition.dtype != "bool" or condition.axes:
            raise ShapeError(f"A condition must be a bool tensor without axes, not {condition!r}.")
        chain = self._chain
        chain.condition = condition if chain.condition is None else chain.condition & condition

    def afterwards(self, function: Callable[[Tensor], object]) -> None:
        """Call a function on the weight's new value. What it writes is part of this update."""
        self._chain.afterwards.append(function)
        self._chain.bound.is_traced = False


def chain_of(update: Update) -> ChainState:
    return update._chain  # noqa: SLF001


class _SlotView(Variable):
    """A slot as a plugin has it: the rows of the update, written only if its condition holds.

    `set` gives the outcome of that choice, so that the chain stays one pass over the weight.
    """

    def __init__(self, slot: Variable, chain: ChainState) -> None:
        self.name, self.axes, self.cell, self.lock = slot.name, slot.axes, slot.cell, slot.lock
        self._slot, self._chain, self._rows, self._gate = slot, chain, chain.rows, chain.gate

    @property
    def _label(self) -> str:
        return f"The variable {self.name!r}"

    @property
    def node(self) -> Node:  # type: ignore[override]
        return self._rows.read(self._slot).node

    @property
    def extents(self) -> dict[str, Size]:
        return dict(zip(self.axes, self.node.shape))

    def set(self, value: Operand) -> Tensor:
        if not self._chain.place:  # in `afterwards`, which has all rows and the update's condition
            return self._slot.set(value)
        chosen = value if self._gate is None else ops.where(self._gate, value, self.value)
        return self._rows.write(self._slot, chosen)
