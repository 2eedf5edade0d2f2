"""Padded batches as arrays: on their way into a step, and on their way out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import BATCH, FIXED_AXES, axis_names
from netkiln.data.frames import Names, column_names, holds_lists, labels
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array


class Role(IntEnum):
    """What the masked places are, which decides how the steps of two tensors pair up."""

    HOLES = 0
    """Steps that `ops.mask` left out. The others keep their places."""
    MARKS = 1
    """Padding that a layer knew by its values."""
    PADDING = 2
    LIST = 3
    """The padding of a target that was a list, which can leave no step out."""


RowChoice: TypeAlias = slice | Array
"""A slice, or an array of indices."""

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Masked:
    """A padded array, and a bool array that is true where it holds data.

    `valid` is (N, T) for values of (N, T, C) or (N, C, T). In general it has the first of these
    axes, as many as its rank, in the order of the values: N, T, the variable axes, the rest.

    >>> nk.Masked(np.zeros((2, 3, 8)), np.arange(3) < [[3], [1]]).valid.sum(1).tolist()
    [3, 1]
    """

    values: Any
    valid: Any
    _columns = ()  # those of a frame of values; no field

    def __post_init__(self) -> None:
        if column_names(self.values):
            object.__setattr__(self, "_columns", labels(self.values))
        object.__setattr__(self, "values", numeric(self.values, "The values of nk.Masked"))
        valid = numeric(self.valid, "The mask of nk.Masked")
        if valid.dtype != bool and valid.ndim == 1 and valid.max(initial=0) > 1:
            raise DataError(
                f"The mask of nk.Masked must hold bool values, but holds {valid.max()}. If these "
                "are lengths, pass np.arange(steps) < lengths[:, None]."
            )
        object.__setattr__(self, "valid", clean(valid, "The mask of nk.Masked", "bool"))
        if not 1 <= self.valid.ndim <= self.values.ndim:
            raise ShapeError(
                f"A mask of shape {self.valid.shape} does not fit values of shape "
                f"{self.values.shape}. It needs some of their axes, as (N, T) does for (N, T, C)."
            )


def columns_of(batch: Masked) -> Names:
    """The column names of the frame that it was made from, if any."""
    return batch._columns  # noqa: SLF001


class Layout(NamedTuple):
    """What a trace knows of one factor of an argument's mask."""

    axes: tuple[str, ...]
    packed: str | None
    role: Role = Role.PADDING
    twin: int | None = None
    """An earlier argument that has the very same mask."""


@dataclass(eq=False, slots=True)
class Padded:
    """An array with named axes, and the factors of its mask."""

    values: Array
    axes: tuple[str, ...]
    masks: dict[Layout, Array]
    is_list: bool = False
    """Whether it was a list of examples, whose padded size means nothing."""

    def __len__(self) -> int:
        return int(self.values.shape[self.axes.index(BATCH)])

    def __getitem__(self, rows: RowChoice) -> Padded:
        """Some of the examples, with all of their padding."""
        return self.cut({BATCH: rows})

    def cut(self, parts: Mapping[str, RowChoice]) -> Padded:
        """A part along each of some axes, of which at most one is an array of indices."""

        def part(array: Array, axes: Sequence[str]) -> Array:
            return np.ascontiguousarray(array[tuple(parts.get(axis, _ALL) for axis in axes)])

        masks = {layout: part(valid, layout.axes) for layout, valid in self.masks.items()}
        return Padded(part(self.values, self.axes), self.axes, masks, self.is_list)

    def valid(self) -> Array:
        """The whole mask, in a shape that broadcasts against the values."""
        whole = np.ones((1,) * len(self.axes), bool)
        for layout, valid in self.masks.items():
            ordered = valid.transpose(np.argsort([self.axes.index(a) for a in layout.axes]))
            whole = whole & ordered[tuple(_ALL if a in layout.axes else None for a in self.axes)]
        return whole

    def converted(self, dtype: str, what: str) -> Padded:
        """The same batch in another dtype, which the padding need not fit."""
        try:
            values = clean(self.values, what, dtype)
        except DataError:
            values = clean(np.where(self.valid(), self.values, 0), what, dtype)
        return Padded(values, self.axes, self.masks, self.is_list)

    def rows(self) -> list[Array]:
        """Each example along N, cut down to its own steps."""
        examples = []
        for number, example in enumerate(np.moveaxis(self.values, self.axes.index(BATCH), 0)):
            for layout, valid in self.masks.items():
                own = [axis for axis in layout.axes if axis != BATCH]
                row = (
                    valid.take(number, layout.axes.index(BATCH)) if BATCH in layout.axes else valid
                )
                for axis in set(own) - FIXED_AXES:
                    index = [name for name in self.axes if name != BATCH].index(axis)
                    example = example.compress(_any_but(row, [own.index(axis)]), index)
            examples.append(example)
        return examples


