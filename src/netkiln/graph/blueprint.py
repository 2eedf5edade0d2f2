"""A model as plain values and layers, and the way back. JSON, files and pickles all go by it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from netkiln.data.axes import BATCH
from netkiln.engines.base import Cell
from netkiln.errors import FormatError
from netkiln.graph import seen
from netkiln.graph.base import Graph
from netkiln.graph.inputs import Input
from netkiln.ir.graph import Array
from netkiln.jit.step import checked_seed
from netkiln.module.layer import (
    Call,
    Layer,
    Node,
    checked_layer,
    checked_name,
    connect,
    own_store,
    unwrapped,
)
from netkiln.module.store import (
    Key,
    Store,
    abstract_init,
    abstract_variable,
    is_abstract,
    is_private,
    joined,
)
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import look_up
from netkiln.support.trees import map_members, members
from netkiln.tensor.variables import Variable

G = TypeVar("G", bound=Graph)

_TEXT = str | None
_FORM = {
    "name": _TEXT,
    "dtype": str,
    "inputs": [{"key": str, "name": _TEXT, "dtype": _TEXT, "sizes": [tuple[str, int | None]]}],
    "calls": [{"key": _TEXT, "layer": Layer, "inputs": [str]}],
    "outputs": Any,
    "tied": dict[str, str],
}


def blueprint(model: Graph) -> dict[str, Any]:
    """A node is "<source>:<output>", where the sources count the inputs and then the calls."""
    sources = {x: number for number, x in enumerate([*model.inputs, *model._calls])}

    def place(node: Node) -> str:
        return f"{sources[node.call or node]}:{node.index}"

    first: dict[Variable, str] = {}
    names = {path: first.setdefault(x, path) for path, x in _by_every_name(model._store)}
    return {
        "name": model.name,
        "dtype": model.dtype,
        "inputs": tuple(
            {
                "key": port.name,
                "name": x.name,
                "dtype": x.dtype,
                "sizes": tuple(pair for pair in x.type.sizes.items() if pair[0] != BATCH),
            }
            | ({"table": x._table()} if x._table() else {})
            for port, x in zip(model._ports, model.inputs)
        ),
        "calls": tuple(
            {
                "key": key if isinstance(key := model._keys[call], str) else None,
                "layer": call.layer,
                "inputs": tuple(map(place, call.inputs)),
            }
            for call in model._calls
        ),
        "outputs": map_members(place, model.outputs),
        "tied": {path: name for path, name in names.items() if path != name},
    }


def built(cls: type[G], /, **graph: Any) -> G:
    """The inverse of `blueprint`, with fresh weights."""
    tied = checked("The model", graph, _FORM)["tied"]
    if unknown := graph.keys() - _FORM.keys():
        raise FormatError(f"A model has no field {min(unknown)!r}. A newer netkiln may have it.")
    model = _wired(cls, **{key: value for key, value in graph.items() if key != "tied"})
    found = dict(_by_every_name(model._store))
    if not {*tied, *tied.values()} <= found.keys() or not tied.keys().isdisjoint(tied.values()):
        raise FormatError("It ties weights together that the model does not have.")
    for name in filter(is_private, found):  # it goes with the variable that it is a note on
        subject, _, note = name.rpartition("#")
        tied = tied | {name: f"{tied[subject]}#{note}"} if subject in tied else tied
    # The graph alone does not settle what is shared: two cuts of one model are rebuilt apart, and
    # a model and its copy are rebuilt on the same nested models.
    variables: dict[str, Variable] = {}
    # A loader must also keep off a live model that some `forward` reaches as a global.
    live = {x for x in found.values() if is_abstract() and x.cell.array.flags.writeable}
    taken = set(live)
    for name, x in found.items():
        if name not in tied:
            variables[name] = _twin(x) if x in taken else x
            taken.add(x)
    _rebind(model, variables | {name: variables[first] for name, first in tied.items()})
    stores = dict.fromkeys(store for _, store in model._store.walk())
    for store in stores:
        own = own_store(store.layer)
        if own and own not in stores and live.isdisjoint(x for _, x in _by_every_name(own)):
            cast(Graph, store.layer)._attach(store)
    return model


def fill(model: Graph, arrays: Mapping[str, Array]) -> None:
    """Give memory and values to the variables of a model that was built `abstract_init`."""
    for name, variable in model._variables.items():
        variable.cell = Cell(array_for(name, variable, arrays))


def array_for(name: str, variable: Variable, arrays: Mapping[str, Array]) -> Array:
    """Private state that a file lacks is zero."""
    return arrays[name] if name in arrays else np.zeros(variable.cell.shape, variable.dtype)


def nested_models(model: Graph) -> set[Layer]:
    """The model, and those whose weights are among its own."""
    return {store.layer for _, store in model._store.walk() if own_store(store.layer)}


def pickled(model: Graph) -> tuple[Any, ...]:
    """Layers and variables travel as objects, so that what two pickled models share stays shared.

    A graph of any length needs no recursion, and what `forward` makes need not be picklable.
    """
    graph = {key: value for key, value in blueprint(model).items() if key != "tied"}
    variables = dict(_by_every_name(model._store))
    return _unpickled, (type(model), graph, variables, seen.learned_names(model))


def _unpickled(
    cls: type[G], graph: Mapping[str, Any], variables: Mapping[str, Variable], names: Any = ()
) -> G:
    with abstract_init():
        model = _wired(cls, **graph)
    if variables.keys() != dict(_by_every_name(model._store)).keys():
        raise FormatError("A layer has other weights now than it had when it was pickled.")
    _rebind(model, variables)
    seen.relearn(model, names)
    return model


def _wired(cls: type[G], name: Any, dtype: Any, inputs: Any, calls: Any, outputs: Any) -> G:
    ports = {
        checked_name(x["key"]): Input(
            dtype=x["dtype"],
            name=x["name"],
            **dict(x["sizes"]),
            **checked("A table", x.get("table", {}), dict),
        )
        for x in inputs
    }
    nodes: dict[str, Node] = {f"{source}:0": x for source, x in enumerate(ports.values())}
    keys: dict[Call, Key] = {}
    unnamed: dict[int, int] = {}
    for source, saved in enumerate(calls, len(inputs)):
        layer, key = checked_layer(saved["layer"]), saved["key"]
        key = unnamed.setdefault(id(unwrapped(layer)), source) if key is None else checked_name(key)
        given = [look_up("node", place, nodes) for place in saved["inputs"]]
        with abstract_init():
            results = members(connect(layer, given, saved["key"] or ""))
        nodes |= {f"{source}:{index}": node for index, node in enumerate(results)}
        keys[results[0].call] = key
    model = object.__new__(cls)
    ends = map_members(lambda place: look_up("node", place, nodes), outputs)
    model._wire(ports, ends, dtype, name)
    model._keys = {call: keys[call] for call in model._calls}
    model._build({}, checked_seed(None))
    return model


def _by_every_name(store: Store, path: str = "") -> Iterator[tuple[str, Variable]]:
    """A shared variable comes once for each layer that leads to it."""
    for key, declared in store.declared.items():
        yield joined(path, key), declared.variable
    for name, child in store.children.items():
        yield from _by_every_name(child, joined(path, name))


def _rebind(model: Graph, variables: Mapping[str, Variable]) -> None:
    """Put the model on these variables. Stores are replaced, as other models may hold them."""
    known: dict[tuple[int, ...], Store] = {}

    def rebound(old: Store, path: str) -> Store:
        declared = {
            key: x._replace(variable=_like(x.variable, variables, joined(path, key)))
            for key, x in old.declared.items()
        }
        new = old.twin()
        new.declared = declared
        new.children = {key: rebound(x, joined(path, key)) for key, x in old.children.items()}
        # A variable lies in one store, even if a cut has given its layer a renamed twin.
        identity = tuple(id(x.variable) for x in declared.values()) or _contents(new)
        return known.setdefault(identity, old if _contents(new) == _contents(old) else new)

    model._attach(rebound(model._store, ""))


def _contents(store: Store) -> tuple[int, ...]:
    variables = (x.variable for x in store.declared.values())
    return tuple(map(id, [store.layer, *variables, *store.children.values()]))


def _like(old: Variable, variables: Mapping[str, Variable], name: str) -> Variable:
    new = variables[name]
    if type(new) is not type(old) or new.type != old.type:
        raise FormatError(
            f"Its layer needs {name!r} as {old.type}, but it was saved as {new.type}."
        )
    return new


def _twin(x: Variable) -> Variable:
    twin = abstract_variable(type(x), x.type, x.name)
    if not is_abstract():
        twin.assign(x.numpy())
    return twin
