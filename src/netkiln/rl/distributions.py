"""The distributions of actions that the policy heads describe. An action's parts lie along C."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from netkiln import ops
from netkiln.rl.noise import Noise
from netkiln.tensor.core import Tensor

HALF_LOG_TAU = 0.5 * math.log(math.tau)
FRESH = Noise()


class Categorical:
    """A choice among logits.

    Args:
        logits: They lie along C.
        counts: For several independent choices, how many of the logits each has. None is one.
    """

    def __init__(self, logits: Tensor, counts: Sequence[int] | None = None) -> None:
        bounds = itertools.pairwise([0, *itertools.accumulate(counts or [logits.size("C")])])
        self._parts = [ops.slice(logits, "C", start, stop) for start, stop in bounds]

    def sample(self, noise: Noise = FRESH) -> Tensor:
        """An action, drawn by this noise."""
        scores = (x - ops.log(-ops.log(noise.uniform(x))) for x in self._parts)
        return ops.stack([x.argmax("C") for x in scores], "C")

    def mode(self) -> Tensor:
        """The likeliest action."""
        return ops.stack([x.argmax("C") for x in self._parts], "C")

    def log_probability(self, action: Tensor) -> Tensor:
        """The logarithm of an action's probability."""
        terms = [
            chosen(ops.log_softmax(x), ops.slice(action, "C", part, part + 1))
            for part, x in enumerate(self._parts)
        ]
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        """The entropy, to which forbidden actions add nothing."""
        terms = [-(ops.exp(x) * x).sum("C") for x in map(ops.log_softmax, self._parts)]
        return sum(terms[1:], terms[0])


class Gaussian:
    """Independent normal draws.

    Args:
        parameters: Along C the means, and then as many logarithms of deviations.
    """

    def __init__(self, parameters: Tensor) -> None:
        size = parameters.size("C") // 2
        self._mean = ops.slice(parameters, "C", 0, size)
        self._log_std = ops.slice(parameters, "C", size)

    def sample(self, noise: Noise = FRESH) -> Tensor:
        """An action, drawn by this noise."""
        return self._mean + ops.exp(self._log_std) * noise.normal(self._mean)

    def mode(self) -> Tensor:
        """The likeliest action."""
        return self._mean

    def log_probability(self, action: Tensor) -> Tensor:
        """The logarithm of an action's density."""
        return self._log_density((action - self._mean) * ops.exp(-self._log_std)).sum("C")

    def entropy(self) -> Tensor:
        """The differential entropy."""
        return (self._log_std + 0.5 + HALF_LOG_TAU).sum("C")

    def squashed(self) -> tuple[Tensor, Tensor]:
        """The tanh of a fresh draw, and its log density. Gradients flow through both."""
        noise = ops.normal(self._mean)
        draw = self._mean + ops.exp(self._log_std) * noise
        log_slope = 2 * (math.log(2) - draw - ops.softplus(-2 * draw))  # finite where tanh is 1
        return ops.tanh(draw), (self._log_density(noise) - log_slope).sum("C")

    def _log_density(self, noise: Tensor) -> Tensor:
        return -0.5 * noise**2 - self._log_std - HALF_LOG_TAU


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """The value along C that a discrete action of one part picks.

    Args:
        values, action: Such as Q values, and an action as a `Transition` has it.
    """
    is_chosen = action.squeeze("C") == ops.arange("C", values.size("C"))
    return ops.where(is_chosen, values, 0).sum("C")
