"""The checkpoint from which a stage that is tried again goes on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from netkiln.support.disk import explained, write_whole
from netkiln.training.callbacks import Checkpoint
from netkiln.training.history import History
from netkiln.training.parallel.messages import Message
from netkiln.training.parallel.replicas import adopt_run, whole_run

if TYPE_CHECKING:
    from netkiln.training.trainer import Trainer


def packed_run(trainer: Trainer, earlier: Mapping[str, list[float]]) -> bytes:
    """With the scores of the `earlier` attempts. It needs no model that could be saved."""
    history = {name: earlier.get(name, []) + values for name, values in trainer.history.items()}
    value, arrays = whole_run(trainer)
    return Message(value | {"history": history}, arrays).packed()


def adopt_packed_run(trainer: Trainer, data: bytes) -> None:
    message = Message.unpacked(data)
    adopt_run(trainer, message)
    trainer.history = History(message.value["history"])


@dataclass(frozen=True)
class Recovery(Checkpoint):
    """Writes after every `steps` steps and every epoch."""

    earlier: History = field(default_factory=History, kw_only=True)

    def resume(self, trainer: Trainer) -> None:
        if (path := Path(self.path)).exists():
            with explained(f"Cannot read the checkpoint {str(path)!r}"):
                adopt_packed_run(trainer, path.read_bytes())
            self.earlier.update(trainer.history)

    def on_fit_begin(self, trainer: Trainer) -> None:
        folder = Path(self.path).parent
        with explained(f"Cannot make the checkpointDir {str(folder)!r}"):
            folder.mkdir(parents=True, exist_ok=True)

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        if self.steps and trainer._has_passed(self.steps):
            self.on_epoch_end(trainer, {})

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        write_whole(Path(self.path), packed_run(trainer, self.earlier))
