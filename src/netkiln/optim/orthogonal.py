"""Plugins that treat a delta as a matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass

from netkiln import ops
from netkiln.optim import fields
from netkiln.optim.adaptive import Nadam
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.statistics import nesterov_mean, norm, over_root
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Muon(Plugin):
    """Nesterov's momentum, made nearly orthogonal and scaled by sqrt(max(1, out / in)).

    That is for weights with two axes, (in, out). All others get `Nadam()`, as in Optax.
    """

    decay: float = 0.95
    rounds: int = 5
    eps: float = 1e-8
    _normalizes = True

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
