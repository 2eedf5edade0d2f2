"""From a program to object code. A process that finds its code in the cache never loads this."""

from __future__ import annotations

from collections.abc import Mapping

from netkiln.engines.base import KernelProfile
from netkiln.engines.native.codegen.module import generate_module
from netkiln.engines.native.interface import SMALLER
from netkiln.engines.native.planning.plan import plan
from netkiln.engines.native.planning.report import report
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.cache import Entry
from netkiln.engines.native.schedule import Bucket
from netkiln.engines.native.target import Target
from netkiln.errors import UsageError
from netkiln.ir.graph import Program
from netkiln.ir.sizes import Range


def compile_program(program: Program, target: Target, ranges: Mapping[str, Range]) -> Entry:
    planned = plan(program, target, Bucket(ranges))
    if sum(planned.bucket.most(place.size) for place in planned.arena.values()) > 2**62:
        raise UsageError(f"The workspace of this call is larger than any memory. {SMALLER}")
    text = generate_module(planned, list(ranges), len(program.state))
    facts = {"buffers": len(planned.arena), "is_shared": bool(planned.pieces)}
    return Entry(jit.compile_object(text, target), facts)


def describe(
    program: Program, target: Target, ranges: Mapping[str, Range], sizes: Mapping[str, int]
) -> list[KernelProfile]:
    """The kernels in running order, without their times."""
    with jit.LOCK:
        return report(plan(program, target, Bucket(ranges)), sizes)
