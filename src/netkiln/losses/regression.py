"""Losses on the difference between an output and a target of its shape."""

from __future__ import annotations

from netkiln import ops
from netkiln.losses.meaning import ESTIMATES, declare
from netkiln.losses.targets import elementwise_target
from netkiln.ops.labels import labelled
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor


def mse(output: Tensor, target: Tensor, *, reduce: bool = True) -> Tensor:
    """(output - target)^2 for each element."""
    with labelled("mse"):
        losses = _errors(output, target) ** 2
        return losses.mean() if reduce else losses


def mae(output: Tensor, target: Tensor, *, reduce: bool = True) -> Tensor:
    """|output - target| for each element."""
    with labelled("mae"):
        losses = abs(_errors(output, target))
        return losses.mean() if reduce else losses


def huber(output: Tensor, target: Tensor, *, delta: float = 1, reduce: bool = True) -> Tensor:
    """e^2 / 2 for an error e of up to `delta`, and delta * (|e| - delta / 2) beyond."""
    with labelled("huber"):
        sizes = abs(_errors(output, target))
        held = ops.clip(sizes, high=real_number("delta", delta, 0))
        losses = held * (sizes - held / 2)
        return losses.mean() if reduce else losses


def _errors(output: Tensor, target: Tensor) -> Tensor:
    target = elementwise_target(output, target)
    declare(output, ESTIMATES)
    return output - target
