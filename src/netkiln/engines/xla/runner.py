"""Calling a compiled program on state that stays on the device."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, SupportsInt

import jax
import numpy as np

from netkiln.config import Settings
from netkiln.engines.base import RESIDENCE, Cell, CheckFailed, Profile
from netkiln.engines.xla.compiler import Job, compiled
from netkiln.engines.xla.devices import Device, describe, find_device, resident, using
from netkiln.engines.xla.report import kernels
from netkiln.errors import UsageError
from netkiln.ir.graph import Array, Program
from netkiln.ir.validity import check_sizes, size_conditions
from netkiln.support.interrupts import holding_interrupts

PROFILE_SECONDS = 0.2


class XlaRunner:
    """It holds no compiled code, so that `compiled` alone decides how much of that is kept."""

    def __init__(
        self, program: Program, state: Sequence[Cell], sizes: Mapping[str, int], settings: Settings
    ) -> None:
        if program.locks:
            raise UsageError(
                'The engine "jax" cannot update weights from several threads at once, which '
                "concurrent=True, fit(workers=...) and A3C do. Use one worker, or the engine "
                '"native".'
            )
        check_sizes(size_conditions(program.roots), sizes)
        self.state, self.settings, self.device = state, settings, find_device(settings.device)
        cells = dict(zip(program.state, state))
        self.written = [cells.pop(x) for x in program.updates]
        self.read = list(cells.values())
        self.job = Job.of(program, sizes, self.device, settings.precision)
        with using(self.device):
            compiled(self.job)

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        with using(self.device):
            results, status = self._launch(arguments, None)
            for x in (status, *results):
                x.copy_to_host_async()
            if code := int(np.asarray(status)):
                raise CheckFailed(code - 1)
            return [np.array(x, order="C") for x in results]

    def start(self, arguments: Sequence[Array], after: SupportsInt | None) -> SupportsInt:
        with using(self.device):
            return self._launch(arguments, after)[1]

    def series(self, calls: Sequence[Sequence[Array]]) -> None:
        statuses: list[SupportsInt] = []
        for arguments in calls:
            statuses.append(self.start(arguments, statuses[-1] if statuses else None))
        if code := int(statuses[-1]):
            raise CheckFailed(code - 1, list(map(int, statuses)).index(code))

    def profile(self, arguments: Sequence[Array]) -> Profile:
        """The median over repeated calls, each on the state as it is now, transfers included."""
        program, sizes = self.job.program, dict(self.job.sizes)
        twin = XlaRunner(program, [Cell(x.read()) for x in self.state], sizes, self.settings)
        durations, deadline = list[float](), time.perf_counter() + PROFILE_SECONDS
        while len(durations) < 3 or (time.perf_counter() < deadline and len(durations) < 200):
            with RESIDENCE, using(self.device):
                for own, copy in zip(self.written, twin.written):
                    copy.settle(fresh := resident(own, self.device).copy())
                    fresh.array.block_until_ready()
            start = time.perf_counter()
            twin(arguments)
            durations.append(time.perf_counter() - start)
        with using(self.device):
            code = compiled(self.job)
        return Profile(
            f"jax, {describe(self.device)}, {self.job.precision} products",
            getattr(code.memory_analysis(), "temp_size_in_bytes", 0),
            tuple(kernels(program, code.as_text() or "")),
            statistics.median(durations),
        )

    def _launch(
        self, arguments: Sequence[Array], after: SupportsInt | None
    ) -> tuple[list[jax.Array], jax.Array]:
        code, device = compiled(self.job), self.device
        status = _no_failure(device) if after is None else after
        with RESIDENCE:
            written = [resident(cell, device) for cell in self.written]
            read = [resident(cell, device).array for cell in self.read]
            given = [x.array for x in written], read, list(arguments), status
            if not written:
                return code(*given)[1:]  # type: ignore[no-any-return]
            # Between the call and the end of the loop, the state exists only in local variables.
            with holding_interrupts() as hold, hold:
                updates, results, status = code(*given)
                for replica, array in zip(written, updates):
                    replica.array, replica.is_newer = array, True
        return results, status


@functools.cache
def _no_failure(device: Device) -> Any:
    return jax.device_put(np.int32(0), device)
