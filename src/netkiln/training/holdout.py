"""Choosing a validation share among the rows that a model was never trained on."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netkiln.errors import UsageError
from netkiln.graph.lessons import Lesson, Lessons, OldRun
from netkiln.ir.graph import Array

ENOUGH_ROWS = 32
"""Where too few rows are unseen, a share may shrink to this many, or to a quarter of its size."""
_WAYS_OUT = (
    "Pass other rows as validation=(x, y), or start anew with model.reset() and hold out the "
    "share from the first fit on."
)


class Rows(NamedTuple):
    """All rows of a run, by their keys."""

    keys: Array
    input_keys: Sequence[Array]
    """With several inputs, those of each alone, by which a nested model may know the rows."""
    counts: Sequence[int]
    """How many each worker has, in turn."""
    batch_size: int


class Split(NamedTuple):
    trained: Array
    held: Array
    """Both are bools by row."""
    lesson: Lesson


def choose(rows: Rows, fraction: float, lessons: Lessons) -> Split:
    """The unseen rows with the lowest keys. Equal keys stay together."""
    keys, wanted = rows.keys, round(fraction * len(rows.keys))
    if not 0 < wanted < len(keys):
        raise UsageError(
            f"validation={fraction} of {len(keys)} examples leaves none for "
            f"{'training' if wanted > 0 else 'validation'}."
        )
    old = _old_run(lessons, keys)
    unseen = _unseen(rows, [x for x in lessons if not (old and x.old and x.old.seed == old.seed)])
    if old:
        return _as_before(rows, fraction, old, unseen)
    free = keys[unseen]
    _check_enough(len(free), wanted, fraction, len(keys))
    last = min(wanted, len(free)) - 1
    floor = int(np.partition(free, last)[last]) + 1
    held = unseen & (keys < floor)
    if held.all():
        raise UsageError(f"validation={fraction} leaves none for training: the rest are copies.")
    return Split(~held, held, Lesson.of(keys[~held], floor=floor))


def _unseen(rows: Rows, lessons: Sequence[Lesson]) -> Array:
    unseen = np.ones(len(rows.keys), bool)
    for lesson in lessons:
        if lesson.is_by_input and rows.input_keys:
            continue
        unseen &= ~lesson.may_hold(rows.keys)
        for own in rows.input_keys:  # a few values, which match by chance, would take many rows
            if len(np.unique(own[found := lesson.may_hold(own)])) > ENOUGH_ROWS:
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


def _old_run(lessons: Lessons, keys: Array) -> OldRun | None:
    """The run of release 0.1 that these rows, in this order, belong to."""
    runs = {x.old.seed: x.old for x in sorted(lessons, key=lambda x: bool(x.marks)) if x.old}
    return next((x for x in runs.values() if x.digest in (None, _digest(keys))), None)


def _as_before(rows: Rows, fraction: float, old: OldRun, unseen: Array) -> Split:
    keys, count = rows.keys, len(rows.keys)
    share = min(fraction, old.fraction if old.digest is not None else _most(rows, fraction, old))
    trained, start = np.ones(count, bool), 0
    for own in rows.counts:
        generator = np.random.default_rng(np.random.SeedSequence(old.seed, spawn_key=(0, 0)))
        held_out = round(share * own)
        trained[start + generator.permutation(own)[: held_out * (held_out < own)]] = False
        start += own
    held = ~trained & unseen
    held[held] = ~np.isin(keys[held], keys[trained])
    _check_enough(int(held.sum()), round(fraction * count), fraction, count)
    settled = OldRun(old.seed, digest=_digest(keys), fraction=share)
    return Split(trained, held, Lesson.of(keys[trained], old=settled))


def _most(rows: Rows, fraction: float, old: OldRun) -> float:
    """The largest share that an old run can have had, to judge by the length of its epochs."""
    count, size = len(rows.keys), rows.batch_size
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
