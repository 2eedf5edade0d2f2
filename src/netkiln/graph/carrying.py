"""A model as a function of a chunk and of its state, for streams, generation and exports."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import UsageError
from netkiln.graph.causality import LENGTH, check_streamable
from netkiln.graph.prediction import Predictor
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Type, next_serial, ordered
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import Size, symbol
from netkiln.module.recurrence import (
    MAX_LENGTH,
    Advance,
    Carrier,
    RecurrentMemory,
    varies_with_time,
)
from netkiln.support.arguments import whole_number
from netkiln.support.trees import leaves, members
from netkiln.tensor.alignment import by_place
from netkiln.tensor.core import Tensor, placeholder
from netkiln.tensor.trace import tracing


class StreamedModel:
    """Zeros start a sequence. Where a layer starts otherwise, a last state says who has begun.

    `axes` and `types` are those of the states, each with N first.
    """

    def __init__(self, predictor: Predictor, max_length: int = MAX_LENGTH) -> None:
        self._predictor, room = predictor, whole_number("max_length", max_length)
        ports = predictor.ports
        if {port.type.sizes.get("T", "absent") for port in ports} - {"absent"} != {None}:
            raise UsageError(
                "To carry its state, a model needs inputs of any length, as in Input(T=None, C=8), "
                f"but it takes {', '.join(str(port.type) for port in ports)}."
            )
        inputs = [placeholder(port.type) for port in ports]
        self.outputs, last, self._primed = first_chunk(predictor, inputs, room)
        self._carrier = Carrier(last, room)
        self.axes, self.types = list[tuple[str, ...]](), list[Type]()
        for name, sizes in self._carrier.sizes.items():
            extents = {BATCH: symbol(BATCH)} | dict(last[name].extents)
            self.axes.append(tuple(sizes))
            self.types.append(Type(tuple(extents[axis] for axis in sizes), last[name].dtype))
        if self._primed:
            self.axes.append((BATCH,))
            self.types.append(Type((symbol(BATCH),), "bool"))

    def run(self, tensors: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """The outputs and the next states, from the model's inputs and then the states."""
        count, flags = len(self._predictor.ports), []
        inputs, states = tensors[:count], tensors[count:]
        rows = inputs[0].extents[BATCH]
        if self._primed:
            has_begun, named = states[-1], zip(self._carrier.sizes, states)
            states = [ops.mask(x, has_begun) if name in self._primed else x for name, x in named]
            flags = [has_begun | True]
        outputs, last = self._carrier.run(lambda: self._predictor.function(*inputs), states, rows)
        return outputs, last + flags


class FirstChunk(NamedTuple):
    """What a trial pass shows, as tensors without values."""

    outputs: Any
    states: dict[str, Tensor]
    """Those that the outputs need, as they do not a critic's beside a policy."""
    primed: set[str]
    """The states that start from anything but zeros."""


def first_chunk(predictor: Predictor, inputs: Sequence[Tensor], max_length: Size) -> FirstChunk:
    """A trial pass, which raises unless chunks along the symbol T give what the whole does."""
    with tracing() as trace, by_place():
        trace.recomputes = False  # a copy of a layer's nodes would not be known as the layer's
        trial = _Trial({}, max_length)
        with trial.opened():
            outputs = predictor.function(*inputs)
        results = members(outputs)
        needed = trial.needed([z.node for y in results for z in (y, *y.factors)])
        states = {name: x for name, x in trial.last.items() if name in needed}
        for name, x in states.items():
            if varies_with_time(*x.node.shape):
                raise UsageError(
                    f"The state {name!r} is {x}, but a state must have the same size after chunks "
                    "of any length."
                )
        spans = [use.serials for use in trial.uses if use.length == LENGTH]
        check_streamable(results, states.values(), spans, trial.totals, trace)
    return FirstChunk(
        outputs, states, {name for name in needed if not _is_zero(trial.initial[name])}
    )


class _Use(NamedTuple):
    """One call of `carry`, with the serials of the nodes that it made."""

    names: Sequence[str]
    serials: range
    length: Size


class _Trial(RecurrentMemory):
    """Notes what each call of `carry` makes, since its layer answers for that."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.uses: list[_Use] = []
        self.totals: set[Node] = set()
        """The outputs without T, which are those of the sequence so far."""

    def advance(self, names: Sequence[str], function: Advance, initial: Any, x: Tensor) -> Any:
        # No node is shared with the code around it, for which the layer does not answer.
        start, outer, self.trace.remembered = next_serial(), self.trace.remembered, {}
        output = super().advance(names, function, initial, x)
        self.trace.remembered = outer
        self.uses.append(_Use(names, range(start, next_serial()), x.extents["T"]))
        self.totals.update(y.node for y in leaves(output) if not varies_with_time(*y.node.shape))
        return output

    def needed(self, roots: Sequence[Node], known: Collection[str] = ()) -> set[str]:
        """The states that lead to the roots, in this chunk or through states in later ones."""
        nodes = ordered([*roots, *(self.last[name].node for name in known)])
        used = (use for use in self.uses if any(x.serial in use.serials for x in nodes))
        found = {name for use in used for name in use.names}
        return found if len(found) == len(known) else self.needed(roots, found)


def _is_zero(x: Tensor | float) -> bool:
    if not isinstance(x, Tensor):
        return x == 0
    return all(isinstance(y.op, p.Broadcast) or literal(y) == 0 for y in ordered([x.node]))
