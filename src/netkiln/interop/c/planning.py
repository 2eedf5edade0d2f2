"""The compiler's plan for one thread and exact sizes, with all work on weights alone done."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from netkiln.engines.base import aligned_empty
from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native.codegen.standalone import Place, Standalone
from netkiln.engines.native.compiler import PASSES
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.interface import array_constants
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.schedule import memory
from netkiln.engines.native.target import Target, resolve
from netkiln.engines.native.tiling import search
from netkiln.errors import UsageError
from netkiln.interop.c.interface import Interface
from netkiln.ir import primitives as p
from netkiln.ir.graph import Array, Program, rewrite
from netkiln.ir.sizes import symbol

MAX_BYTES = 2**31 - 2**24
"""Offsets have 32 bits, in C's `long` and in position-independent code."""

_PASSES = dict(PASSES)


class Schedule:
    """A plan whose buffers are the caller's arrays, `constants`, `carried` state or workspace."""

    def __init__(self, interface: Interface, target: Target) -> None:
        """It is lowered and fused. `run` adds the other passes."""
        program, bucket = interface.program, {name: (n, n) for name, n in interface.sizes.items()}
        self.plan = k.Plan(program, target, k.Bucket(bucket))
        self.run("lower", "fuse")
        if _writes_before_checking(self.plan.items):
            self.plan = k.Plan(_on_copies(program), target, k.Bucket(bucket))
            self.run("lower", "fuse")
        found = buffers_of(self.plan.items)
        _check_size(sum(self.bytes_of(x) for x in found if x.home in ("state", "constant")))
        _check_size(max(map(self.plan.bucket.most_bytes, found)))
        arrays = [op.value for op in array_constants(self.plan.program.roots)]
        homes = {"state": interface.values, "constant": arrays}
        self.values = {x: homes[x.home][x.slot].ravel() for x in found if x.home in homes}
        """What each buffer holds at the start."""
        written = (x for item in self.plan.items for x in item.writes)
        self.carried = [x for x in dict.fromkeys(written) if x.home == "state"]
        self.reset = list(map(self._resetting, self.carried))
        # The later passes would take a program with updates for one that trains its weights.
        self.plan.program = replace(self.plan.program, updates={})

    def run(self, *passes: str | Callable[[k.Plan], None]) -> None:
        for one in passes:
            (_PASSES[one] if isinstance(one, str) else one)(self.plan)
        self.plan.items = _on_one_thread(self.plan.items)

    def fold(self) -> None:
        """Run now what is the same in every call, so that its results are constants too."""
        plan = self.plan
        varying = _varying(plan.items, self.carried)
        once = [x for x in plan.items if not _is_per_call(x, varying)]
        if not once:
            return
        plan.items = [x for x in plan.items if x not in once]
        made = _executed(replace(plan, items=once, tilings=dict(plan.tilings)), self.values)
        for buffer in buffers_of(plan.items):
            if buffer.home == "arena" and buffer in made:
                buffer.home, self.values[buffer] = "constant", made[buffer]

    @property
    def constants(self) -> dict[Buffer, Array]:
        """Those that are still read."""
        used = buffers_of([*self.plan.items, *self.reset])
        return {x: self.values[x] for x in used if x in self.values and x not in self.carried}

    def bytes_of(self, buffer: Buffer) -> int:
        return self.plan.bucket.most(buffer.span_bytes)

    def lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """Of the workspace's buffers."""
        return memory.lifetimes(self.plan.items, itertools.count())

    def stack(
        self, lifetimes: Mapping[Buffer, tuple[int, int]], start: int, alignment: int
    ) -> tuple[dict[Buffer, int], int]:
        """The offset of each buffer from `start` on, and the end of the highest."""
        offsets, ends = dict[Buffer, int](), dict[Buffer, int]()
        for x, (size, below) in memory.first_fit(lifetimes, self.plan.bucket, alignment).items():
            offsets[x] = max((ends[other] for other in below), default=start)
            ends[x] = offsets[x] + self.plan.bucket.most(size)
        _check_size(end := max(ends.values(), default=start))
        return offsets, end

    def _resetting(self, state: Buffer) -> k.Kernel:
        first, at = self.values[state], [symbol("i0")]
        value = e.literal(0, state.dtype)
        if first.view("uint8").any():
            value = e.load(Buffer(first.shape, state.dtype, "constant", strides=(1,)), at)
            self.values[value.buffer] = first
        return k.Kernel({"i0": first.size}, (k.Store(e.load(state, at), value),))


