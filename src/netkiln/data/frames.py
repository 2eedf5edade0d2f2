"""The tables and columns of pandas, Polars and Arrow, told apart without importing any of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Names: TypeAlias = tuple[Any, ...]
"""The labels of columns, in order, as a file can hold them. Empty where none are known."""


def column_names(value: Any) -> Sequence[Any] | None:
    """Those of a data frame, an Arrow table or a structured array. Anything else has None."""
    if isinstance(value, np.ndarray | np.void):
        return value.dtype.names
    if not hasattr(value, "__array__"):
        return None
    # Arrow has both attributes. The type is asked, since pandas offers its labels as attributes.
    attribute = next((x for x in ("column_names", "columns") if hasattr(type(value), x)), None)
    return list(getattr(value, attribute)) if attribute else None


def labels(value: Any) -> Names:
    """Those of a frame's columns, or of a pandas Series. Any that repeat tell nothing apart."""
    found = column_names(value)
    if found is None:
        found = value.index if hasattr(type(value), "iloc") else ()
    names = tuple(x if isinstance(x, str | int) else str(x) for x in map(_plain, found))
    return names if len(set(names)) == len(names) else ()


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic) else label


def are_places(names: Names) -> bool:
    """Whether they are 0, 1, 2, ..., as pandas calls columns that were given no names."""
    return names == tuple(range(len(names)))


def displaced(names: Names, others: Names) -> bool:
    """Whether some name is in both, but in another place."""
    places = {name: place for place, name in enumerate(others)}
    return any(places.get(name, place) != place for place, name in enumerate(names))


def at_places(value: Any, places: list[int]) -> Any:
    """These columns of a frame, or these items of a Series, as the same kind of thing."""
    if hasattr(type(value), "iloc"):
        return value.take(places, axis=value.ndim - 1)
    found = column_names(value) or ()
    names = [found[place] for place in places]
    return value.select(names) if hasattr(value, "select") else value[names]


def mixed_columns(value: Any) -> list[tuple[Any, Any]]:
    """The names and columns of a frame that NumPy should not convert whole.

    It would make objects of nullable columns, and numbers of dates and nulls.
    """
    names = column_names(value)
    if names is None:
        return []
    if not hasattr(type(value), "iloc"):
        return [(name, value[name]) for name in names]
    dtypes = set(value.dtypes)
    is_plain = len(dtypes) == 1 and all(isinstance(x, np.dtype) and x.kind != "O" for x in dtypes)
    return [] if is_plain else list(value.items())


def has_nulls(column: Any) -> bool:
    """Whether it marks values as missing apart from the values themselves."""
    if isinstance(column, np.ndarray):
        return hasattr(column, "mask") and bool(np.ma.is_masked(column))
    if hasattr(type(column), "null_count") and hasattr(column, "__array__"):
        count = column.null_count
        return bool(count() if callable(count) else count)
    is_nullable = hasattr(getattr(column, "dtype", None), "na_value")
    return is_nullable and bool(column.isna().any())


def is_null(item: Any) -> bool:
    """Whether it is None, or the NA or NaT of pandas."""
    return item is None or type(item).__name__ in ("NAType", "NaTType")


def holds_lists(column: Any) -> bool:
    """Whether its type allows a whole sequence in each row."""
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype.kind == "O" and column.ndim == 1
    arrow_type = getattr(dtype, "pyarrow_dtype", getattr(column, "type", None))
    return hasattr(dtype, "inner") or hasattr(arrow_type, "value_field")


def as_python(value: Any) -> Any:
    """An array, a column or one of their items as lists, numbers and strings."""
    for method in ("as_py", "to_pylist", "to_list", "tolist"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    return value
