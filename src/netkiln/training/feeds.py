"""A trainer's feeds: they read columns by the model's names, and record what it is trained on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from netkiln.data import keys
from netkiln.data.feed import Batch, Feed
from netkiln.data.frames import Names, are_places
from netkiln.data.ports import Port, in_order
from netkiln.data.tables import by_name, is_nameless, names_in
from netkiln.graph.network import network_of
from netkiln.graph.sketches import RowSketch, with_sketch
from netkiln.ir.graph import Array
from netkiln.training.state import TrainState

FIRST_BATCHES, BATCHES_BETWEEN_SAMPLES = 16, 1024
"""Of batches that come one by one, only some are hashed: that takes longer than a small step."""


class ModelFeed(Feed):
    """A feed that also puts the columns of targets in the order that the model knows."""

    def __init__(self, state: TrainState) -> None:
        self.network, self._places = network_of(state.model), state.objective.places
        super().__init__(self.network.ports, state.objective.targets)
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
        self._steps, self._samples = state.steps.cell.item, 0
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

    def record(self, rows: RowSketch, input_keys: Sequence[Array]) -> None:
        """Note that these rows are trained on. `input_keys` are by each of several inputs alone."""
        self._mark()
        sketches = self.provenance.rows
        if rows not in sketches or rows.legacy:  # merging is much of a short fit's fixed cost
            sketches = with_sketch(sketches, rows)
        if input_keys:
            distinct = np.unique(np.concatenate(input_keys))
            by_input = RowSketch.of(distinct, rows.is_complete, is_by_input=True)
            sketches = with_sketch(sketches, by_input)
        self.provenance.record_rows(sketches)

    def sample(self, batch: Batch) -> None:
        """Record the rows of a batch that comes by itself, if it is its turn."""
        if self.until_sample:
            self.until_sample -= 1
            return
        hashes = list(map(keys.hashed, self.ports, batch))
        inputs, targets = hashes[: len(self.inputs)], hashes[len(self.inputs) :]
        found = keys.row_keys(keys.combined(inputs), functools.partial(keys.combined, targets))
        self._samples += 1
        self.record(RowSketch.of(found, self._samples <= FIRST_BATCHES), keys.singly(inputs))
        if self._samples > FIRST_BATCHES:
            self.until_sample = BATCHES_BETWEEN_SAMPLES

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """A fit that ends without a step, or that is taken back, has shown the model nothing."""
        first, rewind = self._steps(), self.provenance.snapshot()
        self._samples, self.until_sample, self._undo = 0, 0, (first, rewind)
        try:
            yield
        finally:
            self._samples, self.until_sample, self._undo = 0, 0, None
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
