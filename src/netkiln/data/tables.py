"""Inputs that take the columns of a table by name, and turn categories into ids."""

from __future__ import annotations

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import repeat
from typing import Any

import numpy as np

from netkiln.data.arrays import clean, numeric
from netkiln.data.frames import (
    Names,
    are_places,
    as_python,
    at_places,
    column_names,
    holds_lists,
    is_null,
    labels,
)
from netkiln.data.padding import Masked, columns_of, is_list
from netkiln.data.window_array import WindowArray
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.support.arguments import listing, real_number


class Record:
    """Values by name: a frame, a dict, a Series, a named tuple, or a list of dicts."""

    def __init__(self, source: Any, names: Iterable[Any]) -> None:
        self._source, self.names = source, Counter(iter(names))

    @staticmethod
    def of(value: Any, wanted: Iterable[Any]) -> Record | None:
        """None for what has no names. Those of a Series or a tuple count if any is `wanted`."""
        if isinstance(value, Mapping):
            return Record(value, value.keys())
        if (names := column_names(value)) is not None:
            return Record(value, names)
        if hasattr(type(value), "iloc") and any(name in value.index for name in wanted):
            return Record(value, value.index)
        if _has_fields(value, wanted):
            return Record.of(value._asdict(), ())
        if isinstance(value, list) and value and all(_has_fields(x, wanted) for x in value):
            return Record.of([row._asdict() for row in value], ())
        if isinstance(value, list | tuple) and value and all(isinstance(x, Mapping) for x in value):
            return Record(value, dict.fromkeys(name for row in value for name in row))
        return None

    def has(self, names: Iterable[Any]) -> bool:
        return all(name in self.names for name in names)

    def take(self, names: Iterable[Any], what: str) -> list[Any]:
        names = list(names)
        if absent := [name for name in names if name not in self.names]:
            raise UsageError(
                f"{what} needs {listing(absent)}, which the data lacks. It has: "
                f"{listing(self.names)}."
            )
        if repeated := [name for name in names if self.names[name] > 1]:
            raise UsageError(f"{what} needs {listing(repeated)}, which the data has twice.")
        if isinstance(self._source, list | tuple):
            return [[row.get(name) for row in self._source] for name in names]
        return [self._source[name] for name in names]


