"""Plugins that divide each element by the size that its deltas have had."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln import ops
from netkiln.optim import fields
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.statistics import bias_correction, nesterov_mean, over_root, running_mean
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Adagrad(Plugin):
    """delta / (sqrt(s) + eps), where s is `start` plus the sum of all squared deltas."""

    eps: float = 1e-10
    start: float = 0.0
    _normalizes = True

    def __post_init__(self) -> None:
        fields.reals(self, "eps", "start")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        square = update.slot("square", self.start)
        return delta / (ops.sqrt(square.set(square + delta * delta)) + self.eps)

    def largest_delta(self, largest: float) -> float:
        return over_root(largest, self.eps)


@dataclass(frozen=True)
class RMSProp(Plugin):
    """delta / (sqrt(s) + eps), where s is a running mean square, or if `centered` a variance."""

    decay: float = 0.99
    eps: float = 1e-8
    centered: bool = False
    _normalizes = True

    def __post_init__(self) -> None:
        fields.reals(self, "decay", below=1)
        fields.reals(self, "eps")
        fields.flag(self, "centered")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        square = running_mean(update, "square", delta * delta, self.decay)
        if self.centered:  # rounding takes the variance of a steady delta below zero
            square = ops.relu(square - running_mean(update, "mean", delta, self.decay) ** 2)
        return delta / (ops.sqrt(square) + self.eps)

    def largest_delta(self, largest: float) -> float:
        return over_root(largest, self.eps)


@dataclass(frozen=True)
class Adadelta(Plugin):
    """delta * sqrt((x + eps) / (s + eps)), for running means of the squares in (s) and out (x)."""

    decay: float = 0.9
    eps: float = 1e-6
    _normalizes = True

    def __post_init__(self) -> None:
        fields.reals(self, "decay", below=1)
        fields.reals(self, "eps")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        square = running_mean(update, "square", delta * delta, self.decay)
        move = delta * ops.sqrt((update.slot("move_square") + self.eps) / (square + self.eps))
        running_mean(update, "move_square", move * move, self.decay)
        return move

    def largest_delta(self, largest: float) -> float:
        return over_root(largest, self.eps)


@dataclass(frozen=True)
class _TwoMoments(Plugin):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    _normalizes = True

    def __post_init__(self) -> None:
        fields.reals(self, "beta1", "beta2", below=1)
        fields.reals(self, "eps")

    def _square(self, delta: Tensor, update: Update) -> Tensor:
        return running_mean(update, "square", delta * delta, self.beta2)


@dataclass(frozen=True)
class Adam(_TwoMoments):
    """m / (sqrt(v) + eps), for unbiased running means m of the delta and v of its square."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        mean, square = running_mean(update, "mean", delta, self.beta1), self._square(delta, update)
        # The corrections stay in scalars, which leaves one root and one division an element.
        root = ops.sqrt(bias_correction(update, self.beta2))
        scale = root / bias_correction(update, self.beta1)
        return mean * scale / (ops.sqrt(square) + self.eps * root)

    def largest_delta(self, largest: float) -> float:
        return over_root(largest, self.eps)


@dataclass(frozen=True)
class AMSGrad(Adam):
    """Adam on the largest v so far, taken before the bias correction as in PyTorch."""

    def _square(self, delta: Tensor, update: Update) -> Tensor:
        peak = update.slot("peak")
        return peak.set(ops.maximum(peak, super()._square(delta, update)))


@dataclass(frozen=True)
class Adamax(_TwoMoments):
    """m / x, for Adam's m and x = max(beta2 * x, abs(delta) + eps)."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        mean, slot = running_mean(update, "mean", delta, self.beta1), update.slot("peak")
        peak = slot.set(ops.maximum(self.beta2 * slot.value, abs(delta) + self.eps))
        return mean / (peak * bias_correction(update, self.beta1))

    def largest_delta(self, largest: float) -> float:
        return over_root(largest, self.eps)


@dataclass(frozen=True)
class Nadam(_TwoMoments):
    """Adam with Nesterov's momentum. beta1 is constant, as in Optax."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        mean, square = nesterov_mean(update, delta, self.beta1), self._square(delta, update)
        root = ops.sqrt(bias_correction(update, self.beta2))
        return mean * root / (ops.sqrt(square) + self.eps * root)

    def largest_delta(self, largest: float) -> float:
        return over_root(largest, self.eps)
