"""From the arguments of `fit` and `evaluate` to sources of batches."""

from __future__ import annotations

from numbers import Real
from typing import Any

from netkiln.arguments import real_number, whole_number
from netkiln.errors import UsageError
from netkiln.graph.prediction import BATCH_SIZE
from netkiln.layers.labels import blaming
from netkiln.training.batches import Loader, Source, Table, is_loader
from netkiln.training.feed import Feed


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


def with_validation(
    feed: Feed, training: Table | Loader, validation: Any, seed: int
) -> tuple[Source, Source | None]:
    if validation is None:
        return training, None
    if isinstance(validation, Real):
        if not isinstance(training, Table):
            raise UsageError(
                "A share for validation needs arrays. Pass validation batches instead."
            )
        return training.split(real_number("validation", validation, 0, below=1), seed, BATCH_SIZE)
    is_list_of_arrays = isinstance(validation, list) and not all(
        isinstance(item, tuple | list) for item in validation
    )
    if isinstance(validation, tuple) or is_list_of_arrays:
        if len(validation) in (2, 3):
            with blaming("validation"):
                return training, Table(feed, (*validation, None)[:3], BATCH_SIZE)
    elif is_loader(validation):
        return training, Loader(feed, validation)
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
