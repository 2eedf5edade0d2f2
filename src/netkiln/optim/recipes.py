"""Ready-made chains."""

from __future__ import annotations

from collections.abc import Callable

from netkiln.optim.chain import Optimizer
from netkiln.optim.rules import Adam, LearningRate


def sgd(rate: float = 0.01) -> Optimizer:
    """Plain gradient descent."""
    return Optimizer(LearningRate(rate))


def adam(
    rate: float = 1e-3, *, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8
) -> Optimizer:
    """Adam (Kingma and Ba, 2015), with PyTorch's formula and defaults."""
    return Optimizer(Adam(beta1, beta2, eps), LearningRate(rate))


NAMED: dict[str, Callable[[], Optimizer]] = {"sgd": sgd, "adam": adam}
