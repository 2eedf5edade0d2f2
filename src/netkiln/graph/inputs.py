"""`Input`, and the way from users' arrays to a model's inputs."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from netkiln import ops
from netkiln.data.axes import BATCH, TensorType, axis_names
from netkiln.data.mixed import MixedReader
from netkiln.data.ports import InputPort
from netkiln.data.tables import Reader
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.dtypes import FLOATS, dtype_name
from netkiln.module.layer import Node, checked_name
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor


class Input(Node):
    """One example, as `Input(H=28, W=28, C=1)`: its axes in the order of your array.

    Args:
        **sizes, *positional: Sizes go by axis name, never by position. N is implied. None may vary.
        dtype: None is the model's, or int32 for categories.
        name: Its key in a dict of inputs. None numbers it: input, input_1, ...
        columns: Taken by name from a data frame or a dict. They make a last axis C. As a dict,
            it gives each column its own kind or categories, as `nk.TableEncoder` does for you.
        categories: Each value becomes its place in this list, an id for `Embedding` or `OneHot`.
            Without `columns`, the values are those of the column `name`.
        missing, unknown: What stands in for a missing value (None, NaN, null) and for an unknown
            category: a category, or else a number or one for each column. None makes it an error.

    >>> nk.Input(T=None, C=8).type.sizes
    {'N': None, 'T': None, 'C': 8}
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
            self._reader = reader = _reader(columns, categories, missing, unknown)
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
        settings += [f"{key}={reprlib.repr(x)}" for key, x in table_arguments(self).items()]
        return f"Input({', '.join(settings)})"


def reader_of(node: Input) -> Reader | None:
    """How an input reads a table, if it was given columns or categories."""
    return node._reader  # noqa: SLF001


def table_arguments(node: Input) -> dict[str, Any]:
    """The arguments of an input that say how it reads a table."""
    reader = reader_of(node)
    return reader.settings if reader else {}


def _reader(columns: Any, categories: Any, missing: Any, unknown: Any) -> Reader:
    if not isinstance(columns, Mapping):
        return Reader(columns, categories, missing, unknown)
    if categories is not None or unknown is not None:
        raise UsageError(
            "A dict of columns lists the categories of each, and gives unknown ones the id 0. "
            "Leave out categories= and unknown=."
        )
    return MixedReader(columns, missing)


def _with_columns(sizes: dict[str, int | None], count: int) -> dict[str, int | None]:
    whole = sizes | {"C": count}
    if sizes.get("C", count) != count or list(whole)[-1] != "C":
        raise UsageError(f"The columns of an Input make its last axis, C={count}. Leave out C.")
    return whole


def port_of(name: str, node: Input, dtype: str, is_wide: bool) -> InputPort:
    """The port of an input, in a model of this dtype."""
    is_wide = is_wide and node.dtype in (None, "float64")
    dtype = node.dtype or ("float64" if is_wide else dtype)
    return InputPort(
        name, TensorType(node.type.axes, node.type.shape, dtype), reader_of(node), is_wide
    )


def input_tensor(port: InputPort, x: Tensor, dtype: str, keeps_digits: bool = False) -> Tensor:
    """x in the declared order of axes, after any further axes that the model repeats over."""
    declared = {axis: size for axis, size in port.type.sizes.items() if axis != BATCH}
    for axis, size in declared.items():
        if axis not in x.axes or size not in (None, x.extents[axis]):
            raise ShapeError(f"{port.label} must be {port.type}, but is {x}.")
    x = x.transpose(..., *declared)
    if port.type.dtype not in FLOATS:
        return x.astype(dtype) if x.dtype in FLOATS else x
    x = x.astype("float64" if keeps_digits else port.type.dtype)
    if port.reader and port.reader.fills:  # in the program, so that exports do it too
        return ops.where(~ops.isnan(x), x, ops.constant(port.reader.missing, "C", x.dtype))
    return x
