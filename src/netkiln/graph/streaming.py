"""Running a model on a sequence that arrives piece by piece."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln.data.arrays import numeric
from netkiln.data.axes import BATCH
from netkiln.data.padding import Masked, Padded
from netkiln.data.ports import Batch, InputPort, common_length, read_inputs
from netkiln.errors import ShapeError, UsageError
from netkiln.graph.causality import check_streamable, needed_states
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.jit.step import Compiled
from netkiln.jit.traced import WithMask
from netkiln.module.recurrence import Carrier, remembering
from netkiln.support.trees import arranged, members
from netkiln.tensor.alignment import by_place
from netkiln.tensor.core import Tensor, placeholder
from netkiln.tensor.trace import tracing


class Stream:
    """Feeds sequences to a model piece by piece, with the results that `predict` gives them whole.

    It keeps the state of the recurrent layers, and reads the model's current weights. A model
    whose steps see each other in any other way, as through attention or windows, is refused. An
    output that went through `LastStep` is the one for the sequence so far.

    >>> stream = nk.Stream(nk.Sequential(nk.Input(T=None, C=3), nk.LSTM(8)))
    >>> stream.feed(np.ones((2, 5, 3))).shape, stream.step(np.ones((2, 3))).shape
    ((2, 5, 8), (2, 8))
    """

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise UsageError(f"Stream takes a model, but got {model!r}.")
        self._model, self._predictor = model, network_of(model).predictor
        self._ports = self._predictor.ports
        self._outputs, states = first_chunk(model)
        self._carrier = Carrier(states)
        inputs = [port.argument for port in self._ports]
        self._begin = Compiled(self._advance, inputs, seed=0)
        self._resume = Compiled(self._advance, [*inputs, *self._carrier.arguments], seed=0)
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
            self._states: Sequence[Array] = ()
            self._count: int | None = None
            self._fresh: Array | None = None
            return
        rows = numeric(rows, "The rows to reset")
        if rows.dtype != bool or rows.ndim != 1 or self._count not in (None, len(rows)):
            raise ShapeError(
                f"reset takes one bool for each of the stream's {self._count or 'coming'} rows, "
                f"but got {rows.dtype} of the shape {rows.shape}."
            )
        if self._states and rows.any():
            self._fresh = rows.copy() if self._fresh is None else rows | self._fresh

    def _has_no_rows(self, values: Sequence[Any]) -> bool:
        """Such a batch gives empty outputs, and leaves the stream as it is."""
        is_empty = all(map(InputPort.has_no_rows, self._ports, values))
        return is_empty and self._predictor.takes_no_rows

    def _run(self, batches: Sequence[Batch]) -> list[Padded]:
        count = self._checked_count(batches)
        arguments: list[Any] = list(map(InputPort.converted, self._ports, batches))
        if self._fresh is None:
            arguments += self._states
        else:
            arguments += [Masked(x, ~self._fresh) for x in self._states]
        outputs, self._states = (self._resume if self._states else self._begin).run(arguments)
        self._count, self._fresh = count, None
        return list(outputs)

    def _advance(self, *tensors: Tensor) -> tuple[list[WithMask], list[Tensor]]:
        inputs, states = tensors[: len(self._ports)], tensors[len(self._ports) :]
        rows = inputs[0].extents[BATCH]
        outputs, last = self._carrier.run(lambda: self._model(*inputs), states, rows)
        return list(map(WithMask, members(outputs))), last

    def _checked_count(self, batches: Sequence[Batch]) -> int:
        count = common_length(self._ports, batches)
        if self._count not in (None, count):
            raise ShapeError(
                f"The batch has {count} rows, but the stream has {self._count}. Call reset() "
                "before a batch of another size."
            )
        if len(batches) > 1:
            steps = {
                port.name: (x.values if isinstance(x, Padded) else x).shape[axes.index("T")]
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


def first_chunk(model: Model) -> tuple[Any, dict[str, Tensor]]:
    """The outputs and the last states of a trial pass, if the model can run piece by piece."""
    ports = network_of(model).ports
    if {port.type.sizes.get("T", "absent") for port in ports} - {"absent"} != {None}:
        raise UsageError(
            "To carry its state, a model needs inputs of any length, as in Input(T=None, C=8), but "
            f"it takes {', '.join(str(port.type) for port in ports)}."
        )
    with tracing() as trace, remembering() as memory, by_place():
        outputs = model(*(placeholder(port.type) for port in ports))
        states = needed_states(members(outputs), memory.last)
        check_streamable(members(outputs), states.values(), trace)
    return outputs, states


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
