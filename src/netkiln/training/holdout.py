"""The validation split: recording the rows that are trained on, and holding out only others."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from netkiln.data import keys
from netkiln.data.batches import Loader, Table
from netkiln.data.feed import Feed
from netkiln.data.timeline import Timeline
from netkiln.errors import UsageError
from netkiln.graph import sketches
from netkiln.graph.sketches import Sketches, fingerprints_of, may_hold
from netkiln.ir.graph import Array
from netkiln.support.arguments import real_number
from netkiln.training.feeds import TrainingFeed
from netkiln.training.legacy import ShareFinder

ENOUGH_ROWS = 32
"""Where too few rows are unseen, a share may shrink to this many, or to a quarter of its size."""
FALSE_HITS = 1e-3
"""A record takes fewer of all new rows for old ones."""

_WAYS = (
    "Pass other rows as validation=(x, y), or start anew with model.reset() and hold out the share "
    "from the first fit on."
)

Gather: TypeAlias = Callable[[Array], tuple[list[Array], int]]
"""From one worker's array to those of all, and its own place among them."""


def _alone(own: Array) -> tuple[list[Array], int]:
    return [own], 0


class RowKeys:
    """The keys of all workers' rows. Each worker must ask for the same, in the same order."""

    def __init__(self, feed: Feed, table: Table | None, gather: Gather) -> None:
        self._feed, self._table, self._gather = feed, table, gather
        self._pairs: Array | None = None
        gathered = [self._hashes(place) for place in range(len(feed.inputs))]
        (parts, rank), hashes = gathered[0], [np.concatenate(x) for x, _ in gathered]
        self.counts = list(map(len, parts))
        self.own = slice(sum(self.counts[:rank]), sum(self.counts[: rank + 1]))
        self.inputs, self.by_input = keys.combined(hashes), keys.singly(hashes)
        self.keys, self.are_categories = self.inputs, False
        self.last_copies = self.next_copies = self.inputs[:0]
        """For each row that repeats by chance, the keys of its last copy and of one more."""
        ordered = np.sort(marks := fingerprints_of(self.inputs))
        if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
            self.are_categories = len(repeats) > len(marks) / 2 and self._have_few_values()
            # Only rows that may repeat are sorted again. A table of 20 bits finds them at once.
            at = np.isin(marks >> 12, repeats >> 12, kind="table") | self.are_categories
            self.keys = self.inputs.copy()
            self.keys[at] = keys.row_keys(
                self.inputs[at], self.pairs[at], self.are_categories, len(marks)
            )
            numbered = self.pairs[(self.keys != self.inputs) & (self.keys != self.pairs)]
            groups, copies = np.unique(numbered, return_counts=True)
            self.last_copies, self.next_copies = (keys.salted(groups, copies + x) for x in (0, 1))

    @property
    def pairs(self) -> Array:
        """The keys by inputs and targets. `cached_property` has one lock for all threads."""
        if self._pairs is None:
            places = range(len(self._feed.inputs), len(self._feed.ports))
            targets = keys.combined([np.concatenate(self._hashes(place)[0]) for place in places])
            self._pairs = keys.salted(self.inputs, targets)
        return self._pairs

    @property
    def digest(self) -> Array:
        """One key for all of the rows, in any order. It is low, so that a full sketch keeps it."""
        return keys.salted(self.keys.sum(keepdims=True), np.ones(1)) >> np.uint64(6)

    @property
    def in_draw(self) -> Array:
        """Keys by which rows that repeat by chance differ from the equal rows of another draw."""
        return np.where(self.keys == self.inputs, self.keys, keys.salted(self.keys, self.digest))

    def record(self, feed: TrainingFeed, trained: Array | slice) -> None:
        found = self.keys[trained]
        if _is_own_draw(self, feed.provenance.rows):
            found = np.concatenate([found, self.in_draw[trained], self.digest])
        if len(self.last_copies):
            found = np.concatenate([found, _as_held(np.delete(self.keys, trained))])
        feed.record(found, [x[trained] for x in self.by_input])

    def _hashes(self, place: int) -> tuple[list[Array], int]:
        return self._gather(self._table.hashes(place) if self._table else np.zeros(0, "uint64"))

    def _have_few_values(self) -> bool:
        """Whether columns that were drawn each by itself would give a row four times or more."""
        bits = 0.0
        if table := self._table:
            places = np.linspace(0, table.count - 1, min(table.count, 1024)).astype("int64")
            bits = sum(map(keys.entropy, table.take(places)[: len(self._feed.inputs)]))
        most = max(x[0] for x in self._gather(np.array([bits], "float64"))[0])
        return bool(most <= math.log2(len(self.inputs) / 4))


