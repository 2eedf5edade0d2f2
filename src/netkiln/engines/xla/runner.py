"""Compiling a program with XLA for exact sizes, and calling it on state that stays on a device."""

from __future__ import annotations

import functools
import hashlib
import math
import re
import statistics
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, SupportsInt
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.stages import Compiled

from netkiln.config import Settings
from netkiln.engines.base import (
    INTERRUPTED,
    RESIDENCE,
    Cell,
    CheckFailed,
    KernelProfile,
    Profile,
    repeatedly,
)
from netkiln.engines.xla.devices import Device, check_room, describe, find_device, resident, using
from netkiln.engines.xla.interrupts import SECONDS, listening
from netkiln.engines.xla.lowering import Lowering, scope_of
from netkiln.errors import UsageError
from netkiln.ir.control import has_while
from netkiln.ir.graph import Array, Program, ordered
from netkiln.ir.text import program_text
from netkiln.ir.validity import check_sizes, size_conditions
from netkiln.support.interrupts import holding_interrupts

MAX_PROGRAMS = 128
MANY_SIZES = 32

_digests: WeakKeyDictionary[Program, bytes] = WeakKeyDictionary()
_compilations: WeakKeyDictionary[Program, int] = WeakKeyDictionary()


@dataclass(frozen=True)
class Job:
    """Equal jobs compile to the same code, as those of a model and of its copy do."""

    program: Program = field(compare=False)
    digest: bytes
    sizes: tuple[tuple[str, int], ...]
    device: Device
    precision: str

    @staticmethod
    def of(program: Program, sizes: Mapping[str, int], device: Device, precision: str) -> Job:
        if program not in _digests:
            _digests[program] = hashlib.sha256(program_text(program).encode()).digest()
        return Job(program, _digests[program], tuple(sorted(sizes.items())), device, precision)


def lowered(job: Job) -> jax.stages.Lowered:
    """`Lowering.step` for the job's program, which may overwrite the state that it updates."""
    program = job.program
    lowering = Lowering(dict(job.sizes), job.precision, job.device.platform == "cpu")
    read = [x for x in program.state if x not in program.updates]
    groups = [
        [lowering.type(x) for x in group] for group in (program.updates, read, program.arguments)
    ]
    place = jax.sharding.SingleDeviceSharding(job.device)
    step = jax.jit(
        functools.partial(lowering.step, program),
        in_shardings=place,
        out_shardings=place,
        donate_argnums=0,
        keep_unused=True,
    )
    return step.lower(*groups, jax.ShapeDtypeStruct((), "int32"))


@functools.lru_cache(MAX_PROGRAMS)
def compiled(job: Job) -> Compiled:
    count = _compilations[job.program] = _compilations.get(job.program, 0) + 1
    if count == MANY_SIZES:
        warnings.warn(
            f'The engine "jax" compiles a step anew for each set of sizes, and has now done so '
            f"{count} times for one step, last for {dict(job.sizes)}. Keep to a few batch sizes, "
            "and pad sequences to a few lengths with nk.Masked.",
            stacklevel=1,
        )
    code = lowered(job).compile()
    if memory := code.memory_analysis():
        check_room(job.device, memory.temp_size_in_bytes + memory.output_size_in_bytes)
    return code


_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = (.+?) ([\w-]+)\((.*)$", re.MULTILINE)
_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "broadcast", "iota"}


def kernels(program: Program, text: str) -> Iterator[KernelProfile]:
    """Each instruction that does work in XLA's optimized `text`. A loop counts as one."""
    origins = {scope_of(x.origin): x.origin for x in ordered(program.roots) if x.origin}
    bodies = {"" if entry else name: body for entry, name, body in _COMPUTATION.findall(text)}
    for result, opcode, rest in _INSTRUCTION.findall(bodies.get("", "")):
        if opcode in _NO_WORK:
            continue
        inner = "".join(bodies.get(name, "") for name in re.findall(r"calls=%([\w.-]+)", rest))
        fused = [x for _, x, _ in _INSTRUCTION.findall(inner) if x not in _NO_WORK]
        work = fused or re.findall(r'custom_call_target="([^"]+)"', rest) or [opcode]
        scopes = dict.fromkeys(re.findall(r"nk_\w+", inner + rest))
        yield KernelProfile(
            " + ".join(origins[scope] for scope in scopes if scope in origins),
            " ".join(dict.fromkeys(work)),
            " ".join(re.findall(r"\w+\[[\d,]*\]", result)[:3]),
            flops=0,
            pieces=1,
            seconds=math.nan,
        )


@dataclass(frozen=True)
class Status:
    """Of a call that has started. Whoever reads it does so under netkiln's settings of JAX."""

    array: jax.Array
    device: Device

    def __int__(self) -> int:
        with using(self.device):
            return int(self.array)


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
        self.read, self.has_while = list(cells.values()), has_while(program.roots)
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
            earlier = after.array if isinstance(after, Status) else None
            return Status(self._launch(arguments, earlier)[1], self.device)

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
        durations = []
        for _ in repeatedly():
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

    def stage_texts(self, stages: Sequence[str]) -> tuple[str, dict[str, str]]:
        with using(self.device):
            text = compiled(self.job).as_text() if "hlo" in stages else None
        return f"jax, {describe(self.device)}", {"hlo": text or ""}

    def _launch(
        self, arguments: Sequence[Array], after: jax.Array | None
    ) -> tuple[list[jax.Array], jax.Array]:
        """A call with loops ends first, and starts again after a Ctrl-C that raises nothing."""
        if not self.has_while:
            return self._dispatch(arguments, after)

        def finished() -> tuple[list[jax.Array], jax.Array]:
            with using(self.device):
                results, status = self._dispatch(arguments, after)
                return results, status.block_until_ready()

        while True:
            # The main thread has to run Python now and then, or it misses another thread's signal.
            with listening(), ThreadPoolExecutor(1) as helper:
                call = helper.submit(finished)
                while wait([call], SECONDS).not_done:
                    pass
                results, status = call.result()
            if int(status) != INTERRUPTED:
                return results, status

    def _dispatch(
        self, arguments: Sequence[Array], after: jax.Array | None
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
