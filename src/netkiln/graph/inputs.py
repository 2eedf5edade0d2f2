"""`Input`, and the way from users' arrays to a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from netkiln.arguments import listing, whole_number
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import FLOATS, Array
from netkiln.layers.base import checked_name
from netkiln.layers.node import Node
from netkiln.tensor.arrays import clean, numeric
from netkiln.tensor.core import Tensor
from netkiln.tensor.padded import Masked, Padded, Ragged, as_padded, is_list
from netkiln.tensor.step import Argument
from netkiln.tensor.types import BATCH, TensorType, axis_names, dtype_name

Batch: TypeAlias = Array | Padded
"""Examples along the first axis. Both kinds have a length, and give rows by slice or indices."""


class Input(Node):
    """One example, as `Input(H=28, W=28, C=1)`: its axes in the order of your array.

    The batch axis N is implied, and a size of None may vary. The dtype is the model's by default.
    """

    def __init__(
        self, *positional: Any, dtype: Any = None, name: str | None = None, **sizes: int | None
    ) -> None:
        if positional or "shape" in sizes:
            raise UsageError("Input takes its sizes by axis name: Input(C=8), Input(H=28, W=28).")
        if BATCH in sizes:
            raise UsageError(f"Input describes one example. Leave out {BATCH}, which is implied.")
        shape = [s if s is None else whole_number(f"{a} of Input", s) for a, s in sizes.items()]
        self.name = name if name is None else checked_name(name)
        self.dtype = dtype if dtype is None else dtype_name(dtype)
        axes = axis_names([BATCH, *sizes])
        super().__init__(TensorType(axes, (None, *shape), self.dtype or "float32"))

    def __repr__(self) -> str:
        settings = [f"{axis}={size}" for axis, size in self.type.sizes.items() if axis != BATCH]
        options = {"dtype": self.dtype, "name": self.name}
        return f"Input({', '.join(settings + [f'{k}={v!r}' for k, v in options.items() if v])})"


class Port:
    """An input of one model, with its name and dtype settled."""

    def __init__(self, name: str, node: Input, dtype: str) -> None:
        self.name, self.label = name, f"The input {name!r}"
        self.type = TensorType(node.type.axes, node.type.shape, node.dtype or dtype)
        variable = frozenset(axis for axis, size in self.type.sizes.items() if size is None)
        self.argument = Argument(name, self.type.axes, variable)
        self._dtype, self._example = np.dtype(self.type.dtype), self.type.shape[1:]

    def is_example(self, array: Array) -> bool:
        return array.ndim == len(self._example) and self._fits(array.shape)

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
        if type(value) is not np.ndarray or value.dtype.hasobject:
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
            return x.astype(self.type.dtype)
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


def in_order(values: Any, names: Sequence[str], kind: str) -> Sequence[Any]:
    """One value for each name, from a dict, a list or tuple, or for one name the value itself."""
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
    if not isinstance(values, list | tuple) or len(values) != len(names):
        count = len(values) if isinstance(values, list | tuple) else 1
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
