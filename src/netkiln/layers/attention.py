"""Attention, and the transformer block."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from netkiln import ops
from netkiln.errors import ShapeError
from netkiln.init import Init
from netkiln.layers.activations import Activation
from netkiln.layers.dense import Dense, dropped
from netkiln.layers.embedding import position_angles
from netkiln.layers.normalization import LayerNorm
from netkiln.module.layer import Layer, Scope
from netkiln.ops.elementwise import relative_exp
from netkiln.support.arguments import Count, Probability
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import iota

KEYS = "T_key"
ROTARY_BASE = 10000.0


@dataclass(frozen=True)
class _Attending(Layer):
    heads: Count
    _: KW_ONLY
    causal: bool = False
    rotary: bool = False
    dropout: Probability = 0.0
    bias: bool = True
    init: Init = "glorot_uniform"

    def _dense(
        self, scope: Scope, name: str, x: Tensor, units: int, bias: bool = True, **more: Any
    ) -> Tensor:
        dense = Dense(units, bias=bias and self.bias, init=self.init, flatten=False, **more)
        y: Tensor = scope.layer(name, dense)(x)
        return y

    def _dropped(self, scope: Scope, x: Tensor) -> Tensor:
        return dropped(scope, x, "dropout", self.dropout)


@dataclass(frozen=True)
class Attention(_Attending):
    """Multi-head attention along T: softmax(query . key / sqrt(head_size)) . value in each head.

    The sub-layers `query`, `key`, `value` and `output` are dense, and the last leads back to C.
    Keys and values come from a second input if there is one, which has its own length and mask.

    Args:
        heads, head_size: The number of heads, and the features of each. None is C / heads.
        causal: Whether step t sees only the steps up to t.
        rotary: Whether queries and keys are turned by their positions. If not, `key` has no bias.
        dropout: The rate at which attention weights are dropped while training.
        bias, init: As for `Dense`.

    >>> nk.Attention(4, causal=True)(nk.Input(T=None, C=32)).type
    float32(N, T, C=32)
    """

    _: KW_ONLY
    head_size: Count | None = None

    def forward(self, scope: Scope, x: Tensor, context: Tensor | None = None) -> Tensor:
        source = x if context is None else context
        x.index("T"), source.index("T")
        size = self._head_size(x)

        def by_head(name: str, y: Tensor, bias: bool = True) -> Tensor:
            y = self._dense(scope, name, y, self.heads * size, bias=bias)
            return y.split("C", Head=None, C=size)

        query = by_head("query", x)
        key, value = by_head("key", source, bias=self.rotary), by_head("value", source)
        if self.rotary:
            query, key = _rotated(query), _rotated(key)
        scores = ops.dot(query * size**-0.5, key.rename(T=KEYS), "C")
        scores = scores.transpose(..., "Head", "T", KEYS)
        if self.causal:
            scores = ops.where(_is_past(x, context), scores, -math.inf)
        # The softmax's division comes last, where there is less to divide.
        weights = relative_exp(scores, KEYS)
        total = weights.sum(KEYS)
        mixed = ops.dot(self._dropped(scope, weights), value.rename(T=KEYS), KEYS)
        mixed = (mixed * (1 / ops.where(total == 0, 1, total))).transpose(..., "Head", "C")
        y = self._dense(scope, "output", mixed.merge(C="Head C"), x.size("C"))
        return y.transpose(..., *x.axes)

    def _head_size(self, x: Tensor) -> int:
        if self.head_size is None and x.size("C") % self.heads:
            raise ShapeError(
                f"The features of {x} do not divide among {self.heads} heads. Choose a number of "
                "heads that divides C."
            )
        size = self.head_size or x.size("C") // self.heads
        if self.rotary and size % 2:
            raise ShapeError(f"rotary turns pairs of features, but each head has {size}.")
        return size


@dataclass(frozen=True)
class TransformerBlock(_Attending):
    """A pre-norm block: x += attention(attention_norm(x)); x += down(activation(up(mlp_norm(x)))).

    Given a second input, it also attends to that in between, through `cross_norm` and `cross`.

    Args:
        hidden, activation: The units of `up`, where None is 4 * C, and its activation.
        dropout: The rate for the attention weights, and for each branch.
        heads, causal, rotary, bias, init: As for `Attention`.
    """

    hidden: Count | None = None
    _: KW_ONLY
    activation: Activation = "gelu"

    def forward(self, scope: Scope, x: Tensor, context: Tensor | None = None) -> Tensor:
        x = x + self._attend(scope, "attention", x, causal=self.causal, rotary=self.rotary)
        if context is not None:
            x = x + self._attend(scope, "cross", x, context)
        y = scope.layer("mlp_norm", LayerNorm())(x)
        y = self._dense(scope, "up", y, self.hidden or 4 * x.size("C"), activation=self.activation)
        return x + self._dropped(scope, self._dense(scope, "down", y, x.size("C")))

    def _attend(self, scope: Scope, name: str, x: Tensor, *context: Tensor, **more: Any) -> Tensor:
        attention = Attention(
            self.heads, dropout=self.dropout, bias=self.bias, init=self.init, **more
        )
        normed = scope.layer(f"{name}_norm", LayerNorm())(x)
        return self._dropped(scope, scope.layer(name, attention)(normed, *context))


def _is_past(x: Tensor, context: Tensor | None) -> Tensor:
    """Whether a key is no later than a query."""
    if context is None:
        # Within one sequence, places have the order of steps, and are the same in every row.
        places = iota("T", x.extents["T"])
        return places >= places.rename(T=KEYS)
    return ops.positions(x, "T") >= ops.positions(context, "T").rename(T=KEYS)


def _rotated(x: Tensor) -> Tensor:
    """Turn features i and i + C / 2 of step t by the angle t / base^(2i / C)."""
    half = x.size("C") // 2
    angles = position_angles(x, ops.arange("C", half), ROTARY_BASE)
    cos, sin = ops.cos(angles), ops.sin(angles)
    a, b = ops.slice(x, "C", stop=half), ops.slice(x, "C", half)
    return ops.concat([a * cos - b * sin, b * cos + a * sin])
