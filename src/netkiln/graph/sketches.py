"""The record of the rows that weights were trained on, so that none is held out for validation.

A row is known by its key, a hash of its content. The record is a few membership sketches, each a
set of short fingerprints of keys. A validation split takes the lowest keys, so one threshold says
which rows a run has held out, whatever their order.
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

MAX_FINGERPRINTS, MAX_SKETCHES = 4096, 4
FINGERPRINT_VALUES = 2**20
"""A full sketch has one false positive in 256 rows. So few bits give no row away."""


class LegacyRun(NamedTuple):
    """A run of release 0.1, which held out the start of a permutation of the rows by its seed.

    Its file does not say whether it held out any, nor how many. The next `fit` settles that.
    """

    seed: int
    steps_per_epoch: int = 0
    rows: int = 0
    """How many it trained on, if it was saved within an epoch."""
    digest: int | None = None
    fraction: float = 1.0


class RowSketch(NamedTuple):
    """A membership sketch of some rows that were trained on."""

    fingerprints: bytes
    """The last bits of their keys, sorted."""
    is_complete: bool
    """Whether it has every row. Otherwise it is a sample, which serves to recognize the data."""
    floor: int = 0
    """Rows with a lower key were held out, unless an earlier sketch has them."""
    legacy: LegacyRun | None = None
    is_by_input: bool = False
    """Whether its keys are those of each of several inputs, for the cuts that take only one."""

    @staticmethod
    def of(keys: Array, is_complete: bool = True, **others: Any) -> RowSketch:
        if len(keys) > MAX_FINGERPRINTS:
            keys, is_complete = keys[sample_places(len(keys))], False
        fingerprints = _distinct((keys % FINGERPRINT_VALUES).astype("<u4"))
        return RowSketch(fingerprints.tobytes(), is_complete, **others)

    @property
    def array(self) -> Array:
        return np.frombuffer(self.fingerprints, "<u4")

    def may_hold(self, keys: Array) -> Array:
        """For each key, whether its row may have been trained on."""
        is_present, above = np.zeros(FINGERPRINT_VALUES, bool), keys >= self.floor
        is_present[self.array % FINGERPRINT_VALUES] = True
        hits = above & is_present[(keys % FINGERPRINT_VALUES).astype("int32")]
        chance = above.sum() * len(self.array) / FINGERPRINT_VALUES
        is_known = len(np.unique(keys[hits])) > chance + 5 * math.sqrt(chance) + 3
        return above if is_known and not self.is_complete else hits

    def union(self, other: RowSketch) -> RowSketch:
        return RowSketch.of(
            _distinct(np.concatenate([self.array, other.array])),
            self.is_complete and other.is_complete,
            floor=min(self.floor, other.floor),
            legacy=other.legacy or self.legacy,
            is_by_input=self.is_by_input,
        )


Sketches = tuple[RowSketch, ...]


def _distinct(keys: Array) -> Array:
    """`np.unique` takes twenty times as long, which shows in a short fit."""
    keys = np.sort(keys)
    return np.append(keys[:1], keys[1:][keys[1:] != keys[:-1]])


def sample_places(count: int) -> Array:
    """The evenly spaced places, among `count` rows, of as many as a sketch holds."""
    return np.linspace(0, count - 1, min(count, MAX_FINGERPRINTS)).round().astype("int64")


def combined(records: Iterable[Sketches]) -> Sketches:
    """The sketches of several records, each once. Most variables share one record."""
    distinct = {id(x): x for x in records}
    return tuple(dict.fromkeys(itertools.chain.from_iterable(distinct.values())))


def with_sketch(sketches: Sketches, new: RowSketch) -> Sketches:
    """The record with one more sketch. Two merge if that loses nothing, or to bound the number."""
    seed = new.legacy.seed if new.legacy else None
    kept = [x for x in sketches if not (x.legacy and x.legacy.seed == seed)]
    for index, x in enumerate(kept):
        if x[1:] == new[1:] and (len((both := x.union(new)).array) < MAX_FINGERPRINTS or x == new):
            return *kept[:index], both, *kept[index + 1 :]
    kept.append(new)
    while len(kept) > MAX_SKETCHES:
        older = itertools.combinations(range(len(kept) - 1), 2)
        pairs = ((a, b) for a, b in older if kept[a].is_by_input == kept[b].is_by_input)
        a, b = min(pairs, key=lambda pair: abs(kept[pair[0]].floor - kept[pair[1]].floor))
        kept[a] = kept[a].union(kept.pop(b))
    return tuple(kept)


def as_json(sketches: Sketches) -> list[Any]:
    return [
        {"marks": _packed(x.array), "complete": x.is_complete, "floor": x.floor}
        | ({"old": list(x.legacy)} if x.legacy else {})
        | ({"by_input": True} if x.is_by_input else {})
        for x in sketches
    ]


def from_json(data: Sequence[Any]) -> Sketches:
    checked("Its record of rows", data, [{"marks": str, "complete": bool, "floor": int}])
    return tuple(map(_sketch, data))


def _packed(fingerprints: Array) -> str:
    """The gaps between them are small, so their high bytes, which come last, take no room."""
    planes = np.diff(fingerprints, prepend=0).astype("<u4").view("uint8").reshape(-1, 4).T
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


def _unpacked(text: str) -> Array:
    planes = zlib.decompressobj().decompress(base64.b64decode(text), 4 * MAX_FINGERPRINTS)
    return np.frombuffer(planes, "uint8").reshape(4, -1).T.copy().view("<u4").cumsum()


def _sketch(data: Any) -> RowSketch:
    legacy = data.get("old")
    if legacy is not None:
        kind = tuple[int, int, int, int | None, float]
        legacy = LegacyRun(*checked("Its earlier run", tuple(legacy), kind))
    keys = _unpacked(data["marks"])
    floor, is_by_input = max(data["floor"], 0), bool(data.get("by_input"))
    return RowSketch.of(keys, data["complete"], floor=floor, legacy=legacy, is_by_input=is_by_input)
