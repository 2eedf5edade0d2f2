"""A trainer's feeds: they read columns by the model's names, and record what it is trained on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from netkiln.data import keys
from netkiln.data.feed import Batch, Feed, values_of
from netkiln.data.frames import Names, are_places
from netkiln.data.padding import Padded
from netkiln.data.ports import Port, in_order
from netkiln.data.tables import by_name, is_nameless, names_in
from netkiln.errors import UsageError
from netkiln.graph.columns import ColumnMap, trace_columns
from netkiln.graph.network import network_of
from netkiln.graph.sketches import ALL, BY_INPUT, SAMPLE, RowSketch, may_hold, with_sketch
from netkiln.ir.graph import Array
from netkiln.module.store import WeightStore
from netkiln.training.state import TrainState

FIRST_ROWS, FIRST_VALUES, FIRST_STEPS = 4096, 2**21, 512
"""Hashing a batch takes longer than a small step, so `step` does it only at first."""
MAX_STEPS_BETWEEN_SAMPLES = 8192
"""Of the further passes over an iterable, ever fewer batches are looked at."""
PENDING_BYTES = 2**17
"""The small batches of an iterable are hashed many at a time."""


class ModelFeed(Feed):
    """A feed that also puts the columns of targets in the order that the model knows."""

    def __init__(self, state: TrainState) -> None:
        self.network, self._places = network_of(state.model), state.objective.places
        super().__init__(self.network.ports, state.objective.targets, state.objective.added_ports)
        self.provenance = self.network.provenance

    @property
    def scoring_size(self) -> int:
        """How many rows to score at a time: all, if they affect each other."""
        return self.network.predictor.batch_size

    def known_names(self, x: Any, y: Any) -> list[Names]:
        if _are_nameless(x, self.inputs) and _are_nameless(y, self.targets):
            return []
        found = self.provenance.columns()
        return [*found.columns, *(found.outputs[place].names for place in self._places)]

    def assign(
        self, x: Any, y: Any, sample_weight: Any, **options: Any
    ) -> tuple[list[Port], list[Any]]:
        if not self.targets and not (y is None or (type(y) is dict and not y)):
            raise UsageError(
                "This trainer has no loss on an output, so it takes no target. Pass x alone, or "
                "(x, None, sample_weight) in place of a triple. Or give nk.Trainer a loss."
            )
        if y is not None and not _are_nameless(y, self.targets):
            names = [target.name for target in self.targets]
            y = dict(zip(names, map(self._target, range(len(names)), in_order(y, names, "target"))))
        return super().assign(x, y, sample_weight, **options)

    def _target(self, index: int, value: Any) -> Any:
        """A lone column has no order to get wrong, so its name is no reason to refuse it."""
        place = self._places[index]
        is_strict = len(self.provenance.targets.get(place, ())) > 1
        return by_name(value, lambda: self._known(place), self.targets[index].label, is_strict)

    def _known(self, place: int) -> Names:
        """Those that a nested model was trained on count, but not those of an input."""
        flow = self.provenance.columns().outputs[place]
        return () if flow.is_sure else flow.names


class TrainingFeed(ModelFeed):
    """A feed for data that is trained on. The model learns its column names and its row keys."""

    def __init__(self, state: TrainState) -> None:
        super().__init__(state)
        self.state, self._steps = state, state.steps.cell.item
        self._first_steps, self._first_rows, self._gap, self._pending = 0, 0, 0.0, list[Batch]()
        self._has_repeated = self._has_skipped = self._is_changing = False
        """Of an iterable: a second pass has begun; batches have passed unseen; new rows came."""
        self.may_wait = True
        """Whether batches may wait to be recorded: nothing saves the model between two steps."""
        self._undo: tuple[int, Callable[[], None]] | None = None
        self.until_sample = 0
        """How many more batches may pass before one is recorded."""

    def assign(
        self, x: Any, y: Any, sample_weight: Any, **options: Any
    ) -> tuple[list[Port], list[Any]]:
        if not (_are_nameless(x, self.inputs) and _are_nameless(y, self.targets)):
            self.learn_names(self.names_of(x, y))
        return super().assign(x, y, sample_weight, **options)

    def names_of(self, x: Any, y: Any) -> list[Names]:
        """The labels that the data has for each input and then for each target, where they fit."""
        inputs, targets = list[Names](), list[Names]()
        for port, value in zip(self.inputs, _by_port(x, self.inputs)):
            names = names_in(value, may_be_row=port.type.axes[1:] == ("C",))
            names = names if names and port.axis_of(len(names)) else ()
            inputs.append(port.reader.columns if port.reader else names)  # for nested models
        for target, value in zip(self.targets, _by_port(y, self.targets)):
            names = names_in(value, may_be_row=False)
            targets.append(names if len(names) == target.output.sizes.get("C", 1) else ())
        return inputs + targets

    def learners(self, x: Any) -> list[WeightStore]:
        """The stores of the models, nested ones too, that would take column names from this."""
        maps: dict[WeightStore, ColumnMap] = {}
        linked = trace_columns(self.provenance.store, maps).linked
        named = [
            link for own, names in zip(linked, self.names_of(x, None)) if names for link in own
        ]
        return [store for store, place in named if are_places(maps[store].columns[place])]

    def learn_names(self, found: Sequence[Names]) -> None:
        provenance = self.provenance
        for index, (is_unnamed, names) in enumerate(zip(provenance.unnamed_inputs(), found)):
            if names and is_unnamed:
                self._mark()
                provenance.learn_columns(index, names)
        for place, names in zip(self._places, found[len(self.inputs) :]):
            if names and are_places(provenance.targets.get(place, ())):
                self._mark()
                provenance.learn_target(place, names)

    def record(self, rows: Array, by_input: Sequence[Array], kind: str = ALL) -> None:
        """Note that rows are trained on, by their keys and those of each of several inputs."""
        self._mark()
        sketches = with_sketch(self.provenance.rows, RowSketch.of(rows, kind))
        if by_input:
            sketches = with_sketch(sketches, RowSketch.of(np.concatenate(by_input), BY_INPUT))
        self.provenance.record_rows(sketches)

    def sample(self, batch: Batch) -> None:
        """Record one of the first batches of `step`, or else that batches go unrecorded."""
        if self._first_rows >= FIRST_ROWS or self._first_steps >= FIRST_STEPS:
            self._record_gap()
            self.until_sample = FIRST_STEPS  # a layer may be thawed or reset meanwhile
            return
        self.record(*self._keys(batch))
        self._first_steps += 1
        self._first_rows += max(
            len(batch[0]), values_of(batch[0]).size * FIRST_ROWS // FIRST_VALUES
        )

    def watch(self, batches: Iterator[Batch], may_be_new: bool) -> Iterator[Batch]:
        """Record the batches of an iterable as they pass: all, or some from the third pass on."""
        room, shapes = 0, None
        if not (may_be_new or self._has_repeated):  # it has the rows that `drop_last` left out
            may_be_new = self._has_repeated = True
        for batch in batches:
            if not (may_be_new or self._is_changing):
                if self.until_sample:
                    self.until_sample, self._has_skipped = self.until_sample - 1, True
                else:
                    self._spot_check(batch)
            elif not self.may_wait or Padded in map(type, batch):
                self.record(*self._keys(batch))
            else:
                own: list[Any] = list(batch[: len(self.ports)])
                if (new := [x.shape[1:] for x in own]) != shapes or room <= 0:
                    self._flush()
                    room, shapes = PENDING_BYTES, new
                room -= own[0].nbytes
                self._pending.append([x.copy() for x in own])  # a loader may use its arrays again
            yield batch
        self._flush()

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            whole = [np.concatenate(x) for x in zip(*pending)] if pending[1:] else pending[0]
            self.record(*self._keys(whole))

    def _spot_check(self, batch: Batch) -> None:
        """A batch with unknown rows shows that any other may have some too, before it or after."""
        found, by_input = self._keys(batch)
        if not may_hold(self.provenance.rows, found[: len(batch[0])]).all():
            self.record(found, by_input)
            self._is_changing = True
            if self._has_skipped:
                self._record_gap()
        self.until_sample = int(self._gap)
        self._gap = min(1.5 * self._gap + 0.5, MAX_STEPS_BETWEEN_SAMPLES)

    def _record_gap(self) -> None:
        self.record(np.zeros(1, "uint64"), [], SAMPLE)

    def _keys(self, batch: Batch) -> tuple[Array, list[Array]]:
        """The keys by inputs and then with targets, as one batch cannot tell which will count."""
        hashes, count = list(map(keys.hashed, self.ports, batch)), len(self.inputs)
        inputs = keys.combined(hashes[:count])
        pairs = keys.salted(inputs, keys.combined(hashes[count:]))
        return np.concatenate([inputs, pairs]), keys.singly(hashes[:count])

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """A fit that ends without a step, or that is taken back, has shown the model nothing."""
        first, rewind = self._steps(), self.provenance.snapshot()
        self._gap, self.until_sample, self._undo = 0.0, 0, (first, rewind)
        self._has_repeated = self._has_skipped = self._is_changing = False
        try:
            yield
        finally:
            self._flush()
            self._gap, self.until_sample, self._undo = 0.0, 0, None
            if self._steps() == first:
                rewind()

    def step_failed(self) -> None:
        """Make the model forget what it has learned since the last step that was taken."""
        if self._undo and self._undo[0] == self._steps():
            self._undo[1]()
        self._undo, self.until_sample = None, 0

    def _mark(self) -> None:
        if not (self._undo and self._undo[0] == self._steps()):
            self._undo = self._steps(), self.provenance.snapshot()


def _are_nameless(given: Any, ports: Sequence[Any]) -> bool:
    if type(given) is dict:
        return all(map(is_nameless, given.values()))
    is_several = len(ports) > 1 and type(given) in (list, tuple)
    return all(map(is_nameless, given)) if is_several else is_nameless(given)


def _by_port(given: Any, ports: Sequence[Any]) -> Sequence[Any]:
    if isinstance(given, Mapping):
        return [given.get(port.name) for port in ports]
    if len(ports) == 1:
        return [given]
    is_listed = isinstance(given, list | tuple) and len(given) == len(ports)
    return given if is_listed else [None] * len(ports)
