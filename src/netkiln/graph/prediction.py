"""Running a model on arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netkiln.arguments import whole_number
from netkiln.graph.inputs import Port, common_length, in_order
from netkiln.ir.graph import Array
from netkiln.layers.node import arranged, leaves, map_leaves
from netkiln.tensor.arrays import numeric
from netkiln.tensor.explanation import Explanation
from netkiln.tensor.step import Step

BATCH_SIZE = 256


class Predictor:
    """`by_row` says that every output has one row for each example, so a batch can be cut up."""

    def __init__(self, function: Callable[..., Any], ports: Sequence[Port], by_row: bool) -> None:
        self.step = Step(function, [port.argument for port in ports], seed=0)
        self.ports, self.by_row = ports, by_row
        self._names = [port.name for port in ports]

    def __call__(self, x: Any, batch_size: int | None) -> Any:
        arrays, is_example = self._batch(x)
        if is_example:
            outputs = self._run(arrays)
            if type(outputs) is np.ndarray and self.by_row:
                return outputs[0]
            return map_leaves(lambda y: y[0], outputs) if self.by_row else outputs
        count = common_length(self.ports, arrays)
        if batch_size is not BATCH_SIZE:
            batch_size = count if batch_size is None else whole_number("batch_size", batch_size)
        if count <= batch_size or not self.by_row:
            return self._run(arrays)
        results: list[Array] = []
        for start in range(0, count, batch_size):
            rows = slice(start, start + batch_size)
            outputs = self._run([array[rows] for array in arrays])
            parts = leaves(outputs)
            results = results or [np.empty((count, *y.shape[1:]), y.dtype) for y in parts]
            for result, part in zip(results, parts):
                result[rows] = part
        return arranged(outputs, results)

    def explain(self, x: Any) -> Explanation:
        arrays, _ = self._batch(x)
        common_length(self.ports, arrays)
        return self.step.explain(*map(Port.converted, self.ports, arrays))

    def _run(self, arrays: Sequence[Array]) -> Any:
        return self.step(*map(Port.converted, self.ports, arrays))

    def _batch(self, x: Any) -> tuple[list[Array], bool]:
        """An array of rows for each input, and whether they are one bare example."""
        if type(x) is np.ndarray and len(self.ports) == 1:  # the usual call, kept short
            port = self.ports[0]
            return ([port.rows(x[None])], True) if port.is_example(x) else ([port.rows(x)], False)
        values = in_order(x, self._names, "input")
        arrays = [numeric(value, port.label) for port, value in zip(self.ports, values)]
        is_example = all(map(Port.is_example, self.ports, arrays))
        arrays = [array[None] for array in arrays] if is_example else arrays
        return list(map(Port.rows, self.ports, arrays)), is_example
