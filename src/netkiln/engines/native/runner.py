"""Compiled code, loaded once for each bucket of sizes, and the runners that call it."""

from __future__ import annotations

import ctypes
import math
import signal
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from netkiln.config import Settings
from netkiln.engines.base import (
    INTERRUPTED,
    Cell,
    CheckFailed,
    KernelProfile,
    Profile,
    aligned_empty,
    repeatedly,
)
from netkiln.engines.native import tuning
from netkiln.engines.native.instructions import with_instructions
from netkiln.engines.native.interface import (
    SCRATCH_BYTES,
    SMALLER,
    array_constants,
    in_binding_order,
)
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.cache import CachedCode, cached
from netkiln.engines.native.runtime.interrupts import interrupt_hook
from netkiln.engines.native.runtime.pool import pool_of, yield_address
from netkiln.engines.native.runtime.sweep import Sweep
from netkiln.engines.native.target import Target, resolve
from netkiln.ir.graph import Array, Program
from netkiln.ir.sizes import Range, evaluate
from netkiln.ir.text import program_text
from netkiln.ir.validity import check_sizes, size_conditions
from netkiln.support import limits

Calls: TypeAlias = tuple[tuple[Array, ...], ...] | Sweep
"""The arguments and then the results of each of several calls."""

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)
_PLACE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_made: WeakKeyDictionary[Program, dict[str, LoadedCode]] = WeakKeyDictionary()
shared_code: ContextVar[dict[str, LoadedCode] | None] = ContextVar("netkiln.code", default=None)
"""Where a dict is set, equal programs share their code and workspaces through it."""


