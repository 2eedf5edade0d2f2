"""RNN, GRU and LSTM, Scan, and Loop with a number of rounds that is known."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import FormatError, UsageError
from netkiln.interop.onnx.operators.table import OPERATORS, one_of, operator, together
from netkiln.interop.onnx.positional import (
    EACH,
    dim,
    dim_names,
    dims,
    expanded,
    hidden,
    matched,
    named,
    numbered,
    part,
    position,
    scalar,
    shape_of,
)
from netkiln.ir.sizes import Size
from netkiln.module.recurrence import carry, memory_for
from netkiln.tensor.core import Tensor, broadcast

WEIGHTS = {1: "kernel", 2: "recurrent_kernel", 3: "bias"}
ACTIVATIONS = "Relu Tanh Sigmoid LeakyRelu ThresholdedRelu HardSigmoid Elu Softsign Softplus"
STEP = "Step"

Activation = Callable[[Tensor], Tensor]


class Direction(NamedTuple):
    """What a cell needs in one direction. Its weights have the gates along the axis Gate."""

    kernel: Tensor
    bias: Tensor
    peepholes: Tensor | None
    functions: Sequence[Activation]

    def recur(self, h: Tensor, first: int = 0, count: int | None = None) -> Tensor:
        """The recurrent share of some gates, or of all."""
        count = count or self.kernel.size("Gate")
        kernel, bias = (part(x, "Gate", first, count) for x in (self.kernel, self.bias))
        return ops.dot(h.rename(Unit="In"), kernel, "In") + bias


Cell = Callable[[Direction, list[Tensor], Tensor], list[Tensor]]


def _rows(x: Tensor, axis: str = "Gate") -> list[Tensor]:
    return [part(x, axis, index, 1).squeeze(axis) for index in range(x.size(axis))]


def _rnn(way: Direction, state: list[Tensor], x: Tensor) -> list[Tensor]:
    return [way.functions[0]((x + way.recur(state[0])).squeeze("Gate"))]


def _gru(linear_before_reset: int, way: Direction, state: list[Tensor], x: Tensor) -> list[Tensor]:
    (h,), (gate, squash), (update, reset, new) = state, way.functions, _rows(x)
    old = _rows(way.recur(h, 0, 3 if linear_before_reset else 2))
    update, reset = gate(update + old[0]), gate(reset + old[1])
    new += reset * old[2] if linear_before_reset else way.recur(reset * h, 2, 1).squeeze("Gate")
    return [(1 - update) * squash(new) + update * h]


def _lstm(way: Direction, state: list[Tensor], x: Tensor) -> list[Tensor]:
    (h, c), (gate, squash, squash_output) = state, way.functions
    enter, leave, forget, new = _rows(x + way.recur(h))
    peepholes = [] if way.peepholes is None else _rows(way.peepholes)
    if peepholes:
        enter, forget = enter + peepholes[0] * c, forget + peepholes[2] * c
    c = gate(forget) * c + gate(enter) * squash(new)
    return [gate(leave + peepholes[1] * c if peepholes else leave) * squash_output(c), c]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function that has an alpha or a beta takes the next one."""
    remaining, found = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    spelled = {name.lower(): name for name in ACTIVATIONS.split()}
    for name in names:
        one_of("activations", name.lower(), *spelled)
        function = OPERATORS[spelled[name.lower()]].function
        takes = inspect.signature(function).parameters
        settings = {key: left.pop(0) for key, left in remaining.items() if key in takes and left}
        found.append(functools.partial(function, **settings))
    return found


