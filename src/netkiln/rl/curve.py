"""The episodes and the signals of a run, and how they are shown."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from netkiln.errors import FormatError, UsageError
from netkiln.ir.graph import Array
from netkiln.support.arguments import look_up, whole_number
from netkiln.training.history import new_figure

RECENT_EPISODES = 20
POINTS = 200
COLUMNS = 3
SPEED = "steps_per_second"
_DTYPES = {"steps": np.int64, "lengths": np.int64, "returns": np.float64, "values": np.float64}


@dataclass(eq=False, repr=False)
class Signal:
    """One quantity over the course of training, such as a loss.

    Args:
        steps, values: For each measurement: the agent's steps by then, and the value.
    """

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Signal({len(self.values)} values)"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Signal):
            return NotImplemented
        return self.steps == other.steps and np.array_equal(self.values, other.values, True)


@dataclass(eq=False, repr=False)
class LearningCurve:
    """The episodes of training, and its signals: losses, entropy and so on.

    Two curves are equal if all but their "steps_per_second" is.

    Args:
        steps, returns, lengths: For each episode: the agent's steps at its end, its return and
            its length.
        signals: Each `Signal` by its name.

    >>> curve = nk.rl.LearningCurve()
    >>> curve.record(1000, {"entropy": 0.5})
    >>> curve.signals["entropy"].steps, curve.signals["entropy"].values
    ([1000], [0.5])
    """

    steps: list[int] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    signals: dict[str, Signal] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"LearningCurve({len(self.returns)} episodes)"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LearningCurve):
            return NotImplemented
        mine, theirs = (
            (x.steps, x.returns, x.lengths, x.signals | {SPEED: None}) for x in (self, other)
        )
        return mine == theirs

    def record(self, steps: int, values: Mapping[str, float]) -> None:
        """Add a measurement to each of some signals, which may be your own.

        Args:
            steps, values: The agent's steps so far, and one number under each signal's name.
        """
        steps = whole_number("steps", steps, 0)
        if not isinstance(values, Mapping):
            raise UsageError(
                f'record takes numbers by name, as in {{"loss": 0.5}}, not {values!r}.'
            )
        for name, value in {name: _number(name, x) for name, x in values.items()}.items():
            signal = self.signals.setdefault(name, Signal())
            signal.steps.append(steps)
            signal.values.append(value)

    def plot(self, window: int = 20, *, signals: Iterable[str] | None = None) -> Any:
        """A matplotlib figure of the returns by step, and under them a panel for each signal.

        Args:
            window: Over how many episodes the line through the returns takes the mean.
            signals: The names of those to show. None is all, and [] is none.
        """
        means, chosen = _running_means(self, window), _chosen(signals, self.signals)
        figure, top, panels = _panels(bool(self.steps) or not chosen, chosen)
        if top:
            top.plot(self.steps, self.returns, ".", alpha=0.3, label="episode")
            top.plot(self.steps, means, label=f"mean of {window}")
            top.legend(loc="best")
        for name, panel in panels.items():
            signal = self.signals[name]
            panel.plot(signal.steps, signal.values, marker=_marker(signal.steps))
        return figure


class LearningCurves(list[LearningCurve]):
    """The curves of a population's agents."""

    def plot(self, window: int = 20, *, signals: Iterable[str] | None = None) -> Any:
        """A matplotlib figure of the median and the quartiles of their returns and signals.

        Args:
            window, signals: As for `LearningCurve.plot`.
        """
        returns = [Signal(x.steps, _running_means(x, window)) for x in self if x.steps]
        chosen = _chosen(signals, {name: x for curve in self for name, x in curve.signals.items()})
        if not returns and not chosen:
            raise UsageError("There is nothing to plot: no agent has finished an episode yet.")
        figure, top, panels = _panels(bool(returns), chosen)
        if top:
            _draw_band(top, returns)
            top.legend(loc="best")
        for name, panel in panels.items():
            _draw_band(panel, [x.signals[name] for x in self if name in x.signals])
        return figure


def arrays_of_curve(curve: LearningCurve) -> dict[str, Array]:
    """The curve for a file, under keys without a slash."""
    lists = {"steps": curve.steps, "returns": curve.returns, "lengths": curve.lengths}
    for name, signal in curve.signals.items():
        key = f"signal.{quote(name, safe='')}"
        lists |= {f"{key}.steps": signal.steps, f"{key}.values": signal.values}
    return {key: np.array(x, _dtype(key)) for key, x in lists.items()}


