"""The validation split: recording the rows that are trained on, and holding out only others."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netkiln.data.batches import Loader, Table
from netkiln.data.feed import Feed
from netkiln.data.keys import combined, row_keys, singly
from netkiln.errors import UsageError
from netkiln.graph.sketches import MAX_FINGERPRINTS, LegacyRun, RowSketch, Sketches, sample_places
from netkiln.ir.graph import Array
from netkiln.support.arguments import real_number
from netkiln.training.feeds import TrainingFeed

ENOUGH_ROWS = 32
"""Where too few rows are unseen, a share may shrink to this many, or to a quarter of its size."""
_WAYS_OUT = (
    "Pass other rows as validation=(x, y), or start anew with model.reset() and hold out the "
    "share from the first fit on."
)


Gather: TypeAlias = Callable[[Array], tuple[list[Array], int]]
"""From one worker's array to those of all, and its own place among them."""


def _alone(own: Array) -> tuple[list[Array], int]:
    return [own], 0


class RowKeys(NamedTuple):
    """The keys of all workers' rows."""

    keys: Array
    input_keys: Sequence[Array]
    """With several inputs, those of each alone, by which a nested model may know the rows."""
    counts: Sequence[int]
    """How many each worker has, in turn."""
    own: slice


def record(feed: TrainingFeed, source: Table | Loader | None, gather: Gather = _alone) -> None:
    """Tell the model that it is trained on all of these rows."""
    if isinstance(source, Loader):
        source.watcher = feed.sample
        return
    count = source.count if source else 0
    sample = sample_places(count) if count > MAX_FINGERPRINTS else None
    rows = _row_keys(feed, source, sample, gather)
    is_complete = all(x[0] <= MAX_FINGERPRINTS for x in gather(np.array([count]))[0])
    feed.record(RowSketch.of(rows.keys, is_complete), rows.input_keys)


def split(
    feed: TrainingFeed, table: Table | None, fraction: Any, batch_size: int, gather: Gather = _alone
) -> tuple[Table | None, Table | None]:
    """This worker's rows to train on and to hold out. None stands for no rows."""
    fraction = real_number("validation", fraction, 0, below=1)
    rows = _row_keys(feed, table, None, gather)
    trained, held, sketch = _choose(rows, fraction, batch_size, feed.provenance.rows)
    feed.record(sketch, [x[trained] for x in rows.input_keys])
    trained, held = trained[rows.own], held[rows.own]
    return (
        table.part(trained) if table and trained.any() else None,
        table.part(held, feed.scoring_size) if table and held.any() else None,
    )


def _row_keys(feed: Feed, table: Table | None, rows: Array | None, gather: Gather) -> RowKeys:
    def hashes(place: int) -> tuple[list[Array], int]:
        return gather(table.hashes(place, rows) if table else np.zeros(0, "uint64"))

    def targets() -> Array:
        places = range(len(feed.inputs), len(feed.ports))
        return combined([np.concatenate(hashes(place)[0]) for place in places])

    inputs = []
    for place in range(len(feed.inputs)):
        parts, rank = hashes(place)
        inputs.append(np.concatenate(parts))
    counts = list(map(len, parts))
    own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    return RowKeys(row_keys(combined(inputs), targets), singly(inputs), counts, own)


def _choose(
    rows: RowKeys, fraction: float, batch_size: int, sketches: Sketches
) -> tuple[Array, Array, RowSketch]:
    """Whether each row is trained on and whether it is held out, and a sketch of the former.

    The unseen rows with the lowest keys are held out. Equal keys stay together.
    """
    keys, wanted = rows.keys, round(fraction * len(rows.keys))
    if not 0 < wanted < len(keys):
        raise UsageError(
            f"validation={fraction} of {len(keys)} examples leaves none for "
            f"{'training' if wanted > 0 else 'validation'}."
        )
    if old := _legacy_run(sketches, keys):
        others = [x for x in sketches if not (x.legacy and x.legacy.seed == old.seed)]
        share = min(fraction, _largest_share(rows, fraction, batch_size, old))
        return _legacy_split(rows, fraction, share, old.seed, _unseen(rows, others))
    unseen = _unseen(rows, sketches)
    free = keys[unseen]
    _check_enough(len(free), wanted, fraction, len(keys))
    last = min(wanted, len(free)) - 1
    floor = int(np.partition(free, last)[last]) + 1
    held = unseen & (keys < floor)
    if held.all():
        raise UsageError(f"validation={fraction} leaves none for training: the rest are copies.")
    return ~held, held, RowSketch.of(keys[~held], floor=floor)


def _unseen(rows: RowKeys, sketches: Sequence[RowSketch]) -> Array:
    unseen = np.ones(len(rows.keys), bool)
    for sketch in sketches:
        if sketch.is_by_input and rows.input_keys:
            continue
        unseen &= ~sketch.may_hold(rows.keys)
        for own in rows.input_keys:  # a few values, which match by chance, would take many rows
            if len(np.unique(own[found := sketch.may_hold(own)])) > ENOUGH_ROWS:
                unseen &= ~found
    return unseen


def _check_enough(found: int, wanted: int, fraction: float, count: int) -> None:
    if found < min(wanted / 4, ENOUGH_ROWS):
        raise UsageError(
            f"validation={fraction} needs {wanted} rows that the model was never trained on, but "
            f"only {found} of these {count} are known to be such. {_WAYS_OUT}"
        )


def _digest(keys: Array) -> int:
    return zlib.crc32(keys.astype("<u8").tobytes())


def _legacy_run(sketches: Sketches, keys: Array) -> LegacyRun | None:
    """The run of release 0.1 that these rows, in this order, belong to."""
    runs = {
        x.legacy.seed: x.legacy
        for x in sorted(sketches, key=lambda x: bool(x.fingerprints))
        if x.legacy
    }
    return next((x for x in runs.values() if x.digest in (None, _digest(keys))), None)


def _legacy_split(
    rows: RowKeys, fraction: float, share: float, seed: int, unseen: Array
) -> tuple[Array, Array, RowSketch]:
    """Hold out what release 0.1 did: the start of a permutation of each worker's rows."""
    keys, count = rows.keys, len(rows.keys)
    trained, start = np.ones(count, bool), 0
    for own in rows.counts:
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0, 0)))
        held_out = round(share * own)
        trained[start + generator.permutation(own)[: held_out * (held_out < own)]] = False
        start += own
    held = ~trained & unseen
    held[held] = ~np.isin(keys[held], keys[trained])
    _check_enough(int(held.sum()), round(fraction * count), fraction, count)
    settled = LegacyRun(seed, digest=_digest(keys), fraction=share)
    return trained, held, RowSketch.of(keys[trained], legacy=settled)


def _largest_share(rows: RowKeys, fraction: float, size: int, old: LegacyRun) -> float:
    """The largest share that an old run can have had, to judge by the length of its epochs."""
    if old.digest is not None:  # an earlier fit has settled it
        return old.fraction
    count = len(rows.keys)
    kept = count - sum(round(fraction * own) for own in rows.counts)
    before = old.rows or old.steps_per_epoch * size
    now, whole = (x if old.rows else math.ceil(x / size) * size for x in (kept, count))
    if now < before <= whole:
        return max(count - before, 0) / count
    if now / 2 < before < now:
        raise UsageError(
            "The model comes from a run of netkiln 0.1, which chose its validation share by the "
            "number of rows, and had shorter epochs than this call. So its share is not known. "
            f"Call fit with that run's rows, batch_size and validation. Or: {_WAYS_OUT}"
        )
    return fraction
