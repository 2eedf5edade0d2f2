"""A trainer's feed: it follows the names that the model knows, and tells it what it is shown."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from netkiln.data import keys
from netkiln.data.feed import Batch, Feed
from netkiln.data.frames import Names, are_places
from netkiln.data.ports import BasePort, TargetPort, in_order
from netkiln.data.tables import by_name, is_nameless, names_in
from netkiln.graph import seen
from netkiln.graph.lessons import Lesson, Lessons, lessons_of, with_lesson
from netkiln.graph.model import Model
from netkiln.graph.names import Survey, survey
from netkiln.ir.graph import Array
from netkiln.module.store import Store

FIRST_BATCHES, BATCHES_BETWEEN_LOOKS = 16, 1024
"""Of batches that come one by one, only some are hashed: that takes longer than a small step."""


class Intake(Feed):
    """`places` are those of the targets among the model's outputs."""

    def __init__(self, model: Model, targets: Sequence[TargetPort], places: Sequence[int]) -> None:
        super().__init__(model._ports, targets)
        self.model, self._places = model, places

    def known_names(self, x: Any, y: Any) -> list[Names]:
        if _are_nameless(x, self.inputs) and _are_nameless(y, self.targets):
            return []
        found = survey(self.model._store)
        return [*found.columns, *(found.outputs[place].names for place in self._places)]

    @property
    def scoring_size(self) -> int:
        """How many rows to score at a time: all, if they affect each other."""
        return self.model._predictor.batch_size

    def assign(
        self, x: Any, y: Any, sample_weight: Any, **options: Any
    ) -> tuple[list[BasePort], list[Any]]:
        if y is not None and not _are_nameless(y, self.targets):
            names = [target.name for target in self.targets]
            y = dict(zip(names, map(self._target, range(len(names)), in_order(y, names, "target"))))
        return super().assign(x, y, sample_weight, **options)

    def _target(self, index: int, value: Any) -> Any:
        """A lone column has no order to get wrong, so its name is no reason to refuse it."""
        store, place = self.model._store, self._places[index]
        is_strict = len(store.targets.get(place, ())) > 1
        return by_name(value, lambda: self._known(place), self.targets[index].label, is_strict)

    def _known(self, place: int) -> Names:
        """Those that a nested model was trained on count, but not those of an input."""
        flow = survey(self.model._store).outputs[place]
        return () if flow.is_sure else flow.names


class Teaching(Intake):
    """For data that is trained on. `steps` gives the trainer's count."""

    def __init__(self, intake: Intake, steps: Callable[[], int]) -> None:
        super().__init__(intake.model, intake.targets, intake._places)
        self.intake, self._steps, self._looks = intake, steps, 0
        self._undo: tuple[int, Callable[[], None]] | None = None
        self._to_skip = 0

    @property
    def lessons(self) -> Lessons:
        return lessons_of(self.model._variables.values())

    def assign(
        self, x: Any, y: Any, sample_weight: Any, **options: Any
    ) -> tuple[list[BasePort], list[Any]]:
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
        store, count = self.model._store, len(self.inputs)
        surveys: dict[Store, Survey] = {}
        for index, (homes, names) in enumerate(zip(survey(store, surveys).homes, found)):
            if names and any(are_places(surveys[x].columns[place]) for x, place in homes):
                self._mark()
                seen.learn_columns(self.model, index, names)
        for place, names in zip(self._places, found[count:]):
            if names and are_places(store.targets.get(place, ())):
                self._mark()
                seen.learn_target(self.model, place, names)

    def record(self, lesson: Lesson, input_keys: Sequence[Array]) -> None:
        """With several inputs, `input_keys` are those of the lesson's rows by each alone."""
        self._mark()
        lessons = with_lesson(self.lessons, lesson)
        if input_keys:
            distinct = np.unique(np.concatenate(input_keys))
            lessons = with_lesson(
                lessons, Lesson.of(distinct, lesson.is_complete, is_by_input=True)
            )
        for variable in self.model._variables.values():
            if not variable.frozen:
                variable._trained_on = lessons

    def look_at(self, batch: Batch) -> None:
        """Record the rows of a batch that comes by itself, if it is its turn."""
        if self._to_skip:
            self._to_skip -= 1
            return
        hashes = list(map(keys.hashed, self.ports, batch))
        inputs, targets = hashes[: len(self.inputs)], hashes[len(self.inputs) :]
        found = keys.row_keys(keys.combined(inputs), functools.partial(keys.combined, targets))
        self._looks += 1
        self.record(Lesson.of(found, is_complete=self._looks <= FIRST_BATCHES), keys.singly(inputs))
        if self._looks > FIRST_BATCHES:
            self._to_skip = BATCHES_BETWEEN_LOOKS

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """A fit that ends without a step, or that is taken back, has shown the model nothing."""
        first, rewind = self._steps(), seen.mark(self.model)
        self._looks = self._to_skip = 0
        try:
            yield
        finally:
            self._looks, self._to_skip, self._undo = 0, 0, None
            if self._steps() == first:
                rewind()

    def step_failed(self) -> None:
        if self._undo and self._undo[0] == self._steps():
            self._undo[1]()
        self._undo, self._to_skip = None, 0

    def _mark(self) -> None:
        if not (self._undo and self._undo[0] == self._steps()):
            self._undo = self._steps(), seen.mark(self.model)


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
