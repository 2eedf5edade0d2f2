"""Axis names, dtypes, and the type of a tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

from netkiln.errors import ShapeError
from netkiln.ir.dtypes import dtype_name
from netkiln.ir.sizes import Formula, Size

Axes: TypeAlias = str | Iterable[str]
"""Axis names: "H W", or ("H", "W")."""

BATCH = "N"
_AXIS_NAME = re.compile(r"[A-Z][A-Za-z0-9_]*")


@dataclass(frozen=True)
class TensorType:
    """The type of a tensor.

    Args:
        axes, shape, dtype: Named axes in order, their sizes (None if one may vary), and a dtype.
    """

    axes: tuple[str, ...]
    shape: tuple[int | None, ...]
    dtype: str = "float32"

    @property
    def sizes(self) -> dict[str, int | None]:
        return dict(zip(self.axes, self.shape))

    def __repr__(self) -> str:
        return describe(self.sizes, self.dtype)


def checked_type(given: TensorType) -> TensorType:
    """A type that a user wrote, in which the axes may be one string."""
    axes = axis_names(given.axes)
    if len(axes) != len(given.shape):
        raise ShapeError(f"The axes ({', '.join(axes)}) need one size each, but got {given.shape}.")
    for axis, size in zip(axes, given.shape):
        if size is not None:
            checked_size(axis, size)
    return TensorType(axes, tuple(given.shape), dtype_name(given.dtype))


def describe(sizes: Mapping[str, Size | None], dtype: str) -> str:
    words = [f"{axis}={size}" if isinstance(size, int) else axis for axis, size in sizes.items()]
    return f"{dtype}({', '.join(words)})"


def axis_names(axes: Axes) -> tuple[str, ...]:
    if not isinstance(axes, Iterable):
        raise ShapeError(f'Axes go by name, such as "C" or "H W", but got {axes!r}.')
    names = tuple(axes.split() if isinstance(axes, str) else axes)
    for name in names:
        if not isinstance(name, str) or not _AXIS_NAME.fullmatch(name):
            raise ShapeError(
                f"{name!r} is no axis name. A name starts with a capital letter, and goes on with "
                "letters, digits or underscores."
            )
        if names.count(name) > 1:
            raise ShapeError(f"The axis {name} stands twice in ({', '.join(names)}). Rename one.")
    return names


def checked_size(axis: str, size: object) -> Size:
    if isinstance(size, Formula):
        return size
    if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
        raise ShapeError(f"The size of {axis} must be a whole number from 1 up, but is {size!r}.")
    return int(size)


FIXED_AXES = frozenset({BATCH, "C"})
"""Examples and features are told apart by their place, so masked ones never close ranks."""
