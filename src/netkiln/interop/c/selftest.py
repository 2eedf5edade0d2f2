"""The header's self-test: inputs from a formula, and outputs that the NumPy engine recorded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.engines.base import Cell, CheckFailed
from netkiln.engines.reference import ReferenceRunner
from netkiln.interop.c.interface import Argument, Interface
from netkiln.interop.c.syntax import INDENT, array, c_type, indented, number
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.ir.sizes import evaluate

CALLS, SAMPLES = 3, 16
"""So many elements of each output are recorded for each call."""

TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 3e-2
"""Of an output's largest value. A last bit may move an activation to the next level of a byte."""

_GOLDEN = 2654435761


class _Pattern(NamedTuple):
    """An input's values are low + step * (a hash of the place, modulo `levels`)."""

    low: float
    step: float
    levels: int

    def values(self, x: Argument, start: int) -> Array:
        hashed = (np.arange(start, start + x.count, dtype="uint32") * np.uint32(_GOLDEN)) >> 16
        return (self.low + self.step * (hashed % self.levels)).astype(x.dtype)

    def text(self, dtype: str) -> str:
        level = f"({c_type(dtype)})(((uint32_t)(at++ * {_GOLDEN}u) >> 16) % {self.levels})"
        if dtype not in FLOATS:
            return level if self.levels > 1 else f"(at++, {number(self.low, dtype)})"
        return f"{number(self.low, dtype)} + {number(self.step, dtype)} * {level}"


def self_test(interface: Interface, prefix: str) -> str:
    """The body of a function that has the parameters of `predict`, and gives 0 if all is well."""
    patterns, calls = _recorded(interface)
    statuses = [0 if isinstance(x, list) else x for x in calls]
    arguments = ", ".join(x.identifier for x in [*interface.inputs, *interface.outputs])
    tables, tests = [array("statuses", np.array(statuses), "int32")], []
    is_quantized = any(x.dtype == "int8" for x in interface.values)
    for place, x in enumerate(interface.outputs):
        step = -(-x.count // SAMPLES)
        nothing = np.zeros(x.count, x.dtype)
        rows = np.stack(
            [(y[place].ravel() if isinstance(y, list) else nothing)[::step] for y in calls]
        )
        tables.append(array(f"recorded_{place}", rows, x.dtype))
        count, own = rows.shape[1], c_type(x.dtype)
        agrees = "found == wanted"
        if x.dtype in FLOATS:
            largest = float(np.abs(rows[np.isfinite(rows)]).max(initial=0))
            share = QUANTIZED_TOLERANCE if is_quantized else TOLERANCE
            limit = number(float(f"{share * largest + 1e-6:.1e}"), x.dtype)
            agrees += f" || (found - wanted < {limit} && wanted - found < {limit})"
            agrees += " || (isnan(found) && isnan(wanted))" if np.isnan(rows).any() else ""
        tests += [
            f"for (long i = 0; i < {count} && !status; i++) {{",
            f"{INDENT}const {own} found = {x.identifier}[{step} * i];",
            f"{INDENT}const {own} wanted = recorded_{place}[{count} * call + i];",
            f"{INDENT}faults += !({agrees});",
            "}",
        ]
    call = [
        *(
            f"for (long i = 0; i < {x.count}; i++)\n{INDENT}{x.identifier}[i] = {y.text(x.dtype)};"
            for x, y in zip(interface.inputs, patterns)
        ),
        f"const int status = {prefix}_predict(state, {arguments});",
        "faults += status != statuses[call];",
        *tests,
    ]
    lines = [
        *tables,
        "uint32_t at = 1;",
        "int faults = 0;",
        f"{prefix}_reset(state);",
        f"for (int call = 0; call < {CALLS}; call++) {{",
        indented(call),
        "}",
        f"{prefix}_reset(state);",
        "return faults;",
    ]
    return indented(lines)


def _recorded(interface: Interface) -> tuple[list[_Pattern], list[list[Array] | int]]:
    """The first patterns that the model takes, and for each call its outputs or its status."""
    for attempt in range(4):
        patterns = [_pattern(x, attempt) for x in interface.inputs]
        calls = list(_calls(interface, patterns))
        if all(isinstance(x, list) and all(np.isfinite(y).all() for y in x) for x in calls):
            break
    return patterns, calls


def _pattern(x: Argument, attempt: int) -> _Pattern:
    """Later attempts have positive and then whole floats, smaller ids and no padding."""
    if x.dtype in FLOATS:
        return _Pattern(
            *[(-1, 2**-11, 2**12), (0.25, 2**-13, 2**12), (0, 1, 2), (0, 1, 1)][attempt]
        )
    if x.dtype == "bool":
        return _Pattern(1, 0, 1) if attempt or x.port is None else _Pattern(0, 1, 2)
    categories = len(x.port.reader.categories) if x.port and x.port.reader else 0
    return _Pattern(0, 1, categories or (256, 16, 2, 1)[attempt])


def _calls(interface: Interface, patterns: Sequence[_Pattern]) -> Iterator[list[Array] | int]:
    program, start = interface.program, 1
    runner = ReferenceRunner(program, list(map(Cell, interface.values)), interface.sizes)
    for _ in range(CALLS):
        arguments = []
        for x, node, pattern in zip(interface.inputs, program.arguments, patterns):
            shape = [evaluate(size, interface.sizes) for size in node.shape]
            arguments.append(pattern.values(x, start).reshape(shape))
            start += x.count
        try:
            yield runner(arguments)
        except CheckFailed as failed:
            yield failed.index + 1
