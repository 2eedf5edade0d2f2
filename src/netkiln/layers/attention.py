"""Attention, and the transformer block."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.init import Init
from netkiln.ir.sizes import Size
from netkiln.layers import past
from netkiln.layers.activations import Activation
from netkiln.layers.dense import Dense, dropped
from netkiln.layers.embedding import position_angles
from netkiln.layers.normalization import LayerNorm
from netkiln.module.layer import Layer, Scope
from netkiln.module.recurrence import memory_for
from netkiln.support.arguments import Count, Probability
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import iota

KEYS = "T_key"
ROTARY_BASE = 10000.0
_FULL = (
    "Its cache has room for {size} steps, but a sequence has come to {count}. Raise max_length, "
    "reset the row, or give the layer a window."
)


@dataclass(frozen=True)
class _Attending(Layer):
    heads: Count
    _: KW_ONLY
    causal: bool = False
    rotary: bool = False
    dropout: Probability = 0.0
    bias: bool = True
    init: Init = "glorot_uniform"
    window: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window and not self.causal:
            raise UsageError(
                f"window of {type(self).__name__} looks back, so it needs causal=True."
            )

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
        window: How many of those, itself included. None is all. A stream keeps just so many.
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
        if context is None and (room := self._room(x)) is not None:
            mixed = self._cached(scope, x, query, key, value, room)
        else:
            here, there = self._positions(scope, x, context)
            query, key = self._rotated(query, here), self._rotated(key, there)
            scores = _scores(query, key.rename(T=KEYS))
            if self.causal:
                scores = ops.where(self._sees(here, there, context is None), scores, -math.inf)
            mixed = _averaged(*self._sums(scope, scores, value.rename(T=KEYS), _peak(scores)))
        y = self._dense(scope, "output", mixed.merge(C="Head C"), x.size("C"))
        return y.transpose(..., *x.axes)

    def _room(self, x: Tensor) -> "Size | None":
        """The size of the cache, if x is a chunk that has one."""
        memory = memory_for(x) if self.causal else None
        return (self.window or memory.max_length) if memory else None

    def _cached(
        self, scope: Scope, x: Tensor, query: Tensor, key: Tensor, value: Tensor, room: Size
    ) -> Tensor:
        """A chunk attends to the cache and to itself, and only then joins the cache."""

        def advance(state: tuple[Tensor, ...], x: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
            seen, keys, values = state
            steps, count, size = ops.positions(x, "T"), past.counted(seen, x), keys.count(past.SLOT)
            if not self.window:
                ops.check(count <= size, _FULL, size=size, count=count)
            asking, new = self._rotated(query, seen + steps), self._rotated(key, seen + steps)
            scores = _scores(asking, new.rename(T=KEYS))
            scores = ops.where(self._sees(steps, steps, True), scores, -math.inf)
            peak, total, mixed = _peak(scores), 0, 0
            if not past.is_first(seen):
                chunk = map(ops.unmask, (asking, steps, peak))
                recall = functools.partial(self._recalled, scope, seen, *chunk)
                peak, total, mixed = past.on_filled(recall, seen, keys, values)
            own_total, own = self._sums(scope, scores, value.rename(T=KEYS), peak)
            state = count, past.appended(keys, seen, new), past.appended(values, seen, value)
            return state, _averaged(own_total + total, own + mixed)

        # Each head's scores, and then its mixture, run along contiguous memory.
        keys = past.empty_ring(key.transpose(..., "Head", "C", "T"), room)
        values = past.empty_ring(value.transpose(..., "Head", "T", "C"), room)
        mixed: Tensor = scope.carry(advance, (past.no_steps(x), keys, values), x)
        return mixed

    def _recalled(
        self, scope: Scope, seen: Tensor, query: Tensor, steps: Tensor, peak: Tensor, *rings: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The peak of the chunk's scores and of those against the cache, and the cache's sums."""
        keys, values = (x.rename(**{past.SLOT: KEYS}) for x in rings)
        slots = ops.arange(KEYS, keys.extents[KEYS])
        is_seen = seen > slots
        if self.window:
            ages = seen % self.window - slots
            is_seen &= steps + ops.where(ages > 0, ages, ages + self.window) < self.window
        scores = ops.where(is_seen, _scores(query, keys), -math.inf)
        peak = ops.maximum(ops.stop_gradient(scores).max(KEYS), peak)
        return peak, *self._sums(scope, scores, values, peak)

    def _positions(self, scope: Scope, x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        """Those of the queries and of the keys. Within one sequence only their distances count."""
        if context is None or not (self.causal or self.rotary):
            return (ops.positions(x, "T"),) * 2
        return past.positions(scope, x), past.positions(scope, context)

    def _sees(self, here: Tensor, there: Tensor, is_one_sequence: bool) -> Tensor:
        """Whether a query at a position here sees a key at a position there."""
        if self.window:
            distance = here - there.rename(T=KEYS)
            return (distance >= 0) & (distance < self.window)
        if is_one_sequence:  # places have the order of steps, and are the same in every row
            here = there = iota("T", here.extents["T"])
        return here >= there.rename(T=KEYS)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """If `rotary`, turn features i and i + C / 2 of step t by the angle t / base^(2i / C)."""
        if not self.rotary:
            return x
        half = x.size("C") // 2
        # With a window a stream has no end, and float32 would lose the angles of its late steps.
        wide = x.astype("float64") if self.window else x
        angles = position_angles(wide, positions, ops.arange("C", half), ROTARY_BASE)
        angles = (angles % math.tau).astype(x.dtype) if self.window else angles
        cos, sin = ops.cos(angles), ops.sin(angles)
        a, b = ops.slice(x, "C", stop=half), ops.slice(x, "C", half)
        return ops.concat([a * cos - b * sin, b * cos + a * sin])

    def _sums(
        self, scope: Scope, scores: Tensor, values: Tensor, peak: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The sum of the weights exp(scores - peak), and that of the values by those weights."""
        weights = ops.exp(scores - peak)
        return weights.sum(KEYS), ops.dot(self._dropped(scope, weights), values, KEYS)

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
        heads, causal, window, rotary, bias, init: As for `Attention`.
    """

    hidden: Count | None = None
    _: KW_ONLY
    activation: Activation = "gelu"

    def forward(self, scope: Scope, x: Tensor, context: Tensor | None = None) -> Tensor:
        own = {"causal": self.causal, "window": self.window, "rotary": self.rotary}
        x = x + self._attend(scope, "attention", x, **own)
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


def _peak(scores: Tensor) -> Tensor:
    peak = ops.stop_gradient(scores).max(KEYS)
    return ops.where(ops.isfinite(peak), peak, 0)


def _averaged(total: Tensor, mixed: Tensor) -> Tensor:
    """The softmax's division comes last, where there is less to divide."""
    return (mixed * (1 / ops.where(total == 0, 1, total))).transpose(..., "Head", "C")


def _scores(query: Tensor, key: Tensor) -> Tensor:
    scores = ops.dot(query * query.size("C") ** -0.5, key, "C")
    return scores.transpose(..., "Head", "T", KEYS)
