"""The names that layers get in a model, or in another layer."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator

from netkiln.errors import UsageError
from netkiln.module.layer import (
    Layer,
    given_name,
    own_store,
    unwrapped,
)
from netkiln.module.store import Key, Store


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


def _visible_names(store: Store) -> Iterator[str]:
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
