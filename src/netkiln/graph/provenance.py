"""What a model knows of its data: the names of its columns, and the rows that it was trained on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from netkiln.data.frames import Names, are_places, displaced
from netkiln.data.tables import is_same_category
from netkiln.engines.base import Guards
from netkiln.errors import FormatError, UsageError
from netkiln.graph import sketches
from netkiln.graph.columns import ColumnMap, trace_columns
from netkiln.graph.graph import GraphLayer, graph_of
from netkiln.module.store import WeightStore, is_private
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import listing
from netkiln.tensor.variables import Variable, set_trained_on, trained_on

Described = dict[str, Any]
"""A model's `inputs`, each with its `key`, `columns` and `categories`, and its `targets`."""

_LABELS = [str | int | float | bool]
_FORM = {"inputs": [{"key": str, "columns": _LABELS, "categories": _LABELS}], "targets": [_LABELS]}


class Provenance:
    """A model's column names, which lie in its store, and its record of training rows.

    That record lies on the variables, so that it follows weights into any model that shares them.
    """

    def __init__(self, store: WeightStore, variables: Mapping[str, Variable]) -> None:
        self.store, self.variables = store, variables

    def columns(self) -> ColumnMap:
        return trace_columns(self.store)

    @property
    def targets(self) -> Mapping[int, Names]:
        """The column names of the targets that it was trained on, by the place of the output."""
        return self.store.targets

    def check_columns(self) -> None:
        for conflict in self.columns().conflicts:
            raise UsageError(conflict)

    def unnamed_inputs(self) -> list[bool]:
        """For each input, whether it or one of a nested model behind it can still learn names."""
        maps: dict[WeightStore, ColumnMap] = {}
        linked = trace_columns(self.store, maps).linked
        can_share = any(_agreed(maps))
        return [can_share or any(are_places(maps[x].columns[i]) for x, i in own) for own in linked]

    def learn_columns(self, index: int, names: Names) -> None:
        """Give names to an input that has none, and to those of nested models that it leads to."""
        maps: dict[WeightStore, ColumnMap] = {}
        found = trace_columns(self.store, maps)
        known = found.columns[index]
        names = names if not known or (are_places(known) and set(known) != set(names)) else known
        for store, place in found.linked[index]:
            if (own := maps[store].columns[place]) != names and are_places(own):
                store.columns[graph_of(store.layer).ports[place].name] = names
                Guards.changes += 1
                self.check_columns()
        trace_columns(self.store, maps := {})
        for store, place, agreed in _agreed(maps):
            store.columns[graph_of(store.layer).ports[place].name] = agreed
            Guards.changes += 1
            self.check_columns()

    def learn_target(self, index: int, names: Names) -> None:
        known = self.columns().outputs[index].names
        if index not in self.store.targets or are_places(known):
            self.store.targets[index] = known if set(known) == set(names) else names

    @property
    def rows(self) -> sketches.Sketches:
        """The record of the rows that any of its weights were trained on."""
        return sketches.combined(map(trained_on, self.variables.values()))

    def record_rows(self, rows: sketches.Sketches) -> None:
        """Make this the record of every variable that is not frozen."""
        for variable in self.variables.values():
            if not variable.frozen:
                set_trained_on(variable, rows)

    def snapshot(self) -> Callable[[], None]:
        """A function that makes the model forget what it learns of its data from now on."""
        names = [(x, dict(x)) for s in model_stores(self.store) for x in (s.columns, s.targets)]
        rows = [(x, trained_on(x)) for x in self.variables.values()]

        def rewind() -> None:
            for table, before in names:
                _refill(table, before)
            for variable, record in rows:
                set_trained_on(variable, record)

        return rewind

    def forget(self) -> None:
        for store in model_stores(self.store):
            _refill(store.columns, {})
            _refill(store.targets, {})
        for variable in self.variables.values():
            set_trained_on(variable, ())

    def as_json(self) -> dict[str, Any]:
        known: dict[WeightStore, ColumnMap] = {}
        names = [_described(store, known) for store in model_stores(self.store)]
        rows = sketches.as_json(self.rows)
        return {"names": names if any(map(_has_names, names)) else [], "rows": rows}

    def adoption(self, data: Any, what: str) -> Callable[[], None]:
        """Check what `as_json` gave against the model, and give a function that takes it over."""
        checked("What it has seen", data, {"names": [_FORM], "rows": list})
        rows, stores = sketches.from_json(data["rows"]), list(model_stores(self.store))
        pairs = list(zip(stores, data["names"][: None if len(stores) == len(data["names"]) else 1]))
        is_whole = len(pairs) == len(stores)  # then names from training go with the old weights
        for store, theirs in pairs:
            ours = _described(_untrained(store) if is_whole else store, {})
            for kind, own, other in _differences(ours, theirs):
                raise FormatError(
                    f"{what} has the {kind} {listing(own)}, but was saved with {listing(other)}. "
                    "Build it with those, in that order."
                )

        def adopt() -> None:
            _take_all_names(pairs, is_whole)
            for variable in self.variables.values():
                set_trained_on(variable, rows)

        return adopt

    def is_replaced_by(self, source: Provenance) -> bool:
        """Whether the source is nested alike, and has a weight for each of this model's."""
        theirs = {name: x.cell.shape for name, x in source.variables.items()}
        is_alike = len(list(model_stores(self.store))) == len(list(model_stores(source.store)))
        return is_alike and all(theirs.get(k) == x.cell.shape for k, x in self.variables.items())

    def check_alike(self, source: Provenance, is_whole: bool = False) -> None:
        """Weights may move to other columns or categories, but not to the same in other places.

        If all of them are replaced, the names that the model has from training do not count.
        """
        ours = _described(_untrained(self.store) if is_whole else self.store, {})
        theirs = _described(source.store, {})
        for kind, own, other in _differences(ours, theirs):
            if len(own) == len(other) and displaced(own, other):
                raise UsageError(
                    f"The model has the {kind} {listing(own)}, but the source {listing(other)}, so "
                    "its weights would meet the wrong ones. List them in the same order, or go by "
                    "place with load_weights(dict(source.weights))."
                )

    def inherit(self, source: Provenance, taken: Sequence[str], is_blend: bool = False) -> None:
        """Note that the weights `taken` came from the source, wholly or blended with their own."""
        for name in taken:
            own, other = self.variables[name], source.variables[name]
            origins = [own, other] if is_blend else [other]
            set_trained_on(own, sketches.combined(map(trained_on, origins)))
        weights = [name for name in self.variables if not is_private(name)]
        for name in self.variables.keys() - weights:  # it has seen no more than its subject
            set_trained_on(self.variables[name], ())
        if not is_blend and set(weights) <= set(taken) and self.is_replaced_by(source):
            described = [_described(store, {}) for store in model_stores(source.store)]
            _take_all_names(list(zip(model_stores(self.store), described)), is_whole=True)
        elif weights and weights[0] in taken:  # the first layer's, which meet the columns
            theirs, is_whole = _described(source.store, {}), set(weights) <= set(taken)
            _take_names(self.store, theirs if is_whole else theirs | {"targets": []})


