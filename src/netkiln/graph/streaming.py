"""Running a model on a sequence that arrives piece by piece."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln.data.arrays import numeric
from netkiln.data.axes import BATCH
from netkiln.data.feed import values_of
from netkiln.data.padding import Argument, Masked, Padded
from netkiln.data.ports import Batch, InputPort, common_length, read_inputs
from netkiln.errors import ShapeError, UsageError
from netkiln.graph.carrying import StreamedModel
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.dtypes import itemsize
from netkiln.ir.graph import Array
from netkiln.ir.sizes import evaluate, symbol, symbols_of
from netkiln.jit.step import Compiled
from netkiln.jit.traced import WithMask
from netkiln.layers.past import SLOT
from netkiln.module.recurrence import MAX_LENGTH
from netkiln.support.limits import room_for
from netkiln.support.trees import arranged, members
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

KEPT_BATCH_SIZES = 4


class Stream:
    """Feeds sequences to a model piece by piece, with the results that `predict` gives them whole.

    It keeps what recurrent layers, causal convolutions and causal attention need of the past, and
    reads the model's current weights. A model whose steps see each other in any other way is
    refused. An output that went through `LastStep` is the one for the sequence so far.

    Args:
        model: One whose sequences may have any length.
        max_length: The steps that attention without a `window` has room for. More are an error.

    >>> stream = nk.Stream(nk.Sequential(nk.Input(T=None, C=3), nk.LSTM(8)))
    >>> stream.feed(np.ones((2, 5, 3))).shape, stream.step(np.ones((2, 3))).shape
    ((2, 5, 8), (2, 8))
    """

    def __init__(self, model: Model, *, max_length: int = MAX_LENGTH) -> None:
        if not isinstance(model, Model):
            raise UsageError(f"Stream takes a model, but got {model!r}.")
        self._predictor = network_of(model).predictor
        self._max_length, self._model = max_length, model
        streamed = StreamedModel(self._predictor, max_length)
        self._ports, self._outputs = self._predictor.ports, streamed.outputs
        self._axes = symbols_of(*(size for type in streamed.types for size in type.shape))
        """Those whose sizes the states depend on."""
        make = functools.partial(
            _new_rows, streamed, self._ports, _passing_step(streamed, self._ports)
        )
        self._rows_for = functools.lru_cache(KEPT_BATCH_SIZES)(make)
        self.reset()

    def feed(self, x: Any) -> Any:
        """The outputs for the next steps x, given as to `predict`. Rows may differ in length."""
        values = read_inputs(x, self._ports)
        if self._has_no_rows(values):
            return self._predictor.nothing(values)
        batches, is_example, is_list = self._predictor.whole_batch(values)
        outputs = self._run(batches)
        parts = [y.rows() if is_list and "T" in y.axes else y.values for y in outputs]
        return self._arranged(outputs, parts, is_example)

    def step(self, x: Any) -> Any:
        """The outputs for one more step x. Neither they nor the inputs have the axis T."""
        chunks = list(map(_as_chunk, self._ports, read_inputs(x, self._ports)))
        if self._has_no_rows(chunks):
            empty = zip(members(self._outputs), members(self._predictor.nothing(chunks)))
            parts = [y.squeeze(x.index("T")) if "T" in x.axes else y for x, y in empty]
            return arranged(self._outputs, parts)
        batches, is_example, _ = self._predictor.whole_batch(chunks)
        outputs = self._run(batches)
        parts = [
            y.values.squeeze(y.axes.index("T")) if "T" in y.axes else y.values for y in outputs
        ]
        return self._arranged(outputs, parts, is_example)

    def reset(self, rows: Any = None) -> None:
        """Start new sequences: in all rows, or in those where the bool array `rows` is true."""
        if rows is None:
            self._rows: _Passed | _InPlace | None = None
            self._state_sizes: dict[str, int] = {}
            self._count: int | None = None
            return
        rows = numeric(rows, "The rows to reset")
        if rows.dtype != bool or rows.ndim != 1 or self._count not in (None, len(rows)):
            raise ShapeError(
                f"reset takes one bool for each of the stream's {self._count or 'coming'} rows, "
                f"but got {rows.dtype} of the shape {rows.shape}."
            )
        if self._rows and rows.any():
            if any(len(x) != len(rows) for x in self._rows.states):
                raise ShapeError(
                    "The model regroups its examples, so they can only be reset together."
                )
            for x in self._rows.states:
                x[rows] = 0

    def __copy__(self) -> Stream:
        """A stream that goes its own way from here."""
        twin = Stream(self._model, max_length=self._max_length)
        if self._rows:
            twin._rows, twin._count = twin._rows_for(**self._state_sizes), self._count
            twin._state_sizes = self._state_sizes
            for new, old in zip(twin._rows.states, self._rows.states):
                new[...] = old
        return twin

    def _has_no_rows(self, values: Sequence[Any]) -> bool:
        """Such a batch gives empty outputs, and leaves the stream as it is."""
        is_empty = all(map(InputPort.has_no_rows, self._ports, values))
        return is_empty and self._predictor.takes_no_rows

    def _run(self, batches: Sequence[Batch]) -> list[Padded]:
        count, sizes = self._checked_count(batches), self._sizes(batches)
        rows = self._rows
        if rows is None:
            rows = self._rows_for(**sizes)
            for x in rows.states:
                x[...] = 0
        elif self._state_sizes != sizes:
            raise ShapeError(
                f"The inputs have the sizes {sizes}, but the stream's state has "
                f"{self._state_sizes}. Call reset() first."
            )
        outputs = rows.advance(list(map(InputPort.converted, self._ports, batches)))
        self._rows, self._count, self._state_sizes = rows, count, sizes
        return list(outputs)

    def _sizes(self, batches: Sequence[Batch]) -> dict[str, int]:
        return {
            axis: size
            for port, x in zip(self._ports, batches)
            for axis, size in zip(port.type.axes, values_of(x).shape)
            if axis in self._axes and axis in port.argument.variable
        }

    def _checked_count(self, batches: Sequence[Batch]) -> int:
        count = common_length(self._ports, batches)
        if self._count not in (None, count):
            raise ShapeError(
                f"The batch has {count} rows, but the stream has {self._count}. Call reset() "
                "before a batch of another size."
            )
        if len(batches) > 1:
            steps = {
                port.name: values_of(x).shape[axes.index("T")]
                for port, x in zip(self._ports, batches)
                if "T" in (axes := port.type.axes)
            }
            if len(set(steps.values())) > 1:
                raise ShapeError(
                    f"All inputs must have the same number of steps, but have {steps}."
                )
        return count

    def _arranged(self, outputs: Sequence[Padded], parts: Sequence[Any], is_example: bool) -> Any:
        if is_example:
            parts = [part[0] if BATCH in y.axes else part for y, part in zip(outputs, parts)]
        return arranged(self._outputs, parts)


class _Passed:
    """States that a step takes and gives as arrays, so that it serves batches of every size."""

    def __init__(self, step: Compiled, zeros: Sequence[Array]) -> None:
        self._step, self.states = step, [x.copy() for x in zeros]

    def advance(self, inputs: Sequence[Batch]) -> Any:
        outputs, self.states = self._step.run([*inputs, *self.states])
        return outputs


class _InPlace:
    """States as variables, so that no step copies a cache. Each size of batch is compiled anew."""

    def __init__(
        self, model: StreamedModel, inputs: Sequence[Argument], zeros: Sequence[Array]
    ) -> None:
        self._model = model
        self._variables = [Variable(x, axes, dtype=x.dtype) for x, axes in zip(zeros, model.axes)]
        self.advance = Compiled(self._traced, inputs, seed=0).run

    @property
    def states(self) -> list[Array]:
        return [x.cell.array for x in self._variables]

    def _traced(self, *inputs: Tensor) -> list[WithMask]:
        outputs, last = _advance(self._model, *inputs, *(x.value for x in self._variables))
        for variable, x in zip(self._variables, last):
            variable.set(x)
        return outputs


def _advance(model: StreamedModel, *tensors: Tensor) -> tuple[list[WithMask], list[Tensor]]:
    outputs, last = model.run(tensors)
    return list(map(WithMask, members(outputs))), last


def _passing_step(model: StreamedModel, ports: Sequence[InputPort]) -> Compiled | None:
    """None if a state is a cache, or has a size that an argument cannot declare."""
    arguments = [port.argument for port in ports]
    for number, (axes, type) in enumerate(zip(model.axes, model.types)):
        variable = {axis: n for axis, n in zip(axes, type.shape) if not isinstance(n, int)}
        if SLOT in axes or any(n != symbol(axis) for axis, n in variable.items()):
            return None
        arguments.append(Argument(f"state {number}", axes, frozenset(variable)))
    return Compiled(functools.partial(_advance, model), arguments, seed=0)


def _new_rows(
    model: StreamedModel, ports: Sequence[InputPort], step: Compiled | None, /, **sizes: int
) -> _Passed | _InPlace:
    shapes = [[evaluate(size, sizes) for size in x.shape] for x in model.types]
    size = sum(math.prod(shape) * itemsize(x.dtype) for shape, x in zip(shapes, model.types))
    with room_for(size, "The state of this stream", "Lower max_length, or take fewer rows."):
        zeros = [np.broadcast_to(np.zeros((), x.dtype), n) for n, x in zip(shapes, model.types)]
        inputs = [x.argument._replace(variable=x.argument.variable - {*sizes}) for x in ports]
        return _Passed(step, zeros) if step else _InPlace(model, inputs, zeros)


def _as_chunk(port: InputPort, value: Any) -> Any:
    """One step as a sequence. Its axes are counted from the end, as N may be missing."""
    axes = port.type.axes
    if "T" not in axes:
        return value
    array = value.values if isinstance(value, Masked) else numeric(value, port.label)
    if len(axes) - array.ndim not in (1, 2):
        raise ShapeError(
            f"{port.label} is {port.type}, and step takes it without T, but got the shape "
            f"{array.shape}. Pass several steps to feed."
        )
    chunk = np.expand_dims(array, axes.index("T") - len(axes))
    return Masked(chunk, value.valid[..., None]) if isinstance(value, Masked) else chunk