def curve_from(arrays: Mapping[str, Any]) -> LearningCurve:
    """The inverse of `arrays_of_curve`."""
    keys = dict.fromkeys(x.rpartition(".")[0] for x in arrays if x.startswith("signal."))
    signals = {
        unquote(key.removeprefix("signal.")): Signal(*_lists(arrays, f"{key}.steps {key}.values"))
        for key in keys
    }
    steps, returns, lengths = _lists(arrays, "steps returns lengths")
    return LearningCurve(steps, returns, lengths, signals)


def _dtype(key: str) -> Any:
    return _DTYPES[key.rpartition(".")[2]]


def _lists(arrays: Mapping[str, Any], keys: str) -> list[Any]:
    """The arrays under some keys, as lists of one length."""
    lists = []
    for key in keys.split():
        x: Any = arrays.get(key)
        is_vector = isinstance(x, np.ndarray) and x.ndim == 1
        if not is_vector or (x.size and not np.can_cast(x.dtype, _dtype(key))):
            raise FormatError(f"The curve's {key!r} must be a list of {_dtype(key).__name__}.")
        lists.append(x.astype(_dtype(key)).tolist())
    if len(set(map(len, lists))) > 1:
        raise FormatError(f"The curve's {keys.split()} must be of one length.")
    return lists


def _number(name: object, value: Any) -> float:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise UsageError(f"The name of a signal is a line of text, not {name!r}.")
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise UsageError(f"The signal {name!r} takes one number at a time, but got {value!r}.")
    return float(array.item())


def _running_means(curve: LearningCurve, window: int) -> Any:
    sums, ends = np.cumsum([0.0, *curve.returns]), np.arange(1, len(curve.returns) + 1)
    starts = np.maximum(ends - whole_number("window", window), 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def _chosen(names: Iterable[str] | None, signals: Mapping[str, Signal]) -> list[str]:
    names = list(signals if names is None else [names] if isinstance(names, str) else names)
    for name in names:
        look_up("signal", name, signals)
    return list(dict.fromkeys(names))


def _panels(has_returns: bool, names: Sequence[str]) -> tuple[Any, Any, dict[str, Any]]:
    """A figure, its wide panel for the returns if it has one, and a small one for each name."""
    columns = min(len(names), COLUMNS) or 1
    heights = [3.0] * has_returns + [1.7] * math.ceil(len(names) / columns)
    figure = new_figure(3 * max(columns, 2), sum(heights))
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    top = figure.add_subplot(grid[0, :], xlabel="step", ylabel="return") if has_returns else None
    panels: dict[str, Any] = {}
    for place, name in enumerate(names, columns * has_returns):
        panel = panels[name] = figure.add_subplot(
            grid[place], sharex=next(iter(panels.values()), None)
        )
        panel.set_title(name, parse_math=False, fontsize="medium")
        panel.set_xlabel("step" if name in names[-columns:] else "")
        panel.ticklabel_format(axis="y", useOffset=False)
        panel.tick_params(labelsize="small")
        panel.locator_params(nbins=4)
    for panel in figure.axes:
        panel.xaxis.set_major_formatter(_step_label)
    return figure, top, panels


def _step_label(steps: float, position: object) -> str:
    size, unit = (1e6, "M") if steps >= 1e6 else (1e3, "k") if steps >= 1e3 else (1, "")
    return f"{steps / size:g}{unit}"


def _marker(steps: Sequence[float] | Array) -> str:
    return "." if steps[0] == steps[-1] else ""  # a line of no length would not show


def _draw_band(panel: Any, signals: Sequence[Signal]) -> None:
    first, last = (max(x.steps[end] for x in signals) for end in (0, -1))
    grid = np.linspace(first, last, POINTS)
    values = [np.interp(grid, x.steps, x.values) for x in signals]
    with np.errstate(invalid="ignore"):  # an infinite value leaves a gap
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
    panel.plot(grid, median, marker=_marker(grid), label=f"median of {len(signals)} agents")
    panel.fill_between(grid, low, high, alpha=0.3, label="middle half")
    if first == last:
        panel.vlines(last, low[0], high[0], alpha=0.3, linewidth=4)


@contextlib.contextmanager
def progress_bar(wanted: bool, total: int, curve: LearningCurve) -> Iterator[Callable[[int], None]]:
    """Gives a function that shows the steps done, and the mean of the latest returns."""
    if not wanted:
        yield lambda done: None
        return
    from netkiln.support.progress import new_bar

    def show(done: int) -> None:
        recent = curve.returns[-RECENT_EPISODES:] or [math.nan]
        bar.update(task, completed=done, description=f"return {sum(recent) / len(recent):.4g}")

    with new_bar(transient=False) as bar:
        task = bar.add_task("return", total=total)
        yield show
