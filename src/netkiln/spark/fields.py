"""Which columns of a DataFrame feed which arrays. All of this is settled on the driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from pyspark.sql import Column, DataFrame, functions, types

from netkiln.data.ports import Port, TargetPort
from netkiln.data.tables import Reader
from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.support.arguments import listing

Shape: TypeAlias = tuple[int | None, ...]


class Field(NamedTuple):
    """One array. A row must fit the first of `shapes` that any row fits."""

    columns: tuple[str, ...]
    purpose: str
    shapes: tuple[Shape, ...] = ((),)
    dtype: str | None = None
    reader: Reader | None = None
    """That of an input which takes several columns by name, or categories."""

    @property
    def label(self) -> str:
        return f"The column{'s' if self.columns[1:] else ''} {listing(self.columns)}"

    @property
    def is_record(self) -> bool:
        return self.reader is not None and self.columns == tuple(map(str, self.reader.columns))


def input_fields(model: Model, frame: DataFrame, features: str) -> list[Field]:
    """A lone input is in the column `features`, and several are in columns of their names."""

    def field(port: Port) -> Field:
        own = features if len(network_of(model).ports) == 1 else port.name
        named = tuple(map(str, port.columns))
        by_name = named and (set(named) <= set(frame.columns) or own not in frame.columns)
        hint = " (featuresCol)" if own == features and not by_name else ""
        purpose = f"the input {port.name!r}{hint}"
        columns = named if by_name else (own,)
        reader = port.reader
        if by_name and not (reader and reader.columns):  # the model has learned their names
            rules = map(
                (reader.settings if reader else {}).get, ("categories", "missing", "unknown")
            )
            reader = Reader(port.columns, *rules)
        return Field(columns, purpose, (port.type.shape[1:],), port.type.dtype, reader)

    return list(map(field, network_of(model).ports))


def target_fields(targets: Sequence[TargetPort], label: str) -> list[Field]:
    """A target has the shape of its output, or that without C."""

    def field(target: TargetPort) -> Field:
        sizes = target.output.sizes
        shapes = target.output.shape[1:], tuple(sizes[axis] for axis in target.positions[1:])
        if len(targets) == 1:
            return Field((label,), "the target (labelCol)", shapes)
        return Field((target.name,), f"the target {target.name!r}", shapes)

    return list(map(field, targets))


def leave_categories_to_fields(model: Model) -> None:
    """For a worker's own copy of the model, whose inputs arrive as ids already."""
    for port in network_of(model).ports:
        if port.reader and port.reader.categories:
            port.reader = None


def selected(frame: DataFrame, field: Field) -> Column:
    """The field as one column that Arrow can carry. A sparse vector stays sparse."""
    columns = [_column(frame, name, field).alias(name) for name in field.columns]
    return functions.struct(*columns) if field.is_record else columns[0]


def numbered(columns: Sequence[Column]) -> list[Column]:
    """Two fields may come from one column, but Arrow needs names that differ."""
    return [column.alias(f"_{number}") for number, column in enumerate(columns)]


def checked_frame(frame: object) -> DataFrame:
    if not isinstance(frame, DataFrame):
        raise UsageError(f"Expected a Spark DataFrame, but got a {type(frame).__name__}.")
    return frame


def _column(frame: DataFrame, name: str, field: Field) -> Column:
    if frame.columns.count(name) != 1:
        raise UsageError(
            f"The DataFrame has {'more than one' if name in frame.columns else 'no'} column "
            f"{name!r}, for {field.purpose}. Its columns are: {listing(frame.columns)}."
        )
    column, kind = frame["`" + name.replace("`", "``") + "`"], frame.schema[name].dataType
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
