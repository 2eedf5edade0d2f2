"""A model's prediction as an ONNX file. It is written from the IR, so it knows no layer."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from netkiln.data.axes import BATCH
from netkiln.data.padding import Layout
from netkiln.data.ports import InputPort
from netkiln.errors import ShapeError, UsageError
from netkiln.graph.inputs import table_arguments
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.interop.onnx.export import emitter
from netkiln.interop.onnx.export.emitter import Emitter, View, described
from netkiln.interop.onnx.export.rules import translate
from netkiln.interop.onnx.export.states import ExportedStates
from netkiln.interop.onnx.source import PRODUCER, TABLES
from netkiln.ir.graph import Type
from netkiln.ir.sizes import Size, symbol
from netkiln.jit.traced import Signature, Traced
from netkiln.ops.masks import valid
from netkiln.support.arguments import listing, look_up
from netkiln.support.disk import write_whole
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import larger
from netkiln.tensor.trace import Requirement, is_tracing
from netkiln.tensor.variables import Weight

OPSET, IR_VERSION = 18, 8
MAX_BYTES = 2**31 - 2**24
"""What protobuf can hold, less room for the nodes."""

Masks = bool | str | Iterable[str]


def save_onnx(model: Model, path: Path, masks: Masks = False, states: bool = False) -> None:
    _check_exportable(model)
    ports, masked = network_of(model).ports, _masked_ports(network_of(model).ports, masks)
    memory = ExportedStates(model) if states else None
    traced, mask_owners = _traced(model, masked, memory)
    program, g = traced.program, Emitter()
    names = {variable.cell: name for name, variable in model.variables.items()}
    cells = dict(zip(program.state, traced.cells))
    if program.updates:
        changed = listing(names.get(cells[x], "a variable") for x in program.updates)
        raise UsageError(
            f"The model changes {changed} while it predicts, but an ONNX model keeps no state. "
            "Write it only if scope.training."
        )

    outputs = _output_names(model.outputs)
    inputs = [g.claim(port.name) for port in ports]
    outputs = list(map(g.claim, outputs))
    carried = [g.claim(f"state_{index}") for index in range(len(memory.axes) if memory else 0)]
    inputs += carried + [g.claim(f"{port.name}_mask") for port in masked]
    inputs += [g.claim("random_key")] if traced.is_random else []
    outputs += [g.claim(f"next_{name}") for name in carried]
    outputs += [g.claim(f"{outputs[index]}_mask") for index in mask_owners]
    given = {x: g.input(name, x.type) for name, x in zip(inputs, program.arguments, strict=True)}
    for x, cell in cells.items():
        given[x] = View.plain(g.claim(names.get(cell, "variable")), x.type)
        g.initializers[given[x].name] = cell.read()
        if isinstance(model.variables.get(names.get(cell, "")), Weight):
            g.weights.add(given[x].name)

    values = translate(g, program.roots, given)
    checks, results = values[: len(program.checks)], values[len(program.checks) :]
    conditions = [*g.agreements(), *_on_sizes(g, traced.trace.requirements)]
    for holds, check in zip(checks, traced.trace.checks):
        conditions.append((holds.name, f"{check.origin or 'model'}: a value is out of range"))
    guards = [_guard(g, *pair) for pair in dict(reversed(conditions)).items()]  # each once
    for name, result in zip(outputs, results):
        g.add("Identity", [_behind(g, guards, result)], [name])
    ends = [described(name, x.type) for name, x in zip(outputs, program.results)]
    exported = assembled(g, model.name or "model", ends)
    tables = {
        name: table_arguments(x) | ({"columns": port.columns} if port.columns else {})
        for name, x, port in zip(inputs, model.inputs, ports)
        if table_arguments(x) or port.columns
    }
    if tables:
        helper.set_model_props(exported, {TABLES: json.dumps(tables, default=str)})
    write_whole(path, exported.SerializeToString())


def assembled(g: Emitter, name: str, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
    return helper.make_model(
        g.finished(name, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )


def _check_exportable(model: Model) -> None:
    if is_tracing():
        raise UsageError("A model cannot be exported while a step is traced. Save it outside.")
    size = sum(x.cell.array.nbytes for x in model.variables.values())
    if size > MAX_BYTES:
        raise UsageError(
            f"The weights take {size:,} bytes, but one ONNX file holds at most {MAX_BYTES:,}. "
            "Export the model in parts, or save it as .nk."
        )


def _mask_axes(port: InputPort) -> tuple[str, ...]:
    return tuple(axis for axis, size in port.type.sizes.items() if size is None or axis == "T")


def _masked_ports(ports: Sequence[InputPort], masks: Masks) -> list[InputPort]:
    sequences = {port.name: port for port in ports if _mask_axes(port) != (BATCH,)}
    if masks is True and not sequences:
        raise UsageError("masks=True is for sequences, but no input has T or an axis that varies.")
    if isinstance(masks, bool):
        return list(sequences.values()) if masks else []
    if not isinstance(masks, Iterable):
        raise UsageError(f"masks is True, False or the names of inputs, not {masks!r}.")
    names = [masks] if isinstance(masks, str) else masks
    chosen = [look_up("sequence input", name, sequences) for name in names]
    return [port for port in ports if port in chosen]


def _traced(
    model: Model, masked: Sequence[InputPort], memory: ExportedStates | None
) -> tuple[Traced, list[int]]:
    """The prediction, any next states, then the masks of those outputs whose numbers come second.

    Inputs share a variable size only where the model needs them to, as cross-attention does not.
    """
    ports, infer = network_of(model).ports, network_of(model).infer
    axes, types = (memory.axes, memory.types) if memory else ([], [])

    def trace(apart: Mapping[tuple[str, str], str]) -> tuple[Traced, list[int]]:
        owners: list[int] = []

        def predict(*inputs: Tensor) -> list[Tensor]:
            result, states = memory.run(inputs) if memory else (infer(*inputs), [])
            outputs = members(result)
            masks = [valid(y) for y in outputs]
            owners.extend(i for i, mask in enumerate(masks) if masked and set(mask.axes) - {BATCH})
            return [*outputs, *states, *(masks[index] for index in owners)]

        def shape(port: InputPort) -> tuple[Size, ...]:
            sizes = port.type.sizes.items()
            return tuple(n or symbol(apart.get((port.name, axis), axis)) for axis, n in sizes)

        signature = Signature(
            (*(port.type.axes for port in ports), *axes),
            (*(Type(shape(port), port.type.dtype) for port in ports), *types),
            tuple((Layout(_mask_axes(x), None),) if x in masked else () for x in ports)
            + ((),) * len(axes),
        )
        return Traced(predict, signature), owners

    apart: dict[tuple[str, str], str] = {}
    found, seen = trace(apart), set[str]()
    for index, port in enumerate(() if memory else ports):  # a stream's inputs keep in step
        for axis in sorted(seen & port.argument.variable - {BATCH}):
            attempt = {**apart, (port.name, axis): f"{axis.lower()}_{index}"}
            with suppress(ShapeError):
                found, apart = trace(attempt), attempt
        seen |= port.argument.variable
    return found


def _output_names(outputs: Any) -> list[str]:
    if isinstance(outputs, Mapping):
        return [str(name) or "output" for name in outputs]
    count = len(members(outputs))
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _on_sizes(g: Emitter, requirements: Iterable[Requirement]) -> Iterator[tuple[str, str]]:
    """A runtime would rather cut a slice short, or pool a window that does not fit."""
    for slack, message, sizes, origin in requirements:
        if larger(slack, 0) != slack:
            holds = g.op("GreaterOrEqual", g.scalar(slack), g.constant(0))
            yield holds, f"{origin or 'model'}: {message.format(**sizes)}"


def _guard(g: Emitter, holds: str, complaint: str) -> str:
    """1, or an error with these words: ONNX has no assertion, but checks Gather's indices."""
    failed, name = g.cast(g.op("Not", holds), "bool", "int64"), g.claim(complaint)
    g.add("Gather", [g.constant([1]), failed], [name])
    return name


def _behind(g: Emitter, guards: Sequence[str], x: View) -> str:
    """All of x, once the guards have passed."""
    if not guards:
        return g.dense(x)
    one = g.cast(functools.reduce(functools.partial(g.op, "Mul"), guards), "int64", x.dtype)
    return emitter.apply(g, "and" if x.dtype == "bool" else "multiply", x.dtype, g.dense(x), one)
