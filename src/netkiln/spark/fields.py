"""From the columns of a DataFrame to arrays: chosen on the driver, decoded on the executors."""

from __future__ import annotations

import itertools
import math
import os
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow
from pyarrow import compute
from pyspark.sql import Column, DataFrame, functions, types

from netkiln.data.arrays import clean
from netkiln.data.cells import DATE
from netkiln.data.mixed import MixedReader
from netkiln.data.ports import InputPort, TargetPort
from netkiln.data.tables import Reader
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.support.arguments import listing
from netkiln.support.disk import explained

Shape: TypeAlias = tuple[int | None, ...]

_TIMES = types.DateType, types.TimestampType, types.TimestampNTZType, types.DayTimeIntervalType
_CELLS = types.NumericType, types.BooleanType, types.StringType, *_TIMES


class Field(NamedTuple):
    """One array. A row must fit the first of `shapes` that any row fits."""

    columns: tuple[str, ...]
    purpose: str
    shapes: tuple[Shape, ...] = ((),)
    dtype: str | None = None
    reader: Reader | None = None
    """That of an input which takes several columns by name, or categories."""
    classes: tuple[Any, ...] = ()
    """The labels of a target, which become their numbers."""

    @property
    def label(self) -> str:
        return f"The column{'s' if self.columns[1:] else ''} {listing(self.columns)}"

    @property
    def is_record(self) -> bool:
        return self.reader is not None and self.columns == tuple(map(str, self.reader.needed))


def input_fields(model: Model, frame: DataFrame, features: str) -> list[Field]:
    """A lone input is in the column `features`, and several are in columns of their names."""

    def field(port: InputPort) -> Field:
        own = features if len(network_of(model).ports) == 1 else port.name
        reader = port.reader
        named = tuple(map(str, reader.needed if reader else port.columns))
        is_raw = isinstance(reader, MixedReader) and not reader.is_numeric
        by_name = named and (is_raw or set(named) <= set(frame.columns) or own not in frame.columns)
        hint = " (featuresCol)" if own == features and not by_name else ""
        purpose = f"the input {port.name!r}{hint}"
        columns = named if by_name else (own,)
        if by_name and not (reader and reader.columns):  # the model has learned their names
            rules = map(
                (reader.settings if reader else {}).get, ("categories", "missing", "unknown")
            )
            reader = Reader(port.columns, *rules)
        return Field(columns, purpose, (port.type.shape[1:],), port.type.dtype, reader)

    return list(map(field, network_of(model).ports))


def target_fields(
    targets: Sequence[TargetPort], label: str, classes: tuple[Any, ...]
) -> list[Field]:
    """A target has the shape of its output, or that without C."""

    def field(target: TargetPort) -> Field:
        sizes = target.output.sizes
        shapes = target.output.shape[1:], tuple(sizes[axis] for axis in target.positions[1:])
        if len(targets) == 1:
            return Field((label,), "the target (labelCol)", shapes, classes=classes)
        return Field((target.name,), f"the target {target.name!r}", shapes)

    return list(map(field, targets))


def leave_categories_to_fields(model: Model) -> None:
    """For a worker's own copy of the model, whose inputs arrive as ids already."""
    for port in network_of(model).ports:
        if isinstance(port.reader, MixedReader) or (port.reader and port.reader.categories):
            port.reader = None


def selected(frame: DataFrame, field: Field) -> Column:
    """The field as one column that Arrow can carry. A sparse vector stays sparse."""
    columns = [_column(frame, name, field).alias(name) for name in field.columns]
    return functions.struct(*columns) if field.is_record else columns[0]


def numbered(columns: Sequence[Column]) -> list[Column]:
    """Two fields may come from one column, but Arrow needs names that differ."""
    return [column.alias(f"_{number}") for number, column in enumerate(columns)]


def refuse_connect(value: object) -> None:
    """Of a session or a DataFrame."""
    if any(x.__module__.startswith("pyspark.sql.connect") for x in type(value).__mro__):
        raise UsageError(
            "netkiln.spark does not work over Spark Connect: it needs the driver's own session. "
            "Start one with SparkSession.builder.master(...) or spark-submit, without .remote(...) "
            "or SPARK_REMOTE. On Databricks, use a cluster in dedicated access mode."
        )


def checked_frame(frame: object) -> DataFrame:
    refuse_connect(frame)
    if not isinstance(frame, DataFrame):
        raise UsageError(f"Expected a Spark DataFrame, but got a {type(frame).__name__}.")
    return frame


def typed_column(frame: DataFrame, name: str, purpose: str) -> tuple[Column, types.DataType]:
    if (names := frame.columns).count(name) != 1:
        raise UsageError(
            f"The DataFrame has {'more than one' if name in names else 'no'} column "
            f"{name!r}, for {purpose}. Its columns are: {listing(names)}."
        )
    return frame["`" + name.replace("`", "``") + "`"], frame.schema[name].dataType


