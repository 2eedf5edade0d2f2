"""The scores of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from netkiln.errors import UsageError
from netkiln.support.arguments import look_up

VALIDATION = "val_"


class History(dict[str, list[float]]):
    """What `fit` gives: one value an epoch under "loss", each metric's name, and "val_" + those."""

    def __missing__(self, name: str) -> list[float]:
        return look_up("score", name, self)

    def _record(self, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self[name].append(value)

    def plot(self, *names: str) -> Any:
        """A matplotlib figure with a panel for each score, or for those named, by epoch."""
        try:
            from matplotlib import pyplot
        except ImportError:
            raise UsageError('plot needs matplotlib: pip install "netkiln[plot]".') from None

        if not self:
            raise UsageError("There is nothing to plot: this history is of no fit yet.")
        twins = {VALIDATION + name for name in self}
        panels = {name: self[name] for name in names or (x for x in self if x not in twins)}
        figure, axes = pyplot.subplots(
            1, len(panels), figsize=(4 * len(panels), 3), squeeze=False, layout="constrained"
        )
        for panel, name in zip(axes[0], panels):
            for key, label in ((name, "training"), (VALIDATION + name, "validation")):
                if key in self:
                    label = "validation" if key in twins else label
                    panel.plot(range(1, len(self[key]) + 1), self[key], ".-", label=label)
            panel.set_title(name, parse_math=False)
            panel.set_xlabel("epoch")
            panel.locator_params(axis="x", integer=True)
            panel.legend()
        return figure
