"""What the exported function takes and gives: one example, or one step of a stream."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from netkiln.data.axes import BATCH
from netkiln.data.ports import InputPort
from netkiln.engines.reference import Interpreter
from netkiln.errors import Error, UsageError
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.interop.c.syntax import word
from netkiln.interop.exporting import Export, Masks, trace_export
from netkiln.ir.graph import Array, Node, Program, ordered
from netkiln.ir.primitives import Parameter
from netkiln.ir.sizes import evaluate
from netkiln.ir.validity import check_sizes, size_conditions
from netkiln.module.recurrence import MAX_LENGTH
from netkiln.support.arguments import listing, look_up, whole_number
from netkiln.tensor.trace import Check

T = TypeVar("T")

MAX_WORD = 40


@dataclass(frozen=True)
class Argument:
    """An array that the caller passes. `name` is the model's for it, and `identifier` is C's."""

    name: str
    identifier: str
    dtype: str
    sizes: dict[str, int]
    port: InputPort | None = None

    @property
    def count(self) -> int:
        return math.prod(self.sizes.values())


@dataclass(frozen=True)
class Interface:
    """The program takes the `inputs` and gives the `outputs`.

    Its state is the model's variables and what a stream carries, and starts as `values`.
    """

    model: Model
    program: Program
    values: Sequence[Array]
    sizes: Mapping[str, int]
    inputs: Sequence[Argument]
    outputs: Sequence[Argument]
    failures: Sequence[str]
    """What is wrong if each of the program's checks fails."""


def interface_of(
    model: Model,
    masks: Masks = False,
    states: bool = False,
    max_length: int = MAX_LENGTH,
    sizes: Mapping[str, int] | None = None,
) -> Interface:
    """A T that has no size is that of a stream, which takes one step at a time."""
    wanted = _wanted_sizes(network_of(model).ports, sizes)
    open_axes = [axis for (_, axis), size in wanted.items() if size is None]
    if other := next((axis for axis in open_axes if axis != "T"), None):
        raise UsageError(
            f"The axis {other} of an input may vary, but C needs its size. Pass it to nk.save, as "
            f"in sizes={{{other!r}: 32}}."
        )
    whole_number("max_length", max_length)
    try:
        export = trace_export(model, masks, states or bool(open_axes), max_length, checks_gaps=True)
    except Error as error:
        if open_axes and not states:
            way_out = " To export whole sequences instead, pass a length, as in sizes={'T': 32}."
            error.args = (f"{error}{way_out}",)
        raise
    known = _symbols(export, wanted)
    program, carried = _with_carried_state(export)
    export.traced.check_sizes(known)
    check_sizes(size_conditions(program.roots), known)

    def arguments(
        kind: str, nodes: Sequence[Node], names: Sequence[str], axes: Sequence[tuple[str, ...]]
    ) -> list[Argument]:
        return [
            Argument(name, identifier, x.dtype, _example(x, own, known))
            for name, identifier, x, own in zip(names, _identifiers(kind, names), nodes, axes)
        ]

    sides = zip(export.names(), (export.input_axes, export.output_axes), _state_places(export))
    given, taken = ((_without(names, at), _without(axes, at)) for names, axes, at in sides)
    inputs = arguments("input", program.arguments, *given)
    inputs[: len(export.ports)] = (replace(x, port=port) for x, port in zip(inputs, export.ports))
    zeros = (  # without memory, as they may yet be refused for their size
        np.broadcast_to(np.zeros((), x.dtype), [evaluate(size, known) for size in x.shape])
        for x in carried
    )
    checks = zip(program.checks, export.traced.trace.checks)
    doubtful = [(holds, check) for holds, check in checks if not _fixed_value(holds, known)]
    program = replace(program, checks=tuple(holds for holds, _ in doubtful))
    failures = [_failure(check, known) for _, check in doubtful]
    values = [*(cell.read() for cell in export.traced.cells), *zeros]
    outputs = arguments("output", program.results, *taken)
    return Interface(model, program, values, known, inputs, outputs, failures)


