"""The tables and columns of pandas, Polars and Arrow, told apart without importing any of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


def column_names(value: Any) -> Sequence[Any] | None:
    """Those of a data frame, an Arrow table or a structured array. Anything else has None."""
    if isinstance(value, np.ndarray | np.void):
        return value.dtype.names
    if not hasattr(value, "__array__"):
        return None
    # Arrow has both attributes. The type is asked, since pandas offers its labels as attributes.
    attribute = next((x for x in ("column_names", "columns") if hasattr(type(value), x)), None)
    return list(getattr(value, attribute)) if attribute else None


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
