"""`Input`, and the way from users' arrays to a model's inputs."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from netkiln.arguments import listing, whole_number
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.graph.tables import Reader, Record, by_name
from netkiln.ir.graph import FLOATS, Array
from netkiln.layers.base import checked_name
from netkiln.layers.node import Node
from netkiln.tensor.arrays import clean, numeric
from netkiln.tensor.core import Tensor
from netkiln.tensor.frames import Names, column_names
from netkiln.tensor.padded import Masked, Padded, Ragged, as_padded, is_list
from netkiln.tensor.step import Argument
from netkiln.tensor.types import BATCH, TensorType, axis_names, dtype_name

Batch: TypeAlias = Array | Padded
"""Examples along the first axis. Both kinds have a length, and give rows by slice or indices."""


class Input(Node):
    """One example, as `Input(H=28, W=28, C=1)`: its axes in the order of your array.

    The batch axis N is implied, and a size of None may vary. The dtype is the model's by default.

    `columns` are taken by name from a data frame or a dict, and make a last axis C. With
    `categories`, each value becomes its place in that list, an id for `Embedding` or `OneHot`;
    without `columns`, the values are those of the column `name`.

    A missing value (None, NaN, null) or an unknown category is an error, unless `missing` or
    `unknown` says what stands in: one of the categories, or else a number, or one for each column.
    """

    def __init__(
        self,
        *positional: Any,
        dtype: Any = None,
        name: str | None = None,
        columns: Iterable[Any] | None = None,
        categories: Iterable[Any] | None = None,
        missing: Any = None,
        unknown: Any = None,
        **sizes: int | None,
    ) -> None:
        if positional or "shape" in sizes:
            raise UsageError("Input takes its sizes by axis name: Input(C=8), Input(H=28, W=28).")
        if BATCH in sizes:
            raise UsageError(f"Input describes one example. Leave out {BATCH}, which is implied.")
        self.name = name if name is None else checked_name(name)
        self.dtype = dtype if dtype is None else dtype_name(dtype)
        self._reader = None
        if any(x is not None for x in (columns, categories, missing, unknown)):
            self._reader = reader = Reader(columns, categories, missing, unknown)
            self.dtype = self.dtype or ("int32" if reader.categories else None)
            if reader.fills and self.dtype not in (None, *FLOATS):
                raise UsageError(f"missing= fills floats, but the Input is {self.dtype}.")
            sizes = _with_columns(sizes, len(reader.columns)) if reader.columns else sizes
        shape = [s if s is None else whole_number(f"{a} of Input", s) for a, s in sizes.items()]
        axes = axis_names([BATCH, *sizes])
        super().__init__(TensorType(axes, (None, *shape), self.dtype or "float32"))

    def __repr__(self) -> str:
        settings = [f"{axis}={size}" for axis, size in self.type.sizes.items() if axis != BATCH]
        options = {"dtype": self.dtype, "name": self.name}
        settings += [f"{key}={value!r}" for key, value in options.items() if value]
        settings += [f"{key}={reprlib.repr(value)}" for key, value in self._table().items()]
        return f"Input({', '.join(settings)})"

    def _table(self) -> dict[str, Any]:
        """The arguments that say how it reads a table."""
        return self._reader.settings if self._reader else {}


def _with_columns(sizes: dict[str, int | None], count: int) -> dict[str, int | None]:
    whole = sizes | {"C": count}
    if sizes.get("C", count) != count or list(whole)[-1] != "C":
        raise UsageError(f"The columns of an Input make its last axis, C={count}. Leave out C.")
    return whole


class Port:
    """An input of one model, with its name and dtype settled.

    One that `is_wide` takes float64, as its values are rounded only after they are centred.
    """

    def __init__(self, name: str, node: Input, dtype: str, is_wide: bool = False) -> None:
        self.name, self.label = name, f"The input {name!r}"
        self.is_wide = is_wide and node.dtype in (None, "float64")
        dtype = "float64" if self.is_wide else dtype
        self.type = TensorType(node.type.axes, node.type.shape, node.dtype or dtype)
        variable = frozenset(axis for axis, size in self.type.sizes.items() if size is None)
        self.argument = Argument(name, self.type.axes, variable)
        self._dtype, self._example = np.dtype(self.type.dtype), self.type.shape[1:]
        self.reader = node._reader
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

    def tensor(self, x: Tensor, dtype: str) -> Tensor:
        """x in the declared order of axes, after any further axes that the model repeats over."""
        declared = {axis: size for axis, size in self.type.sizes.items() if axis != BATCH}
        for axis, size in declared.items():
            if axis not in x.axes or size not in (None, x.extents[axis]):
                raise ShapeError(f"{self.label} must be {self.type}, but is {x}.")
        x = x.transpose(..., *declared)
        if self.type.dtype in FLOATS:
            x = x.astype(self.type.dtype)
            return self.reader.filled(x) if self.reader and self.reader.fills else x
        return x.astype(dtype) if x.dtype in FLOATS else x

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
