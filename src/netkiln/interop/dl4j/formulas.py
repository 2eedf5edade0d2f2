"""The layers that only DL4J has: its functions, noise, batch normalization and attention."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.layers import normalization
from netkiln.layers.activations import Activation, activate, check_activation
from netkiln.layers.attention import KEYS
from netkiln.layers.common import as_float
from netkiln.layers.dense import OUT, Dense
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.module.regularizers import Regularizer
from netkiln.support.arguments import Count, look_up, real_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import require

TINY = 1e-20
"""In place of an epsilon of zero."""


def _relu(x: Tensor, threshold: float, slope: float) -> Tensor:
    return ops.where(x >= threshold, x, slope * (x - threshold))


def _selu(x: Tensor) -> Tensor:
    below = 1.6732632423543772 * ops.expm1(ops.clip(x, high=0))
    return 1.0507009873554805 * ops.where(x > 0, x, below)


def _rational_tanh(x: Tensor) -> Tensor:
    y = 2 / 3 * x
    rest = abs(y) + y**2 + 1.41645 * y**4
    return 1.7159 * ops.sign(y) * (1 - 1 / (1 + rest))


def _precise_gelu(x: Tensor) -> Tensor:
    """DL4J cubes the coefficient too, and its weights were trained with that."""
    return x / 2 * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + (0.044715 * x) ** 3)))


def _power(x: Tensor, exponent: float) -> Tensor:
    """|x|^exponent, with a gradient of zero at zero."""
    return ops.where(x == 0, 0, ops.where(x == 0, 1, abs(x)) ** exponent)


def _rows(x: Tensor) -> list[str]:
    return [axis for axis in x.axes if axis != "C"]


def _zero_mean(x: Tensor) -> Tensor:
    return x - ops.stop_gradient(x.mean(*_rows(x)))


def _unit_variance(x: Tensor) -> Tensor:
    squares = (_zero_mean(x) ** 2).sum(*_rows(x))
    deviation = ops.sqrt(squares / ops.maximum(x.count(*_rows(x)) - 1, 1).astype(x.dtype))
    return in_place_of(x, x / (deviation + 1e-5))


def in_place_of(x: Tensor, y: Tensor) -> Tensor:
    """The values of y, through which the gradient passes to x untouched."""
    return ops.stop_gradient(y) + (x - ops.stop_gradient(x))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "binomial_sampling": lambda x: in_place_of(x, (ops.uniform(x) < x).astype(x.dtype)),
    "cube": lambda x: x**3,
    "gelu": lambda x: x * ops.sigmoid(1.702 * x),
    "hard_sigmoid": lambda x: ops.clip(0.2 * x + 0.5, 0, 1),
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "power": _power,
    "precise_gelu": _precise_gelu,
    "rational_tanh": _rational_tanh,
    "rectified_tanh": lambda x: ops.relu(ops.tanh(x)),
    "relu": _relu,
    "selu": _selu,
    "softsign": lambda x: x / (1 + abs(x)),
    "thresholded_relu": lambda x, theta: ops.where(x > theta, x, 0),
    "unit_variance": _unit_variance,
    "zero_mean": _zero_mean,
}


@dataclass(frozen=True)
class Function(Preprocessor):
    """An activation or a preprocessor of DL4J that no other layer computes, by its name."""

    kind: str
    settings: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        look_up("DL4J function", self.kind, FUNCTIONS)
        for setting in self.settings:
            real_number(f"A setting of {self.kind}", setting)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return FUNCTIONS[self.kind](as_float(scope, x), *self.settings)


@dataclass(frozen=True)
class Shaped(Preprocessor):
    """Name the last axes by position, as DL4J knows them, and insist on the given sizes."""

    sizes: tuple[tuple[str, int | None], ...]

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = x.rename(**dict(zip(x.axes[-len(self.sizes) :], dict(self.sizes))))
        for axis, size in self.sizes:
            if size is not None:
                given = x.extents[axis]
                message = (
                    f"The weights need {axis}={size} here, but this input leads to {{given}}. Give "
                    "the model inputs of the size that it was trained on."
                )
                for slack in (given - size, size - given):
                    require(slack, message, given=given)
                x = x.split(axis, **{axis: size})
        return x


def _alpha_dropout(x: Tensor, keep: float, alpha: float, scale: float) -> Tensor:
    low = -alpha * scale
    y = ops.where(ops.uniform(x) < keep, x, low) - (1 - keep) * low
    return y / math.sqrt(keep + low**2 * keep * (1 - keep))


def _spatial_dropout(x: Tensor, keep: float) -> Tensor:
    draws = ops.uniform(**{axis: x.extents[axis] for axis in x.axes if axis in (BATCH, "C")})
    return ops.where(draws >= keep, 0, x / keep).transpose(*x.axes)


NOISES: dict[str, Callable[..., Tensor]] = {
    "alpha_dropout": _alpha_dropout,
    "gaussian_dropout": lambda x, rate: x * (1 + math.sqrt(rate / (1 - rate)) * ops.normal(x)),
    "gaussian_noise": lambda x, deviation: x + deviation * ops.normal(x),
    "spatial_dropout": _spatial_dropout,
}


@dataclass(frozen=True)
class Noise(Preprocessor):
    """A kind of dropout of DL4J, by its name. It acts only while training."""

    kind: str
    settings: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        look_up("DL4J noise", self.kind, NOISES)
        for setting in self.settings:
            real_number(f"A setting of {self.kind}", setting, 0)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        return NOISES[self.kind](x, *self.settings) if scope.training else x


DRAWS: dict[str, Callable[..., Tensor]] = {
    "bernoulli": lambda like, keep: (ops.uniform(like) < keep).astype(like.dtype),
    "log_normal": lambda like, mean, deviation: ops.exp(mean + deviation * ops.normal(like)),
    "normal": lambda like, mean, deviation: mean + deviation * ops.normal(like),
    "uniform": lambda like, low, high: low + (high - low) * ops.uniform(like),
}


@dataclass(frozen=True)
class WeightNoise:
    """Draws that are added to a weight, or that multiply it, as in DropConnect.

    As in DL4J, the weight gets the gradient of its noisy values.
    """

    weight: str
    distribution: str
    settings: tuple[float, ...]
    additive: bool

    def applied(self, weight: Tensor) -> Tensor:
        draws = look_up("DL4J distribution", self.distribution, DRAWS)(weight, *self.settings)
        return in_place_of(weight, weight + draws if self.additive else weight * draws)


@dataclass(frozen=True)
class Constraint:
    """Limits on the joint norm of `weights`, each over the axes in some places.

    `limits` are the least and the largest norm, the share of the way there, and an epsilon.
    Without them, it keeps the weights from falling below zero.
    """

    weights: tuple[tuple[str, tuple[int, ...]], ...]
    limits: tuple[float, ...] = ()

    def applied(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = {name: weights[name] for name, _ in self.weights}
        if not self.limits:
            return {name: ops.relu(x) for name, x in own.items()}
        squares = [
            (x * x).sum(*(x.axes[place] for place in places)) if places else x * x
            for x, (_, places) in zip(own.values(), self.weights)
        ]
        norm, (low, high, rate, eps) = ops.sqrt(sum(squares[1:], squares[0])), self.limits
        factor = ops.where(norm > 0, ops.clip(norm, low, high) / (norm + eps), 1)
        return {name: x * (rate * factor + (1 - rate)) for name, x in own.items()}


@dataclass(frozen=True)
class Regularized(Regularizer):
    """A layer with DL4J's weight noise, and the constraints that hold after each update."""

    noise: tuple[WeightNoise, ...] = ()
    constraints: tuple[Constraint, ...] = ()

    def noisy(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {x.weight: x.applied(weights[x.weight]) for x in self.noise if x.weight in weights}

    def constrained(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        changed: dict[str, Tensor] = {}
        for constraint in self.constraints:
            changed |= constraint.applied({**weights, **changed})
        return changed


@dataclass(frozen=True)
class RReLU(Preprocessor):
    """A leaky ReLU whose slope is drawn for each value while training, and else is their mean."""

    low: float
    high: float

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        share = ops.uniform(x) if scope.training else 0.5
        return ops.where(x < 0, x * (self.low + (self.high - self.low) * share), x)


@dataclass(frozen=True, kw_only=True)
class BatchNorm(normalization.BatchNorm):
    """Its running variance moves toward the batch's biased one. With `holds_eps`, as before
    1.0.0-beta2, it moves toward that plus eps, and is used as it is."""

    holds_eps: bool = False

    def _tracked(self, variance: Tensor, count: Tensor) -> Tensor:
        return variance + self.eps if self.holds_eps else variance

    def _by_running(self, centered: Tensor, variance: Tensor) -> Tensor:
        return centered * (variance + (TINY if self.holds_eps else self.eps)) ** -0.5


@dataclass(frozen=True, kw_only=True)
class _AttentionBase(Layer):
    """With a `head_size`, the dense layers `query`, `key` and `value` lead to `heads` heads, and
    `output` from those to `units`. Without one, the inputs are used as they are."""

    units: Count | None = None
    heads: Count = 1
    head_size: Count | None = None
    scaled: bool = True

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
class Attention(_AttentionBase):
    """softmax(query . key / sqrt(size of a key)) . value, on one sequence or on these three."""

    def forward(
        self, scope: Scope, x: Tensor, keys: Tensor | None = None, values: Tensor | None = None
    ) -> Tensor:
        keys = x if keys is None else keys
        return self._over(scope, keys, keys if values is None else values)(x).transpose(*x.axes)


@dataclass(frozen=True, kw_only=True)
class LearnedAttention(_AttentionBase):
    """Attention to a sequence from the weight `queries` (count, C). It gives `count` steps."""

    count: Count

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        queries = scope.weight("queries", T=self.count, C=x.size("C"))
        return self._over(scope, x, x)(queries.value).transpose(*x.axes)


@dataclass(frozen=True, kw_only=True)
class RecurrentAttention(_AttentionBase):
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
