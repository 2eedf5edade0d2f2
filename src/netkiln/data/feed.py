"""The way from a user's (x, y, sample_weight) to the arguments of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from netkiln.data.padding import Masked, Padded, is_list
from netkiln.data.ports import Port, common_length, in_order, read_inputs
from netkiln.data.targets import SampleWeight, Target, rank_of
from netkiln.errors import UsageError
from netkiln.support.arguments import look_up
from netkiln.support.trees import map_members

AnyPort: TypeAlias = Port | Target | SampleWeight
Batch: TypeAlias = Sequence[Any]
"""An array or a `Padded` for each input, then for each target, then for any of their weights."""


class Feed:
    def __init__(self, inputs: Sequence[Port], targets: Sequence[Target]) -> None:
        self.inputs, self.targets = inputs, targets
        self.ports: list[AnyPort] = [*inputs, *targets]
        self._targets = [target.name for target in targets]
        self._is_plain = len(self.ports) == 2 and not inputs[0].reader

    def batch(self, x: Any, y: Any, sample_weight: Any = None) -> Batch:
        if self._is_plain and sample_weight is None and type(x) is type(y) is np.ndarray:
            source, target = self.ports  # the usual call, kept short
            if x.ndim == len(source.argument.axes) and x.dtype.names is None is y.dtype.names:
                batch = source.converted(source.rows(x)), target.rows(y)
                if len(x) == len(y):
                    return batch
        ports, values = self.assign(x, y, sample_weight, may_be_bare=True)
        rows = [port.rows(value) for port, value in zip(ports, values)]
        common_length(ports, rows)
        return [port.converted(part) for port, part in zip(ports, rows)]

    def assign(
        self, x: Any, y: Any, sample_weight: Any, *, may_be_bare: bool = False
    ) -> tuple[list[AnyPort], list[Any]]:
        """Each value as it was given, with the port that it enters through."""
        if y is None:
            raise UsageError("The target y is missing. To learn the input itself, pass it twice.")
        values = [*read_inputs(x, self.inputs), *in_order(y, self._targets, "target")]
        if may_be_bare and all(map(Port.is_bare, self.inputs, values)):
            values, sample_weight = map_members(_as_batch, values), _as_batch(sample_weight)
        ports = self.ports
        if sample_weight is not None:
            weights = self._weights(sample_weight, values[0])
            ranks = [rank_of(weight, "sample_weight") for weight in weights]
            ports, values = [*ports, *map(SampleWeight, self.targets, ranks)], values + weights
        return ports, values

    def _weights(self, given: Any, first_input: Any) -> list[Any]:
        if not isinstance(given, Mapping):
            return [given] * len(self.targets)
        for name in given:
            look_up("trained output", name, dict.fromkeys(self._targets))
        ones = np.broadcast_to(1.0, _length(first_input))
        return [given.get(name, ones) for name in self._targets]


def _as_batch(example: Any) -> Any:
    if isinstance(example, Mapping):
        return map_members(_as_batch, example)
    if isinstance(example, Masked):
        return Masked(example.values[None], example.valid[None])
    return None if example is None else [example]


def _length(value: Any) -> int:
    value = value.values if isinstance(value, Masked) else value
    return len(value) if is_list(value) else len(np.atleast_1d(value))


def values_of(rows: Any) -> Any:
    return rows.values if isinstance(rows, Padded) else rows
