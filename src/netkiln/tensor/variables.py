"""Values that last from one call to the next."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import Axes, axis_names
from netkiln.engines.base import Cell, Guards
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.dtypes import FLOATS, dtype_name
from netkiln.ir.graph import Array, Node
from netkiln.ir.sizes import Size
from netkiln.support.attributes import Guarded
from netkiln.tensor.control import check
from netkiln.tensor.core import Operand, Tensor, as_tensor, broadcast
from netkiln.tensor.factors import selected
from netkiln.tensor.named import common_dtype
from netkiln.tensor.trace import (
    COMMON_LOCK,
    Lock,
    active,
    is_tracing,
)


class Variable(Guarded, Tensor):
    """State that steps read and write, and that no optimizer touches.

    Inside a step it is a tensor of its latest value. Floats are float32 unless `dtype` says more.
    """

    _settable = "name lock cell"
    _fixed: ClassVar = {
        "axes": "Make another weight",
        "value": "Write weight.assign(array), or weight.set(tensor) inside a step",
    }
    _elsewhere: ClassVar = {
        "requires_grad trainable": "Write weight.frozen = True",
        "data": "Write weight.assign(array)",
        "grad": "nk.grad gives gradients, and updater.apply takes them",
    }
    _trained_on: tuple[Any, ...] = ()

    def __init__(self, value: Any, axes: Axes = "", *, dtype: Any = None, name: str = "") -> None:
        self.name, self.axes = name or type(self).__name__.lower(), axis_names(axes)
        array = numeric(value, self._label)
        if array.ndim != len(self.axes) or not array.size:
            raise ShapeError(
                f"{self._label} has the axes ({', '.join(self.axes)}), which an array of shape "
                f"{array.shape} does not fit. Name each axis, and leave none empty."
            )
        dtype = dtype or ("float32" if array.dtype.kind == "f" else None)
        distinct = array if any(array.strides) else array.flat[:1].reshape(())
        distinct = clean(distinct, self._label, dtype and dtype_name(dtype))
        self.cell = Cell(np.broadcast_to(distinct, array.shape))
        self._frozen, self.lock = False, COMMON_LOCK

    @property
    def _label(self) -> str:
        return f"The {type(self).__name__.lower()} {self.name!r}"

    @property
    def node(self) -> Node:  # type: ignore[override]
        return active(f"Computing with {self.name!r}, rather than its numpy(),").read(self.cell)

    @property
    def dtype(self) -> str:
        return self.cell.dtype

    @property
    def extents(self) -> dict[str, Size]:
        return dict(zip(self.axes, self.cell.shape))

    @property
    def value(self) -> Tensor:
        """The value at this point of the step, which later writes leave as it is."""
        return Tensor(self.node, self.axes)

    @property
    def frozen(self) -> bool:
        """Whether training leaves it alone. Steps that asked are traced again when it changes."""
        if is_tracing():
            active("frozen").assumptions.append((lambda: self._frozen, self._frozen))
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._frozen = bool(value)
        Guards.changes += 1

    def numpy(self) -> Array:
        """A read-only copy of the value, outside a step."""
        if is_tracing():
            raise UsageError(
                f"{self._label} has no array while a step is traced: the step would keep today's "
                "value for good. Compute with it as a tensor."
            )
        array = self.cell.read()
        array.flags.writeable = False
        return array

    def assign(self, value: Any) -> None:
        """Set the value: to a tensor inside a step, to an array outside. It never recompiles."""
        if is_tracing():
            self.set(value)
            return
        array = clean(value, f"The new value of {self.name!r}", self.dtype)
        if array.shape != self.cell.shape:
            raise ShapeError(f"{self._label} is {self}, but got an array of shape {array.shape}.")
        self.cell.write(array)

    def set(self, value: Operand) -> Tensor:
        """Write inside a step, and give what was written.

        Missing axes are repeated, and masked positions keep the value that they had.
        """
        trace = active("set")
        common_dtype(value)
        new = as_tensor(value, self.dtype)
        if not new.extents.items() <= self.extents.items():
            raise ShapeError(f"{self._label} is {self}, so it cannot take {new}.")
        new = broadcast(new, self.extents)
        node = selected(new.node, self.axes, new.factors, self.node)
        trace.write(self.cell, node, self.lock)
        return Tensor(node, self.axes)


class Weight(Variable):
    """A variable that optimizers train: `nk.Weight(np.zeros((3, 8)), "K C")`.

    Args:
        value, axes, name: The first array, the names of its axes, and a name for messages.
        dtype: None is float32, but an array of integers or bools stays so, and has no gradient.
    """

    def __init__(self, value: Any, axes: Axes = "", *, dtype: Any = None, name: str = "") -> None:
        is_python = isinstance(value, int | list | tuple | range)
        super().__init__(value, axes, dtype=dtype or ("float32" if is_python else None), name=name)
        self.lock = Lock()

    def set(self, value: Operand) -> Tensor:
        """As for any variable. A value that integers or bools would change is an error."""
        if self.dtype not in FLOATS:
            given = as_tensor(value, "float64" if isinstance(value, float) else common_dtype(value))
            if not np.can_cast(given.dtype, self.dtype):
                label = self._label.replace("{", "{{").replace("}", "}}")
                message = f"{label} is {self.dtype}, which cannot hold {{value}}."
                check(given.astype(self.dtype) == given, message, value=given)
            value = given
        return super().set(value)


def trained_on(variable: Variable) -> tuple[Any, ...]:
    """The record of the data that a variable was trained on, which its copies and pickles keep."""
    return variable._trained_on  # noqa: SLF001


def set_trained_on(variable: Variable, record: tuple[Any, ...]) -> None:
    variable._trained_on = record  # noqa: SLF001