class Ragged:
    """A checked list of examples that may differ along the variable axes. Nothing is padded yet."""

    def __init__(
        self, items: Iterable[Any], axes: tuple[str, ...], variable: Collection[str], what: str
    ) -> None:
        rows = [numeric(item, f"{what}, in example {index},") for index, item in enumerate(items)]
        inner = axes[1:]
        fixed = [index for index, axis in enumerate(inner) if axis not in variable]
        model = next((row for row in rows if row.size), rows[0])
        lengths = np.zeros((len(rows), len(inner)), int)
        for index, row in enumerate(rows):
            if row.shape == (0,) and model.ndim == len(inner):
                continue
            if row.ndim != len(inner):
                raise ShapeError(
                    f"{what} is a list, so each example must have the axes ({', '.join(inner)}), "
                    f"but example {index} has the shape {row.shape}."
                )
            if model.ndim == len(inner) and any(row.shape[i] != model.shape[i] for i in fixed):
                raise ShapeError(
                    f"{what} has examples of the shapes {model.shape} and {row.shape} (example "
                    f"{index}), for the axes ({', '.join(inner)}). They may differ only along "
                    f"{', '.join(axis for axis in inner if axis in variable)}."
                )
            lengths[index] = row.shape
        self._least = [1 if axis in variable else model.shape[i] for i, axis in enumerate(inner)]
        self.shape = (len(rows), *np.maximum(lengths.max(0), self._least).tolist())
        self._dtype = np.result_type(model.dtype, *{row.dtype for row in rows if row.size})
        self._rows, self._lengths = rows, lengths
        self._axes, self._variable, self._what = axes, variable, what

    def __len__(self) -> int:
        return len(self._rows)

    def keep_room(self) -> None:
        """From now on, pad any of the examples as far as the longest of all."""
        self._least = list(self.shape[1:])

    def __getitem__(self, rows: RowChoice) -> Padded:
        """Some of the examples, padded as far as the longest of them."""
        lengths = self._lengths[rows]
        shape = np.maximum(lengths.max(0), self._least)
        values = np.zeros((len(lengths), *shape), self._dtype)
        chosen = self._rows[rows] if isinstance(rows, slice) else [self._rows[i] for i in rows]
        for target, row in zip(values, chosen):
            if row.size:
                target[tuple(map(slice, row.shape))] = row
        lengths = lengths * lengths.all(1, keepdims=True)
        masks = {
            Layout((BATCH, axis), axis): np.arange(shape[index]) < lengths[:, index, None]
            for index, axis in enumerate(self._axes[1:])
            if axis in self._variable
        }
        return Padded(clean(values, self._what), self._axes, masks, is_list=True)


def as_padded(value: Any, axes: tuple[str, ...], variable: Collection[str], what: str) -> Padded:
    """An argument as a clean array, with a mask if it is `Masked` or a list of sequences."""
    if isinstance(value, Masked):
        return _from_masked(value, axes, variable, what)
    if is_list(value) and axes[:1] == (BATCH,) and any(axis in variable for axis in axes[1:]):
        return Ragged(value, axes, variable, what)[:]
    return Padded(clean(value, what), axes, {})


