"""In a population, agents of one build trace their loops once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from netkiln.engines.base import Cell
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.jit.traced import Traced
from netkiln.optim.updater import Updater
from netkiln.rl.signals import Signals
from netkiln.serialization.tags import is_built_in
from netkiln.tensor.variables import Variable
from netkiln.training.sharing import Tracer, contents, shared_traces

RUN_TIME_SETTINGS = {"env", "env_kwargs", "seed", "rate"}


def trace(agent: Any, signals: Signals, task: Any, step: Any, make: Tracer) -> Traced:
    """What `make` gives. `task` has all else than the settings that a trace depends on."""
    shared = shared_traces.get()
    if shared is None or not is_built_in(type(agent)):  # a user's may trace by any attribute
        return make()
    variables = _AgentVariables(agent, signals)
    settings = [getattr(agent, x.name) for x in fields(agent) if x.name not in RUN_TIME_SETTINGS]
    forms = {(path, x.cell.shape, x.dtype, x.frozen) for path, x in variables.found.items()}
    key = type(agent), step, frozenset(forms)
    return shared.trace(lambda: (key, contents([settings, task])), variables, make)


class _AgentVariables:
    """Those of one agent, by their paths from it. Those of signals are made while it is traced."""

    def __init__(self, agent: Any, signals: Signals) -> None:
        self._signals, self.found = signals, dict(_walk(agent, (), {id(signals)}))

    def names(self) -> dict[Cell, Any]:
        signals = {x.cell: name for name, x in self._signals.totals.items()}
        return {x.cell: path for path, x in self.found.items()} | signals

    def cell(self, name: Any, like: Cell) -> Cell:
        return (self._signals.total(name) if isinstance(name, str) else self.found[name]).cell


def _walk(value: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[Any, Variable]]:
    if id(value) in seen:
        return
    if isinstance(value, Variable):
        yield path, value
    parts = _parts(value)
    if parts or isinstance(value, Variable):
        seen.add(id(value))
    for key, part in parts.items():
        yield from _walk(part, (*path, key), seen)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Model):
        return {**value.variables, **network_of(value).store.settings_by_name()}
    if isinstance(value, Updater):
        return value.state
    if isinstance(value, dict | list | tuple):
        return value if isinstance(value, dict) else dict(enumerate(value))
    is_own = type(value).__module__.startswith("netkiln.rl.")
    is_data = is_dataclass(value) and not hasattr(value, "learn")  # such as a layer or a curve
    return getattr(value, "__dict__", {}) if is_own and not is_data else {}
