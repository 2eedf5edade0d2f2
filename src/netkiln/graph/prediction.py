"""Running a model on arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.arguments import listing, whole_number
from netkiln.errors import UsageError
from netkiln.graph.inputs import Batch, Port, common_length, read_inputs
from netkiln.tensor.core import Tensor
from netkiln.tensor.explanation import Explanation
from netkiln.tensor.padded import Masked, Padded, Ragged
from netkiln.tensor.step import Step
from netkiln.tensor.traced import WithMask
from netkiln.tensor.trees import arranged, map_members, members
from netkiln.tensor.types import BATCH

BATCH_SIZE = 256


class Predictor:
    """`by_row` says that every output has one row for each example, so a batch can be cut up.

    It keeps nothing of a call, so that any number of threads may use it at once.
    """

    def __init__(self, function: Callable[..., Any], ports: Sequence[Port], by_row: bool) -> None:
        arguments = [port.argument for port in ports]
        self.step = Step(function, arguments, seed=0)
        self.list_step = Step(lambda *x: map_members(_ragged, function(*x)), arguments, seed=0)
        """For lists of sequences: it gives a mask with each output that has a variable axis."""
        self.ports, self.by_row = ports, by_row
        self._dtype = np.dtype(ports[0].type.dtype)
        self._is_plain = len(ports) == 1 and not ports[0].reader
        self._example = (self._is_plain and ports[0].type.shape[1:]) or None

    def predict(self, x: Any, batch_size: int | None) -> Any:
        is_clean = type(x) is np.ndarray and x.dtype is self._dtype and batch_size is BATCH_SIZE
        if is_clean and x.shape[1:] == self._example and 0 < len(x) <= BATCH_SIZE:
            return self.step(x)  # on a small network, the checks below take longer than the call
        values = (x,) if type(x) is np.ndarray and self._is_plain else read_inputs(x, self.ports)
        batches, is_example, is_list = self._examples(values)
        if is_example:
            outputs = self.step(*map(Port.converted, self.ports, batches))
            if type(outputs) is np.ndarray and self.by_row:
                return outputs[0]
            return map_members(lambda y: y[0], outputs) if self.by_row else outputs
        count = common_length(self.ports, batches)
        if batch_size is not BATCH_SIZE:
            batch_size = count if batch_size is None else whole_number("batch_size", batch_size)
        if count > batch_size and self.by_row:
            return self._in_pieces(batches, batch_size, is_list)
        if is_list:
            outputs = self.list_step(*map(Port.converted, self.ports, map(_whole, batches)))
            return map_members(_unpadded, outputs)
        return self.step(*map(Port.converted, self.ports, batches))

    def explain(self, x: Any) -> Explanation:
        batches, _, is_list = self._batch(read_inputs(x, self.ports))
        common_length(self.ports, batches)
        step = self.list_step if is_list else self.step
        return step.explain(*map(Port.converted, self.ports, batches))

    def release(self) -> None:
        self.step.release()
        self.list_step.release()

    def warmup(self, batch_sizes: Any, sizes: Mapping[str, Any], masked: bool) -> None:
        """Prepare the programs for every combination of the sizes, but run none."""
        variable = sorted(
            {axis for port in self.ports for axis in port.argument.variable} - {BATCH}
        )
        if set(sizes) != set(variable):
            raise UsageError(
                f"warmup needs sizes for just the axes that vary, which are: {listing(variable)}. "
                f"It got: {listing(sizes)}."
            )
        if masked and not variable:
            raise UsageError(
                "warmup(masked=True) is for sequences, but no axis of an input varies."
            )
        choices = [_sizes("A batch size", batch_sizes), *map(_sizes, sizes, sizes.values())]
        for chosen in itertools.product(*choices):
            known = dict(zip([BATCH, *sizes], chosen))
            batches = [_zeros(port, known, masked) for port in self.ports]
            for step in (self.step, self.list_step)[: 1 + masked]:
                step._look_up(batches)

    def _in_pieces(self, batches: Sequence[Batch | Ragged], batch_size: int, is_list: bool) -> Any:
        count, results = len(batches[0]), list[Any]()
        step = self.list_step if is_list else self.step
        for start in range(0, count, batch_size):
            rows = slice(start, start + batch_size)
            outputs = step(*(port.converted(x[rows]) for port, x in zip(self.ports, batches)))
            parts = list(map(_unpadded, members(outputs)))
            results = results or [
                [] if isinstance(y, list) else np.empty((count, *y.shape[1:]), y.dtype)
                for y in parts
            ]
            for result, part in zip(results, parts):
                result[rows] = part
        return arranged(outputs, results)

    def _batch(self, values: Sequence[Any]) -> tuple[list[Batch], bool, bool]:
        """The rows of each input, whether they are one bare example, and whether any is a list."""
        batches, is_example, is_list = self._examples(values)
        return list(map(_whole, batches)), is_example, is_list

    def _examples(self, values: Sequence[Any]) -> tuple[list[Any], bool, bool]:
        """As `_batch`, but lists stay `Ragged`, so that each piece is padded only to its longest.

        Beside a padded array they are padded whole, since the sizes of the two may have to agree.
        """
        if len(values) == 1 and type(x := values[0]) is np.ndarray and x.dtype.kind in "biuf":
            port = self.ports[0]
            is_example = port.is_example(x)
            return [port.rows(x[None] if is_example else x)], is_example, False
        values = list(values)
        lists = list(map(Port.is_ragged, self.ports, values))
        for index, port in enumerate(self.ports):
            if not lists[index] and not isinstance(values[index], Masked):
                values[index] = port.array(values[index])
        arrays = (value.values if isinstance(value, Masked) else value for value in values)
        is_example = not any(lists) and all(map(Port.is_example, self.ports, arrays))
        if is_example:
            values = [
                Masked(x.values[None], x.valid[None]) if isinstance(x, Masked) else x[None]
                for x in values
            ]
        only_lists = lists == [None in port.type.shape[1:] for port in self.ports]
        batches = [
            port.sequences(value) if is_list and only_lists else port.rows(value)
            for port, value, is_list in zip(self.ports, values, lists)
        ]
        return batches, is_example, any(lists)


def _whole(batch: Batch | Ragged) -> Batch:
    return batch[:] if isinstance(batch, Ragged) else batch


def _ragged(y: Tensor) -> Tensor | WithMask:
    if BATCH not in y.axes or None not in y.type.shape[1:]:
        return y
    # Masked features keep their places, unless they are flattened steps.
    return WithMask(y.rename(C="C_steps") if y.type.sizes.get("C", 0) is None else y)


def _unpadded(y: Batch) -> Any:
    return y.rows() if isinstance(y, Padded) else y


def _sizes(what: str, given: Any) -> list[int]:
    several = given if isinstance(given, Iterable) else [given]
    return [whole_number(f"{what} of warmup", size) for size in several]


def _zeros(port: Port, sizes: Mapping[str, int], masked: bool) -> Batch:
    shape = [size or sizes[axis] for axis, size in port.type.sizes.items()]
    array = np.zeros(shape, port.type.dtype)
    return port.rows(list(array) if masked else array)
