"""Ports: each checks the arrays for one input, target or sample weight, and converts them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np

from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import BATCH, TensorType
from netkiln.data.frames import Names, column_names
from netkiln.data.padding import Argument, Masked, Padded, Ragged, Role, as_padded, is_list
from netkiln.data.rounding import Cancelling, check_rounding, has_large_values
from netkiln.data.tables import Reader, Record, by_name
from netkiln.data.window_array import WindowArray
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.support.arguments import listing

Batch: TypeAlias = Array | Padded
"""Examples along the first axis. Both kinds have a length, and give rows by slice or indices."""

_FLOAT32 = np.dtype("float32")


class Port:
    """The way into one argument of a step: `rows` checks a value, and `converted` makes it fit.

    They are apart so that a data set is checked once, but converted only batch by batch.
    """

    name: str
    label: str
    argument: Argument

    def rows(self, value: Any) -> Any:
        """An array, which is not copied, or for `nk.Masked` and a list of sequences a `Padded`."""
        if type(value) is not np.ndarray or value.dtype.kind not in "biuf":
            if isinstance(value, Masked):
                return self.masked(value)
            if self.is_ragged(value):
                return self.listed(self.sequences(value)[:])
            value = self.array(value)
        return self.shaped(value)

    def converted(self, batch: Any) -> Any:
        """The rows in the dtype that the step takes."""
        return batch

    def shaped(self, array: Array) -> Array:
        """An array of numbers, checked, with the axes of the argument."""
        raise NotImplementedError

    def array(self, value: Any) -> Any:
        return value if isinstance(value, WindowArray) else numeric(value, self.label)

    def masked(self, value: Masked) -> Padded:
        return self.argument.padded(value)

    def is_ragged(self, value: Any) -> bool:
        """Whether it is a list of examples whose sizes may differ, rather than one of numbers."""
        return self.argument.has_steps and is_list(value)

    def sequences(self, value: Any) -> Ragged:
        """A list of sequences, with their shapes checked."""
        return Ragged(value, self.argument.axes, self.argument.variable, self.label)

    def listed(self, batch: Padded) -> Padded:
        """Some of those sequences, padded, as the step takes them."""
        masks = {layout._replace(role=Role.LIST): valid for layout, valid in batch.masks.items()}
        return Padded(batch.values, batch.axes, masks)


class InputPort(Port):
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
        self.find_likely_columns: Callable[[], Names] = tuple
        """Names that put a frame in order if it has them all, but that no frame must have."""
        self.cancelling = Cancelling.NOTHING

    @property
    def columns(self) -> Names:
        """The names that were declared for it, or that its model has come to know."""
        return self.reader.columns if self.reader else self.find_columns()

    def read(self, value: Any) -> Any:
        """The value with its columns picked and its categories as ids. Do it only once."""
        if isinstance(value, WindowArray):
            value = value.mapped(self._read_steps)
            lacks_channel = self._example[value.ndim - 1 :] == (1,)
            return value.mapped(lambda x: x[..., None]) if lacks_channel else value
        if not self.reader or isinstance(value, Masked):
            value = by_name(value, self.find_columns, self.label)
            value = by_name(value, self.find_likely_columns, self.label, strict=False)
        if self.reader and self._example:
            self.reader.check_split(value, self.label)
        return self.reader.read(value, self.label, self._read_as) if self.reader else value

    def _read_steps(self, series: Any) -> Array:
        if column_names(series) is not None:
            (series,) = read_inputs(series, [self])
        elif self.reader:
            series = self.reader.read(series, self.label, self._read_as)
        return numeric(series, self.label)

    @property
    def _read_as(self) -> str:
        """Columns that `converted` has to check are not rounded before."""
        return "float64" if self.cancelling and self.type.dtype == "float32" else self.type.dtype

    def read_from(self, record: Record) -> Any:
        """Its columns or, where they are not all there, what stands under its own name."""
        reader, is_named = self.reader, self.name in record.names
        if reader and reader.columns and (record.has(reader.needed) or not is_named):
            return reader.gather(record, self.label, self._read_as)
        if not is_named and (columns := self.columns):
            return self.read(dict(zip(columns, record.take(columns, self.label))))
        return self.read(*record.take([self.name], self.label))

    def axis_of(self, count: int) -> str | None:
        """The axis along which so many columns of a frame lie, if they fit one."""
        fitting = [axis for axis, size in self.type.sizes.items() if size == count]
        return fitting[-1] if fitting else None

    def is_bare(self, value: Any) -> bool:
        """Whether it is one example without its batch axis. A list is not converted to tell."""
        value, outer = value.values if isinstance(value, Masked) else value, list[int]()
        while is_list(value) and len(outer) <= len(self._example):
            outer.append(len(value))
            value = next(iter(value))
        has_shape = hasattr(value, "shape") and not isinstance(value, np.ndarray | np.void)
        shape = (*outer, *(value if has_shape else self.array(value)).shape)
        return self.fits(shape) and 0 not in shape

    def is_ragged(self, value: Any) -> bool:
        if None not in self._example or not is_list(value):
            return False
        items = (numeric(item, self.label) for item in value)
        first = next((item for item in items if item.size), None)
        return first is None or first.ndim == len(self._example)

    def array(self, value: Any) -> Any:
        try:
            return super().array(value)
        except DataError as error:
            if is_list(value) and self.type.sizes.get("T"):
                error.args = (f"{error} For sequences of several lengths, declare T=None.",)
            elif is_list(value) and None in self._example:
                axes = ", ".join(self.type.axes[1:])
                error.args = (f"{error} Each example of a list must have the axes ({axes}).",)
            raise

    def has_no_rows(self, value: Any) -> bool:
        """Whether it is an empty list or column, or an array of no examples of the right shape."""
        value = value.values if isinstance(value, Masked) else value
        if isinstance(value, list | tuple):
            return not value
        is_empty = isinstance(value, Sized) and not hasattr(value, "shape") and not len(value)
        shape = np.shape(value) if is_empty else tuple(getattr(value, "shape", ()))
        return shape[:1] == (0,) and (len(shape) == 1 or self.fits(shape[1:]))

    def shaped(self, array: Array) -> Array:
        if not (array.ndim and array.size and array.shape[1:] == self._example):
            self._check_shape(array.shape)
        return array

    def masked(self, value: Masked) -> Padded:
        batch = as_padded(value, self.type.axes, self.argument.variable, self.label)
        self.shaped(batch.values)
        return batch

    def sequences(self, value: Any) -> Ragged:
        ragged = super().sequences(value)
        self._check_shape(ragged.shape)
        return ragged

    def listed(self, batch: Padded) -> Padded:
        return batch

    def converted(self, batch: Batch) -> Batch:
        values, dtype = batch.values if isinstance(batch, Padded) else batch, self.type.dtype
        if self.cancelling and values.dtype is not _FLOAT32:
            is_too_long = values.dtype.kind != "f" and has_large_values(values, 2**53)
            if is_too_long or not self.cancelling.takes_digits:
                valid = batch.valid() if isinstance(batch, Padded) else True
                check_rounding(values, valid, self.cancelling, self.label)
            dtype = "float64" if self.keeps_digits(values) else dtype
        if values.dtype is self._dtype:
            return batch
        if isinstance(batch, Padded):
            return batch.converted(dtype, self.label)
        return clean(batch, self.label, dtype)

    def keeps_digits(self, values: Array) -> bool:
        """Whether these enter as float64, as they are large and the model takes differences."""
        takes = self._dtype is _FLOAT32 and self.cancelling.takes_digits
        return takes and has_large_values(values)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if not shape or not self.fits(shape[1:]):
            raise ShapeError(
                f"{self.label} must be {self.type}, but has the shape {shape}. Reshape the "
                "array, or declare its axes in nk.Input in the order that they have."
            )
        if 0 in shape:
            raise ShapeError(
                f"{self.label} is empty: its shape is {shape}. Pass at least one example."
            )

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether it is the shape of one example."""
        return len(shape) == len(self._example) and all(
            wanted in (None, size) for wanted, size in zip(self._example, shape)
        )


