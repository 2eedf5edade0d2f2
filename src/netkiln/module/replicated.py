"""`Replicated`: many copies of a layer as one, whose weights have one more axis."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from netkiln.errors import UsageError
from netkiln.init import Init, Initializer, resolve
from netkiln.ir.graph import Array
from netkiln.module.composite import stores_within
from netkiln.module.layer import Context, Layer, Scope, V, checked_layer, context_of
from netkiln.module.quantized import dequantized
from netkiln.module.store import Key
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Replicated(Layer):
    """`count` copies of a layer side by side, each with weights of its own, in one computation.

    The inputs are repeated along a new `axis` after N, which the outputs keep and each weight has
    first. Unlike an `Ensemble`, it compiles as fast as one copy.

    Args:
        layer: Any layer that keeps the axes it does not know. Not a model, which has its weights.
        count, axis: The number of copies, and the name of their axis.

    >>> model = nk.Sequential(nk.Input(C=3), nk.Replicated(nk.Dense(2), 8))
    >>> model.outputs.type, model.weights["replicated.member.kernel"].shape
    (float32(N, Member=8, C=2), (8, 3, 2))
    """

    layer: Layer
    count: int
    axis: str = "Member"

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("count of Replicated", self.count)
        if stores_within([checked_layer(self.layer)]):
            raise UsageError(
                "Replicated takes a layer, but a model has its weights already. Put its layers in "
                "nk.Compose, or give several models to nk.Ensemble."
            )

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        inner = context_of(scope).child("member", self.layer)
        outer = inner.leading if isinstance(inner, _ReplicaContext) else {}
        context = _ReplicaContext(inner, outer | {self.axis: self.count})
        repeated = (
            x.expand(**{self.axis: self.count}).transpose(x.axes[0], self.axis, *x.axes[1:])
            for x in inputs
        )
        return context.apply(self.layer, *repeated)


class _ReplicaContext(Context):
    """Gives the `leading` axes to each variable from here down. Formulas broadcast over them."""

    def __init__(self, context: Context, leading: dict[str, int]) -> None:
        vars(self).update(vars(context))
        self.leading = leading

    def declare(
        self, kind: type[V], name: str, init: Init, dtype: str, sizes: Mapping[str, int]
    ) -> V:
        sizes = {**self.leading, **sizes}
        if (quantized := dequantized(self.store, name, sizes)) is not None:
            return cast(V, quantized)
        each = functools.partial(_drawn_for_each, resolve(init), len(self.leading))
        return super().declare(kind, name, each, dtype, sizes)

    def child(self, key: Key, layer: Layer) -> Context:
        return _ReplicaContext(super().child(key, layer), self.leading)


def _drawn_for_each(
    init: Initializer, leading: int, rng: np.random.Generator, shape: tuple[int, ...]
) -> Array:
    return np.reshape([init(rng, shape[leading:]) for _ in np.ndindex(shape[:leading])], shape)
