"""A schedule as one file of C99: its constants, a function for each kernel, and their calls."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from netkiln.engines.native import kernels as k
from netkiln.engines.native.expression import Buffer, load
from netkiln.engines.native.schedule.grouping import group_points
from netkiln.engines.native.target import TARGETS
from netkiln.engines.native.tiling.search import choose_tiling
from netkiln.errors import UsageError
from netkiln.interop.c.functions import Functions
from netkiln.interop.c.header import ALIGNMENT, Built, Header, member
from netkiln.interop.c.kernels import write_kernel
from netkiln.interop.c.planning import Schedule
from netkiln.interop.c.statements import Body, Position, words_in
from netkiln.interop.c.syntax import array, c_type, comment, string
from netkiln.ir.dtypes import itemsize
from netkiln.ir.sizes import Size, substitute

PORTABLE = replace(TARGETS["sse2"], name="portable", registers=12, panel_bytes=0)
"""Its tiles fit SSE2, NEON and WebAssembly's vectors, and no operand is copied into scratch."""

MAX_NUMBERS = 2**25
"""A compiler needs gigabytes for more."""


def build_source(header: Header) -> Built:
    schedule = Schedule(header.interface, PORTABLE)
    schedule.run("hoist", "block", partial(group_points, saves_memory=True), "layout")
    schedule.fold()
    schedule.run("split", "overwrite")
    constants = schedule.constants
    if (count := sum(x.size for x in constants.values())) > MAX_NUMBERS:
        raise UsageError(
            f"The model has {count:,} constants, but C source takes at most {MAX_NUMBERS:,}. Save "
            "it as .o, or quantize it."
        )
    source = _Source(header, schedule)
    size = sum(x.nbytes for x in constants.values())
    return Built(source.text().encode(), source.state_bytes, size, "portable C99")


