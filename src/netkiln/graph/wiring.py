"""The order and the names of the layers in a graph."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from netkiln.errors import UsageError
from netkiln.graph.inputs import Input
from netkiln.layers.base import Layer
from netkiln.layers.node import Call, Node
from netkiln.layers.store import Key, Store


def calls_between(inputs: Sequence[Input], outputs: Iterable[Node]) -> list[Call]:
    """The calls that the outputs need, in the order in which they were made."""
    found: set[Call] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node.call is None and node not in inputs:
            raise UsageError(f"The outputs depend on {node}, which is not among the inputs.")
        if node.call is not None and node.call not in found:
            found.add(node.call)
            pending += node.call.inputs
    return sorted(found, key=lambda call: call.serial)


def name_inputs(inputs: Sequence[Input]) -> list[str]:
    if len(set(inputs)) < len(inputs):
        raise UsageError("The same Input stands twice among the inputs.")
    taken = _distinct("inputs", (x.name for x in inputs))
    return [x.name or _claim("input", taken) for x in inputs]


def name_layers(layers: Iterable[Layer]) -> dict[int, Key]:
    """A name for each layer object, by its identity: its own, or else dense, dense_1, ...

    The layers of an unnamed nested model keep their names as long as those are free.
    """
    distinct = {id(layer): layer for layer in layers}
    keys: dict[int, Key] = {identity: x.name for identity, x in distinct.items() if x.name}
    taken = _distinct("layers", (layer.name for layer in distinct.values()))
    for position, (identity, layer) in enumerate(distinct.items()):
        store = layer._own_store()
        if store and not layer.name and taken.isdisjoint(inner := set(_visible_names(store))):
            keys[identity] = position
            taken |= inner
    for identity, layer in distinct.items():
        if identity not in keys:
            keys[identity] = _claim("model" if layer._own_store() else _stem(layer), taken)
    return keys


def _visible_names(store: Store) -> Iterator[str]:
    for key, child in store.children.items():
        yield from _visible_names(child) if isinstance(key, int) else [key]


def _distinct(kind: str, names: Iterable[str | None]) -> set[str]:
    taken: set[str] = set()
    for name in filter(None, names):
        if name in taken:
            raise UsageError(
                f"Two {kind} are named {name!r}. Rename one, or use one object in both places."
            )
        taken.add(name)
    return taken


def _claim(stem: str, taken: set[str]) -> str:
    numbered = (f"{stem}_{number}" if number else stem for number in itertools.count())
    name = next(name for name in numbered if name not in taken)
    taken.add(name)
    return name


def _stem(layer: Layer) -> str:
    """MaxPool gives max_pool, RMSNorm rms_norm and LeakyReLU leaky_relu."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", type(layer).__name__).lower()
