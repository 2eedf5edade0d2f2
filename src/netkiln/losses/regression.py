"""Losses on the difference between an output and a target of its shape."""

from __future__ import annotations

from netkiln import ops
from netkiln.losses.meaning import ESTIMATES, declare
from netkiln.losses.targets import elementwise_target
from netkiln.ops.operands import labelled
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor


def mse(output: Tensor, target: Tensor, *, reduce: bool = True) -> Tensor:
    """(output - target)^2 for each element.

    Args:
        reduce: Whether to give the mean, and not the value at each position.
    """
    with labelled("mse"):
        losses = _errors(output, target) ** 2
        return losses.mean() if reduce else losses


def mae(output: Tensor, target: Tensor, *, reduce: bool = True) -> Tensor:
    """|output - target| for each element.

    Args:
        reduce: Whether to give the mean, and not the value at each position.
    """
    with labelled("mae"):
        losses = abs(_errors(output, target))
        return losses.mean() if reduce else losses


def huber(output: Tensor, target: Tensor, *, delta: float = 1, reduce: bool = True) -> Tensor:
    """e^2 / 2 for a small error e = output - target, and delta * (|e| - delta / 2) for a large one.

    Args:
        delta: The size of the error at which the two meet.
        reduce: Whether to give the mean, and not the value at each position.
    """
    with labelled("huber"):
        sizes = abs(_errors(output, target))
        held = ops.clip(sizes, high=real_number("delta", delta, 0))
        losses = held * (sizes - held / 2)
        return losses.mean() if reduce else losses


def _errors(output: Tensor, target: Tensor) -> Tensor:
    target = elementwise_target(output, target)
    declare(output, ESTIMATES)
    return output - target
