"""One worker's part of each batch. It is `IDLE` in a step for which the worker has no rows."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln.data.batches import Plan, Source, Table, length_of
from netkiln.data.feed import Batch, Feed
from netkiln.data.padding import Masked, Padded
from netkiln.errors import DataError, UsageError
from netkiln.ir.graph import Array
from netkiln.training import holdout
from netkiln.training.parallel.group import Group
from netkiln.training.programs import Programs
from netkiln.training.sources import FitOptions

IDLE: Batch = ()


@dataclass
class WorkerSource:
    """A source of one worker's batches, from a function of (epoch, done)."""

    function: Callable[[int, int], Iterator[Batch]]
    plan: Plan
    length: int | None
    keeps_position: bool = False

    def batches(self, epoch: int = 0, done: int = 0) -> Iterator[Batch]:
        return self.function(epoch, done)


NOTHING = WorkerSource(lambda epoch, done: iter(()), ("nothing",), 0)


def shares_of(
    group: Group, programs: Programs, options: FitOptions, sharded: bool
) -> tuple[Source, Source | None]:
    """This worker's part of the training data, and of any validation data."""
    feed, seed = programs.training_feed, programs.seed
    data = options.data if options.has_arrays else _peeked(options.data[0])
    for names in group.values(feed.names_of(*data[:2])):  # each worker's frame may have its order
        feed.learn_names(list(map(tuple, names)))
    feed.may_wait = False
    if not sharded:
        training, validation = options.sources(feed, programs.feed, seed)
        training = _part_of_whole(group, training, "x and y")
        return training, validation and _part_of_whole(group, validation, "validation")

    def gather(own: Array) -> tuple[list[Array], int]:
        return group.arrays(own), group.rank

    has_rows, validation = _rows(feed, options.data[0]) != 0, None
    shard: Any = options.training_source(feed, seed + group.rank) if has_rows else None
    if options.holds_out:
        size = options.rows_in_batch
        shard, validation = holdout.split(feed, shard, options.validation, size, gather)
    else:
        if options.has_arrays or shard:
            holdout.record(feed, shard, gather)
        if options.validation is not None and not _is_empty(feed, options.validation):
            validation = options.validation_source(programs.feed)
    if options.validation is not None:
        if not any(group.values(validation is not None)):
            raise DataError("There is nothing to validate on: no worker has any rows for it.")
        validation = validation or NOTHING
    return _part_of_shards(group, shard or NOTHING, options), validation


def _peeked(batches: Any) -> Sequence[Any]:
    """The first batch of a list. Looking into any other iterable might change it."""
    first = batches[0] if isinstance(batches, list | tuple) and batches else None
    return first if isinstance(first, list | tuple) and len(first) > 1 else (None, None)


def _part_of_whole(group: Group, whole: Source, what: str) -> Source:
    """All workers hold the same data. The plan is that of one process, which could take over."""

    def own(start: int, count: int) -> slice:
        return slice(*(start + count * rank // group.size for rank in (group.rank, group.rank + 1)))

    if isinstance(whole, Table):
        size, count = whole.batch_size, whole.count
        sample = whole.take(np.linspace(0, count - 1, min(size, count)).astype(int))
        _check_same(group, what, whole.plan, sample)

        def span(step: int) -> slice:
            return own(step * size, min(size, count - step * size))

        return _of_table(whole, span, whole.plan, whole.length)

    def batches(epoch: int, done: int) -> Iterator[Batch]:
        given = whole.batches(epoch, done)
        first = list(itertools.islice(given, 1))
        _check_same(group, what, whole.plan, first[0] if first else IDLE)
        for batch in itertools.chain(first, given):
            rows = own(0, len(batch[0]))
            yield [_cut(x, rows) for x in batch] if rows.start < rows.stop else IDLE

    return WorkerSource(batches, whole.plan, whole.length, whole.keeps_position)


def _part_of_shards(group: Group, shard: Source, options: FitOptions) -> Source:
    """Each worker holds its own data. Arrays fill a batch in proportion to their rows."""
    if not options.has_arrays:
        lengths = group.values(shard.length)
        length = None if None in lengths else max(lengths)
        return WorkerSource(shard.batches, ("streams", *lengths), length, shard.keeps_position)
    counts = group.values(shard.count if isinstance(shard, Table) else 0)
    total, batch_size = sum(counts), options.rows_in_batch
    if not total:
        raise DataError("There is nothing to train on: no worker has any rows.")
    plan, length = (
        ("shards", batch_size, bool(options.shuffle), *counts),
        math.ceil(total / batch_size),
    )
    if not isinstance(shard, Table):
        return WorkerSource(NOTHING.batches, plan, length)

    def span(step: int) -> slice:
        ends = (min(total, number * batch_size) for number in (step, step + 1))
        return slice(*(rows_among_first(end, counts, group.rank) for end in ends))

    return _of_table(shard, span, plan, length)


def rows_among_first(taken: int, counts: Sequence[int], rank: int) -> int:
    """How many of the first rows of an epoch are this worker's, if all shards run out together.

    Each worker in turn takes its proportion of what those before it left. So no worker's number
    ever falls, and all add up to `taken`, which rounding each by itself would not give.
    """
    rest, own = sum(counts), 0
    for count in counts[: rank + 1]:
        own = (taken * count + rest // 2) // rest if count else 0
        taken, rest = taken - own, rest - count
    return own


def _of_table(table: Table, span: Callable[[int], slice], plan: Plan, length: int) -> WorkerSource:
    def batches(epoch: int, done: int) -> Iterator[Batch]:
        order = table.order(epoch)
        for rows in map(span, range(done, length)):
            is_empty = rows.start == rows.stop
            yield IDLE if is_empty else table.take(rows if order is None else order[rows])

    return WorkerSource(batches, plan, length)


def _rows(feed: Feed, x: Any) -> int | None:
    """The number of examples or batches, unchecked. Elsewhere it is an error to have none."""
    if isinstance(x, Mapping) or (len(feed.inputs) > 1 and isinstance(x, list | tuple)):
        x = next(iter(x.values() if isinstance(x, Mapping) else x), ())
    x = x.values if isinstance(x, Masked) else x
    shape = getattr(x, "shape", None)
    return shape[0] if shape else length_of(x)


def _is_empty(feed: Feed, validation: Any) -> bool:
    """A worker may have no validation data of its own."""
    is_pair = isinstance(validation, tuple) and len(validation) > 1
    return _rows(feed, validation[0] if is_pair else validation) == 0


def _cut(x: Any, rows: slice) -> Any:
    part = x[rows]
    return type(x)(part.values, part.axes, part.masks, x.is_list) if isinstance(x, Padded) else part


def _check_same(group: Group, what: str, plan: Plan, sample: Batch) -> None:
    """Workers with different data would each leave out most of theirs, and nothing would show."""
    arrays = (np.where(x.valid(), x.values, 0) if isinstance(x, Padded) else x for x in sample)
    first, *others = group.values([plan, [zlib.crc32(x.tobytes()) for x in arrays]])
    for rank, other in enumerate(others, 1):
        if other != first:
            raise UsageError(
                f"Workers 0 and {rank} got different data as {what}. Give all the same, in the "
                "same order, or pass parallel=nk.DataParallel(sharded=True) if each has its own."
            )