def _wanted_sizes(
    ports: Sequence[InputPort], sizes: Mapping[str, int] | None
) -> dict[tuple[str, str], int | None]:
    """For each input and each of its axes that vary. A key is "T", or for one input "name.T"."""
    if not isinstance(sizes := {} if sizes is None else sizes, Mapping):
        raise UsageError(f"sizes is a dict such as {{'T': 32}}, not {sizes!r}.")
    places = [(x.name, axis) for x in ports for axis in sorted(x.argument.variable - {BATCH})]
    keys = dict.fromkeys(key for name, axis in places for key in (axis, f"{name}.{axis}"))
    for key, size in sizes.items():
        look_up("axis of variable size", key, keys)
        whole_number(f"The size of {key}", size)
    found = {at: sizes.get(".".join(at), sizes.get(at[1])) for at in places}
    return {at: size and int(size) for at, size in found.items()}


def _symbols(export: Export, wanted: Mapping[tuple[str, str], int | None]) -> dict[str, int]:
    known, ports = {BATCH: 1}, export.ports
    for port, x in zip(ports, export.traced.program.arguments):
        for axis, size in zip(port.type.axes, x.shape):
            value = wanted.get((port.name, axis)) or 1
            if not isinstance(size, int) and known.setdefault(str(size), value) != value:
                names = listing(x.name for x in ports if axis in x.argument.variable)
                raise UsageError(f"The inputs {names} must have the same size of {axis}.")
    return known


def _state_places(export: Export) -> list[slice]:
    """Among the arguments of its program, and among the results."""
    return [slice(n, n + export.states) for n in (len(export.ports), len(export.outputs))]


def _without(items: Sequence[T], places: slice) -> tuple[T, ...]:
    return (*items[: places.start], *items[places.stop :])


def _with_carried_state(export: Export) -> tuple[Program, Sequence[Node]]:
    """As the program's own state, it is written in place, and only if all checks hold."""
    program, (before, after) = export.traced.program, _state_places(export)
    carried = program.arguments[before]
    updates = {old: new for old, new in zip(carried, program.results[after]) if new is not old}
    return replace(
        program,
        arguments=_without(program.arguments, before),
        state=(*program.state, *carried),
        results=_without(program.results, after),
        updates={**program.updates, **updates},
    ), carried


def _fixed_value(x: Node, known: Mapping[str, int]) -> object | None:
    """Its first element, unless it depends on an array or a variable."""
    if any(isinstance(y.op, Parameter) for y in ordered([x])):
        return None
    first: object = Interpreter(known).run([x], {})[x].flat[0]
    return first


def _failure(check: Check, known: Mapping[str, int]) -> str:
    """Its message, with those of the numbers that are fixed."""
    values = {name: _fixed_value(x, known) for name, x in check.values.items()}
    found = {name: _Unknown(name) if x is None else x for name, x in values.items()}
    return f"{check.origin or 'model'}: {check.message.format(**found)}"


class _Unknown(str):
    def __format__(self, specification: str) -> str:
        return f"<{self!s}>"


def _example(x: Node, axes: Sequence[str], known: Mapping[str, int]) -> dict[str, int]:
    sizes = {axis: evaluate(size, known) for axis, size in zip(axes, x.shape)}
    return {axis: size for axis, size in sizes.items() if (axis, size) != (BATCH, 1)}


def _identifiers(kind: str, names: Sequence[str]) -> list[str]:
    """Each starts with `kind`, so none is a keyword or a macro. They differ in capitals too."""
    found: dict[str, None] = {}
    for name in names if len(names) > 1 else [kind]:
        own = word(name).lower()[:MAX_WORD]
        own = own if own.partition("_")[0] == kind else f"{kind}_{own}".rstrip("_")
        while own in found:
            own += f"_{len(found)}"
        found[own] = None
    return list(found)
