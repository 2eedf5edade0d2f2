"""A schedule as an object file: the native engine's own kernels, behind the header's functions."""

from __future__ import annotations

from dataclasses import replace

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native.codegen.standalone import Place, Standalone
from netkiln.engines.native.instructions import with_instructions
from netkiln.engines.native.runner import run_once
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.target import Target
from netkiln.engines.native.tiling.search import choose_tiling
from netkiln.interop.c.header import ALIGNMENT, Built, Header
from netkiln.interop.c.planning import Schedule, buffers_of
from netkiln.ir.graph import Array

# The state begins with what is carried. The workspace starts at the next cache line, wherever the
# caller has put the state, and holds the kernels' scratch and then the arena.
_ENTRIES = """
define i64 @{prefix}_state_bytes() nounwind {{
  ret i64 {state_bytes}
}}
define void @{prefix}_reset(ptr %state) nounwind {{
  {scratch}
  call i64 @reset(ptr %state, ptr %scratch)
  ret void
}}
define i32 @{prefix}_predict(ptr %state, {arrays}) nounwind {{
  {scratch}
  %status = call i64 @predict(ptr %state, {arrays}, ptr %scratch)
  %code = trunc i64 %status to i32
  ret i32 %code
}}
"""
_SCRATCH = """%beyond = getelementptr i8, ptr %state, i64 {beyond}
  %scratch = call ptr @llvm.ptrmask(ptr %beyond, i64 -{line})"""


def build_object(header: Header, target: Target, cpu: str) -> Built:
    """`cpu` is the user's name for the target."""
    interface = header.interface
    if cpu == "host":
        target = with_instructions(target, interface.program, "float32", run_once)
        # Not the tiles that come second, for which a process must ask its system.
        target = replace(target, instructions=target.instructions[:1])
    schedule = Schedule(interface, target)
    schedule.run("hoist", "block", "skip", "group", "layout")
    schedule.fold()
    schedule.run("split", "overwrite", "tile")
    schedule.fold()  # the weights, packed for those tiles
    plan, constants = schedule.plan, schedule.constants
    plan.tilings |= {x: choose_tiling(x, target, plan.bucket) for x in schedule.reset}
    module = Standalone(plan)

    carried, end = schedule.stack(dict.fromkeys(schedule.carried, (0, 0)), 0, ALIGNMENT)
    scratch = module.scratch_bytes(plan.items)
    arena, workspace = schedule.stack(schedule.lifetimes(), scratch, CACHE_LINE)
    arrays = [f"%array{n}" for n in range(len(interface.inputs) + len(interface.outputs))]
    places = {x: Place(arrays[x.slot]) for x in buffers_of(plan.items) if x.home == "array"}
    places |= {x: Place(f"@constant{n}") for n, x in enumerate(constants)}
    places |= {x: Place("%state", offset) for x, offset in carried.items()}
    places |= {x: Place("%scratch", offset) for x, offset in arena.items()}
    module.add_function("@reset", ["%state"], schedule.reset, places)
    module.add_function("@predict", ["%state", *arrays], plan.items, places)

    state_bytes = end + CACHE_LINE + workspace
    entries = _ENTRIES.format(
        prefix=header.prefix,
        state_bytes=state_bytes,
        arrays=", ".join(f"ptr {x}" for x in arrays),
        scratch=_SCRATCH.format(beyond=end + CACHE_LINE - 1, line=CACHE_LINE),
    )
    data = [_global(places[x].base, values) for x, values in constants.items()]
    code = jit.compile_for_linker(module.text([entries, *data]), target)
    name = f"the exporting CPU ({target.cpu}, {target.name})" if cpu == "host" else cpu
    kind = f"for {name} on {target.triple}"
    return Built(code, state_bytes, sum(x.nbytes for x in constants.values()), kind)


def _global(name: str, values: Array) -> str:
    text = values.tobytes().hex("\\")
    return f'{name} = private constant [{values.nbytes} x i8] c"\\{text}", align {CACHE_LINE}'