def cells(frame: DataFrame, name: str, purpose: str) -> Column:
    """A column of a raw table, which has one plain value in each row."""
    column, kind = typed_column(frame, name, purpose)
    if isinstance(kind, types.DecimalType | types.NullType):
        return column.cast("double")
    if not isinstance(kind, _CELLS):
        raise UsageError(
            f"The column {name!r}, for {purpose}, must hold numbers, strings, bools, dates or "
            f"durations, but is {kind.simpleString()}. Leave it out, or give each part a column."
        )
    return column


def _column(frame: DataFrame, name: str, field: Field) -> Column:
    column, kind = typed_column(frame, name, field.purpose)
    if isinstance(field.reader, MixedReader) and field.is_record:
        if field.reader.kinds.get(name) == DATE and isinstance(kind, types.TimestampType):
            return column.cast("timestamp_ntz")  # Spark gives the session's zone to one without
        return cells(frame, name, field.purpose)
    if field.classes:
        return cells(frame, name, field.purpose)
    if isinstance(kind, types.UserDefinedType) and kind.simpleString() == "vector":
        return functions.unwrap_udt(column)
    element, doubles = kind, "double"
    while isinstance(element, types.ArrayType):
        element, doubles = element.elementType, f"array<{doubles}>"
    takes_text = bool(field.reader and field.reader.categories)
    is_text = takes_text and isinstance(element, types.StringType)
    if not is_text and not isinstance(element, types.NumericType | types.BooleanType):
        raise UsageError(
            f"The column {name!r}, for {field.purpose}, must hold vectors, numbers or arrays of "
            f"numbers, but is {kind.simpleString()}. Convert it first, as StringIndexer does text."
        )
    return column.cast(doubles) if isinstance(element, types.DecimalType) else column


_SPARSE = 0


class FlatRows(NamedTuple):
    """The values of all rows in one flat array, and a line with the sizes of each row."""

    values: Array
    sizes: Array

    def examples(self, shape: Shape) -> Array | list[Array]:
        """One array or, if an axis may vary, a list. Nothing is copied."""
        if None not in shape:
            return self.values.reshape(-1, *map(int, shape))  # type: ignore[arg-type]
        spans = itertools.pairwise([0, *self.sizes.prod(1).cumsum().tolist()])
        return [self.values[a:b].reshape(own) for (a, b), own in zip(spans, self.sizes.tolist())]


class Decoder:
    """Reads one field, batch after batch. The first row settles which of its shapes it has."""

    def __init__(self, field: Field) -> None:
        self.field, self.shape, self._is_settled = field, field.shapes[0], False

    def __call__(self, column: Any) -> FlatRows:
        field = self.field
        if field.classes:
            values, sizes = self._flattened(self._class_numbers(column))
        elif field.reader and (field.is_record or field.reader.categories):
            values, sizes = self._read(column)
        elif pyarrow.types.is_struct(column.type):
            return self._vectors(column)
        else:
            values, sizes = self._flattened(column)
        return FlatRows(clean(values, field.label, field.dtype), self._fitted(sizes))

    def _class_numbers(self, labels: Any) -> Any:
        self._refuse_nulls(labels)
        field, found = self.field, labels.dictionary_encode()
        numbers, own = {x: i for i, x in enumerate(field.classes)}, found.dictionary.to_pylist()
        if strange := [x for x in own if x not in numbers]:
            raise DataError(
                f"{field.label}, for {field.purpose}, has {listing(strange)}, but the model's "
                f"classes are {listing(field.classes)}."
            )
        return pyarrow.array([numbers[x] for x in own], "int64").take(found.indices)

    def _flattened(self, column: Any) -> FlatRows:
        count, sizes, owners = len(column), list[Array](), np.arange(len(column))
        self._refuse_nulls(column)
        while _is_list(column):
            lengths, size = compute.list_value_length(column).to_numpy(), np.zeros(count, "int64")
            size[owners] = lengths
            if (differs := size[owners] != lengths).any():
                raise ShapeError(
                    f"{self.field.label} has a ragged row, with inner arrays of the lengths "
                    f"{lengths[differs][0]} and {size[owners][differs][0]}. Pad them to one length."
                )
            sizes.append(size)
            column = column.flatten()
            self._refuse_nulls(column)
            owners = owners.repeat(lengths) if _is_list(column) else owners
        values = column.to_numpy(zero_copy_only=False)
        return FlatRows(values, np.array(sizes, "int64").reshape(len(sizes), count).T)

    def _vectors(self, column: Any) -> FlatRows:
        """Spark's layout: a kind, the size and the indices of a sparse one, and the values."""
        self._refuse_nulls(column)
        kind, size, indices, stored = column.flatten()
        values, counts = self._flattened(stored)
        is_sparse, counts = kind.to_numpy() == _SPARSE, counts[:, 0]
        lengths = np.where(is_sparse, size.fill_null(0).to_numpy(), counts)
        sizes = self._fitted(lengths[:, None])
        values = clean(values, self.field.label, self.field.dtype)
        if is_sparse.any():
            places = np.arange(len(values)) - (counts.cumsum() - counts).repeat(counts)
            places[is_sparse.repeat(counts)] = indices.filter(is_sparse).flatten().to_numpy()
            dense = np.zeros(lengths.sum(), values.dtype)
            dense[places + (lengths.cumsum() - lengths).repeat(counts)] = values
            values = dense
        return FlatRows(values, sizes)

    def _read(self, column: Any) -> FlatRows:
        field, reader = self.field, self.field.reader
        assert reader and field.dtype
        parts = column.flatten() if field.is_record else [column]
        if any(map(_is_list, parts)):
            for part in parts:
                self._refuse_nulls(part)
            rows = zip(*(part.to_pylist() for part in parts))
            given = [dict(zip(reader.columns, x)) if field.is_record else x[0] for x in rows]
            examples = [np.asarray(reader.read(x, field.label, field.dtype)) for x in given]
            values = np.concatenate([x.ravel() for x in examples])
            return FlatRows(values, np.array([x.shape for x in examples]))
        if not isinstance(reader, MixedReader):
            parts = [x.to_pylist() if reader.categories else x.to_numpy(False) for x in parts]
        table = dict(zip(reader.needed, parts)) if field.is_record else parts[0]
        array = np.asarray(reader.read(table, field.label, field.dtype))
        return FlatRows(array.ravel(), np.tile(np.array(array.shape[1:], "int64"), (len(array), 1)))

    def _fitted(self, sizes: Array) -> Array:
        if not self._is_settled:
            shapes = sorted(self.field.shapes, key=lambda shape: len(shape) != sizes.shape[1])
            self.shape = next((x for x in shapes if _reshaped(sizes[:1], x)[1].all()), shapes[0])
            self._is_settled = True
        reshaped, fits = _reshaped(sizes, self.shape)
        if not fits.all():
            raise ShapeError(
                f"{self.field.label} has a row of the shape {tuple(sizes[~fits][0].tolist())}, but "
                f"{self.field.purpose} needs {self.shape}, or as many values in a flat row. For "
                "sequences of several lengths, declare T=None."
            )
        return reshaped

    def _refuse_nulls(self, column: Any) -> None:
        if column.null_count:
            raise DataError(
                f"{self.field.label}, for {self.field.purpose}, holds a null. Drop those rows, as "
                "with dropna, or fill them in."
            )


