"""Progress bars for terminals and notebooks. rich is slow to import, so import this late."""

from __future__ import annotations

import time
from typing import Any

from rich.console import Console
from rich.progress import Progress

NOTEBOOK_REFRESH_SECONDS = 0.1


class Bar(Progress):
    """A bar on standard error."""

    def write(self, line: str) -> None:
        """Show a line that stays."""
        self.console.out(line, highlight=False)


class NotebookBar(Bar):
    """A bar that replaces its own output. rich's would need ipywidgets, and is lost on saving."""

    def start(self) -> None:
        from IPython.display import display

        self._output, self._due = display({"text/plain": ""}, raw=True, display_id=True), 0.0

    def update(self, *arguments: Any, **fields: Any) -> None:
        super().update(*arguments, **fields)
        self.refresh()

    def refresh(self) -> None:
        if (now := time.perf_counter()) > self._due:
            self._output.update(self.make_tasks_table(self.tasks))
            self._due = now + NOTEBOOK_REFRESH_SECONDS

    def stop(self) -> None:
        if self.live.transient:
            self._output.update({"text/plain": ""}, raw=True)
        else:
            self._output.update(self.make_tasks_table(self.tasks))

    def write(self, line: str) -> None:
        print(line, flush=True)  # lines of a stream join in one block


def new_bar(transient: bool) -> Bar:
    """A bar to enter with `with`. A transient one goes away at the end."""
    console = Console(stderr=True)
    kind = NotebookBar if console.is_jupyter else Bar
    return kind(console=console, transient=transient, redirect_stdout=False)