def buffers_of(items: Iterable[k.Item]) -> list[Buffer]:
    return list(dict.fromkeys(x for item in items for x in item.reads + item.writes))


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"This export needs {size:,} bytes in one piece, but at most {MAX_BYTES:,} can be "
            "addressed. Export shorter sequences, a quantized model, or the model in parts."
        )


def _writes_before_checking(items: Sequence[k.Item]) -> bool:
    last = max((n for n, item in enumerate(items) if isinstance(item, k.Gate)), default=0)
    return any(x.home == "state" for item in items[:last] for x in item.writes)


def _on_copies(program: Program) -> Program:
    """It changes no state where that lies, so a failed check leaves nothing to undo."""
    given = {x: x for x in (*program.arguments, *program.state)}
    new = rewrite(program.roots, given | {x: p.Barrier()(x) for x in program.updates})
    return replace(
        program,
        results=tuple(new[x] for x in program.results),
        updates={old: new[x] for old, x in program.updates.items()},
        checks=tuple(new[x] for x in program.checks),
    )


def _on_one_thread(items: Sequence[k.Item]) -> list[k.Item]:
    """What threads would share becomes a single block."""
    result = [
        replace(x, body=_on_one_thread(x.body)) if isinstance(x, k.Nest) else x for x in items
    ]
    return [
        k.Blocks(x.body, f"{x.first}_turn", 1, {x.first: 0, x.rows: x.batch})
        if isinstance(x, k.ParallelFor)
        else x
        for x in result
    ]


def _is_per_call(item: k.Item, varying: Collection[Buffer]) -> bool:
    return isinstance(item, k.Gate) or any(x in varying for x in item.reads + item.writes)


def _varying(items: Sequence[k.Item], carried: Iterable[Buffer]) -> set[Buffer]:
    """The buffers that follow from the caller's arrays or the state, or change after a use."""
    found = {x for x in buffers_of(items) if x.home == "array"}.union(carried)
    last_writer = {x: number for number, item in enumerate(items) for x in item.writes}
    count = -1
    while count < len(found):
        count = len(found)
        for number, item in enumerate(items):
            if _is_per_call(item, found):
                found.update(item.writes, (x for x in item.reads if last_writer.get(x, 0) > number))
    return found


def _executed(plan: k.Plan, values: Mapping[Buffer, Array]) -> dict[Buffer, Array]:
    """Each buffer, after a run on this CPU. The tiles of any target run anywhere."""
    plan.target = resolve("host")
    if not plan.tilings:
        search.tile(plan)
    arrays = {
        x: values[x]
        if x in values
        else np.zeros(plan.bucket.most(x.span_bytes) // x.itemsize, x.dtype)
        for x in buffers_of(plan.items)
    }
    module = Standalone(plan)
    places = {x: Place(f"inttoptr (i64 {y.ctypes.data} to ptr)") for x, y in arrays.items()}
    module.add_function("@once", (), plan.items, places)
    entry = "define void @fold(ptr %scratch) {\ncall i64 @once(ptr %scratch)\nret void\n}"
    library = jit.Library(jit.compile_object(module.text([entry]), plan.target), plan.target)
    scratch = aligned_empty((module.scratch_bytes(plan.items),), "uint8")
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("fold"))(scratch.ctypes.data)
    return arrays
