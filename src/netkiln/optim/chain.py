"""`Optimizer`: plugins in a row."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from netkiln.errors import ShapeError, UsageError
from netkiln.layers.labels import labelled
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.updater import Trainable, Updater
from netkiln.tensor.core import Tensor


@dataclass(frozen=True, init=False, repr=False)
class Optimizer(Plugin):
    """A chain of plugins. The gradient enters on the left, and each plugin rewrites the delta.

    It holds no state, so one optimizer may serve many models. It is itself a plugin.
    """

    plugins: tuple[Plugin, ...]

    def __init__(self, *plugins: Plugin) -> None:
        for plugin in plugins:
            if not isinstance(plugin, Plugin):
                raise UsageError(
                    f"An optimizer is made of plugins such as Adam(), each an argument of its own, "
                    f"but got {plugin!r}."
                )
        object.__setattr__(self, "plugins", plugins)

    def __repr__(self) -> str:
        return f"Optimizer({', '.join(map(repr, self.plugins))})"

    def bind(self, trainable: Trainable) -> Updater:
        """Fresh state for training a model, an `nk.Weight`, or a dict of those."""
        return Updater(self, trainable)

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        for index, plugin in enumerate(self.plugins):
            with labelled(type(plugin).__name__), ExitStack() as stages:
                for update in updates.values():
                    stages.enter_context(update._stage(index))
                deltas = _checked(plugin.deltas(deltas, updates), updates)
        return deltas


def _checked(deltas: Mapping[str, Tensor], updates: Mapping[str, Update]) -> dict[str, Tensor]:
    if not isinstance(deltas, Mapping) or deltas.keys() != updates.keys():
        raise UsageError("deltas must return a dict with the keys that it was given.")
    for name, update in updates.items():
        delta = deltas[name]
        if not isinstance(delta, Tensor) or delta.extents != update.weight.extents:
            raise ShapeError(f"The delta of {name!r} must be {update.weight}, but is {delta!r}.")
    return {name: deltas[name].transpose(*x.weight.axes) for name, x in updates.items()}
