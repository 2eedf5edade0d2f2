"""The built-in callbacks."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.checkpoint.variables import arrays_of, prefixed, under
from netkiln.errors import DataError, UsageError
from netkiln.ops.operands import blaming
from netkiln.support.arguments import look_up, real_number, true_or_false, whole_number
from netkiln.support.disk import PathLike, checked_path, explained
from netkiln.training.hooks import Callback, Saver, Writer
from netkiln.training.logs import EventWriter, update_events, update_writer
from netkiln.training.saving import check_savable, check_suffix
from netkiln.training.trainer import Trainer, state_of

CHECKPOINT_SECONDS = 60
_COUNT = re.compile(r"\{(epoch|step)(?::(\d*d?))?\}")


@dataclass(frozen=True)
class EarlyStopping(Callback):
    """Stop after `patience` epochs in a row in which `monitor` gains no more than `min_delta`.

    Args:
        monitor, patience, min_delta: The name of a score, a number of epochs, and the least gain.
        mode: "min" or "max". None will do for the built-in scores.
        restore_best: However `fit` comes to its end, the model gets its best epoch's weights back.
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
        notes = state_of(trainer).notes
        if notes.get(self._key, {}).get("epochs", trainer.epochs) != trainer.epochs:
            del notes[self._key]  # the run that it watched has gone on without it
        self._stop_if_due(trainer)  # a checkpoint may have been written as the run stopped

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        notes = state_of(trainer).notes
        note = notes.get(self._key, {"best": np.array(math.inf), "waited": np.array(0)})
        cost = _cost(self, trainer, scores)
        if cost < note.get("lowest", note["best"]):
            weights = arrays_of(trainer.model.variables) if self.restore_best else {}
            note = note | {"lowest": np.array(cost)} | prefixed("weights/", weights)
        if cost < note["best"] - self.min_delta:  # small gains do not move the mark to beat
            note = note | {"best": np.array(cost), "waited": np.array(0)}
        else:
            note = note | {"waited": np.array(note["waited"] + 1)}
        notes[self._key] = note | {"epochs": np.array(trainer.epochs)}
        self._stop_if_due(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        trainer.model.weights.update(under("weights/", state_of(trainer).notes.pop(self._key, {})))

    def _stop_if_due(self, trainer: Trainer) -> None:
        if state_of(trainer).notes.get(self._key, {}).get("waited", 0) >= self.patience:
            trainer.stop()


@dataclass(frozen=True)
class Checkpoint(Saver):
    """Save the trainer after every `epochs` epochs, or else after every `steps` steps.

    It saves an agent too: after every `steps` steps or `seconds`, and at the end of `learn`.

    Args:
        path: "{epoch}", "{step}" or "{epoch:03d}" in it number the files, which else replace it.
        epochs, steps: The intervals. With neither, every epoch is saved.
        monitor, mode: Save only an epoch that is the best so far, as `EarlyStopping` judges it.
        seconds: For an agent: the age at which the file is replaced. Without `steps` it is 60.
        replay: For an agent: whether its replay is saved too.
    """

    path: PathLike
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None
    monitor: str | None = None
    mode: str | None = None
    seconds: float | None = None
    replay: bool = False

    def __post_init__(self) -> None:
        check_suffix(self.path)
        true_or_false("replay of Checkpoint", self.replay)
        if self.seconds is not None:
            real_number("seconds of Checkpoint", self.seconds, 0)
            if is_numbered(self.path):
                raise UsageError("Checkpoint numbers its files by steps=, not by seconds=.")
        for name, count in (("epochs", self.epochs), ("steps", self.steps)):
            whole_number(f"{name} of Checkpoint", 1 if count is None else count)
        if self.steps and self.monitor:
            raise UsageError("Scores come once an epoch, so Checkpoint takes monitor or steps.")

    def __call__(self, agent: Any) -> None:
        names = {name for name, _ in _COUNT.findall(os.fsdecode(self.path))}
        if self.epochs or self.monitor or "epoch" in names:
            raise UsageError(
                "An agent has no epochs or scores for Checkpoint to go by. Use steps= and {step}, "
                "and for the best agent nk.rl.Evaluate(best=path)."
            )
        path = self._path(step=agent.steps)
        if agent.is_due(self.steps or sys.maxsize) or self._is_stale(path):
            agent.save(path, replay=self.replay)

    def on_fit_begin(self, trainer: Trainer) -> None:
        if self.replay or self.seconds is not None:
            raise UsageError(
                "replay and seconds of Checkpoint are for agents. Use epochs or steps."
            )
        check_savable(state_of(trainer))
        if (path := self._prepared_path(trainer)).is_dir():
            raise UsageError(f"Checkpoint takes the path of a file, but {str(path)!r} is a folder.")
        if self.monitor:
            _direction(self, trainer)

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        if self.steps and state_of(trainer).has_passed(self.steps):
            trainer.save(self._prepared_path(trainer))

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        if (self.steps and not self.epochs) or trainer.epochs % (self.epochs or 1):
            return
        if not self.monitor:
            trainer.save(self._prepared_path(trainer))
            return
        key, state = _best_key(self), state_of(trainer)
        notes, cost = state.notes, _cost(self, trainer, scores)
        if cost < notes.get(key, {}).get("best", math.inf):
            state.notes = notes | {key: {"best": np.array(cost)}}
            try:
                trainer.save(self._prepared_path(trainer))
            except BaseException:
                state.notes = notes  # a best that is in no file must not bar the next one
                raise

    def _prepared_path(self, trainer: Trainer) -> Path:
        return self._path(epoch=trainer.epochs, step=trainer.steps)

    def _is_stale(self, path: Path) -> bool:
        if self.steps and self.seconds is None:
            return False
        seconds = CHECKPOINT_SECONDS if self.seconds is None else self.seconds
        return not path.is_file() or abs(time.time() - path.stat().st_mtime) >= seconds

    def _path(self, **counts: int) -> Path:
        text = os.fsdecode(self.path)
        path = checked_path(_COUNT.sub(lambda x: format(counts[x[1]], x[2] or ""), text))
        with explained(f"Cannot make the folder of {str(path)!r}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        return path


@dataclass(frozen=True)
class TensorBoard(Writer):
    """Log each epoch's scores, and the loss of every `steps`-th step as "step_loss".

    Of an agent it logs the curve: the episodes and all signals.

    Args:
        writer: A folder for the event files. Or an object with `add_scalar` and `flush`, as the
            `SummaryWriter` of PyTorch or tensorboardX is.
        steps: For a trainer: the interval of "step_loss". None leaves it out.
    """

    writer: Any
    _: KW_ONLY
    steps: int | None = None

    def __post_init__(self) -> None:
        whole_number("steps of TensorBoard", 1 if self.steps is None else self.steps)
        if not (_folder(self) or all(hasattr(self.writer, x) for x in ("add_scalar", "flush"))):
            raise UsageError(
                "TensorBoard takes a folder, or a writer such as tensorboardX.SummaryWriter, but "
                f"got {self.writer!r}."
            )

    def __call__(self, agent: Any) -> None:
        if folder := _folder(self):
            update_events(agent, folder)
        else:
            update_writer(agent, self.writer)

    @functools.cached_property
    def _log(self) -> Any:
        return EventWriter(folder) if (folder := _folder(self)) else self.writer

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        if self.steps and state_of(trainer).has_passed(self.steps):
            self._log.add_scalar("step_loss", loss, trainer.steps)
            if _folder(self):  # a writer flushes by itself, now and then
                self._log.flush()

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self._log.add_scalar(name, value, trainer.epochs)
        self._log.flush()


def for_member(callback: Any, number: int) -> Any:
    """The callback for one member of a population, which writes into the folder that it names."""
    if isinstance(callback, TensorBoard) and (folder := _folder(callback)):
        return replace(callback, writer=folder / str(number))
    if not isinstance(callback, Checkpoint):
        return callback
    if is_numbered(callback.path):
        raise UsageError(
            "The Checkpoint of a population is one folder, as its members do not keep in step. "
            "For numbered files, give each member a Checkpoint of its own through each=."
        )
    return replace(callback, path=checked_path(callback.path) / f"{number}.nk")


def destination(callback: Writer) -> object:
    """The path or the object that it writes to."""
    if isinstance(callback, Checkpoint):
        return checked_path(callback.path).resolve()
    if isinstance(callback, TensorBoard):
        return folder.resolve() if (folder := _folder(callback)) else callback.writer
    return callback


def is_numbered(path: PathLike) -> bool:
    """Whether a checkpoint's path has a place for the epoch or the step."""
    return bool(_COUNT.search(os.fsdecode(path)))


def has_saved_best(checkpoint: Checkpoint, trainer: Trainer) -> bool:
    """Whether the checkpoint's file is this trainer's best epoch, and so must be kept."""
    return _best_key(checkpoint) in state_of(trainer).notes and Path(checkpoint.path).exists()


def _folder(log: TensorBoard) -> Path | None:
    return checked_path(log.writer) if isinstance(log.writer, str | os.PathLike) else None


def _best_key(checkpoint: Checkpoint) -> str:
    return f"checkpoint:{checkpoint.monitor}:{Path(checkpoint.path).name}"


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
        mode = callback.mode or state_of(trainer).objective.mode(name)
        if mode is None:
            raise UsageError(f'Say whether {name!r} should fall or rise: mode="min" or "max".')
        return look_up("mode", mode, {"min": 1, "max": -1})
