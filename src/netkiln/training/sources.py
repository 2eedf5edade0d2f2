"""From the arguments of `fit` and `evaluate` to sources of batches."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from netkiln.data import keys
from netkiln.data.batches import Loader, Source, Table, is_loader
from netkiln.errors import UsageError
from netkiln.graph.lessons import MAX_MARKS, Lesson, spread_over
from netkiln.ir.graph import Array
from netkiln.ops.labels import blaming
from netkiln.support.arguments import real_number, whole_number
from netkiln.training import holdout
from netkiln.training.intake import Intake, Teaching

SHARE_NEEDS_ARRAYS = "A share for validation needs arrays. Pass validation batches instead."

Gather: TypeAlias = Callable[[Array], tuple[list[Array], int]]
"""From one worker's array to those of all, and its own place among them."""


def _alone(own: Array) -> tuple[list[Array], int]:
    return [own], 0


def source_of(
    feed: Intake,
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


def with_validation(
    feed: Teaching, training: Table | Loader, validation: Any
) -> tuple[Source, Source | None]:
    """The data to train on, which the model is told of, and any to validate on."""
    if isinstance(validation, Real):
        if not isinstance(training, Table):
            raise UsageError(SHARE_NEEDS_ARRAYS)
        return split(feed, training, validation, training.batch_size)  # type: ignore[return-value]
    record(feed, training)
    return training, None if validation is None else validation_source(feed.intake, validation)


def split(
    feed: Teaching, table: Table | None, fraction: Any, batch_size: int, gather: Gather = _alone
) -> tuple[Table | None, Table | None]:
    """This worker's rows to train on and to hold out. None stands for no rows."""
    fraction = real_number("validation", fraction, 0, below=1)
    found, input_keys, (counts, own) = _keys(feed, table, None, gather)
    rows = holdout.Rows(found, input_keys, counts, batch_size)
    trained, held, lesson = holdout.choose(rows, fraction, feed.lessons)
    feed.record(lesson, [x[trained] for x in input_keys])
    return (
        table.part(trained[own]) if table and trained[own].any() else None,
        table.part(held[own], feed.scoring_size) if table and held[own].any() else None,
    )


def record(feed: Teaching, source: Table | Loader | None, gather: Gather = _alone) -> None:
    """Tell the model that it is trained on all of these rows."""
    if isinstance(source, Loader):
        source.watcher = feed.look_at
        return
    count = source.count if source else 0
    found, input_keys, _ = _keys(feed, source, spread_over(count), gather)
    is_complete = all(x[0] <= MAX_MARKS for x in gather(np.array([count]))[0])
    feed.record(Lesson.of(found, is_complete), input_keys)


def _keys(
    feed: Teaching, table: Table | None, rows: Array | None, gather: Gather
) -> tuple[Array, list[Array], tuple[list[int], slice]]:
    """The keys of all workers' rows, those by each of several inputs, and whose they are."""

    def hashes(place: int) -> tuple[list[Array], int]:
        return gather(table.hashes(place, rows) if table else np.zeros(0, "uint64"))

    def targets() -> Array:
        places = range(len(feed.inputs), len(feed.ports))
        return keys.combined([np.concatenate(hashes(place)[0]) for place in places])

    inputs = []
    for place in range(len(feed.inputs)):
        parts, rank = hashes(place)
        inputs.append(np.concatenate(parts))
    counts = list(map(len, parts))
    own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    return keys.row_keys(keys.combined(inputs), targets), keys.singly(inputs), (counts, own)


def validation_source(feed: Intake, validation: Any) -> Source:
    is_list_of_arrays = isinstance(validation, list) and not all(
        isinstance(item, tuple | list) for item in validation
    )
    if isinstance(validation, tuple) or is_list_of_arrays:
        if len(validation) in (2, 3):
            with blaming("validation"):
                return Table(feed, (*validation, None)[:3], feed.scoring_size)
    elif is_loader(validation):
        return Loader(feed, validation)
    raise UsageError(
        "validation is a pair (x, y), a triple with sample weights, an iterable of batches, or a "
        f"share of the data such as 0.1, but got a {type(validation).__name__}."
    )


def check_passes(what: str, source: Source | None, passes: int) -> None:
    if isinstance(source, Loader) and source.is_one_shot and passes > 1:
        raise UsageError(
            f"{what} is an iterator, which serves only once, but this run needs {passes} passes. "
            "Pass something that can be iterated again or, for an endless x, steps_per_epoch."
        )
