"""What the importers of other libraries' files share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from netkiln.checkpoint.variables import check_fit
from netkiln.data.axes import BATCH, axis_names
from netkiln.errors import UsageError
from netkiln.graph.blueprint import fill
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.support.arguments import listing, look_up
from netkiln.support.warning import warn

Described: TypeAlias = str | Input
"""An input as a user gives it: an `Input`, or its axes with any sizes, as in "N C H=28 W=28"."""
Inputs: TypeAlias = Described | Sequence[Described] | Mapping[str, Described] | None
Mask: TypeAlias = str | Literal[False] | None
"""The input that marks padding. None is the usual one, and False is none."""
Sizes: TypeAlias = dict[str, int | None]


def by_name(given: Inputs, names: Sequence[str]) -> dict[str, Described]:
    """Some of a file's inputs by their names, or all of them in order."""
    if given is None or isinstance(given, Mapping):
        for name in given or ():
            look_up("input", name, dict.fromkeys(names))
        return dict(given or {})
    each = list(given) if isinstance(given, list | tuple) else [given]
    if len(each) != len(names):
        raise UsageError(
            f"inputs describes {len(each)} inputs, but the model has {listing(names)}. Pass a dict "
            'by name, such as {"input": "N C H W"}.'
        )
    return dict(zip(names, each))  # type: ignore[arg-type]


def sizes_of(given: Described) -> Sizes:
    """All axes in order, N too. None stands for a size that is not given."""
    if isinstance(given, Input):
        return dict(given.type.sizes)
    words = [word.partition("=") for word in given.split()] if isinstance(given, str) else []
    sized = [(axis, size) for axis, equals, size in words if equals]
    if not words or not all(axis != BATCH and n.isdecimal() and int(n) for axis, n in sized):
        raise UsageError(
            f'An input is an nk.Input, or its axes as in "N C H=28 W=28", with any sizes but that '
            f"of {BATCH}, not {given!r}."
        )
    axes = axis_names([axis for axis, _, _ in words])
    return {axis: int(size) if size else None for axis, (_, _, size) in zip(axes, words)}


def example_sizes(given: Described) -> Sizes:
    """The axes after the batch, for a format that always has it first."""
    sizes = sizes_of(given)
    if next(iter(sizes)) != BATCH:
        raise UsageError(f'This format has the batch first, as in "N C H W", but got {given!r}.')
    del sizes[BATCH]
    return sizes


def strided(values: Array, shape: Sequence[int], strides: Sequence[int]) -> Array | None:
    """A view of flat values, or None unless it lies within them and is no larger."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides))
    is_sound = len(shape) == len(strides) <= 32 and min([*strides, *(n - 1 for n in shape), 0]) == 0
    if not is_sound or last >= values.size or math.prod(shape) > values.size:
        return None
    steps = [stride * values.itemsize if size > 1 else 0 for size, stride in zip(shape, strides)]
    return np.lib.stride_tricks.as_strided(values, shape, steps, writeable=False)


def common_start(a: Sequence[object], b: Sequence[object]) -> int:
    """How many sizes two shapes have in common at their start."""
    return next((i for i, (m, n) in enumerate(zip(a, b)) if m != n), min(len(a), len(b)))


def give_weights(model: Model, arrays: Mapping[str, Array]) -> None:
    """Fill a model from `abstract_init` with copies of the arrays, in the dtypes that it has."""
    dtypes = {name: x.dtype for name, x in model.variables.items()}
    copies = {name: np.array(x, dtypes.get(name), order="C") for name, x in arrays.items()}
    check_fit(model.variables, copies, "the model")
    fill(model, copies)


def warn_of_left_out(library: str, parts: str) -> None:
    if parts:
        warn(f"Training will differ from {library}'s, since these are left out: {parts}.")
