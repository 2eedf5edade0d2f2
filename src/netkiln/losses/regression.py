"""Losses for targets that are amounts: errors, quantiles and likelihoods."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.losses.meaning import ESTIMATES, Meaning, check_logarithms, declare
from netkiln.losses.targets import elementwise_target, expect_tensors
from netkiln.ops.operands import labelled
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor, floating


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


def quantile(
    output: Tensor, target: Tensor, *, quantiles: float | Sequence[float] = 0.5, reduce: bool = True
) -> Tensor:
    """The pinball loss: q * e for an error e = target - output above 0, and else (q - 1) * e.

    Args:
        output: Along C, the first quantile of each column of the target, then the second, and on.
        quantiles: One level q between 0 and 1, or several, whose losses are averaged.
        reduce: Whether to give the mean, and not the value at each position.

    >>> band = lambda output, target: nk.losses.quantile(output, target, quantiles=[0.1, 0.9])
    >>> print(nk.compile(output="N C", target="N")(band)([[1.0, 5.0]], [3.0]).round(3))
    0.2
    """
    with labelled("quantile"):
        levels = _levels(quantiles)
        expect_tensors(output, target)
        median = levels.index(0.5) if 0.5 in levels else None
        declare(output, ESTIMATES._replace(blocks=len(levels), central=median))
        blocks, y = _blocks(output, target, len(levels), "a value for each quantile")
        first, *others = (
            ops.where(y > x, q * (y - x), (1 - q) * (x - y)) for q, x in zip(levels, blocks)
        )
        losses = sum(others, first) / len(levels)
        return losses.mean() if reduce else losses


def poisson(log_rates: Tensor, counts: Tensor, *, reduce: bool = True) -> Tensor:
    """The negative log-likelihood of `counts` under Poisson distributions of mean exp(`log_rates`).

    Args:
        reduce: Whether to give the mean, and not the value at each position.

    >>> loss = nk.compile(log_rates="N", counts="N")(nk.losses.poisson)
    >>> print(loss([0.0], [2]).round(3))
    1.693
    """
    with labelled("poisson"):
        y = elementwise_target(log_rates, counts)
        declare(log_rates, Meaning("log estimate"))
        check_logarithms(log_rates)
        ops.check(y >= 0, "A count must be from 0 up, but is {value}.", value=y)
        x, k = log_rates.astype("float64"), y.astype("float64")  # for large counts the terms cancel
        losses = (ops.exp(x) - k * x + ops.lgamma(k + 1)).astype(y.dtype)
        return losses.mean() if reduce else losses


def gaussian(output: Tensor, target: Tensor, *, reduce: bool = True) -> Tensor:
    """The negative log-likelihood of the target under normal distributions.

    Args:
        output: Along C, the mean of each column of the target, then the logarithm of each variance.
        reduce: Whether to give the mean, and not the value at each position.

    >>> loss = nk.compile(output="N C", target="N")(nk.losses.gaussian)
    >>> print(loss([[3.0, 0.0]], [3.0]).round(3))
    0.919
    """
    with labelled("gaussian"):
        expect_tensors(output, target)
        declare(output, ESTIMATES._replace(blocks=2))
        (mean, log_variance), y = _blocks(output, target, 2, "a mean and a log variance")
        scaled = (y - mean) * ops.exp(-log_variance / 2)
        losses = (scaled**2 + log_variance + math.log(2 * math.pi)) / 2
        return losses.mean() if reduce else losses


def _levels(quantiles: float | Sequence[float]) -> list[float]:
    levels = [real_number("A quantile", q) for q in np.ravel(np.array(quantiles, object))]
    if not levels or not all(0 < q < 1 for q in levels):
        raise UsageError(f"quantiles must lie between 0 and 1, as 0.9 does, but are {quantiles!r}.")
    return levels


def _blocks(output: Tensor, target: Tensor, count: int, what: str) -> tuple[list[Tensor], Tensor]:
    """The output's equal parts along C, and the target, which has the shape of each."""
    if count == 1:
        return [floating(output)], elementwise_target(output, target)
    width, columns = output.extents.get("C", 1), target.extents.get("C", 1)
    if not isinstance(columns, int) or width != count * columns:
        raise ShapeError(
            f"The output needs {what} for each column of the target {target}, so C="
            f"{count * columns}, but is {output}. Change the size of the last layer."
        )
    x = floating(output)
    blocks = [ops.slice(x, "C", k * columns, (k + 1) * columns) for k in range(count)]
    return blocks, elementwise_target(blocks[0], target)


def _errors(output: Tensor, target: Tensor) -> Tensor:
    target = elementwise_target(output, target)
    declare(output, ESTIMATES)
    return output - target
