"""Wrappers that say how a layer's weights train, so that this goes wherever the model goes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from netkiln.ir.graph import Node
from netkiln.module.layer import Scope, Wrapper, checked_layer, context_of
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Weight


@dataclass(frozen=True)
class Regularizer(Wrapper):
    """A layer with noise, penalties or constraints on its weights, by their names within it.

    Any optimizer that is bound to the model asks for the last two.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_layer(self.layer)

    def noisy(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """What the layer reads in place of some weights while training."""
        return {}

    def penalties(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """What is added to the gradients of some weights."""
        return {}

    def constrained(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """What some weights become, from the values that an update would give them."""
        return {}

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        context = context_of(scope)
        store, run, before = context.store, context.run, context.run.stand_ins
        if not store.sealed and all(x is not self for x in store.regularizers):
            store.regularizers += (self,)
        if scope.training:  # drawn here, so that all steps of a sequence read the same
            own = {k: x for k, (x, _) in store.by_name().items() if isinstance(x, Weight)}
            noisy = self.noisy(own).items()
            run.stand_ins = before | {own[k].cell: _StandIn(own[k], x) for k, x in noisy}
        try:
            return self.layer.forward(scope, *inputs)
        finally:
            run.stand_ins = before


class _StandIn(Weight):
    """A weight that reads as other values."""

    def __init__(self, weight: Weight, values: Tensor) -> None:
        vars(self).update(vars(weight), _node=values.transpose(*weight.axes).node)

    @property
    def node(self) -> Node:  # type: ignore[override]
        return vars(self)["_node"]  # type: ignore[no-any-return]
