"""The base of callbacks, which is all that `fit` knows of them. Each hook gets the `nk.Trainer`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from netkiln.errors import UsageError


class Callback:
    """The base of callbacks. Override what you need; `trainer.stop()` ends the run."""

    def on_fit_begin(self, trainer: Any) -> None:
        """Before the first step. `trainer.history` already has the names of the scores."""

    def on_step_end(self, trainer: Any, loss: float) -> None:
        """After each update of `trainer`, with the `loss` before it."""

    def on_epoch_end(self, trainer: Any, scores: Mapping[str, float]) -> None:
        """After each epoch, with its `scores`. `trainer.epochs` already counts it."""

    def on_fit_end(self, trainer: Any) -> None:
        """After the last epoch or `trainer.stop()`, but not after an error or Ctrl-C."""


class Observer(Callback):
    """A callback that never reads the model, which so need not be ready for it after each epoch."""


class Writer(Callback):
    """A callback whose work is a file or a log, which of several workers only the first writes."""

    steps: int | None
    """The interval of its work within an epoch, if it has any."""


class Saver(Writer):
    """A callback that saves the run. It comes last, to hold what the others have done."""


Callbacks: TypeAlias = Iterable[Callback | Callable[[Any, Mapping[str, float]], object]]


@dataclass(frozen=True)
class _Function(Callback):
    function: Callable[[Any, Mapping[str, float]], object]

    def on_epoch_end(self, trainer: Any, scores: Mapping[str, float]) -> None:
        self.function(trainer, scores)


def in_running_order(callbacks: Callbacks | None) -> list[Callback]:
    callbacks = () if callbacks is None else callbacks
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for x in given:
        if isinstance(x, type) or not (isinstance(x, Callback) or callable(x)):
            raise UsageError(
                "A callback is an object such as nk.callbacks.EarlyStopping(), or a function of "
                f"(trainer, scores), but got {x!r}."
            )
    found = [x if isinstance(x, Callback) else _Function(x) for x in given]
    return sorted(found, key=lambda x: isinstance(x, Saver))


def wants_steps(callback: Callback) -> bool:
    """Whether it must be called after every step, which rules out running steps ahead."""
    if isinstance(callback, Writer):
        return callback.steps is not None
    return type(callback).on_step_end is not Callback.on_step_end
