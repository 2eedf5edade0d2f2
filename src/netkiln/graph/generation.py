"""Continuing prompts token by token, in one compiled loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.data.padding import Argument, Layout, Padded
from netkiln.data.ports import Batch, InputPort, common_length
from netkiln.errors import ShapeError, UsageError
from netkiln.graph.carrying import first_chunk
from netkiln.graph.causality import LENGTH
from netkiln.graph.decoding import PLACE, Beams, Choice, Rules, Sequences, drawn
from netkiln.graph.prediction import Predictor
from netkiln.ir import build
from netkiln.ir.dtypes import FLOATS, INTEGERS
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Size, symbol
from netkiln.jit.step import Compiled, checked_seed
from netkiln.layers.recurrent import step_at
from netkiln.losses.meaning import made_by
from netkiln.module.recurrence import Carrier
from netkiln.ops.control import run_while
from netkiln.support.arguments import real_number, whole_number
from netkiln.support.limits import require_memory
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.factors import new_factor
from netkiln.tensor.trace import tracing

WHOLE = "T_whole"
"""The steps of the other inputs. Under a symbol of their own, no layer takes them for a chunk."""
LEAST_PROMPT, LEAST_ROOM = 16, 64
"""Shorter ones are padded, so that they share their code."""
_LEAST_TEMPERATURE = 1e-30


class Method(NamedTuple):
    """What needs a program of its own."""

    beams: int
    draws: bool
    is_cut: bool


class Generator:
    """Runs the prompts as one chunk, and then each token as another, on the carried state."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._ports = predictor, predictor.ports
        self._index, output = _prompt_and_output(predictor)
        self._count, self._gives_probabilities = output.size("C"), made_by(output) == "softmax"
        port = self._ports[self._index]
        if self._count - 1 > np.iinfo(port.type.dtype).max:
            raise UsageError(
                f"The model chooses among {self._count} tokens, more than the {port.type.dtype} of "
                f'its input {port.name!r} can hold. Declare nk.Input(dtype="int32").'
            )
        first_chunk(predictor, _placeholders(self._ports, self._index), 1)
        self._step = functools.cache(self._compiled)

    def generate(
        self,
        x: Any,
        steps: int,
        end: Any,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        beams: int,
        length_penalty: float,
        seed: int | None,
    ) -> Any:
        method, steps = _method(temperature, top_k, top_p, beams), whole_number("steps", steps)
        if method.beams > 1 and self._predictor.mixes_examples:
            raise UsageError("The model's examples affect each other, and so would its beams.")
        rules = [
            self._is_end(end),
            np.float64(max(temperature or 1, _LEAST_TEMPERATURE)),
            np.int64(min(top_k or self._count, self._count)),
            np.float64(top_p if top_p and top_p < 1 else math.inf),
            np.float64(real_number("length_penalty", length_penalty, 0)),
        ]
        predictor, number = self._predictor, checked_seed(seed)
        values = predictor.feed.read(x)
        if all(map(InputPort.has_no_rows, self._ports, values)):
            return []
        batches, is_example, _ = predictor.whole_batch(values)
        common_length(self._ports, batches)
        inputs = [port.argument.padded(port.converted(x)) for port, x in zip(self._ports, batches)]
        prompts = inputs[self._index]
        room = max(prompts.values.shape[1] + steps, LEAST_ROOM)
        size = 8 * len(prompts.values) * method.beams * room
        require_memory(size, f"Generating {steps:,} tokens", "Take fewer steps, prompts or beams.")
        places = np.zeros(room, bool)
        arguments = [_padded(x) if x is prompts else _as_whole(x) for x in inputs]
        ids = self._step(method).run(
            [*arguments, np.zeros(1, bool), places, np.int64(steps), *rules], number
        )
        rows = [row[row >= 0] for row in ids]
        return rows[0] if is_example else rows

    def _is_end(self, end: Any) -> Array:
        ends = [] if end is None else members(end.tolist() if isinstance(end, np.ndarray) else end)
        for token in ends:
            if whole_number("end", token, 0) >= self._count:
                raise UsageError(f"end is {token}, but the model has only {self._count} tokens.")
        return np.isin(np.arange(self._count), ends)

    def _compiled(self, method: Method) -> Compiled:
        inputs = [
            Argument(x.name, _renamed(x.axes), frozenset(_renamed(x.variable)))
            if index != self._index
            else x
            for index, x in enumerate(port.argument for port in self._ports)
        ]
        sizes = [Argument.parse("step", "T?"), Argument.parse("places", f"{PLACE}?")]
        rules = [Argument.parse(name, "C" if name == "is_end" else "") for name in Rules._fields]
        return Compiled(functools.partial(self._decode, method), [*inputs, *sizes, *rules], seed=0)

    def _decode(self, method: Method, *tensors: Tensor) -> Tensor:
        """Two arguments only lend their sizes: those of a chunk of one step, and of the caches."""
        count = len(self._ports)
        inputs = [x.rename(**{WHOLE: "T"}) if WHOLE in x.axes else x for x in tensors[:count]]
        one_step, room = tensors[count].extents["T"], tensors[count + 1].extents[PLACE]
        rules, prompts = Rules(*tensors[count + 2 :]), inputs[self._index]
        trial = first_chunk(self._predictor, _placeholders(self._ports, self._index), room)
        carrier = Carrier(trial.states, room)

        def run(chunk: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            given = [chunk if index == self._index else x for index, x in enumerate(inputs)]
            y, last = carrier.run(
                lambda: self._predictor.function(*given), states, chunk.extents[BATCH]
            )
            return members(y)[0], last

        y, states = run(prompts, ())
        y = step_at(y, -1) if "T" in y.axes else y
        ops.check(
            _has_values(y),
            "A prompt is empty, or all padding, so no token follows from it. Begin with a start "
            "token that the model does not mask.",
        )
        logits, rows = self._logits(y), prompts.extents[BATCH]
        search: Sequences | Beams = Sequences(
            ops.constant(-1, dtype="int64").expand(**{BATCH: rows, PLACE: room}),
            ops.constant(False).expand(**{BATCH: rows}),
        )
        if method.beams > 1:
            search = Beams.start(Sequences(*search), method.beams, logits.dtype)
            prompt_of = ops.arange(BATCH, rows * method.beams) // method.beams
            (logits,), states, inputs = (_rows(x, prompt_of) for x in ([logits], states, inputs))

        def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            place, search, logits, states = carry
            peak = logits.max("C")
            ops.check(ops.isfinite(peak), "The model's largest logit is {peak}.", peak=peak)
            choice: Choice
            if isinstance(search, Beams):
                search, choice = search.extended(logits, place, rules)
            else:
                tokens = drawn(logits, rules, method.is_cut) if method.draws else logits.argmax("C")
                search, choice = search.extended(tokens, place, rules)
            if choice.parents is not None:
                logits, *states = _rows([logits, *states], choice.parents)
            y, states = run(_as_chunk(choice.tokens.astype(prompts.dtype), one_step), states)
            y = y.sum("T") if "T" in y.axes else y
            return place + 1, search, ops.where(_has_values(y), self._logits(y), logits), states

        # Hoisting leaves an encoder, and its keys and values, outside the loop.
        first = ops.constant(0, dtype="int64"), search, logits, states
        ids: Tensor = run_while(lambda x: ~x[1].done.all(), turn, first, hoists=True)[1].ids
        return ids

    def _logits(self, y: Tensor) -> Tensor:
        return ops.unmask(ops.log(y) if self._gives_probabilities else y, -math.inf)


def _method(
    temperature: float | None, top_k: int | None, top_p: float | None, beams: int
) -> Method:
    if top_k is not None:
        whole_number("top_k", top_k)
    if top_p is not None and not 0 < real_number("top_p", top_p) <= 1:
        raise UsageError(f"top_p must be above 0 and at most 1, but is {top_p!r}.")
    is_cut = top_k is not None or top_p is not None
    draws = is_cut if temperature is None else real_number("temperature", temperature, 0) > 0
    if whole_number("beams", beams) > 1 and draws:
        raise UsageError(
            "A search with beams draws nothing. Leave out temperature, top_k and top_p."
        )
    return Method(int(beams), draws, is_cut and draws)


def _prompt_and_output(predictor: Predictor) -> tuple[int, Tensor]:
    """The input of tokens whose steps the output follows, and that output without a value."""
    ports, found = predictor.ports, []
    for index, port in enumerate(ports):
        if port.type.sizes == {BATCH: None, "T": None} and port.type.dtype in INTEGERS:
            with tracing(), suppress(ShapeError):  # another input has to have its steps
                y, *more = members(predictor.function(*_placeholders(ports, index)))
                has_rows = y.extents.get(BATCH) == symbol(BATCH) and y.dtype in FLOATS
                fits = set(y.axes) - {"T"} == {BATCH, "C"} and y.extents.get("T", LENGTH) == LENGTH
                if has_rows and fits and not more:
                    found.append((index, y))
    if len(found) != 1:
        taken = ", ".join(str(port.type) for port in ports)
        raise UsageError(
            'To generate, a model needs an input of tokens, as Input(T=None, dtype="int32"), and '
            "one output, with the logits of the next token along C at each of their steps. Any "
            f"other input must have steps of its own. This one takes {taken}."
        )
    return found[0]


def _placeholders(ports: Sequence[InputPort], prompt: int) -> list[Tensor]:
    def shape(index: int, port: InputPort) -> tuple[Size, ...]:
        axes = port.type.axes if index == prompt else _renamed(port.type.axes)
        return tuple(size or symbol(axis) for axis, size in zip(axes, port.type.shape))

    return [
        Tensor(build.parameter(shape(index, port), port.type.dtype), port.type.axes)
        for index, port in enumerate(ports)
    ]


def _renamed(axes: Any) -> tuple[str, ...]:
    return tuple(WHOLE if axis == "T" else axis for axis in axes)


def _as_whole(x: Padded) -> Batch:
    masks = {
        at._replace(axes=_renamed(at.axes), packed=WHOLE if at.packed == "T" else at.packed): valid
        for at, valid in x.masks.items()
    }
    return Padded(x.values, _renamed(x.axes), masks)


def _padded(prompts: Padded) -> Batch:
    """Each row's tokens at its front, wherever its padding lay."""
    valid = np.broadcast_to(prompts.valid(), prompts.values.shape)
    front = np.arange(max(valid.shape[1], LEAST_PROMPT)) < valid.sum(1, keepdims=True)
    values = np.zeros(front.shape, prompts.values.dtype)
    values[front] = prompts.values[valid]
    return Padded(values, prompts.axes, {Layout(prompts.axes, "T"): front})


def _as_chunk(tokens: Tensor, one_step: Size) -> Tensor:
    """A row that has ended has no step in it."""
    is_step = ops.valid(tokens).expand(T=one_step)
    chunk = ops.unmask(tokens).expand(T=one_step)
    return masked_by(chunk, [new_factor(is_step.node, is_step.axes, packed="T")])


def _has_values(y: Tensor) -> Tensor:
    valid = ops.valid(y)
    return valid.any("C") if "C" in valid.axes else valid


def _rows(tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [ops.take(x, rows, BATCH) for x in tensors]
