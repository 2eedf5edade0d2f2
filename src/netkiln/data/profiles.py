"""Telling from its training rows what each column of a table is."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from netkiln.data.cells import MISSING, NUMBER, OBJECT, TEXT, Cells, meaning, text_of
from netkiln.data.mixed import CATEGORY, UNUSED, numbers_of
from netkiln.errors import DataError
from netkiln.ir.graph import Array

CONSTANT, ROW_NUMBERS = "it has one value", "it has a new whole number in every row, as an id has"
FREE_TEXT, OBJECTS = "it is free text or an id", "it holds lists or other objects"

MOST_WORDS, LEAST_NUMBERS = 3, 20
"""Among so many distinct numbers or times, so few words are taken to mark gaps."""
LEAST_REPEATS, LEAST_REPEATS_IN_TEXT = 2, 5
"""A rarer category could only be learned by heart. In free text some repeat by chance."""
LEAST_COVERED = 0.1
"""Of the rows of such text, the share that its frequent values must fill for it to count."""
CHANCE_REPEATS = 16
"""Measurements that lay as close together would have repeated about so often."""
NEARLY_ALL = 0.95
"""The share of an id's values that differ, as a table may have a few rows twice."""
YEARS = 1500, 2200
_ID_NAME = re.compile(r"(.* )?(id|key)|(row )?index|row( ?names?| number)?|unnamed 0")
_MEASURE_NAME = re.compile(
    r"\b(year|yr|season|quarter|month|week|day|date|(date)?time|timestamp|ts|hour|minute|second|"
    r"epoch|period|step|age|price|cost|amount|count|score|rank)s?\b"
)
_FORMATTED = re.compile(
    r"[-+<>$€£¥ ]*\d+([,.' ]\d{3})*([.,]\d+)? ?[+%$€£]?"
    r"|(\d{1,4}[-/.]\d\d?[-/.]|\d\d?[- ][a-z]{3,9}[- ]|[a-z]{3,9} \d\d?, )\d{1,4}( .*)?",
    re.IGNORECASE,
)
_CODE = re.compile(r"\s*0\d+\s*")


class Profile(NamedTuple):
    """One column: its kind, and what goes with that kind."""

    kind: str
    categories: tuple[str, ...] = ()
    numbers: Array | None = None
    gaps: tuple[str, ...] = ()
    """Words among its numbers, which stand for a missing one."""
    reason: str = ""
    """Why it is unused."""
    misread: str = ""
    """A number or a date in it that counts as a word, since its format is not plain."""


def profile(name: Any, cells: Cells, kind: str | None) -> Profile:
    """What a column is, unless the user has given its `kind`."""
    if kind == UNUSED:
        return Profile(UNUSED)
    if kind == CATEGORY:
        return _categorical(cells, is_forced=True)
    found, gaps = (kind, ()) if kind else kind_of(cells)
    if found == OBJECT:
        return Profile(UNUSED, reason=OBJECTS)
    if found == TEXT:
        return _categorical(cells, is_forced=False)._replace(misread=_formatted(cells))
    numbers = numbers_of(cells, found, gaps)
    if np.isnan(numbers).all() or (numbers == numbers[0]).all():
        return Profile(UNUSED, reason=CONSTANT)
    if not kind and found == NUMBER and is_id(name, cells, numbers):
        return Profile(UNUSED, numbers=numbers, reason=ROW_NUMBERS)
    misread = next((word for word in gaps if any(map(str.isdigit, word))), "")
    return Profile(found, numbers=numbers, gaps=gaps, misread=misread)


def kind_of(cells: Cells) -> tuple[str, tuple[str, ...]]:
    """What its values are, and the words among them that stand for a gap."""
    if cells.typed_kind:
        is_category = cells.is_categorical and cells.typed_kind == NUMBER
        return TEXT if is_category else cells.typed_kind, ()
    if cells.is_categorical:
        return TEXT, ()
    kinds, words = Counter[str](), list[str]()
    for value in cells.distinct[0]:
        kind = meaning(value).kind
        if kind == OBJECT:
            return OBJECT, ()
        words += [text_of(value)] if kind == TEXT else []
        is_code = kind == NUMBER and isinstance(value, str) and _CODE.fullmatch(value)
        if len(words) > MOST_WORDS or is_code:  # a leading zero, as of a postal code
            return TEXT, ()
        kinds[kind] += 1
    del kinds[MISSING], kinds[TEXT]
    if not kinds or (words and kinds.total() < LEAST_NUMBERS):
        return TEXT if words else NUMBER, ()
    if len(kinds) > 1 and all(kind.endswith("date") for kind in kinds):
        raise DataError(
            f"{cells.what} has dates with and without a time zone. Give all or none one."
        )
    return (TEXT, ()) if len(kinds) > 1 else (next(iter(kinds)), tuple(sorted(words)))