def _reshaped(sizes: Array, shape: Shape) -> tuple[Array, Array]:
    """Each row's sizes along the axes of the shape, and whether it fits.

    A row has all those axes, or leaves out the ones of size 1, or is flat.
    """
    depth, totals = sizes.shape[1], sizes.prod(1)
    wanted = np.tile(np.array([size or 0 for size in shape], "int64"), (len(sizes), 1))
    free = [index for index, size in enumerate(shape) if size is None]
    given = [index for index, size in enumerate(shape) if size != 1 or depth == len(shape)]
    if depth == len(given):
        wanted[:, free] = sizes[:, [given.index(index) for index in free]]
        return wanted, (wanted[:, given] == sizes).all(1) | ((totals == 0) & ~wanted.all(1))
    if depth > 1 or len(free) > 1:
        return wanted, np.zeros(len(sizes), bool)
    wanted[:, free] = totals[:, None] // math.prod(filter(None, shape))
    return wanted, wanted.prod(1) == totals


def _is_list(column: Any) -> bool:
    return bool(pyarrow.types.is_list(column.type) or pyarrow.types.is_large_list(column.type))


VALUES_AT_ONCE = 2**22
"""A batch of sparse vectors may be far larger once it is dense."""


class Spill:
    """One field's rows in a file without a name, which is gone even if the process is killed."""

    def __init__(self, field: Field, rank: int) -> None:
        folders = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
        folder = folders[rank % len(folders)] or tempfile.gettempdir()
        self._failure = f"Cannot keep this worker's rows in {folder!r} (spark.local.dir)"
        with explained(self._failure):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._decoder, self._sizes, self._dtype = Decoder(field), list[Array](), np.dtype("float32")
        self._rows_at_once = math.ceil(VALUES_AT_ONCE / math.prod(filter(None, field.shapes[0])))

    def add(self, column: Any) -> None:
        for start in range(0, len(column), self._rows_at_once):
            values, sizes = self._decoder(column.slice(start, self._rows_at_once))
            self._dtype = values.dtype
            if None in self._decoder.shape:
                self._sizes.append(sizes)
            with explained(self._failure):
                self._file.write(values.data)

    def examples(self) -> Array | list[Array]:
        """All rows, mapped into memory. Nothing can be added afterwards."""
        with explained(self._failure), self._file as file:
            file.flush()
            values = np.memmap(file, self._dtype, "r") if file.tell() else np.empty(0, self._dtype)
        sizes = np.concatenate(self._sizes or [np.empty((0, 0), "int64")])
        return FlatRows(np.asarray(values), sizes).examples(self._decoder.shape)