class TargetPort(Port):
    """The array that one output is compared with: of the output's shape, or without its C.

    It always enters a step with an axis C, so that (N,) and (N, 1) are one program.
    """

    def __init__(self, name: str, label: str, output: TensorType) -> None:
        if BATCH not in output.axes:
            raise ShapeError(f"The output {name!r} is {output}. To be trained it needs an axis N.")
        self.name, self.label, self.output = name, label, output
        axes = output.axes if "C" in output.axes else (*output.axes, "C")
        variable = frozenset(axis for axis, size in output.sizes.items() if size is None)
        self.argument = Argument(name, axes, variable)
        self.positions = tuple(axis for axis in axes if axis != "C")
        self._add_channel = (slice(None),) * axes.index("C") + (None,)
        self._rank = len(axes)

    def array(self, value: Any) -> Any:
        if isinstance(value, WindowArray) and value.ndim == self._rank + 1:
            value = value.squeezed()
        return super().array(value)

    def shaped(self, array: Array) -> Array:
        if array.ndim == self._rank - 1:
            return array[self._add_channel]
        if array.ndim != self._rank:
            raise self._misfit(array.shape)
        return array

    def masked(self, value: Masked) -> Padded:
        batch = as_padded(value, self._axes_of(value), self.argument.variable, self.label)
        return self._with_channel(batch)

    def sequences(self, value: Any) -> Ragged:
        return Ragged(value, self._axes_of(value), self.argument.variable, self.label)

    def listed(self, batch: Padded) -> Padded:
        return self._with_channel(super().listed(batch))

    def _axes_of(self, value: Any) -> tuple[str, ...]:
        is_flat = rank_of(value, self.label) == self._rank - 1
        return self.positions if is_flat else self.argument.axes

    def _with_channel(self, batch: Padded) -> Padded:
        if batch.values.ndim != len(batch.axes):
            raise self._misfit(batch.values.shape)
        values = batch.values if "C" in batch.axes else batch.values[self._add_channel]
        return Padded(values, self.argument.axes, batch.masks)

    def _misfit(self, shape: tuple[int, ...]) -> ShapeError:
        way_out = " For one target a sequence, add nk.LastStep() or a global pool to the model."
        return ShapeError(
            f"{self.label} must have the axes of the output {self.output}, with or without C, "
            f"but has the shape {shape}.{way_out if 'T' in self.positions[len(shape) :] else ''}"
        )