def record(feed: TrainingFeed, source: Table | Loader | None, gather: Gather = _alone) -> None:
    """Tell the model that it is trained on all of these rows."""
    if isinstance(source, Loader):
        source.watcher = feed.watch
    else:
        RowKeys(feed, source, gather).record(feed, slice(None))


def split(
    feed: TrainingFeed, table: Table | None, fraction: Any, batch_size: int, gather: Gather = _alone
) -> tuple[Table | None, Table | None]:
    """This worker's rows to train on and to hold out. None stands for no rows."""
    fraction = real_number("validation", fraction, 0, below=1)
    rows = RowKeys(feed, table, gather)
    wanted = round(fraction * len(rows.keys))
    if not 0 < wanted < len(rows.keys):
        raise UsageError(
            f"validation={fraction} of {len(rows.keys)} examples leaves none for "
            f"{'training' if wanted > 0 else 'validation'}."
        )
    if any(x.kind == sketches.SAMPLE for x in feed.provenance.rows):
        raise UsageError(
            f"validation={fraction} needs rows that the model was never trained on, but it has "
            f"taken steps on more batches than were recorded, so none is known to be such. {_WAYS}"
        )
    spared = _settle_old_runs(feed, table, rows, fraction, batch_size)
    if timeline := _joined(table.timeline() if table else None, rows, gather):
        trained, held = _by_time(feed, rows, timeline, fraction)
    else:
        trained, held = _by_keys(feed, rows, spared, fraction, wanted)
    trained, held = trained[rows.own], held[rows.own]
    return (
        table.part(trained) if table and trained.any() else None,
        table.part(held, feed.scoring_size) if table and held.any() else None,
    )


def _by_keys(
    feed: TrainingFeed, rows: RowKeys, spared: Array, fraction: float, wanted: int
) -> tuple[Array, Array]:
    held = _choose(rows, before := feed.provenance.rows, fraction, wanted)
    rows.record(feed, trained := ~(held | spared))
    while before != (now := feed.provenance.rows):  # give up false hits now, not on resuming
        before, still = now, held & _choose(rows, now, fraction, wanted)
        if (still != held).any():
            held = still
            rows.record(feed, trained := ~(held | spared))
    return trained, held


def _by_time(
    feed: TrainingFeed, rows: RowKeys, timeline: Timeline, fraction: float
) -> tuple[Array, Array]:
    """The early windows, and the late ones that share no step with any that were trained on."""
    trained, late = timeline.split(fraction)
    if not (trained.any() and late.any()):
        raise UsageError(
            f"validation={fraction} of {len(late)} windows leaves none for "
            f"{'validation' if trained.any() else 'training'}, as the two sides may have no step "
            "in common. Take another share, shorter windows or a longer series."
        )
    rows.record(feed, trained)
    # A stretch that the series repeats is no sign of training on the later copy.
    seen = may_hold(feed.provenance.rows, rows.keys, if_unknown=False)
    in_series = keys.salted(rows.inputs, timeline.series)
    seen &= ~np.isin(in_series, in_series[trained])
    is_chance = seen.sum() < FALSE_HITS * late.sum()
    held = late & ~(seen if is_chance else timeline.touching(seen))
    if held.sum() < min(late.sum() / 4, ENOUGH_ROWS):
        raise UsageError(
            f"validation={fraction} needs the latest {late.sum()} windows, but the model was "
            f"trained on steps of all but {held.sum()} of them. {_WAYS}"
        )
    return trained, held


