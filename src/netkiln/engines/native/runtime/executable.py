"""A program compiled for one target and one bucket of sizes, with its workspaces."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from netkiln.engines.base import aligned_empty
from netkiln.engines.native.codegen.kernel import SCRATCH_BYTES
from netkiln.engines.native.codegen.module import Slots, generate_module
from netkiln.engines.native.planning.lowering import array_constants
from netkiln.engines.native.planning.plan import plan
from netkiln.engines.native.planning.report import KernelReport, report
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.cache import Entry, cached
from netkiln.engines.native.schedule import Bucket
from netkiln.engines.native.target import Target
from netkiln.errors import UsageError
from netkiln.ir.graph import Array, Program
from netkiln.ir.sizes import Range
from netkiln.ir.text import program_text

LARGEST_EXACT_SIZE = 4

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object, *[ctypes.c_void_p] * 4)
_made: WeakKeyDictionary[Program, dict[str, Executable]] = WeakKeyDictionary()


def size_range(size: int) -> Range:
    """Sizes share code up to the next power of two. The smallest each need their own tiles."""
    top = 1 << (size - 1).bit_length()
    return (size, size) if size <= LARGEST_EXACT_SIZE else (top // 2 + 1, top)


def executable_for(program: Program, target: Target, sizes: Mapping[str, int]) -> Executable:
    bucket = Bucket({name: size_range(size) for name, size in sorted(sizes.items())})
    with jit.LOCK:
        known, key = _made.setdefault(program, {}), f"{target} {bucket}"
        if key not in known:
            entry = cached(
                f"{key}\n{program_text(program)}", lambda: _compile(program, target, bucket)
            )
            known[key] = Executable(program, target, entry)
        return known[key]


def _compile(program: Program, target: Target, bucket: Bucket) -> Entry:
    planned = plan(program, target, bucket)
    text = generate_module(planned, Slots(list(bucket), len(program.state)))
    facts = {"arena_bytes": planned.arena.size, "kernels": report(planned)}
    return Entry(jit.compile_object(text, target), facts)


class Executable:
    def __init__(self, program: Program, target: Target, entry: Entry) -> None:
        self.library = jit.Library(entry.code, target)
        self.run = _RUN(self.library.address("run"))
        self.arena_bytes: int = entry.facts["arena_bytes"]
        self.kernels = [KernelReport(*fields) for fields in entry.facts["kernels"]]
        self.is_shared = any(kernel.pieces > 1 for kernel in self.kernels)
        self.constants = [op.value.copy() for op in array_constants(program.roots)]
        self.idle: list[tuple[int, Array]] = []
        """Workspaces, with their addresses. Each running call holds one."""

    def new_workspace(self) -> tuple[int, Array]:
        try:
            memory = aligned_empty((SCRATCH_BYTES + self.arena_bytes,), "uint8")
        except (MemoryError, ValueError):
            raise UsageError(
                f"This call needs a workspace of {self.arena_bytes / 2**30:,.1f} GiB, which the "
                "machine cannot give. Use a smaller batch."
            ) from None
        return memory.ctypes.data, memory