def size_range(size: int) -> Range:
    """Sizes share code up to the next power of two. The smallest each need their own tiles."""
    top = 1 << (size - 1).bit_length()
    return (size, size) if size <= tuning.LARGEST_EXACT_SIZE else (top // 2 + 1, top)


def bucket_of(sizes: Mapping[str, int]) -> dict[str, Range]:
    return {name: size_range(size) for name, size in sorted(sizes.items())}


def executable_for(program: Program, target: Target, bucket: Mapping[str, Range]) -> LoadedCode:
    def make() -> CachedCode:
        from netkiln.engines.native.compiler import compile_program

        return compile_program(program, target, bucket)

    with jit.LOCK:
        known, key = _made.setdefault(program, {}), f"{target} {bucket}"
        if key not in known:
            text, shared = f"{key}\n{program_text(program)}", shared_code.get()
            shared = {} if shared is None else shared
            loaded = shared.get(text) or LoadedCode(program, target, cached(text, make))
            known[key] = shared[text] = loaded
            family = [x.idle for x in known.values() if x.stale is not None]
            for code in (x for x in known.values() if x.stale is not None):
                code.family = family
        return known[key]


class Workspace(np.ndarray):
    """The memory of one call at a time."""

    made_from: object = None
    """The cells, and their versions, that its kept buffers were made from."""
    used = 0.0
    """When those last served a call."""


class LoadedCode:
    """A program's code for one target and one bucket of sizes, with its workspaces."""

    def __init__(self, program: Program, target: Target, entry: CachedCode) -> None:
        self.library = jit.Library(entry.code, target)
        self.run = _RUN(self.library.address("run_tuple"))
        self.run_address = self.library.address("run")
        self.place = _PLACE(self.library.address("place"))
        self.buffers: int = entry.facts["buffers"]
        self.is_parallel: bool = entry.facts["is_parallel"]
        self.stale: int | None = entry.facts["stale"]
        """If buffers are kept, the number of the one that asks for them to be made again."""
        self.constants = [op.value.copy() for op in array_constants(program.roots)]
        self.conditions = size_conditions(program.roots)
        self.idle: list[Workspace] = []
        """Each running call holds one."""
        self.family: list[list[Workspace]] = []
        """If buffers are kept, the idle workspaces of each of the program's buckets."""

    def take_workspace(self, size: int) -> Workspace:
        try:
            workspace = self.idle.pop() if self.idle else self.take_over()
            if len(workspace) >= size:
                return workspace
            del workspace  # before a larger one is made
        except IndexError:
            pass
        with limits.room_for(size, "The workspace of this call", SMALLER):
            return aligned_empty((size,), "uint8").view(Workspace)

    def take_over(self) -> Workspace:
        """Each holds a copy of the weights, so beyond a limit the longest unused changes hands."""
        if sum(len(x) for idle in self.family for x in idle) < tuning.MAX_IDLE_BYTES:
            raise IndexError  # as an empty list does
        workspace = min(self.family, key=lambda idle: idle[0].used if idle else math.inf).pop(0)
        workspace.made_from = None
        return workspace


class NativeRunner:
    def __init__(
        self,
        program: Program,
        state: Sequence[Cell],
        sizes: Mapping[str, int],
        settings: Settings,
        target: Target | None = None,
    ) -> None:
        self.program, self.state, self.sizes, self.settings = program, state, sizes, settings
        with jit.LOCK:
            self.target = target or with_instructions(
                resolve(settings.target), program, settings.precision, run_once
            )
        self.bucket = bucket_of(sizes)
        self.executable = executable_for(program, self.target, self.bucket)
        check_sizes(self.executable.conditions, sizes)
        self.threads = settings.threads if self.executable.is_parallel else 1
        self.results = [
            (tuple(evaluate(size, sizes) for size in x.shape), np.dtype(x.dtype))
            for x in program.results
        ]
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.results)
        limits.require_memory(size, "The result of this call", SMALLER)
        words = in_binding_order(
            yield_address(),
            (sizes[name] for name in self.bucket),
            [0] * self.executable.buffers,
            (cell.array.ctypes.data for cell in state),
            (x.ctypes.data for x in self.executable.constants),
            interrupt_hook().ctypes.data,
        )
        self.bindings = np.array(words, "uint64")
        self.workspace_bytes: int = self.executable.place(self.bindings.ctypes.data)
        self.written = [cell for x, cell in zip(program.state, state) if x in program.updates]
        self.only_read = [cell for x, cell in zip(program.state, state) if x not in program.updates]
        stale = self.executable.stale
        self.stale_at = stale is not None and int(self.bindings[1 + len(self.bucket) + stale])

    def __call__(self, arguments: Sequence[Array], ticks: Array | None = None) -> list[Array]:
        results = []
        for shape, dtype in self.results:  # a comprehension would be one more call
            results.append(np.empty(shape, dtype))
        self.run(((*arguments, *results),), ticks)
        return results

    def series(self, calls: Sequence[Sequence[Array]]) -> None:
        results = [np.empty(*result) for result in self.results]
        self.run(tuple([(*arguments, *results) for arguments in calls]), None)

    def sweep(self, arrays: Sequence[Array], count: int) -> None:
        """As `series`, on the `count` equal parts of each array, with no Python between them."""
        results = [np.empty(*result) for result in self.results]
        self.run(Sweep(self.executable.run_address, arrays, results, count), None)

    def run(self, calls: Calls, ticks: Array | None) -> None:
        executable, bindings = self.executable, self.bindings
        entry = calls.run if type(calls) is Sweep else executable.run
        workspace = executable.take_workspace(self.workspace_bytes)
        if self.stale_at:
            made_from = self.only_read, [cell.version for cell in self.only_read]
            workspace.used = time.monotonic()
            if workspace.made_from != made_from:
                workspace[self.stale_at], workspace.made_from = True, made_from
        pool = pool_of(self.threads) if self.threads > 1 else None
        try:
            if pool and pool.lock.acquire(False):
                try:
                    pool.wake()
                    status = entry((None, bindings, workspace, pool.memory, ticks, calls))
                finally:
                    pool.rest()
                    pool.lock.release()
            else:
                status = entry((None, bindings, workspace, None, ticks, calls))
        finally:  # Ctrl-C may come between the call and this
            version = object()
            for cell in self.written:
                cell.version = version
        executable.idle.append(workspace)
        if status:
            self.after_failure(status, calls, ticks)

    def after_failure(self, code: int, calls: Calls, ticks: Array | None) -> None:
        """If the handler of Ctrl-C raises nothing, the call that heard it starts again."""
        status, call = divmod(code, len(calls))
        if status != INTERRUPTED:
            raise CheckFailed(status - 1, call)
        signal.raise_signal(signal.SIGINT)
        try:
            self.run(calls[call:], ticks)
        except CheckFailed as failed:
            raise CheckFailed(failed.index, call + failed.call) from None

    def profile(self, arguments: Sequence[Array]) -> Profile:
        """The median over repeated calls, each on the state as it is now."""
        from netkiln.engines.native.compiler import plan
        from netkiln.engines.native.report import report

        copies = [Cell(cell.read()) for cell in self.state]
        for lock in self.program.locks:  # another thread may have held it just now
            copies[self.program.state.index(lock)].write(np.zeros((), "int64"))
        runner = NativeRunner(self.program, copies, self.sizes, self.settings, self.target)
        changed = [i for i, x in enumerate(self.program.state) if x in self.program.updates]
        with jit.LOCK:
            kernels = report(plan(self.program, self.target, self.bucket), self.sizes)
        samples, durations = list[Array](), []
        for _ in repeatedly():
            for index in changed:
                copies[index].write(self.state[index].array)
            samples.append(np.zeros(len(kernels), "int64"))
            start = time.perf_counter()
            runner(arguments, samples[-1])
            durations.append(time.perf_counter() - start)
        ticks, seconds = np.median(samples, axis=0), float(np.median(durations))
        shares = ticks / max(ticks.sum(), 1)
        profiles = (x._replace(seconds=seconds * float(share)) for x, share in zip(kernels, shares))
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        engine = ", ".join(["native", self.target.name, *self.target.instructions, threads])
        if self.settings.precision == "bfloat16":
            engine += f" ({_rounding(kernels, self.target)})"
        return Profile(engine, self.workspace_bytes - SCRATCH_BYTES, tuple(profiles), seconds)

    def stage_texts(self, stages: Sequence[str]) -> tuple[str, dict[str, str]]:
        from netkiln.engines.native.compiler import stage_texts

        with jit.LOCK:
            texts = dict(stage_texts(self.program, self.target, self.bucket, stages))
        ranges = (f"{name} from {low} to {high}" for name, (low, high) in self.bucket.items())
        return ", ".join(["native", *ranges]), texts


def _rounding(kernels: Sequence[KernelProfile], target: Target) -> str:
    if not target.rounds:
        return "all in float32, as it has no instructions for bfloat16"
    if count := sum("dot_bfloat16" in kernel.work for kernel in kernels):
        return f"bfloat16 in {count} of its kernels, and float32 where that would not gain"
    return "all in float32, as no product is large enough to gain by bfloat16"


def run_once(program: Program, target: Target, arguments: Sequence[Array]) -> list[Array]:
    """The results of a program without state or sizes, on this thread."""
    return NativeRunner(program, [], {}, Settings("native", 1, "host"), target)(arguments)
