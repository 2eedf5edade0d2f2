"""Reading a table whose columns are of several kinds, as one number for each cell."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from netkiln.data.cells import (
    DATE,
    DURATION,
    EXACT,
    MISSING,
    NUMBER,
    OBJECT,
    ZONED_DATE,
    Cell,
    Cells,
    meaning,
    text_of,
)
from netkiln.data.frames import Names, are_places, as_python
from netkiln.data.padding import Masked, is_list
from netkiln.data.tables import Reader, Record, distinct
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.support.arguments import listing

CATEGORY, UNUSED = "category", "unused"
KINDS = NUMBER, DATE, ZONED_DATE, DURATION, UNUSED
_ADVICE = {
    (DATE, ZONED_DATE): "Take the time zone off",
    (ZONED_DATE, DATE): "Give it its time zone",
}


class Vocabulary:
    """The categories of one column. Their ids start at 1, and any other value has 0."""

    def __init__(self, categories: tuple[str, ...]) -> None:
        self.categories = categories
        self.ids = {text: number for number, text in enumerate(categories, 1)}

    @functools.cached_property
    def by_meaning(self) -> dict[Cell, int]:
        keys = ((_key(text), number) for text, number in reversed(self.ids.items()))
        return {key: number for key, number in keys if key}

    @property
    def spellings(self) -> dict[str, int]:
        """For exports, which can only look text up: the ids, also as `str` may write a value."""
        others = dict.fromkeys(("None", "nan", "<NA>"), self.ids[""]) if "" in self.ids else {}
        for (kind, value), number in self.by_meaning.items():
            if kind == NUMBER and value.is_integer():
                others |= dict.fromkeys((text_of(value), str(value)), number)
        return others | self.ids

    def id_of(self, value: Any) -> int:
        """A number or a time is the same category in any spelling, as "007", 7 and 7.0 are."""
        if (found := self.ids.get(text := text_of(value))) is not None:
            return found
        key = _key(text) if self.by_meaning else None
        return self.by_meaning.get(key, 0) if key else 0


class MixedReader(Reader):
    """The reader of `Input(columns={name: kind})`, in which a list of categories is a kind too."""

    def __init__(self, columns: Mapping[Any, Any], missing: Any) -> None:
        super().__init__(list(columns), None, None, None)
        self.kinds: dict[Any, str] = {}
        self.vocabularies: dict[Any, Vocabulary] = {}
        for name, kind in zip(self.columns, columns.values()):
            if isinstance(kind, str) and kind not in KINDS:
                raise UsageError(
                    f"The column {name!r} of Input is a list of categories or one of "
                    f"{listing(KINDS)}, not {kind!r}."
                )
            self.kinds[name] = kind if isinstance(kind, str) else CATEGORY
            if not isinstance(kind, str):
                what = f"categories of {name!r}"
                texts = distinct(what, map(text_of, distinct(what, kind)))
                self.vocabularies[name] = Vocabulary(texts)
        if not self.needed:
            raise UsageError("Every column of the Input is unused.")
        if not isinstance(missing or {}, Mapping) or set(missing or ()) - set(self.columns):
            raise UsageError(
                "Beside a dict of columns, missing= of Input lists for some of them the words that "
                f"stand for a gap, but got {reprlib.repr(missing)}."
            )
        self._gaps = {name: distinct("missing of Input", x) for name, x in (missing or {}).items()}

    @property
    def refuses_gaps(self) -> bool:
        return False

    @property
    def settings(self) -> dict[str, Any]:
        lists = {name: x.categories for name, x in self.vocabularies.items()}
        return {"columns": self.kinds | lists} | ({"missing": self._gaps} if self._gaps else {})

    @property
    def needed(self) -> Names:
        return tuple(name for name, kind in self.kinds.items() if kind != UNUSED)

    @property
    def is_numeric(self) -> bool:
        return {NUMBER, UNUSED} >= set(self.kinds.values())

    @property
    def all_categories(self) -> Names:
        return tuple(f"{name}={x}" for name, own in self.vocabularies.items() for x in own.ids)

    def check_order(self, outer: Reader, what: str) -> None:
        super().check_order(outer, what)
        if self.all_categories != outer.all_categories:
            raise UsageError(
                f"{what} has other categories than the Input that it is called on, so their ids "
                "would differ. Build both on the same encoder."
            )

    def read(self, value: Any, what: str, dtype: str) -> Any:
        is_plain = type(value) is np.ndarray and value.dtype.kind in "biuf"
        if self.is_numeric and (is_plain or isinstance(value, Masked)):
            return value
        if record := Record.of(value, self.columns):
            return self.gather(record, what, dtype)
        if is_list(value) and Record.of(next(iter(value)), self.columns):
            return super().read(value, what, dtype)
        parts = by_place(value, what)
        if len(parts) != len(self.columns):
            raise ShapeError(
                f"{what} has {len(parts)} columns without names, but needs {len(self.columns)}: "
                f"{listing(self.columns)}."
            )
        return self.gather(Record(dict(zip(self.columns, parts)), self.columns), what, dtype)

    def gather(self, record: Record, what: str, dtype: str) -> Array:
        is_by_place = are_places(self.columns) and not record.has(self.needed)
        if is_by_place and len(record.names) == len(self.columns):  # it learned from an array
            record = Record(dict(enumerate(record.take(record.names, what))), self.columns)
        given = dict(zip(self.needed, record.take(self.needed, what)))
        is_row = not any(map(_is_column, given.values()))
        table: Array | None = None
        for place, name in enumerate(self.columns):
            if name not in given:
                continue
            column, where = given.pop(name), f"{what}, in column {name!r},"
            numbers = self._read(name, Cells(column if _is_column(column) else [column], where))
            table = np.zeros((len(self.columns), len(numbers))) if table is None else table
            if len(numbers) != table.shape[1]:
                raise ShapeError(
                    f"{where} has {len(numbers)} values, but {self.needed[0]!r} has "
                    f"{table.shape[1]}. Each column needs one value for every example."
                )
            table[place] = numbers
        assert table is not None
        return np.ascontiguousarray(table[:, 0] if is_row else table.T)

    def _read(self, name: Any, cells: Cells) -> Array:
        if vocabulary := self.vocabularies.get(name):
            return _ids(vocabulary, cells)
        return numbers_of(cells, self.kinds[name], self._gaps.get(name, ()))


def numbers_of(cells: Cells, kind: str, gaps: Iterable[str] = ()) -> Array:
    """The values of a column that must be of this kind, or missing."""
    numbers = cells.numbers()
    if cells.typed_kind == kind or (cells.typed_kind and np.isnan(numbers).all()):
        return numbers
    for value, cell in zip(cells.distinct[0], cells.meanings):
        found = cell.kind if cell.kind == MISSING else cells.typed_kind or cell.kind
        if found not in (kind, MISSING) and text_of(value) not in gaps:
            advice = _ADVICE.get((kind, found), "Convert it, or make it None")
            raise DataError(
                f"{cells.what} must hold {kind}s, but has the {found} "
                f"{reprlib.repr(_shown(value))}. {advice}."
            )
    return numbers


def by_place(value: Any, what: str) -> list[Any]:
    """The columns of a table without names, or the cells of one row."""
    if record := Record.of(value, ()):
        return record.take(record.names, what)
    array = value if isinstance(value, np.ndarray) else np.array(as_python(value), object)
    if array.ndim not in (1, 2):
        raise ShapeError(
            f"{what} must be a data frame, a dict of columns or an array of rows, but is a "
            f"{type(value).__name__} of the shape {array.shape}."
        )
    return list(array.T)


def _ids(vocabulary: Vocabulary, cells: Cells) -> Array:
    values, places = cells.distinct
    for value in values:
        if not isinstance(value, str) and meaning(value).kind == OBJECT:
            raise DataError(f"{cells.what} must hold categories, but has {reprlib.repr(value)}.")
    ids: Array = np.fromiter(map(vocabulary.id_of, values), "float64", len(values))
    is_numeric = cells.typed_kind == NUMBER and not np.isnan(values).all()
    if is_numeric and all(meaning(x).kind != NUMBER for x in vocabulary.categories):
        raise DataError(
            f"{cells.what} holds numbers, but its categories are "
            f"{listing(vocabulary.categories)}. Pass the categories themselves, not their ids."
        )
    return np.asarray(ids[places])


def _key(text: str) -> Cell | None:
    """Times and whole numbers are exact, and a fraction is the same in float32 and float64."""
    kind, number = meaning(text)
    if not abs(number) < EXACT:
        return None
    if kind != NUMBER:
        return Cell(DURATION if kind == DURATION else DATE, number)  # NumPy drops a time zone
    return Cell(kind, number if number.is_integer() else float(np.float32(number)))


def _is_column(value: Any) -> bool:
    return (
        hasattr(value, "__len__")
        and not isinstance(value, str | bytes)
        and bool(getattr(value, "ndim", 1))
    )


def _shown(value: Any) -> Any:
    return str(value) if isinstance(value, np.datetime64 | np.timedelta64) else as_python(value)
