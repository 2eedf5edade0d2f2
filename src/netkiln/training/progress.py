"""The progress bar of `fit`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")


class Display:
    """A bar for the running epoch, and a line for each finished one. Without a bar, nothing."""

    def __init__(self, bar: Progress | None, epochs: int, batches: int | None) -> None:
        self._bar, self._epochs, self._batches = bar, epochs, batches

    def track(self, epoch: int, batches: Iterable[T], done: int) -> Iterable[T]:
        if self._bar is None:
            return batches
        return self._bar.track(batches, self._batches, done, description=self._title(epoch))

    def report(self, epoch: int, scores: Mapping[str, float]) -> None:
        if self._bar is not None:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            values = (f"{name} {value:.4g}" for name, value in scores.items())
            self._bar.console.out(self._title(epoch), *values, sep="  ", highlight=False)

    def _title(self, epoch: int) -> str:
        return f"epoch {epoch + 1}/{self._epochs}"


@contextmanager
def display(wanted: bool, epochs: int, batches: int | None) -> Iterator[Display]:
    """It draws on standard error, and only if that is a terminal or a notebook."""
    if wanted:
        from rich.console import Console  # rich is slow to import
        from rich.progress import Progress

        console = Console(stderr=True)
        if console.is_terminal or console.is_jupyter:
            with Progress(console=console, transient=True, redirect_stdout=False) as bar:
                yield Display(bar, epochs, batches)
            return
    yield Display(None, epochs, batches)
