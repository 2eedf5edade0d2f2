"""Layers that are made of other layers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from netkiln import ops
from netkiln.module.layer import (
    Layer,
    Scope,
    Wrapper,
    checked_layer,
    context_of,
    own_store,
    unwrapped,
)
from netkiln.module.naming import name_layers
from netkiln.module.store import Store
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


def stores_within(layers: Iterable[Layer]) -> list[Store]:
    """The weights of the models among these layers, and among the parts of a `Compose`."""
    stores: list[Store] = []
    for layer in layers:
        if isinstance(owner := unwrapped(layer), Compose):
            stores += stores_within(owner.layers)
        elif store := own_store(layer):
            stores.append(store)
    return stores
