"""Finding a model's layers by name, and the parts of a model before and after one."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from netkiln.data.axes import BATCH, TensorType
from netkiln.errors import ShapeError
from netkiln.graph.graph import Graph, calls_behind, graph_of
from netkiln.graph.halves import Back, Front
from netkiln.graph.inputs import Input
from netkiln.graph.network import M, ModelBase, dry_run, model_of, network_of, on_store
from netkiln.ir.graph import ordered
from netkiln.module.composite import Compose, Recompute, claim, name_layers
from netkiln.module.layer import (
    Call,
    Context,
    Layer,
    Node,
    Run,
    connect,
    given_name,
    placeholder_for,
    unwrapped,
)
from netkiln.module.store import Key, WeightStore, joined
from netkiln.module.watching import Watcher
from netkiln.support.arguments import look_up
from netkiln.support.trees import map_members, members
from netkiln.tensor.trace import tracing


class _Inner(str):
    """The end of a route: the name of a sub-layer within a layer that runs it in its `forward`."""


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


def front(model: ModelBase, name: str, kind: type[M]) -> M:
    """A new model up to the layer `name`. It, and nested ones cut on the way, are of `kind`."""
    graph, store = graph_of(model), network_of(model).store
    if route := _route_to(model, name):
        return _cut_model(kind, model, store, route, None, drop_inputs=True)
    node = graph.inputs[name]
    return _part(kind, Graph({name: node}, {}, node, graph.dtype), None, store, {})


def back(model: ModelBase, name: str, kind: type[M]) -> M:
    """A new model that goes on from the outputs of the layer `name`, which are its first inputs."""
    store = network_of(model).store
    if route := _route_to(model, name):
        part = _back_of_model(kind, model, store, route, name, None)
    else:
        part = _part(kind, graph_of(model), None, store, store.children)
    network_of(part).store.targets, network_of(part).store.classes = store.targets, store.classes
    return part


def _route_to(model: ModelBase, name: str) -> list[Key]:
    """It is empty for an input."""
    routes, run = dict(_routes(model)), Run()
    if not isinstance(name, str) or name not in routes:
        dry_run(network_of(model).store, run)
    inner: dict[str, list[Key]] = {}
    for path in (x.path for x in run.visits):
        if outer := max((x for x in routes if path.startswith(f"{x}.")), key=len, default=None):
            inner[path] = [*routes[outer], _Inner(path.removeprefix(f"{outer}."))]
    inputs: dict[str, list[Key]] = {label: [] for label in graph_of(model).inputs}
    return look_up("layer", name, routes | inputs | inner | routes)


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
    if isinstance(route[0], _Inner):
        half = Front(layer, str(route[0]), name=name)
        return half, half.store_around(store)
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
    return _part(kind, Graph(inputs, keys, outputs, graph.dtype), name, store, stores)


def _part(
    kind: type[M],
    graph: Graph,
    name: str | None,
    whole: WeightStore,
    stores: dict[Key, WeightStore],
) -> M:
    part = model_of(kind, graph, name, 0, {key: stores[key] for key in graph.calls.values()})
    network_of(part).store.columns = whole.columns
    return part


def _back_of_model(
    kind: type[M],
    model: ModelBase,
    store: WeightStore,
    route: list[Key],
    label: str,
    name: str | None,
) -> M:
    """Each call that follows from the cut is made again, on the new inputs."""
    graph, (key, *rest) = graph_of(model), route
    first = next(call for call, own in graph.calls.items() if own == key)
    ends = _cut_model(kind, model, store, route, None, drop_inputs=True)
    types = members(network_of(ends).output_types)
    given = [_input_like(x, graph.dtype, f"The output of {label!r}") for x in types]
    keys, stores = dict(graph.calls), dict(store.children)
    remade: dict[Call | None, Sequence[Node]] = {first: given}

    def moved(node: Node) -> Node:
        return remade[node.call][node.index] if node.call in remade else node

    def remake(call: Call, layer: Layer, operands: Sequence[Node], key: Key) -> None:
        remade[call] = members(connect(layer, operands))
        keys[remade[call][0].call] = key  # type: ignore[index]

    if rest:
        layer, child, kept = _starting_after(
            kind, rest, first, stores[key], label, members(ends.outputs)
        )
        if list(keys.values()).count(key) > 1:  # its other uses keep the whole layer
            key = claim(key, set(map(str, stores))) if isinstance(key, str) else -1 - key
        stores[key] = child
        remake(first, layer, [*given, *kept], key)
    for call, own in graph.calls.items():
        if any(x.call in remade for x in call.inputs):
            remake(call, call.layer, list(map(moved, call.inputs)), own)
    outputs = map_members(moved, graph.outputs)
    calls = calls_behind(members(outputs))
    used = {*members(outputs), *(x for call in calls for x in call.inputs)}
    own_inputs = {label: x for label, x in graph.inputs.items() if x in used}
    taken = set(graph.inputs)
    inputs = {claim(label, taken): x for x in given} | own_inputs
    return _part(
        kind, Graph(inputs, {x: keys[x] for x in calls}, outputs, graph.dtype), name, store, stores
    )


def _starting_after(
    kind: type[ModelBase],
    route: list[Key],
    call: Call,
    store: WeightStore,
    label: str,
    ends: list[Node],
) -> tuple[Layer, WeightStore, list[Node]]:
    """The back of a call's layer, its store, and the operands that it takes after the `ends`."""
    owner, name = unwrapped(call.layer), given_name(call.layer)
    if isinstance(route[0], _Inner):
        half = Back(call.layer, str(route[0]), len(ends), name=name)
        if _reads_inputs(half, call, ends, store.dtype):
            return half, half.store_around(store), list(call.inputs)
        half = replace(
            half, unused=tuple((x.type.axes, x.type.shape, x.type.dtype) for x in call.inputs)
        )
        return half, half.store_around(store), []
    if isinstance(owner, Compose):
        owner = _as_model(kind, owner, call.inputs, store)
    assert isinstance(owner, ModelBase)
    part = _back_of_model(kind, owner, store, route, label, name)
    before, after = (graph_of(x).inputs.values() for x in (owner, part))
    return part, network_of(part).store, [x for x, own in zip(call.inputs, before) if own in after]


