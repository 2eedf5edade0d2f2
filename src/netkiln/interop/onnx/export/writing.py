"""A model's prediction as an ONNX file. It is written from the IR, so it knows no layer."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.interop.exporting import trace_export
from netkiln.interop.onnx.export import emitter
from netkiln.interop.onnx.export.emitter import Emitter, View, described
from netkiln.interop.onnx.export.rules import translate
from netkiln.interop.onnx.source import PRODUCER
from netkiln.interop.onnx.tables import add_tables, raw_columns
from netkiln.support.arguments import listing
from netkiln.support.disk import write_whole
from netkiln.tensor.rows import larger
from netkiln.tensor.trace import Requirement
from netkiln.tensor.variables import Weight

OPSET, IR_VERSION = 18, 8
MAX_BYTES = 2**31 - 2**24
"""What protobuf can hold, less room for the nodes."""


def save_onnx(model: Model, path: Path, **options: Any) -> None:
    _check_size(model)
    export = trace_export(model, **options)
    traced, program, ports, g = export.traced, export.traced.program, export.ports, Emitter()
    names = {variable.cell: name for name, variable in model.variables.items()}
    cells = dict(zip(program.state, traced.cells))
    if program.updates:
        changed = listing(names.get(cells[x], "a variable") for x in program.updates)
        raise UsageError(
            f"The model changes {changed} while it predicts, but an ONNX model keeps no state. "
            "Write it only if scope.training."
        )

    for name in raw_columns(ports):
        g.claim(name)
    inputs, outputs = export.names(g.claim)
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
    add_tables(exported, model, dict(zip(inputs, ports)), g.claim)
    write_whole(path, exported.SerializeToString())


def assembled(g: Emitter, name: str, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
    return helper.make_model(
        g.finished(name, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )


def _check_size(model: Model) -> None:
    size = sum(x.cell.array.nbytes for x in model.variables.values())
    if size > MAX_BYTES:
        raise UsageError(
            f"The weights take {size:,} bytes, but one ONNX file holds at most {MAX_BYTES:,}. "
            "Export the model in parts, or save it as .nk."
        )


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
