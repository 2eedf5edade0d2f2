"""What one call of `fit` asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from netkiln.data.batches import Loader, Source, Table, is_loader
from netkiln.training.callbacks import Callback
from netkiln.training.class_weights import ClassWeight
from netkiln.training.intake import Teaching
from netkiln.training.sources import check_passes, source_of, with_validation

TRAINING_BATCH_SIZE = 32


class Request(NamedTuple):
    """The arguments of `fit`. `data` is (x, y, sample_weight)."""

    data: tuple[Any, Any, Any]
    epochs: int
    batch_size: int | None
    validation: Any
    shuffle: bool
    class_weight: ClassWeight | None
    callbacks: Sequence[Callback]
    steps_per_epoch: int | None
    truncate: int | None
    workers: int
    progress: bool

    @property
    def has_arrays(self) -> bool:
        return not is_loader(*self.data[:2])

    @property
    def rows_in_batch(self) -> int:
        return TRAINING_BATCH_SIZE if self.batch_size is None else int(self.batch_size)

    def whole(self, feed: Teaching, seed: int) -> Table | Loader:
        size, order = self.batch_size, seed if self.shuffle else None
        source = source_of(feed, self.data, size, TRAINING_BATCH_SIZE, order, self.steps_per_epoch)
        check_passes("x", source, self.epochs)
        return source

    def split(self, feed: Teaching, whole: Table | Loader) -> tuple[Source, Source | None]:
        """The data to train on, and any to validate on."""
        training, held_out = with_validation(feed, whole, self.validation)
        check_passes("validation", held_out, self.epochs)
        return training, held_out
