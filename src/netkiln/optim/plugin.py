"""The protocol between an optimizer and its plugins."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from netkiln.errors import UsageError
from netkiln.optim.update import Update
from netkiln.serialization.equality import ByValue
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Plugin(ByValue):
    """One stage of an optimizer: a frozen dataclass that overrides `delta`, or else `deltas`.

    >>> class SignSGD(nk.optim.Plugin):
    ...     def delta(self, delta, update):
    ...         return nk.ops.sign(delta)
    >>> optimizer = nk.optim.Optimizer(SignSGD(), nk.optim.LearningRate(0.01))
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if vars(cls).keys() & {"delta", "deltas"} and "largest_delta" not in vars(cls):
            cls.largest_delta = Plugin.largest_delta  # type: ignore[method-assign]

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        """Rewrite the delta of one weight's update. In the end it takes `weight -= delta`."""
        raise UsageError(f"{type(self).__name__} must define delta or deltas.")

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        """Rewrite the deltas of all weights at once. They and the updates go by name."""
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


class Adaptive(Plugin):
    """A rule such as Adam's, whose result ignores any constant factor on its deltas."""


class Nested(Plugin):
    """A plugin made of plugins."""

    plugins: tuple[Plugin, ...]


def leaves(plugin: Plugin, place: str = "") -> Iterator[tuple[str, Plugin]]:
    """The plugins that are not made of others, in their order, each after its place: "2.0."."""
    if isinstance(plugin, Nested):
        for index, part in enumerate(plugin.plugins):
            yield from leaves(part, f"{place}{index}.")
    else:
        yield place, plugin
