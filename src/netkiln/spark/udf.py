"""A function on Arrow arrays as a column. Before 4.1 Spark has only functions on pandas for that.

On its way through pandas null and NaN become one, and a timestamp loses its zone. So there each
leaf of a struct travels alone, beside a flag for nulls, and a timestamp as a number.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import pyarrow
from pyspark.sql import Column, functions, types
from pyspark.sql.pandas.functions import pandas_udf
from pyspark.sql.pandas.types import to_arrow_type


def arrow_columns(
    function: Callable[[Iterator[Any]], Iterator[Any]],
    given: Column,
    kind: types.DataType,
    result: types.StructType,
) -> list[Column]:
    """`function` maps batches of the struct `given`, of that `kind`, to structs of these columns.

    They hold doubles, or arrays of them, and no null.
    """
    if arrow_udf := getattr(functions, "arrow_udf", None):

        def predict(batches: Iterator[pyarrow.Array]) -> Iterator[pyarrow.Array]:
            return function(batches)

        found = arrow_udf(predict, result)(given)
        return [found[name] for name in result.names]

    def through_pandas(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for batch in function(_rebuilt((x[name] for name in x), kind) for x in frames):
            yield pyarrow.RecordBatch.from_struct_array(batch).to_pandas()

    through_pandas.__name__ = "predict"  # as the plan shows it
    leaves = functions.struct(*(x.alias(f"_{i}") for i, x in enumerate(_leaves(given, kind))))
    udf: Any = pandas_udf  # its stubs know no iterator of frames
    found = udf(through_pandas, result)(leaves)
    return [_nan_for_null(found[field.name], field.dataType) for field in result]


def _nan_for_null(column: Column, kind: types.DataType) -> Column:
    if isinstance(kind, types.ArrayType):
        return functions.transform(column, lambda x: _nan_for_null(x, kind.elementType))
    return functions.coalesce(column, functions.lit(math.nan))


def _leaves(column: Column, kind: types.DataType) -> Iterator[Column]:
    yield _has_null(column, kind)
    if isinstance(kind, types.StructType):
        for field in kind:
            yield from _leaves(column.getField(field.name), field.dataType)
    else:
        yield functions.unix_micros(column) if isinstance(kind, types.TimestampType) else column


def _has_null(column: Column, kind: types.DataType) -> Column:
    if isinstance(kind, types.ArrayType):
        return column.isNull() | functions.exists(column, lambda x: _has_null(x, kind.elementType))
    return column.isNull()


def _rebuilt(leaves: Iterator[Any], kind: types.DataType) -> Any:
    has_null = pyarrow.array(next(leaves).to_numpy(bool))
    if isinstance(kind, types.StructType):
        parts = [_rebuilt(leaves, field.dataType) for field in kind]
        return pyarrow.StructArray.from_arrays(parts, kind.names, mask=has_null)
    series = next(leaves)
    is_text = isinstance(kind, types.StringType)
    values = pyarrow.array(
        series.to_numpy(object if is_text else None), from_pandas=has_null.true_count > 0
    )
    if isinstance(kind, types.TimestampType):
        return values.cast("int64").cast(pyarrow.timestamp("us", "UTC"))
    return values.cast(to_arrow_type(kind))
