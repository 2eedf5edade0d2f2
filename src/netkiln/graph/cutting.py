"""Finding a model's layers by name, and the part of a model that ends at one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from netkiln.graph.base import Graph
from netkiln.graph.wiring import calls_between
from netkiln.module.composite import Compose, Recompute
from netkiln.module.layer import (
    Layer,
    connect,
    given_name,
    unwrapped,
)
from netkiln.module.naming import name_layers
from netkiln.module.store import Key, Store, joined
from netkiln.support.arguments import look_up
from netkiln.support.trees import members

G = TypeVar("G", bound=Graph)


def visible_layers(model: Layer, store: Store) -> dict[str, Layer]:
    """The layers by name, with those of an unnamed nested model in its place."""
    found: dict[str, Layer] = {}
    for key, layer in _parts(model).items():
        child = store.children[key]
        found |= visible_layers(layer, child) if isinstance(key, int) else {key: _on(child, layer)}
    return found


def _on(store: Store, layer: Layer) -> Layer:
    """The layer with any models in it on the weights of this store, which in a copy are others."""
    if isinstance(layer, Graph):
        is_own = layer._store.children == store.children
        return layer if is_own else layer._on(replace(store))
    if isinstance(layer, Recompute):
        inner = _on(store, layer.layer)
        return layer if inner is layer.layer else replace(layer, layer=inner)
    if isinstance(layer, Compose):
        keys = name_layers(layer.layers)
        parts = {id(part): _on(store.children[keys[id(part)]], part) for part in layer.layers}
        if any(id(part) != old for old, part in parts.items()):
            return replace(layer, layers=tuple(parts[id(part)] for part in layer.layers))
    return layer


def cut(model: Graph, name: str, kind: type[G]) -> G:
    """`kind` is the class of the result, and of the nested models that are cut on the way."""
    route = look_up("layer", name, dict(_routes(model)))
    return _cut_model(kind, model, model._store, route, None, drop_inputs=True)


def _parts(layer: Layer) -> dict[Key, Layer]:
    """What a model or a `Compose` is made of, in running order."""
    owner, parts = unwrapped(layer), dict[Key, Layer]()
    if isinstance(owner, Graph):
        for call, key in owner._keys.items():
            parts.setdefault(key, call.layer)
    elif isinstance(owner, Compose):
        keys = name_layers(owner.layers)
        for part in owner.layers:
            parts.setdefault(keys[id(part)], part)
    return parts


def _routes(layer: Layer, path: str = "") -> Iterator[tuple[str, list[Key]]]:
    """The name of each layer at any depth, with the keys that lead to it."""
    for key, part in _parts(layer).items():
        if isinstance(key, str):
            yield joined(path, key), [key]
        for name, route in _routes(part, joined(path, key)):
            yield name, [key, *route]


def _ending_at(
    kind: type[Graph], route: list[Key], layer: Layer, store: Store, drop_inputs: bool
) -> tuple[Layer, Store]:
    """The store is passed along, since in a copy of a model a nested one's is not its own."""
    owner, name = unwrapped(layer), given_name(layer)
    if not route:
        return layer, store
    if isinstance(owner, Graph):
        model = _cut_model(kind, owner, store, route, name, drop_inputs)
        return model, model._store
    assert isinstance(owner, Compose)
    keys = name_layers(owner.layers)
    count = [keys[id(part)] for part in owner.layers].index(route[0])
    parts = [(part, store.children[keys[id(part)]]) for part in owner.layers[: count + 1]]
    parts[-1] = _ending_at(kind, route[1:], *parts[-1], drop_inputs=False)
    compose = Compose(*(part for part, _ in parts), name=name)
    keys = name_layers(compose.layers)
    children = {keys[id(part)]: child for part, child in parts}
    return compose, Store(compose, store.dtype, children=children, sealed=True)


def _cut_model(
    kind: type[G], model: Graph, store: Store, route: list[Key], name: str | None, drop_inputs: bool
) -> G:
    key, *rest = route
    last = next(call for call in model._calls if model._keys[call] == key)
    layer, last_store = _ending_at(kind, rest, last.layer, store.children[key], drop_inputs=True)
    operands, whole = list(last.inputs), unwrapped(last.layer)
    if isinstance(whole, Graph) and isinstance(layer, Graph):
        operands = [x for x, wanted in zip(operands, whole.inputs) if wanted in layer.inputs]
    outputs = connect(layer, operands)
    used = {x for call in calls_between(model.inputs, members(outputs)) for x in call.inputs}
    ports = zip(model._ports, model.inputs)
    inputs = {port.name: x for port, x in ports if x in used or not drop_inputs}

    part = object.__new__(kind)
    part._wire(inputs, outputs, model.dtype, name)
    part._keys = {call: model._keys.get(call, key) for call in part._calls}  # dense_1 stays so
    stores = {**store.children, key: last_store}
    part._build({kept: stores[kept] for kept in part._keys.values()}, seed=0)
    part._store.columns = store.columns
    return part