class _Source:
    def __init__(self, header: Header, schedule: Schedule) -> None:
        self.header, self.schedule, self.functions = header, schedule, Functions()
        self.sizes = header.interface.sizes
        self.kernels: dict[str, tuple[str, str]] = {}
        """By the text of each function, its name and its comment."""
        self.constants = {x: f"constant_{n}" for n, x in enumerate(schedule.constants)}
        self.offsets, self.state_bytes = self._offsets()

    def _offsets(self) -> tuple[dict[Buffer, int], int]:
        """C lets memory have only one type, so only buffers of one dtype take turns in it."""
        lifetimes = self.schedule.lifetimes()
        lifetimes |= dict.fromkeys(self.schedule.carried, (-1, 2**62))
        offsets, end = dict[Buffer, int](), 0
        for dtype in sorted({x.dtype for x in lifetimes}, key=lambda x: (-itemsize(x), x)):
            own = {x: span for x, span in lifetimes.items() if x.dtype == dtype}
            found, end = self.schedule.stack(own, end, itemsize(dtype))
            offsets |= found
        return offsets, max(1, -(-end // ALIGNMENT)) * ALIGNMENT

    def text(self) -> str:
        header, prefix = self.header, self.header.prefix
        reset = self._driver(header.reset, self.schedule.reset, "")
        predict = self._driver(header.predict, self.schedule.plan.items, "return 0;")
        values, used = self.schedule.constants, words_in(*self.kernels, reset, predict)
        return "\n\n".join(
            [
                comment(f"Written by netkiln. {string(header.path.name)} says how to use it."),
                f'#include "{header.path.name}"',
                f"typedef char state_fits[sizeof({prefix}_state) < {self.state_bytes} ? -1 : 1];",
                *(array(name, values[x], x.dtype) for x, name in self.constants.items()),
                *(text for name, text in self.functions.definitions.items() if name in used),
                *(f"{note}static void {name}{text}" for text, (name, note) in self.kernels.items()),
                f"{header.state_bytes} {{\n    return sizeof({prefix}_state);\n}}",
                reset,
                f"{predict}\n",
            ]
        )

    def _driver(self, head: str, items: Sequence[k.Item], last: str) -> str:
        body = Body(self.functions, self.sizes, self._pointer)
        self._sequence(body, items, {})
        used = words_in(body.text())
        for name in re.findall(r"\*(\w+)", head):
            if name not in used:
                body.line(f"(void){name};")
        if last:
            body.line(last)
        return f"{head} {{\n{body.text()}\n}}"

    def _pointer(self, buffer: Buffer, text: Callable[[Size], str] = str, start: Size = 0) -> str:
        """Only in the workspace may it point to an element other than the first."""
        interface = self.header.interface
        if buffer.home == "array":
            return [*interface.inputs, *interface.outputs][buffer.slot].identifier
        if buffer in self.constants:
            return self.constants[buffer]
        start += self.offsets[buffer] // buffer.itemsize
        return f"&state->{member(buffer.dtype)}[{text(start)}]"

    def _first(self, buffer: Buffer) -> str:
        return f"*{self._pointer(buffer)}".removeprefix("*&")

    def _sequence(self, body: Body, items: Sequence[k.Item], at: Position) -> None:
        """`at` has the values of the symbols that the loops around define."""
        for item in items:
            match item:
                case k.Kernel():
                    self._call(body, item, at)
                case k.Gate(flag, check):
                    body.line(f"if (!{self._first(flag)}) return {check + 1};")
                case k.Loop(inner, counter, count):
                    with body.loop(counter, substitute(count, at)) as turn:
                        own = {**at, counter: turn}
                        for name, size in item.derived.items() if type(item) is k.Blocks else ():
                            own[name] = body.fixed(name, substitute(size, own))
                        self._sequence(body, inner, own)
                case k.Branch(inner, flag, wanted, repeats):
                    test = f"{'' if wanted else '!'}{self._first(flag)}"
                    with body.block(f"{'while' if repeats else 'if'} ({test})"):
                        self._sequence(body, inner, at)
                case _:
                    raise NotImplementedError(item)

    def _call(self, caller: Body, kernel: k.Kernel, at: Position) -> None:
        """Kernels that differ only in their buffers share a function."""
        kernel, views = _with_own_steps(kernel)
        pointers: dict[Buffer, str] = {}

        def pointer(buffer: Buffer) -> str:
            writes = buffer in kernel.writes
            count = sum((other in kernel.writes) == writes for other in pointers)
            return pointers.setdefault(buffer, f"{'out' if writes else 'in'}{count}")

        known = {name: x for name, x in at.items() if isinstance(x, int)}
        body = Body(self.functions, {**self.sizes, **known}, pointer)
        bucket = self.schedule.plan.bucket
        write_kernel(body, kernel, kernel.reduction and choose_tiling(kernel, PORTABLE, bucket))
        used, parameters = words_in(text := body.text()), {}
        for buffer in sorted(pointers, key=kernel.writes.__contains__):
            if pointers[buffer] in used:
                whole, start = views.get(buffer, (buffer, 0))
                type = f"{'' if buffer in kernel.writes else 'const '}{c_type(buffer.dtype)}"
                argument = self._pointer(whole, caller.index, substitute(start, at))
                parameters[f"{type} *restrict {pointers[buffer]}"] = argument
        parameters |= {f"long {x}": caller.index(at[x]) for x in body.outer if x in used}
        note = f"{comment(', '.join(map(string, kernel.origins)))}\n" if kernel.origins else ""
        function = f"({', '.join(parameters)}) {{\n{text}\n}}"
        name, _ = self.kernels.setdefault(function, (f"kernel_{len(self.kernels)}", note))
        caller.line(f"{name}({', '.join(parameters.values())});")


def _with_own_steps(kernel: k.Kernel) -> tuple[k.Kernel, dict[Buffer, tuple[Buffer, Size]]]:
    """A store to a carry gets a view of its own, which comes with its buffer and its start.

    Through one pointer, no compiler would see that the step which it reads lies apart.
    """
    stores, views = list(kernel.stores), {}
    for number, (place, value) in enumerate(() if kernel.scatters else kernel.stores):
        start = substitute(place.indices[0], dict.fromkeys(kernel.axes, 0))
        is_alone = kernel.writes.count(place.buffer) == 1
        if place.buffer.carried and place.buffer in kernel.reads and is_alone and start != 0:
            views[view := replace(place.buffer)] = place.buffer, start
            stores[number] = k.Store(load(view, [place.indices[0] - start]), value)
    return replace(kernel, stores=tuple(stores)), views
