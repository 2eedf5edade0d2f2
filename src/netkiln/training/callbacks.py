"""Callbacks: what `fit` does between its steps and epochs."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from netkiln.checkpoint.variables import arrays_of, prefixed, under
from netkiln.errors import DataError, UsageError
from netkiln.ops.labels import blaming
from netkiln.support.arguments import look_up, real_number, whole_number
from netkiln.support.disk import PathLike, checked_path, explained
from netkiln.training.saving import check_savable, check_suffix

if TYPE_CHECKING:
    from netkiln.training.trainer import Trainer

_COUNT = re.compile(r"\{(epoch|step)(?::(\d*d?))?\}")


class Callback:
    """The base of callbacks. Override what you need; `trainer.stop()` ends the run."""

    _writes: ClassVar[bool] = False
    """Whether its work is a file or a log, which of several workers only the first writes."""

    def on_fit_begin(self, trainer: Trainer) -> None:
        """Before the first step. `trainer.history` already has the names of the scores."""

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        """After each update, with the loss before it."""

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        """After each epoch and its validation. `trainer.epochs` already counts it."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """After the last epoch or a stop, but not after an error or Ctrl-C."""

    def _wants_steps(self) -> bool:
        return type(self).on_step_end is not Callback.on_step_end


Callbacks: TypeAlias = Iterable[Callback | Callable[["Trainer", Mapping[str, float]], object]]


@dataclass(frozen=True)
class EarlyStopping(Callback):
    """Stop after `patience` epochs in a row in which `monitor` gains no more than `min_delta`.

    However `fit` then comes to its end, the model gets the weights of its best epoch back. `mode`
    is "min" or "max", and may be left out for the built-in scores.
    """

    monitor: str = "val_loss"
    _: KW_ONLY
    patience: int = 5
    min_delta: float = 0.0
    mode: str | None = None
    restore_best: bool = True

    def __post_init__(self) -> None:
        whole_number("patience", self.patience)
        real_number("min_delta", self.min_delta, 0)

    @property
    def _key(self) -> str:
        return f"early_stopping:{self.monitor}"

    def on_fit_begin(self, trainer: Trainer) -> None:
        _direction(self, trainer)
        if trainer._notes.get(self._key, {}).get("epochs", trainer.epochs) != trainer.epochs:
            del trainer._notes[self._key]  # the run that it watched has gone on without it
        self._stop_if_due(trainer)  # a checkpoint may have been written as the run stopped

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        note = trainer._notes.get(self._key, {"best": np.array(math.inf), "waited": np.array(0)})
        cost = _cost(self, trainer, scores)
        if cost < note.get("lowest", note["best"]):
            weights = arrays_of(trainer.model.variables) if self.restore_best else {}
            note = note | {"lowest": np.array(cost)} | prefixed("weights/", weights)
        if cost < note["best"] - self.min_delta:  # small gains do not move the mark to beat
            note = note | {"best": np.array(cost), "waited": np.array(0)}
        else:
            note = note | {"waited": np.array(note["waited"] + 1)}
        trainer._notes[self._key] = note | {"epochs": np.array(trainer.epochs)}
        self._stop_if_due(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        trainer.model.weights.update(under("weights/", trainer._notes.pop(self._key, {})))

    def _stop_if_due(self, trainer: Trainer) -> None:
        if trainer._notes.get(self._key, {}).get("waited", 0) >= self.patience:
            trainer.stop()


@dataclass(frozen=True)
class Checkpoint(Callback):
    """Save the trainer after every `epochs` epochs, or else after every `steps` steps.

    With `monitor`, only an epoch that is the best so far is saved. "{epoch}" and "{step}" in the
    path stand for those numbers, also as "{epoch:03d}"; without them each file replaces the last.
    """

    path: PathLike
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None
    monitor: str | None = None
    mode: str | None = None
    _writes = True

    def __post_init__(self) -> None:
        check_suffix(self.path)
        for name, count in (("epochs", self.epochs), ("steps", self.steps)):
            whole_number(f"{name} of Checkpoint", 1 if count is None else count)
        if self.steps and self.monitor:
            raise UsageError("Scores come once an epoch, so Checkpoint takes monitor or steps.")

    def on_fit_begin(self, trainer: Trainer) -> None:
        check_savable(trainer)
        if (path := self._prepared_path(trainer)).is_dir():
            raise UsageError(f"Checkpoint takes the path of a file, but {str(path)!r} is a folder.")
        if self.monitor:
            _direction(self, trainer)

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        if self.steps and trainer._has_passed(self.steps):
            trainer.save(self._prepared_path(trainer))

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        if (self.steps and not self.epochs) or trainer.epochs % (self.epochs or 1):
            return
        if not self.monitor:
            trainer.save(self._prepared_path(trainer))
            return
        key, notes = f"checkpoint:{self.monitor}:{Path(self.path).name}", trainer._notes
        cost = _cost(self, trainer, scores)
        if cost < notes.get(key, {}).get("best", math.inf):
            trainer._notes = notes | {key: {"best": np.array(cost)}}
            try:
                trainer.save(self._prepared_path(trainer))
            except BaseException:
                trainer._notes = notes  # a best that is in no file must not bar the next one
                raise

    def _wants_steps(self) -> bool:
        return self.steps is not None

    def _prepared_path(self, trainer: Trainer) -> Path:
        counts, text = {"epoch": trainer.epochs, "step": trainer.steps}, os.fsdecode(self.path)
        path = checked_path(_COUNT.sub(lambda x: format(counts[x[1]], x[2] or ""), text))
        with explained(f"Cannot make the folder of {str(path)!r}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        return path


@dataclass(frozen=True)
class TensorBoard(Callback):
    """Log each epoch's scores, and the loss of every `steps`-th step as "step_loss".

    `writer` has `add_scalar` and `flush`, as the `SummaryWriter` of PyTorch or tensorboardX does.
    """

    writer: Any
    _: KW_ONLY
    steps: int | None = None
    _writes = True

    def __post_init__(self) -> None:
        whole_number("steps of TensorBoard", 1 if self.steps is None else self.steps)
        if not all(hasattr(self.writer, method) for method in ("add_scalar", "flush")):
            raise UsageError(
                "TensorBoard takes a writer, such as tensorboardX.SummaryWriter(folder), but got "
                f"{self.writer!r}."
            )

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        if self.steps and trainer._has_passed(self.steps):
            self.writer.add_scalar("step_loss", loss, trainer.steps)

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self.writer.add_scalar(name, value, trainer.epochs)
        self.writer.flush()

    def _wants_steps(self) -> bool:
        return self.steps is not None


@dataclass(frozen=True)
class _Function(Callback):
    function: Callable[[Trainer, Mapping[str, float]], object]

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        self.function(trainer, scores)


def in_running_order(callbacks: Callbacks | None) -> list[Callback]:
    """Checkpoints come last, so that they hold what the others have done."""
    callbacks = () if callbacks is None else callbacks
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for x in given:
        if isinstance(x, type) or not (isinstance(x, Callback) or callable(x)):
            raise UsageError(
                "A callback is an object such as nk.callbacks.EarlyStopping(), or a function of "
                f"(trainer, scores), but got {x!r}."
            )
    found = [x if isinstance(x, Callback) else _Function(x) for x in given]
    return sorted(found, key=lambda x: isinstance(x, Checkpoint))


def _cost(
    callback: EarlyStopping | Checkpoint, trainer: Trainer, scores: Mapping[str, float]
) -> float:
    """The monitored score, with the sign that makes less better."""
    name = str(callback.monitor)
    if not math.isfinite(scores[name]):
        raise DataError(
            f"{type(callback).__name__} cannot rank epochs by {name!r}, which is {scores[name]} "
            f"after epoch {trainer.epochs}. Give it rows for which it exists, such as both classes "
            "for an AUC, or monitor another score."
        )
    return _direction(callback, trainer) * scores[name]


def _direction(callback: EarlyStopping | Checkpoint, trainer: Trainer) -> int:
    """The factor that makes the monitored score a cost."""
    with blaming(type(callback).__name__):
        name = str(callback.monitor)
        if name not in trainer.history and name.removeprefix("val_") in trainer.history:
            raise UsageError(f"Unknown score {name!r}. It needs validation= in fit.")
        look_up("score", name, trainer.history)
        mode = callback.mode or trainer._objective.mode(name)
        if mode is None:
            raise UsageError(f'Say whether {name!r} should fall or rise: mode="min" or "max".')
        return look_up("mode", mode, {"min": 1, "max": -1})
