"""`LayerStatistics`, a callback that shows whether each layer is alive and learning."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.errors import UsageError
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.module.layer import Run
from netkiln.module.watching import Watcher
from netkiln.ops.gradient import gradients_or_none
from netkiln.support.arguments import Choices, whole_number
from netkiln.support.disk import checked_path
from netkiln.tensor.core import Tensor
from netkiln.training.callbacks import TensorBoard
from netkiln.training.history import new_figure
from netkiln.training.hooks import Writer
from netkiln.training.logs import EventWriter
from netkiln.training.programs import Programs, Tensors
from netkiln.training.trainer import Trainer, programs_of, state_of

_PANELS = {
    "activation_mean": "linear",
    "activation_std": "log",
    "activation_zeros": "linear",
    "gradient_std": "log",
    "weight_gradient_std": "log",
    "update_ratio": "log",
}


class LayerStatistics(Writer):
    """Log the spread of each layer's output and gradient, and how fast each weight moves.

    It measures on the latest batch, after the first step and every `steps`-th, and changes nothing.
    `history` has the values by name and step, as in `history["activation_std/dense"][1]`.

    Args:
        writer: As for `TensorBoard`. With None the values are only in `history`.
        steps: The interval.

    >>> log = nk.callbacks.LayerStatistics(steps=2)
    >>> trainer = nk.Trainer(nk.Sequential(nk.Input(C=4), nk.Dense(1)), "mse")
    >>> _ = trainer.fit(np.ones((160, 4)), np.ones(160), callbacks=[log])
    >>> list(log.history["update_ratio/dense.kernel"])
    [1, 2, 4]
    """

    steps: int

    def __init__(self, writer: Any = None, *, steps: int = 50) -> None:
        self.steps = whole_number("steps of LayerStatistics", steps)
        self.history: dict[str, dict[int, float]] = Choices("statistic", {})
        self._log = writer if writer is None else TensorBoard(writer).writer
        if isinstance(writer, str | os.PathLike):
            self._log = EventWriter(checked_path(writer))
        self._step, self._before = 0, dict[str, Array]()
        """The latest measuring, and the weights at that time until they have moved."""

    def on_fit_begin(self, trainer: Trainer) -> None:
        self._before = {}

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        state, programs = state_of(trainer), programs_of(trainer)
        if self._before:
            self._look_for_update(programs)
        is_due = state.has_passed(self.steps) or trainer.steps == state.stride
        if is_due and (batch := programs.latest_batch):
            weights = programs.binding.weights.items()
            self._step, self._before = (
                trainer.steps,
                {name: x.numpy() for name, x in weights if not x.frozen},
            )
            step = programs.compiled(_measure, programs.weighted_targets).step_for(batch)
            self._record(step.run(batch))

    def plot(self) -> Any:
        """A matplotlib figure with a panel for each statistic, and a line for each layer."""
        if not self.history:
            raise UsageError("There is nothing to plot: pass it to fit, among the callbacks.")
        figure = new_figure(15, 7)
        for panel, (kind, scale) in zip(figure.subplots(2, 3).flat, _PANELS.items()):
            own = {k: x for k, x in self.history.items() if k.startswith(f"{kind}/")}
            lines = [panel.plot(list(x), list(x.values()), ".-")[0] for x in own.values()]
            if any(value > 0 for x in own.values() for value in x.values()):
                panel.set_yscale(scale)
            names = [name.partition("/")[2].replace("$", r"\$") for name in own]
            panel.set(title=kind, xlabel="step")
            panel.legend(lines, names, fontsize="x-small", ncols=1 + len(names) // 12)
        return figure

    def _look_for_update(self, programs: Programs) -> None:
        """Under `Accumulate`, or after a skipped step, it may take several steps to come."""
        ratios = {}
        for name, old in self._before.items():
            new = programs.binding.weights[name].numpy()
            size = max(np.abs(old).mean(), np.abs(new).mean())  # a bias begins at zero
            ratios[f"update_ratio/{name}"] = np.abs(new - old).mean() / (size or 1)
        if any(ratios.values()):
            self._record(ratios)
            self._before = {}

    def _record(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.history.setdefault(name, {})[self._step] = float(value)
            if self._log is not None:
                self._log.add_scalar(name, float(value), self._step)
        if self._log is not None:
            self._log.flush()


def _measure(programs: Programs, batch: Tensors, weighted: Sequence[int]) -> dict[str, Tensor]:
    watcher = Watcher(["*"])
    run = Run(training=True, hooks=[watcher])
    with ops.only_if(ops.constant(False)):  # no writes, checks or prints
        losses, _ = programs.measure(programs.compare(batch, run=run), weighted)
        loss = programs.objective.total(x.pull for x in losses)
        outputs = {k: x for k, x in watcher.outputs(run.taps).items() if x.dtype in FLOATS}
        weights = {k: x for k, x in programs.binding.weights.items() if not x.frozen}
        sources = {f"gradient_std/{name}": x for name, x in outputs.items()}
        sources |= {f"weight_gradient_std/{name}": x for name, x in weights.items()}
        gradients = gradients_or_none(loss, list(sources.values()))
    found = {}
    for name, x in outputs.items():
        found[f"activation_mean/{name}"], found[f"activation_std/{name}"] = x.mean(), x.std()
        found[f"activation_zeros/{name}"] = (x == 0).mean()
    return found | {name: x.std() for name, x in zip(sources, gradients) if x is not None}