def declared_names(inputs: Sequence[Mapping[str, Any]]) -> list[Described]:
    """The names that the inputs in a file of release 0.1 declare, which holds no others."""
    tables = [(x["key"], x.get("table", {})) for x in inputs]
    kinds = "columns", "categories"
    found = [
        {"key": key} | {kind: _savable(x.get(kind, ())) for kind in kinds} for key, x in tables
    ]
    return [{"inputs": found, "targets": []}]


def model_stores(store: WeightStore) -> Iterator[WeightStore]:
    """The stores of a model and its nested ones, a shared one in each place, as saving keeps."""
    if isinstance(store.layer, GraphLayer):
        yield store
    for child in store.children.values():
        yield from model_stores(child)


def _untrained(store: WeightStore) -> WeightStore:
    """A view of a store without the names that came from training."""
    children = {key: _untrained(child) for key, child in store.children.items()}
    return replace(store, columns={}, targets={}, children=children)


def _agreed(maps: Mapping[WeightStore, ColumnMap]) -> Iterator[tuple[WeightStore, int, Names]]:
    """Each shared input without names, to which all that lead bring the same, with those."""
    for found in maps.values():
        for (store, place), indices in found.shared.items():
            first, *others = (found.columns[index] for index in indices)
            is_open = are_places(maps[store].columns[place]) and not are_places(first)
            if is_open and all(set(x) == set(first) for x in others):
                yield store, place, first


