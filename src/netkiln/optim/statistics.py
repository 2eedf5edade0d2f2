"""The running means and norms that several plugins take."""

from __future__ import annotations

import math

from netkiln import ops
from netkiln.optim.guard import LARGEST_GRADIENT, sum_of_squares
from netkiln.optim.update import Update
from netkiln.tensor.core import Tensor
from netkiln.tensor.named import common_dtype
from netkiln.tensor.trace import active


def running_mean(update: Update, name: str, value: Tensor, decay: float) -> Tensor:
    slot = update.slot(name)
    return slot.set(decay * slot.value + (1 - decay) * value)


def bias_correction(update: Update, decay: float, ahead: int = 0) -> Tensor:
    """1 - decay^step: how much of a running mean comes from values, not from its zero start."""
    exponent = math.log(decay) if decay else -1e3  # as good as -inf
    return -ops.expm1((update.step + ahead).astype(update.weight.dtype) * exponent)


def nesterov_mean(update: Update, delta: Tensor, decay: float) -> Tensor:
    """The unbiased running mean of the delta, one step ahead."""
    mean = running_mean(update, "mean", delta, decay)
    past, present = (
        decay / bias_correction(update, decay, 1),
        (1 - decay) / bias_correction(update, decay),
    )
    return mean * past + delta * present


def norm(*tensors: Tensor) -> Tensor:
    """The Euclidean norm of all elements together."""
    is_large = active("A norm").is_fallback  # then the squares may be beyond float32
    first, *others = (
        sum_of_squares((x.astype("float64") if is_large else x).node) for x in tensors
    )
    return ops.sqrt(sum(others, first)).astype(common_dtype(*tensors))


def over_root(largest: float, eps: float) -> float:
    """The `largest_delta` of a plugin that divides by eps and the root of a sum of squares."""
    return largest / eps if eps and largest <= 1e3 * LARGEST_GRADIENT else math.inf