def _categorical(cells: Cells, is_forced: bool) -> Profile:
    values, places = cells.distinct
    counts = Counter[str]()
    for value, count in zip(values, np.bincount(places).tolist()):
        counts[text_of(value)] += count
    if len(counts) == 1:
        return Profile(UNUSED, reason=CONSTANT)
    present = len(cells) - counts[""]
    is_text = not is_forced and len(counts.keys() - {""}) > present / 2
    is_large = is_text and present > LEAST_NUMBERS
    least = 1 if is_forced else LEAST_REPEATS_IN_TEXT if is_large else LEAST_REPEATS
    kept = sorted(text for text, count in counts.items() if count >= least)
    if is_text and sum(counts[text] for text in kept if text) < LEAST_COVERED * present:
        return Profile(UNUSED, reason=FREE_TEXT)
    return Profile(CATEGORY, tuple(kept))


def _formatted(cells: Cells) -> str:
    """The first of its words, if it has many values and all are like "$1,200" or "3/14/2021"."""
    if cells.is_categorical or len(values := cells.distinct[0]) < LEAST_NUMBERS:
        return ""
    words = (text_of(x).strip() for x in values if meaning(x).kind == TEXT)
    first = next(words, "")
    return first if _FORMATTED.fullmatch(first) and all(map(_FORMATTED.fullmatch, words)) else ""


def copied_ids(columns: Iterable[tuple[Any, Cells]], given: Container[Any]) -> dict[Any, Profile]:
    """The ids that repeat only where whole rows do, as after oversampling. None is of `given`."""
    rows: Any = 0
    counts, ids, distinct = {}, {}, 0
    for name, cells in columns:
        values, places = cells.distinct
        found, rows = np.unique(rows * len(values) + places, return_inverse=True)
        counts[name], distinct = len(values), len(found)
        if distinct >= NEARLY_ALL * len(cells):
            return {}  # most tables end here, after a few columns
        if name not in given and len(values) >= NEARLY_ALL * distinct > LEAST_NUMBERS:
            once = Cells(values if cells.array is None else np.array(values), cells.what)
            if (reason := profile(name, once, None).reason) in (FREE_TEXT, ROW_NUMBERS):
                ids[name] = Profile(UNUSED, reason=reason)
    ids = {name: x for name, x in ids.items() if counts[name] >= NEARLY_ALL * distinct}
    # Where the other columns could not tell the rows apart, it is a category of many values.
    return ids if math.prod(counts[name] for name in counts.keys() - ids) >= distinct else {}


def is_id(name: Any, cells: Cells, numbers: Array) -> bool:
    """Whole numbers that do not repeat, and are named as ids or were counted off."""
    words = _words(name) if isinstance(name, str) else ""
    if len(np.unique(first := numbers[:1000], equal_nan=False)) < NEARLY_ALL * len(first):
        return False  # most columns end here, unsorted
    values = np.sort(numbers[~np.isnan(numbers)])
    if len(values) < 2 or np.isinf(values).any() or (values % 1).any():
        return False
    if _ID_NAME.fullmatch(words):
        return bool(len(np.unique(values)) >= NEARLY_ALL * len(values))
    is_float = cells.array is not None and cells.array.dtype.kind == "f"
    is_symbol = len(words) == 1 and name.islower()  # as t and x are, but not R's X
    if is_symbol or _MEASURE_NAME.search(words) or (is_float and not isinstance(name, str)):
        return False
    return _are_counted_off(values)


def _words(name: str) -> str:
    """Of userId, user_id and User.ID alike, "user id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _are_counted_off(values: Array) -> bool:
    """Whether sorted whole numbers go up by ones, but for rows that were split off."""
    steps = np.diff(values)
    if not steps.all() or len(values) <= CHANCE_REPEATS * np.median(steps):
        return False
    return bool(steps.min() == 1 and not YEARS[0] <= values[0] <= values[-1] <= YEARS[1])