def _described(store: WeightStore, known: dict[WeightStore, ColumnMap]) -> Described:
    found = trace_columns(store, known)
    inputs = [
        {
            "key": port.name,
            "columns": _savable(columns),
            "categories": _savable(port.reader.all_categories if port.reader else ()),
        }
        for port, columns in zip(graph_of(store.layer).ports, found.columns)
    ]
    targets = [_savable(store.targets.get(index, ())) for index in range(len(found.outputs))]
    return {"inputs": inputs, "targets": targets}


def _savable(names: Names) -> list[Any]:
    """JSON has no infinity, and its readers no long numbers."""
    return [x if isinstance(x, str) or abs(x) < 2**64 else repr(x) for x in names]


def _has_names(described: Described) -> bool:
    inputs = described["inputs"]
    return any(x["columns"] or x["categories"] for x in inputs) or any(described["targets"])


def _paired(ours: Described, theirs: Described) -> Iterator[tuple[Any, Any]]:
    """Inputs by key or, if the keys differ, by place."""
    by_key = {x["key"]: x for x in theirs["inputs"]}
    if any(x["key"] in by_key for x in ours["inputs"]):
        return ((x, by_key[x["key"]]) for x in ours["inputs"] if x["key"] in by_key)
    return zip(ours["inputs"], theirs["inputs"] if len(by_key) == len(ours["inputs"]) else ())


def _differences(ours: Described, theirs: Described) -> Iterator[tuple[str, Names, Names]]:
    kinds = "columns", "categories"
    found = [(kind, a[kind], b[kind]) for a, b in _paired(ours, theirs) for kind in kinds]
    found += [("target columns", a, b) for a, b in zip(ours["targets"], theirs["targets"])]
    for kind, own, other in found:
        if kind == "categories" and own != other:
            fractions = [x for x in own if isinstance(x, float)]
            known = set(own)
            other = [
                x if x in known else next((y for y in fractions if is_same_category(x, y)), x)
                for x in other
            ]
        is_unnamed = kind != "categories" and any(are_places(tuple(x)) for x in (own, other))
        if own and other and own != other and not (is_unnamed and set(own) != set(other)):
            yield kind, tuple(own), tuple(other)


def _take_all_names(pairs: Sequence[tuple[WeightStore, Described]], is_whole: bool) -> None:
    if is_whole and any(x["columns"] for _, theirs in pairs for x in theirs["inputs"]):
        for store, _ in pairs:
            _refill(store.columns, {})
    for store, theirs in pairs:
        _take_names(store, theirs)


def _take_names(store: WeightStore, theirs: Described) -> None:
    ports = {port.name: port for port in graph_of(store.layer).ports}
    columns = {
        own["key"]: tuple(other["columns"])
        for own, other in _paired(_described(store, {}), theirs)
        if (own["key"] in store.columns or not own["columns"])
        and other["columns"]
        and ports[own["key"]].axis_of(len(other["columns"]))
    }
    targets = {index: tuple(names) for index, names in enumerate(theirs["targets"]) if names}
    _refill(store.columns, store.columns | columns)
    _refill(store.targets, store.targets | targets)


def _refill(table: dict[Any, Names], items: Mapping[Any, Names]) -> None:
    """In place, since the cuts of a model share its table."""
    if table != items:
        table.clear()
        table.update(items)
        Guards.changes += 1
