"""Update rules that remember earlier deltas: momentum, and the adaptive ones."""

from __future__ import annotations

import math
from dataclasses import dataclass

from netkiln import ops
from netkiln.optim import fields
from netkiln.optim.plugin import Adaptive, Plugin
from netkiln.optim.statistics import bias_correction, nesterov_mean, norm, over_root, running_mean
from netkiln.optim.update import Update
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Adagrad(Adaptive):
    """delta / (sqrt(s) + eps), where s is `start` plus the sum of all squared deltas."""

    eps: float = 1e-10
    start: float = 0.0

    def __post_init__(self) -> None:
        fields.reals(self, "eps", "start")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        square = update.slot("square", self.start)
        return delta / (ops.sqrt(square.set(square + delta * delta)) + self.eps)

    def largest_delta(self, largest: float) -> float:
        return over_root(largest, self.eps)


@dataclass(frozen=True)
class RMSProp(Adaptive):
    """delta / (sqrt(s) + eps), where s is a running mean square, or if `centered` a variance.

    Args:
        decay: What each update keeps of the running means.
        eps, centered: As in the formula.
    """

    decay: float = 0.99
    eps: float = 1e-8
    centered: bool = False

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
class Adadelta(Adaptive):
    """delta * sqrt((x + eps) / (s + eps)), for means of the squares in (s) and out (x).

    Each update keeps the share `decay` of them.
    """

    decay: float = 0.9
    eps: float = 1e-6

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
class _TwoMoments(Adaptive):
    """The base of Adam and its variants.

    Args:
        beta1, beta2: What each update keeps of the running means of the delta and of its size.
        eps: It keeps the divisor above zero.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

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


@dataclass(frozen=True)
class Momentum(Plugin):
    """v = decay * v + delta. It gives v, or with `nesterov`, delta + decay * v."""

    decay: float = 0.9
    nesterov: bool = False

    def __post_init__(self) -> None:
        fields.reals(self, "decay", below=1)
        fields.flag(self, "nesterov")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        slot = update.slot("velocity")
        velocity = slot.set(self.decay * slot.value + delta)
        return delta + self.decay * velocity if self.nesterov else velocity

    def largest_delta(self, largest: float) -> float:
        return largest / (1 - self.decay)


@dataclass(frozen=True)
class Lion(Adaptive):
    """sign(beta1 * m + (1 - beta1) * delta), for a running mean m that decays by beta2."""

    beta1: float = 0.9
    beta2: float = 0.99

    def __post_init__(self) -> None:
        fields.reals(self, "beta1", "beta2", below=1)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        before = update.slot("mean").value
        running_mean(update, "mean", delta, self.beta2)
        return ops.sign(self.beta1 * before + (1 - self.beta1) * delta)

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class Muon(Adaptive):
    """Nesterov's momentum, made nearly orthogonal and scaled by sqrt(max(1, out / in)).

    That is for weights with two axes, (in, out). All others get `Nadam()`, as in Optax.

    Args:
        decay, eps: The momentum, and what keeps the divisor of the normalization above zero.
        rounds: The number of Newton-Schulz iterations.
    """

    decay: float = 0.95
    rounds: int = 5
    eps: float = 1e-8

    def __post_init__(self) -> None:
        fields.reals(self, "decay", below=1)
        fields.whole(self, "rounds")
        fields.reals(self, "eps")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        if len(delta.axes) != 2:
            return Nadam().delta(delta, update)
        mean = nesterov_mean(update, delta, self.decay)
        short, long = sorted(delta.axes, key=delta.size)
        x = (mean * (1 / (norm(mean) + self.eps))).rename(**{short: "Row", long: "Column"})
        for _ in range(self.rounds):
            x = _newton_schulz(x)
        fan_in, fan_out = map(delta.size, delta.axes)
        return x.rename(Row=short, Column=long) * math.sqrt(max(1, fan_out / fan_in))

    def largest_delta(self, largest: float) -> float:
        return over_root(largest, min(self.eps, Nadam.eps))


def _newton_schulz(x: Tensor) -> Tensor:
    """Take each singular value of a wide matrix through a polynomial that draws it toward 1."""
    inner = x.rename(Row="Inner")
    gram = ops.dot(x, inner, "Column")
    squared = ops.dot(gram.rename(Inner="Column"), gram.rename(Row="Column"), "Column")
    return 3.4445 * x + ops.dot(2.0315 * squared - 4.775 * gram, inner, "Inner")
