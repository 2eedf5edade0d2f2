"""The native compiler's stages, in order. A process that finds its code cached never loads this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from netkiln import config
from netkiln.engines.native.codegen.module import generate_module
from netkiln.engines.native.interface import SMALLER
from netkiln.engines.native.kernels import Bucket, Plan
from netkiln.engines.native.lower import lowering
from netkiln.engines.native.report import schedule_text
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.cache import CachedCode
from netkiln.engines.native.schedule import (
    chains,
    forks,
    fusion,
    grouping,
    hoisting,
    layout,
    memory,
    pairs,
    parallel,
    splitting,
    zeros,
)
from netkiln.engines.native.target import Target
from netkiln.engines.native.tiling import search
from netkiln.errors import UsageError
from netkiln.ir.graph import Program
from netkiln.ir.sizes import Range

# Each changes the plan. Its name is also a stage of `nk.settings(dump=...)`.
PASSES: list[tuple[str, Callable[[Plan], None]]] = [
    ("lower", lowering.lower),
    ("fuse", fusion.fuse),
    ("hoist", hoisting.hoist),
    ("block", pairs.block_pairs),
    ("skip", zeros.skip_zeros),
    ("group", grouping.group_points),
    ("chain", chains.chain),
    ("parallelize", parallel.parallelize_loops),
    ("layout", layout.lay_out),
    ("split", splitting.split_reductions),
    ("overwrite", memory.overwrite_inputs),
    ("tile", search.tile),
    ("keep", hoisting.keep),
    ("partition", parallel.partition),
    ("fork", forks.fork),
    ("journal", memory.journal),
    ("allocate", memory.allocate),
]


def plan(program: Program, target: Target, ranges: Mapping[str, Range]) -> Plan:
    planned = Plan(program, target, Bucket(ranges))
    for _, run in PASSES:
        run(planned)
    return planned


def compile_program(program: Program, target: Target, ranges: Mapping[str, Range]) -> CachedCode:
    planned = plan(program, target, ranges)
    if sum(planned.bucket.most(place.size) for place in planned.arena.values()) > 2**62:
        raise UsageError(f"The workspace of this call is larger than any memory. {SMALLER}")
    write = partial(generate_module, planned, list(ranges))
    code = jit.compile_parts(write, target, config.current().threads)
    facts = {"buffers": len(planned.arena), "is_parallel": bool(planned.pieces)}
    stale = planned.stale and list(planned.arena).index(planned.stale)
    return CachedCode(code, facts | {"stale": stale})


def stage_texts(
    program: Program, target: Target, ranges: Mapping[str, Range], stages: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Compile again, whatever is cached, and give each of these stages as text."""
    planned = Plan(program, target, Bucket(ranges))
    for name, run in PASSES:
        run(planned)
        if name in stages:
            yield name, schedule_text(planned)
    if "llvm" in stages:
        yield "llvm", generate_module(planned, list(ranges))
    if "asm" in stages:
        yield "asm", jit.assembly(generate_module(planned, list(ranges)), target)