def _run(
    cell: Cell,
    defaults: str,
    inputs: Sequence[Any],
    states: Sequence[Tensor | None],
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    one_of("clip", clip, None)
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    x, kernel, recurrent, bias, lengths = inputs
    reverse = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    x = named(x, ["Row", "Step", "In"] if layout else ["Step", "Row", "In"])
    state_axes = ["Row", "Way", "Unit"] if layout else ["Way", "Row", "Unit"]
    units = recurrent.size("Dim2")
    one_of("hidden_size", hidden_size, units, None)

    def by_way(weight: Tensor, *last: str) -> list[Tensor]:
        weight = matched(named(weight, ["Way", "Gate", *last]), "Way", len(reverse))
        return _rows(weight.split("Gate", Gate=None, Unit=units), "Way")

    kernels, recurrents = by_way(kernel, "In"), by_way(recurrent, "In")
    gates, zero = kernels[0].size("Gate"), ops.constant(0, "", x.dtype)
    biases = by_way(zero.expand(A=len(reverse), B=2 * gates * units) if bias is None else bias)
    each = len(defaults.split())
    names = activations or defaults.split() * len(reverse)
    functions = _activations(names, activation_alpha, activation_beta)
    rows = hidden(x) | {"Row": x.extents["Row"], "Unit": units}

    def start(state: Tensor | None) -> list[Tensor]:
        if state is None:
            return [broadcast(zero, rows)] * len(reverse)
        state = matched(matched(named(state, state_axes), "Row", rows["Row"]), "Unit", units)
        return _rows(matched(state, "Way", len(reverse)), "Way")

    firsts = list(map(start, states))
    x = matched(x, "In", kernels[0].size("In"))
    valid = []
    if lengths is not None:
        lengths = matched(named(lengths, ["Row"]), "Row", rows["Row"])
        valid = [_within(lengths, x)]
        x = ops.where(valid[0], x, 0)  # a NaN in the padding would reach the gradients

    results = []
    for index, backward in enumerate(reverse):
        way = Direction(
            recurrents[index],
            part(biases[index], "Gate", gates, gates),
            None if peepholes is None else by_way(peepholes)[index],
            functions[index * each : (index + 1) * each],
        )
        projected = ops.dot(x, kernels[index], "In") + part(biases[index], "Gate", 0, gates)
        step = functools.partial(_step, cell, way)
        first = [state[index] for state in firsts]
        last, outputs = _scanned(step, first, projected, valid, backward)
        if lengths is not None:
            last = [ops.where(lengths > 0, y, 0) for y in last]
        results.append([y.expand(Way=1) for y in (outputs, *last)])
    outputs, *last = (ops.concat(ways, "Way") for ways in zip(*results))
    order = ["Row", "Step", "Way", "Unit"] if layout else ["Step", *state_axes]
    return [outputs.transpose(..., *order), *(y.transpose(..., *state_axes) for y in last)]


def _scanned(
    step: Callable[..., Any], first: list[Tensor], x: Tensor, valid: list[Tensor], backward: bool
) -> Any:
    """The last state and the outputs. A chunk of a longer sequence goes on from the one before."""
    rows = EACH + BATCH if EACH + BATCH in x.axes else "Row"
    chunk = x.rename(**{STEP: "T", rows: BATCH})
    if not memory_for(chunk):
        return ops.scan(step, first, [x, *valid], STEP, reverse=backward)
    if backward or valid:
        raise UsageError(
            "It runs backwards in time or takes lengths, so it cannot carry its state from one "
            "chunk of a sequence to the next. Pass whole sequences."
        )

    def advance(state: list[Tensor], _: Tensor) -> Any:
        last, outputs = ops.scan(step, [y.rename(**{BATCH: rows}) for y in state], [x], STEP)
        return [y.rename(**{rows: BATCH}) for y in last], (last, outputs)

    initial = [broadcast(y, hidden(x) | y.extents).rename(**{rows: BATCH}) for y in first]
    return carry(x.node.origin, advance, initial, chunk)


def _within(lengths: Tensor, x: Tensor) -> Tensor:
    steps = scalar(x.extents["Step"])
    message = "A length in sequence_lens must be in 0..{steps}, but is {length}."
    ops.check((lengths >= 0) & (lengths <= steps), message, steps=steps, length=lengths)
    return ops.positions(x, "Step") < lengths


def _step(cell: Cell, way: Direction, state: list[Tensor], step: list[Tensor]) -> Any:
    """Beyond its length, a row keeps its state and gives zeros."""
    x, *valid = step
    new = cell(way, state, x)
    if not valid:
        return new, new[0]
    return [ops.where(valid[0], a, b) for a, b in zip(new, state)], ops.where(valid[0], new[0], 0)


@operator("RNN", weights=WEIGHTS, shared=_run)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **settings: Any,
) -> list[Tensor]:
    return _run(_rnn, "Tanh", [x, w, r, b, lengths], [h], **settings)


@operator("GRU", weights=WEIGHTS, shared=_run)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **settings: Any,
) -> list[Tensor]:
    cell = functools.partial(_gru, linear_before_reset)
    return _run(cell, "Sigmoid Tanh", [x, w, r, b, lengths], [h], **settings)


@operator("LSTM", weights={**WEIGHTS, 7: "peepholes"}, shared=_run)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **settings: Any,
) -> list[Tensor]:
    one_of("input_forget", input_forget, 0)
    return _run(_lstm, "Sigmoid Tanh Tanh", [x, w, r, b, lengths], [h, c], peepholes, **settings)


Ints = Sequence[int] | None


@operator("Scan")
def scan(
    *operands: Tensor,
    body: Callable[[Sequence[Tensor]], list[Tensor]],
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> list[Tensor]:
    def in_order(x: Tensor) -> Tensor:
        return x.transpose(..., *dim_names(len(dims(x))))

    def cell(carries: list[Tensor], steps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # The scan may reorder a carry's axes, which go by position here.
        results = body([*map(in_order, carries), *steps])
        kept = [expanded(y, shape_of(x)) for x, y in zip(first, results)]
        return kept, list(map(numbered, results[len(carries) :]))

    first, given = list(operands[:-num_scan_inputs]), operands[-num_scan_inputs:]
    axes = scan_input_axes or [0] * len(given)
    sequences = [
        x.rename(**{dim(x, at): STEP}) for x, at in together("sequences and axes", given, axes)
    ]
    sequences = [matched(x, STEP, sequences[0].extents[STEP]) for x in sequences]
    last, stacks = ops.scan(cell, first, _directed(sequences, scan_input_directions), STEP)
    outputs = list(map(in_order, last))
    for y, at in zip(
        _directed(stacks, scan_output_directions), scan_output_axes or [0] * len(stacks)
    ):
        order = sorted(set(dims(y)) - {STEP})
        order.insert(position(at, len(order) + 1), STEP)
        outputs.append(y.transpose(..., *order))
    return outputs


@operator("Loop", static="count")
def loop(
    count: Size | list[Size] | None,
    condition: Tensor | None,
    *first: Tensor,
    body: Callable[[Sequence[Tensor]], list[Tensor]],
) -> list[Tensor]:
    def checked(values: Sequence[Tensor]) -> list[Tensor]:
        goes_on, *carries, number = values
        if condition is not None:
            ops.check(goes_on, "It ends before its count of rounds, which is not supported.")
        return body([number, goes_on, *carries])

    if count is None:
        raise FormatError("It has no count of rounds.")
    numbers = ops.arange("Dim0", count[0] if isinstance(count, list) else count).astype("int64")
    start = ops.constant(True) if condition is None else condition.squeeze()
    return scan(start, *first, numbers, body=checked, num_scan_inputs=1)[1:]


def _directed(sequences: list[Tensor], directions: Ints) -> list[Tensor]:
    pairs = together("sequences and directions", sequences, directions or [0] * len(sequences))
    return [ops.flip(x, STEP) if backward else x for x, backward in pairs]