def with_twins(batches: Sequence[Padded]) -> Sequence[Padded]:
    """Note which arguments share a mask, so that no steps are moved to pair them up."""
    found = list(batches)
    seen: list[tuple[int, Layout, Array]] = []
    for index, batch in enumerate(batches):
        for layout, valid in batch.masks.items():
            if len(batch.masks) == 1 and not layout.packed:
                twins = (i for i, x, mask in seen if x == layout and np.array_equal(mask, valid))
                if (twin := next(twins, None)) is None:
                    seen.append((index, layout, valid))
                else:
                    found[index] = replace(batch, masks={layout._replace(twin=twin): valid})
    return found


def is_list(value: Any) -> bool:
    """Whether it is a list, a tuple or a column of objects or lists, and not empty."""
    return (isinstance(value, list | tuple) or holds_lists(value)) and len(value) > 0


def _from_masked(
    batch: Masked, axes: tuple[str, ...], variable: Collection[str], what: str
) -> Padded:
    values, valid = clean(batch.values, what), batch.valid
    if values.ndim != len(axes) or not values.size:
        return Padded(values, axes, {})  # for the step to refuse, as it does any such array
    ranked = sorted(axes, key=lambda axis: (axis != BATCH, axis != "T", axis not in variable))
    own = tuple(axis for axis in axes if axis in ranked[: valid.ndim])
    expected = tuple(values.shape[axes.index(axis)] for axis in own)
    if valid.shape != expected:
        raise ShapeError(
            f"{what} has the axes ({', '.join(axes)}) and the shape {values.shape}, so its mask "
            f"must have the shape {expected}, for ({', '.join(own)}), but has {valid.shape}."
        )
    if "C" in own and set(own) - FIXED_AXES:
        whole_steps = valid.all(own.index("C"))
        if np.array_equal(whole_steps, valid.any(own.index("C"))):
            valid, own = np.ascontiguousarray(whole_steps), tuple(a for a in own if a != "C")
    steps = [index for index, axis in enumerate(own) if axis not in FIXED_AXES]
    if len(steps) > 1:
        # Images of several sizes: a factor for each axis lets windows treat them one by one.
        lines = [valid.any(tuple(set(steps) - {index}), keepdims=True) for index in steps]
        if np.array_equal(valid, np.logical_and.reduce(np.broadcast_arrays(*lines))):
            masks = {}
            for index in steps:
                kept = [i for i in range(valid.ndim) if i == index or i not in steps]
                line = _any_but(valid, kept)
                masks[_layout(line, tuple(own[i] for i in kept))] = line
            return Padded(values, axes, masks)
    return Padded(values, axes, {_layout(valid, own): valid})


def _any_but(valid: Array, kept: Sequence[int]) -> Array:
    return np.ascontiguousarray(valid.any(tuple(set(range(valid.ndim)) - set(kept))))


def _layout(valid: Array, axes: tuple[str, ...]) -> Layout:
    steps = [axis for axis in axes if axis not in FIXED_AXES]
    if len(steps) != 1:
        return Layout(axes, None)
    along = valid.swapaxes(0, axes.index(steps[0]))
    return Layout(axes, None if (along[1:] > along[:-1]).any() else steps[0])


class Argument(NamedTuple):
    """An array argument, and those of its axes whose size may change without a new trace."""

    name: str
    axes: tuple[str, ...]
    variable: frozenset[str]

    @staticmethod
    def parse(name: str, axes: str) -> Argument:
        if not isinstance(axes, str):
            raise UsageError(f'The axes of {name!r} are a string such as "N C", not {axes!r}.')
        words = axes.split()
        marked = {word.removesuffix("?") for word in words if word.endswith("?")}
        names = axis_names(word.removesuffix("?") for word in words)
        return Argument(name, names, frozenset({BATCH, *marked}))

    @property
    def has_steps(self) -> bool:
        """Whether an axis other than the first may change its size."""
        return any(axis in self.variable for axis in self.axes[1:])

    def padded(self, value: Any) -> Padded:
        """The value as a clean array, with the factors of its mask if it has one."""
        if isinstance(value, Padded):
            return value
        return as_padded(value, self.axes, self.variable, f"The argument {self.name!r}")