def _reads_inputs(half: Back, call: Call, ends: Sequence[Node], dtype: str) -> bool:
    """Whether anything after the cut needs the layer's inputs, or a size that only they have."""
    for training in (False, True):
        with tracing() as trace:
            given, own = (list(map(placeholder_for, x)) for x in (ends, call.inputs))
            watcher = Watcher([glob.escape(half.path)])  # its tap marks the cut among the losses
            run = Run(training, types_only=True, folds=dict(call.folds), hooks=[watcher])
            outputs = Context(WeightStore(half, dtype), run).apply(half, *given, *own)
        later = trace.taps[[x.watcher for x in trace.taps].index(watcher) :]
        needed = ordered(x.node for x in (*members(outputs), *(tap.value for tap in later)))
        varying = {pair for x in own for pair in x.extents.items() if not isinstance(pair[1], int)}
        if not ({x.node for x in own}.isdisjoint(needed) and varying <= given[0].extents.items()):
            return True
    return False


def _as_model(kind: type[M], compose: Compose, operands: Sequence[Node], store: WeightStore) -> M:
    taken = set[str]()
    inputs = {
        claim("input", taken): _input_like(x.type, store.dtype, f"The input of {compose}")
        for x in operands
    }
    outputs: Any = list(inputs.values())
    for layer in compose.layers:
        outputs = connect(layer, members(outputs))
    keys = name_layers(compose.layers)
    calls = {call: keys[id(call.layer)] for call in calls_behind(members(outputs))}
    return _part(kind, Graph(inputs, calls, outputs, store.dtype), None, store, store.children)


def _input_like(type: TensorType, dtype: str, what: str) -> Input:
    if BATCH not in type.axes:
        raise ShapeError(f"{what} is {type}. To be the input of a model it needs an axis N.")
    sizes: dict[str, Any] = {axis: size for axis, size in type.sizes.items() if axis != BATCH}
    return Input(dtype=None if type.dtype == dtype == "float32" else type.dtype, **sizes)
