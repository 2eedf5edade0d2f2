"""The episodes of a run, and how they are shown."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netkiln.errors import UsageError
from netkiln.support.arguments import whole_number

RECENT_EPISODES = 20
POINTS = 200


@dataclass(repr=False)
class LearningCurve:
    """The episodes of training.

    Args:
        steps, returns, lengths: For each: the agent's steps at its end, its return and its length.
    """

    steps: list[int] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"LearningCurve({len(self.returns)} episodes)"

    def plot(self, window: int = 20) -> Any:
        """A matplotlib figure of the returns by step, with their mean over `window` episodes."""
        means, (figure, panel) = _running_means(self, window), _panel()
        panel.plot(self.steps, self.returns, ".", alpha=0.3, label="episode")
        panel.plot(self.steps, means, label=f"mean of {window}")
        panel.legend()
        return figure


class LearningCurves(list[LearningCurve]):
    """The curves of a population's agents."""

    def plot(self, window: int = 20) -> Any:
        """A matplotlib figure of the median and the quartiles of their means over `window`."""
        curves = [(x.steps, _running_means(x, window)) for x in self if x.steps]
        if not curves:
            raise UsageError("There is nothing to plot: no agent has finished an episode yet.")
        first, last = (max(steps[end] for steps, _ in curves) for end in (0, -1))
        grid, (figure, panel) = np.linspace(first, last, POINTS), _panel()
        returns = [np.interp(grid, *curve) for curve in curves]
        low, median, high = np.quantile(returns, [0.25, 0.5, 0.75], axis=0)
        panel.plot(grid, median, label=f"median of {len(curves)} agents")
        panel.fill_between(grid, low, high, alpha=0.3, label="middle half")
        panel.legend()
        return figure


def _running_means(curve: LearningCurve, window: int) -> Any:
    sums, ends = np.cumsum([0.0, *curve.returns]), np.arange(1, len(curve.returns) + 1)
    starts = np.maximum(ends - whole_number("window", window), 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def _panel() -> tuple[Any, Any]:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise UsageError('plot needs matplotlib: pip install "netkiln[plot]".') from None

    figure, panel = pyplot.subplots(figsize=(6, 3), layout="constrained")
    panel.set(xlabel="step", ylabel="return")
    return figure, panel


@contextlib.contextmanager
def progress_bar(wanted: bool, total: int, curve: LearningCurve) -> Iterator[Callable[[int], None]]:
    """Gives a function that shows the steps done, and the mean of the latest returns."""
    if not wanted:
        yield lambda done: None
        return
    from rich.console import Console  # rich is slow to import
    from rich.progress import Progress

    def show(done: int) -> None:
        recent = curve.returns[-RECENT_EPISODES:] or [math.nan]
        bar.update(task, completed=done, description=f"return {sum(recent) / len(recent):.4g}")

    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("return", total=total)
        yield show