def is_nameless(value: Any) -> bool:
    """A quick test that data has no column names, as the usual arrays and tensors have none."""
    if type(value) in (list, tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OV"
    if isinstance(value, Masked):
        return not columns_of(value)
    return hasattr(type(value), "detach")


def names_in(value: Any, may_be_row: bool) -> Names:
    """The labels of a frame, or of the first in a list. A row is a Series with text for labels."""
    if isinstance(value, Masked):
        return columns_of(value)
    if isinstance(value, WindowArray):
        return names_in(value.series[0], may_be_row=False)
    if is_nameless(value):
        return ()
    first = next(iter(value)) if is_list(value) else value
    is_series = may_be_row and hasattr(type(first), "iloc") and first.ndim == 1
    is_row = is_series and all(isinstance(label, str) for label in first.index)
    return labels(first) if is_row or column_names(first) is not None else ()


def by_name(value: Any, find_names: Callable[[], Names], what: str, strict: bool = True) -> Any:
    """The value with the columns that a model knows, in their order, if both have names.

    Unless it is `strict`, a value with other names goes by place.
    """
    if is_nameless(value):
        return value
    if isinstance(value, WindowArray):
        has_names = names_in(value, may_be_row=False)
        return value.mapped(lambda x: by_name(x, find_names, what, strict)) if has_names else value
    first = next(iter(value)) if is_list(value) and not hasattr(value, "_fields") else value
    has_keys = isinstance(first, Mapping) or hasattr(type(first), "_fields")
    found = columns_of(first) if isinstance(first, Masked) else labels(first)
    if not (has_keys or found) or not (names := find_names()):
        return value
    if has_keys:
        record = Record.of(value, names)
        parts = (numeric(x, what) for x in record.take(names, what)) if record else ()
        return np.stack(list(parts), -1) if record else value
    if first is not value:
        return [by_name(example, lambda: names, what, strict) for example in value]
    is_series = getattr(value, "ndim", 2) == 1 and hasattr(type(value), "iloc")
    is_column = is_series and set(names).isdisjoint(found)
    places = places_of(names, found, what, strict and not is_column)
    return _picked(value, places) if places else value


def places_of(names: Names, found: Names, what: str, strict: bool) -> list[int]:
    """Where each of the names is among those found. Empty if the data is to be taken as it is."""
    places = {name: place for place, name in enumerate(found)}
    absent = [name for name in names if name not in places]
    if not absent:
        return [] if found == names else [places[name] for name in names]
    if not strict or are_places(names) or are_places(found):
        return []
    raise UsageError(
        f"{what} needs {listing(absent)}, which the data lacks: the model knows the columns "
        f"{listing(names)}, and got {listing(places)}. Rename them, or pass an array, which goes "
        "by place."
    )


def _picked(value: Any, places: list[int]) -> Any:
    if not isinstance(value, Masked):
        return at_places(value, places)
    is_by_column = value.valid.shape == value.values.shape
    return Masked(value.values[:, places], value.valid[:, places] if is_by_column else value.valid)


class Reader:
    """The `columns`, `categories`, `missing` and `unknown` of an `Input`."""

    def __init__(self, columns: Any, categories: Any, missing: Any, unknown: Any) -> None:
        self.columns = () if columns is None else distinct("columns of Input", columns)
        self.categories = () if categories is None else distinct("categories of Input", categories)
        self.missing, self.unknown = as_python(missing), as_python(unknown)
        self._ids = {category: number for number, category in enumerate(self.categories)}
        self._rounded: dict[str, dict[float, list[float]]] = {}
        usual = [x for x in self.categories if x not in (self.missing, self.unknown)]
        self._is_text = {isinstance(x, str) for x in usual or self.categories}
        if self.categories:
            for setting, value in (("missing", self.missing), ("unknown", self.unknown)):
                if value is not None and value not in self.categories:
                    raise UsageError(
                        f"{setting} of Input names the category that stands in, but {value!r} is "
                        "not among the categories. Add it to them."
                    )
        elif unknown is not None or not self.columns:
            raise UsageError(
                "unknown= of Input is for categories=, and missing= for those or columns=."
            )
        elif missing is not None:
            self.missing = _fills(missing, self.columns)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `Input` that were given, as plain values."""
        lists = {"columns": self.columns or None, "categories": self.categories or None}
        rules = {"missing": self.missing, "unknown": self.unknown}
        return {name: value for name, value in (lists | rules).items() if value is not None}

    @property
    def needed(self) -> Names:
        """The columns that data must have."""
        return self.columns

    @property
    def all_categories(self) -> Names:
        """What its ids stand for, in their order."""
        return self.categories

    @property
    def fills(self) -> bool:
        return self.missing is not None and not self.categories

    @property
    def refuses_gaps(self) -> bool:
        """Whether a NaN among its numbers is an error."""
        return self.missing is None and not self.categories

    def check_order(self, outer: Reader, what: str) -> None:
        """A model within another takes tensors by place, which `outer` has put in its order."""
        for setting in ("columns", "categories"):
            own, given = getattr(self, setting), getattr(outer, setting)
            if own != given and set(own) == set(given):
                raise UsageError(
                    f"{what} has the {setting} {listing(own)}, but is called on an Input with "
                    f"{listing(given)}. List them in the same order."
                )

    def read(self, value: Any, what: str, dtype: str) -> Any:
        """An array, a list of examples or `Masked`, of numbers alone."""
        if self.columns:
            if record := Record.of(value, self.columns):
                return self.gather(record, what, dtype)
            if is_list(value) and Record.of(next(iter(value)), self.columns):
                return _each(self.read, value, what, dtype)
        return self._encoded(value, what, dtype) if self.categories else self._numbers(value, what)

    def gather(self, record: Record, what: str, dtype: str) -> Array:
        parts = []
        for name, column in zip(self.columns, record.take(self.columns, what)):
            where = f"{what}, in column {name!r},"
            if self.categories:
                parts.append(numeric(self._encoded(column, where, dtype), where))
            else:
                parts.append(clean(self._complete(column, where), where, dtype))
            if parts[-1].shape != parts[0].shape:
                raise ShapeError(
                    f"{where} has the shape {parts[-1].shape}, but {self.columns[0]!r} has "
                    f"{parts[0].shape}. Each column needs one value for every example."
                )
        return np.stack(parts, -1)

    def _numbers(self, value: Any, what: str) -> Any:
        """Numbers without names, which stand in the order of the columns."""
        if isinstance(value, Masked):
            return value
        if is_list(value) and _is_sequence(first := next(iter(value))) and _is_nested(first):
            return _each(self._complete, value, what)
        return self._complete(value, what)

    def _complete(self, value: Any, what: str) -> Array:
        array = numeric(value, what, nulls=True)
        if self.missing is None and array.dtype.kind == "f" and np.isnan(array.min(initial=0)):
            place = np.argwhere(np.isnan(np.atleast_1d(array)))[0].tolist()
            raise DataError(
                f"{what} has a missing value at {place}. Fill it in, or give nk.Input a number "
                "for such places with missing=."
            )
        return array

    def _encoded(self, value: Any, what: str, dtype: str) -> Any:
        if isinstance(value, Masked):
            return self._encoded_where_valid(value, what, dtype)
        if isinstance(value, np.ndarray) and value.ndim > 1:
            return np.reshape(self._encoded(value.ravel(), what, dtype), value.shape)
        items, is_half = as_python(value), str(getattr(value, "dtype", "")) == "float16"
        if not isinstance(items, list | tuple):
            return clean(self._id(self._meant(items, is_half, what), what), what, dtype)
        if items and _is_sequence(items[0]):
            return _each(self._encoded, items, what, dtype)
        try:
            ids = np.fromiter(map(self._ids.get, items, repeat(-1)), "int64", len(items))
        except TypeError:  # one cannot be hashed
            ids = np.full(len(items), -1)
        meant: dict[float, Any] = {}
        for index in np.flatnonzero(ids < 0).tolist():
            if isinstance(item := as_python(items[index]), float):
                item = meant.get(item) or meant.setdefault(item, self._meant(item, is_half, what))
            ids[index] = self._id(item, what)
        return clean(ids, what, dtype)

    def _meant(self, item: Any, is_half: bool, what: str) -> Any:
        """The category that is the same fraction in another precision, or else the item itself."""
        if not isinstance(item, float) or item in self._ids or not _is_fraction(item):
            return item
        dtype = "float16" if is_half else "float32"
        if dtype not in self._rounded:
            groups: dict[float, list[float]] = {}
            for x in filter(_is_fraction, self.categories):
                groups.setdefault(_rounded(x, dtype), []).append(x)
            self._rounded[dtype] = groups
        narrow = _rounded(item, dtype)
        found = [x for x in self._rounded[dtype].get(narrow, ()) if narrow in (item, x)]
        if len(found) > 1:
            raise DataError(
                f"{what} has {item}, which in {dtype} is each of the categories {found}. Pass "
                "the column as float64."
            )
        return found[0] if found else item

    def _encoded_where_valid(self, batch: Masked, what: str, dtype: str) -> Masked:
        if batch.valid.shape != batch.values.shape[: batch.valid.ndim]:
            raise ShapeError(
                f"{what} has the shape {batch.values.shape}, whose first axes its mask must have, "
                f"but that has {batch.valid.shape}."
            )
        ids = np.zeros(batch.values.shape, dtype)
        ids[batch.valid] = self._encoded(batch.values[batch.valid], what, dtype)
        return Masked(ids, batch.valid)

    def _id(self, item: Any, what: str) -> int:
        is_missing = is_null(item) or (isinstance(item, float) and math.isnan(item))
        if not is_missing and not isinstance(item, str | int | float):
            raise DataError(
                f"{what} must hold strings or numbers, but holds a {type(item).__name__}."
            )
        stand_in = self.missing if is_missing else item if item in self._ids else self.unknown
        if stand_in is None:
            found = "a missing value" if is_missing else f"the unknown value {reprlib.repr(item)}"
            setting = "missing" if is_missing else "unknown"
            raise DataError(
                f"{what} has {found}. Its categories are {listing(self.categories)}. To let one "
                f"of them stand in, give it to nk.Input as {setting}=."
            )
        if not is_missing and item not in self._ids and isinstance(item, str) not in self._is_text:
            raise DataError(
                f"{what} has the {type(item).__name__} {reprlib.repr(item)}, but its categories "
                f"are {listing(self.categories)}. No value of that type could be known. Convert "
                "the column, and pass the categories themselves, not their ids."
            )
        return self._ids[stand_in]

    def check_split(self, value: Any, what: str) -> None:
        """Whole sentences, where steps belong, would pass for one sequence of unknown words."""
        if self.columns or self.unknown is None or not isinstance(items := as_python(value), list):
            return
        if all(isinstance(x, str) and x not in self._ids for x in items):
            for text in items:
                if len(words := text.split()) > 1 and any(word in self._ids for word in words):
                    raise DataError(
                        f"{what} takes a list of words for each example, but got the text "
                        f"{reprlib.repr(text)}. Split each text into its words."
                    )


def is_same_category(a: Any, b: Any) -> bool:
    """Whether they are equal, or the same fraction in two precisions."""
    if not (_is_fraction(a) and _is_fraction(b)):
        return bool(a == b)
    return any(
        a == _rounded(b, x) or b == _rounded(a, x) for x in ("float64", "float32", "float16")
    )


def _is_fraction(item: Any) -> bool:
    """Whole numbers are ids, for which being close means nothing."""
    return isinstance(item, float) and math.isfinite(item) and not item.is_integer()


def _rounded(number: float, dtype: str) -> float:
    with np.errstate(all="ignore"):
        return float(np.array(number, dtype))


def _has_fields(row: Any, wanted: Iterable[Any]) -> bool:
    return hasattr(type(row), "_fields") and any(name in row._fields for name in wanted)


def _each(read: Any, examples: Any, what: str, *settings: Any) -> list[Any]:
    return [read(x, f"{what}, in example {i},", *settings) for i, x in enumerate(examples)]


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or bool(getattr(item, "shape", ()))


def _is_nested(row: Any) -> bool:
    """Whether it may be a sequence of steps, rather than the numbers of one."""
    return not len(row) or holds_lists(row) or _is_sequence(next(iter(row)))


def distinct(setting: str, given: Any) -> tuple[Any, ...]:
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise UsageError(f"{setting} is a list, whose order counts, but got {reprlib.repr(given)}.")
    items = tuple(map(as_python, given))
    for item in items:
        if not isinstance(item, str | int | float) or item != item:
            raise UsageError(
                f"{setting} are strings or numbers, but one is {item!r}. Leave missing "
                "values out. Of an Input, missing= says what stands in for them."
            )
    repeated = [item for item, count in Counter(items).items() if count > 1]
    if repeated or not items:
        fault = f"repeats {listing(repeated)}" if repeated else "is empty"
        raise UsageError(f"{setting} lists each once, but it {fault}.")
    return items


def _fills(given: Any, columns: tuple[Any, ...]) -> tuple[float, ...]:
    """A number for each column, from one for all, a list, a dict, a Series or a one-row frame."""
    if record := Record.of(dict(given.items()) if hasattr(given, "items") else given, columns):
        found = map(as_python, record.take(columns, "missing of Input"))
        given = [x[0] if isinstance(x, list) and len(x) == 1 else x for x in found]
    values = as_python(given)
    if not isinstance(values, list | tuple):
        values = [values] * len(columns)
    if len(values) != len(columns):
        raise UsageError(
            f"missing of Input is a number, or one for each of the {len(columns)} columns, but "
            f"has {len(values)}."
        )
    return tuple(real_number("missing of Input", value) for value in values)
