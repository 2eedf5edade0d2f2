"""What a model has seen of its data, names and rows: learning it, saving it, and handing it on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from netkiln.data.frames import Names, are_places, displaced
from netkiln.engines.base import Guards
from netkiln.errors import FormatError, UsageError
from netkiln.graph import lessons
from netkiln.graph.base import Graph
from netkiln.graph.columns import Survey, survey
from netkiln.module.store import Store, is_private
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import listing

Described = dict[str, Any]
"""A model's `inputs`, each with its `key`, `columns` and `categories`, and its `targets`."""

_LABELS = [str | int | float | bool]
_FORM = {"inputs": [{"key": str, "columns": _LABELS, "categories": _LABELS}], "targets": [_LABELS]}


def learn_columns(model: Graph, index: int, names: Names) -> None:
    """Give names to an input that has none, and to those of the nested models that it leads to."""
    surveys: dict[Store, Survey] = {}
    found = survey(model._store, surveys)
    known = found.columns[index]
    names = names if not known or (are_places(known) and set(known) != set(names)) else known
    for store, place in found.homes[index]:
        if (own := surveys[store].columns[place]) != names and are_places(own):
            store.columns[cast(Graph, store.layer)._ports[place].name] = names
            Guards.changes += 1
            model._check_names()


def learn_target(model: Graph, index: int, names: Names) -> None:
    known = survey(model._store).outputs[index].names
    if index not in model._store.targets or are_places(known):
        model._store.targets[index] = known if set(known) == set(names) else names


def mark(model: Graph) -> Callable[[], None]:
    """A function that makes the model forget what it sees from now on."""
    names = [(x, dict(x)) for s in _models(model._store) for x in (s.columns, s.targets)]
    rows = [(x, x._trained_on) for x in model._variables.values()]

    def rewind() -> None:
        for table, before in names:
            _refill(table, before)
        for variable, record in rows:
            variable._trained_on = record

    return rewind


def forget(model: Graph) -> None:
    for store in _models(model._store):
        _refill(store.columns, {})
        _refill(store.targets, {})
    for variable in model._variables.values():
        variable._trained_on = ()


def learned_names(model: Graph) -> list[tuple[dict[str, Names], dict[int, Names]]]:
    """Those of the model and then of each nested one, for a pickle."""
    return [(x.columns, x.targets) for x in _models(model._store)]


def relearn(model: Graph, names: Sequence[tuple[dict[str, Names], dict[int, Names]]]) -> None:
    for store, (columns, targets) in zip(_models(model._store), names):
        store.columns, store.targets = columns, targets


def as_json(model: Graph) -> dict[str, Any]:
    known: dict[Store, Survey] = {}
    names = [_described(store, known) for store in _models(model._store)]
    rows = lessons.as_json(lessons.lessons_of(model._variables.values()))
    return {"names": names if any(map(_has_names, names)) else [], "rows": rows}


def adoption(model: Graph, data: Any, what: str) -> Callable[[], None]:
    """Check what `as_json` gave against the model, and give a function that takes it over."""
    checked("What it has seen", data, {"names": [_FORM], "rows": list})
    rows, stores = lessons.from_json(data["rows"]), list(_models(model._store))
    pairs = list(zip(stores, data["names"][: None if len(stores) == len(data["names"]) else 1]))
    for store, theirs in pairs:
        for kind, own, other in _differences(_described(store, {}), theirs):
            raise FormatError(
                f"{what} has the {kind} {listing(own)}, but was saved with {listing(other)}. Build "
                "it with those, in that order."
            )

    def adopt() -> None:
        for store, theirs in pairs:
            _take_names(store, theirs)
        for variable in model._variables.values():
            variable._trained_on = rows

    return adopt


def check_alike(model: Graph, source: Graph) -> None:
    """Weights may move to other columns or categories, but not to the same in other places."""
    ours, theirs = (_described(x._store, {}) for x in (model, source))
    for kind, own, other in _differences(ours, theirs):
        if len(own) == len(other) and displaced(own, other):
            raise UsageError(
                f"The model has the {kind} {listing(own)}, but the source {listing(other)}, so its "
                "weights would meet the wrong ones. List them in the same order, or go by place "
                "with load_weights(dict(source.weights))."
            )


def inherit(model: Graph, source: Graph, taken: Sequence[str], is_blend: bool = False) -> None:
    """The weights `taken` have come from the source, wholly or as a blend with their own values."""
    for name in taken:
        own, other = model._variables[name], source._variables[name]
        own._trained_on = lessons.lessons_of([own, other] if is_blend else [other])
    weights = [name for name in model._variables if not is_private(name)]
    for name in model._variables.keys() - weights:  # a note has seen no more than its subject
        model._variables[name]._trained_on = ()
    if weights and weights[0] in taken:  # the first layer's, which meet the columns
        theirs, is_whole = _described(source._store, {}), set(weights) <= set(taken)
        _take_names(model._store, theirs | {"targets": theirs["targets"] * is_whole})


def declared(inputs: Sequence[Mapping[str, Any]]) -> list[Described]:
    """The names in the graph of a file that holds no others."""
    tables = [(x["key"], x.get("table", {})) for x in inputs]
    kinds = "columns", "categories"
    found = [
        {"key": key} | {kind: _savable(x.get(kind, ())) for kind in kinds} for key, x in tables
    ]
    return [{"inputs": found, "targets": []}]


def _models(store: Store) -> Iterator[Store]:
    """In an order that saving keeps, so with a shared one in each of its places."""
    if isinstance(store.layer, Graph):
        yield store
    for child in store.children.values():
        yield from _models(child)


def _described(store: Store, known: dict[Store, Survey]) -> Described:
    model: Any = store.layer
    found = survey(store, known)
    inputs = [
        {
            "key": port.name,
            "columns": _savable(columns),
            "categories": _savable(port.reader.categories if port.reader else ()),
        }
        for port, columns in zip(model._ports, found.columns)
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
    return zip(ours["inputs"], theirs["inputs"] * (len(by_key) == len(ours["inputs"])))


def _differences(ours: Described, theirs: Described) -> Iterator[tuple[str, Names, Names]]:
    kinds = "columns", "categories"
    found = [(kind, a[kind], b[kind]) for a, b in _paired(ours, theirs) for kind in kinds]
    found += [("target columns", a, b) for a, b in zip(ours["targets"], theirs["targets"])]
    for kind, own, other in found:
        is_unnamed = kind != "categories" and any(are_places(tuple(x)) for x in (own, other))
        if own and other and own != other and not (is_unnamed and set(own) != set(other)):
            yield kind, tuple(own), tuple(other)


def _take_names(store: Store, theirs: Described) -> None:
    model: Any = store.layer
    ports = {port.name: port for port in model._ports}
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
