"""The scores of a run, and the progress bar that shows them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from netkiln.data.blocks import Block
from netkiln.data.feed import Batch
from netkiln.errors import UsageError
from netkiln.support.arguments import look_up

VALIDATION = "val_"
REFRESH_SECONDS = 0.05


class History(dict[str, list[float]]):
    """What `fit` gives: one value an epoch under "loss", each metric's name, and "val_" + those."""

    def __missing__(self, name: str) -> list[float]:
        return look_up("score", name, self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A cell that ends in `fit` has shown each epoch already."""
        epochs = max(map(len, self.values()), default=0)
        printer.text(f"History({epochs} epochs of {', '.join(self)})" if epochs else "History()")

    def plot(self, *names: str) -> Any:
        """A matplotlib figure with a panel for each score, or for those in `names`, by epoch."""
        if not self:
            raise UsageError("There is nothing to plot: this history is of no fit yet.")
        twins = {VALIDATION + name for name in self}
        panels = {name: self[name] for name in names or (x for x in self if x not in twins)}
        figure = new_figure(4 * len(panels), 3)
        for panel, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels):
            for key, label in ((name, "training"), (VALIDATION + name, "validation")):
                if key in self:
                    label = "validation" if key in twins else label
                    panel.plot(range(1, len(self[key]) + 1), self[key], ".-", label=label)
            panel.set_title(name, parse_math=False)
            panel.set_xlabel("epoch")
            panel.locator_params(axis="x", integer=True)
            panel.legend()
        return figure


def new_figure(width: float, height: float) -> Any:
    """An empty matplotlib figure of so many inches."""
    try:
        from matplotlib import pyplot

        from netkiln.support.figures import Plot
    except ImportError:
        raise UsageError("plot needs matplotlib: pip install matplotlib") from None

    return pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=Plot)


class ProgressBar(ExitStack):
    """A bar for the running epoch, and a line for each finished one, in a terminal or notebook."""

    def __init__(self, is_wanted: bool, epochs: int, batches: int | None) -> None:
        super().__init__()
        self._epochs, self._batches, self._bar = epochs, batches, None
        if is_wanted:
            from netkiln.support.progress import new_bar

            bar = new_bar(transient=True)
            if bar.console.is_terminal or bar.console.is_jupyter:
                self._bar = self.enter_context(bar)

    def track(self, epoch: int, batches: Iterable[Batch], done: int) -> Iterable[Batch]:
        if self._bar is None:
            return batches
        task = self._bar.add_task(self._title(epoch), total=self._batches, completed=done)
        return _counted(batches, done, functools.partial(self._bar.update, task))

    def show(self, text: str, done: int, total: int) -> None:
        """One bar for a whole run, in place of those of its epochs."""
        if self._bar is not None:
            task = self._bar.task_ids[0] if self._bar.task_ids else self._bar.add_task(text)
            self._bar.update(task, description=text, completed=done, total=total)

    def report(self, epoch: int, scores: Mapping[str, float]) -> None:
        if self._bar is not None:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            values = (f"{name} {value:.4g}" for name, value in scores.items())
            self._bar.write("  ".join([self._title(epoch), *values]))

    def _title(self, epoch: int) -> str:
        return f"epoch {epoch + 1}/{self._epochs}"


def _counted(batches: Iterable[Batch], done: int, show: Callable[..., None]) -> Iterator[Batch]:
    due = 0.0
    for batch in batches:
        yield batch
        done += batch.length if isinstance(batch, Block) else 1
        if (now := time.perf_counter()) > due:  # an update takes as long as a small step
            show(completed=done)
            due = now + REFRESH_SECONDS
