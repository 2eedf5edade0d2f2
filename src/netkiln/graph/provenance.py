"""What a model knows of its data: the names of its columns, and the rows that it was trained on."""

from __future__ import annotations

from netkiln.data.frames import are_places
from netkiln.graph import seen, sketches
from netkiln.graph.columns import survey
from netkiln.module.store import set_trained_on, trained_on


class Provenance:
    def __init__(self, model):
        self.model, self.store = model, model._store

    def columns(self):
        return survey(self.store)

    @property
    def targets(self):
        return self.store.targets

    def unnamed_inputs(self):
        known = {}
        homes = survey(self.store, known).homes
        return [any(are_places(known[x].columns[place]) for x, place in own) for own in homes]

    def learn_columns(self, index, names):
        seen.learn_columns(self.model, index, names)

    def learn_target(self, index, names):
        seen.learn_target(self.model, index, names)

    @property
    def rows(self):
        return sketches.combined(map(trained_on, self.model._variables.values()))

    def record_rows(self, rows):
        set_trained_on((x for x in self.model._variables.values() if not x.frozen), rows)

    def snapshot(self):
        return seen.mark(self.model)

    def forget(self):
        seen.forget(self.model)

    def as_json(self):
        return seen.as_json(self.model)

    def adoption(self, data, what):
        return seen.adoption(self.model, data, what)
