"""Where the batches of an epoch come from: arrays that are cut up, or the user's own iterable."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from netkiln.data import keys
from netkiln.data.arrays import clean
from netkiln.data.feed import Batch, Feed
from netkiln.data.padding import Masked, Padded, Ragged, is_list
from netkiln.data.ports import InputPort, Port, common_length
from netkiln.data.timeline import Timeline, timeline_in
from netkiln.data.window_array import WindowArray
from netkiln.errors import DataError, UsageError
from netkiln.ir.graph import Array

Plan: TypeAlias = tuple[Any, ...]
"""What fixes the batches of an epoch. A broken epoch goes on only under the same plan."""

BLOCK_BYTES = 2**17
"""Small batches are gathered many at a time, as long as they fit in the cache."""
ROWS_AT_A_TIME = 64
"""How many masked rows are hashed together."""


class Source(Protocol):
    """The batches of every epoch."""

    keeps_position: bool
    """Whether it goes on by itself from where it was left, as an iterator does."""

    @property
    def plan(self) -> Plan: ...

    @property
    def length(self) -> int | None:
        """The number of batches in an epoch, if that is known."""

    def batches(self, epoch: int = 0, done: int = 0) -> Iterator[Batch]:
        """The batches of an epoch, but for the first `done`."""


class Table:
    """Arrays with one row for each example. They are never copied or converted whole.

    The order of an epoch depends only on the seed and the epoch's number, so a position in the
    data is two numbers. Without a seed, the rows keep their order.
    """

    keeps_position = False

    def __init__(
        self, feed: Feed, data: Sequence[Any], batch_size: int, seed: int | None = None
    ) -> None:
        self._feed, self._data, self.batch_size, self.seed = feed, data, batch_size, seed
        self.count = self._read()
        self.subset: Array | None = None
        """The numbers of its rows, if it has only some of the data's."""

    def _read(self) -> int:
        ports, values = self._feed.assign(*self._data)
        # Lists beside padded arrays are padded to their longest example, so that both agree.
        mixed = any(port.argument.has_steps and not is_list(x) for port, x in zip(ports, values))
        self._columns = [Column(port, x, mixed) for port, x in zip(ports, values)]
        self._names = self._feed.known_names(*self._data[:2])
        return common_length(ports, self._columns)

    @property
    def plan(self) -> Plan:
        return "arrays", self.count, self.batch_size, self.seed is not None

    @property
    def length(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def hashes(self, place: int) -> Array:
        """A hash of each row of the input or target at this place in the feed."""
        column, port = self._columns[place], self._feed.ports[place]
        step = max(int(32 * BLOCK_BYTES / column.row_bytes), 1)
        step = step if math.isfinite(column.row_bytes) else ROWS_AT_A_TIME
        found = np.empty(self.count, "uint64")
        for span in (slice(i, i + step) for i in range(0, self.count, step)):
            found[span] = keys.hashed(port, column.select(span))
        return found

    def timeline(self) -> Timeline | None:
        """Where its rows lie in time, if an input has windows of a series."""
        inputs = len(self._feed.inputs)
        found = list(filter(None, (x.timeline() for x in self._columns[:inputs])))
        if found:  # the targets may overlap further
            found += filter(None, (x.timeline() for x in self._columns[inputs:]))
        return max(found, key=Timeline.reach, default=None)

    def part(self, chosen: Array, batch_size: int | None = None) -> Table:
        """The rows where `chosen` is true. With a batch size of their own they keep their order."""
        part = copy.copy(self)
        part.subset = np.flatnonzero(chosen)
        part.count = len(part.subset)
        if batch_size:
            part.batch_size, part.seed = batch_size, None
        return part

    def order(self, epoch: int) -> Array | None:
        """The rows of an epoch, or None for all rows as they stand."""
        if self._names != self._feed.known_names(*self._data[:2]):  # an iterable has brought some
            self._read()
        if self.seed is None:
            return self.subset
        return shuffled(self.count if self.subset is None else self.subset, self.seed, epoch)

    def take(self, rows: slice | Array) -> Batch:
        return [column.select(rows) for column in self._columns]

    def batches(self, epoch: int = 0, done: int = 0) -> Iterator[Batch]:
        found = cast(TablePass, TablePass.from_iterable(self._gathered(epoch, done)))
        found.table, found.epoch, found.done = self, epoch, done
        return found

    def _gathered(self, epoch: int, done: int) -> Iterator[Iterable[Batch]]:
        order = self.order(epoch)
        row_bytes = sum(column.row_bytes for column in self._columns)
        block = self.batch_size * max(1, int(BLOCK_BYTES / (row_bytes * self.batch_size)))
        for start in range(done * self.batch_size, self.count, block):
            rows = slice(start, start + block) if order is None else order[start : start + block]
            yield zip(*[_cut(column.select(rows), self.batch_size) for column in self._columns])


class TablePass(itertools.chain[Batch]):
    """The batches of an epoch. It says which they are, so that they can be gathered otherwise."""

    table: Table
    epoch: int
    done: int


class Loader:
    """An iterable of (x, y) or (x, y, sample_weight).

    An epoch is one pass over it or, with `length`, that many batches of an endless round of passes.
    """

    def __init__(self, feed: Feed, source: Any, length: int | None = None) -> None:
        self._feed, self._source = feed, source
        self.watcher: Callable[[Iterator[Batch], bool], Iterator[Batch]] | None = None
        """All batches pass through it. It is told whether they may be new, not a further pass."""
        self._has_passed = False
        self.is_one_shot = isinstance(source, Iterator) and length is None
        self._running = self._passes() if length else source if self.is_one_shot else None
        self._limit, self.length = length, length or length_of(source)
        self.keeps_position = self._running is not None
        self.plan = "batches", self.length, self.keeps_position

    def batches(self, epoch: int = 0, done: int = 0) -> Iterator[Batch]:
        batches = self._batches(done)
        return self.watcher(batches, not self._has_passed) if self.watcher else batches

    def _batches(self, done: int) -> Iterator[Batch]:
        if self._running is None:
            items = itertools.islice(self._source, done, None)
        else:  # it keeps its own position
            items = itertools.islice(self._running, self._limit and self._limit - done)
        count = done
        for item in items:
            count += 1
            yield self._batch(item)
        self._has_passed |= not (done or self.keeps_position)
        if count < (self._limit or 1):
            raise DataError(
                f"The batches ran out after {count} of this epoch. A generator serves only once: "
                "make a new one, or pass something that can be iterated again."
            )

    def _passes(self) -> Iterator[Any]:
        has_more = True
        while has_more:
            has_more = False
            for item in self._source:
                has_more = True
                yield item

    def _batch(self, item: Any) -> Batch:
        if not self._feed.targets and not (isinstance(item, tuple | list) and len(item) > 1):
            item = item[0] if isinstance(item, tuple | list) and item else item, None
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
            raise UsageError(
                "Without y, x is an iterable of batches (x, y) or (x, y, sample_weight), but it "
                f"gave a {type(item).__name__}{size}."
            )
        return self._feed.batch(*item)


def is_loader(x: Any, y: Any = None) -> bool:
    is_data = isinstance(x, Mapping | Masked | str) or hasattr(x, "__array__")
    return y is None and not is_data and (isinstance(x, Iterable) or hasattr(x, "__getitem__"))


def length_of(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a DataLoader over a dataset without a length
        return None


def shuffled(rows: int | Array, seed: int, epoch: int) -> Array:
    """The order of these rows, or of so many, in an epoch."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[epoch])).permutation(rows)


class Column:
    """All rows of one input, target or weight, as the user holds them.

    A list of sequences is padded to the longest in each batch or, with `fixed_room`, of all.
    """

    def __init__(self, port: Port, values: Any, fixed_room: bool) -> None:
        self._port, self._values, self._valid = port, values, None
        self._keeps_digits = False
        """It is settled for all rows at once, so that no result depends on how they are cut."""
        self.row_bytes = math.inf
        """Infinite for rows with a mask, which so are gathered, and padded, one batch at a time."""
        if isinstance(values, Masked):
            self._values, self._valid = values.values, values.valid
            if len(self._valid) != len(self._values) or not len(self._values):
                port.rows(values)  # which says what is wrong
        elif port.argument.has_steps and is_list(values):
            self._values = port.sequences(values)
            if fixed_room:
                self._values.keep_room()
        else:
            self._values = port.rows(values)
            self.row_bytes = 8 * math.prod(self._values.shape[1:]) or 1
            held = self._values.steps if isinstance(self._values, WindowArray) else self._values
            self._keeps_digits = isinstance(port, InputPort) and port.keeps_digits(held)

    def timeline(self) -> Timeline | None:
        if isinstance(self._values, WindowArray):
            return self._values.timeline
        return timeline_in(self._values) if math.isfinite(self.row_bytes) else None

    def __len__(self) -> int:
        return len(self._values)

    def select(self, rows: slice | Array) -> Any:
        """These rows, ready for a step."""
        port, values = self._port, self._values
        if isinstance(values, Ragged):
            return port.converted(port.listed(values[rows]))
        if self._valid is not None:
            return port.converted(port.masked(Masked(_picked(values, rows), self._valid[rows])))
        block = port.converted(picked := _picked(values, rows))
        if self._keeps_digits and block.dtype != "float64":
            block = clean(picked, port.label, "float64")
        return block if block.flags.carray else clean(block.copy(), port.label)


def _cut(block: Any, size: int) -> Iterable[Any]:
    if isinstance(block, Padded) or len(block) <= size:
        return (block,)
    whole = len(block) - len(block) % size
    batches = block[:whole].reshape(-1, size, *block.shape[1:])
    return itertools.chain(batches, [block[whole:]] if whole < len(block) else [])


def _picked(array: Array | WindowArray, rows: slice | Array) -> Array:
    if isinstance(rows, slice) or isinstance(array, WindowArray):
        return array[rows]
    if not (array.flags.c_contiguous and array.flags.aligned):
        return array[rows]
    return array.take(rows, 0)  # faster, but it would first copy any other array whole
