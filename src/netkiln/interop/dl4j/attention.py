"""DL4J's attention: the layers that compute it, and its three layers and its vertex as steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from netkiln import ops
from netkiln.interop.dl4j.configs import Config, Step, axes_of
from netkiln.ir.graph import Array
from netkiln.layers.activations import Activation, activate, check_activation
from netkiln.layers.attention import KEYS
from netkiln.layers.dense import OUT, Dense
from netkiln.layers.shaping import as_float
from netkiln.module.layer import Layer, Scope
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor


@dataclass(frozen=True, kw_only=True)
class _Attending(Layer):
    """With a `head_size`, the dense layers `query`, `key` and `value` lead to `heads` heads, and
    `output` from those to `units`. Without one, the inputs are used as they are."""

    units: int | None = None
    heads: int = 1
    head_size: int | None = None
    scaled: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("units", "heads", "head_size"):
            if getattr(self, setting) is not None:
                whole_number(f"{setting} of {type(self).__name__}", getattr(self, setting))

    def _by_head(self, scope: Scope, name: str, x: Tensor) -> Tensor:
        if self.head_size is None:
            return as_float(scope, x)
        y: Tensor = scope.layer(name, Dense(self.heads * self.head_size, bias=False))(x)
        return y.split("C", Head=None, C=self.head_size)

    def _over(self, scope: Scope, keys: Tensor, values: Tensor) -> Callable[[Tensor], Tensor]:
        """The function from queries to what they find among these steps."""
        keys = self._by_head(scope, "key", keys).rename(T=KEYS)
        values = self._by_head(scope, "value", values).rename(T=KEYS)
        keys = keys * keys.size("C") ** -0.5 if self.scaled else keys
        keys = ops.mask(keys, ops.valid(values))

        def attend(queries: Tensor) -> Tensor:
            scores = ops.dot(self._by_head(scope, "query", queries), keys, "C")
            y = ops.dot(ops.softmax(scores, KEYS), values, KEYS)
            if self.head_size and self.units:
                y = scope.layer("output", Dense(self.units, bias=False))(y.merge(C="Head C"))
            return y

        return attend


@dataclass(frozen=True, kw_only=True)
class Attention(_Attending):
    """softmax(query . key / sqrt(size of a key)) . value, on one sequence or on these three."""

    def forward(
        self, scope: Scope, x: Tensor, keys: Tensor | None = None, values: Tensor | None = None
    ) -> Tensor:
        keys = x if keys is None else keys
        return self._over(scope, keys, keys if values is None else values)(x).transpose(*x.axes)


@dataclass(frozen=True, kw_only=True)
class LearnedAttention(_Attending):
    """Attention to a sequence from the weight `queries` (count, C). It gives `count` steps."""

    count: int

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("count of LearnedAttention", self.count)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        queries = scope.weight("queries", T=self.count, C=x.size("C"))
        return self._over(scope, x, x)(queries.value).transpose(*x.axes)


@dataclass(frozen=True, kw_only=True)
class RecurrentAttention(_Attending):
    """h = activation(x . kernel + bias + attention(h, all steps of x) . recurrent) at each step.

    The first step has no h to ask with, and so no attention.
    """

    activation: Activation = "tanh"
    bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        units = self.units or x.size("C")

        def times(name: str, y: Tensor) -> Tensor:
            kernel = scope.weight(name, C=y.size("C"), **{OUT: units})
            return ops.dot(y, kernel, "C").rename(**{OUT: "C"})

        def cell(h: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            own, position = step
            found = ops.where(position > 0, times("recurrent", ops.unmask(attend(h))), 0)
            h = activate(self.activation, scope, own + found)
            return h, h

        own = times("kernel", as_float(scope, x))
        own = own + scope.weight("bias", 0, C=units) if self.bias else own
        attend, first = self._over(scope, x, x), ops.constant(0, dtype=own.dtype)
        y: Tensor = ops.scan(cell, first.expand(C=units), (own, ops.positions(x, "T")))[1]
        return y.transpose(*x.axes)


def _projections(config: Config, queries: int, keys: int, values: int) -> dict[str, Any]:
    """Claim them, for inputs of these sizes, and give the settings that all kinds have."""
    if not config["projectInput"]:
        return {}
    heads, size, units = config["nheads"], config["headSize"], config["nout"]

    def as_kernel(x: Array) -> Array:
        return x.reshape(heads * size, -1).T

    for name, inputs in (("query", queries), ("key", keys), ("value", values)):
        config.parameter(f"{name}.kernel", (heads, size, inputs), convert=as_kernel)
    config.parameter("output.kernel", (heads * size, units))
    return {"units": units, "heads": heads, "head_size": size}


def _on_steps(config: Config, layer: Layer) -> Step:
    return Step(layer, axes_of(1), {"C": config["nin"]})


def _self_attention(config: Config) -> Step:
    settings = _projections(config, *[config["nin"]] * 3)
    return _on_steps(config, Attention(**settings, scaled=config.get("scaled", True)))


def _learned(config: Config) -> Step:
    size, count = config["nin"], config["nqueries"]
    config.parameter("queries", (size, count), convert=lambda x: x.T)
    return _on_steps(config, LearnedAttention(count=count, **_projections(config, *[size] * 3)))


def _recurrent(config: Config) -> Step:
    """The bias comes last, as in every SameDiff layer. Its leaky ReLU has a slope of 0."""
    size, units, bias = config["nin"], config["nout"], config.get("hasBias", True)
    config.parameter("kernel", (size, units))
    config.parameter("recurrent", (units, units))
    settings = _projections(config, units, size, size)
    if bias:
        config.parameter("bias", (units,), role="bias")
    is_leaky = config["activation"] == "LEAKYRELU"
    activation = "relu" if is_leaky else config.named_activation("activation")
    return _on_steps(config, RecurrentAttention(**settings, activation=activation, bias=bias))


def vertex_steps(config: Config) -> list[Step]:
    queries, keys, values = (config[f"nin{x}"] for x in ("Queries", "Keys", "Values"))
    layer = Attention(**_projections(config, queries, keys, values))
    return [Step(layer, axes_of(1), {"C": queries}, others=({"C": keys}, {"C": values}))]


LAYERS: dict[str, Callable[[Config], Step]] = {
    "learnedselfattention": _learned,
    "recurrentattention": _recurrent,
    "selfattention": _self_attention,
}
