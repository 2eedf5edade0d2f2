"""Finding a model's layers by name, and the part of a model that ends at one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from netkiln.arguments import look_up
from netkiln.graph.model import Model
from netkiln.graph.wiring import calls_between
from netkiln.layers.base import Layer, connect
from netkiln.layers.composite import Compose
from netkiln.layers.naming import name_layers
from netkiln.layers.node import Call, Node, leaves
from netkiln.layers.store import Key, Store, joined


class Part(NamedTuple):
    """A layer with its weights. In a copy of a model, a nested model's are not its own."""

    layer: Layer
    store: Store


def visible_layers(model: Layer) -> dict[str, Layer]:
    """The layers by name, with those of an unnamed nested model in its place."""
    found: dict[str, Layer] = {}
    for key, layer in _parts(model).items():
        found |= visible_layers(layer) if isinstance(key, int) else {key: layer}
    return found


def cut(model: Model, name: str) -> Model:
    route = look_up("layer", name, dict(_routes(model)))
    return _cut_model(model, model._store, route, None, drop_inputs=True)


def _parts(layer: Layer) -> dict[Key, Layer]:
    """What a model or a `Compose` is made of, in running order."""
    owner, parts = layer._owner(), dict[Key, Layer]()
    if isinstance(owner, Model):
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


def _ending_at(route: list[Key], layer: Layer, store: Store, drop_inputs: bool) -> Part:
    owner, name = layer._owner(), layer._given_name()
    if not route:
        return Part(layer, store)
    if isinstance(owner, Model):
        model = _cut_model(owner, store, route, name, drop_inputs)
        return Part(model, model._store)
    assert isinstance(owner, Compose)
    keys = name_layers(owner.layers)
    order = [keys[id(part)] for part in owner.layers]
    *before, last = order[: order.index(route[0]) + 1]
    layers = _parts(owner)
    parts = {key: Part(layers[key], store.children[key]) for key in before}
    parts[last] = _ending_at(route[1:], layers[last], store.children[last], drop_inputs=False)
    parts = _keeping_names(parts)
    compose = Compose(*(parts[key].layer for key in (*before, last)), name=name)
    return Part(compose, Store(compose, store.dtype, children=_children(parts), sealed=True))


def _cut_model(
    model: Model, store: Store, route: list[Key], name: str | None, drop_inputs: bool
) -> Model:
    last = next(call for call, key in model._keys.items() if key == route[0])
    end = _ending_at(route[1:], last.layer, store.children[route[0]], drop_inputs=True)
    operands, whole = list(last.inputs), last.layer._owner()
    if route[1:] and isinstance(whole, Model) and isinstance(end.layer, Model):
        operands = [x for x, port in zip(operands, whole.inputs) if port in end.layer.inputs]
    calls = calls_between(model.inputs, operands)
    keys = [model._keys[call] for call in calls]
    parts = {key: Part(call.layer, store.children[key]) for key, call in zip(keys, calls)}
    parts = _keeping_names({**parts, route[0]: end})

    results: dict[Call, list[Node]] = {}

    def moved(node: Node) -> Node:
        return results[node.call][node.index] if node.call else node

    for key, call in zip(keys, calls):
        results[call] = leaves(connect(parts[key].layer, [moved(x) for x in call.inputs]))
    outputs = connect(parts[route[0]].layer, [moved(x) for x in operands])
    used = {*operands, *(x for call in calls for x in call.inputs)}
    ports = zip(model._ports, model.inputs)
    inputs = {port.name: x for port, x in ports if x in used or not drop_inputs}
    return Model._on_stores(_children(parts), inputs, outputs, model.dtype, name)


def _keeping_names(parts: dict[Key, Part]) -> dict[Key, Part]:
    """With layers left out, dense_1 would become dense. Then each is given its name for good."""
    keys = name_layers(layer for layer, _ in parts.values())
    if all(joined("", keys[id(x)]) == joined("", key) for key, (x, _) in parts.items()):
        return parts
    return {key: Part(_named(layer, key), store) for key, (layer, store) in parts.items()}


def _named(layer: Layer, key: Key) -> Layer:
    if isinstance(key, int) or layer._given_name():
        return layer
    twin: Any = object.__new__(type(layer))
    for attribute in {*vars(layer), *getattr(layer, "__slots__", ())}:
        object.__setattr__(twin, attribute, getattr(layer, attribute))
    object.__setattr__(twin, "name", key)
    return twin  # type: ignore[no-any-return]


def _children(parts: dict[Key, Part]) -> dict[Key, Store]:
    keys = name_layers(layer for layer, _ in parts.values())
    return {keys[id(layer)]: store for layer, store in parts.values()}
