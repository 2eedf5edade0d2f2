"""From the arguments of `fit` and `evaluate` to sources of batches."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, cast

from netkiln.data.batches import Loader, Source, Table, is_loader
from netkiln.data.feed import Feed
from netkiln.errors import UsageError
from netkiln.ops.operands import blaming
from netkiln.support.arguments import whole_number
from netkiln.training import holdout
from netkiln.training.feeds import ModelFeed, TrainingFeed
from netkiln.training.hooks import Callback, wants_steps
from netkiln.training.objective import ClassWeight

TRAINING_BATCH_SIZE = 32


class FitOptions(NamedTuple):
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

    @property
    def holds_out(self) -> bool:
        """Whether `validation` is a share of the rows."""
        if isinstance(self.validation, Real) and not self.has_arrays:
            raise UsageError(
                "A share for validation needs arrays. Pass validation batches instead."
            )
        return isinstance(self.validation, Real)

    def training_source(self, feed: Feed, seed: int) -> Table | Loader:
        size, order = self.batch_size, seed if self.shuffle else None
        source = source_of(feed, self.data, size, TRAINING_BATCH_SIZE, order, self.steps_per_epoch)
        return self._repeatable("x", source)

    def validation_source(self, feed: ModelFeed) -> Source:
        given = self.validation
        is_list_of_arrays = isinstance(given, list) and not all(
            isinstance(item, tuple | list) for item in given
        )
        if isinstance(given, tuple) or is_list_of_arrays:
            if len(given) in (2, 3):
                with blaming("validation"):
                    return Table(feed, (*given, None)[:3], feed.scoring_size)
        elif is_loader(given):
            return self._repeatable("validation", Loader(feed, given))
        raise UsageError(
            "validation is a pair (x, y), a triple with sample weights, an iterable of batches, or "
            f"a share of the data such as 0.1, but got a {type(given).__name__}."
        )

    def sources(
        self, training_feed: TrainingFeed, feed: ModelFeed, seed: int
    ) -> tuple[Source, Source | None]:
        """The data to train on, which the model is told of, and any to validate on."""
        whole = self.training_source(training_feed, seed)
        if self.holds_out:
            parts = holdout.split(
                training_feed, cast(Table, whole), self.validation, self.rows_in_batch
            )
            return cast(tuple[Source, Source], parts)
        training_feed.may_wait = not any(map(wants_steps, self.callbacks))
        holdout.record(training_feed, whole)
        return whole, None if self.validation is None else self.validation_source(feed)

    def _repeatable(self, what: str, source: Table | Loader) -> Table | Loader:
        if isinstance(source, Loader) and source.is_one_shot and self.epochs > 1:
            raise UsageError(
                f"{what} is an iterator, which serves only once, but this run needs {self.epochs} "
                "passes. Pass something that can be iterated again or, for an endless x, "
                "steps_per_epoch."
            )
        return source


def data_of(feed: Feed, x: Any, y: Any, sample_weight: Any = None) -> tuple[Any, Any, Any]:
    """Where there are no targets, an empty dict of them tells arrays from an iterable of batches.

    A list is then one of examples or inputs, unless it holds tuples.
    """
    is_listed = isinstance(x, list | tuple) and not all(isinstance(item, tuple) for item in x)
    are_arrays = not feed.targets and y is None and (is_listed or not is_loader(x))
    return x, {} if are_arrays else y, sample_weight


def validation_of(feed: Feed, given: Any) -> Any:
    """Where there are no targets, x alone stands for (x, y)."""
    if feed.targets or given is None or isinstance(given, Real):
        return given
    has_weights = isinstance(given, tuple) and len(given) in (2, 3) and given[1] is None
    is_pair = isinstance(given, tuple) and len(feed.inputs) == 1  # which the feed will refuse
    x, y, weights = data_of(
        feed, *(*(given if has_weights or is_pair else [given]), None, None)[:3]
    )
    return x if y is None else (x, y, weights)


def source_of(
    feed: Feed,
    data: tuple[Any, Any, Any],
    batch_size: int | None,
    default_size: int,
    seed: int | None = None,
    steps_per_epoch: int | None = None,
) -> Table | Loader:
    """`data` is (x, y, sample_weight). With a seed, arrays are shuffled."""
    x, y, sample_weight = data
    if not is_loader(x, y):
        if steps_per_epoch is not None:
            raise UsageError("steps_per_epoch is for iterables. An epoch on arrays sees each row.")
        size = default_size if batch_size is None else whole_number("batch_size", batch_size)
        return Table(feed, data, size, seed)
    for name, value in (("batch_size", batch_size), ("sample_weight", sample_weight)):
        if value is not None:
            raise UsageError(
                f"{name} is for arrays x and y. Without y, x is an iterable that makes its own "
                "batches (x, y) or (x, y, sample_weight)."
            )
    length = None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch)
    return Loader(feed, x, length)