class FreeTargetPort(TargetPort):
    """A target with axes of its own, such as labels that are fewer than the output's steps."""

    def __init__(self, name: str, label: str, output: TensorType, axes: str) -> None:
        super().__init__(name, label, output)
        self.argument = Argument.parse(name, axes)
        self._rank = len(self.argument.axes)

    def shaped(self, array: Array) -> Array:
        if array.ndim != len(self.argument.axes):
            raise self._misfit(array.shape)
        return array

    def _axes_of(self, value: Any) -> tuple[str, ...]:
        return self.argument.axes

    def _with_channel(self, batch: Padded) -> Padded:
        self.shaped(batch.values)
        return batch

    def _misfit(self, shape: tuple[int, ...]) -> ShapeError:
        return ShapeError(
            f"{self.label} must have the axes ({', '.join(self.argument.axes)}) for its loss, but "
            f"has the shape {shape}."
        )


class WeightPort(Port):
    """Weights along the first `rank` axes of an output, C aside: (N,), or (N, T) for each step."""

    def __init__(self, target: TargetPort, rank: int) -> None:
        self.name = self.label = "sample_weight"
        self._is_column = rank == 2 and len(target.positions) == 1
        rank -= self._is_column
        if not 1 <= rank <= len(target.positions):
            raise ShapeError(
                f"sample_weight needs a weight for each example of the output {target.output}, or "
                f"for each position ({', '.join(target.positions)}), but it has {rank} axes."
            )
        variable = frozenset(axis for axis, size in target.output.sizes.items() if size is None)
        self.argument = Argument(self.name, target.positions[:rank], variable)

    def shaped(self, array: Array) -> Array:
        if self._is_column and array.shape[1] != 1:
            raise ShapeError(
                f"sample_weight needs one weight for each example, but has the shape {array.shape}."
            )
        return array[:, 0] if self._is_column else array

    def converted(self, batch: Any) -> Any:
        return batch if isinstance(batch, Padded) else clean(batch, self.label, "float64")


def rank_of(value: Any, label: str) -> int:
    if isinstance(value, Masked):
        return int(value.values.ndim)
    if is_list(value):
        examples = (numeric(example, label) for example in value)
        return 1 + next((x.ndim for x in examples if x.shape != (0,)), 1)
    return numeric(value, label).ndim


def read_inputs(x: Any, ports: Sequence[InputPort]) -> Sequence[Any]:
    """The numbers for each port. Where some read a table, it may hold more than they need."""
    if isinstance(x, WindowArray) and (len(ports) == 1 or all(port.reader for port in ports)):
        return [port.read(x) for port in ports]
    names = [port.name for port in ports]
    readers = [port.reader for port in ports if port.reader]
    if not readers:
        is_by_column = len(ports) == 1 and isinstance(x, Mapping) and names[0] not in x
        values = (x,) if is_by_column and ports[0].columns else in_order(x, names, "input")
        return list(map(InputPort.read, ports, values))
    if record := Record.of(x, [*names, *(name for reader in readers for name in reader.columns)]):
        return [port.read_from(record) for port in ports]
    return list(map(InputPort.read, ports, in_order(x, names, "input")))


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


def common_length(ports: Sequence[Port], arrays: Sequence[Sized]) -> int:
    """The number of examples, on which the arrays of all ports must agree."""
    count = len(arrays[0])
    for index, array in enumerate(arrays):
        if len(array) != count:
            raise ShapeError(
                f"{ports[index].label} has {len(array)} examples, but {ports[0].name!r} has "
                f"{count}. Each needs one row for every example."
            )
    return count
