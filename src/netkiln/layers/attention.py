"""Attention, and the transformer block."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from netkiln import ops
from netkiln.errors import ShapeError
from netkiln.init import Init, resolve
from netkiln.layers.activations import Activation, check_activation
from netkiln.layers.dense import Dense
from netkiln.layers.dropout import Dropout
from netkiln.layers.embedding import position_angles
from netkiln.layers.normalization import LayerNorm
from netkiln.module.layer import Layer, Scope
from netkiln.ops.elementwise import relative_exp
from netkiln.support.arguments import real_number, whole_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import iota

KEYS = "T_key"
ROTARY_BASE = 10000.0


@dataclass(frozen=True)
class _Attending(Layer):
    heads: int
    _: KW_ONLY
    causal: bool = False
    rotary: bool = False
    dropout: float = 0.0
    bias: bool = True
    init: Init = "glorot_uniform"

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number(f"heads of {type(self).__name__}", self.heads)
        real_number(f"dropout of {type(self).__name__}", self.dropout, 0, below=1)
        resolve(self.init)

    def _dense(
        self, scope: Scope, name: str, x: Tensor, units: int, bias: bool = True, **more: Any
    ) -> Tensor:
        dense = Dense(units, bias=bias and self.bias, init=self.init, flatten=False, **more)
        y: Tensor = scope.layer(name, dense)(x)
        return y

    def _dropped(self, scope: Scope, x: Tensor) -> Tensor:
        return Dropout(self.dropout).forward(scope, x)


@dataclass(frozen=True)
class Attention(_Attending):
    """softmax(query . key / sqrt(head_size)) . value in each head, joined and projected back to C.

    The sub-layers `query`, `key`, `value` and `output` are dense. Keys and values come from a
    second input if there is one, which has its own length and mask. With `causal`, step t sees
    the steps up to t. `rotary` turns queries and keys by their positions; without it `key` has no
    bias, which the softmax would cancel. `dropout` acts on the attention weights. `head_size` is
    C / heads by default.
    """

    _: KW_ONLY
    head_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_size is not None:
            whole_number("head_size of Attention", self.head_size)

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
    """x += attention(attention_norm(x)), then x += down(activation(up(mlp_norm(x)))).

    The norms are layer norms, and `up` has `hidden` units, 4 * C by default. Given a second input,
    it also attends to that in between, through `cross_norm` and `cross`. `dropout` acts on the
    attention weights and on each branch. The other settings are those of `Attention`.
    """

    hidden: int | None = None
    _: KW_ONLY
    activation: Activation = "gelu"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)
        if self.hidden is not None:
            whole_number("hidden of TransformerBlock", self.hidden)

    def forward(self, scope: Scope, x: Tensor, context: Tensor | None = None) -> Tensor:
        x = x + self._attend(scope, "attention", x, causal=self.causal, rotary=self.rotary)
        if context is not None:
            x = x + self._attend(scope, "cross", x, context)
        y = scope.layer("mlp_norm", LayerNorm())(x)
        y = self._dense(scope, "up", y, self.hidden or 4 * x.size("C"), activation=self.activation)
        return x + self._dropped(scope, self._dense(scope, "down", y, x.size("C")))

    def _attend(
        self,
        scope: Scope,
        name: str,
        x: Tensor,
        *context: Tensor,
        causal: bool = False,
        rotary: bool = False,
    ) -> Tensor:
        attention = Attention(
            self.heads,
            causal=causal,
            rotary=rotary,
            dropout=self.dropout,
            bias=self.bias,
            init=self.init,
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
