"""Layers that are made of other layers, and the names that parts get in those and in a model."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from netkiln import ops
from netkiln.errors import UsageError
from netkiln.module.layer import (
    Layer,
    Scope,
    Wrapper,
    checked_layer,
    context_of,
    given_name,
    own_store,
    unwrapped,
)
from netkiln.module.store import Key, WeightStore
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor


@dataclass(frozen=True, init=False)
class Compose(Layer):
    """`Compose(a, b, c)` applies a, then b, then c. Without parts it is the identity.

    The outputs of each part are the inputs of the next. Weights are `<compose>.<part>.<weight>`.

    Args:
        *parts, layers: The layers, one by one or as a sequence.
    """

    layers: tuple[Layer, ...]

    def __init__(self, *parts: Layer, layers: Sequence[Layer] = (), name: str | None = None):
        object.__setattr__(self, "layers", (*parts, *layers))
        super().__init__(name=name)

    def __post_init__(self) -> None:
        super().__post_init__()
        name_layers(map(checked_layer, self.layers))

    def __repr__(self) -> str:
        name = [f"name={self.name!r}"] if self.name else []
        return f"Compose({', '.join([*map(repr, self.layers), *name])})"

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        keys = name_layers(self.layers)
        outputs: Any = inputs[0] if len(inputs) == 1 else inputs
        for layer in self.layers:
            outputs = (
                context_of(scope).child(keys[id(layer)], layer).apply(layer, *members(outputs))
            )
        return outputs


@dataclass(frozen=True)
class Recompute(Wrapper):
    """A layer whose gradient runs it a second time, in place of keeping its inner values.

    Only time and memory change: results, draws, state and the names of weights are the layer's.

    Args:
        layer: The layer to run twice. A `Compose` or a model makes that a whole block.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_layer(self.layer)

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        return ops.recompute(self.layer.forward)(scope, *inputs)


def stores_within(layers: Iterable[Layer]) -> list[WeightStore]:
    """The weights of the models among these layers, and among the parts of a `Compose`."""
    stores: list[WeightStore] = []
    for layer in layers:
        if isinstance(owner := unwrapped(layer), Compose):
            stores += stores_within(owner.layers)
        elif store := own_store(layer):
            stores.append(store)
    return stores


def name_layers(layers: Iterable[Layer]) -> dict[int, Key]:
    """A name for each layer object, by its identity: its own, or else dense, dense_1, ...

    The layers of an unnamed nested model keep their names as long as those are free.
    """
    layers = list(layers)
    owners = {_identity(layer): unwrapped(layer) for layer in layers}
    keys: dict[tuple[int, str | None], Key] = {(i, name): name for i, name in owners if name}
    taken = distinct_names("layers", (name for _, name in owners))
    for position, (identity, layer) in enumerate(owners.items()):
        store = own_store(layer)
        if store and identity not in keys and taken.isdisjoint(inner := set(_visible_names(store))):
            keys[identity] = position
            taken |= inner
    for identity, layer in owners.items():
        if identity not in keys:
            keys[identity] = claim("model" if own_store(layer) else _stem(layer), taken)
    return {id(layer): keys[_identity(layer)] for layer in layers}


def _identity(layer: Layer) -> tuple[int, str | None]:
    return id(unwrapped(layer)), given_name(layer)


def _visible_names(store: WeightStore) -> Iterator[str]:
    for key, child in store.children.items():
        yield from _visible_names(child) if isinstance(key, int) else [key]


def distinct_names(kind: str, names: Iterable[str | None]) -> set[str]:
    taken: set[str] = set()
    for name in filter(None, names):
        if name in taken:
            raise UsageError(
                f"Two {kind} are named {name!r}. Rename one, or use one object in both places."
            )
        taken.add(name)
    return taken


def claim(stem: str, taken: set[str]) -> str:
    numbered = (f"{stem}_{number}" if number else stem for number in itertools.count())
    name = next(name for name in numbered if name not in taken)
    taken.add(name)
    return name


def _stem(layer: Layer) -> str:
    """MaxPool gives max_pool, RMSNorm rms_norm and LeakyReLU leaky_relu."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", type(layer).__name__).lower()