def _joined(own: Timeline | None, rows: RowKeys, gather: Gather) -> Timeline | None:
    """That of all workers' rows, if all are windows. Each worker's series are its own."""
    parts, _ = gather(np.concatenate(own) if own else np.zeros(0, "int64"))
    if sum(map(len, parts)) < 3 * len(rows.keys):
        return None
    columns = [x.reshape(3, -1) + (rank << 48) for rank, x in enumerate(parts)]
    return Timeline(*np.concatenate(columns, 1))


def _settle_old_runs(
    feed: TrainingFeed, table: Table | None, rows: RowKeys, fraction: float, batch_size: int
) -> Array:
    """Record the rows that runs of release 0.1 trained on.

    It gives the copies of those in such a run's share, which stay out of the epoch that it resumes.
    """
    spared = np.zeros(len(rows.keys), bool)
    for old in feed.provenance.rows:
        if not old.legacy:
            continue
        settled = keys.salted(rows.digest, np.array([old.legacy.seed % 2**63])) >> np.uint64(6)
        if may_hold(feed.provenance.rows, settled)[0]:
            continue
        finder = ShareFinder(old.legacy, feed.state, fraction, batch_size)
        unseen, is_whole = finder.find(table, rows.counts)
        spared |= unseen & np.isin(rows.keys, rows.keys[~unseen])
        rows.record(feed, ~unseen)
        if is_whole:
            feed.provenance.record_rows(tuple(x for x in feed.provenance.rows if x != old))
        else:
            feed.record(settled, [])
    return spared


def _choose(rows: RowKeys, record: Sketches, fraction: float, wanted: int) -> Array:
    """Whether each row is held out: the unseen ones with the lowest keys are."""
    own, unseen = rows.keys, _unseen(rows, record)
    if unseen.sum() < 0.75 * wanted and _is_own_draw(rows, record):
        own = rows.in_draw
        unseen = np.where(own == rows.keys, unseen, ~may_hold(record, own))
    marks = fingerprints_of(own)  # equal ones stay together, so that the next fit has this share
    free = marks[unseen]
    if len(free) < min(wanted / 4, ENOUGH_ROWS):
        raise UsageError(
            f"validation={fraction} needs {wanted} rows that the model was never trained on, but "
            f"only {len(free)} of these {len(own)} are known to be such. {_WAYS}"
        )
    last = min(wanted, len(free)) - 1
    held: Array = unseen & (marks <= np.partition(free, last)[last])
    if held.all():
        raise UsageError(f"validation={fraction} leaves none for training: the rest are copies.")
    return held


def _unseen(rows: RowKeys, record: Sketches) -> Array:
    """A row may have had another key, beside other rows or other inputs."""
    if not record:
        return np.ones(len(rows.keys), bool)
    known = [x for x in record if not (x.kind == sketches.BY_INPUT and rows.by_input)]
    seen, is_single = may_hold(known, rows.keys), rows.keys == rows.inputs
    seen[is_single] |= may_hold(known, rows.pairs[is_single], if_unknown=False)
    if not rows.are_categories:
        seen[~is_single] |= may_hold(known, rows.inputs[~is_single], if_unknown=False)
    for own in rows.by_input:  # a few values, which match by chance, would take many rows
        if len(np.unique(own[found := may_hold(known, own, if_unknown=False)])) > ENOUGH_ROWS:
            seen |= found
    return ~seen


def _is_own_draw(rows: RowKeys, record: Sketches) -> bool:
    """Whether `in_draw` tells the truth: these rows are a new draw, or were found to be one.

    A new one has more copies of many rows than the known ones had, and fewer of many others. A
    part of an old draw, or one that has grown, has only either.
    """
    if not len(rows.last_copies):
        return False
    had_last, had_next = (
        may_hold(record, x) | may_hold(record, _as_held(x))
        for x in (rows.last_copies, rows.next_copies)
    )
    is_new = min(1 - had_last.mean(), had_next.mean()) >= 0.2
    return bool(is_new or may_hold(record, rows.digest)[0])


def _as_held(own: Array) -> Array:
    """Keys which say that rows were there, and not that they were trained on."""
    return keys.salted(own, np.full(1, -1))
