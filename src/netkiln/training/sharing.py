"""Members of one build trace each step once, and run its program on their own variables."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, Protocol

from netkiln import config
from netkiln.engines.base import Cell, Guards
from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.jit.traced import Traced
from netkiln.serialization import Encoder, Json, dumps
from netkiln.serialization.equality import comparable
from netkiln.serialization.tags import is_built_in
from netkiln.training.state import MetricAccumulator, TrainState

RUN_TIME_FIELDS = {
    "optim.LearningRate": {"rate"},
    **{f"optim.{x}": {"strength"} for x in ("L1", "L2", "WeightDecay")},
    **{f"optim.{x}": {"limit"} for x in ("ClipValue", "ClipNorm", "ClipGlobalNorm")},
}
"""By saved name, the fields that a program reads from a variable, so that builds may differ."""

Tracer = Callable[..., Traced]


class Variables(NamedTuple):
    """The `Cells` of a trainer."""

    cells: Mapping[str, Cell]
    sums: Mapping[str, MetricAccumulator]
    """Their variables are made while a step is traced."""

    def names(self) -> dict[Cell, Any]:
        sums = {x.cell: (k, path) for k, own in self.sums.items() for path, x in own.sums.items()}
        return {cell: name for name, cell in self.cells.items()} | sums

    def cell(self, name: Any, like: Cell) -> Cell:
        if isinstance(name, str):
            return self.cells[name]
        return self.sums[name[0]].sum_variable(name[1], list(like.shape)).cell


class Cells(Protocol):
    """The variables of one member, by names that mean the same in every member of its build."""

    def names(self) -> dict[Cell, Any]: ...

    def cell(self, name: Any, like: Cell) -> Cell: ...


class SharedTraces:
    """The traces that the members of a population have made, by all that they depend on."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Traced, list[Any]]] = {}
        self._tracing = threading.RLock()

    def trace(self, build: Callable[[], Any], variables: Cells, make: Tracer) -> Traced:
        """What `make` gives. `build` gives a key that is equal where the traces would be."""
        with self._tracing:  # the GIL would let none trace meanwhile, and they may need this one
            assumed = _circumstances()
            try:
                key = build(), assumed[1]
            except UsageError:  # it holds code, whose meaning cannot be compared
                return make()
            if key in self._known:
                source, names = self._known[key]
                cells = list(map(variables.cell, names, source.cells))
                return _Borrowed(source, cells, make, assumed)
            traced, own = make(), variables.names()
            if all(cell in own for cell in traced.cells):
                self._known[key] = traced, [own[cell] for cell in traced.cells]
            return traced


shared_traces: ContextVar[SharedTraces | None] = ContextVar("netkiln.traces", default=None)


class _Borrowed(Traced):
    """Another member's trace, on these cells. It holds until any guard may have changed."""

    def __init__(self, source: Traced, cells: list[Cell], make: Tracer, assumed: Any) -> None:
        vars(self).update((key, x) for key, x in vars(source).items() if key != "fallback")
        self.cells, self._again = cells, functools.partial(make)
        guards: list[Any] = [(_circumstances, assumed)]
        self.trace = replace(source.trace, assumptions=guards, versions={}, locks={}, remembered={})


def _circumstances() -> tuple[int, bool]:
    return Guards.changes, config.current().debug_nans


def build_of(state: TrainState, variables: Variables, step: Any) -> Any:
    """Equal for trainers that differ only in the values of their variables, and in their seeds.

    `step` tells a trace from the other steps of the same trainer.
    """
    encoder, objective, model = Encoder(), state.objective, state.model
    saved = _without_run_time_fields(encoder.encode((model, state.updater.optimizer)))
    own = [x for x in encoder.objects if not (is_built_in(type(x)) or isinstance(x, Model))]
    return (
        (step, frozenset(variables.cells)),
        dumps([saved, network_of(model).provenance.as_json()["names"], [*objective.scores]]),
        tuple(map(type, encoder.objects)),  # classes of one name may differ
        tuple(x.frozen for x in model.variables.values()),
        contents([objective.loss_of, objective.metrics_of, own]),
    )


def contents(value: Any) -> Any:
    """As `comparable`, but with the attributes that a dataclass neither compares nor saves."""
    if isinstance(value, list | tuple):
        return tuple(map(contents, value))
    if isinstance(value, Mapping):
        return Mapping, contents(list(value.items()))
    if not is_dataclass(value) or isinstance(value, type | Model):
        return type(value), comparable(value)
    declared = {x.name: getattr(value, x.name, None) for x in fields(value)}
    return type(value), contents(declared | getattr(value, "__dict__", {}))


def _without_run_time_fields(saved: Json) -> Json:
    if isinstance(saved, list):
        return list(map(_without_run_time_fields, saved))
    if not isinstance(saved, dict):
        return saved
    free = RUN_TIME_FIELDS.get(saved.get("$class", ""), set())
    return {key: _without_run_time_fields(x) for key, x in saved.items() if key not in free}
