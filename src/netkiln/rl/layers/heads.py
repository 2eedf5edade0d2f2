"""Heads: the last layers of a network, which give values or the parameters of a policy."""

from dataclasses import dataclass

from netkiln import init, ops
from netkiln.layers.dense import Dense
from netkiln.module.layer import Layer, Scope
from netkiln.support.arguments import Count, Finite
from netkiln.tensor.core import Tensor

LOG_STD_BOUNDS = (-20.0, 2.0)
NEAR_ZERO = init.orthogonal(0.01)  # so that a policy starts out the same in every state


@dataclass(frozen=True)
class _Sized(Layer):
    size: Count


@dataclass(frozen=True)
class QHead(_Sized):
    """The value of each of `size` actions."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return Dense(self.size).forward(scope, x)


@dataclass(frozen=True)
class DuelingQHead(_Sized):
    """Q = V + A - mean(A), where V and A each have a ReLU layer of `hidden` units."""

    hidden: Count = 512

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        def stream(name: str, size: int) -> Tensor:
            hidden = scope.layer(f"{name}_hidden", Dense(self.hidden, activation="relu"))(x)
            y: Tensor = scope.layer(name, Dense(size))(hidden)
            return y

        value, advantage = stream("value", 1).squeeze("C"), stream("advantage", self.size)
        return advantage - advantage.mean("C") + value


@dataclass(frozen=True)
class QuantileHead(_Sized):
    """For each of `size` actions, so many `quantiles` of its return along the axis Quantile."""

    quantiles: Count = 32

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        y = Dense(self.size * self.quantiles).forward(scope, x)
        return y.split("C", C=self.size, Quantile=self.quantiles)


@dataclass(frozen=True)
class ValueHead(Layer):
    """One value for each example, without the axis C."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return Dense(1, init=init.orthogonal()).forward(scope, x).squeeze("C")


@dataclass(frozen=True)
class CategoricalHead(_Sized):
    """`size` logits. Those of the parts of a compound action follow each other."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return Dense(self.size, init=NEAR_ZERO).forward(scope, x)


@dataclass(frozen=True)
class GaussianHead(_Sized):
    """`size` means, then as many log deviations, which are weights that start at `log_std`."""

    log_std: Finite = 0.0

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        mean = Dense(self.size, init=NEAR_ZERO).forward(scope, x)
        log_std = ops.full_like(mean, 0) + scope.weight("log_std", self.log_std, C=self.size)
        return ops.concat([mean, log_std])


@dataclass(frozen=True)
class SquashedGaussianHead(_Sized):
    """`size` means, then as many log deviations in [-20, 2], of draws that go through tanh."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        mean, log_std = (scope.layer(name, Dense(self.size))(x) for name in ("mean", "log_std"))
        return ops.concat([mean, ops.clip(log_std, *LOG_STD_BOUNDS)])


@dataclass(frozen=True)
class DeterministicHead(_Sized):
    """`size` numbers, which tanh makes into an action."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return Dense(self.size, init=NEAR_ZERO).forward(scope, x)
