"""A model's inputs, as arrays enter them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import TensorType
from netkiln.data.frames import Names, column_names
from netkiln.data.padding import Argument, Masked, Padded, Ragged, as_padded, is_list
from netkiln.data.tables import Reader, Record, by_name
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.support.arguments import listing

Batch: TypeAlias = Array | Padded
"""Examples along the first axis. Both kinds have a length, and give rows by slice or indices."""


class Port:
    """An input of one model, with its name and dtype settled.

    One that `is_wide` takes float64, as its values are rounded only after they are centred.
    """

    def __init__(
        self, name: str, type: TensorType, reader: Reader | None, is_wide: bool = False
    ) -> None:
        self.name, self.label = name, f"The input {name!r}"
        self.type, self.reader, self.is_wide = type, reader, is_wide
        variable = frozenset(axis for axis, size in self.type.sizes.items() if size is None)
        self.argument = Argument(name, self.type.axes, variable)
        self._dtype, self._example = np.dtype(self.type.dtype), self.type.shape[1:]
        self.find_columns: Callable[[], Names] = tuple

    @property
    def columns(self) -> Names:
        """The names that were declared for it, or that its model has come to know."""
        return self.reader.columns if self.reader else self.find_columns()

    def read(self, value: Any) -> Any:
        """The value with its columns picked and its categories as ids. Do it only once."""
        if not self.reader or isinstance(value, Masked):
            value = by_name(value, self.find_columns, self.label)
        if self.reader and self._example:
            self.reader.check_split(value, self.label)
        return self.reader.read(value, self.label, self.type.dtype) if self.reader else value

    def read_from(self, record: Record) -> Any:
        """Its columns or, where they are not all there, what stands under its own name."""
        reader, is_named = self.reader, self.name in record.names
        if reader and reader.columns and (record.has(reader.columns) or not is_named):
            return reader.gather(record, self.label, self.type.dtype)
        if not is_named and (columns := self.columns):
            return self.read(dict(zip(columns, record.take(columns, self.label))))
        return self.read(*record.take([self.name], self.label))

    def axis_of(self, count: int) -> str | None:
        """The axis along which so many columns of a frame lie, if they fit one."""
        fitting = [axis for axis, size in self.type.sizes.items() if size == count]
        return fitting[-1] if fitting else None

    def is_example(self, array: Array) -> bool:
        return array.ndim == len(self._example) and self._fits(array.shape)

    def is_bare(self, value: Any) -> bool:
        """Whether it is one example without its batch axis. A list is not converted to tell."""
        value, outer = value.values if isinstance(value, Masked) else value, list[int]()
        while is_list(value) and len(outer) <= len(self._example):
            outer.append(len(value))
            value = next(iter(value))
        has_shape = hasattr(value, "shape") and not isinstance(value, np.ndarray | np.void)
        shape = (*outer, *(value if has_shape else self.array(value)).shape)
        return self._fits(shape) and 0 not in shape

    def is_ragged(self, value: Any) -> bool:
        """Whether it is a list of examples whose sizes may differ, rather than one of numbers."""
        if None not in self._example or not is_list(value):
            return False
        items = (numeric(item, self.label) for item in value)
        first = next((item for item in items if item.size), None)
        return first is None or first.ndim == len(self._example)

    def array(self, value: Any) -> Array:
        try:
            return numeric(value, self.label)
        except DataError as error:
            if is_list(value) and self.type.sizes.get("T"):
                error.args = (f"{error} For sequences of several lengths, declare T=None.",)
            elif is_list(value) and None in self._example:
                axes = ", ".join(self.type.axes[1:])
                error.args = (f"{error} Each example of a list must have the axes ({axes}).",)
            raise

    def rows(self, value: Any) -> Batch:
        """A batch of any length, with its shape checked. An array is not yet copied or converted.

        `nk.Masked` and a list of sequences give a `Padded`.
        """
        batch = array = value
        if type(value) is not np.ndarray or value.dtype.kind not in "biuf":
            if isinstance(value, Masked) or self.is_ragged(value):
                batch = as_padded(value, self.type.axes, self.argument.variable, self.label)
                array = batch.values
            else:
                batch = array = self.array(value)
        if not (array.ndim and array.size and array.shape[1:] == self._example):
            self._check_shape(array.shape)
        return batch  # type: ignore[no-any-return]

    def sequences(self, value: Any) -> Ragged:
        """A list of sequences, with their shapes checked."""
        ragged = Ragged(value, self.type.axes, self.argument.variable, self.label)
        self._check_shape(ragged.shape)
        return ragged

    def converted(self, batch: Batch) -> Batch:
        if isinstance(batch, Padded):
            fits = batch.values.dtype is self._dtype
            return batch if fits else batch.converted(self.type.dtype, self.label)
        return batch if batch.dtype is self._dtype else clean(batch, self.label, self.type.dtype)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if not shape or not self._fits(shape[1:]):
            raise ShapeError(
                f"{self.label} must be {self.type}, but has the shape {shape}. Reshape the "
                "array, or declare its axes in nk.Input in the order that they have."
            )
        if 0 in shape:
            raise ShapeError(
                f"{self.label} is empty: its shape is {shape}. Pass at least one example."
            )

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self._example) and all(
            wanted in (None, size) for wanted, size in zip(self._example, shape)
        )


def read_inputs(x: Any, ports: Sequence[Port]) -> Sequence[Any]:
    """The numbers for each port. Where some read a table, it may hold more than they need."""
    names = [port.name for port in ports]
    readers = [port.reader for port in ports if port.reader]
    if not readers:
        is_by_column = len(ports) == 1 and isinstance(x, Mapping) and names[0] not in x
        values = (x,) if is_by_column and ports[0].columns else in_order(x, names, "input")
        return list(map(Port.read, ports, values))
    if record := Record.of(x, [*names, *(name for reader in readers for name in reader.columns)]):
        return [port.read_from(record) for port in ports]
    return list(map(Port.read, ports, in_order(x, names, "input")))


def in_order(values: Any, names: Sequence[str], kind: str) -> Sequence[Any]:
    """One value for each name, from a dict, a frame, a list or a tuple. One name takes it whole."""
    if type(values) is not np.ndarray and isinstance(values, Mapping):
        missing = [name for name in names if name not in values]
        unknown = [name for name in values if name not in names]
        if missing or unknown:
            faults = [f"{name!r} is missing" for name in missing]
            faults += [f"{name!r} is unknown" for name in unknown]
            raise UsageError(f"Expected the {kind}s {listing(names)}, but {', '.join(faults)}.")
        return [values[name] for name in names]
    if len(names) == 1:
        return (values,)
    if (columns := column_names(values)) is not None:
        return Record(values, columns).take(names, f"The {kind}")
    if not isinstance(values, list | tuple) or len(values) != len(names):
        count = len(values) if isinstance(values, list | tuple) else f"1 {type(values).__name__}"
        raise UsageError(
            f"Expected the {len(names)} {kind}s {listing(names)}, but got {count}. Pass a dict by "
            "name, or a list in this order."
        )
    return values


def common_length(ports: Sequence[Any], arrays: Sequence[Batch]) -> int:
    """The number of examples, on which the arrays of all ports must agree."""
    count = len(arrays[0])
    for index, array in enumerate(arrays):
        if len(array) != count:
            raise ShapeError(
                f"{ports[index].label} has {len(array)} examples, but {ports[0].name!r} has "
                f"{count}. Each needs one row for every example."
            )
    return count
