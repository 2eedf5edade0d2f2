"""Plugins made of plugins: `Optimizer` and `Only`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from netkiln.errors import ShapeError, UsageError
from netkiln.ops.operands import blaming, labelled
from netkiln.optim.binding import Trainable
from netkiln.optim.gating import Accumulate, Average, SkipNonFinite
from netkiln.optim.plugin import Adaptive, Nested, Plugin
from netkiln.optim.scaling import L1, L2
from netkiln.optim.update import Update, chain_of
from netkiln.optim.updater import Updater
from netkiln.support.arguments import look_up, matching
from netkiln.tensor.core import Tensor

_KEEP_TERMS = Nested, Accumulate, Average, SkipNonFinite, L1, L2
"""After any other plugin, the part that each output has in a delta is no longer known."""


@dataclass(frozen=True, init=False, repr=False)
class Optimizer(Nested):
    """A chain of plugins. The gradient enters on the left, and each plugin rewrites the delta.

    It holds no state, so one optimizer may serve many models. It is itself a plugin.

    >>> from netkiln import optim
    >>> chain = optim.Optimizer(optim.ClipGlobalNorm(1.0), optim.Adam(), optim.LearningRate(1e-3))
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

    def bind(self, trainable: Trainable, *, concurrent: bool = False) -> Updater:
        """Fresh state for what is `trainable`: a model, an `nk.Weight`, or a dict of those.

        With `concurrent`, several threads may run a step that uses it at the same time. Each
        weight changes together with its slots and step count, under its own lock.
        """
        return Updater(self, trainable, concurrent)

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        chains = {name: chain_of(update) for name, update in updates.items()}
        weights = next(iter(chains.values())).weights
        for index, plugin in enumerate(self.plugins):
            later = _normalized(self.plugins[index + 1 :], weights)
            with labelled(type(plugin).__name__), ExitStack() as stages:
                for name, chain in chains.items():
                    stages.enter_context(chain.stage(index, name in later))
                bounds = {name: chain.bound for name, chain in chains.items()}
                given = {deltas[k].node: (-x.largest, x.largest) for k, x in bounds.items()}
                deltas = _checked(plugin.deltas(deltas, updates), updates)
                for name, bound in bounds.items():
                    if not isinstance(plugin, Nested):
                        bound.advance(plugin.largest_delta(bound.largest), given, deltas[name])
                if not isinstance(plugin, _KEEP_TERMS):
                    for chain in chains.values():
                        chain.terms = []
                deltas = {name: chain.rows.confined(deltas[name]) for name, chain in chains.items()}
        return deltas

    def observe(
        self, scores: Mapping[str, float], settings: Mapping[str, float]
    ) -> Mapping[str, float]:
        changed = {}
        for index, plugin in enumerate(self.plugins):
            place = f"{index}."
            own = {k.removeprefix(place): x for k, x in settings.items() if k.startswith(place)}
            with blaming(type(plugin).__name__):
                for name, value in plugin.observe(scores, own).items():
                    look_up("setting", name, own)
                    changed[place + name] = float(value)
        return changed


@dataclass(frozen=True, init=False, repr=False)
class Only(Nested):
    """Apply plugins to the weights, or layers, whose names fit a pattern such as "*.kernel".

    The deltas of the others pass unchanged. A pattern that fits no weight is an error.
    """

    pattern: str
    plugins: tuple[Plugin, ...]

    def __init__(self, pattern: str, *plugins: Plugin) -> None:
        if not isinstance(pattern, str) or not plugins:
            raise UsageError(
                'Only takes a pattern and then plugins, as in Only("head", Scale(10)), but got '
                f"{(pattern, *plugins)!r}."
            )
        object.__setattr__(self, "pattern", pattern)
        object.__setattr__(self, "plugins", Optimizer(*plugins).plugins)

    def __repr__(self) -> str:
        return f"Only({', '.join(map(repr, (self.pattern, *self.plugins)))})"

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        bound = chain_of(next(iter(updates.values()))).weights
        chosen = {name: updates[name] for name in matching(self.pattern, bound) if name in updates}
        if not chosen:
            return deltas
        return {**deltas, **Optimizer(*self.plugins).deltas({k: deltas[k] for k in chosen}, chosen)}

    def observe(
        self, scores: Mapping[str, float], settings: Mapping[str, float]
    ) -> Mapping[str, float]:
        return Optimizer(*self.plugins).observe(scores, settings) if settings else {}


def _normalized(plugins: Sequence[Plugin], weights: Collection[str]) -> set[str]:
    """The weights for which one of these plugins would cancel an earlier learning rate."""
    found: set[str] = set()
    for plugin in plugins:
        if isinstance(plugin, Adaptive):
            return set(weights)
        if isinstance(plugin, Nested) and (inner := _normalized(plugin.plugins, weights)):
            if isinstance(plugin, Only):
                inner &= set(matching(plugin.pattern, weights))
            found |= inner
    return found


def _checked(deltas: Mapping[str, Tensor], updates: Mapping[str, Update]) -> dict[str, Tensor]:
    if not isinstance(deltas, Mapping) or deltas.keys() != updates.keys():
        raise UsageError("deltas must return a dict with the keys that it was given.")
    for name, update in updates.items():
        delta = deltas[name]
        if not isinstance(delta, Tensor) or delta.extents != update.weight.extents:
            raise ShapeError(f"The delta of {name!r} must be {update.weight}, but is {delta!r}.")
    return {name: deltas[name].transpose(*x.weight.axes) for name, x in updates.items()}
