"""A model as plain values and layers, and the way back. JSON, files and pickles all go by it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from netkiln.data.axes import BATCH
from netkiln.engines.base import Cell
from netkiln.errors import FormatError
from netkiln.graph.classes import classes_of, set_classes
from netkiln.graph.graph import Graph, graph_of
from netkiln.graph.inputs import Input, table_arguments
from netkiln.graph.network import M, ModelBase, model_of, network_of, on_store, rebind
from netkiln.graph.provenance import model_stores
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.ir.quantization import channel_axes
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
from netkiln.module.quantized import SCALE, Levels, refuse_to_draw, scale_axes, with_levels
from netkiln.module.store import (
    Declared,
    Key,
    WeightStore,
    abstract_init,
    abstract_variable,
    is_abstract,
    is_private,
    joined,
)
from netkiln.module.tables import is_sparse, set_sparse
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import look_up, matching
from netkiln.support.trees import map_members, members
from netkiln.tensor.core import placeholder
from netkiln.tensor.trace import tracing
from netkiln.tensor.variables import Variable, Weight

_TEXT = str | None
_FORM = {
    "name": _TEXT,
    "dtype": str,
    "inputs": [{"key": str, "name": _TEXT, "dtype": _TEXT, "sizes": [tuple[str, int | None]]}],
    "calls": [{"key": _TEXT, "layer": Layer, "inputs": [str]}],
    "outputs": Any,
    "tied": dict[str, str],
}


def blueprint(model: ModelBase) -> dict[str, Any]:
    """A model's graph as plain values and layers, with the names of the weights that are tied.

    A node is "<source>:<output>", where the sources count the inputs and then the calls.
    """
    graph = graph_of(model)
    sources = {x: number for number, x in enumerate([*graph.inputs.values(), *graph.calls])}

    def place(node: Node) -> str:
        return f"{sources[node.call or node]}:{node.index}"

    first: dict[Variable, str] = {}
    names = {path: first.setdefault(x, path) for path, x in _by_every_name(network_of(model).store)}
    optional = {
        "quantized": scale_axes(network_of(model).variables),
        "classes": classes_of(network_of(model).store),
    }
    return {
        "name": model.name,
        "dtype": graph.dtype,
        "inputs": tuple(
            {
                "key": key,
                "name": x.name,
                "dtype": x.dtype,
                "sizes": tuple(pair for pair in x.type.sizes.items() if pair[0] != BATCH),
            }
            | ({"table": table} if (table := table_arguments(x)) else {})
            for key, x in graph.inputs.items()
        ),
        "calls": tuple(
            {
                "key": key if isinstance(key, str) else None,
                "layer": call.layer,
                "inputs": tuple(map(place, call.inputs)),
            }
            for call, key in graph.calls.items()
        ),
        "outputs": map_members(place, graph.outputs),
        "tied": {path: name for path, name in names.items() if path != name},
    } | {key: value for key, value in optional.items() if value}


def built(cls: type[M], /, **graph: Any) -> M:
    """The inverse of `blueprint`, with fresh weights."""
    quantized = checked("The quantized weights", graph.pop("quantized", {}), dict[str, int])
    tied = checked("The model", graph, _FORM)["tied"]
    if unknown := graph.keys() - {*_FORM, "classes"}:
        raise FormatError(f"A model has no field {min(unknown)!r}. A newer netkiln may have it.")
    model = _wired(cls, **{key: value for key, value in graph.items() if key != "tied"})
    found = dict(_by_every_name(network_of(model).store))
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
    variables |= {name: variables[x] for name, x in tied.items()}
    model = _on_variables(model, with_levels(variables, quantized))
    stores = dict.fromkeys(store for _, store in network_of(model).store.walk())
    for store in stores:  # a nested model may be a field of any layer, so it cannot be replaced
        own = own_store(store.layer)
        if own and own not in stores and live.isdisjoint(x for _, x in _by_every_name(own)):
            rebind(store.layer, store)
    return model


def quantize(model: M, keep: str | None) -> M:
    """A copy whose products and look-ups read int8 weights, but for those that fit a pattern."""
    model = on_store(model, network_of(model).store.copy())
    network = network_of(model)
    kept = () if keep is None else matching(keep, network.variables)
    with tracing():
        outputs = members(network.infer(*(placeholder(port.type) for port in network.ports)))
        weights = (x for x in network.variables.items() if isinstance(x[1], Weight))
        names = {x.node: name for name, x in weights if name not in kept and x.dtype in FLOATS}
    axes = {names[x]: axis for x, axis in channel_axes([y.node for y in outputs], names).items()}
    return _on_variables(model, with_levels(dict(_by_every_name(network.store)), axes))


def fill(model: ModelBase, arrays: Mapping[str, Array]) -> None:
    """Give memory and values to the variables of a model that was built in `abstract_init`."""
    for name, variable in network_of(model).variables.items():
        variable.cell = Cell(array_for(name, variable, arrays))


def array_for(name: str, variable: Variable, arrays: Mapping[str, Array]) -> Array:
    """The saved array of a variable. Private state that a file lacks is zero."""
    return arrays[name] if name in arrays else np.zeros(variable.cell.shape, variable.dtype)


def nested_models(model: ModelBase) -> set[Layer]:
    """The model, and those whose weights are among its own."""
    return {store.layer for _, store in network_of(model).store.walk() if own_store(store.layer)}


def pickled(model: ModelBase) -> tuple[Any, ...]:
    """What `pickle` needs of a model. Layers and variables travel as objects, so they stay shared.

    A graph of any length needs no recursion, and what `forward` makes need not be picklable.
    """
    graph = {key: value for key, value in blueprint(model).items() if key != "tied"}
    graph.pop("quantized", None)  # the variables say so themselves
    variables = dict(_by_every_name(network_of(model).store))
    names = [(x.columns, x.targets) for x in model_stores(network_of(model).store)]
    settings = network_of(model).store.settings_by_name()
    return _unpickled, (type(model), graph, variables, names, settings)


def _unpickled(
    cls: type[M],
    graph: Mapping[str, Any],
    variables: Mapping[str, Variable],
    names: Any = (),
    settings: Any = (),
) -> M:
    with abstract_init():
        model = _wired(cls, **graph)
    scales = {name + SCALE for name in scale_axes(variables)}
    if variables.keys() - scales != dict(_by_every_name(network_of(model).store)).keys():
        raise FormatError("A layer has other weights now than it had when it was pickled.")
    model = _on_variables(model, variables)
    for store, (columns, targets) in zip(model_stores(network_of(model).store), names):
        store.columns, store.targets = columns, targets
    for path, store in network_of(model).store.walk() if settings else ():
        store.settings = {k: settings.get(joined(path, k), x) for k, x in store.settings.items()}
    return model


def _wired(
    cls: type[M], name: Any, dtype: Any, inputs: Any, calls: Any, outputs: Any, classes: Any = None
) -> M:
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
    ends = map_members(lambda place: look_up("node", place, nodes), outputs)
    graph = Graph.between(ports, ends, dtype)
    graph = replace(graph, calls={call: keys[call] for call in graph.calls})
    model = model_of(cls, graph, name, checked_seed(None), {})
    set_classes(network_of(model).store, classes)
    return model


def _by_every_name(store: WeightStore, path: str = "") -> Iterator[tuple[str, Variable]]:
    """Each variable with its name, a shared one once for each layer that leads to it."""
    for key, declared in store.declared.items():
        yield joined(path, key), declared.variable
    for name, child in store.children.items():
        yield from _by_every_name(child, joined(path, name))


def _on_variables(model: M, variables: Mapping[str, Variable]) -> M:
    """The same model on these variables. Stores are replaced, as other models may hold them."""
    known: dict[tuple[int, ...], WeightStore] = {}

    def rebound(old: WeightStore, path: str) -> WeightStore:
        declared = {
            key: x._replace(variable=_like(x.variable, variables, joined(path, key)))
            for key, x in old.declared.items()
        }
        for key in [key for key, (x, _) in declared.items() if isinstance(x, Levels)]:
            declared[key] = Declared(declared[key].variable, refuse_to_draw)
            declared[key + SCALE] = Declared(variables[joined(path, key) + SCALE], refuse_to_draw)
        new = old.twin()
        new.declared = declared
        new.children = {key: rebound(x, joined(path, key)) for key, x in old.children.items()}
        # A variable lies in one store, even if a cut has given its layer a renamed twin.
        identity = tuple(id(x.variable) for x in declared.values()) or _contents(new)
        return known.setdefault(identity, old if _contents(new) == _contents(old) else new)

    return on_store(model, rebound(network_of(model).store, ""))


def _contents(store: WeightStore) -> tuple[int, ...]:
    variables = (x.variable for x in store.declared.values())
    return tuple(map(id, [store.layer, *variables, *store.children.values()]))


def _like(old: Variable, variables: Mapping[str, Variable], name: str) -> Variable:
    new = variables[name]
    if isinstance(new, Levels) and new.extents == old.extents:
        return new
    if type(new) is not type(old) or new.type != old.type:
        raise FormatError(
            f"Its layer needs {name!r} as {old.type}, but it was saved as {new.type}."
        )
    set_sparse(new, is_sparse(old))
    return new


def _twin(x: Variable) -> Variable:
    twin = abstract_variable(type(x), x.type, x.name)
    if not is_abstract():
        twin.assign(x.numpy())
    return twin
