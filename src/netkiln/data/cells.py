"""A column as users hold it, read as numbers, times or text, whatever its dtype says."""

from __future__ import annotations

import datetime as dt
import functools
import math
import re
from collections.abc import Sequence
from numbers import Complex, Number, Real
from typing import Any, NamedTuple

import numpy as np

from netkiln.data.frames import as_python, is_null
from netkiln.errors import DataError
from netkiln.ir.graph import Array

NUMBER, DATE, ZONED_DATE, DURATION = "number", "date", "zoned date", "duration"
TEXT, MISSING, OBJECT = "text", "missing", "object"
EXACT = 2**53
"""A float64 holds every whole number below it."""

_GAPS = {"", "na", "n/a", "nan", "nat", "<na>", "#n/a", "null", "none", "?", "-", "."}
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_CLOCK = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?|(-?\d+) days?")
_EPOCH = dt.datetime(1970, 1, 1)


class Cell(NamedTuple):
    """What a value stands for. Times are seconds, and dates count them from 1970, in UTC."""

    kind: str
    number: float = math.nan


class Cells:
    """The values of one column. Only the distinct ones are ever looked at in Python."""

    def __init__(self, column: Any, what: str) -> None:
        self.what = what
        """What errors call the column."""
        dtype = getattr(column, "dtype", getattr(column, "type", None))
        type_name = str(dtype).lower()
        self.is_categorical = type_name.startswith(("categor", "enum", "dictionary"))
        self._is_zoned = _has_zone(dtype)
        if self._is_zoned and hasattr(dtype, "tz") and hasattr(type(column), "iloc"):
            column = column.dt.tz_convert(None)  # NumPy would make an object of each
        self._values = _flat(column, type_name.startswith(("float", "double")))
        self.array = self._values if isinstance(self._values, np.ndarray) else None
        """The values, if NumPy has a dtype of numbers or times for them."""
        if self.array is not None and self.array.dtype.kind == "c":
            raise DataError(f"{what} holds complex numbers. Pass their parts as two columns.")

    def __len__(self) -> int:
        return len(self._values)

    @functools.cached_property
    def distinct(self) -> tuple[list[Any], Array]:
        """Each value once, and for each row the place of its own among them."""
        if self.array is not None:
            values, places = np.unique(self.array, return_inverse=True)
            return list(values), places
        items: Sequence[Any] = self._values
        try:
            found = dict.fromkeys(items)
        except TypeError:  # lists and dicts, of which only the type matters
            items = [x if _is_hashable(x) else type(x) for x in items]
            found = dict.fromkeys(items)
        numbers = dict(zip(found, range(len(found))))
        return list(found), np.fromiter(map(numbers.__getitem__, items), "int64", len(items))

    @functools.cached_property
    def meanings(self) -> list[Cell]:
        """What each distinct value stands for."""
        return list(map(meaning, self.distinct[0]))

    @property
    def typed_kind(self) -> str | None:
        """The kind that the dtype of `array` gives all values."""
        if self.array is None:
            return None
        date = ZONED_DATE if self._is_zoned else DATE
        return {"M": date, "m": DURATION}.get(self.array.dtype.kind, NUMBER)

    def numbers(self) -> Array:
        """The number of each row as float64, and NaN where it has none."""
        if self.array is None:
            return np.array([x.number for x in self.meanings], "float64")[self.distinct[1]]
        return _seconds(self.array) if self.array.dtype.kind in "Mm" else self.array.astype("f8")


def meaning(value: Any) -> Cell:
    if isinstance(value, str | bytes):
        return _parsed(text_of(value).strip())
    if is_null(value):
        return Cell(MISSING)
    if isinstance(value, np.datetime64 | np.timedelta64):
        kind, number = DATE if value.dtype.kind == "M" else DURATION, float(_seconds(value))
    elif isinstance(value, Real | np.bool_) or (
        isinstance(value, Number) and not isinstance(value, Complex)  # a Decimal
    ):
        kind, number = NUMBER, float(value)  # type: ignore[arg-type]
    elif isinstance(value, dt.datetime):
        is_zoned = value.utcoffset() is not None
        start = _EPOCH.replace(tzinfo=dt.UTC) if is_zoned else _EPOCH
        kind, number = ZONED_DATE if is_zoned else DATE, (value - start).total_seconds()
    elif isinstance(value, dt.date):
        kind, number = DATE, (value - _EPOCH.date()).total_seconds()
    elif isinstance(value, dt.timedelta):
        kind, number = DURATION, value.total_seconds()
    elif isinstance(value, dt.time):
        return _parsed(value.replace(tzinfo=None).isoformat())
    elif hasattr(type(value), "to_timestamp"):  # a period of pandas
        return meaning(value.to_timestamp())
    else:
        return Cell(OBJECT if isinstance(value, type | tuple) else TEXT)
    return Cell(MISSING) if math.isnan(number) else Cell(kind, number)


def text_of(value: Any) -> str:
    """A value as a category. 3 and 3.0 are both "3", and a missing one is empty."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    kind, number = meaning(value)
    if kind == MISSING:
        return ""
    if isinstance(value, np.timedelta64):  # its own text names its unit
        return str(dt.timedelta(seconds=number))
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if is_whole else value)


def _parsed(text: str) -> Cell:
    if (word := text.lower()) in _GAPS:
        return Cell(MISSING)
    if word in ("true", "false"):
        return Cell(NUMBER, float(word == "true"))
    if _NUMBER.fullmatch(word):
        return Cell(NUMBER, float(word))
    if _DATE.match(word):
        try:
            return meaning(dt.datetime.fromisoformat(text.replace(" UTC", "Z")))
        except ValueError:
            return Cell(TEXT)
    if found := _CLOCK.fullmatch(word):
        units = zip(found.groups("0"), (86400, 3600, 60, 1, 86400))
        return Cell(DURATION, sum(float(count) * unit for count, unit in units))
    return Cell(TEXT)


def _seconds(times: Any) -> Array:
    """Through microseconds, so that a time gives the same number in every unit."""
    ticks = np.asarray(times).astype(f"{times.dtype.kind}8[us]")
    return np.where(np.isnat(ticks), np.nan, ticks.view("int64") / 1e6)


def _flat(column: Any, is_float: bool) -> Any:
    """An array of numbers or times, or else a list of Python's values."""
    if isinstance(column, list | tuple):
        return column
    if not hasattr(column, "__array__"):
        return list(column)
    array = column if isinstance(column, np.ma.MaskedArray) else np.asarray(column)
    is_typed = type(array) is np.ndarray and array.ndim == 1 and array.dtype.kind in "biufcMm"
    if is_typed and array.dtype.kind == "f" and not is_float and (abs(array) >= EXACT).any():
        return as_python(column)  # for the sake of a gap, NumPy has rounded long integers
    return array if is_typed else array.tolist()


def _has_zone(dtype: Any) -> bool:
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    return getattr(dtype, "tz", getattr(dtype, "time_zone", None)) is not None


def _is_hashable(value: Any) -> bool:
    return type(value).__hash__ is not None and not isinstance(value, tuple)
