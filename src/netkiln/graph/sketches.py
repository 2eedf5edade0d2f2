"""The record of the rows that weights were trained on, so that none is held out for validation.

A row is known by its key, a hash of its content. The record is a few membership sketches, each a
sorted set of the keys' first 32 bits. A false positive only keeps a row out of a validation split.
"""

from __future__ import annotations

import base64
import functools
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln.ir.graph import Array
from netkiln.serialization.kinds import checked

MAX_FINGERPRINTS = 2**20
"""A full sketch keeps the lowest, as a split takes those, and answers "maybe" for all above."""
ALL, SAMPLE, BY_INPUT = KINDS = "all", "sample", "by_input"
"""Rows; a mark that others went unrecorded; the keys of each of several inputs, for the cuts."""


class LegacyRun(NamedTuple):
    """A run of release 0.1, which held out the start of a permutation of the rows by its seed.

    Its file does not say which rows those were, nor whether it held out any. Zero is unknown.
    """

    seed: int
    steps_per_epoch: int = 0
    rows: int = 0
    """How many it trained on, if it was saved within an epoch."""
    scores: tuple[tuple[str, float], ...] = ()
    """The best validation scores that callbacks noted, without their sign."""


class RowSketch(NamedTuple):
    """A membership sketch of rows that were trained on."""

    fingerprints: bytes
    kind: str = ALL
    legacy: LegacyRun | None = None

    @staticmethod
    def of(keys: Array, kind: str = ALL) -> RowSketch:
        return RowSketch(_lowest(fingerprints_of(keys)), kind)

    @property
    def array(self) -> Array:
        return np.frombuffer(self.fingerprints, "<u4")

    def may_hold(self, keys: Array, if_unknown: bool = True) -> Array:
        """For each key, whether its row was trained on. A full sketch knows no high ones."""
        own, asked, found = self.array, fingerprints_of(keys), np.zeros(len(keys), bool)
        if len(own):
            order = np.argsort(asked)  # a search in order stays in the cache
            asked = asked[order]
            nearest = own.take(np.searchsorted(own, asked), mode="clip")
            is_bounded = if_unknown and len(own) >= MAX_FINGERPRINTS
            found[order] = nearest <= asked if is_bounded else nearest == asked
        return found

    def union(self, other: RowSketch) -> RowSketch:
        return RowSketch(_lowest(np.concatenate([self.array, other.array])), self.kind)


Sketches = tuple[RowSketch, ...]


def fingerprints_of(keys: Array) -> Array:
    return (keys >> np.uint64(30)).astype("<u4")


def _lowest(fingerprints: Array) -> bytes:
    """`np.unique` takes twenty times as long, which shows in a short fit."""
    fingerprints.sort()
    if not (is_new := fingerprints[1:] != fingerprints[:-1]).all():
        fingerprints = np.append(fingerprints[:1], fingerprints[1:][is_new])
    return fingerprints[:MAX_FINGERPRINTS].tobytes()


def may_hold(sketches: Iterable[RowSketch], keys: Array, if_unknown: bool = True) -> Array:
    found = np.zeros(len(keys), bool)
    for sketch in sketches:
        found |= sketch.may_hold(keys, if_unknown)
    return found


def combined(records: Iterable[Sketches]) -> Sketches:
    """The sketches of several records, each once. Most variables share one record."""
    distinct = list({id(x): x for x in records}.values())
    if len(distinct) == 1:
        return distinct[0]
    return tuple(dict.fromkeys(itertools.chain.from_iterable(distinct)))


def with_sketch(sketches: Sketches, new: RowSketch) -> Sketches:
    """The record with one more sketch. Those of like size merge, so a small one costs little."""
    if new in sketches:
        return sketches
    kept = list(sketches)
    for x in reversed(sketches):
        if x.kind == new.kind and not x.legacy and len(x.fingerprints) <= 2 * len(new.fingerprints):
            kept.remove(x)
            new = x.union(new)
    return *kept, new


def merged(sketches: Sketches, kind: str) -> RowSketch:
    """One sketch for all of a kind."""
    own = [x for x in sketches if x.kind == kind and not x.legacy]
    return functools.reduce(RowSketch.union, own) if own else RowSketch(b"", kind)


def as_json(sketches: Sketches) -> list[Any]:
    rows = [x for kind in KINDS if (x := merged(sketches, kind)).fingerprints]
    runs = [x.legacy for x in sketches if x.legacy]
    return [{"kind": x.kind, "marks": _packed(x.fingerprints)} for x in rows] + [
        {"kind": "old"} | x._asdict() | {"scores": dict(x.scores)} for x in runs
    ]


def from_json(data: Sequence[Any]) -> Sketches:
    checked("Its record of rows", data, [{"kind": str}])
    return tuple(map(_sketch, data))


@functools.lru_cache(len(KINDS))  # each checkpoint of a run has the same
def _packed(fingerprints: bytes) -> str:
    """The gaps between them are small, so their high bytes, which come last, take little room."""
    gaps = np.diff(np.frombuffer(fingerprints, "<u4"), prepend=0).astype("<u4")
    planes = gaps.view("uint8").reshape(-1, 4).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def _unpacked(text: str) -> Array:
    planes = zlib.decompressobj().decompress(base64.b64decode(text), 4 * MAX_FINGERPRINTS)
    gaps = np.frombuffer(planes, "uint8").reshape(4, -1).T.copy().view("<u4")
    return gaps.cumsum().astype("<u4")


def _sketch(data: Any) -> RowSketch:
    if data["kind"] != "old":
        checked("Its record of rows", data, {"marks": str})
        return RowSketch(_lowest(_unpacked(data["marks"])), KINDS[KINDS.index(data["kind"])])
    counts = dict.fromkeys(LegacyRun._fields[:3], int)
    checked("Its earlier run", data, counts | {"scores": dict[str, float]})
    seed, steps, rows = (abs(data[name]) for name in counts)
    return RowSketch(b"", legacy=LegacyRun(seed, steps, rows, tuple(data["scores"].items())))
