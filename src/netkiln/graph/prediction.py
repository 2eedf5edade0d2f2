"""Running a model on arrays."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from netkiln.data.axes import BATCH
from netkiln.data.feed import Feed, all_rows
from netkiln.data.padding import Masked, Padded, Ragged
from netkiln.data.ports import Batch, InputPort, common_length
from netkiln.errors import UsageError
from netkiln.graph.causality import mixes_examples
from netkiln.ir.sizes import evaluate, symbols_of
from netkiln.jit.step import Compiled, Explanation
from netkiln.jit.traced import WithMask
from netkiln.support.arguments import listing, whole_number
from netkiln.support.limits import TooLarge
from netkiln.support.trees import arranged, map_members, members
from netkiln.tensor.core import Tensor, placeholder
from netkiln.tensor.trace import Trace, tracing

Result = TypeVar("Result")


class _Default(int):
    """A default that can be told from the same number given by a caller."""


BATCH_SIZE: int = _Default(256)


class Predictor:
    """Runs a function on batches of any size. It keeps nothing of a call, so threads may share it.

    `by_row` says that every output has one row for each example, so pieces can be joined.
    """

    def __init__(
        self, function: Callable[..., Any], ports: Sequence[InputPort], by_row: bool
    ) -> None:
        arguments = [port.argument for port in ports]
        self.function, self.ports, self.feed, self.by_row = function, ports, Feed(ports), by_row
        self.step = Compiled(function, arguments, seed=0)
        self.list_step = Compiled(lambda *x: map_members(_ragged, function(*x)), arguments, seed=0)
        """For lists of sequences: it gives a mask with each output that has a variable axis."""

    @functools.cached_property
    def mixes_examples(self) -> bool:
        """Whether pieces of a batch would give other results than the whole."""
        outputs, trace = self._traced()
        return not self.by_row or mixes_examples(members(outputs), trace)

    @functools.cached_property
    def takes_no_rows(self) -> bool:
        """Whether no examples give empty outputs, which is not so for a mean over them."""
        sizes = _least_sizes(self.ports)
        shapes = (y.extents.values() for y in members(self._traced()[0]))
        return all(
            any(evaluate(x, sizes) <= 0 for x in shape if BATCH in symbols_of(x))
            for shape in shapes
        )

    @property
    def batch_size(self) -> int:
        """How many examples to take at a time, unless the user says."""
        return sys.maxsize if self.mixes_examples else int(BATCH_SIZE)

    def predict(self, x: Any, batch_size: int | None) -> Any:
        if batch_size is BATCH_SIZE and self.feed.is_ready(x, BATCH_SIZE):
            try:
                return self.step.run((x,))  # on a small network, the checks below take longer
            except (TooLarge, MemoryError):
                pass
        if type(x) is list and not x and self.takes_no_rows:
            return self.nothing([x] * len(self.ports))
        values = self.feed.read(x)
        is_filled = type(x) is np.ndarray and x.size
        if (
            not is_filled
            and all(map(InputPort.has_no_rows, self.ports, values))
            and self.takes_no_rows
        ):
            return self.nothing(values)
        batches, is_example, is_list = self.feed.examples(values)
        if is_example:
            outputs = self.step.run([*map(InputPort.converted, self.ports, batches)])
            if type(outputs) is np.ndarray and self.by_row:
                return outputs[0]
            return map_members(lambda y: y[0], outputs) if self.by_row else outputs
        count = common_length(self.ports, batches)
        if batch_size is BATCH_SIZE:
            batch_size = self.batch_size if count > BATCH_SIZE else count
        else:
            batch_size = count if batch_size is None else whole_number("batch_size", batch_size)
        if count <= batch_size or not self.by_row:
            try:
                whole = [*map(InputPort.converted, self.ports, map(all_rows, batches))]
                if not is_list:
                    return self.step.run(whole)
                return map_members(_unpadded, self.list_step.run(whole))
            except (TooLarge, MemoryError):
                if self.mixes_examples:
                    raise
        return self._in_pieces(batches, batch_size, is_list)

    def pieces(
        self, run: Callable[[slice], Result], count: int, size: int
    ) -> Iterator[tuple[slice, Result]]:
        """`run` on `size` of the rows at a time, or on fewer if so many do not fit in memory."""
        start = 0
        while start < count:
            rows = slice(start, min(start + size, count))
            try:
                result = run(rows)
            except (TooLarge, MemoryError) as error:
                if rows.stop - start == 1 or self.mixes_examples:
                    raise
                # A power of two, whose code other calls share, that leaves memory for them too.
                room = (rows.stop - start) * getattr(error, "fitting", 0.5) / 2
                size = 1 << max(int(room), 1).bit_length() - 1
            else:
                yield rows, result
                start = rows.stop

    def explain(self, x: Any) -> Explanation:
        batches, _, is_list = self.whole_batch(self.feed.read(x))
        common_length(self.ports, batches)
        step = self.list_step if is_list else self.step
        return step.explain([*map(InputPort.converted, self.ports, batches)])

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
            for step in [self.step, self.list_step] if masked else [self.step]:
                step.look_up(batches)

    def _in_pieces(self, batches: Sequence[Batch | Ragged], batch_size: int, is_list: bool) -> Any:
        count, results = len(batches[0]), list[Any]()
        step = self.list_step if is_list else self.step

        def run(rows: slice) -> Any:
            return step.run([port.converted(x[rows]) for port, x in zip(self.ports, batches)])

        for rows, outputs in self.pieces(run, count, batch_size):
            parts = list(map(_unpadded, members(outputs)))
            results = results or [
                [] if isinstance(y, list) else np.empty((count, *y.shape[1:]), y.dtype)
                for y in parts
            ]
            for result, part in zip(results, parts):
                result[rows] = part
        return arranged(outputs, results)

    def _traced(self) -> tuple[Any, Trace]:
        with tracing() as trace:
            return self.function(*(placeholder(port.type) for port in self.ports)), trace

    def nothing(self, values: Sequence[Any]) -> Any:
        """The outputs for no examples."""
        sizes, is_list = _least_sizes(self.ports), False
        for port, value in zip(self.ports, values):
            shape = np.shape(value.values if isinstance(value, Masked) else value)
            sizes |= dict(zip(port.type.axes, shape))
            is_list |= len(shape) == 1 and None in port.type.shape[1:]

        def empty(y: Tensor) -> Any:
            if is_list and None in y.type.shape[1:]:
                return []
            return np.empty([max(evaluate(x, sizes), 0) for x in y.extents.values()], y.dtype)

        return map_members(empty, self._traced()[0])

    def whole_batch(self, values: Sequence[Any]) -> tuple[list[Batch], bool, bool]:
        """As `Feed.examples`, but with lists of sequences padded."""
        batches, is_example, is_list = self.feed.examples(values)
        return list(map(all_rows, batches)), is_example, is_list


def _least_sizes(ports: Sequence[InputPort]) -> dict[str, int]:
    return {axis: 1 for port in ports for axis in port.argument.variable} | {BATCH: 0}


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


def _zeros(port: InputPort, sizes: Mapping[str, int], masked: bool) -> Any:
    shape = [size or sizes[axis] for axis, size in port.type.sizes.items()]
    array = np.zeros(shape, port.type.dtype)
    return port.rows(list(array) if masked else array)
