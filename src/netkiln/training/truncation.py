"""Truncated backpropagation through time: one update for each chunk of a batch's steps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.data.batches import Source
from netkiln.data.feed import Batch, values_of
from netkiln.data.padding import Padded
from netkiln.data.ports import FreeTargetPort
from netkiln.errors import ShapeError, UsageError
from netkiln.ir import primitives as p
from netkiln.ir.graph import Array, ordered
from netkiln.ir.sizes import symbol, symbols_of
from netkiln.jit.traced import WithMask
from netkiln.losses.targets import resized
from netkiln.module.recurrence import Carrier, remembering, varies_with_time
from netkiln.ops.operands import blaming
from netkiln.support.trees import members
from netkiln.tensor.alignment import padding_of
from netkiln.tensor.core import Tensor, placeholder
from netkiln.tensor.rows import at_front
from netkiln.tensor.trace import tracing
from netkiln.training.programs import Programs, Tensors


class Chunk(list[Any]):
    """A batch that goes on where the one before it ended."""


class Chunks:
    """A source whose batches are cut along T. All but the first part of a batch are a `Chunk`."""

    length = None

    def __init__(self, source: Source, programs: Programs, steps: int) -> None:
        self._source, self._programs, self._steps = source, programs, steps
        self.plan, self.keeps_position = (*source.plan, steps), source.keeps_position

    def batches(self, epoch: int = 0, done: int = 0) -> Iterator[Batch]:
        chunks = itertools.chain.from_iterable(map(self._cut, self._source.batches(epoch)))
        return itertools.islice(chunks, 0 if self.keeps_position else done, None)

    def _cut(self, batch: Batch) -> Iterator[Batch]:
        feed = self._programs.feed
        axes = [port.argument.axes for port in feed.ports]
        axes += [
            t.positions[: values_of(w).ndim] for t, w in zip(feed.weighted, batch[len(axes) :])
        ]
        if not self._is_ready(batch, axes):
            moved = self._programs.compiled(_steps_first).step_for(batch).run(batch)
            batch = [moved.get(index, x) for index, x in enumerate(batch)]
        lengths = _lengths(batch, axes)
        if len(lengths) > 1:
            raise ShapeError(
                "With truncate, inputs, targets and weights must have the same steps, but their "
                f"lengths along T are {sorted(lengths)}."
            )
        kind: type[list[Any]] = list
        for start in range(0, lengths.pop(), self._steps):
            span = slice(start, start + self._steps)
            chunk = kind(_part(x, own, span) for x, own in zip(batch, axes))
            inputs = (x for x, own in zip(chunk[: len(feed.inputs)], axes) if "T" in own)
            if kind is list or not all(map(_is_padding, inputs)):
                yield chunk
                kind = Chunk

    def _is_ready(self, batch: Batch, axes: Sequence[tuple[str, ...]]) -> bool:
        """Whether each row's steps come first, so that cutting by place cuts by step."""
        layouts = (layout for x in batch if isinstance(x, Padded) for layout in x.masks)
        is_packed = all(layout.packed == "T" for layout in layouts if "T" in layout.axes)
        return is_packed and len(_lengths(batch, axes)) == 1 and not self._marks_padding

    @functools.cached_property
    def _marks_padding(self) -> bool:
        with tracing():
            return any(padding_of(x, "T") for x in _trial_outputs(self._programs))


def _steps_first(programs: Programs, batch: Tensors) -> dict[int, WithMask]:
    """The sequences of a batch, by their index in it. Of the model, only its masks are run."""
    with ops.only_if(ops.constant(False)):  # its checks and writes are for the chunks
        outputs = _trained_outputs(programs, batch.inputs)
    tensors = [*batch.inputs, *map(resized, batch.targets, outputs)]
    sequence = next(x for x in (*outputs, *batch.inputs) if "T" in x.axes)
    weighted = itertools.chain(outputs[: len(batch.targets)], itertools.repeat(sequence))
    tensors += [resized(x, like, "weight") for x, like in zip(batch.weights, weighted)]
    paddings = [padding_of(x, "T") for x in (*outputs, *batch.inputs)]
    shared = tuple(x for x in paddings[0] if all(x in y for y in paddings[: len(outputs)]))
    padding = shared or next(filter(None, paddings[len(outputs) :]), ())
    return {
        index: WithMask(at_front(x, padding, "T"))
        for index, x in enumerate(tensors)
        if padding and "T" in x.axes
    }


def _trial_outputs(programs: Programs) -> list[Tensor]:
    return _trained_outputs(programs, [placeholder(port.type) for port in programs.feed.inputs])


def _trained_outputs(programs: Programs, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Those with a target or, if none has one, all."""
    outputs = programs.state.model(*inputs)
    return programs.objective.trained(outputs) or members(outputs)


def carrier_for(programs: Programs) -> Carrier:
    """What passes from one chunk to the next. A past without a bound does not."""
    model, feed = programs.state.model, programs.feed
    with blaming("truncate"):
        if {port.type.sizes.get("T", 0) for port in feed.inputs} - {0} != {None}:
            raise UsageError(f"It needs inputs of any length, as in Input(T=None, C=8): {model}.")
        with tracing(), remembering(max_length=None) as memory:
            outputs = _trial_outputs(programs)
        for target, output in zip(feed.targets, outputs):
            if isinstance(target, FreeTargetPort):
                raise UsageError(
                    f"{target.label} has axes of its own, so it cannot be cut where the inputs "
                    "are. Pass whole sequences."
                )
            if output.extents.get("T") != symbol("T"):
                raise UsageError(
                    "Inputs and targets are cut at the same steps, so an output must have a value "
                    f"for every step, but {target.name!r} has none or another number of them. Keep "
                    'T and its length, as with padding="same" and a stride of 1.'
                )
        for name, x in memory.initial.items():
            if isinstance(x, Tensor) and any(varies_with_time(*y.shape) for y in ordered([x.node])):
                raise UsageError(
                    f"The layer {name.rsplit(':', 2)[0]!r} starts from a state that sums up a "
                    "sequence, of which it would get only the first chunk. Pass whole sequences."
                )
        for node in ordered(x.node for x in memory.last.values()):
            op = node.op
            if isinstance(op, p.Slice) and op.step < 0 and "T" in symbols_of(node.shape[op.axis]):
                raise UsageError(
                    f"The layer {node.origin!r} reverses time before a layer that carries state, "
                    "which would then not lead into the next chunk. Pass whole sequences."
                )
    return Carrier(memory.last)


def _lengths(batch: Batch, axes: Sequence[tuple[str, ...]]) -> set[int]:
    return {values_of(x).shape[own.index("T")] for x, own in zip(batch, axes) if "T" in own}


def _part(x: Array | Padded, axes: tuple[str, ...], span: slice) -> Array | Padded:
    if isinstance(x, Padded):
        masks = {layout: _sliced(valid, layout.axes, span) for layout, valid in x.masks.items()}
        return Padded(_sliced(x.values, axes, span), axes, masks)
    return _sliced(x, axes, span)


def _sliced(x: Array, axes: tuple[str, ...], span: slice) -> Array:
    return np.array(x[tuple(span if axis == "T" else slice(None) for axis in axes)], order="C")


def _is_padding(x: Array | Padded) -> bool:
    return isinstance(x, Padded) and not all(valid.any() for valid in x.masks.values())
