"""Cutting arrays into batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netkiln.graph.inputs import Port, common_length, in_order
from netkiln.ir.graph import Array
from netkiln.training.objective import Target


class Feed:
    """The way from a user's (x, y) to the arguments of a step: the inputs, then the targets."""

    def __init__(self, inputs: Sequence[Port], targets: Sequence[Target]) -> None:
        self.ports: list[Port | Target] = [*inputs, *targets]
        self.arguments = [port.argument for port in self.ports]
        self._inputs, self._targets = ([x.name for x in ports] for ports in (inputs, targets))

    def rows(self, x: Any, y: Any) -> list[Array]:
        """Arrays of the right shapes and of one length. Arrays are not yet copied or converted."""
        values = *in_order(x, self._inputs, "input"), *in_order(y, self._targets, "target")
        arrays = [port.rows(value) for port, value in zip(self.ports, values)]
        common_length(self.ports, arrays)
        return arrays

    def batch(self, x: Any, y: Any) -> Sequence[Array]:
        if len(self.ports) == 2 and type(x) is type(y) is np.ndarray:  # the usual call, kept short
            source, target = self.ports
            batch = source.converted(source.rows(x)), target.converted(target.rows(y))
            if len(x) == len(y):
                return batch
        return [port.converted(array) for port, array in zip(self.ports, self.rows(x, y))]

    def batches(
        self, arrays: Sequence[Array], size: int, order: Array | None = None
    ) -> Iterator[list[Array]]:
        """Only one batch at a time is gathered and converted, so the data is never copied whole."""
        pairs = list(zip(self.ports, arrays))
        for start in range(0, len(arrays[0]), size):
            rows = slice(start, start + size) if order is None else order[start : start + size]
            yield [port.converted(array[rows]) for port, array in pairs]
