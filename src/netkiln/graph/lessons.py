"""What weights remember of the rows that they were trained on, so that none is held out later.

A row is known by a key, a hash of its content. A validation share takes the lowest keys, so one
number says which rows a run has left alone, whatever their order. A few short marks tell the rest.
"""

from __future__ import annotations

import base64
import itertools
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln.ir.graph import Array
from netkiln.serialization.kinds import checked
from netkiln.tensor.variables import Variable

MAX_MARKS, MAX_LESSONS = 4096, 4
MARK_VALUES = 2**20
"""One row in 256 shares its mark with a full lesson by chance. So few bits give no row away."""


class OldRun(NamedTuple):
    """A run of release 0.1, whose share was the start of a permutation of the rows by its seed.

    Its file does not say whether it had a share, nor of how many rows. The next `fit` settles that.
    """

    seed: int
    steps_per_epoch: int = 0
    rows: int = 0
    """How many it trained on, if it was saved within an epoch."""
    digest: int | None = None
    fraction: float = 1.0


class Lesson(NamedTuple):
    """Some rows that were trained on."""

    marks: bytes
    """The last bits of their keys, sorted."""
    is_complete: bool
    """Whether every row left a mark. Otherwise the marks serve to recognize the data."""
    floor: int = 0
    """Rows with a lower key were held out, unless an earlier lesson has them."""
    old: OldRun | None = None
    is_by_input: bool = False
    """Whether its keys are those of each of several inputs, for the parts that take only one."""

    @staticmethod
    def of(keys: Array, is_complete: bool = True, **others: Any) -> Lesson:
        marks = _distinct((keys[spread_over(len(keys))] % MARK_VALUES).astype("<u4"))
        return Lesson(marks.tobytes(), is_complete and len(keys) <= MAX_MARKS, **others)

    @property
    def array(self) -> Array:
        return np.frombuffer(self.marks, "<u4")

    def may_hold(self, keys: Array) -> Array:
        """For each key, whether its row may have been trained on."""
        is_marked, above = np.zeros(MARK_VALUES, bool), keys >= self.floor
        is_marked[self.array % MARK_VALUES] = True
        hits = above & is_marked[(keys % MARK_VALUES).astype("int32")]
        chance = above.sum() * len(self.array) / MARK_VALUES
        is_known = len(np.unique(keys[hits])) > chance + 5 * math.sqrt(chance) + 3
        return above if is_known and not self.is_complete else hits

    def joined(self, other: Lesson) -> Lesson:
        return Lesson.of(
            _distinct(np.concatenate([self.array, other.array])),
            self.is_complete and other.is_complete,
            floor=min(self.floor, other.floor),
            old=other.old or self.old,
            is_by_input=self.is_by_input,
        )


Lessons = tuple[Lesson, ...]


def _distinct(keys: Array) -> Array:
    """`np.unique` takes twenty times as long, which shows in a short fit."""
    keys = np.sort(keys)
    return np.append(keys[:1], keys[1:][keys[1:] != keys[:-1]])


def spread_over(count: int) -> Array:
    """The places of as many rows as a lesson has marks."""
    return np.linspace(0, count - 1, min(count, MAX_MARKS)).round().astype("int64")


def lessons_of(variables: Iterable[Variable]) -> Lessons:
    distinct = {id(x._trained_on): x._trained_on for x in variables}
    return tuple(dict.fromkeys(itertools.chain.from_iterable(distinct.values())))


def with_lesson(lessons: Lessons, new: Lesson) -> Lessons:
    """Lessons are joined where that loses nothing, and else only to bound their number."""
    kept = [x for x in lessons if not (new.old and x.old and x.old.seed == new.old.seed)]
    for index, x in enumerate(kept):
        if x[1:] == new[1:] and (len((both := x.joined(new)).array) < MAX_MARKS or x == new):
            return *kept[:index], both, *kept[index + 1 :]
    kept.append(new)
    while len(kept) > MAX_LESSONS:
        older = itertools.combinations(range(len(kept) - 1), 2)
        pairs = ((a, b) for a, b in older if kept[a].is_by_input == kept[b].is_by_input)
        a, b = min(pairs, key=lambda pair: abs(kept[pair[0]].floor - kept[pair[1]].floor))
        kept[a] = kept[a].joined(kept.pop(b))
    return tuple(kept)


def as_json(lessons: Lessons) -> list[Any]:
    return [
        {"marks": _packed(x.array), "complete": x.is_complete, "floor": x.floor}
        | ({"old": list(x.old)} if x.old else {})
        | ({"by_input": True} if x.is_by_input else {})
        for x in lessons
    ]


def from_json(data: Sequence[Any]) -> Lessons:
    checked("Its record of rows", data, [{"marks": str, "complete": bool, "floor": int}])
    return tuple(map(_lesson, data))


def _packed(marks: Array) -> str:
    """The gaps between marks are small, so their high bytes, which come last, take no room."""
    planes = np.diff(marks, prepend=0).astype("<u4").view("uint8").reshape(-1, 4).T
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


def _unpacked(text: str) -> Array:
    planes = zlib.decompressobj().decompress(base64.b64decode(text), 4 * MAX_MARKS)
    return np.frombuffer(planes, "uint8").reshape(4, -1).T.copy().view("<u4").cumsum()


def _lesson(data: Any) -> Lesson:
    old = data.get("old")
    if old is not None:
        kind = tuple[int, int, int, int | None, float]
        old = OldRun(*checked("Its earlier run", tuple(old), kind))
    marks = _unpacked(data["marks"])
    floor, is_by_input = max(data["floor"], 0), bool(data.get("by_input"))
    return Lesson.of(marks, data["complete"], floor=floor, old=old, is_by_input=is_by_input)
