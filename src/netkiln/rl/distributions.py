"""The distributions of actions that the policy heads describe. An action's parts lie along C."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from netkiln import ops
from netkiln.tensor.core import Tensor

HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Categorical:
    """An independent choice for each part, among its run of `counts` logits."""

    def __init__(self, logits: Tensor, counts: Sequence[int]) -> None:
        bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
        self.parts = [ops.slice(logits, "C", start, stop) for start, stop in bounds]

    def sample(self) -> Tensor:
        return ops.concat([ops.categorical(x).expand(C=1) for x in self.parts])

    def mode(self) -> Tensor:
        return ops.concat([x.argmax("C").expand(C=1) for x in self.parts])

    def log_probability(self, actions: Tensor) -> Tensor:
        terms = [
            chosen(ops.log_softmax(x), ops.slice(actions, "C", part, part + 1))
            for part, x in enumerate(self.parts)
        ]
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = [-(ops.exp(x) * x).sum("C") for x in map(ops.log_softmax, self.parts)]
        return sum(terms[1:], terms[0])


class Gaussian:
    """From means followed by log deviations."""

    def __init__(self, parameters: Tensor) -> None:
        size = parameters.size("C") // 2
        self.mean = ops.slice(parameters, "C", 0, size)
        self.log_std = ops.slice(parameters, "C", size)

    def sample(self) -> Tensor:
        return self.mean + ops.exp(self.log_std) * ops.normal(self.mean)

    def mode(self) -> Tensor:
        return self.mean

    def log_probability(self, actions: Tensor) -> Tensor:
        noise = (actions - self.mean) * ops.exp(-self.log_std)
        return (-0.5 * noise**2 - self.log_std - HALF_LOG_TAU).sum("C")

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + HALF_LOG_TAU).sum("C")

    def squashed(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The tanh of the draw that standard normal noise gives, and its log density."""
        draw = self.mean + ops.exp(self.log_std) * noise
        log_slope = 2 * (math.log(2) - draw - ops.softplus(-2 * draw))  # finite where tanh is 1
        return ops.tanh(draw), (-0.5 * noise**2 - self.log_std - HALF_LOG_TAU - log_slope).sum("C")


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """The value along C that an action of one part picks."""
    is_chosen = action.squeeze("C") == ops.arange("C", values.size("C"))
    return ops.where(is_chosen, values, 0).sum("C")
