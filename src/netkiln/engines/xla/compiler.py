"""Compiling a program for exact sizes, and keeping a bounded number of the results."""

from __future__ import annotations

import functools
import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import jax
from jax.stages import Compiled

from netkiln.engines.xla.devices import Device, check_room
from netkiln.engines.xla.lowering import Lowering
from netkiln.ir.graph import Program
from netkiln.ir.text import program_text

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
