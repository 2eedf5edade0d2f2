"""Calling compiled code."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence

import numpy as np

from netkiln.config import Settings
from netkiln.engines.base import Cell, CheckFailed, Profile
from netkiln.engines.native.executable import bucket_of, executable_for
from netkiln.engines.native.interface import SCRATCH_BYTES, SMALLER, in_binding_order
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.team import team_of, yield_address
from netkiln.engines.native.target import resolve
from netkiln.ir.graph import Array, Program
from netkiln.ir.sizes import evaluate
from netkiln.ir.validity import check_sizes
from netkiln.support import limits

PROFILE_SECONDS = 0.2


class NativeRunner:
    def __init__(
        self, program: Program, state: Sequence[Cell], sizes: Mapping[str, int], settings: Settings
    ) -> None:
        self.program, self.state, self.sizes, self.settings = program, state, sizes, settings
        with jit.LOCK:
            self.target = resolve(settings.target)
        self.executable = executable_for(program, self.target, sizes)
        check_sizes(self.executable.conditions, sizes)
        self.threads = settings.threads if self.executable.is_shared else 1
        self.results = [
            (tuple(evaluate(size, sizes) for size in x.shape), np.dtype(x.dtype))
            for x in program.results
        ]
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.results)
        limits.require_memory(size, "The result of this call", SMALLER)
        words = in_binding_order(
            yield_address(),
            (sizes[name] for name in sorted(sizes)),
            [0] * self.executable.buffers,
            (cell.array.ctypes.data for cell in state),
            (x.ctypes.data for x in self.executable.constants),
        )
        self.bindings = np.array(words, "uint64")
        self.workspace_bytes: int = self.executable.place(self.bindings.ctypes.data)

    def __call__(self, arguments: Sequence[Array], ticks: Array | None = None) -> list[Array]:
        results = []
        for shape, dtype in self.results:  # a comprehension would be one more call
            results.append(np.empty(shape, dtype))
        self.run(((*arguments, *results),), ticks)
        return results

    def series(self, calls: Sequence[Sequence[Array]]) -> None:
        results = [np.empty(*result) for result in self.results]
        self.run(tuple([(*arguments, *results) for arguments in calls]), None)

    def run(self, calls: tuple[tuple[Array, ...], ...], ticks: Array | None) -> None:
        executable, bindings = self.executable, self.bindings
        workspace = executable.take_workspace(self.workspace_bytes)
        team = team_of(self.threads) if self.threads > 1 else None
        if team and team.lock.acquire(False):
            try:
                team.wake()
                status = executable.run((None, bindings, workspace, team.memory, ticks, calls))
            finally:
                team.rest()
                team.lock.release()
        else:
            status = executable.run((None, bindings, workspace, None, ticks, calls))
        executable.idle.append(workspace)
        if status:
            raise CheckFailed(*divmod(status - len(calls), len(calls)))

    def profile(self, arguments: Sequence[Array]) -> Profile:
        """The median over repeated calls, each on the state as it is now."""
        from netkiln.engines.native.compiler import describe

        copies = [Cell(cell.read()) for cell in self.state]
        for lock in self.program.locks:  # another thread may have held it just now
            copies[self.program.state.index(lock)].write(np.zeros((), "int64"))
        runner = NativeRunner(self.program, copies, self.sizes, self.settings)
        changed = [i for i, x in enumerate(self.program.state) if x in self.program.updates]
        kernels = describe(self.program, self.target, bucket_of(self.sizes), self.sizes)
        samples, durations = list[Array](), []
        deadline = time.perf_counter() + PROFILE_SECONDS
        while len(samples) < 3 or (time.perf_counter() < deadline and len(samples) < 200):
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
        engine = f"native, {self.target.name}, {threads}"
        return Profile(engine, self.workspace_bytes - SCRATCH_BYTES, tuple(profiles), seconds)
