"""The one route from a user's (x, y, sample_weight) to the arguments of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from netkiln.data.frames import Names
from netkiln.data.padding import Masked, Padded, Ragged, is_list
from netkiln.data.ports import (
    InputPort,
    Port,
    TargetPort,
    WeightPort,
    common_length,
    in_order,
    rank_of,
    read_inputs,
)
from netkiln.data.window_array import WindowArray
from netkiln.errors import UsageError
from netkiln.support.arguments import look_up
from netkiln.support.trees import map_members

Batch: TypeAlias = Sequence[Any]
"""An array or a `Padded` for each input, then for each target, then for any of their weights."""


class Feed:
    """Deals the user's values out to the ports of a model's inputs and of any targets.

    `added` stands for the losses that have no target, but do take sample weights.
    """

    def __init__(
        self,
        inputs: Sequence[InputPort],
        targets: Sequence[TargetPort] = (),
        added: Sequence[TargetPort] = (),
    ) -> None:
        self.inputs, self.targets, self.weighted = inputs, targets, [*targets, *added]
        self.ports: list[Port] = [*inputs, *targets]
        self._targets = [target.name for target in targets]
        self._takes_array = len(inputs) == 1 and not inputs[0].reader
        self._takes_pair = self._takes_array and len(targets) == 1
        first = inputs[0].type
        self._dtype, self._rank = np.dtype(first.dtype), len(first.axes)
        is_checked = inputs[0].cancelling and first.dtype != "float32"
        can_be_ready = self._takes_array and self._rank > 1 and not is_checked
        self._example = first.shape[1:] if can_be_ready else None

    def is_ready(self, x: Any, most: int) -> bool:
        """Whether x is an array of up to so many examples that a step can take as it is."""
        is_clean = type(x) is np.ndarray and x.dtype is self._dtype
        return is_clean and x.shape[1:] == self._example and 0 < x.shape[0] <= most

    def read(self, x: Any) -> Sequence[Any]:
        """The numbers for each input, with columns picked by name and categories as ids."""
        if self._takes_array and type(x) is np.ndarray and x.dtype.names is None:
            return (x,)
        return read_inputs(x, self.inputs)

    def examples(self, values: Sequence[Any]) -> tuple[list[Any], bool, bool]:
        """After `read`: each input's rows, whether it was one bare example, and whether a list.

        Lists stay `Ragged`, so that each slice of them is padded only to its longest. Beside a
        padded array they are padded whole, since the sizes of the two may have to agree.
        """
        ports = self.inputs
        if len(values) == 1 and type(x := values[0]) is np.ndarray and x.dtype.kind in "biuf":
            is_example = x.ndim < self._rank and ports[0].fits(x.shape)
            return [ports[0].shaped(x[None] if is_example else x)], is_example, False
        lists = list(map(InputPort.is_ragged, ports, values))
        values = [
            x if is_ragged or isinstance(x, Masked) else port.array(x)
            for port, x, is_ragged in zip(ports, values, lists)
        ]
        shapes = (values_of(x).shape for x in values)
        is_example = not any(lists) and all(map(InputPort.fits, ports, shapes))
        if is_example:
            values = [_as_batch(x) if isinstance(x, Masked) else x[None] for x in values]
        only_lists = lists == [port.argument.has_steps for port in ports]
        rows = [
            port.sequences(x) if is_ragged and only_lists else port.rows(x)
            for port, x, is_ragged in zip(ports, values, lists)
        ]
        return rows, is_example, any(lists)

    def batch(self, x: Any, y: Any, sample_weight: Any = None) -> Batch:
        """One batch with its targets, or one bare example, as a step takes it."""
        is_pair = self._takes_pair and sample_weight is None and type(x) is type(y) is np.ndarray
        if is_pair and x.ndim == self._rank and x.dtype.kind in "biuf" and y.dtype.kind in "biuf":
            source, target = self.ports  # there is nothing to deal out or to read
            batch = source.converted(source.shaped(x)), target.shaped(y)
            if x.shape[0] == y.shape[0]:
                return batch
        ports, values = self.assign(x, y, sample_weight, may_be_bare=True)
        rows = [port.rows(value) for port, value in zip(ports, values)]
        common_length(ports, rows)
        return [port.converted(all_rows(part)) for port, part in zip(ports, rows)]

    def known_names(self, x: Any, y: Any) -> list[Names]:
        """The column names by which `assign` reads this data. Training may yet add some."""
        return []

    def assign(
        self, x: Any, y: Any, sample_weight: Any, *, may_be_bare: bool = False
    ) -> tuple[list[Port], list[Any]]:
        """Each value as it was given, with the port that it enters through."""
        if y is None and self.targets:
            raise UsageError("The target y is missing. To learn the input itself, pass it twice.")
        values = [
            *read_inputs(x, self.inputs),
            *in_order({} if y is None else y, self._targets, "target"),
        ]
        if may_be_bare and all(map(InputPort.is_bare, self.inputs, values)):
            values, sample_weight = map_members(_as_batch, values), _as_batch(sample_weight)
        ports = self.ports
        if sample_weight is not None:
            weights = self._weights(sample_weight, values[0])
            ranks = [rank_of(weight, "sample_weight") for weight in weights]
            ports, values = [*ports, *map(WeightPort, self.weighted, ranks)], values + weights
        return ports, values

    def _weights(self, given: Any, first_input: Any) -> list[Any]:
        if not isinstance(given, Mapping):
            return [given] * len(self.weighted)
        names = dict.fromkeys(x.name for x in self.weighted)
        for name in given:
            look_up("trained output" if len(names) == len(self.targets) else "loss", name, names)
        ones = np.broadcast_to(1.0, _length(first_input))
        return [given.get(name, ones) for name in names]


def all_rows(rows: Any) -> Any:
    """As one batch, if they are kept in a form from which batches are made."""
    return rows[:] if isinstance(rows, Ragged | WindowArray) else rows


def _as_batch(example: Any) -> Any:
    if isinstance(example, Mapping):
        return map_members(_as_batch, example)
    if isinstance(example, Masked):
        return Masked(example.values[None], example.valid[None])
    return None if example is None else [example]


def _length(value: Any) -> int:
    value = values_of(value)
    return len(value) if is_list(value) else len(np.atleast_1d(value))


def values_of(rows: Any) -> Any:
    """The array without its mask."""
    return rows.values if isinstance(rows, Padded | Masked) else rows
