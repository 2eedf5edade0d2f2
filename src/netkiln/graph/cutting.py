"""Finding a model's layers by name, and the part of a model that ends at one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from netkiln.graph.graph import Graph, calls_behind, graph_of
from netkiln.graph.network import M, ModelBase, model_of, network_of, on_store
from netkiln.module.composite import Compose, Recompute, name_layers
from netkiln.module.layer import Layer, connect, given_name, unwrapped
from netkiln.module.store import Key, WeightStore, joined
from netkiln.support.arguments import look_up
from netkiln.support.trees import members


def visible_layers(model: Layer, store: WeightStore) -> dict[str, Layer]:
    """The layers by name, with those of an unnamed nested model in its place."""
    found: dict[str, Layer] = {}
    for key, layer in _parts(model).items():
        child = store.children[key]
        found |= visible_layers(layer, child) if isinstance(key, int) else {key: _on(child, layer)}
    return found


def _on(store: WeightStore, layer: Layer) -> Layer:
    """The layer with any models in it on the weights of this store, which in a copy are others."""
    if isinstance(layer, ModelBase):
        is_own = network_of(layer).store.children == store.children
        return layer if is_own else on_store(layer, replace(store))
    if isinstance(layer, Recompute):
        inner = _on(store, layer.layer)
        return layer if inner is layer.layer else replace(layer, layer=inner)
    if isinstance(layer, Compose):
        keys = name_layers(layer.layers)
        parts = {id(part): _on(store.children[keys[id(part)]], part) for part in layer.layers}
        if any(id(part) != old for old, part in parts.items()):
            return replace(layer, layers=tuple(parts[id(part)] for part in layer.layers))
    return layer


def cut(model: ModelBase, name: str, kind: type[M]) -> M:
    """A new model up to the layer `name`. It, and nested ones cut on the way, are of `kind`."""
    route = look_up("layer", name, dict(_routes(model)))
    return _cut_model(kind, model, network_of(model).store, route, None, drop_inputs=True)


def _parts(layer: Layer) -> dict[Key, Layer]:
    """What a model or a `Compose` is made of, in running order."""
    owner, parts = unwrapped(layer), dict[Key, Layer]()
    if isinstance(owner, ModelBase):
        for call, key in graph_of(owner).calls.items():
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
    kind: type[ModelBase], route: list[Key], layer: Layer, store: WeightStore, drop_inputs: bool
) -> tuple[Layer, WeightStore]:
    """A layer cut along a route, with its store. In a copy, a nested model's is not its own."""
    owner, name = unwrapped(layer), given_name(layer)
    if not route:
        return layer, store
    if isinstance(owner, ModelBase):
        model = _cut_model(kind, owner, store, route, name, drop_inputs)
        return model, network_of(model).store
    assert isinstance(owner, Compose)
    keys = name_layers(owner.layers)
    count = [keys[id(part)] for part in owner.layers].index(route[0])
    parts = [(part, store.children[keys[id(part)]]) for part in owner.layers[: count + 1]]
    parts[-1] = _ending_at(kind, route[1:], *parts[-1], drop_inputs=False)
    compose = Compose(*(part for part, _ in parts), name=name)
    keys = name_layers(compose.layers)
    children = {keys[id(part)]: child for part, child in parts}
    return compose, WeightStore(compose, store.dtype, children=children, sealed=True)


def _cut_model(
    kind: type[M],
    model: ModelBase,
    store: WeightStore,
    route: list[Key],
    name: str | None,
    drop_inputs: bool,
) -> M:
    graph, (key, *rest) = graph_of(model), route
    last = next(call for call, own in graph.calls.items() if own == key)
    layer, last_store = _ending_at(kind, rest, last.layer, store.children[key], drop_inputs=True)
    operands = list(last.inputs)
    if isinstance(layer, ModelBase):  # a nested model, whose cut may need fewer inputs
        before, after = (graph_of(x).inputs.values() for x in (last.layer, layer))
        operands = [x for x, wanted in zip(operands, before) if wanted in after]
    outputs = connect(layer, operands)
    calls = calls_behind(members(outputs))
    used = {x for call in calls for x in call.inputs}
    inputs = {label: x for label, x in graph.inputs.items() if x in used or not drop_inputs}
    keys = {call: graph.calls.get(call, key) for call in calls}  # dense_1 stays so
    stores = {**store.children, key: last_store}
    kept = {key: stores[key] for key in keys.values()}
    part = model_of(kind, Graph(inputs, keys, outputs, graph.dtype), name, 0, kept)
    network_of(part).store.columns = store.columns
    return part
